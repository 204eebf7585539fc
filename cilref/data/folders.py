"""Class folders: DIR/train/<class>/ with DIR/test/ or DIR/val/, or DIR/<class>/ alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cilref.config import InputError, digest
from cilref.data import sources
from cilref.data.sources import HOLD_OUT, TEST, TRAIN, Source, as_rgb, hold_out, normal, square

# The last few need a Pillow plug-in. They are listed so that they fail by name, and are not lost.
_IMAGES = tuple(
    ".jpg .jpeg .jpe .jfif .png .bmp .webp .tif .tiff .gif .ppm .pgm .pbm .avif .jp2 "
    ".heic .heif .jxl .dcm".split()
)
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


class Folder(Source):
    def __init__(self, root: Path) -> None:
        self.name = normal(root.resolve().name) + "/"
        inside = {name.lower(): path for name, path in _subfolders(root).items()}
        train = next((inside[name] for name in TRAIN if name in inside), root)
        tests = [inside[name] for name in TEST if name in inside]
        if not _subfolders(train) and inside.keys() - {*TRAIN, *TEST}:
            train = root  # a class that happens to be called "train", as in CIFAR-100
        if train == root and any(_subfolders(test) for test in tests):
            raise InputError(f"{root} has {tests[0].name}/ but no train/ folder beside it")
        self._train, self._test = _classes(train), None
        self.classes = sorted(self._train)
        self.notes = (HOLD_OUT,)
        if train != root and tests:
            test = next((test for test in tests if _subfolders(test)), tests[0])
            self._test = _classes(test, like=self._train)
            self.notes = (f"Test images come from {test.name}/.",) if len(tests) > 1 else ()
        if loose := sum(map(_is_image, os.listdir(train))):
            self.notes += (f"{loose} images in {train.name}/ are in no class folder, and unused.",)

    def _list(self, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        train = sorted(_images(self._train[name]), key=normal)
        if self._test is None:
            return hold_out(train, f"class folder {self._train[name]}")
        return train, sorted(_images(self._test[name]), key=normal)

    def width(self, item: str) -> int:
        with Image.open(item) as image:
            return image.width

    def read(self, items: Sequence[Any], size: int) -> np.ndarray:
        def decode() -> np.ndarray:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                return np.stack(list(pool.map(lambda p: square(open_image(p, size), size), items)))

        return cached_for(items, f"pixels-{size}", decode)


def open_image(path: str, size: int) -> Image.Image:
    """An upright RGB image. A large JPEG is decoded at no more than it needs, twice `size`."""
    try:
        with Image.open(path) as image:
            image.draft(None, (2 * size, 2 * size))
            return as_rgb(ImageOps.exif_transpose(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def cached_for(paths: Sequence[str], what: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """`compute()`, kept on disk until one of the files changes."""
    stamps = [(os.path.abspath(p), (s := os.stat(p)).st_size, s.st_mtime_ns) for p in paths]
    return sources.cached(f"decoded/{what}-{digest(stamps)}", compute)


def _classes(folder: Path, like: dict[str, Path] | None = None) -> dict[str, Path]:
    found = _subfolders(folder)
    if like is None and len(found) < 2:
        only = f"only {next(iter(found))!r}" if found else "none"
        raise InputError(
            f"{folder} needs a folder for each of at least two classes, and has {only}"
        )
    if missing := sorted(set(like or ()) - set(found)):
        flat = "" if found else ": it is flat, and needs a folder for each class"
        raise InputError(f"{folder} has no folder for the class {missing[0]!r}{flat}")
    if like and (extra := sorted(set(found) - set(like))):
        raise InputError(f"{folder} has the class {extra[0]!r}, which has no training folder")
    for name, path in found.items():
        if not any(_images(path)):
            raise InputError(f"the class {name!r} has no images in {path}")
    return found


def _subfolders(folder: Path) -> dict[str, Path]:
    with os.scandir(folder) as entries:
        return {normal(e.name): Path(e.path) for e in entries if e.is_dir() and _shown(e.name)}


def _images(folder: Path) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir() and _shown(entry.name):
                yield from _images(Path(entry.path))
            elif _is_image(entry.name):
                yield entry.path


def _shown(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _is_image(name: str) -> bool:
    return _shown(name) and name.lower().endswith(_IMAGES)
