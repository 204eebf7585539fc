"""The bookkeeping of activation sharing, across the passes of one model over one input.

Early tables cover all 2**n subsets and are small, and a narrow network needs no others. Where a map
would not fit in memory, or sharing no longer pays, the model starts again, once for each small
batch of subsets. Whole tables are still computed once: a later pass only keeps count until it
reaches one that was kept for it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import layouts, tables
from cilref.enumeration.layouts import Layout, Window

# What moving one number costs, in multiply-adds: to write a product, and to gather it into a sum.
_WRITE, _GATHER = 20, 30
_INDEX = 6  # the memory that one index takes while its table is built, in elements
_MOST_INDICES = 2**24  # for one window on one batch
_WINOGRAD = 0.4  # its time, as a share of a dense convolution's


class TooManySubsets(BaseException):
    """No `Exception`, so that it passes through a model's own handlers."""


@dataclass
class FeatureMap:
    layout: Layout
    channels: int
    whole: bool  # it covers all subsets, and not just this batch
    number: int  # the same in every pass
    rows: Any  # [layout.rows, channels]; None if a later pass skipped it
    by_image: bool = False  # dense, with its rows in the order [B, H, W]: a channels-last batch
    read_later: bool = False  # by a `Convolution`, so it may not be overwritten

    def images(self) -> Tensor:
        """Of a table that is `by_image`. -> [B, C, H, W]."""
        shape = self.layout.height, self.layout.width, self.channels
        return self.rows.view(-1, *shape).movedim(3, 1)


@dataclass
class Convolution:
    """One that is not yet computed, so that a BatchNorm and a residual sum can fold into it."""

    source: FeatureMap
    window: Window
    weight: Tensor
    bias: Tensor | None
    groups: int
    norm: Any = None  # a BatchNorm's mean, variance, eps, weight and bias


@dataclass
class Pass:
    """The model's current pass, and what earlier ones left for it."""

    subsets: Tensor  # those of this pass
    needed: int  # how many subsets a whole table spares computing
    consecutive: bool  # they are all the subsets, so a batch differs only in its lowest variables
    limit: int  # elements in the largest whole table
    size: int  # the most subsets for which a map may be cut from its table
    hollow: Tensor  # one NaN, of the images' kind
    all_ruled: bool = True  # every operation on the images had a rule, so none has mixed them
    tables: int = 0  # made so far in this pass
    computed: int = 0  # in earlier passes
    kept: dict[Any, Any] = field(default_factory=dict)  # from earlier passes, by table number
    alive: WeakValueDictionary[int, FeatureMap] = field(default_factory=WeakValueDictionary)

    def table(
        self, layout: Layout, channels: int, whole: bool, compute: Callable[[], Tensor]
    ) -> FeatureMap:
        self.tables += 1
        number = self.tables
        rows = self.kept.get(number) if whole and number <= self.computed else compute()
        self.alive[number] = table = FeatureMap(layout, channels, whole, number, rows)
        return table

    def dense(self, images: Tensor) -> FeatureMap:
        """An ordinary batch [B, C, H, W] as a table."""
        _, channels, height, width = images.shape
        rows = images.movedim(1, 3).contiguous().view(-1, channels)
        table = self.table(layouts.full(height, width, len(images)), channels, False, lambda: rows)
        table.by_image = True
        return table

    def cut(self, table: FeatureMap, full: bool = False) -> FeatureMap:
        """The part of a table that this batch needs; if `full`, a row for every subset."""
        size, source = len(self.subsets), table.layout
        if not table.whole and not full:
            return table
        if table.by_image:
            target, rows = source, table.images().permute(2, 3, 0, 1).reshape(-1, table.channels)
        elif full or not self.consecutive:
            target = layouts.full(source.height, source.width, size)
            if target == source and not table.whole:
                return table
            rows = self._gather(table, lambda grid: grid)
        else:
            target = layouts.narrow(source, size)
            rows = self._gather(table, lambda grid: grid[layouts.contents(target, grid.device)])
        return self.table(target, table.channels, False, rows.contiguous)

    def by_image(self, table: FeatureMap) -> FeatureMap:
        """This batch's part of a table, as an ordinary batch."""
        if table.by_image:
            return table
        rows, layout = self._gather(table, lambda grid: grid.T), table.layout
        return self.dense(rows.view(-1, layout.height, layout.width, table.channels).movedim(3, 1))

    def aligned(self, parts: list[FeatureMap], channels: int) -> tuple[list[FeatureMap], Layout]:
        """Tables in one form, to be combined into one of `channels`, and that one's layout."""
        if any(part.by_image for part in parts):
            parts = [self.by_image(part) for part in parts]
        rows = reduce(layouts.union, (part.layout for part in parts)).rows
        if not all(part.whole for part in parts) or rows * channels > self.limit:
            parts = [self.cut(part) for part in parts]
        return parts, reduce(layouts.union, (part.layout for part in parts))

    def _gather(self, table: FeatureMap, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """The rows that `pick` takes from this batch's `layouts.grid`."""
        if len(self.subsets) > self.size and len(table.layout.sees) > 1:
            self.kept.update({number: table.rows for number, table in self.alive.items()})
            raise TooManySubsets
        if table.whole:
            rows, subsets = self.kept.setdefault(table.number, table.rows), self.subsets
        else:
            rows, subsets = table.rows, torch.arange(len(self.subsets), device=table.rows.device)
        return rows.index_select(0, pick(layouts.grid(table.layout, subsets)).flatten())

    def within_limit(self, table: FeatureMap, window: Window, channels: int) -> FeatureMap:
        """The table in a form on which a window's result, and its indices, fit in memory.

        Each row of the result has `channels` values, and an index for each tap of the window.
        """
        taps = math.prod(window.kernel)
        positions = len(table.layout.sees) // math.prod(window.stride)
        if table.by_image or positions * taps > _MOST_INDICES:
            return self.by_image(table)
        rows = layouts.slide(table.layout, window).rows
        elements = max(rows * _INDEX * taps, max(rows, table.layout.rows) * channels)
        if table.whole and elements > self.limit:
            table = self.cut(table)
        if layouts.slide(table.layout, window).rows * taps > _MOST_INDICES:
            return self.by_image(table)
        return table

    def cheapest(self, conv: Convolution) -> FeatureMap:
        """The form of its input in which this convolution costs least."""
        table, window, weight = conv.source, conv.window, conv.weight
        if conv.groups > 1 or (table.by_image and not _suits_winograd(conv)):
            return self.by_image(table)
        if not table.by_image:
            table = self.within_limit(table, window, max(len(weight), 64))
            if table.by_image:
                return table
        layout, after = table.layout, layouts.slide(table.layout, window)
        subsets, inputs = self.needed if table.whole else len(self.subsets), table.channels
        # Multiply-adds for each tap and output channel.
        shared = layout.rows * (inputs + _WRITE) / math.prod(window.stride) + after.rows * _GATHER
        dense = len(after.sees) * subsets * inputs
        if weight.is_cpu and _suits_winograd(conv):
            return table if shared < _WINOGRAD * dense else self.cut(table, full=True)
        is_pooled = len(after.sees) == 1 and table.whole
        return table if shared < dense or is_pooled else self.by_image(table)

    def convolve(self, conv: Convolution, plus: FeatureMap | None = None) -> FeatureMap:
        source, layout, number = conv.source, conv.source.layout, self.tables + 1

        batch = not source.whole and layout.rows == len(layout.sees) * len(self.subsets)
        fast = batch and not source.by_image and conv.weight.is_cpu and _suits_winograd(conv)

        def weights() -> tuple[Tensor, Tensor]:
            if ("weights", number) in self.kept:
                return self.kept["weights", number]
            weight, bias = _fold(conv)
            if not source.whole:  # every later pass needs them too
                if source.by_image:
                    weight = weight.contiguous(memory_format=torch.channels_last)
                else:
                    weight = tables.winograd_kernel(weight) if fast else tables.tap_major(weight)
                self.kept["weights", number] = weight, bias
            return weight, bias

        def compute() -> Tensor:
            weight, bias = weights()
            if fast:
                x = source.rows.view(layout.height, layout.width, -1, source.channels)
                return tables.winograd(x, weight, bias).flatten(0, 2)
            addend = (plus.rows + bias, plus.layout) if plus else (bias[None], None)
            return tables.convolve(source.rows, layout, conv.window, weight, *addend)

        if source.by_image:
            return self.dense(F.conv2d(source.images(), *weights(), *conv.window[1:], conv.groups))
        after = layouts.slide(layout, conv.window)
        return self.table(after, len(conv.weight), source.whole, compute)


def _fold(conv: Convolution) -> tuple[Tensor, Tensor]:
    """The weight and the bias of the convolution and its BatchNorm together."""
    weight, bias = conv.weight, conv.bias
    if not conv.norm:
        return weight, weight.new_zeros(len(weight)) if bias is None else bias
    mean, variance, eps, gain, shift = conv.norm
    scale = gain / (variance + eps).sqrt_()
    offset = (mean if bias is None else mean - bias) * scale
    return weight * scale.view(-1, 1, 1, 1), -offset if shift is None else shift - offset


def _suits_winograd(conv: Convolution) -> bool:
    sides = conv.source.layout.height, conv.source.layout.width
    # Its transforms cost in proportion to a side, and its products to the channels.
    wide = min(conv.weight.shape[:2]) >= 8 * max(*sides, 16) and min(sides) >= 4
    return wide and conv.window == Window((3, 3), padding=(1, 1))
