"""`Shared`: a tensor that looks like a batch of masked inputs, and holds a table."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from cilref.enumeration import convolutions, layouts
from cilref.enumeration.convolutions import Convolution
from cilref.enumeration.layouts import Layout
from cilref.enumeration.passes import FeatureMap, Pass

_ATTRIBUTES = "shape ndim dtype device is_cpu is_cuda requires_grad".split()
_METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
}


class Shared(Tensor):
    """Its own storage is one NaN, so that code which bypasses `__torch_function__` is noticed."""

    run: Pass
    value: FeatureMap | Convolution | Tensor  # a Tensor once it has gone dense
    # A view has its own table. So that a write reaches both, both first go dense.
    viewed: "Shared | None" = None
    view_again: Callable[[Tensor], Tensor]  # takes this view of `viewed`, once that is dense
    has_views = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            x = args[0][0] if func is torch.cat and args else next(iter(args), None)
            if is_shared(x):
                if func in _METADATA:
                    return func(*args, **kwargs)
                result = x.run.apply_rule(func, x, args, kwargs)
                if result is not None:
                    return result
            return func(*dense(args), **dense(kwargs))

    def table(self) -> FeatureMap:
        if isinstance(self.value, Convolution):
            self.value = convolutions.compute(self.run, self.value)
        assert isinstance(self.value, FeatureMap)
        return self.value

    def derive(
        self,
        compute: Callable[[Tensor], Tensor],
        layout: Layout | None = None,
        channels: int | None = None,
        inplace: bool = False,
    ) -> "Shared":
        """The result of an operation, where `compute` maps rows to rows."""
        table = self.table()
        needs_copy = inplace and table.read_later
        result = self.run.table(
            layout or table.layout,
            channels or table.channels,
            table.whole,
            lambda: compute(table.rows.clone() if needs_copy else table.rows),
        )
        result.by_image = table.by_image
        return self.holding(result, inplace)

    def holding(self, value: FeatureMap | Convolution, inplace: bool = False) -> "Shared":
        """The tensor for an operation's result, which is this one if it works in place."""
        if inplace:
            self.value = value
            return self
        return wrap(value, self.run, like=self)

    def holding_images(self, images: Tensor) -> "Shared":
        """The tensor for a result that was computed on the ordinary batch."""
        return self.holding(self.run.dense(images))

    def as_view(self, base: "Shared", take: Callable[[Tensor], Tensor]) -> "Shared":
        self.viewed = base
        self.view_again = take
        base.has_views = True
        return self


def wrap(value: FeatureMap | Convolution, run: Pass, like: Tensor, flat: bool = False) -> Shared:
    """It is [B, C, H, W], or [B, C] if `flat` or if `like` is."""
    if isinstance(value, FeatureMap):
        layout = value.layout
        channels = value.channels
    else:
        layout = layouts.slide(value.source.layout, value.window)
        channels = len(value.weight)
    sides = () if flat or like.dim() == 2 else (layout.height, layout.width)
    x = run.hollow.expand(run.subsets.shape[0], channels, *sides).as_subclass(Shared)
    x.run = run
    x.value = value
    return x


def is_shared(x: Any) -> TypeGuard[Shared]:
    """Is it a `Shared` that has not gone dense?"""
    if not isinstance(x, Shared) or isinstance(x.value, Tensor):
        return False
    return x.viewed is None or is_shared(x.viewed)


def dense(x: Any) -> Any:
    """`x` with every `Shared` in it made dense, for good: views and in-place changes then work."""
    if isinstance(x, Shared):
        if not isinstance(x.value, Tensor):
            x.run.all_ruled = False
            x.value = _ordinary_batch(x) if x.viewed is None else x.view_again(dense(x.viewed))
        return x.value
    if type(x) in (list, tuple):
        return type(x)(dense(item) for item in x)
    if type(x) is dict:
        return {key: dense(item) for key, item in x.items()}
    return x


def _ordinary_batch(x: Shared) -> Tensor:
    images = x.run.by_image(x.table()).images()
    return images.clone(memory_format=torch.contiguous_format).view(x.shape)
