"""Layers on tables: each computes every distinct activation once (see `_layouts`).

A table is a tensor [rows, channels] with its `Layout`. Pointwise layers need nothing here, since
they act on the rows as they are.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import layouts
from cilref.enumeration.layouts import Layout, Window

_PRODUCTS = 2**23  # elements of scratch for a convolution: 32 MiB, about a last-level cache
_MIN_BLOCK = 32  # output channels at a time; fewer would starve the matrix product


@cache
def keep_freed_memory() -> None:
    """glibc hands freed memory back to the system, and faults it in again for the next image, until
    it has seen a block this large freed. That costs a third of a narrow ResNet's time.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def tabulate(x: Tensor, baseline: Tensor, variables: Tensor, layout: Layout) -> Tensor:
    """The table of the masked inputs. [C, H, W] twice, [H, W] -> [rows, C]."""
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
    phases, bags = layouts.convolution(layout, window, addend_layout, rows.device)
    inputs = [rows if phase.rows is None else rows.index_select(0, phase.rows) for phase in phases]
    counts = [len(x) * len(phase.taps) for x, phase in zip(inputs, phases, strict=True)]
    total, block = sum(counts) + len(addend), len(weight)
    while rows.is_cpu and block > _MIN_BLOCK and total * block > _PRODUCTS:
        block = (block + 1) // 2
    scratch = rows.new_empty(total * block)

    def channels(chosen: slice) -> Tensor:
        by_tap = weight[chosen].flatten(2).permute(2, 0, 1)  # [taps, out, in]
        products = scratch[: total * by_tap.shape[1]].view(total, -1)
        *parts, last = products.split([*counts, len(addend)])
        last.copy_(addend[:, chosen])
        for x, phase, part in zip(inputs, phases, parts, strict=True):
            taps = by_tap.index_select(0, phase.taps).flatten(0, 1)
            torch.mm(x, taps.T, out=part.view(len(x), len(taps)))
        return F.embedding_bag(bags.indices, products, bags.offsets, mode="sum")

    if block == len(weight):
        return channels(slice(None))
    out = rows.new_empty(len(bags.offsets), len(weight))
    for first in range(0, len(weight), block):
        out[:, first : first + block] = channels(slice(first, first + block))
    return out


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


def select(rows: Tensor, layout: Layout, target: Layout, size: int, batch: int) -> Tensor:
    """The table of one batch of `size` subsets, in a layout from `_layouts.narrow`."""
    position, _ = layouts.contents(target, rows.device)
    shifts = layouts.shifts(layout, size, rows.device)
    index = layouts.rows_for(layout, target, rows.device) + shifts[batch % len(shifts)][position]
    return rows.index_select(0, index)
