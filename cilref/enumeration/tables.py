"""Layers on tables: each computes every distinct activation once (see `layouts`).

A table is a tensor [rows, channels] with its `Layout`. Pointwise layers need nothing here, since
they act on the rows as they are.
"""

import math
from functools import cache, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import layouts
from cilref.enumeration.layouts import Layout, Window

_PRODUCTS = 2**23  # elements of scratch, past which a CPU convolves a line of the map at a time
# Winograd's points, with ∞ as the sixth. Reciprocal pairs keep the rounding low.
_POINTS = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_TILE = len(_POINTS) - 1  # outputs along each side of a tile
_SPAN = _TILE + 2  # inputs along each side, and so products


@cache
def keep_freed_memory() -> None:
    """glibc hands freed memory back to the system, and faults it in again for the next image, until
    it has seen a block this large freed. That costs a third of a narrow ResNet's time.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def tabulate(x: Tensor, baseline: Tensor, variables: Tensor, layout: Layout) -> Tensor:
    """The table of the masked inputs. [C, H, W] twice, and [H, W] -> [rows, C]."""
    position, subset = layouts.contents(layout, x.device)
    absent = variables.flatten()[position] & ~subset != 0
    return torch.where(absent[:, None], baseline.flatten(1).T[position], x.flatten(1).T[position])


def tap_major(weight: Tensor) -> Tensor:
    """The same weights, laid out as `convolve` reads them. Worth it if they are used again."""
    return weight.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)


def convolve(
    rows: Tensor,
    layout: Layout,
    window: Window,
    weight: Tensor,
    addend: Tensor,
    addend_layout: Layout | None = None,
) -> Tensor:
    """Multiply each distinct input row by each tap's weights once, then sum gathered products.

    `addend` joins each sum. It is the bias [1, out], or a table that sees no more than the output.
    """
    by_tap = weight.flatten(2).permute(2, 0, 1)  # [taps, out, in]
    products = layout.rows * len(by_tap) * len(weight) // math.prod(window.stride)
    by_line = rows.is_cpu and products > _PRODUCTS
    bands = layouts.convolution(layout, window, addend_layout, by_line, rows.device)
    scratch, sums = rows.new_empty(max(band.products for band in bands), len(weight)), []
    for band in bands:
        made = 0
        for taps, which in band.phases:
            x = rows[which] if isinstance(which, slice) else rows.index_select(0, which)
            part = scratch[made : made + len(x) * len(taps)]
            torch.mm(x, by_tap.index_select(0, taps).flatten(0, 1).T, out=part.view(len(x), -1))
            made += len(part)
        scratch[made : band.products] = addend[band.addend]
        sums.append(F.embedding_bag(band.bags.indices, scratch, band.bags.offsets, mode="sum"))
    return torch.cat(sums) if by_line else sums[0]


def pool(rows: Tensor, layout: Layout, window: Window, mode: str) -> Tensor:
    """The "sum", the "mean" or the "max" over a window."""
    bags = layouts.pooling(layout, window, rows.device)
    return F.embedding_bag(bags.indices, rows, bags.offsets, mode=mode)


def average(rows: Tensor, layout: Layout) -> Tensor:
    """Global average pooling: along each line of the map, then over the lines."""
    across, down = Window((1, layout.width)), Window((layout.height, 1))
    lines = pool(rows, layout, across, "sum")
    return pool(lines, layouts.slide(layout, across), down, "sum").div_(len(layout.sees))


def spread(rows: Tensor, layout: Layout, target: Layout) -> Tensor:
    """The same values in a layout whose positions see more."""
    if layout == target:
        return rows
    return rows.index_select(0, layouts.rows_for(layout, target, rows.device))


def winograd_kernel(weight: Tensor) -> Tensor:
    """[out, in, 3, 3] -> the kernel's values at each pair of points, [6, 6, in, out]."""
    powers = _powers(3)
    values = torch.kron(powers, powers).to(weight) @ weight.reshape(-1, 9).T
    return values.view(_SPAN, _SPAN, *weight.shape[:2]).mT.contiguous()


def winograd(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """A dense 3×3 convolution by Winograd's F(4×4, 3×3): 36 products in place of 144.

    It is an identity, not an approximation. A correlation of 3 taps with 6 inputs is the transpose
    of a product of two polynomials, and that product is known from its values at 6 points.
    Stride 1, zero padding 1. x: [H, W, B, in]; kernel: from `winograd_kernel` -> [H, W, B, out].
    """
    height, width, batch, channels = x.shape
    into_rows, out_of_rows = _matrices(height, x.dtype, x.device)
    into_columns, out_of_columns = _matrices(width, x.dtype, x.device)
    strips = (into_rows @ x.view(height, -1)).view(_SPAN, -1, width, batch * channels)
    sums = x.new_empty(_SPAN, strips.shape[1], width, batch * len(bias))
    for point in range(_SPAN):  # a strip at a time, which stays in the cache
        for strip, out in zip(strips[point], sums[point], strict=True):
            products = torch.bmm((into_columns @ strip).view(_SPAN, -1, channels), kernel[point])
            torch.mm(out_of_columns, products.view(len(into_columns), -1), out=out)
    return (out_of_rows @ sums.view(len(into_rows), -1)).view(height, width, batch, -1).add_(bias)


def _powers(terms: int) -> Tensor:
    """Evaluates a polynomial of `terms` coefficients at each point. -> [6, terms]."""
    rows = [[point**i for i in range(terms)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")


@lru_cache
def _matrices(side: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Both transforms for all the tiles along one side: [6·tiles, side] and [side, 6·tiles]."""
    tiles = -(-side // _TILE)
    into = torch.zeros(_SPAN, tiles, tiles * _TILE + 2, dtype=torch.float64, device="cpu")
    out_of = torch.zeros(tiles * _TILE, _SPAN, tiles, dtype=torch.float64, device="cpu")
    for tile in range(tiles):
        first = tile * _TILE
        into[:, tile, first : first + _SPAN] = torch.linalg.inv(_powers(_SPAN)).T
        out_of[first : first + _TILE, :, tile] = _powers(_TILE).T
    into, out_of = into.flatten(0, 1)[:, 1 : side + 1], out_of.flatten(1)[:side]  # drop the padding
    return into.to(device, dtype).contiguous(), out_of.to(device, dtype).contiguous()
