"""Class folders: DIR/train/<class>/ with DIR/test/ or DIR/val/, or DIR/<class>/ alone."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cilref.config import InputError, digest
from cilref.data import annotations, depth, sources
from cilref.data.sources import HOLD_OUT, TEST, TRAIN, Source, as_rgb, hold_out, normal, square

# The last few need a Pillow plug-in. They are listed so that they fail by name, and are not lost.
_IMAGES = tuple(
    ".jpg .jpeg .jpe .jfif .png .bmp .webp .tif .tiff .gif .ppm .pgm .pbm .avif .jp2 "
    ".heic .heif .jxl .dcm".split()
)
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_Classes = Mapping[str, Path | list[str]]  # for each, its folder or its images


class Folder(Source):
    _train: _Classes
    _test: _Classes | None

    def __init__(self, root: Path) -> None:
        self.name = normal(root.resolve().name) + "/"
        self._root = root
        try:
            self._read_layout(root)
        except InputError as error:  # what was left out may be the cause
            raise InputError("\n".join([str(error), *self.notes])) from error
        self.classes = sorted(self._train)
        self.has_test_images = self._test is not None
        if not self.has_test_images:
            self.notes = (HOLD_OUT, *self.notes)

    def _read_layout(self, root: Path) -> None:
        folders = self._subfolders(root)
        inside = {name.lower(): path for name, path in folders.items()}
        train = next((inside[name] for name in TRAIN if name in inside), root)
        tests = [inside[name] for name in TEST if name in inside]
        if not self._subfolders(train) and inside.keys() - {*TRAIN, *TEST}:
            train = root  # a class that happens to be called "train", as in CIFAR-100
        if train == root and "images" in folders and (root / annotations.CUB).is_file():
            train, test = folders["images"], root / annotations.CUB
            images = list(self._images(train))
            self._train, self._test = annotations.cub(root, images)
            self._note_unlisted(images, "images.txt", *self._train.values(), *self._test.values())
        elif train == root and any(self._subfolders(test) for test in tests):
            raise InputError(f"{root} has {tests[0].name}/ but no train/ folder beside it")
        else:
            self._train, self._test, test = self._class_folders(train), None, root
            if train != root and tests:
                test = next(filter(self._is_labelled, tests), tests[0])
                self._test = self._test_classes(test)
                if len(tests) > 1:
                    self.note(f"Test images come from {test.name}/.")
        if train != root:
            unused = [f"{name}/" for name, path in folders.items() if path not in (train, test)]
            self.left_out(f"beside {train.name}/", unused)
            self._note_loose(root)
        _check(self._train, train, self._test, test)

    def _is_labelled(self, test: Path) -> bool:
        return _is_annotated(test) or bool(self._subfolders(test).keys() & self._train.keys())

    def _test_classes(self, test: Path) -> _Classes:
        if not _is_annotated(test):
            return self._class_folders(test)
        images = list(self._images(test))
        classes = annotations.tiny_imagenet(test / annotations.TINY, images)
        self._note_unlisted(images, annotations.TINY, *classes.values())
        return classes

    def _list(self, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        if self._test is None:
            return hold_out(self._paths(self._train[name]), f"class folder {self._train[name]}")
        return self._paths(self._train[name]), self._paths(self._test[name])

    def width(self, item: str) -> int:
        with Image.open(item) as image:
            return image.width

    def read(self, items: Sequence[Any], size: int) -> np.ndarray:
        def one(path: str) -> np.ndarray:
            return square(open_image(path, size, bits), size)

        def decode() -> np.ndarray:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                return np.stack(list(pool.map(one, items)))

        bits = self.bits(items)
        return cached_for(items, f"pixels-{size}-{bits}", decode)

    def bits(self, paths: Sequence[str]) -> int:
        """How many bits of a 16-bit image are used. Only such an image makes all be looked at."""
        return self._depth if _survey(paths).any() else 16

    @cached_property
    def _depth(self) -> int:
        parts = [
            self._paths(each) for each in (*self._train.values(), *(self._test or {}).values())
        ]
        bits = depth.shared([*chain(*parts)], np.concatenate([*map(_survey, parts)]))
        self.note(f"The 16-bit images use {bits} bits, so {2**bits - 1} is white in all of them.")
        return bits

    def _paths(self, images: Path | list[str]) -> list[str]:
        return sorted(self._images(images) if isinstance(images, Path) else images, key=normal)

    def _class_folders(self, folder: Path) -> dict[str, Path]:
        found = self._subfolders(folder)
        self._note_loose(folder)
        for name, path in found.items():
            if not any(self._images(path)):
                raise InputError(f"the class {name!r} has no images in {path}")
        return found

    def _subfolders(self, folder: Path) -> dict[str, Path]:
        return {normal(e.name): Path(e.path) for e in self._entries(folder) if e.is_dir()}

    def _images(self, folder: Path) -> Iterator[str]:
        for entry in self._entries(folder):
            if entry.is_dir():
                yield from self._images(Path(entry.path))
            elif _is_image(entry.name):
                yield entry.path

    def _entries(self, folder: Path) -> Iterator[os.DirEntry[str]]:
        dangling = []
        with os.scandir(folder) as entries:
            for entry in (entry for entry in entries if _shown(entry.name)):
                if entry.is_symlink() and not _is_image(entry.name) and not os.path.exists(entry):
                    dangling.append(entry.path)
                else:  # a missing image is an error, when it is read
                    yield entry
        self.left_out("as dangling links", self._relative(dangling))

    def _note_loose(self, folder: Path) -> None:
        loose = [e.path for e in self._entries(folder) if e.is_file() and _is_image(e.name)]
        self.left_out("as images in no class folder", self._relative(loose))

    def _note_unlisted(self, images: list[str], file: str, *listed: list[str]) -> None:
        self.left_out(f"as not in {file}", self._relative(set(images).difference(*listed)))

    def _relative(self, paths: Iterable[str]) -> list[str]:
        return [normal(Path(path).relative_to(self._root).as_posix()) for path in paths]


def open_image(path: str, size: int, bits: int) -> Image.Image:
    """An upright RGB image. A large JPEG is decoded at no more than it needs, twice `size`."""
    try:
        with Image.open(path) as image:
            image.draft(None, (2 * size, 2 * size))
            return as_rgb(ImageOps.exif_transpose(image), bits)
    except depth.UNREADABLE as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def cached_for(paths: Sequence[str], what: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """`compute()`, kept on disk until one of the files changes."""
    try:
        stamps = [(os.path.abspath(p), (s := os.stat(p)).st_size, s.st_mtime_ns) for p in paths]
    except FileNotFoundError as error:
        raise InputError(f"the image {error.filename} is gone, or is a dangling link") from error
    return sources.cached(f"decoded/{what}-{digest(stamps)}", compute)


def _survey(paths: Sequence[str]) -> np.ndarray:
    return cached_for(paths, "bits", partial(depth.survey, paths))


def _check(train: _Classes, where: Path, test: _Classes | None, where_test: Path) -> None:
    if len(train) < 2:
        only = f"only {next(iter(train))!r}" if train else "none"
        raise InputError(f"{where} needs a folder for each of at least two classes, and has {only}")
    if test is None:
        return
    if missing := sorted(set(train) - set(test)):
        flat = (
            ""
            if test or where_test.is_file()
            else ": it is flat, and needs a folder for each class"
        )
        raise InputError(f"{where_test} has no test images of the class {missing[0]!r}{flat}")
    if extra := sorted(set(test) - set(train)):
        raise InputError(f"{where_test} has the class {extra[0]!r}, which has no training images")


def _is_annotated(test: Path) -> bool:
    return (test / annotations.TINY).is_file() and (test / "images").is_dir()


def _shown(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _is_image(name: str) -> bool:
    return _shown(name) and name.lower().endswith(_IMAGES)
