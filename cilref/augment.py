"""The recipe's augmentation, a whole batch at a time. Pixels are [B, H, W, 3] in 0..255.

torchvision gives all the images of a batch the same random draw, and calling it for each image in
turn takes three to ten times as long. So each image's draws are made here.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

AUGMENTATIONS = ("none", "standard", "two views")
# One of those names, or views such as MoCo's. A view is called on a streamed picture, and its
# `batch` method on floats in memory.
Augmentation = str | Sequence[Any]


def flip_chance(flip: bool) -> float:
    return 0.5 if flip else 0


def standard(images: Tensor, flip: bool) -> Tensor:
    """Pad by an eighth of the side (4 of 32 pixels), crop anywhere, mirror half, and brighten."""
    count, side = images.shape[:2]
    device = images.device
    pad = side // 8
    padded = F.pad(images, (0, 0, pad, pad, pad, pad))

    corners = torch.randint(2 * pad + 1, (2, count, 1), device=device)
    rows, columns = torch.arange(side, device=device) + corners  # [B, side] each
    mirrored = torch.rand(count, 1, device=device) < flip_chance(flip)
    columns = torch.where(mirrored, columns.flip(1), columns)

    # One lookup makes every crop. A pixel's place counts over all images, rows and columns.
    wide = side + 2 * pad
    image = torch.arange(count, device=device)[:, None, None]
    places = (image * wide + rows[..., None]) * wide + columns[:, None]
    cropped = padded.flatten(0, 2).index_select(0, places.flatten()).view(images.shape)

    factor = torch.empty(count, 1, 1, 1, device=device).uniform_(-1, 1) * 63 / 255 + 1
    return brightness(cropped, factor)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * factor).clamp_(max=255)


def cutout(images: Tensor) -> Tensor:
    """Zero a square of half the side. Its centre is anywhere, so the edges may clip it."""
    count, side = images.shape[:2]
    centres = torch.randint(side, (2, count, 1), device=images.device)
    offsets = torch.arange(side, device=images.device) - centres
    rows, columns = (-(side // 4) <= offsets) & (offsets < side // 4)
    return images.masked_fill_((rows[..., None] & columns[:, None])[..., None], 0)
