"""Large images, such as ImageNet's, read from their folders by loader workers when needed."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T
from torchvision.transforms.functional import pil_to_tensor

from cilref.config import InputError, digest
from cilref.data.augment import Augmentation
from cilref.data.folders import Folder, cached_for, open_image
from cilref.data.sources import normal
from cilref.data.tensors import Data, image_data, labels_for

_WORKERS = 6  # at most; each holds two batches of bytes
_FEW = 100  # images, for which starting workers is not worth it


def streamed(source: Folder, classes: Sequence[str], size: int, device: torch.device) -> Data:
    """Every image is decoded once here, so that a damaged one is found before training."""
    items = [source.items(name) for name in classes]
    total, listing = np.zeros((2, size, size, 3)), []
    for train, test in items:
        total += cached_for([*train, *test], f"sums-{size}", partial(_sum, train, test, size))
        files = [
            [(normal(os.path.basename(p)), os.path.getsize(p)) for p in ps] for ps in (train, test)
        ]
        listing.append(digest(files))
    parts = [
        _Streamed([*chain(*part)], labels_for([*map(len, part)]), size)
        for part in zip(*items, strict=True)
    ]
    return image_data(source, classes, parts, total[0], digest([listing, total.sum()]), device)


def _sum(train: Sequence[str], test: Sequence[str], size: int) -> np.ndarray:
    """Of the training images, and of the test images. -> [2, H, W, 3]."""
    files = _Streamed([*train, *test], labels_for([len(train), len(test)]), size)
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

    def load(self, batches: Sequence[Tensor], augmentation: Augmentation) -> Iterator[Tensor]:
        # A seed for each batch makes the result the same for any number of workers.
        seed = 0 if augmentation == "none" else int(torch.randint(2**31, ()))
        files = [[self.paths[i] for i in indices.tolist()] for indices in batches]
        loader = DataLoader(
            _Batches(files, self.size, augmentation, seed),
            batch_size=None,
            num_workers=min(os.cpu_count() or 1, _WORKERS) if sum(map(len, files)) > _FEW else 0,
            generator=torch.Generator(),
        )
        for images in loader:
            if isinstance(images, str):
                raise InputError(images)
            yield images


@dataclass
class _Batches(Dataset[Tensor | str]):
    files: list[list[str]]
    size: int
    augmentation: Augmentation
    seed: int

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, batch: int) -> Tensor | str:
        """uint8 [B, 3, size, size], or an error's text: a worker would wrap it in a traceback."""
        steps = [T.RandomResizedCrop(self.size), T.RandomHorizontalFlip()]
        if self.augmentation == "none":
            steps = [T.Resize(self.size * 256 // 224), T.CenterCrop(self.size)]
        if two_views := self.augmentation == "two views":
            steps += [T.ColorJitter(brightness=63 / 255), T.AutoAugment()]
        named = isinstance(self.augmentation, str)
        changes: Any = [T.Compose(steps)] * (2 if two_views else 1) if named else self.augmentation
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed + batch)
            try:
                images = (open_image(path, self.size) for path in self.files[batch])
                views = [[pil_to_tensor(change(image)) for change in changes] for image in images]
            except InputError as error:
                return str(error)
        return torch.stack([view for same in zip(*views, strict=True) for view in same])
