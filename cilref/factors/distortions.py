"""MoCo's augmentations, on a batch [B, H, W, 3] in 0..255.

Each is torchvision's, but gives each image an amount of its own: [B, 1, 1, 1].
"""

from collections.abc import Callable

import torch
from torch import Tensor


def change(images: Tensor, chosen: Tensor, how: Callable[..., Tensor], *amounts: Tensor) -> None:
    """Apply one of the operations below to the chosen images, in place.

    `chosen` and the amounts are [B] and on the CPU, so that choosing never waits for a GPU.
    """
    rows = chosen.nonzero()[:, 0]
    if len(rows) == 0:
        return

    def sent(tensor: Tensor) -> Tensor:
        return tensor.to(images.device, non_blocking=images.is_cuda)

    own_amounts = [sent(amount[rows, None, None, None]) for amount in amounts]
    rows = sent(rows)
    images[rows] = how(images.index_select(0, rows), *own_amounts)


def grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=3)
    return (0.299 * red + 0.587 * green + 0.114 * blue).expand_as(images)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(grey(images), images, factor).clamp_(0, 255)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    mean = grey(images)[..., :1].mean(dim=(1, 2), keepdim=True)
    return torch.lerp(mean, images, factor).clamp_(0, 255)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn the colour wheel, whose sixths begin at red, yellow, green, cyan, blue and magenta."""
    red, green, blue = images.split(1, dim=3)
    top = red.maximum(green).maximum(blue)
    chroma = top - red.minimum(green).minimum(blue)
    angle = torch.where(top == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    angle = torch.where(top == red, green - blue, angle) / chroma.clamp(min=1e-6) + 6 * turns
    sixths = torch.cat([angle + 5, angle + 3, angle + 1], dim=3) % 6
    return top - chroma * sixths.minimum(4 - sixths).clamp(0, 1)


def solarise(images: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(images < threshold, images, 255 - images)


def mirror(images: Tensor) -> Tensor:
    return images.flip(2)


def zoom(images: Tensor, top: Tensor, left: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Enlarge a box to the whole image, bilinearly."""
    side = images.shape[1]
    pixel = torch.arange(side, device=images.device)

    def weights(start: Tensor, length: Tensor) -> Tensor:
        source = ((pixel[:, None] + 0.5) * length / side - 0.5).clamp(min=0).minimum(length - 1)
        return (1 - (start + source - pixel).abs()).clamp(min=0)[:, 0]

    return _mixed(images, weights(top, height), weights(left, width))


def blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Gaussian, with the image reflected at its edges."""
    last = images.shape[1] - 1
    taps = torch.arange(-radius, radius + 1, device=images.device)
    pixel = torch.arange(last + 1, device=images.device)
    source = last - (last - (taps[:, None] + pixel).abs()).abs()
    kernel = (-((taps / sigma.flatten(1)) ** 2) / 2).softmax(dim=1)
    weights = torch.einsum("bt,tij->bij", kernel, (source[..., None] == pixel).float())
    return _mixed(images, weights, weights)


def _mixed(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """New rows and columns as weighted sums of the old. Weights: [B, new, old]."""
    return torch.einsum("bxj,byjc->byxc", columns, torch.einsum("byi,bijc->byjc", rows, images))
