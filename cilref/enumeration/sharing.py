"""Activation sharing: run an unmodified model on a tensor that stands for many masked inputs.

`_Shared` looks like a batch [B, C, H, W] and holds a table (`layouts`, `tables`). Each operation in
`_RULES` acts on the table. Any other turns it into the ordinary batch, and the model goes on
densely from there.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import layouts, tables
from cilref.enumeration.layouts import Layout, Window
from cilref.enumeration.passes import Convolution, Pass, Table, TooManySubsets

_POOLED_BATCH = 4096  # subsets of each image that the head takes at once
_Function = Callable[..., Tensor]


@cache
def say_once(cause: str) -> None:
    """Tell the user, once for each cause."""
    logging.getLogger("cilref").warning("cilref: %s", cause)


def outputs(
    model: _Function, x: Tensor, baseline: Tensor, variables: Tensor, n: int, size: int, limit: int
) -> Iterator[Tensor]:
    """model(x_S) for S = 0 … 2**n − 1 of each image in turn, a batch at a time.

    x: [images, C, H, W]; baseline: [C, H, W]; variables: [H, W], on the CPU. The count of images
    is a power of two, since an image's number is taken as more variables that every pixel sees.
    `size` and `limit` are those of `Pass`.
    """
    tables.keep_freed_memory()
    layout, total = layouts.of_input(variables, len(x) - 1 << n), len(x) << n
    run = Pass(range(len(x) * min(_POOLED_BATCH, 2**n)), total.bit_length() - 1, limit, size)
    inputs = partial(tables.tabulate, x, baseline, variables.to(x.device), layout, n)
    while run.subsets:
        try:
            logits = _dense(model(_wrap(run.table(layout, x.shape[1], True, inputs), run, x)))
        except TooManySubsets:
            run.subsets = range(size)
        else:
            yield logits
            done = run.subsets.stop
            run.subsets = range(done, min(done + len(run.subsets), total))
        run.computed, run.tables = max(run.computed, run.tables), 0


class _Shared(Tensor):
    """Its own storage is one NaN, so that code which bypasses `__torch_function__` is noticed."""

    run: Pass
    value: Table | Convolution | Tensor  # a Tensor once it has gone dense

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if args and _is_shared(args[0]):
                if func in _METADATA:
                    return func(*args, **kwargs)
                if func in _POOLS and (table := args[0].table()).by_image:
                    pooled = func(table.images(), *args[1:], **kwargs)
                    return _wrap(args[0].run.dense(pooled), args[0].run, pooled)
                if func in _RULES and (result := _RULES[func](*args, **kwargs)) is not None:
                    return result
                if args[0].shape[2:] != (1, 1):
                    name = getattr(func, "__name__", func)
                    say_once(f"activations are not shared from the model's `{name}` on")
            return func(*_dense(args), **_dense(kwargs))

    def table(self) -> Table:
        if isinstance(self.value, Convolution):
            self.value = self.run.convolve(self.value)
        assert isinstance(self.value, Table)
        return self.value

    def derive(
        self, layout: Layout, compute: Callable[[Tensor], Tensor], inplace: bool = False
    ) -> "_Shared":
        """The result of an operation that keeps the channels: `compute` maps rows to rows."""
        table = self.table()
        if inplace and table.read_later and table.rows is not None:
            rows = table.rows.clone()
        else:
            rows = table.rows
        result = self.run.table(layout, table.channels, table.whole, lambda: compute(rows))
        result.by_image = table.by_image
        if inplace:
            self.value = result
        return self if inplace else _wrap(result, self.run, self)


def _wrap(value: Table | Convolution, run: Pass, like: Tensor) -> _Shared:
    if isinstance(value, Table):
        layout, channels = value.layout, value.channels
    else:
        layout, channels = layouts.slide(value.source.layout, value.window), len(value.weight)
    hollow = torch.full((), torch.nan, dtype=like.dtype, device=like.device)
    x = hollow.expand(len(run.subsets), channels, layout.height, layout.width).as_subclass(_Shared)
    x.run, x.value = run, value
    return x


def _is_shared(x: Any) -> bool:
    return isinstance(x, _Shared) and not isinstance(x.value, Tensor)


def _dense(x: Any) -> Any:
    """`x` with every `_Shared` in it made dense, for good: views and in-place changes then work."""
    if isinstance(x, _Shared):
        if not isinstance(x.value, Tensor):
            x.value = x.run.as_images(x.table()).clone(memory_format=torch.contiguous_format)
        return x.value
    if type(x) in (list, tuple):
        return type(x)(_dense(item) for item in x)
    return {key: _dense(item) for key, item in x.items()} if type(x) is dict else x


# The rules. Each takes its function's arguments, and returns None for a case it doesn't cover.


def _conv2d(
    x: _Shared,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> _Shared | None:
    if isinstance(padding, str) or not _constants(x, weight, bias):
        return None
    window = Window(*map(_pair, (weight.shape[2:], stride, padding, dilation)))
    conv = Convolution(x.table(), window, weight.detach(), bias, groups)
    if groups > 1 and not conv.source.by_image:
        say_once("activations are not shared from the model's grouped convolution on")
    x.value = conv.source = x.run.cheapest(conv)
    conv.source.read_later = True
    return _wrap(conv, x.run, x)


def _batch_norm(
    x: _Shared,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> _Shared | None:
    if training or not _constants(x, running_mean, running_var, weight, bias):
        return None

    def affine() -> tuple[Tensor, Tensor]:
        scale = (1 if weight is None else weight) / (running_var + eps).sqrt()
        return scale, (0 if bias is None else bias) - running_mean * scale

    if isinstance(conv := x.value, Convolution) and not conv.affine:
        return _wrap(replace(conv, affine=affine), x.run, x)
    statistics = running_mean, running_var, weight, bias
    return x.derive(x.table().layout, lambda rows: F.batch_norm(rows, *statistics, eps=eps))


def _pointwise(func: _Function, x: _Shared, *args: Any, **kwargs: Any) -> _Shared | None:
    """An operation on each element alone, with numbers or a value for each channel."""
    operands = [*args, *kwargs.values()]
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    per_channel = [(), (x.shape[1], 1, 1), (1, x.shape[1], 1, 1)]
    fits = _constants(x, *tensors) and all(t.shape in per_channel for t in tensors)
    if "out" in kwargs or not fits:
        return None
    flat = lambda a: a.reshape(-1) if isinstance(a, Tensor) else a  # noqa: E731
    args, kwargs = tuple(map(flat, args)), {key: flat(a) for key, a in kwargs.items()}
    inplace = func in _INPLACE or bool(kwargs.get("inplace"))
    return x.derive(x.table().layout, lambda rows: func(rows, *args, **kwargs), inplace)


def _arithmetic(func: _Function, x: _Shared, other: Any, **kwargs: Any) -> _Shared | None:
    """Such as a residual sum: each position of the result sees what it sees in either map."""
    if not _is_shared(other):
        return _pointwise(func, x, other, **kwargs)
    if x.shape != other.shape or "out" in kwargs:
        return None
    b = other.table()
    if func in _SUMS and not kwargs and isinstance(conv := x.value, Convolution):
        layout = layouts.slide(conv.source.layout, conv.window)
        if conv.source.whole and b.whole and layouts.union(layout, b.layout) == layout:
            total = x.run.convolve(conv, plus=b)
            x.value = total if func in _INPLACE else conv
            return x if func in _INPLACE else _wrap(total, x.run, x)
    a = x.table()
    if a.by_image != b.by_image:
        x.value, other.value = a, b = x.run.by_image(a), x.run.by_image(b)
    if a.whole != b.whole:
        x.value, other.value = a, b = x.run.cut(a), x.run.cut(b)
    layout = layouts.union(a.layout, b.layout)

    def compute(rows: Tensor) -> Tensor:
        others = tables.spread(b.rows, b.layout, layout)
        return func(tables.spread(rows, a.layout, layout), others, **kwargs)

    return x.derive(layout, compute, func in _INPLACE)


def _max_pool2d(
    x: _Shared,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> _Shared | None:
    if ceil_mode or return_indices or _pair(dilation) != (1, 1):
        return None
    window = Window(*map(_pair, (kernel_size, stride or kernel_size, padding)))
    return _pooled(x, window, "max")


def _avg_pool2d(
    x: _Shared,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> _Shared | None:
    if ceil_mode or divisor_override or _pair(padding) != (0, 0):
        return None
    window = Window(_pair(kernel_size), _pair(stride or kernel_size))
    if window.kernel == x.shape[2:]:
        return _adaptive_avg_pool2d(x, 1)
    return _pooled(x, window, "mean")


def _pooled(x: _Shared, window: Window, mode: str) -> _Shared:
    layout = x.table().layout
    return x.derive(layouts.slide(layout, window), lambda r: tables.pool(r, layout, window, mode))


def _adaptive_avg_pool2d(x: _Shared, output_size: Any) -> _Shared | None:
    if _pair(output_size) != (1, 1):
        return None
    layout = x.table().layout
    if x.table().by_image:
        return _wrap(x.run.dense(x.table().images().mean((2, 3), keepdim=True)), x.run, x)
    pooled = layouts.slide(layout, Window((layout.height, layout.width)))
    return x.derive(pooled, lambda rows: tables.average(rows, layout))


def _mean(x: _Shared, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    if others or not isinstance(dim, tuple | list) or sorted(d % 4 for d in dim) != [2, 3]:
        return None
    pooled = _adaptive_avg_pool2d(x, 1)
    return pooled if keepdim else _dense(pooled).flatten(1)


def _dropout(
    x: _Shared, p: float = 0.5, training: bool = True, inplace: bool = False
) -> _Shared | None:
    return None if training else x


def _constants(x: _Shared, *tensors: Tensor | None) -> bool:
    return all(t is None or (not isinstance(t, _Shared) and t.dtype == x.dtype) for t in tensors)


def _pair(value: Any) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, tuple | list) else (value, value)


def _functions(names: str, forms: str = "{} {}_ __{}__ __i{}__") -> list[Callable[..., Tensor]]:
    """Each spelling of these operations: torch.add, x.add, x.add_, x + y, x += y and F.relu."""
    spellings = [form.format(name) for name in names.split() for form in forms.split()]
    return [getattr(o, s) for o in (torch, Tensor, F) for s in spellings if hasattr(o, s)]


_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__
    for name in "shape ndim dtype device is_cpu is_cuda requires_grad".split()
}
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
    Tensor.contiguous: lambda x, **other: None if other else x,  # it goes dense contiguous
    F.dropout: _dropout,
    F.dropout2d: _dropout,
    **{func: partial(_pointwise, func) for func in _functions(_ACTIVATIONS)},
    **{func: partial(_arithmetic, func) for func in _functions(_ARITHMETIC)},
}
