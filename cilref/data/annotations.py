"""Text files that say which images are for testing: Tiny-ImageNet's and CUB-200-2011's."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from cilref.config import InputError
from cilref.data.sources import normal

TINY, CUB = "val_annotations.txt", "train_test_split.txt"
Images = dict[str, list[str]]  # the paths of each class


def tiny_imagenet(file: Path, images: Iterable[str]) -> Images:
    """A line is `val_0.JPEG n03444034`, and then a box."""
    paths, test = {normal(Path(path).name): path for path in images}, defaultdict(list)
    for name, (rest, where) in _lines(file).items():
        test[rest.split()[0]].append(_find(name, paths, where))
    return dict(test)


def cub(root: Path, images: Iterable[str]) -> tuple[Images, Images]:
    """images.txt has `<id> <class>/<file>`, and the split has `<id> 1` to train or `<id> 0`."""
    paths = {normal(Path(path).relative_to(root / "images").as_posix()): path for path in images}
    names, split = _lines(root / "images.txt"), _lines(root / CUB)
    for number, (_, where) in (names | split).items():
        if number not in names or number not in split:
            other = CUB if number in names else "images.txt"
            raise InputError(f"{where}: the id {number!r} is not in {other}")
    parts: dict[str, Images] = {"1": defaultdict(list), "0": defaultdict(list)}
    for number, (part, where) in split.items():
        if part not in parts:
            raise InputError(f"{where}: {part!r} is neither 1, for training, nor 0, for testing")
        name, where = names[number]
        parts[part][name.partition("/")[0]].append(_find(name, paths, where))
    return dict(parts["1"]), dict(parts["0"])


def _find(name: str, paths: dict[str, str], where: str) -> str:
    if name not in paths:
        raise InputError(f"{where}: the image {name!r} is missing, or is listed twice")
    return paths.pop(name)


def _lines(file: Path) -> dict[str, tuple[str, str]]:
    """By its first word, the rest of each line and where it is."""
    try:
        lines = normal(file.read_text(encoding="utf-8-sig")).splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file} is not a readable UTF-8 file: {error}") from error
    found = {}
    for number, line in enumerate(lines, 1):
        words, where = line.strip().split(maxsplit=1), f"{file}, line {number}"
        if len(words) == 1:
            raise InputError(f"{where}: {line!r} needs two columns, parted by a tab or a space")
        if words and words[0] in found:
            raise InputError(f"{where}: {words[0]!r} is listed twice")
        if words:
            found[words[0]] = words[1], where
    if not found:
        raise InputError(f"{file} is empty")
    return found
