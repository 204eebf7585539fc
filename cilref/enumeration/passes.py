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
from torch import Tensor

from cilref.enumeration import layouts
from cilref.enumeration.layouts import Layout, Window

_INDEX = 6  # the memory that one index takes while its table is built, in elements
_MOST_INDICES = 2**24  # for one window on one batch


class TooManySubsets(BaseException):
    """No `Exception`, so that it passes through a model's own handlers."""


@dataclass
class FeatureMap:
    """One layer's activations under many subsets, as a table."""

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
class Pass:
    """The model's current pass, and what earlier ones left for it."""

    subsets: Tensor  # those of this pass
    needed: int  # how many subsets a whole table spares computing
    consecutive: bool  # they are all the subsets, so a batch differs only in its lowest variables
    limit: int  # elements in the largest whole table
    size: int  # the most subsets for which a map may be cut from its table
    hollow: Tensor  # one NaN, of the images' kind
    apply_rule: Callable[..., Tensor | None]  # `rules.apply`
    all_ruled: bool = True  # every operation on the images had a rule, so none has mixed them
    tables: int = 0  # made so far in this pass
    computed: int = 0  # in earlier passes
    # What earlier passes left, by table number: rows, and a convolution's weight and bias.
    kept: dict[int, Tensor] = field(default_factory=dict)
    weights: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    alive: WeakValueDictionary[int, FeatureMap] = field(default_factory=WeakValueDictionary)

    def table(
        self, layout: Layout, channels: int, whole: bool, compute: Callable[[], Tensor]
    ) -> FeatureMap:
        """The next table of this pass. Only the first pass to reach a whole one computes it."""
        self.tables += 1
        number = self.tables
        is_known = whole and number <= self.computed
        rows = self.kept.get(number) if is_known else compute()
        table = FeatureMap(layout, channels, whole, number, rows)
        self.alive[number] = table
        return table

    def start_again(self) -> None:
        self.computed = max(self.computed, self.tables)
        self.tables = 0

    def dense(self, images: Tensor) -> FeatureMap:
        """An ordinary batch [B, C, H, W] as a table."""
        _, channels, height, width = images.shape
        rows = images.movedim(1, 3).contiguous().view(-1, channels)
        table = self.table(layouts.full(height, width, len(images)), channels, False, lambda: rows)
        table.by_image = True
        return table

    def cut(self, table: FeatureMap, full: bool = False) -> FeatureMap:
        """The part of a table that this batch needs; if `full`, a row for every subset."""
        size = len(self.subsets)
        source = table.layout
        if not table.whole and not full:
            return table
        if table.by_image:
            target = source
            rows = table.images().permute(2, 3, 0, 1).reshape(-1, table.channels)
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
        rows = self._gather(table, lambda grid: grid.T)
        images = rows.view(-1, table.layout.height, table.layout.width, table.channels)
        return self.dense(images.movedim(3, 1))

    def flat(self, table: FeatureMap) -> FeatureMap:
        """`by_image` for a pooled map. It may share the map's memory, so it is only for a view."""
        is_in_order = self.consecutive and table.layout == layouts.full(1, 1, len(self.subsets))
        if not (table.whole and is_in_order):
            return self.by_image(table)
        rows = self.kept.setdefault(table.number, table.rows)
        return self.dense(rows[:, :, None, None])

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
            self.kept.update({number: alive.rows for number, alive in self.alive.items()})
            raise TooManySubsets
        if table.whole:
            rows = self.kept.setdefault(table.number, table.rows)
            subsets = self.subsets
        else:
            rows = table.rows
            subsets = torch.arange(len(self.subsets), device=rows.device)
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
        for_indices = rows * _INDEX * taps
        for_values = max(rows, table.layout.rows) * channels
        if table.whole and max(for_indices, for_values) > self.limit:
            table = self.cut(table)
        if layouts.slide(table.layout, window).rows * taps > _MOST_INDICES:
            return self.by_image(table)
        return table
