"""What `--data` can name. A source lists its classes without torch, and reads images on demand."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from platformdirs import user_cache_path

from cilref.config import MAX_RESIDENT, Config, InputError, Options, Probing
from cilref.files import replacing

TRAIN, TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")
HOLD_OUT = "There is no test set, so 20% of each class is held out (seed 0)."
Settings = tuple[Config, Probing]


class Source:
    """Classes of items. An item is whatever `read` needs to find one image."""

    name: str  # as tables and folders show it
    classes: list[str]  # sorted, so that a class's place is its id
    notes: tuple[str, ...] = ()
    has_test_images = True  # False: the test part is held out of the training images here
    fixed_protocol = False  # True: by default all its classes are used, in the order of their ids

    def items(self, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        """The training items and the test items of a class, listed once."""
        if name not in self._listed:
            self._listed[name] = self._list(name)
        return self._listed[name]

    def read(self, items: Sequence[Any], size: int) -> np.ndarray:
        """-> uint8 [items, size, size, 3]."""
        raise NotImplementedError

    def width(self, item: Any) -> int | None:
        """An image's own width in pixels, or None if it is drawn at any size."""
        return None

    def title(self, name: str) -> str:
        """The class's name for people."""
        return name

    def settings(self, options: Options, config: Config, probing: Probing) -> Settings:
        """Those of a run on this data. What is given is meant for images."""
        return config, probing

    def bytes_held(self, classes: Sequence[str], size: int) -> int:
        """At most, by a process that has loaded these classes."""
        images = sum(len(part) for name in classes for part in self.items(name))
        return min(images * 3 * size**2, MAX_RESIDENT)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes += (text,)

    def left_out(self, why: str, names: Sequence[str]) -> None:
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            self.note(f"Left out, {why}: {', '.join(sorted(names)[:5])}{more}.")

    def _list(self, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        raise NotImplementedError

    @cached_property
    def _listed(self) -> dict[str, tuple[Sequence[Any], Sequence[Any]]]:
        return {}


def hold_out(items: Sequence[Any], where: str) -> tuple[list[Any], list[Any]]:
    """Split one class as `HOLD_OUT` says."""
    if len(items) < 2:
        raise InputError(f"{where} has one image, and needs two: one to train on and one to test")
    order = np.random.RandomState(0).permutation(len(items))
    test, train = np.split(order, [max(round(len(items) / 5), 1)])
    return [items[i] for i in sorted(train)], [items[i] for i in sorted(test)]


def as_rgb(image: Image.Image, bits: int = 16) -> Image.Image:
    """8-bit colour. A 16-bit image uses `bits` of them. What is transparent becomes white."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> (bits - 8)).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its values have no standard range: save it as a PNG of 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def square(image: Image.Image, size: int) -> np.ndarray:
    """The central square, resized. -> uint8 [size, size, 3]."""
    return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR))


def squares(images: np.ndarray, size: int) -> np.ndarray:
    """uint8 [N, H, W] or [N, H, W, 3 or 4] -> [N, size, size, 3]."""
    if images.shape[1:] == (size, size, 3):
        return images
    return np.stack([square(as_rgb(Image.fromarray(image)), size) for image in images])


def normal(name: str) -> str:
    """macOS stores é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def cache() -> Path:
    """Where downloads and what is slow to compute are kept. All of it can be deleted."""
    return Path(os.environ.get("CILREF_CACHE") or user_cache_path("cilref"))


def cached(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """`compute()`, kept on disk under a name that says all it depends on."""
    file = cache() / f"{name}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(file))
    array = compute()
    with suppress(OSError), replacing(file) as stream:  # a full cache only costs time
        np.save(stream, array)
    return array
