"""Large images, such as ImageNet's, which a few threads read from disk as they are needed.

Pillow decodes and resizes without the GIL. Unlike processes, threads cost nothing to start, and
they work inside worker processes and in scripts with no `__main__` guard.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cilref import augment
from cilref.augment import Augmentation
from cilref.data.images import mark, open_image

_THREADS = 6  # at most; each holds a batch of bytes


@dataclass
class Streamed:
    """A training set or a test set, as `samples.Samples` asks."""

    paths: Sequence[str]
    labels: Tensor
    size: int
    bits: int

    def load(
        self, batches: Sequence[Tensor], augmentation: Augmentation, flip: bool = True
    ) -> Iterator[Tensor]:
        # A seed for each batch makes the result the same for any number of threads.
        seed = 0 if augmentation == "none" else int(torch.randint(2**31, (), device="cpu"))
        views = self._views(augmentation, flip)
        threads = min(os.cpu_count() or 1, _THREADS)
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
        total = np.zeros((self.size, self.size, 3))
        marks = []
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
        by_view = zip(*changed, strict=True)
        pixels = np.stack([image for same_view in by_view for image in same_view])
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
        kwargs = kwargs or {}
        if func in (torch.rand, torch.randint, torch.randperm, Tensor.uniform_):
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)
