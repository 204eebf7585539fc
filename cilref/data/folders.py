"""Image files in a folder. Class folders or text lists say which class and part each is in."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cilref.config import InputError
from cilref.data import images
from cilref.data.sources import TEST, TRAIN, Source, cached, normal, read_lines, readable

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_TINY_IMAGENET, _CUB = "val_annotations.txt", "train_test_split.txt"
_LAYOUT = (
    "Arrange the images as DIR/train/<class>/*.jpg and DIR/test/<class>/*.jpg, or list them in "
    "DIR/train.txt and DIR/test.txt, with a path and a label on each line"
)
_FULL_SIZE = 2**16  # no JPEG is larger
_Classes = dict[str, list[str]]  # the paths of each class's images


class _Line(NamedTuple):
    """A line of a list of images."""

    where: str
    path: str
    label: str


class Folder(Source):
    def __init__(self, root: Path) -> None:
        self.name, self._root = readable(root.resolve().name) + "/", root
        self._checksums: dict[tuple[str, ...], str] = {}
        self._marks: dict[str, int] = {}
        self._first_seen: dict[str, tuple[int, str]] = {}  # by real path: the part, and the path
        try:
            self._train, self._test = self._read_layout(root)
        except InputError as error:  # what was left out may be the cause
            raise InputError("\n".join([str(error), *self.notes])) from error
        self.classes, self.has_test_images = list(self._train), bool(self._test)

    def read(self, items: Sequence[Any], size: int) -> np.ndarray:
        def one(path: str) -> np.ndarray:
            return images.square(images.open_image(path, size, bits), size)

        bits = self.bits(items)
        name = f"decoded/pixels-{size}-{bits}-{self.checksum(items)}"
        return cached(name, partial(_of_each, items, one))

    def marks(self, items: Sequence[Any]) -> list[int]:
        """JPEGs decode faster at a small size, but then they match only other JPEGs."""

        def one(path: str) -> int:
            return images.mark(np.asarray(images.open_image(path, size, bits)))

        size = _FULL_SIZE if self.mixes_formats else 32
        if new := [path for path in items if path not in self._marks]:
            bits = self.bits(new)
            name = f"decoded/marks-{size}-{bits}-{self.checksum(new)}"
            found = cached(name, partial(_of_each, new, one))
            self._marks.update(zip(new, found.tolist(), strict=True))
        return [self._marks[path] for path in items]

    @cached_property
    def mixes_formats(self) -> bool:
        paths = chain(*self._train.values(), *self._test.values())
        return len(set(map(images.is_jpeg, paths))) > 1

    def where(self, item: str) -> str:
        return readable(item.removeprefix(os.path.join(self._root, "")))

    def width(self, item: str) -> int:
        with Image.open(item) as image:
            return image.width

    def checksum(self, paths: Sequence[str]) -> str:
        if (key := tuple(paths)) not in self._checksums:
            self._checksums[key] = images.checksum(paths)
        return self._checksums[key]

    def bits(self, paths: Sequence[str]) -> int:
        """How many bits of a 16-bit image are used. Only if one is here are all looked at."""
        return self._shared_bits if self._bits_used(paths).any() else 16

    @cached_property
    def _shared_bits(self) -> int:
        """One depth for the whole data set, so that a dark image stays darker than a bright one."""
        parts = [*self._train.values(), *self._test.values()]
        used, in_colour = np.concatenate([*map(self._bits_used, parts)]).T
        if (bits := int(used.max())) < 16 and in_colour.any():
            raise InputError(
                f"the 16-bit images use only {bits} bits, and of those with colour or "
                f"transparency, such as {[*chain(*parts)][in_colour.argmax()]}, only the top 8 of "
                "16 can be read: scale them to the full range, or save them with 8 bits"
            )
        self.note(f"The 16-bit images use {bits} bits, so {2**bits - 1} is white in all of them.")
        return bits

    def _bits_used(self, paths: Sequence[str]) -> np.ndarray:
        return cached(f"decoded/bits-{self.checksum(paths)}", partial(images.bits_used, paths))

    def _list(self, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        train, test = (sorted(part.get(name, []), key=normal) for part in (self._train, self._test))
        real_folder = cache(os.path.realpath)  # far quicker than resolving every file's path
        for part, paths in enumerate((train, test)):
            for path in paths:
                folder, file = os.path.split(
                    os.path.realpath(path) if os.path.islink(path) else path
                )
                real = os.path.join(real_folder(folder), file)
                first_part, first = self._first_seen.setdefault(real, (part, path))
                if first_part != part:
                    raise InputError(
                        f"{first} and {path} are the same file, so it would be both trained on "
                        "and tested on: remove the link that leads from one to the other"
                    )
        return train, test

    def _read_layout(self, root: Path) -> tuple[_Classes, _Classes]:
        """The training part, and the test part, which is empty if there is none."""
        train_lists, test_lists = (_existing(root, part, ".txt") for part in (TRAIN, TEST))
        if train_lists and test_lists:
            lists = train_lists[0], test_lists[0]
            train, test = self._from_lists(root, *map(_paths_and_labels, lists))
            _check(train, lists[0], test, lists[1])
            return _named_by_folder(train, test)
        if (root / _CUB).is_file() and (root / "images").is_dir() and not _existing(root, TRAIN):
            train, test = self._from_lists(root / "images", *_cub(root))
            _check(train, root / _CUB, test, root / _CUB)
            return train, test
        train, test = self._from_folders(root)
        if (lone := train_lists + test_lists) and not test:
            raise InputError(f"{lone[0]} is only one of the two lists. {_LAYOUT}")
        self.left_out("as lists that lack their other half", self._relative(lone))
        return train, test

    def _from_folders(self, root: Path) -> tuple[_Classes, _Classes]:
        folders = self._subfolders(root)
        trains, tests = ([p for p in _existing(root, part) if p.is_dir()] for part in (TRAIN, TEST))
        others = set(folders.values()) - {*trains, *tests}
        if not trains or (others and not self._subfolders(trains[0])):  # "train" can be a class
            if any(map(self._subfolders, tests)):
                raise InputError(f"{root} has {tests[0].name}/ but no train/ folder beside it")
            trains, tests = [root], []
        train, test = self._class_folders(trains[0]), _Classes()
        # Many data sets keep the labels of test/ secret, and give those of val/.
        labelled = [p for p in tests if _is_tiny_imagenet(p) or train.keys() & self._subfolders(p)]
        if tests := (labelled or tests)[:1]:
            test = self._test_classes(tests[0])
        if trains != [root]:
            unused = [f"{name}/" for name, p in folders.items() if p not in (trains[0], *tests)]
            self.left_out(f"beside {trains[0].name}/", unused)
            self._note_loose(root)
        _check(train, trains[0], test, tests[0] if tests else None)
        return train, test

    def _test_classes(self, folder: Path) -> _Classes:
        if not _is_tiny_imagenet(folder):
            return self._class_folders(folder)
        # A line is `val_0.JPEG n03444034` and a box. A script may have moved the image since.
        places = {os.path.basename(path): path for path in self._images(folder)}
        lines = [
            _Line(where, os.path.abspath(places[name]) if name in places else name, rest.split()[0])
            for name, (where, rest) in _by_first_word(folder / _TINY_IMAGENET).items()
        ]
        return self._from_lists(folder, lines)[0]

    def _from_lists(self, folder: Path, *lists: Iterable[_Line]) -> list[_Classes]:
        """The classes of each list. Its paths start at `folder`, unless they are absolute."""

        def key(path: str) -> str:
            return readable(os.path.abspath(path))

        on_disk, listed, parts = {key(path): path for path in self._images(folder)}, set(), []
        for lines in lists:
            classes = defaultdict(list)
            for where, name, label in lines:
                path = os.path.join(folder, name.replace("\\", "/"))
                if not os.path.isfile(path := on_disk.get(key(path), path)):
                    raise InputError(f"{where}: the image {name!r} is missing from {folder}")
                if path in listed:
                    raise InputError(f"{where}: the image {name!r} is listed twice")
                listed.add(path)
                classes[label].append(path)
            parts.append(dict(sorted(classes.items())))
        self.left_out("as images that no list names", self._relative({*on_disk.values()} - listed))
        return parts

    def _class_folders(self, folder: Path) -> _Classes:
        folders = self._subfolders(folder)
        classes = {name: list(self._images(folders[name])) for name in sorted(folders)}
        self._note_loose(folder)
        for name, paths in classes.items():
            if not paths:
                raise InputError(_no_images(name, folders[name]))
        _check_are_classes({folders[name]: paths for name, paths in classes.items()})
        return classes

    def _subfolders(self, folder: Path) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for path in (Path(entry) for entry in self._entries(folder) if entry.is_dir()):
            if found.setdefault(name := readable(path.name), path) != path:
                raise InputError(f"{folder} has two folders called {name!r}: merge or rename them")
        return found

    def _images(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
        """At any depth. `above` has the real places of the folders that led here."""
        here = folder.resolve()
        if any(place.is_relative_to(here) for place in above):
            raise InputError(f"{folder} leads back up to {here}, through a link: remove the link")
        for entry in self._entries(folder):
            if entry.is_dir():
                yield from self._images(Path(entry), (*above, here))
            elif _is_image(entry.name):
                yield entry.path

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """Without clutter and dangling links. One to an image stays, to be an error when read."""
        shown = [e for e in os.scandir(folder) if e.name[0] != "." and e.name not in _CLUTTER]
        links = (e.path for e in shown if e.is_symlink() and not _is_image(e.name))
        dangling = {link for link in links if not os.path.exists(link)}
        self.left_out("as dangling links", self._relative(dangling))
        return [entry for entry in shown if entry.path not in dangling]

    def _note_loose(self, folder: Path) -> None:
        loose = [e.path for e in self._entries(folder) if e.is_file() and _is_image(e.name)]
        self.left_out("as images in no class folder", self._relative(loose))

    def _relative(self, paths: Iterable[str | Path]) -> list[str]:
        return [readable(Path(path).relative_to(self._root).as_posix()) for path in paths]


def _of_each(paths: Sequence[str], decode: Callable[[str], Any]) -> np.ndarray:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return np.stack(list(pool.map(decode, paths)))


def _no_images(name: str, folder: Path) -> str:
    """Why a folder with no images cannot be used. Many data sets list their split in one."""
    files = sorted(path.name for path in folder.rglob("[!.]*") if path.is_file())
    if not files:
        return f"the class {name!r} has no images in {folder}: add some, or remove the folder"
    return (
        f"{folder} has no images, but other files, such as {', '.join(files[:3])}. Any lists of a "
        f"split in it are not read there, so move it out of the way. {_LAYOUT}"
    )


def _check(train: _Classes, train_at: Path, test: _Classes, test_at: Path | None) -> None:
    if len(train) < 2:
        only = f"only {min(train)!r}" if train else "none"
        raise InputError(f"{train_at} needs at least two classes, and has {only}. {_LAYOUT}")
    if test_at and (missing := train.keys() - test.keys()):
        flat = ": it is flat, and needs class folders" if not test and test_at.is_dir() else ""
        raise InputError(f"{test_at} has no test images of the class {min(missing)!r}{flat}")
    if extra := test.keys() - train.keys():
        raise InputError(f"{test_at} has the class {min(extra)!r}, which has no training images")


def _check_are_classes(folders: dict[Path, list[str]]) -> None:
    """Refuse folders, given with their images, that are splits or days, or that hold splits."""
    # For each name of an inner folder, the class folders that have it.
    holders: dict[Any, list[Path]] = defaultdict(list)
    for folder, paths in folders.items():
        inner = {Path(place).relative_to(folder) for place in {*map(os.path.dirname, paths)}}
        shared = defaultdict(list)  # the names that this class folder has in common with another
        for name in sorted({name.lower() for place in inner for name in place.parts}):
            if _words(name)[-1] in TEST:
                raise InputError(f"{folder} would be a class, but has {name}/ inside it. {_LAYOUT}")
            for other in holders[name]:
                shared[other].append(name)
                if len(shared[other]) == 2:
                    raise InputError(
                        f"{other} and {folder} would be classes, but both hold {shared[other][0]}/ "
                        f"and {name}/, so the classes are probably further down. {_LAYOUT}"
                    )
            holders[name].append(folder)
    if folders and all({*_words(folder.name)} & {*TRAIN, *TEST} for folder in folders):
        raise InputError(f"{min(folders)} would be a class, but is named as a split. {_LAYOUT}")


def _paths_and_labels(file: Path) -> Iterator[_Line]:
    """A line of train.txt or test.txt is a path and a label. With no label, its folder is one."""
    for where, line in read_lines(file):
        path, *label = line.rsplit(maxsplit=1)
        if _is_image(line):
            yield _Line(where, line, PureWindowsPath(line).parent.name)  # either kind of slash
        elif label:
            yield _Line(where, path, label[0])
        else:
            raise InputError(
                f"{where}: {line!r} is not an image's path, a space and a label. If this file "
                "does not list images, rename it"
            )


def _named_by_folder(train: _Classes, test: _Classes) -> tuple[_Classes, _Classes]:
    """Classes in the order of their labels. If each has a folder of its own, that names it."""
    labels = sorted(train, key=int if all(map(str.isdecimal, train)) else str)
    homes = [{readable(Path(path).parent.name) for path in train[label]} for label in labels]
    names = [min(home) for home in homes if len(home) == 1]
    pairs = [*zip(names if len(set(names)) == len(labels) else labels, labels, strict=True)]
    return {name: train[at] for name, at in pairs}, {name: test[at] for name, at in pairs}


def _cub(root: Path) -> tuple[list[_Line], list[_Line]]:
    """images.txt has `<id> <class>/<file>`, and the split has `<id> 1` to train or `<id> 0`."""
    paths, split = _by_first_word(root / "images.txt"), _by_first_word(root / _CUB)
    parts: dict[str, list[_Line]] = {"1": [], "0": []}
    for number, (where, part) in (paths | split).items():
        if number not in paths or number not in split:
            raise InputError(f"{where}: the id {number!r} must be in both images.txt and {_CUB}")
        if part not in parts:
            raise InputError(f"{where}: {part!r} is neither 1, for training, nor 0, for testing")
        where, path = paths[number]
        parts[part].append(_Line(where, path, path.partition("/")[0]))
    return parts["1"], parts["0"]


def _by_first_word(file: Path) -> dict[str, tuple[str, str]]:
    """Where each line is, and the rest of it."""
    found = {}
    for where, line in read_lines(file):
        if len(words := line.split(maxsplit=1)) < 2:
            raise InputError(f"{where}: {line!r} needs two columns, with a space or a tab between")
        if words[0] in found:
            raise InputError(f"{where}: {words[0]!r} is listed twice")
        found[words[0]] = where, words[1]
    return found


def _existing(root: Path, names: Sequence[str], suffix: str = "") -> list[Path]:
    """Those of these names that `root` holds, in any letter case."""
    inside = {path.name.lower(): path for path in root.iterdir()}
    return [inside[name + suffix] for name in names if name + suffix in inside]


def _is_tiny_imagenet(test: Path) -> bool:
    return (test / _TINY_IMAGENET).is_file() and (test / "images").is_dir()


def _is_image(name: str) -> bool:
    return name.lower().endswith(images.SUFFIXES)


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+", name.lower())
