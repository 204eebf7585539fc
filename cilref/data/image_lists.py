"""Text files that list images with their labels: FACIL's, CUB-200's and Tiny-ImageNet's."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from cilref.config import InputError
from cilref.data.images import is_image
from cilref.data.text import read_lines

CUB = "train_test_split.txt"
TINY_IMAGENET = "val_annotations.txt"


class Line(NamedTuple):
    where: str  # for messages
    path: str
    label: str


def paths_and_labels(file: Path) -> Iterator[Line]:
    """A line of train.txt or test.txt is a path and a label. With no label, its folder is one."""
    for where, line in read_lines(file):
        path, *label = line.rsplit(maxsplit=1)
        if is_image(line):
            yield Line(where, line, PureWindowsPath(line).parent.name)  # either kind of slash
        elif label:
            yield Line(where, path, label[0])
        else:
            raise InputError(
                f"{where}: {line!r} is not an image's path, a space and a label. If this file "
                "does not list images, rename it"
            )


def cub(root: Path) -> tuple[list[Line], list[Line]]:
    """images.txt has `<id> <class>/<file>`, and the split has `<id> 1` to train or `<id> 0`."""
    paths = _by_first_word(root / "images.txt")
    split = _by_first_word(root / CUB)
    parts: dict[str, list[Line]] = {"1": [], "0": []}
    for number, (where, part) in (paths | split).items():
        if number not in paths or number not in split:
            raise InputError(f"{where}: the id {number!r} must be in both images.txt and {CUB}")
        if part not in parts:
            raise InputError(f"{where}: {part!r} is neither 1, for training, nor 0, for testing")
        where, path = paths[number]
        parts[part].append(Line(where, path, label=path.partition("/")[0]))
    return parts["1"], parts["0"]


def is_tiny_imagenet(test_folder: Path) -> bool:
    return (test_folder / TINY_IMAGENET).is_file() and (test_folder / "images").is_dir()


def tiny_imagenet(test_folder: Path, images: Iterable[str]) -> list[Line]:
    """A line is `val_0.JPEG n03444034` and a box. A script may have moved the image since."""
    places = {os.path.basename(path): os.path.abspath(path) for path in images}
    return [
        Line(where, places.get(name, name), label=rest.split()[0])
        for name, (where, rest) in _by_first_word(test_folder / TINY_IMAGENET).items()
    ]


def _by_first_word(file: Path) -> dict[str, tuple[str, str]]:
    """Where each line is, and the rest of it."""
    found = {}
    for where, line in read_lines(file):
        words = line.split(maxsplit=1)
        if len(words) < 2:
            raise InputError(f"{where}: {line!r} needs two columns, with a space or a tab between")
        if words[0] in found:
            raise InputError(f"{where}: {words[0]!r} is listed twice")
        found[words[0]] = where, words[1]
    return found
