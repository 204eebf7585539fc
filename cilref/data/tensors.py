"""Data as tensors. A label is its class's place in the learning order."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cilref.config import LARGE_IMAGES, MAX_RESIDENT, InputError, digest
from cilref.data import augment, copies
from cilref.data.augment import Augmentation
from cilref.data.folders import Folder
from cilref.data.images import mark, open_image
from cilref.data.sources import Source, cached, normal
from cilref.interactions import patch_variables

CIFAR_STATISTICS = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_THREADS = 6  # at most, for streaming; each holds a batch of bytes
Limits = tuple[int | None, int | None]  # the most training and test images to take of a class
WHOLE: Limits = (None, None)


class Samples(Protocol):
    """A training set or a test set, sorted by class."""

    labels: Tensor  # on the CPU

    def load(
        self, batches: Sequence[Tensor], augmentation: Augmentation, flip: bool = True
    ) -> Iterator[Tensor]:
        """For each tensor of indices, its samples before normalisation.

        Without `flip`, an augmentation that is given by its name mirrors no image.
        """


@dataclass
class Data:
    classes: list[str]  # their names
    train: Samples
    test: Samples
    average: Tensor  # of the training samples, before normalisation
    mean: Tensor  # and `std`: the normalisation
    std: Tensor
    fingerprint: str  # changes whenever the samples or their labels do
    notes: tuple[str, ...] = ()

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def baseline(self) -> Tensor:
        """What a masked variable takes: the mean of the training inputs."""
        return self.normalise(self.average)

    def normalise(self, x: Tensor) -> Tensor:
        x = (self.send(x) - self.mean) / self.std
        # Activations take their input's layout, and mps gets channels-last gradients wrong.
        return x.contiguous() if self.device.type == "mps" else x

    def send(self, x: Tensor) -> Tensor:
        """To the device. Only CUDA can do that safely without making the host wait."""
        if self.mean.is_cuda and x.is_cpu and torch.accelerator.is_available():
            x = x.pin_memory()  # a large copy from other memory would wait all the same
        return x.to(self.device, non_blocking=self.mean.is_cuda)

    def batches(
        self,
        samples: Samples,
        batches: Sequence[Tensor],
        augmentation: Augmentation = "none",
        flip: bool = True,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """(inputs, labels) on the device, for each tensor of indices."""
        for indices, x in zip(batches, samples.load(batches, augmentation, flip), strict=True):
            views = len(x) // len(indices)
            labels = samples.labels[indices].repeat(views)
            yield self.normalise(x), self.send(labels)

    def variables(self, patches: Sequence[int]) -> Tensor:
        """The map from input elements to variables, as `interactions.mask` takes it."""
        return patch_variables(patches, self.average.shape[1], self.average.shape[2])

    def picture(self, x: Tensor) -> np.ndarray | None:
        """A sample as people see it, uint8 [H, W, 3], or None if it is no image."""
        return x.permute(1, 2, 0).round().byte().cpu().numpy()


def sample_by_class(labels: Tensor, classes: range, each: int | None) -> list[Tensor]:
    """For each class, the indices of `each` of its samples (None: all), in a seeded order."""
    members = [torch.where(labels == label)[0] for label in classes]
    return [m[np.random.RandomState(0).permutation(len(m))[:each]] for m in members]


def draw_probes(
    by_class: Sequence[Tensor], count: int, seed: int = 0, classes_drawn_from: int | None = None
) -> Tensor:
    """The indices of a step's probes. Its classes take turns, so any first few are balanced too.

    In a step of `classes_drawn_from` classes or more, the seed also draws the order of the turns.
    """
    if seed:
        by_class = [m[np.random.RandomState(seed).permutation(len(m))] for m in by_class]
    if classes_drawn_from and len(by_class) >= classes_drawn_from:
        by_class = [by_class[c] for c in np.random.RandomState(seed).permutation(len(by_class))]
    in_turn = chain.from_iterable(zip_longest(*(members.tolist() for members in by_class)))
    return torch.tensor([index for index in in_turn if index is not None][:count])


@dataclass
class Resident:
    """Images held on the device, and augmented there a batch at a time."""

    pixels: Tensor  # uint8 [N, H, W, 3]
    labels: Tensor

    def load(
        self, batches: Sequence[Tensor], augmentation: Augmentation, flip: bool = True
    ) -> Iterator[Tensor]:
        for indices in batches:
            images = self.pixels[indices.to(self.pixels.device, non_blocking=self.pixels.is_cuda)]
            yield augment.batch(images, augmentation, flip).permute(0, 3, 1, 2)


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

    # Runs of earlier releases stored only the first word, which does not see every change.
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
    average = torch.from_numpy(total / len(parts[0].labels)).permute(2, 0, 1).float().to(device)
    mean, std = as_normalisation(*pixel_statistics(len(total)), device)
    names = [source.title(name) for name in classes]
    return Data(names, parts[0], parts[1], average, mean, std, fingerprint, source.notes)


def pixel_statistics(size: int) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and standard deviation by which images of this size are normalised."""
    return IMAGENET_STATISTICS if size >= LARGE_IMAGES else CIFAR_STATISTICS


def as_normalisation(mean: Sequence[float], std: Sequence[float], device: torch.device) -> Tensor:
    """From values for pixels in 0..1 to tensors for pixels in 0..255. -> [2, 3, 1, 1]."""
    return 255 * torch.tensor([mean, std], device=device).view(2, 3, 1, 1)
