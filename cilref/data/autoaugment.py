"""AutoAugment, which TagFex's two views get, for a whole batch of images at a time."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_GREY = 128  # fills the gap that a moved image leaves


def auto_augment(images: Tensor) -> Tensor:
    """Cubuk et al. 2019: each uint8 image draws one of the CIFAR-10 policy's pairs of operations.

    Images that drew the same operation at the same level go through it together.
    """
    from torchvision import transforms as T  # it takes seconds, and few runs need it

    policy = T.AutoAugment(T.AutoAugmentPolicy.CIFAR10).policies
    pairs = torch.randint(len(policy), (len(images),), device="cpu").tolist()
    x = images.permute(0, 3, 1, 2).contiguous()
    for stage in (0, 1):
        operations = [policy[pair][stage] for pair in pairs]
        for (name, level), members in _draw(operations).items():
            rows = torch.tensor(members, device="cpu").to(x.device, non_blocking=x.is_cuda)
            x.index_copy_(0, rows, policy_operation(x.index_select(0, rows), name, level))
    return x.permute(0, 2, 3, 1).contiguous()


def _draw(operations: list[tuple[str, float, int | None]]) -> dict[tuple[str, int], list[int]]:
    """Each image has a (name, chance, level). -> the images that get each name and signed level."""
    lots = torch.rand(len(operations), device="cpu").tolist()
    signs = (2 * torch.randint(2, (len(operations),), device="cpu") - 1).tolist()
    alike: dict[tuple[str, int], list[int]] = {}
    for i, (name, chance, level) in enumerate(operations):
        if lots[i] < chance:
            alike.setdefault((name, signs[i] * (level or 0)), []).append(i)
    return alike


def policy_operation(x: Tensor, name: str, level: int) -> Tensor:
    """x is uint8 [B, 3, H, W], and the level is from −9 to 9. The amounts are PyCIL's."""
    from torchvision.transforms.v2 import functional as T

    factor = 1 + level / 10
    shear = level / 30
    shift = 2 * 150 / 331 * level / 9
    angle = math.radians(30 * level / 9)
    cos, sin = math.cos(angle), math.sin(angle)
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
    is_outside = grid.abs().amax(dim=3) > 1
    return moved.masked_fill(is_outside[:, None], _GREY)
