"""How each operation acts on a table. No rule lets one image of a batch affect another.

A rule takes its operation's arguments, and returns None for a case that it does not cover.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import convolutions, layouts, tables
from cilref.enumeration.convolutions import BatchNorm, Convolution
from cilref.enumeration.first_call import MOVES
from cilref.enumeration.layouts import Window
from cilref.enumeration.notices import say_once
from cilref.enumeration.shared_tensor import Shared, is_shared, wrap

_Function = Callable[..., Tensor]


def apply(func: _Function, x: Shared, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`func(*args, **kwargs)`, whose first tensor is x, or None if x must go dense for it."""
    if func in _POOLS and x.table().by_image:
        return x.holding_images(func(x.table().images(), *args[1:], **kwargs))
    writes = func in _INPLACE or kwargs.get("inplace")
    shares_memory = x.viewed is not None or x.has_views
    if func in _RULES and not (writes and shares_memory):
        result = _RULES[func](*args, **kwargs)
        if result is not None:
            return result
    if x.shape[2:].numel() > 1:
        _say_slower(f"the operation `{getattr(func, '__name__', func)}`")
    return None


def _say_slower(operation: str) -> None:
    say_once(f"the result is exact, but this model is slower to measure, as it uses {operation}")


def _conv2d(
    x: Shared,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Shared | None:
    if isinstance(padding, str) or not _are_constants(x, weight, bias):
        return None
    window = Window(*map(_pair, (weight.shape[2:], stride, padding, dilation)))
    conv = Convolution(x.table(), window, weight, bias, groups)
    if groups > 1 and not conv.source.by_image:
        _say_slower("a grouped convolution")
    conv.source = convolutions.cheapest_source(x.run, conv)
    conv.source.read_later = True
    x.value = conv.source
    return x.holding(conv)


def _batch_norm(
    x: Shared,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Shared | None:
    if training or not _are_constants(x, running_mean, running_var, weight, bias):
        return None
    if isinstance(x.value, Convolution) and x.value.norm is None and weight is not None:
        norm = BatchNorm(running_mean, running_var, eps, weight, bias)
        return x.holding(replace(x.value, norm=norm))
    statistics = running_mean, running_var, weight, bias
    return x.derive(lambda rows: F.batch_norm(rows, *statistics, eps=eps))


def _pointwise(func: _Function, x: Shared, *args: Any, **kwargs: Any) -> Shared | None:
    """An operation on each element alone, with numbers or a value for each channel."""
    if any(isinstance(value, Tensor | torch.dtype) for value in kwargs.values()):
        return None
    if args and isinstance(args[0], Tensor):
        if not _is_by_channel(x, args[0]):
            return None
        args = (args[0].reshape(-1), *args[1:])
    inplace = func in _INPLACE or bool(kwargs.get("inplace"))
    return x.derive(lambda rows: func(rows, *args, **kwargs), inplace=inplace)


def _is_by_channel(x: Shared, other: Tensor) -> bool:
    """Is `other` one constant, or a constant for each channel of x?"""
    channels = (x.shape[1], 1, 1)[: x.dim() - 1]
    return _are_constants(x, other) and other.shape in [(), (1,), channels, (1, *channels)]


def _arithmetic(func: _Function, x: Shared, other: Any, **kwargs: Any) -> Shared | None:
    """Such as a residual sum: each position of the result sees what it sees in either map."""
    if not is_shared(other):
        return _pointwise(func, x, other, **kwargs)
    if x.shape != other.shape or "out" in kwargs:
        return None
    inplace = func in _INPLACE
    if func in _SUMS and not kwargs:
        if not inplace and not isinstance(x.value, Convolution):
            x, other = other, x
        total = _sum_in_convolution(x, other, inplace)
        if total is not None:
            return total
    (a, b), layout = x.run.aligned([x.table(), other.table()], x.shape[1])
    x.value = a
    other.value = b

    def compute(rows: Tensor) -> Tensor:
        others = tables.spread(b.rows, b.layout, layout)
        return func(tables.spread(rows, a.layout, layout), others, **kwargs)

    return x.derive(compute, layout, inplace=inplace)


def _sum_in_convolution(x: Shared, other: Shared, inplace: bool) -> Shared | None:
    """x + other, if x is a convolution still to be computed, which sees all that `other` sees."""
    conv = x.value
    if not isinstance(conv, Convolution) or not conv.source.whole:
        return None
    layout = layouts.slide(conv.source.layout, conv.window)
    addend = other.table()
    if not addend.whole or layouts.union(layout, addend.layout) != layout:
        return None
    total = convolutions.compute(x.run, conv, plus=addend)
    x.value = conv  # in x + x, the addend's table has replaced it
    return x.holding(total, inplace)


def _cat(tensors: Any, dim: int = 0, **others: Any) -> Shared | None:
    """Over channels, as in a shortcut that is padded with zeros."""
    x = tensors[0]
    if others or dim % x.dim() != 1 or not all(map(is_shared, tensors)):
        return None
    channels = sum(part.shape[1] for part in tensors)
    parts, layout = x.run.aligned([part.table() for part in tensors], channels)
    x.value = parts[0]

    def compute(_: Tensor) -> Tensor:
        return torch.cat([tables.spread(part.rows, part.layout, layout) for part in parts], dim=1)

    return x.derive(compute, layout, channels)


def _pad(x: Shared, pad: Any, mode: str = "constant", value: Any = None) -> Shared | None:
    """Over channels."""
    if mode != "constant" or len(pad) != 6 or any(pad[:4]):
        return None
    ends = pad[4:]
    return x.derive(lambda rows: F.pad(rows, ends, value=value), channels=x.shape[1] + sum(ends))


def _index(x: Shared, index: Any) -> Shared | None:
    if not isinstance(index, tuple) or len(index) != x.dim():
        return None
    return _pick_classes(x, index) if x.dim() == 2 else _subsample(x, index)


def _pick_classes(x: Shared, index: tuple[Any, ...]) -> Shared | None:
    """As in x[:, [0, 3]]."""
    images, classes = index
    if not (isinstance(images, slice) and images == slice(None) and isinstance(classes, list)):
        return None
    channels = x.table().rows[:0][index].shape[1]
    return x.derive(lambda rows: rows[index], channels=channels)


def _subsample(x: Shared, index: tuple[Any, ...]) -> Shared | None:
    """As in x[:, :, ::2, ::2]."""
    if not all(isinstance(part, slice) for part in index):
        return None
    images, channels, down, across = index
    if images != slice(None) or channels != slice(None):
        return None
    if any(side.start or side.stop is not None for side in (down, across)):
        return None
    if x.table().by_image:
        view = x.holding_images(x.table().images()[index].clone())
    else:
        view = _pooled(x, Window((1, 1), stride=(down.step or 1, across.step or 1)), "mean")
    return view.as_view(x, lambda base: base[index])


def _flatten(func: _Function, x: Shared, *args: Any, **kwargs: Any) -> Shared | None:
    """Any reshaping of a pooled map into [B, C], which is where the head begins."""

    def take(base: Tensor) -> Tensor:
        return func(base, *args, **kwargs)

    if x.shape[2:].numel() > 1:
        return None
    result = take(x)
    if result.shape != x.shape[:2] or result.dtype != x.dtype:
        return None
    return wrap(x.run.flat(x.table()), x.run, like=x, flat=True).as_view(x, take)


def _linear(x: Shared, weight: Tensor, bias: Tensor | None = None) -> Shared | None:
    if x.dim() != 2 or weight.dim() != 2 or not _are_constants(x, weight, bias):
        return None
    return x.derive(lambda rows: F.linear(rows, weight, bias), channels=len(weight))


def _max_pool2d(
    x: Shared,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Shared | None:
    if ceil_mode or return_indices or _pair(dilation) != (1, 1):
        return None
    window = Window(*map(_pair, (kernel_size, stride or kernel_size, padding)))
    return _pooled(x, window, "max")


def _avg_pool2d(
    x: Shared,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Shared | None:
    if ceil_mode or divisor_override or _pair(padding) != (0, 0):
        return None
    window = Window(_pair(kernel_size), _pair(stride or kernel_size))
    if window.kernel == x.shape[2:]:
        return _adaptive_avg_pool2d(x, 1)
    return _pooled(x, window, "mean")


def _pooled(x: Shared, window: Window, mode: str) -> Shared:
    table = x.run.within_limit(x.table(), window, x.shape[1])
    x.value = table
    if table.by_image:
        pool: Any = F.max_pool2d if mode == "max" else F.avg_pool2d
        return x.holding_images(pool(table.images(), window.kernel, window.stride, window.padding))
    after = layouts.slide(table.layout, window)
    return x.derive(lambda rows: tables.pool(rows, table.layout, window, mode), after)


def _adaptive_avg_pool2d(x: Shared, output_size: Any) -> Shared | None:
    if _pair(output_size) != (1, 1):
        return None
    layout = x.table().layout
    if x.table().by_image:
        return x.holding_images(x.table().images().mean((2, 3), keepdim=True))
    pooled = layouts.slide(layout, Window((layout.height, layout.width)))
    return x.derive(lambda rows: tables.average(rows, layout), pooled)


def _mean(x: Shared, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    if others or not isinstance(dim, tuple | list) or sorted(d % x.dim() for d in dim) != [2, 3]:
        return None
    pooled = _adaptive_avg_pool2d(x, 1)
    return pooled if keepdim or pooled is None else _flatten(torch.flatten, pooled, 1)


def _move(func: _Function, x: Shared, *args: Any, **kwargs: Any) -> Shared | None:
    """To the device and the precision that x already has, as in `x.to(device)`."""
    if "memory_format" in kwargs:
        return None
    return x if func(x.run.hollow, *args, **kwargs) is x.run.hollow else None


def _contiguous(x: Shared, **others: Any) -> Shared | None:
    """Whenever x goes dense, it is contiguous."""
    return None if others else x


def _dropout(
    x: Shared, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Shared | None:
    return None if training else x


def _are_constants(x: Shared, *tensors: Tensor | None) -> bool:
    """Are they the same for every image, and of x's precision?"""
    dtype = x.dtype
    return all(t is None or (not isinstance(t, Shared) and t.dtype == dtype) for t in tensors)


def _pair(value: Any) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, tuple | list) else (value, value)


def _functions(names: str, forms: str = "{} {}_ __{}__ __i{}__") -> list[Callable[..., Tensor]]:
    """Each spelling of these operations: torch.add, x.add, x.add_, x + y, x += y and F.relu."""
    spellings = [form.format(name) for name in names.split() for form in forms.split()]
    owners = torch, Tensor, F
    return [getattr(owner, name) for owner in owners for name in spellings if hasattr(owner, name)]


_POOLS = {F.max_pool2d, F.avg_pool2d}  # a dense batch takes these with any arguments
_SUMS = set(_functions("add"))
_ACTIVATIONS = (
    "relu relu6 leaky_relu elu gelu silu mish hardtanh hardswish hardsigmoid sigmoid tanh"
)
_ARITHMETIC = "add sub mul div truediv"
_INPLACE = set(_functions(f"{_ACTIVATIONS} {_ARITHMETIC}", "{}_ __i{}__"))
_RULES: dict[Any, Callable[..., Tensor | None]] = {
    F.conv2d: _conv2d,
    F.batch_norm: _batch_norm,
    F.max_pool2d: _max_pool2d,
    F.avg_pool2d: _avg_pool2d,
    F.adaptive_avg_pool2d: _adaptive_avg_pool2d,
    torch.mean: _mean,
    Tensor.mean: _mean,
    Tensor.contiguous: _contiguous,
    torch.cat: _cat,
    F.pad: _pad,
    Tensor.__getitem__: _index,
    F.linear: _linear,
    F.dropout: _dropout,
    F.dropout2d: _dropout,
    **{func: partial(_move, func) for func in (*MOVES, Tensor.float, Tensor.double)},
    **{func: partial(_flatten, func) for func in _functions("flatten view reshape", "{}")},
    **{func: partial(_pointwise, func) for func in _functions(f"{_ACTIVATIONS} zeros_like")},
    **{func: partial(_arithmetic, func) for func in _functions(_ARITHMETIC)},
}
