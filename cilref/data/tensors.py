"""From a source's images to `Data`: held in memory, or streamed from disk."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilref.augment import Augmentation
from cilref.config import LARGE_IMAGES, MAX_RESIDENT, InputError, digest
from cilref.data import copies
from cilref.data.autoaugment import auto_augment
from cilref.data.caching import cached
from cilref.data.folders import Folder
from cilref.data.images import mark
from cilref.data.sources import Items, Source
from cilref.data.streaming import Streamed
from cilref.data.text import normal
from cilref.samples import Data, Pixels, Samples, image_data, sample_by_class

Limits = tuple[int | None, int | None]  # the most training and test images to take of a class
WHOLE: Limits = (None, None)


class Resident(Pixels):
    """Images in memory, with the augmentations that the plain form leaves out."""

    def augmented(self, images: Tensor, augmentation: Augmentation, flip: bool) -> Tensor:
        if isinstance(augmentation, str):
            return super().augmented(images, augmentation, flip)
        views: Sequence[Any] = augmentation
        return torch.cat([view.batch(images.float()) for view in views])

    def distorted(self, views: Tensor) -> Tensor:
        return auto_augment(views.byte()).float()


def in_memory(
    source: Source, classes: Sequence[str], size: int, device: torch.device, limits: Limits = WHOLE
) -> Data:
    items = _items_used(source, classes, limits)
    _check_room(source, items, size)
    fingerprint = hashlib.sha256()
    parts = []
    pixels_of_parts = []
    for by_class in zip(*items, strict=True):  # the training part, then the test part
        labels = labels_for([len(each) for each in by_class])
        pixels = np.empty((len(labels), size, size, 3), np.uint8)
        for label, each in enumerate(by_class):
            pixels[labels.numpy() == label] = source.read(each, size)
        fingerprint.update(pixels.data)
        fingerprint.update(labels.numpy().data)
        parts.append(Resident(torch.from_numpy(pixels).to(device), labels))
        pixels_of_parts.append(pixels)
    total = pixels_of_parts[0].sum(axis=0)
    marks = [[mark(image) for image in pixels] for pixels in pixels_of_parts]
    data = _image_data(source, classes, parts, total, fingerprint.hexdigest()[:16], device)
    data.notes += copies.check(source, items, marks)
    return data


def streamed(
    source: Folder, classes: Sequence[str], size: int, device: torch.device, limits: Limits = WHOLE
) -> Data:
    """Every image is decoded once here, so that a damaged one is found before training."""
    items = _items_used(source, classes, limits)
    bits = min(source.bits(paths) for paths in chain(*items))
    parts = []
    totals = np.zeros((2, size, size, 3))
    marks: list[list[int]] = [[], []]
    for part, by_class in enumerate(zip(*items, strict=True)):
        for paths in by_class:
            files = Streamed(paths, labels_for([len(paths)]), size, bits)
            name = f"decoded/summary-{size}-{bits}-{source.checksum(paths)}"
            summary = cached(name, files.summary)
            totals[part] += summary["total"]
            marks[part] += summary["marks"].tolist()
        labels = labels_for([len(paths) for paths in by_class])
        parts.append(Streamed(list(chain(*by_class)), labels, size, bits))
    fingerprint = _fingerprint_of_files(source, items, totals)
    data = _image_data(source, classes, parts, totals[0], fingerprint, device)
    data.notes += copies.check(source, items, marks)
    return data


def labels_for(counts: list[int]) -> Tensor:
    return torch.repeat_interleave(torch.tensor(counts, device="cpu"))


def _items_used(source: Source, classes: Sequence[str], limits: Limits) -> list[Items]:
    """For each class, the training items and the test items that a run with these limits uses."""
    most_train, most_test = limits
    return [
        (_sampled(train, most_train), _sampled(test, most_test))
        for train, test in copies.items_of(source, classes)
    ]


def _sampled(items: Sequence[Any], limit: int | None) -> Sequence[Any]:
    """The items that `sample_by_class` takes, placed so that it gives them in the same order."""
    if limit is None or limit >= len(items):
        return items
    (taken,) = sample_by_class(labels_for([len(items)]), range(1), limit)
    (places,) = sample_by_class(labels_for([limit]), range(1), limit)
    return [items[i] for i in taken[places.argsort()].tolist()]


def _check_room(source: Source, items: list[Items], size: int) -> None:
    needed = sum(map(len, chain(*items))) * size * size * 3
    if needed > MAX_RESIDENT:
        raise InputError(
            f"{source.name} at {size} pixels takes {needed / 2**30:.1f} GiB, over the limit of "
            f"{MAX_RESIDENT // 2**30} GiB for data in memory: use fewer --classes or a smaller "
            f"--size. Class folders stream from disk at {LARGE_IMAGES} pixels and more"
        )


def _fingerprint_of_files(source: Folder, items: list[Items], totals: np.ndarray) -> str:
    """Two words: one from the names, the sizes and the pixels' sum, and one from the bytes."""

    def listing(paths: Sequence[str]) -> list[tuple[str, int]]:
        return [(normal(os.path.basename(path)), os.path.getsize(path)) for path in paths]

    listings = [digest([listing(train), listing(test)]) for train, test in items]
    checksums = [source.checksum(paths) for paths in chain(*items)]
    return f"{digest([listings, totals.sum()])} {digest(checksums)}"


def _image_data(
    source: Source,
    classes: Sequence[str],
    parts: Sequence[Samples],
    total: np.ndarray,
    fingerprint: str,
    device: torch.device,
) -> Data:
    """Image data, given its two parts and the sum of the training images [H, W, 3]."""
    data = image_data(parts[0], parts[1], total, device)
    names = [source.title(name) for name in classes]
    return replace(data, classes=names, fingerprint=fingerprint, notes=source.notes)
