"""Which class and which part each image of a folder is in, by its class folders or its lists."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from cilref.config import InputError
from cilref.data import image_lists
from cilref.data.image_lists import CUB, Line, is_tiny_imagenet
from cilref.data.images import is_image
from cilref.data.sources import TEST, TRAIN
from cilref.data.text import readable

_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_LAYOUT = (
    "Arrange the images as DIR/train/<class>/*.jpg and DIR/test/<class>/*.jpg, or list them in "
    "DIR/train.txt and DIR/test.txt, with a path and a label on each line"
)
_Classes = dict[str, list[str]]  # the paths of each class's images


class Arrangement:
    """Reads the folder `root`. It tells `left_out` why it passes over which files."""

    def __init__(self, root: Path, left_out: Callable[[str, Sequence[str]], None]) -> None:
        self._root = root
        self._left_out = left_out

    def read(self) -> tuple[_Classes, _Classes]:
        """The training part, and the test part, which is empty if there is none."""
        root = self._root
        train_lists = _existing(root, TRAIN, ".txt")
        test_lists = _existing(root, TEST, ".txt")
        if train_lists and test_lists:
            lists = train_lists[0], test_lists[0]
            train, test = self._from_lists(root, *map(image_lists.paths_and_labels, lists))
            _check(train, train_lists[0], test, test_lists[0])
            return _named_by_folder(train, test)
        if (root / CUB).is_file() and (root / "images").is_dir() and not _existing(root, TRAIN):
            train, test = self._from_lists(root / "images", *image_lists.cub(root))
            _check(train, root / CUB, test, root / CUB)
            return train, test
        train, test = self._from_folders()
        lone = train_lists + test_lists
        if lone and not test:
            raise InputError(f"{lone[0]} is only one of the two lists. {_LAYOUT}")
        self._left_out("as lists that lack their other half", self._relative(lone))
        return train, test

    def _from_folders(self) -> tuple[_Classes, _Classes]:
        train_at, candidates = self._split_folders()
        train = self._class_folders(train_at)
        test_at = self._labelled_one(candidates, train)
        test = self._test_classes(test_at) if test_at else {}
        if train_at != self._root:
            beside = self._subfolders(self._root)
            unused = [f"{name}/" for name in beside if beside[name] not in (train_at, test_at)]
            self._left_out(f"beside {train_at.name}/", unused)
            self._note_loose(self._root)
        _check(train, train_at, test, test_at)
        return train, test

    def _split_folders(self) -> tuple[Path, list[Path]]:
        """The folder that holds the training classes, and those that may hold test images."""
        root = self._root
        trains = [path for path in _existing(root, TRAIN) if path.is_dir()]
        tests = [path for path in _existing(root, TEST) if path.is_dir()]
        others = set(self._subfolders(root).values()) - {*trains, *tests}
        if trains and (not others or self._subfolders(trains[0])):  # or else "train" is a class
            return trains[0], tests
        if any(map(self._subfolders, tests)):
            raise InputError(f"{root} has {tests[0].name}/ but no train/ folder beside it")
        return root, []

    def _labelled_one(self, tests: list[Path], train: _Classes) -> Path | None:
        """Many data sets keep the labels of test/ secret, and give those of val/."""
        labelled = [p for p in tests if is_tiny_imagenet(p) or train.keys() & self._subfolders(p)]
        return next(iter(labelled or tests), None)

    def _test_classes(self, folder: Path) -> _Classes:
        if not is_tiny_imagenet(folder):
            return self._class_folders(folder)
        lines = image_lists.tiny_imagenet(folder, self._images(folder))
        return self._from_lists(folder, lines)[0]

    def _from_lists(self, folder: Path, *lists: Iterable[Line]) -> list[_Classes]:
        """The classes of each list. Its paths start at `folder`, unless they are absolute."""

        def key(path: str) -> str:
            return readable(os.path.abspath(path))

        on_disk = {key(path): path for path in self._images(folder)}
        listed = set()
        parts = []
        for lines in lists:
            classes = defaultdict(list)
            for where, name, label in lines:
                written = os.path.join(folder, name.replace("\\", "/"))
                path = on_disk.get(key(written), written)
                if not os.path.isfile(path):
                    raise InputError(f"{where}: the image {name!r} is missing from {folder}")
                if path in listed:
                    raise InputError(f"{where}: the image {name!r} is listed twice")
                listed.add(path)
                classes[label].append(path)
            parts.append(dict(sorted(classes.items())))
        unlisted = set(on_disk.values()) - listed
        self._left_out("as images that no list names", self._relative(unlisted))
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
            name = readable(path.name)
            if name in found:
                raise InputError(f"{folder} has two folders called {name!r}: merge or rename them")
            found[name] = path
        return found

    def _images(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
        """At any depth. `above` has the real places of the folders that led here."""
        here = folder.resolve()
        if any(place.is_relative_to(here) for place in above):
            raise InputError(f"{folder} leads back up to {here}, through a link: remove the link")
        for entry in self._entries(folder):
            if entry.is_dir():
                yield from self._images(Path(entry), (*above, here))
            elif is_image(entry.name):
                yield entry.path

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """Without clutter and dangling links. One to an image stays, to be an error when read."""
        shown = [e for e in os.scandir(folder) if e.name[0] != "." and e.name not in _CLUTTER]
        links = (e.path for e in shown if e.is_symlink() and not is_image(e.name))
        dangling = {link for link in links if not os.path.exists(link)}
        self._left_out("as dangling links", self._relative(dangling))
        return [entry for entry in shown if entry.path not in dangling]

    def _note_loose(self, folder: Path) -> None:
        loose = [e.path for e in self._entries(folder) if e.is_file() and is_image(e.name)]
        self._left_out("as images in no class folder", self._relative(loose))

    def _relative(self, paths: Iterable[str | Path]) -> list[str]:
        return [readable(Path(path).relative_to(self._root).as_posix()) for path in paths]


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
    missing = train.keys() - test.keys()
    if test_at and missing:
        flat = ": it is flat, and needs class folders" if not test and test_at.is_dir() else ""
        raise InputError(f"{test_at} has no test images of the class {min(missing)!r}{flat}")
    extra = test.keys() - train.keys()
    if extra:
        raise InputError(f"{test_at} has the class {min(extra)!r}, which has no training images")


def _check_are_classes(folders: dict[Path, list[str]]) -> None:
    """Refuse folders, given with their images, that are splits or days, or that hold splits."""
    holders: dict[str, list[Path]] = defaultdict(list)  # the class folders with each inner name
    for folder, paths in folders.items():
        in_common: dict[Path, str] = {}  # an inner name that each other class folder has too
        for name in _inner_names(folder, paths):
            if _words(name)[-1] in TEST:
                raise InputError(f"{folder} would be a class, but has {name}/ inside it. {_LAYOUT}")
            for other in holders[name]:
                if other in in_common:
                    raise InputError(
                        f"{other} and {folder} would be classes, but both hold {in_common[other]}/ "
                        f"and {name}/, so the classes are probably further down. {_LAYOUT}"
                    )
                in_common[other] = name
            holders[name].append(folder)
    if folders and all({*_words(folder.name)} & {*TRAIN, *TEST} for folder in folders):
        raise InputError(f"{min(folders)} would be a class, but is named as a split. {_LAYOUT}")


def _inner_names(folder: Path, paths: list[str]) -> list[str]:
    """Of the folders between this one and its images, in lower case."""
    places = {Path(place).relative_to(folder) for place in set(map(os.path.dirname, paths))}
    return sorted({name.lower() for place in places for name in place.parts})


def _named_by_folder(train: _Classes, test: _Classes) -> tuple[_Classes, _Classes]:
    """Classes in the order of their labels. If each has a folder of its own, that names it."""
    labels = sorted(train, key=int if all(map(str.isdecimal, train)) else str)
    homes = [{readable(Path(path).parent.name) for path in train[label]} for label in labels]
    names = [min(home) for home in homes if len(home) == 1]
    if len(set(names)) < len(labels):
        names = labels
    label_of = dict(zip(names, labels, strict=True))
    named_train = {name: train[label] for name, label in label_of.items()}
    named_test = {name: test[label] for name, label in label_of.items()}
    return named_train, named_test


def _existing(root: Path, names: Sequence[str], suffix: str = "") -> list[Path]:
    """Those of these names that `root` holds, in any letter case."""
    inside = {path.name.lower(): path for path in root.iterdir()}
    return [inside[name + suffix] for name in names if name + suffix in inside]


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+", name.lower())
