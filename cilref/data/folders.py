"""Image files in a folder, as a source. `arrangements` finds the class and the part of each."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cilref.config import InputError
from cilref.data import images
from cilref.data.arrangements import Arrangement
from cilref.data.caching import cached
from cilref.data.sources import Items, Source
from cilref.data.text import normal, readable

_FULL_SIZE = 2**16  # no JPEG is larger


class Folder(Source):
    def __init__(self, root: Path) -> None:
        self.name = readable(root.resolve().name) + "/"
        self._root = root
        self._checksums: dict[tuple[str, ...], str] = {}
        self._marks: dict[str, int] = {}
        self._first_seen: dict[str, tuple[str, str]] = {}  # by real path: the part, and the path
        try:
            self._train, self._test = Arrangement(root, self.left_out).read()
        except InputError as error:  # what was left out may be the cause
            raise InputError("\n".join([str(error), *self.notes])) from error
        self.classes = list(self._train)
        self.has_test_images = bool(self._test)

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
        new = [path for path in items if path not in self._marks]
        if new:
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
        key = tuple(paths)
        if key not in self._checksums:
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
        bits = int(used.max())
        if bits < 16 and in_colour.any():
            example = [*chain(*parts)][in_colour.argmax()]
            raise InputError(
                f"the 16-bit images use only {bits} bits, and of those with colour or "
                f"transparency, such as {example}, only the top 8 of "
                "16 can be read: scale them to the full range, or save them with 8 bits"
            )
        self.note(f"The 16-bit images use {bits} bits, so {2**bits - 1} is white in all of them.")
        return bits

    def _bits_used(self, paths: Sequence[str]) -> np.ndarray:
        return cached(f"decoded/bits-{self.checksum(paths)}", partial(images.bits_used, paths))

    def _list(self, name: str) -> Items:
        train = sorted(self._train[name], key=normal)
        test = sorted(self._test.get(name, []), key=normal)
        self._refuse_files_of_other_part(train, "train")
        self._refuse_files_of_other_part(test, "test")
        return train, test

    def _refuse_files_of_other_part(self, paths: list[str], part: str) -> None:
        real_folder = cache(os.path.realpath)  # far quicker than resolving every file's path
        for path in paths:
            target = os.path.realpath(path) if os.path.islink(path) else path
            folder, file = os.path.split(target)
            real = os.path.join(real_folder(folder), file)
            first_part, first = self._first_seen.setdefault(real, (part, path))
            if first_part != part:
                raise InputError(
                    f"{first} and {path} are the same file, so it would be both trained on and "
                    "tested on: remove the link that leads from one to the other"
                )


def _of_each(paths: Sequence[str], decode: Callable[[str], Any]) -> np.ndarray:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return np.stack(list(pool.map(decode, paths)))
