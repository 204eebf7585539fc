"""From a source's images to `Data`: held in memory, or streamed from disk."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cilref import augment
from cilref.augment import Augmentation
from cilref.config import LARGE_IMAGES, MAX_RESIDENT, InputError, digest
from cilref.data import copies
from cilref.data.autoaugment import auto_augment
from cilref.data.folders import Folder
from cilref.data.images import mark, open_image
from cilref.data.sources import Source, cached, normal
from cilref.samples import (
    Data,
    Pixels,
    Samples,
    image_data,
    sample_by_class,
)

_THREADS = 6  # at most, for streaming; each holds a batch of bytes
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


def _items_used(source: Source, classes: Sequence[str], limits: Limits) -> list[list[Any]]:
    """For each class, the training items and the test items that a run with these limits uses."""
    return [[*map(_sampled, pair, limits)] for pair in copies.items_of(source, classes)]


def _sampled(items: Sequence[Any], limit: int | None) -> Sequence[Any]:
    """The items that `sample_by_class` takes, placed so that it gives them in the same order."""
    if limit is None or limit >= len(items):
        return items
    (taken,) = sample_by_class(labels_for([len(items)]), range(1), limit)
    (places,) = sample_by_class(labels_for([limit]), range(1), limit)
    return [items[i] for i in taken[places.argsort()].tolist()]


def in_memory(
    source: Source, classes: Sequence[str], size: int, device: torch.device, limits: Limits = WHOLE
) -> Data:
    items = _items_used(source, classes, limits)
    if (needed := sum(len(a) + len(b) for a, b in items) * size * size * 3) > MAX_RESIDENT:
        raise InputError(
            f"{source.name} at {size} pixels takes {needed / 2**30:.1f} GiB, over the limit of "
            f"{MAX_RESIDENT // 2**30} GiB for data in memory: use fewer --classes or a smaller "
            f"--size. Class folders stream from disk at {LARGE_IMAGES} pixels and more"
        )
    fingerprint, parts, total = hashlib.sha256(), [], np.zeros((size, size, 3))
    marks = []
    for part in (0, 1):
        labels = labels_for([len(pair[part]) for pair in items])
        pixels = np.empty((len(labels), size, size, 3), np.uint8)
        for label, pair in enumerate(items):
            pixels[labels.numpy() == label] = images = source.read(pair[part], size)
            if part == 0:
                total += images.sum(axis=0)
        fingerprint.update(pixels.data)
        fingerprint.update(labels.numpy().data)
        parts.append(Resident(torch.from_numpy(pixels).to(device), labels))
        marks.append([mark(image) for image in pixels])
    data = _image_data(source, classes, parts, total, fingerprint.hexdigest()[:16], device)
    data.notes += copies.check(source, items, marks)
    return data


@dataclass
class _Streamed:
    """Large images, such as ImageNet's, which a few threads read from disk as they are needed.

    Pillow decodes and resizes without the GIL. Unlike processes, threads cost nothing to start,
    and they work inside worker processes and in scripts with no `__main__` guard.
    """

    paths: Sequence[str]
    labels: Tensor
    size: int
    bits: int

    def load(
        self, batches: Sequence[Tensor], augmentation: Augmentation, flip: bool = True
    ) -> Iterator[Tensor]:
        # A seed for each batch makes the result the same for any number of threads.
        seed = 0 if augmentation == "none" else int(torch.randint(2**31, (), device="cpu"))
        views, threads = self._views(augmentation, flip), min(os.cpu_count() or 1, _THREADS)
        pool = ThreadPoolExecutor(threads, "loader")
        jobs = (pool.submit(self._batch, each, views, seed + i) for i, each in enumerate(batches))
        try:
            ahead = deque(islice(jobs, threads))
            while ahead:
                ahead.extend(islice(jobs, 1))
                yield ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def summary(self) -> np.ndarray:
        """A record of the images' "total" [H, W, 3] and their "marks", from one pass over them."""
        total, marks = np.zeros((self.size, self.size, 3)), []
        for x in self.load(torch.arange(len(self.paths), device="cpu").split(8), "none"):
            total += x.numpy().sum(axis=0, dtype=float).transpose(1, 2, 0)
            marks += [mark(image) for image in x.numpy()]
        fields = [("total", float, total.shape), ("marks", np.int64, (len(marks),))]
        return np.array((total, marks), fields)

    def _batch(self, indices: Tensor, views: Sequence[Any], seed: int) -> Tensor:
        """-> uint8 [views · B, 3, size, size]."""
        images = (open_image(self.paths[i], self.size, self.bits) for i in indices.tolist())
        with _OwnGenerator(seed):
            changed = [[view(image) for view in views] for image in images]
        pixels = np.stack(
            [image for same_view in zip(*changed, strict=True) for image in same_view]
        )
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()

    def _views(self, augmentation: Augmentation, flip: bool) -> Sequence[Any]:
        from torchvision import transforms as T  # it takes seconds, and few runs need it

        if not isinstance(augmentation, str):
            return augmentation
        if augmentation == "none":
            return [T.Compose([T.Resize(self.size * 256 // 224), T.CenterCrop(self.size)])]
        mirror = T.RandomHorizontalFlip(augment.flip_chance(flip))
        standard = T.Compose([T.RandomResizedCrop(self.size), mirror])
        if augmentation == "two views":
            return [T.Compose([standard, T.ColorJitter(brightness=63 / 255), T.AutoAugment()])] * 2
        return [standard]


class _OwnGenerator(TorchFunctionMode):
    """Within it, this thread draws from a generator of its own, and not from the global one."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        draws = func in (torch.rand, torch.randint, torch.randperm, Tensor.uniform_)
        return func(*args, **(kwargs or {}) | ({"generator": self._generator} if draws else {}))


def streamed(
    source: Folder, classes: Sequence[str], size: int, device: torch.device, limits: Limits = WHOLE
) -> Data:
    """Every image is decoded once here, so that a damaged one is found before training."""
    items = _items_used(source, classes, limits)
    bits = min(source.bits(paths) for paths in chain(*items))
    totals, checksums = np.zeros((2, size, size, 3)), []
    marks: list[list[int]] = [[], []]
    for pair in items:
        for part, paths in enumerate(pair):
            checksums.append(source.checksum(paths))
            files = _Streamed(paths, labels_for([len(paths)]), size, bits)
            summary = cached(f"decoded/summary-{size}-{bits}-{checksums[-1]}", files.summary)
            totals[part] += summary["total"]
            marks[part] += summary["marks"].tolist()
    parts = [
        _Streamed([*chain(*part)], labels_for([*map(len, part)]), size, bits)
        for part in zip(*items, strict=True)
    ]

    def listing(paths: Sequence[str]) -> list[tuple[str, int]]:
        return [(normal(os.path.basename(path)), os.path.getsize(path)) for path in paths]

    # The fingerprint has two words: one from names, sizes and pixels, and one from the bytes.
    outline = digest([[digest([*map(listing, pair)]) for pair in items], totals.sum()])
    data = _image_data(source, classes, parts, totals[0], f"{outline} {digest(checksums)}", device)
    data.notes += copies.check(source, items, marks)
    return data


def labels_for(counts: list[int]) -> Tensor:
    return torch.repeat_interleave(torch.tensor(counts, device="cpu"))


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
