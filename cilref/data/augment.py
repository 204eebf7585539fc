"""Augmentation of resident images, a whole batch at a time. Pixels are [B, H, W, 3] in 0..255."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

AUGMENTATIONS = ("none", "standard", "two views")
Augmentation = str | Sequence[Callable[[Image.Image], Image.Image]]  # a name, or one for each view


def batch(images: Tensor, augmentation: Augmentation) -> Tensor:
    """uint8 -> float. "two views" doubles the batch: all first views, then all second ones."""
    if not isinstance(augmentation, str):
        return torch.cat([_one_by_one(view, images) for view in augmentation]).float()
    if augmentation == "none":
        return images.float()
    if augmentation == "standard":
        return _brighten(_crop_and_flip(images))
    return _cutout(_auto_augment(_brighten(_crop_and_flip(torch.cat([images, images])))))


def _crop_and_flip(images: Tensor) -> Tensor:
    """Pad by an eighth of the side (4 of 32 pixels), crop anywhere, and mirror half of them."""
    count, side, device = len(images), images.shape[1], images.device
    pad = side // 8
    rows, columns = torch.arange(side, device=device) + _integers(2 * pad + 1, images)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = F.pad(images, (0, 0, pad, pad, pad, pad))
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, rows[..., None], columns[:, None]]


def _brighten(images: Tensor) -> Tensor:
    factor = torch.empty(len(images), 1, 1, 1, device=images.device).uniform_(-1, 1) * 63 / 255 + 1
    return (images * factor).clamp_(max=255)


def _auto_augment(images: Tensor) -> Tensor:
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    return _one_by_one(AutoAugment(AutoAugmentPolicy.CIFAR10), images)


def _one_by_one(change: Callable[[Image.Image], Image.Image], images: Tensor) -> Tensor:
    changed = [np.asarray(change(Image.fromarray(x))) for x in images.byte().cpu().numpy()]
    return torch.from_numpy(np.stack(changed)).to(images)


def _cutout(images: Tensor) -> Tensor:
    """Zero a square of half the side. Its centre is anywhere, so the edges may clip it."""
    side = images.shape[1]
    offsets = torch.arange(side, device=images.device) - _integers(side, images)
    rows, columns = (-(side // 4) <= offsets) & (offsets < side // 4)
    return images.masked_fill_((rows[..., None] & columns[:, None])[..., None], 0)


def _integers(limit: int, images: Tensor) -> Tensor:
    """A row and a column for each image. -> [2, B, 1]."""
    return torch.randint(limit, (2, len(images), 1), device=images.device)
