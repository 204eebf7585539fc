"""The bookkeeping of activation sharing, across the passes of one model over one input.

Early tables cover all 2**n subsets and are small, and a narrow network needs no others. Where a map
would not fit in memory, the model starts again, once for each small batch of subsets. Whole tables
are still computed once: a later pass only keeps count until it reaches one that was kept for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from cilref.enumeration import layouts, tables, winograd
from cilref.enumeration.layouts import Layout, Window


class TooManySubsets(BaseException):
    """No `Exception`, so that it passes through a model's own handlers."""


@dataclass
class Table:
    layout: Layout
    channels: int
    whole: bool  # it covers all subsets, and not just this batch
    number: int  # the same in every pass
    rows: Any  # [layout.rows, channels]; None if a later pass skipped it
    read_later: bool = False  # by a `Convolution`, so it may not be overwritten


@dataclass
class Convolution:
    """One that is not yet computed, so that a BatchNorm and a residual sum can fold into it."""

    source: Table
    window: Window
    weight: Tensor
    bias: Tensor | None
    affine: Callable[[], tuple[Tensor, Tensor]] | None = None  # gives a scale and a shift


@dataclass
class Pass:
    """The model's current pass, and what earlier ones left for it."""

    subsets: range
    n: int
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

    def cut(self, table: Table, dense: bool = False) -> Table:
        """The part of a table that this batch needs; if `dense`, a row for every subset."""
        size, source = len(self.subsets), table.layout
        if size > self.size:
            self.kept.update({number: table.rows for number, table in self.alive.items()})
            raise TooManySubsets
        target = layouts.narrow(source, size, dense)
        if not table.whole:
            rows = tables.spread(table.rows, source, target)
        else:
            whole = self.kept.setdefault(table.number, table.rows)
            rows = tables.select(whole, source, target, size, self.subsets.start // size)
        if rows is table.rows:
            return table
        return self.table(target, table.channels, False, lambda: rows)

    def expand(self, table: Table) -> Tensor:
        """The ordinary batch. -> [B, C, H, W]."""
        layout, subsets = table.layout, self.subsets
        if table.whole and len(layout.sees) == 1:
            rows = self.kept.setdefault(table.number, table.rows)
            index = layouts.by_subset(layout, self.n, rows.device)[subsets.start : subsets.stop]
            return rows.index_select(0, index)[:, :, None, None]
        rows = self.cut(table, dense=True).rows.view(layout.height, layout.width, len(subsets), -1)
        return rows.permute(2, 3, 0, 1).clone(memory_format=torch.contiguous_format)

    def convolve(self, conv: Convolution, plus: Table | None = None) -> Table:
        source, layout, number = conv.source, conv.source.layout, self.tables + 1

        def compute() -> Tensor:
            dense = not source.whole and layout.rows == len(layout.sees) * len(self.subsets)
            fast = dense and suits_winograd(layout, conv.window, conv.weight)
            weight, bias = self.kept.get(("weights", number)) or _fold(conv)
            if not source.whole and not self.subsets.start:  # every later pass needs them too
                weight = winograd.transform(weight) if fast else tables.tap_major(weight)
                self.kept["weights", number] = weight, bias
            if not fast:
                addend = (plus.rows + bias, plus.layout) if plus else (bias[None], None)
                return tables.convolve(source.rows, layout, conv.window, weight, *addend)
            x = source.rows.view(layout.height, layout.width, -1, source.channels)
            return winograd.convolve(x, weight, bias).flatten(0, 2)

        after = layouts.slide(layout, conv.window)
        return self.table(after, len(conv.weight), source.whole, compute)


def _fold(conv: Convolution) -> tuple[Tensor, Tensor]:
    weight = conv.weight
    bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias
    if conv.affine:
        scale, shift = conv.affine()
        weight, bias = weight * scale.view(-1, 1, 1, 1), shift.addcmul(bias, scale)
    return weight, bias


def suits_winograd(layout: Layout, window: Window, weight: Tensor) -> bool:
    wide = min(weight.shape[:2]) >= 128 and 4 <= layout.height <= 16 and 4 <= layout.width <= 16
    return wide and window == Window((3, 3), padding=(1, 1))
