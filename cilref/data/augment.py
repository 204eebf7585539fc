"""Augmentation of images in memory, a whole batch at a time. Pixels are [B, H, W, 3] in 0..255.

torchvision gives all the images of a batch the same random draw. Calling it for each image in turn
takes two to seven times as long as this module, and would keep a GPU waiting.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

_FILL = 128  # the grey of the gap that a moved image leaves


class View(Protocol):
    """An augmentation in both forms: for one streamed picture, and for a batch of floats."""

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
    """Apply one of the operations below to the chosen images, in place.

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
        "AutoContrast": (autocontrast,),
        "Brightness": (brightness, factor),
        "Color": (saturation, factor),
        "Contrast": (contrast, factor),
        "Equalize": (equalise,),
        "Invert": (invert,),
        "Posterize": (posterise, 2 ** (4 * level).round()),
        "Rotate": (rotate, math.radians(30) * signed),
        "Sharpness": (sharpness, factor),
        "ShearY": (shear, 0.3 * signed),
        "Solarize": (solarise, 256 * (1 - level)),
        "TranslateX": (translate, still, shift),
        "TranslateY": (translate, shift, still),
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
    return brightness(images, factor)


def _cutout(images: Tensor) -> Tensor:
    """Zero a square of half the side. Its centre is anywhere, so the edges may clip it."""
    side = images.shape[1]
    offsets = torch.arange(side, device=images.device) - _integers(side, images)
    rows, columns = (-(side // 4) <= offsets) & (offsets < side // 4)
    return images.masked_fill_((rows[..., None] & columns[:, None])[..., None], 0)


def _integers(limit: int, images: Tensor) -> Tensor:
    """A row and a column for each image. -> [2, B, 1]."""
    return torch.randint(limit, (2, len(images), 1), device=images.device)


# The operations. Each is Pillow's, for square float images on any device. None is random: each
# image has an amount of its own, and the amounts are [B, 1, 1, 1].


def grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=3)
    return (0.299 * red + 0.587 * green + 0.114 * blue).expand_as(images)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * factor).clamp_(max=255)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return _away_from(grey(images), images, factor)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return _away_from(grey(images)[..., :1].mean(dim=(1, 2), keepdim=True), images, factor)


def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    """Away from a 3×3 mean in which the centre counts five times. The border stays."""
    smooth, rows = images.clone(), images[:, :-2] + images[:, 1:-1] + images[:, 2:]
    square = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    smooth[:, 1:-1, 1:-1] = (square + 4 * images[:, 1:-1, 1:-1]) / 13
    return _away_from(smooth, images, factor)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn the colour wheel, whose sixths begin at red, yellow, green, cyan, blue and magenta."""
    red, green, blue = images.split(1, dim=3)
    top = red.maximum(green).maximum(blue)
    chroma = top - red.minimum(green).minimum(blue)
    angle = torch.where(top == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    angle = torch.where(top == red, green - blue, angle) / chroma.clamp(min=1e-6) + 6 * turns
    sixths = torch.cat([angle + 5, angle + 3, angle + 1], dim=3) % 6
    return top - chroma * sixths.minimum(4 - sixths).clamp(0, 1)


def invert(images: Tensor) -> Tensor:
    return 255 - images


def solarise(images: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(images < threshold, images, 255 - images)


def posterise(images: Tensor, step: Tensor) -> Tensor:
    return (images / step).floor() * step


def autocontrast(images: Tensor) -> Tensor:
    """Stretch each channel to 0..255, unless it is flat."""
    low, high = images.amin(dim=(1, 2), keepdim=True), images.amax(dim=(1, 2), keepdim=True)
    return torch.where(high > low, (images - low) * 255 / (high - low), images)


def equalise(images: Tensor) -> Tensor:
    """Flatten each channel's histogram: a level becomes the number of darker pixels, scaled."""
    levels = images.flatten(1, 2).long()
    counts = images.new_zeros(len(images), 256, 3)
    counts.scatter_add_(1, levels, torch.ones_like(levels, dtype=counts.dtype))
    darker = counts.cumsum(dim=1) - counts
    step = darker.gather(1, levels.amax(dim=1, keepdim=True)) // 255
    table = ((darker + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step[:, None] > 0, table.gather(1, levels).view_as(images), images)


def mirror(images: Tensor) -> Tensor:
    return images.flip(2)


def translate(images: Tensor, up: Tensor, left: Tensor) -> Tensor:
    y, x = _centres(images)
    return _filled(_at(images, y + up, x + left), y + up, x + left)


def rotate(images: Tensor, radians: Tensor) -> Tensor:
    """Anticlockwise, about the middle."""
    middle, cos, sin = images.shape[1] / 2, radians.cos(), radians.sin()
    y, x = (centres - middle for centres in _centres(images))
    y, x = middle + cos * y + sin * x, middle + cos * x - sin * y
    return _filled(_at(images, y, x), y, x)


def shear(images: Tensor, slope: Tensor) -> Tensor:
    """Move column x up by slope · x, through a cubic on the four nearest rows."""
    y, x = _centres(images)
    y = y + slope * x
    a, b, c, d = (_at(images, y + offset, x) for offset in (-1.5, -0.5, 0.5, 1.5))
    t = (y - 0.5) % 1
    cubic = b + t * (c - a + t * (2 * (a - b) + c - d + t * (b - a + d - c)))
    return _filled(cubic.clamp(0, 255), y, x)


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


def _away_from(plain: Tensor, images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(plain, images, factor).clamp_(0, 255)


def _mixed(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """New rows and columns as weighted sums of the old. Weights: [B, new, old]."""
    return torch.einsum("bxj,byjc->byxc", columns, torch.einsum("byi,bijc->byjc", rows, images))


def _centres(images: Tensor) -> tuple[Tensor, Tensor]:
    """The y and x of the pixels' centres. -> [H, 1, 1] and [W, 1]."""
    centres = torch.arange(images.shape[1], device=images.device) + 0.5
    return centres[:, None, None], centres[:, None]


def _at(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """The pixel nearest to each point."""
    side = images.shape[1]
    index = y.clamp(0, side - 1).long() * side + x.clamp(0, side - 1).long()
    return images.flatten(1, 2).gather(1, index.flatten(1, 2).expand(-1, -1, 3)).view_as(images)


def _filled(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return images.masked_fill((y.minimum(x) < 0) | (y.maximum(x) >= images.shape[1]), _FILL)
