"""Layers on tables: each computes every distinct activation once (see `_layouts`).

A table is a tensor [rows, channels] with its `Layout`. Pointwise layers need nothing here, since
they act on the rows as they are.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref import _layouts
from cilref._layouts import Layout, Window

_PRODUCTS = 2**23  # elements of scratch for a convolution: 32 MiB, about a last-level cache
_MIN_BLOCK = 32  # output channels at a time; fewer would starve the matrix product


def tabulate(x: Tensor, baseline: Tensor, variables: Tensor, layout: Layout) -> Tensor:
    """The table of the masked inputs. [C, H, W] twice, [H, W] -> [rows, C]."""
    position, subset = _layouts.contents(layout, x.device)
    absent = variables.flatten()[position] & ~subset != 0
    return torch.where(absent[:, None], baseline.flatten(1).T[position], x.flatten(1).T[position])


def convolve(rows: Tensor, layout: Layout, window: Window, weight: Tensor, bias: Tensor) -> Tensor:
    """Multiply each distinct input row by each tap's weights once, then sum gathered products."""
    phases, bags = _layouts.convolution(layout, window, rows.device)
    inputs = [rows if phase.rows is None else rows.index_select(0, phase.rows) for phase in phases]
    counts = [len(x) * len(phase.taps) for x, phase in zip(inputs, phases, strict=True)]
    block = len(weight)
    while rows.is_cpu and block > _MIN_BLOCK and sum(counts) * block > _PRODUCTS:
        block = (block + 1) // 2
    scratch = rows.new_empty((sum(counts) + 1) * block)
    out = rows.new_empty(len(bags.offsets), len(weight))
    for first in range(0, len(weight), block):
        by_tap = weight[first : first + block].flatten(2).permute(2, 0, 1)  # [taps, out, in]
        width = by_tap.shape[1]
        products = scratch[: (sum(counts) + 1) * width].view(-1, width)
        products[-1] = bias[first : first + block]  # every bag ends with this row
        for x, phase, part in zip(inputs, phases, products[:-1].split(counts), strict=True):
            taps = by_tap[phase.taps].flatten(0, 1)
            torch.mm(x, taps.T, out=part.view(len(x), len(taps)))
        sums = F.embedding_bag(bags.indices, products, bags.offsets, mode="sum")
        if block == len(weight):
            return sums
        out[:, first : first + block] = sums
    return out


def pool(rows: Tensor, layout: Layout, window: Window, mode: str) -> Tensor:
    """The "sum" or the "max" over a window."""
    bags = _layouts.pooling(layout, window, rows.device)
    return F.embedding_bag(bags.indices, rows, bags.offsets, mode=mode)


def average(rows: Tensor, layout: Layout) -> Tensor:
    """Global average pooling: along each line of the map, then over the lines."""
    across, down = Window((1, layout.width)), Window((layout.height, 1))
    lines = pool(rows, layout, across, "sum")
    return pool(lines, _layouts.slide(layout, across), down, "sum").div_(len(layout.sees))


def spread(rows: Tensor, layout: Layout, target: Layout) -> Tensor:
    """The same values in a layout whose positions see more."""
    if layout == target:
        return rows
    return rows.index_select(0, _layouts.rows_for(layout, target, rows.device))


def select(rows: Tensor, layout: Layout, target: Layout, size: int, batch: int) -> Tensor:
    """The table of one batch of `size` subsets, in a layout from `_layouts.narrow`."""
    position, _ = _layouts.contents(target, rows.device)
    shifts = _layouts.shifts(layout, size, rows.device)
    index = _layouts.rows_for(layout, target, rows.device) + shifts[batch % len(shifts)][position]
    return rows.index_select(0, index)
