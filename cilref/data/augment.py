"""Augmentation of resident images, a whole batch at a time. Pixels are [B, H, W, 3] in 0..255."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cilref.data import pixels


class View(Protocol):
    """An augmentation in both forms: for one streamed picture, and for a resident float batch."""

    def __call__(self, image: Image.Image) -> Image.Image: ...

    def batch(self, images: Tensor) -> Tensor: ...


AUGMENTATIONS = ("none", "standard", "two views")
Augmentation = str | Sequence[View]


def batch(images: Tensor, augmentation: Augmentation) -> Tensor:
    """uint8 -> float. "two views" doubles the batch: all first views, then all second ones."""
    if not isinstance(augmentation, str):
        return torch.cat([view.batch(images.float()) for view in augmentation])
    if augmentation == "none":
        return images.float()
    if augmentation == "standard":
        return _brighten(_crop_and_flip(images))
    return _cutout(auto_augment(_brighten(_crop_and_flip(torch.cat([images, images])))))


def change(images: Tensor, chosen: Tensor, how: Callable[..., Tensor], *amounts: Tensor) -> None:
    """Apply a function of `pixels` to the chosen images, in place.

    `chosen` and the amounts are [B] and on the CPU, so that choosing never waits for a GPU.
    """
    if len(rows := chosen.nonzero()[:, 0]):
        own = rows, *(amount[rows, None, None, None] for amount in amounts)
        rows, *sent = (each.to(images.device, non_blocking=images.is_cuda) for each in own)
        images[rows] = how(images.index_select(0, rows), *sent)


def auto_augment(images: Tensor) -> Tensor:
    """Cubuk et al. 2019: each image draws one of the CIFAR-10 policy's 25 pairs of operations."""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    policy, count = AutoAugment(AutoAugmentPolicy.CIFAR10).policies, len(images)
    pair = torch.randint(len(policy), (count,))
    for stage in zip(*policy, strict=True):
        names, chances, levels = zip(*stage, strict=True)
        happens = torch.rand(count) < torch.tensor(chances)[pair]
        level = torch.tensor([level or 0 for level in levels])[pair] / 9
        sign = 2 * torch.randint(2, (count,)) - 1
        images = images.floor()  # Pillow keeps whole numbers
        for name, operation in _operations(level, sign * level, images.shape[1]).items():
            drawn = torch.tensor([each == name for each in names])[pair]
            change(images, drawn & happens, *operation)
    return images


def _operations(level: Tensor, signed: Tensor, side: int) -> dict[str, tuple[Any, ...]]:
    """The policy's operations with their amounts, as in PyCIL. A level is in 0..1."""
    factor, shift, still = 1 + 0.9 * signed, 150 / 331 * side * signed, torch.zeros_like(level)
    return {
        "AutoContrast": (pixels.autocontrast,),
        "Brightness": (pixels.brightness, factor),
        "Color": (pixels.saturation, factor),
        "Contrast": (pixels.contrast, factor),
        "Equalize": (pixels.equalise,),
        "Invert": (pixels.invert,),
        "Posterize": (pixels.posterise, 2 ** (4 * level).round()),
        "Rotate": (pixels.rotate, math.radians(30) * signed),
        "Sharpness": (pixels.sharpness, factor),
        "ShearY": (pixels.shear, 0.3 * signed),
        "Solarize": (pixels.solarise, 256 * (1 - level)),
        "TranslateX": (pixels.translate, still, shift),
        "TranslateY": (pixels.translate, shift, still),
    }


def _crop_and_flip(images: Tensor) -> Tensor:
    """Pad by an eighth of the side (4 of 32 pixels), crop anywhere, and mirror half of them."""
    count, side, device = len(images), images.shape[1], images.device
    pad = side // 8
    rows, columns = torch.arange(side, device=device) + _integers(2 * pad + 1, images)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = F.pad(images, (0, 0, pad, pad, pad, pad))
    each = torch.arange(count, device=device)[:, None, None]
    wide = side + 2 * pad
    places = (each * wide + rows[..., None]) * wide + columns[:, None]
    return padded.flatten(0, 2).index_select(0, places.flatten()).view(images.shape)


def _brighten(images: Tensor) -> Tensor:
    factor = torch.empty(len(images), 1, 1, 1, device=images.device).uniform_(-1, 1) * 63 / 255 + 1
    return pixels.brightness(images, factor)


def _cutout(images: Tensor) -> Tensor:
    """Zero a square of half the side. Its centre is anywhere, so the edges may clip it."""
    side = images.shape[1]
    offsets = torch.arange(side, device=images.device) - _integers(side, images)
    rows, columns = (-(side // 4) <= offsets) & (offsets < side // 4)
    return images.masked_fill_((rows[..., None] & columns[:, None])[..., None], 0)


def _integers(limit: int, images: Tensor) -> Tensor:
    """A row and a column for each image. -> [2, B, 1]."""
    return torch.randint(limit, (2, len(images), 1), device=images.device)
