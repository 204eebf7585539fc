"""Pillow's changes to an image, for a batch on any device, each image by an amount of its own.

Images are square, float [B, H, W, 3] in 0..255. Amounts are [B, 1, 1, 1]. Nothing here is random.
"""

import torch
from torch import Tensor

_FILL = 128  # where a moved image leaves a gap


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
