"""Images and their labels in an .npz file."""

import zipfile
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cilref.config import MAX_RESIDENT, InputError
from cilref.data.images import mark, squares
from cilref.data.sources import TEST, TRAIN, Items, Source
from cilref.data.text import normal, readable

_IMAGES = ("x", "images", "data", "imgs")
_LABELS = ("y", "labels", "targets")
_ONE = 1.001  # the brightest pixel of images in 0..1, with room for rounding


class Arrays(Source):
    """An .npz file. It is read without pickles, and an item is a part and a row."""

    def __init__(self, path: Path) -> None:
        self.name = readable(path.name)
        self._path = path
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not an .npz file, or is cut short")
        with zipfile.ZipFile(path) as archive:
            sizes = {m.filename.removesuffix(".npy"): m.file_size for m in archive.infolist()}
        self._keys = _find_keys(list(sizes), path)
        size = sum(sizes[images] for images, _ in self._keys)
        if size > MAX_RESIDENT:
            raise InputError(
                f"{path} unpacks to {size / 2**30:.1f} GiB, over the limit of "
                f"{MAX_RESIDENT // 2**30} GiB for data in memory: use class folders"
            )
        self._labels = [self._read_labels(labels) for _, labels in self._keys]
        values = np.unique(self._labels[0]).tolist()
        self.classes = [normal(str(value)) for value in values]
        self._values = dict(zip(self.classes, values, strict=True))
        self._check_classes(values)
        self.has_test_images = len(self._keys) == 2
        self.left_out("as other arrays", list(set(sizes).difference(*self._keys)))

    def _list(self, name: str) -> Items:
        parts = [
            [(part, row) for row in np.flatnonzero(labels == self._values[name])]
            for part, labels in enumerate(self._labels)
        ]
        return parts[0], parts[1] if self.has_test_images else []

    def read(self, items: Sequence[Any], size: int) -> np.ndarray:
        part, _ = items[0]
        images, scale = self._images[part]
        chosen = images[[row for _, row in items]]
        if chosen.dtype != np.uint8 or scale != 1:
            chosen = (chosen.astype(np.float32) * scale).round().astype(np.uint8)
        return squares(chosen, size)

    def marks(self, items: Sequence[Any]) -> list[int]:
        return [mark(self._images[part][0][row]) for part, row in items]

    def where(self, item: Any) -> str:
        part, row = item
        return f"{self._keys[part][0]}[{row}]"

    def width(self, item: Any) -> int:
        part, _ = item
        images, _ = self._images[part]
        return int(images.shape[2])

    @cached_property
    def _images(self) -> list[tuple[np.ndarray, int]]:
        """Each part as [N, H, W] or [N, H, W, C], with the factor that takes it to 0..255."""
        parts = []
        for (key, labels_key), labels in zip(self._keys, self._labels, strict=True):
            where = f"{self._path}: {key}"
            images = _channels_last(self._load(key), where)
            if len(images) != len(labels):
                raise InputError(f"{where} has {len(images)} images, {labels_key} {len(labels)}")
            parts.append((images, _scale_of(images, where)))
        return parts

    def _check_classes(self, values: list[Any]) -> None:
        """`values` are the labels of the training part."""
        if len(values) < 2:
            raise InputError(f"{self._path} needs at least two classes, and has {len(values)}")
        in_one_part = set(values) ^ set(self._labels[-1].tolist())
        if in_one_part:
            odd = min(in_one_part, key=str)
            (_, has), (_, lacks) = self._keys if odd in values else self._keys[::-1]
            raise InputError(f"{self._path}: the class {odd!r} is in {has} but not in {lacks}")

    def _read_labels(self, key: str) -> np.ndarray:
        labels = self._load(key)
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            labels = labels.argmax(axis=1)
        if labels.ndim != 1:
            raise InputError(f"{self._path}: {key} has shape {labels.shape}, not a label an image")
        if labels.dtype.kind == "f":
            if not (np.isfinite(labels) & (labels == labels.round())).all():
                raise InputError(f"{self._path}: {key} has labels that are not whole numbers")
            return labels.astype(np.int64)
        return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels

    def _load(self, key: str) -> np.ndarray:
        try:
            with np.load(self._path, allow_pickle=False) as archive:
                return np.asarray(archive[key])
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{self._path}: cannot read {key} ({error}). It must be a whole array of numbers "
                "or strings, since pickles are never loaded"
            ) from error


def _channels_last(stored: np.ndarray, where: str) -> np.ndarray:
    """-> [N, H, W] for grey images, or else [N, H, W, 3 or 4]."""
    images = stored
    if images.ndim == 4 and images.shape[3] not in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if images.ndim < 3 or images.shape[3:] not in ((), (3,), (4,)):
        raise InputError(
            f"{where} has shape {stored.shape}, not [N, H, W], [N, H, W, C] or [N, C, H, W] with "
            "1, 3 or 4 channels"
        )
    return images


def _scale_of(images: np.ndarray, where: str) -> int:
    """The factor that takes the pixels to 0..255."""
    if images.dtype.kind not in "buif":
        raise InputError(f"{where} holds {images.dtype}, not numbers")
    low, high = float(images.min()), float(images.max())
    looks_normalised = images.dtype.kind == "f" and _ONE < high < 16
    if looks_normalised or not 0 <= low <= high <= 255:
        raise InputError(
            f"{where} has values from {low:g} to {high:g}: save pixels as 0..255 or 0..1, "
            "without normalising and without NaN"
        )
    return 255 if high <= _ONE else 1


def _find_keys(keys: list[str], path: Path) -> list[tuple[str, str]]:
    """(images, labels) for the training part, and for the test part if there is one."""
    if sorted(keys) == ["arr_0", "arr_1"]:
        return [("arr_0", "arr_1")]
    images, labels = _keys_of_part(keys, (*TRAIN, None))
    test_images, test_labels = _keys_of_part(keys, TEST)
    if images and labels and test_images and test_labels:
        return [(images, labels), (test_images, test_labels)]
    if images and labels and not test_images:
        return [(images, labels)]
    raise InputError(
        f"{path} holds {', '.join(keys) or 'nothing'}. It needs x and y, or x_train, y_train, "
        "x_test and y_test"
    )


def _keys_of_part(keys: list[str], names: Sequence[str | None]) -> tuple[str | None, str | None]:
    """(images, labels) under the first of a part's names that has images."""
    for name in names:
        images = _key_of(keys, _IMAGES, name)
        if images:
            return images, _key_of(keys, _LABELS, name)
    return None, None


def _key_of(keys: list[str], kinds: Sequence[str], part: str | None) -> str | None:
    """The key whose words are one of `kinds` and the part's name, in either order."""
    by_words = {frozenset(key.lower().split("_")): key for key in keys}
    for kind in kinds:
        words = frozenset([kind, part] if part else [kind])
        if words in by_words:
            return by_words[words]
    return None
