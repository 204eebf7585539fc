"""A dense 3×3 convolution by Winograd's F(4×4, 3×3): 36 products in place of 144.

It is an identity, not an approximation. A correlation of 3 taps with 6 inputs is the transpose of
a product of two polynomials, and that product is known from its values at 6 points.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

# The points, with ∞ as the sixth. Reciprocal pairs keep the rounding low.
_POINTS = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_TILE = len(_POINTS) - 1  # outputs along each side of a tile
_SPAN = _TILE + 2  # inputs along each side, and so products


def kernel_of(weight: Tensor) -> Tensor:
    """[out, in, 3, 3] -> the kernel's values at each pair of points, [6, 6, in, out]."""
    powers = _powers(3)
    values = torch.kron(powers, powers).to(weight) @ weight.reshape(-1, 9).T
    return values.view(_SPAN, _SPAN, *weight.shape[:2]).mT.contiguous()


def convolve(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Stride 1, zero padding 1. x: [H, W, B, in]; kernel: from `kernel_of` -> [H, W, B, out]."""
    height, width, batch, channels = x.shape
    into_rows, out_of_rows = _transforms(height, x.dtype, x.device)
    into_columns, out_of_columns = _transforms(width, x.dtype, x.device)
    strips = (into_rows @ x.view(height, -1)).view(_SPAN, -1, width, batch * channels)
    sums = x.new_empty(_SPAN, strips.shape[1], width, batch * len(bias))
    for point in range(_SPAN):  # a strip at a time, which stays in the cache
        for strip, out in zip(strips[point], sums[point], strict=True):
            products = torch.bmm((into_columns @ strip).view(_SPAN, -1, channels), kernel[point])
            torch.mm(out_of_columns, products.view(len(into_columns), -1), out=out)
    result = out_of_rows @ sums.view(len(into_rows), -1)
    return result.view(height, width, batch, -1).add_(bias)


def _powers(terms: int) -> Tensor:
    """Evaluates a polynomial of `terms` coefficients at each point. -> [6, terms]."""
    rows = [[point**i for i in range(terms)] for point in _POINTS]
    at_infinity = [0] * (terms - 1) + [1]
    return torch.tensor([*rows, at_infinity], dtype=torch.float64, device="cpu")


@lru_cache
def _transforms(side: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Both transforms for all the tiles along one side: [6·tiles, side] and [side, 6·tiles]."""
    tiles = math.ceil(side / _TILE)
    into = torch.zeros(_SPAN, tiles, tiles * _TILE + 2, dtype=torch.float64, device="cpu")
    out_of = torch.zeros(tiles * _TILE, _SPAN, tiles, dtype=torch.float64, device="cpu")
    for tile in range(tiles):
        first = tile * _TILE
        into[:, tile, first : first + _SPAN] = torch.linalg.inv(_powers(_SPAN)).T
        out_of[first : first + _TILE, :, tile] = _powers(_TILE).T
    into = into.flatten(0, 1)[:, 1 : side + 1]  # without the padding
    out_of = out_of.flatten(1)[:side]
    return into.to(device, dtype).contiguous(), out_of.to(device, dtype).contiguous()
