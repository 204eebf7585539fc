"""Layers on tables: each computes every distinct activation once (see `layouts`).

A table is a tensor [rows, channels] with its `Layout`. Pointwise layers need nothing here, since
they act on the rows as they are.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import layouts
from cilref.enumeration.layouts import Layout, Window

_PRODUCTS = 2**23  # elements of scratch, past which a CPU convolves a line of the map at a time


@cache
def keep_freed_memory() -> None:
    """glibc hands freed memory back to the system, and faults it in again for the next image, until
    it has seen a block this large freed. That costs a third of a narrow ResNet's time.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def tabulate(x: Tensor, baseline: Tensor, variables: Tensor, layout: Layout) -> Tensor:
    """The table of the masked inputs. [C, H, W] twice, and [H, W] -> [rows, C]."""
    position, subset = layouts.contents(layout, x.device)
    absent = (variables.flatten()[position] & ~subset) != 0
    return torch.where(absent[:, None], baseline.flatten(1).T[position], x.flatten(1).T[position])


def tap_major(weight: Tensor) -> Tensor:
    """The same weights, laid out as `convolve` reads them. Worth it if they are used again."""
    return weight.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)


def convolve(
    rows: Tensor,
    layout: Layout,
    window: Window,
    weight: Tensor,
    bias: Tensor,
    addend: Tensor | None = None,
    addend_layout: Layout | None = None,
) -> Tensor:
    """Multiply each distinct input row by each tap's weights once, then sum gathered products.

    `addend` joins each sum, with the bias. It is a table that sees no more than the output.
    """
    outputs, inputs, *kernel = weight.shape
    by_tap = weight.flatten(2).permute(2, 0, 1).contiguous()  # [taps, out, in]
    products = layout.rows * math.prod(kernel) * outputs // math.prod(window.stride)
    by_line = rows.is_cpu and products > _PRODUCTS
    bands = layouts.convolution(layout, window, addend_layout, by_line, rows.device)
    scratch = rows.new_empty(max(band.products for band in bands), outputs)
    sums = []
    for band in bands:
        made = 0
        for taps, which in band.phases:
            x = rows[which] if isinstance(which, slice) else rows.index_select(0, which)
            weights = by_tap.index_select(0, taps).view(-1, inputs)
            count = x.shape[0] * taps.shape[0]
            torch.mm(x, weights.T, out=scratch[made : made + count].view(x.shape[0], -1))
            made += count
        if addend is None:
            scratch[made] = bias
        else:
            torch.add(addend[band.addend], bias, out=scratch[made : band.products])
        sums.append(F.embedding_bag(band.bags.indices, scratch, band.bags.offsets, mode="sum"))
    return torch.cat(sums) if by_line else sums[0]


def pool(rows: Tensor, layout: Layout, window: Window, mode: str) -> Tensor:
    """The "sum", the "mean" or the "max" over a window."""
    bags = layouts.pooling(layout, window, rows.device)
    return F.embedding_bag(bags.indices, rows, bags.offsets, mode=mode)


def average(rows: Tensor, layout: Layout) -> Tensor:
    """Global average pooling: along each line of the map, then over the lines."""
    across = Window((1, layout.width))
    down = Window((layout.height, 1))
    lines = pool(rows, layout, across, "sum")
    return pool(lines, layouts.slide(layout, across), down, "sum").div_(len(layout.sees))


def spread(rows: Tensor, layout: Layout, target: Layout) -> Tensor:
    """The same values in a layout whose positions see more."""
    if layout == target:
        return rows
    return rows.index_select(0, layouts.rows_for(layout, target, rows.device))
