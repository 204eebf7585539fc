"""The bookkeeping of activation sharing, across the passes of one model over one input.

Early tables cover all 2**n subsets and are small, and a narrow network needs no others. Where a map
would not fit in memory, or sharing no longer pays, the model starts again, once for each small
batch of subsets. Whole tables are still computed once: a later pass only keeps count until it
reaches one that was kept for it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import layouts, tables, winograd
from cilref.enumeration.layouts import Layout, Window

# What moving one number costs, in multiply-adds: to write a product, and to gather it into a sum.
_WRITE, _GATHER = 20, 30
_WINOGRAD = 0.4  # its time, as a share of a dense convolution's


class TooManySubsets(BaseException):
    """No `Exception`, so that it passes through a model's own handlers."""


@dataclass
class Table:
    layout: Layout
    channels: int
    whole: bool  # it covers all subsets, and not just this batch
    number: int  # the same in every pass
    rows: Any  # [layout.rows, channels]; None if a later pass skipped it
    by_image: bool = False  # dense, with its rows in the order [B, H, W]: a channels-last batch
    read_later: bool = False  # by a `Convolution`, so it may not be overwritten

    def images(self) -> Tensor:
        """Of a table that is `by_image`. -> [B, C, H, W]."""
        return self.rows.view(-1, self.layout.height, self.layout.width, self.channels).movedim(
            3, 1
        )


@dataclass
class Convolution:
    """One that is not yet computed, so that a BatchNorm and a residual sum can fold into it."""

    source: Table
    window: Window
    weight: Tensor
    bias: Tensor | None
    groups: int
    affine: Callable[[], tuple[Tensor, Tensor]] | None = None  # gives a scale and a shift


@dataclass
class Pass:
    """The model's current pass, and what earlier ones left for it."""

    subsets: range
    n: int
    limit: int  # elements in the largest whole table
    size: int  # the most subsets for which a map may be cut from its table
    tables: int = 0  # made so far in this pass
    computed: int = 0  # in earlier passes
    kept: dict[Any, Any] = field(default_factory=dict)  # from earlier passes, by table number
    alive: WeakValueDictionary[int, Table] = field(default_factory=WeakValueDictionary)

    def table(
        self, layout: Layout, channels: int, whole: bool, compute: Callable[[], Tensor]
    ) -> Table:
        self.tables += 1
        number = self.tables
        rows = self.kept.get(number) if whole and number <= self.computed else compute()
        self.alive[number] = table = Table(layout, channels, whole, number, rows)
        return table

    def dense(self, images: Tensor) -> Table:
        """An ordinary batch [B, C, H, W] as a table."""
        _, channels, height, width = images.shape
        rows = images.movedim(1, 3).contiguous().view(-1, channels)
        table = self.table(layouts.full(height, width, len(images)), channels, False, lambda: rows)
        table.by_image = True
        return table

    def cut(self, table: Table, full: bool = False) -> Table:
        """The part of a table that this batch needs; if `full`, a row for every subset."""
        size, source = len(self.subsets), table.layout
        if size > self.size:
            self.kept.update({number: table.rows for number, table in self.alive.items()})
            raise TooManySubsets
        target = layouts.narrow(source, size)
        if full:
            target = layouts.full(source.height, source.width, size)
        if table.by_image and full:
            rows = table.images().permute(2, 3, 0, 1).contiguous().view(-1, table.channels)
        elif not table.whole:
            rows = tables.spread(table.rows, source, target)
        else:
            whole = self.kept.setdefault(table.number, table.rows)
            rows = tables.select(whole, source, target, size, self.subsets.start // size)
        if rows is table.rows:
            return table
        return self.table(target, table.channels, False, lambda: rows)

    def as_images(self, table: Table) -> Tensor:
        """The ordinary batch, in any memory format, and perhaps a view. -> [B, C, H, W]."""
        layout, subsets = table.layout, self.subsets
        if table.by_image:
            return table.images()
        if table.whole and len(layout.sees) == 1:
            rows = self.kept.setdefault(table.number, table.rows)
            index = layouts.by_subset(layout, self.n, rows.device)[subsets.start : subsets.stop]
            return rows.index_select(0, index)[:, :, None, None]
        rows = self.cut(table, full=True).rows.view(layout.height, layout.width, len(subsets), -1)
        return rows.permute(2, 3, 0, 1)

    def by_image(self, table: Table) -> Table:
        if table.by_image:
            return table
        return self.dense(
            self.as_images(self.cut(table, full=True)).clone(memory_format=torch.channels_last)
        )

    def cheapest(self, conv: Convolution) -> Table:
        """The form of its input in which this convolution costs least."""
        table, window, weight = conv.source, conv.window, conv.weight
        if conv.groups > 1:
            return self.by_image(table)
        rows = max(layouts.slide(table.layout, window).rows, table.layout.rows)
        if table.whole and rows * max(len(weight), 64) > self.limit:
            table = self.cut(table)
        layout, after = table.layout, layouts.slide(table.layout, window)
        subsets, inputs = 2**self.n if table.whole else len(self.subsets), table.channels
        # Multiply-adds for each tap and output channel.
        shared = layout.rows * (inputs + _WRITE) / math.prod(window.stride) + after.rows * _GATHER
        dense = len(after.sees) * subsets * inputs
        if weight.is_cpu and _suits_winograd(conv):
            return table if shared < _WINOGRAD * dense else self.cut(table, full=True)
        return (
            table
            if shared < dense or (len(after.sees) == 1 and table.whole)
            else self.by_image(table)
        )

    def convolve(self, conv: Convolution, plus: Table | None = None) -> Table:
        source, layout, number = conv.source, conv.source.layout, self.tables + 1

        batch = not source.whole and layout.rows == len(layout.sees) * len(self.subsets)
        fast = batch and not source.by_image and conv.weight.is_cpu and _suits_winograd(conv)

        def weights() -> tuple[Tensor, Tensor]:
            weight, bias = self.kept.get(("weights", number)) or _fold(conv)
            if not source.whole and not self.subsets.start:  # every later pass needs them too
                if source.by_image:
                    weight = weight.contiguous(memory_format=torch.channels_last)
                else:
                    weight = winograd.transform(weight) if fast else tables.tap_major(weight)
                self.kept["weights", number] = weight, bias
            return weight, bias

        def compute() -> Tensor:
            weight, bias = weights()
            if fast:
                x = source.rows.view(layout.height, layout.width, -1, source.channels)
                return winograd.convolve(x, weight, bias).flatten(0, 2)
            addend = (plus.rows + bias, plus.layout) if plus else (bias[None], None)
            return tables.convolve(source.rows, layout, conv.window, weight, *addend)

        if source.by_image:
            return self.dense(F.conv2d(source.images(), *weights(), *conv.window[1:], conv.groups))
        after = layouts.slide(layout, conv.window)
        return self.table(after, len(conv.weight), source.whole, compute)


def _fold(conv: Convolution) -> tuple[Tensor, Tensor]:
    weight = conv.weight
    bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias
    if conv.affine:
        scale, shift = conv.affine()
        weight, bias = weight * scale.view(-1, 1, 1, 1), shift.addcmul(bias, scale)
    return weight, bias


def _suits_winograd(conv: Convolution) -> bool:
    sides = conv.source.layout.height, conv.source.layout.width
    # Its transforms cost in proportion to a side, and its products to the channels.
    wide = min(conv.weight.shape[:2]) >= 8 * max(*sides, 16) and min(sides) >= 4
    return wide and conv.window == Window((3, 3), padding=(1, 1))
