"""Data as tensors. A label is its class's place in the learning order.

Training asks of its data only what `Samples` lists. `from_tensors` gives the plain form, and
`data/` adds files, large images and audio-visual clips.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cilref import augment
from cilref.augment import Augmentation
from cilref.config import LARGE_IMAGES, InputError
from cilref.interactions import Patch, patch_variables

CIFAR_STATISTICS = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Samples(Protocol):
    """A training set or a test set."""

    labels: Tensor  # on the CPU

    def load(
        self, batches: Sequence[Tensor], augmentation: Augmentation, flip: bool = True
    ) -> Iterator[Tensor]:
        """For each tensor of indices, its samples before normalisation.

        Without `flip`, an augmentation that is given by its name mirrors no image.
        """


@dataclass
class Pixels:
    """Images held on the device, and augmented there a batch at a time."""

    pixels: Tensor  # uint8 [N, H, W, 3]
    labels: Tensor

    def load(
        self, batches: Sequence[Tensor], augmentation: Augmentation, flip: bool = True
    ) -> Iterator[Tensor]:
        for indices in batches:
            rows = indices.to(self.pixels.device, non_blocking=self.pixels.is_cuda)
            yield self.augmented(self.pixels[rows], augmentation, flip).permute(0, 3, 1, 2)

    def augmented(self, images: Tensor, augmentation: Augmentation, flip: bool) -> Tensor:
        """uint8 -> float. "two views" doubles the batch: all first views, then all second ones."""
        if augmentation == "standard":
            return augment.standard(images, flip)
        if augmentation == "two views":
            views = augment.standard(torch.cat([images, images]), flip)
            return augment.cutout(self.distorted(views))
        return images.float()

    def distorted(self, views: Tensor) -> Tensor:
        """Here the commands add AutoAugment to TagFex's two views. It needs torchvision."""
        return views


@dataclass
class Data:
    train: Samples
    test: Samples
    average: Tensor  # of the training samples, before normalisation
    mean: Tensor  # and `std`: the normalisation
    std: Tensor
    classes: Sequence[str] = ()  # their names
    fingerprint: str = ""  # changes whenever the samples or their labels do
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

    def take(self, samples: Samples, indices: Tensor) -> tuple[Tensor, Tensor]:
        """These inputs, as the network takes them and with no augmentation, and their labels."""
        return next(self.batches(samples, [indices]))

    def variables(self, patches: Sequence[Patch]) -> Tensor:
        """The map from input elements to variables, as `interactions.mask` takes it."""
        return patch_variables(patches, self.average.shape[1], self.average.shape[2])

    def picture(self, x: Tensor) -> np.ndarray | None:
        """A sample as people see it, uint8 [H, W, 3], or None if it is no image."""
        return x.permute(1, 2, 0).round().byte().cpu().numpy()


def from_tensors(x_train: Tensor, y_train: Tensor, x_test: Tensor, y_test: Tensor) -> Data:
    """The plain form. Images are uint8 [N, side, side, 3], and training happens on their device."""
    for x in (x_train, x_test):
        if x.dtype != torch.uint8 or x.dim() != 4 or x.shape[1:] != (x.shape[1], x.shape[1], 3):
            raise InputError(f"images are uint8 [N, side, side, 3], not {x.dtype} {list(x.shape)}")
    total = x_train.cpu().numpy().sum(axis=0)
    train = Pixels(x_train, y_train.cpu())
    test = Pixels(x_test, y_test.cpu())
    return image_data(train, test, total, x_train.device)


def image_data(train: Samples, test: Samples, total: np.ndarray, device: torch.device) -> Data:
    """Data of images, given its two parts and the sum of the training images [H, W, 3]."""
    average = torch.from_numpy(total / len(train.labels)).permute(2, 0, 1).float().to(device)
    mean, std = as_normalisation(*pixel_statistics(len(total)), device)
    return Data(train, test, average, mean, std)


def sample_by_class(labels: Tensor, classes: range, each: int | None = None) -> list[Tensor]:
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


def pixel_statistics(size: int) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and standard deviation by which images of this size are normalised."""
    return IMAGENET_STATISTICS if size >= LARGE_IMAGES else CIFAR_STATISTICS


def as_normalisation(mean: Sequence[float], std: Sequence[float], device: torch.device) -> Tensor:
    """From values for pixels in 0..1 to tensors for pixels in 0..255. -> [2, 3, 1, 1]."""
    return 255 * torch.tensor([mean, std], device=device).view(2, 3, 1, 1)
