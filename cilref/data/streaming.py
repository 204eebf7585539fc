"""Large images, such as ImageNet's, read from their folders by a few threads when needed.

Pillow decodes and resizes without the GIL. Threads cost nothing to start, where a spawned process
imports torch anew, and they work inside worker processes and in scripts with no `__main__` guard.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchvision import transforms as T
from torchvision.transforms.functional import pil_to_tensor

from cilref.config import digest
from cilref.data.augment import Augmentation
from cilref.data.folders import Folder, cached_for, open_image
from cilref.data.sources import normal
from cilref.data.tensors import Data, image_data, labels_for

_WORKERS = 6  # at most; each holds a batch of bytes
_DRAWS = torch.rand, torch.randint, torch.randperm, Tensor.uniform_  # those of torchvision


def streamed(source: Folder, classes: Sequence[str], size: int, device: torch.device) -> Data:
    """Every image is decoded once here, so that a damaged one is found before training."""
    items = [source.items(name) for name in classes]
    total, listing = np.zeros((2, size, size, 3)), []
    bits = min(source.bits(paths) for paths in chain(*items))
    for train, test in items:
        compute = partial(_sum, train, test, size, bits)
        total += cached_for([*train, *test], f"sums-{size}-{bits}", compute)
        files = [
            [(normal(os.path.basename(p)), os.path.getsize(p)) for p in ps] for ps in (train, test)
        ]
        listing.append(digest(files))
    parts = [
        _Streamed([*chain(*part)], labels_for([*map(len, part)]), size, bits)
        for part in zip(*items, strict=True)
    ]
    return image_data(source, classes, parts, total[0], digest([listing, total.sum()]), device)


def _sum(train: Sequence[str], test: Sequence[str], size: int, bits: int) -> np.ndarray:
    """Of the training images, and of the test images. -> [2, H, W, 3]."""
    files = _Streamed([*train, *test], labels_for([len(train), len(test)]), size, bits)
    batches = torch.arange(len(files.paths)).split(8)
    total = torch.zeros(2, 3, size, size, dtype=torch.float64)
    for indices, images in zip(batches, files.load(batches, "none"), strict=True):
        total.index_add_(0, files.labels[indices], images.double())
    return total.permute(0, 2, 3, 1).numpy()


@dataclass
class _Streamed:
    paths: list[str]
    labels: Tensor
    size: int
    bits: int

    def load(self, batches: Sequence[Tensor], augmentation: Augmentation) -> Iterator[Tensor]:
        # A seed for each batch makes the result the same for any number of workers.
        seed = 0 if augmentation == "none" else int(torch.randint(2**31, ()))
        views, workers = _views(augmentation, self.size), min(os.cpu_count() or 1, _WORKERS)
        pool = ThreadPoolExecutor(workers, "loader")
        jobs = (pool.submit(self._batch, each, views, seed + i) for i, each in enumerate(batches))
        try:
            ahead = deque(islice(jobs, workers))
            while ahead:
                ahead.extend(islice(jobs, 1))
                yield ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _batch(self, indices: Tensor, views: Sequence[Any], seed: int) -> Tensor:
        """uint8 [views · B, 3, size, size]."""
        images = (open_image(self.paths[i], self.size, self.bits) for i in indices.tolist())
        with _Seeded(seed):
            changed = [[view(image) for view in views] for image in images]
        return torch.stack([pil_to_tensor(x) for same in zip(*changed, strict=True) for x in same])


def _views(augmentation: Augmentation, size: int) -> Sequence[Any]:
    if not isinstance(augmentation, str):
        return augmentation
    if augmentation == "none":
        return [T.Compose([T.Resize(size * 256 // 224), T.CenterCrop(size)])]
    standard = T.Compose([T.RandomResizedCrop(size), T.RandomHorizontalFlip()])
    if augmentation == "two views":
        return [T.Compose([standard, T.ColorJitter(brightness=63 / 255), T.AutoAugment()])] * 2
    return [standard]


class _Seeded(TorchFunctionMode):
    """Within it, this thread draws from a generator of its own, and not from the global one."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = {"generator": self._generator} if func in _DRAWS else {}
        return func(*args, **(kwargs or {}) | own)
