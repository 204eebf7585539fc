"""Augmentation of images in memory, a whole batch at a time. Pixels are [B, H, W, 3] in 0..255.

torchvision gives all the images of a batch the same random draw, and calling it for each image in
turn takes three to ten times as long. So each image's draws are made here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

AUGMENTATIONS = ("none", "standard", "two views")
# One of those names, or views such as MoCo's. A view is called on a streamed picture, and its
# `batch` method on floats in memory.
Augmentation = str | Sequence[Any]
_GREY = 128  # fills the gap that a moved image leaves


def batch(images: Tensor, augmentation: Augmentation, flip: bool = True) -> Tensor:
    """uint8 -> float. "two views" doubles the batch: all first views, then all second ones."""
    if not isinstance(augmentation, str):
        views: Sequence[Any] = augmentation
        return torch.cat([view.batch(images.float()) for view in views])
    if augmentation == "none":
        return images.float()
    if augmentation == "standard":
        return _standard(images, flip)
    return _cutout(auto_augment(_standard(torch.cat([images, images]), flip).byte()).float())


def flip_chance(flip: bool) -> float:
    return 0.5 if flip else 0


def _standard(images: Tensor, flip: bool) -> Tensor:
    """Pad by an eighth of the side (4 of 32 pixels), crop anywhere, mirror half, and brighten."""
    count, side, device = len(images), images.shape[1], images.device
    pad = side // 8
    corners = torch.randint(2 * pad + 1, (2, count, 1), device=device)
    rows, columns = torch.arange(side, device=device) + corners
    mirrored = torch.rand(count, 1, device=device) < flip_chance(flip)
    columns = torch.where(mirrored, columns.flip(1), columns)
    padded, wide = F.pad(images, (0, 0, pad, pad, pad, pad)), side + 2 * pad
    each = torch.arange(count, device=device)[:, None, None]
    places = (each * wide + rows[..., None]) * wide + columns[:, None]
    cropped = padded.flatten(0, 2).index_select(0, places.flatten()).view(images.shape)
    factor = torch.empty(count, 1, 1, 1, device=device).uniform_(-1, 1) * 63 / 255 + 1
    return brightness(cropped, factor)


def _cutout(images: Tensor) -> Tensor:
    """Zero a square of half the side. Its centre is anywhere, so the edges may clip it."""
    count, side, device = len(images), images.shape[1], images.device
    offsets = torch.arange(side, device=device) - torch.randint(side, (2, count, 1), device=device)
    rows, columns = (-(side // 4) <= offsets) & (offsets < side // 4)
    return images.masked_fill_((rows[..., None] & columns[:, None])[..., None], 0)


def auto_augment(images: Tensor) -> Tensor:
    """Cubuk et al. 2019: each uint8 image draws one of the CIFAR-10 policy's pairs of operations.

    Images that drew the same operation at the same level go through it together.
    """
    from torchvision import transforms as T  # it takes seconds, and few runs need it

    policy, count = T.AutoAugment(T.AutoAugmentPolicy.CIFAR10).policies, len(images)
    pairs = torch.randint(len(policy), (count,), device="cpu").tolist()
    x = images.permute(0, 3, 1, 2).contiguous()
    for stage in (0, 1):
        lots = torch.rand(count, device="cpu").tolist()
        signs = (2 * torch.randint(2, (count,), device="cpu") - 1).tolist()
        alike: dict[tuple[str, int], list[int]] = {}
        for i, (name, chance, level) in enumerate(policy[pair][stage] for pair in pairs):
            if lots[i] < chance:
                alike.setdefault((name, signs[i] * (level or 0)), []).append(i)
        for (name, level), members in alike.items():
            rows = torch.tensor(members, device="cpu").to(
                images.device, non_blocking=images.is_cuda
            )
            x.index_copy_(0, rows, policy_operation(x.index_select(0, rows), name, level))
    return x.permute(0, 2, 3, 1).contiguous()


def policy_operation(x: Tensor, name: str, level: int) -> Tensor:
    """x is uint8 [B, 3, H, W], and the level is from −9 to 9. The amounts are PyCIL's."""
    from torchvision.transforms.v2 import functional as T

    factor, shear, angle = 1 + level / 10, level / 30, math.radians(30 * level / 9)
    shift, cos, sin = 2 * 150 / 331 * level / 9, math.cos(angle), math.sin(angle)
    operations: dict[str, Callable[[], Tensor]] = {
        "AutoContrast": lambda: _stretch(x),
        "Brightness": lambda: T.adjust_brightness(x, factor),
        "Color": lambda: T.adjust_saturation(x, factor),
        "Contrast": lambda: T.adjust_contrast(x, factor),
        "Equalize": lambda: T.equalize(x),
        "Invert": lambda: T.invert(x),
        "Posterize": lambda: T.posterize(x, 8 - round(4 * abs(level) / 9)),
        "Rotate": lambda: _warp(x, [[cos, -sin, 0], [sin, cos, 0]], "nearest"),
        "Sharpness": lambda: _sharpen(x, factor),
        "ShearY": lambda: _warp(x, [[1, 0, 0], [shear, 1, shear]], "bicubic"),
        "Solarize": lambda: T.solarize(x, min(256 * (1 - abs(level) / 9), 255)),
        "TranslateX": lambda: _warp(x, [[1, 0, shift], [0, 1, 0]], "nearest"),
        "TranslateY": lambda: _warp(x, [[1, 0, 0], [0, 1, shift]], "nearest"),
    }
    return operations[name]()


def _stretch(x: Tensor) -> Tensor:
    """torchvision's `autocontrast`, which makes the host wait while it picks out flat channels."""
    x = x.float()
    low, high = x.amin(dim=(2, 3), keepdim=True), x.amax(dim=(2, 3), keepdim=True)
    stretched = (x - low) / ((high - low) * (1 / 255))
    return torch.where(high > low, stretched, x).clamp(0, 255).byte()


def _sharpen(x: Tensor, factor: float) -> Tensor:
    """torchvision's `adjust_sharpness`, which makes the host wait while its kernel is sent."""
    if min(x.shape[2:]) < 3:
        return x
    x = x.float()
    inner = x[..., 1:-1, 1:-1]
    blurred = ((9 * F.avg_pool2d(x, 3, stride=1) + 4 * inner) / 13).round()
    inner.add_(blurred - inner, alpha=1 - factor)
    return x.clamp(0, 255).byte()


def _warp(x: Tensor, matrix: list[list[float]], mode: str) -> Tensor:
    """The matrix says where each point comes from, in an image that spans −1 to 1."""
    if x.is_mps and mode == "bicubic":  # not every release of torch has that kernel there
        return _warp(x.cpu(), matrix, mode).to(x.device)
    theta = torch.tensor([matrix], device="cpu").to(x.device, non_blocking=x.is_cuda)
    grid = F.affine_grid(theta, [1, *x.shape[1:]], False).expand(len(x), -1, -1, -1)
    moved = F.grid_sample(x.float(), grid, mode, "border", False).clamp(0, 255).round().byte()
    return moved.masked_fill(grid.abs().amax(dim=3)[:, None] > 1, _GREY)


def change(images: Tensor, chosen: Tensor, how: Callable[..., Tensor], *amounts: Tensor) -> None:
    """Apply one of the operations below to the chosen images, in place.

    `chosen` and the amounts are [B] and on the CPU, so that choosing never waits for a GPU.
    """
    if len(rows := chosen.nonzero()[:, 0]):
        own = rows, *(amount[rows, None, None, None] for amount in amounts)
        rows, *sent = (each.to(images.device, non_blocking=images.is_cuda) for each in own)
        images[rows] = how(images.index_select(0, rows), *sent)


# MoCo's operations. Each is torchvision's, but gives each image an amount of its own: [B, 1, 1, 1].


def grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=3)
    return (0.299 * red + 0.587 * green + 0.114 * blue).expand_as(images)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * factor).clamp_(max=255)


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
    last, taps = images.shape[1] - 1, torch.arange(-radius, radius + 1, device=images.device)
    pixel = torch.arange(last + 1, device=images.device)
    source = last - (last - (taps[:, None] + pixel).abs()).abs()
    kernel = (-((taps / sigma.flatten(1)) ** 2) / 2).softmax(dim=1)
    weights = torch.einsum("bt,tij->bij", kernel, (source[..., None] == pixel).float())
    return _mixed(images, weights, weights)


def _mixed(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """New rows and columns as weighted sums of the old. Weights: [B, new, old]."""
    return torch.einsum("bxj,byjc->byxc", columns, torch.einsum("byi,bijc->byjc", rows, images))
