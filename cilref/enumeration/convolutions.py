"""A convolution on a table, in the cheapest of three ways: shared, dense, or by Winograd."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import layouts, tables, winograd
from cilref.enumeration.layouts import Window
from cilref.enumeration.passes import FeatureMap, Pass

# Costs, in multiply-adds.
_WRITE = 20  # to write a product
_GATHER = 30  # to gather it into a sum
_WINOGRAD = 0.4  # for each one of a dense convolution


class BatchNorm(NamedTuple):
    mean: Tensor
    variance: Tensor
    eps: float
    gain: Tensor
    shift: Tensor | None


@dataclass
class Convolution:
    """One that is not yet computed, so that a BatchNorm and a residual sum can fold into it."""

    source: FeatureMap
    window: Window
    weight: Tensor
    bias: Tensor | None
    groups: int
    norm: BatchNorm | None = None


def cheapest_source(run: Pass, conv: Convolution) -> FeatureMap:
    """The form of its input in which this convolution costs least."""
    table = conv.source
    if conv.groups > 1 or (table.by_image and not _suits_winograd(conv)):
        return run.by_image(table)
    if not table.by_image:
        table = run.within_limit(table, conv.window, max(len(conv.weight), 64))
        if table.by_image:
            return table
    after = layouts.slide(table.layout, conv.window)
    subsets = run.needed if table.whole else len(run.subsets)
    # The costs for each tap and output channel.
    products = table.layout.rows * (table.channels + _WRITE) / math.prod(conv.window.stride)
    shared = products + after.rows * _GATHER
    dense = len(after.sees) * subsets * table.channels
    if conv.weight.is_cpu and _suits_winograd(conv):
        return table if shared < _WINOGRAD * dense else run.cut(table, full=True)
    is_pooled = len(after.sees) == 1 and table.whole
    return table if shared < dense or is_pooled else run.by_image(table)


def compute(run: Pass, conv: Convolution, plus: FeatureMap | None = None) -> FeatureMap:
    """The convolution's result. `plus` is added to it, and needs both tables to be whole."""
    source = conv.source
    number = run.tables + 1  # of the result

    def weights(arrange: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Those that every later pass needs too are arranged for speed, and kept."""
        if number in run.weights:
            return run.weights[number]
        weight, bias = _folded(conv)
        if not source.whole:
            weight = arrange(weight)
            run.weights[number] = weight, bias
        return weight, bias

    def by_winograd() -> Tensor:
        x = source.rows.view(source.layout.height, source.layout.width, -1, source.channels)
        return winograd.convolve(x, *weights(winograd.kernel_of)).flatten(0, 2)

    def shared() -> Tensor:
        weight, bias = weights(tables.tap_major)
        addend = (plus.rows, plus.layout) if plus else ()
        return tables.convolve(source.rows, source.layout, conv.window, weight, bias, *addend)

    if source.by_image:
        weight, bias = weights(_channels_last)
        _, stride, padding, dilation = conv.window
        images = F.conv2d(source.images(), weight, bias, stride, padding, dilation, conv.groups)
        return run.dense(images)
    is_full = not source.whole and source.layout.rows == len(source.layout.sees) * len(run.subsets)
    way = by_winograd if is_full and conv.weight.is_cpu and _suits_winograd(conv) else shared
    return run.table(layouts.slide(source.layout, conv.window), len(conv.weight), source.whole, way)


def _folded(conv: Convolution) -> tuple[Tensor, Tensor]:
    """The weight and the bias of the convolution and its BatchNorm together."""
    if conv.norm is None:
        bias = conv.weight.new_zeros(len(conv.weight)) if conv.bias is None else conv.bias
        return conv.weight, bias
    mean, variance, eps, gain, shift = conv.norm
    if conv.bias is not None:
        mean = mean - conv.bias
    scale = gain / (variance + eps).sqrt_()
    offset = mean * scale
    bias = -offset if shift is None else shift - offset
    return conv.weight * scale.view(-1, 1, 1, 1), bias


def _channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def _suits_winograd(conv: Convolution) -> bool:
    sides = conv.source.layout.height, conv.source.layout.width
    # Its transforms cost in proportion to a side, and its products to the channels.
    is_wide = min(conv.weight.shape[:2]) >= 8 * max(*sides, 16) and min(sides) >= 4
    return is_wide and conv.window == Window((3, 3), padding=(1, 1))
