"""Activation sharing: run an unmodified model on a tensor that stands for many masked inputs.

`_Shared` looks like a batch [B, C, H, W] and holds a table (`layouts`, `tables`). Each operation in
`_RULES` acts on the table. Any other turns it into the ordinary batch, and the model goes on
densely from there. No rule lets one image of a batch affect another.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import layouts, tables
from cilref.enumeration.calling import MOVES, say_once
from cilref.enumeration.layouts import Layout, Window
from cilref.enumeration.passes import Convolution, FeatureMap, Pass, TooManySubsets

_POOLED_BATCH = 4096  # subsets that the head takes at once
_FEWEST = 1024  # a few scattered subsets, run densely, cost about as much as this many
_Function = Callable[..., Tensor]


def outputs(
    model: _Function,
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    subsets: Tensor,
    size: int,
    limit: int,
) -> Iterator[Tensor]:
    """model(x_S) for each of `subsets`, a batch at a time. `size` and `limit` are those of `Pass`.

    x, baseline: [C, H, W]; variables: [H, W], on the CPU.
    """
    tables.keep_freed_memory()
    layout, total = layouts.of_input(variables), 2**n
    inputs = partial(tables.tabulate, x, baseline, variables.to(x.device), layout)
    subsets = subsets.to(x.device)
    if total > len(subsets) > total // 2:  # consecutive subsets share more, so all cost no more
        every = outputs(model, x, baseline, variables, n, torch.arange(total), size, limit)
        yield torch.cat(list(every))[subsets]
        return
    while -len(subsets) % size > max(len(subsets) // 8, 8):  # the last batch is filled up
        size //= 2
    filled = F.pad(subsets, (0, -len(subsets) % size))
    needed = min(max(len(filled), _FEWEST), total)
    run = Pass(filled, needed, len(subsets) == total, limit, size, x.new_full((), torch.nan))
    done, batch = 0, _POOLED_BATCH
    while done < len(subsets):
        run.subsets = filled[done : done + batch]
        try:
            logits: Any = model(_wrap(run.table(layout, len(x), True, inputs), run, x[None]))
        except TooManySubsets:
            batch = size
        else:
            rows = logits.table().rows if kept_apart(logits) else _dense(logits)
            yield rows[: len(subsets) - done]
            done += batch
        run.computed, run.tables = max(run.computed, run.tables), 0


def kept_apart(logits: Tensor) -> bool:
    """Did these come from rules alone? Then no image of the batch has affected another."""
    return _is_shared(logits) and logits.run.all_ruled and logits.dim() == 2


class _Shared(Tensor):
    """Its own storage is one NaN, so that code which bypasses `__torch_function__` is noticed."""

    run: Pass
    value: FeatureMap | Convolution | Tensor  # a Tensor once it has gone dense
    # A view has its own table. So that a write reaches both, it or its base first goes dense.
    view_of: "tuple[_Shared, _Function] | None" = None
    has_views = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            x = args[0][0] if func is torch.cat and args else next(iter(args), None)
            if _is_shared(x):
                if func in _METADATA:
                    return func(*args, **kwargs)
                if func in _POOLS and (table := x.table()).by_image:
                    return _wrap(x.run.dense(func(table.images(), *args[1:], **kwargs)), x.run, x)
                writes = func in _INPLACE or kwargs.get("inplace")
                rule = None if writes and (x.view_of or x.has_views) else _RULES.get(func)
                if rule and (result := rule(*args, **kwargs)) is not None:
                    return result
                if x.shape[2:].numel() > 1:
                    _say_slower(f"the operation `{getattr(func, '__name__', func)}`")
            return func(*_dense(args), **_dense(kwargs))

    def table(self) -> FeatureMap:
        if isinstance(self.value, Convolution):
            self.value = self.run.convolve(self.value)
        assert isinstance(self.value, FeatureMap)
        return self.value

    def derive(
        self,
        compute: Callable[[Tensor], Tensor],
        layout: Layout | None = None,
        channels: int | None = None,
        inplace: bool = False,
    ) -> "_Shared":
        """The result of an operation, where `compute` maps rows to rows."""
        table = self.table()
        is_needed = inplace and table.read_later
        result = self.run.table(
            layout or table.layout,
            channels or table.channels,
            table.whole,
            lambda: compute(table.rows.clone() if is_needed else table.rows),
        )
        result.by_image = table.by_image
        if inplace:
            self.value = result
        return self if inplace else _wrap(result, self.run, self)

    def as_view(self, base: "_Shared", take: _Function) -> "_Shared":
        self.view_of, base.has_views = (base, take), True
        return self


def _wrap(value: FeatureMap | Convolution, run: Pass, like: Tensor, flat: bool = False) -> _Shared:
    """It is [B, C, H, W], or [B, C] if `flat` or if `like` is."""
    if isinstance(value, FeatureMap):
        layout, channels = value.layout, value.channels
    else:
        layout, channels = layouts.slide(value.source.layout, value.window), len(value.weight)
    sides = () if flat or like.dim() == 2 else (layout.height, layout.width)
    x = run.hollow.expand(run.subsets.shape[0], channels, *sides).as_subclass(_Shared)
    x.run, x.value = run, value
    return x


def _is_shared(x: Any) -> TypeGuard[_Shared]:
    if not isinstance(x, _Shared) or isinstance(x.value, Tensor):
        return False
    return x.view_of is None or _is_shared(x.view_of[0])


def _dense(x: Any) -> Any:
    """`x` with every `_Shared` in it made dense, for good: views and in-place changes then work."""
    if isinstance(x, _Shared):
        if not isinstance(x.value, Tensor):
            x.run.all_ruled = False
            if x.view_of:
                x.value = x.view_of[1](_dense(x.view_of[0]))
            else:
                images = x.run.by_image(x.table()).images()
                x.value = images.clone(memory_format=torch.contiguous_format).view(x.shape)
        return x.value
    if type(x) in (list, tuple):
        return type(x)(_dense(item) for item in x)
    return {key: _dense(item) for key, item in x.items()} if type(x) is dict else x


def _say_slower(operation: str) -> None:
    say_once(f"the result is exact, but this model is slower to measure, as it uses {operation}")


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
    conv = Convolution(x.table(), window, weight, bias, groups)
    if groups > 1 and not conv.source.by_image:
        _say_slower("a grouped convolution")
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
    if isinstance(conv := x.value, Convolution) and not conv.norm and weight is not None:
        return _wrap(replace(conv, norm=(running_mean, running_var, eps, weight, bias)), x.run, x)
    statistics = running_mean, running_var, weight, bias
    return x.derive(lambda rows: F.batch_norm(rows, *statistics, eps=eps))


def _pointwise(func: _Function, x: _Shared, *args: Any, **kwargs: Any) -> _Shared | None:
    """An operation on each element alone, with numbers or a value for each channel."""
    if any(isinstance(value, Tensor | torch.dtype) for value in kwargs.values()):
        return None
    if args and isinstance(other := args[0], Tensor):
        channels = (x.shape[1], 1, 1)[: x.dim() - 1]
        if not _constants(x, other) or other.shape not in [(), (1,), channels, (1, *channels)]:
            return None
        args = (other.reshape(-1), *args[1:])
    inplace = func in _INPLACE or bool(kwargs.get("inplace"))
    return x.derive(lambda rows: func(rows, *args, **kwargs), inplace=inplace)


def _arithmetic(func: _Function, x: _Shared, other: Any, **kwargs: Any) -> _Shared | None:
    """Such as a residual sum: each position of the result sees what it sees in either map."""
    if not _is_shared(other):
        return _pointwise(func, x, other, **kwargs)
    if x.shape != other.shape or "out" in kwargs:
        return None
    if func in _SUMS and not kwargs:
        if func not in _INPLACE and not isinstance(x.value, Convolution):
            x, other = other, x
        if isinstance(conv := x.value, Convolution) and conv.source.whole:
            layout, addend = layouts.slide(conv.source.layout, conv.window), other.table()
            if addend.whole and layouts.union(layout, addend.layout) == layout:
                total = x.run.convolve(conv, plus=addend)
                x.value = total if func in _INPLACE else conv
                return x if func in _INPLACE else _wrap(total, x.run, x)
    (a, b), layout = x.run.aligned([x.table(), other.table()], x.shape[1])
    x.value, other.value = a, b

    def compute(rows: Tensor) -> Tensor:
        others = tables.spread(b.rows, b.layout, layout)
        return func(tables.spread(rows, a.layout, layout), others, **kwargs)

    return x.derive(compute, layout, inplace=func in _INPLACE)


def _cat(tensors: Any, dim: int = 0, **others: Any) -> _Shared | None:
    """Over channels, as in a shortcut that is padded with zeros."""
    x = tensors[0]
    if others or dim % x.dim() != 1 or not all(map(_is_shared, tensors)):
        return None
    channels = sum(part.shape[1] for part in tensors)
    parts, layout = x.run.aligned([part.table() for part in tensors], channels)
    x.value = parts[0]

    def compute(_: Tensor) -> Tensor:
        return torch.cat([tables.spread(part.rows, part.layout, layout) for part in parts], dim=1)

    return x.derive(compute, layout, channels)


def _pad(x: _Shared, pad: Any, mode: str = "constant", value: Any = None) -> _Shared | None:
    """Over channels."""
    if mode != "constant" or len(pad) != 6 or any(pad[:4]):
        return None
    return x.derive(lambda rows: F.pad(rows, pad[4:], value=value), None, x.shape[1] + sum(pad[4:]))


def _index(x: _Shared, index: Any) -> _Shared | None:
    """x[:, :, ::2, ::2] subsamples a map, and x[:, [0, 3]] picks classes."""
    parts = index if isinstance(index, tuple) else ()
    if x.dim() == len(parts) == 2 and parts[0] == slice(None) and isinstance(parts[1], list):
        return x.derive(lambda rows: rows[index], channels=x.table().rows[:0][index].shape[1])
    if len(parts) != 4 or not all(isinstance(part, slice) for part in parts):
        return None
    if parts[:2] != (slice(None),) * 2 or any(p.start or p.stop is not None for p in parts[2:]):
        return None
    stride = parts[2].step or 1, parts[3].step or 1
    if (table := x.table()).by_image:
        view = _wrap(x.run.dense(table.images()[index].clone()), x.run, x)
    else:
        view = _pooled(x, Window((1, 1), stride), "mean")
    return view.as_view(x, lambda base: base[index])


def _flatten(func: _Function, x: _Shared, *args: Any, **kwargs: Any) -> _Shared | None:
    """Any reshaping of a pooled map into [B, C], which is where the head begins."""

    def take(base: Tensor) -> Tensor:
        return func(base, *args, **kwargs)

    if x.shape[2:].numel() > 1 or take(x).shape != x.shape[:2] or take(x).dtype != x.dtype:
        return None
    return _wrap(x.run.by_image(x.table()), x.run, x, flat=True).as_view(x, take)


def _linear(x: _Shared, weight: Tensor, bias: Tensor | None = None) -> _Shared | None:
    if x.dim() != 2 or weight.dim() != 2 or not _constants(x, weight, bias):
        return None
    return x.derive(lambda rows: F.linear(rows, weight, bias), channels=len(weight))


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
    x.value = table = x.run.within_limit(x.table(), window, x.shape[1])
    if table.by_image:
        pool: Any = F.max_pool2d if mode == "max" else F.avg_pool2d
        return _wrap(x.run.dense(pool(table.images(), *window[:3])), x.run, x)
    layout = table.layout
    return x.derive(lambda r: tables.pool(r, layout, window, mode), layouts.slide(layout, window))


def _adaptive_avg_pool2d(x: _Shared, output_size: Any) -> _Shared | None:
    if _pair(output_size) != (1, 1):
        return None
    layout = x.table().layout
    if x.table().by_image:
        return _wrap(x.run.dense(x.table().images().mean((2, 3), keepdim=True)), x.run, x)
    pooled = layouts.slide(layout, Window((layout.height, layout.width)))
    return x.derive(lambda rows: tables.average(rows, layout), pooled)


def _mean(x: _Shared, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    if others or not isinstance(dim, tuple | list) or sorted(d % x.dim() for d in dim) != [2, 3]:
        return None
    pooled = _adaptive_avg_pool2d(x, 1)
    return pooled if keepdim or pooled is None else _flatten(torch.flatten, pooled, 1)


def _move(func: _Function, x: _Shared, *args: Any, **kwargs: Any) -> _Shared | None:
    """To the device and the precision that x already has, as in `x.to(device)`."""
    if "memory_format" in kwargs:
        return None
    return x if func(x.run.hollow, *args, **kwargs) is x.run.hollow else None


def _dropout(
    x: _Shared, p: float = 0.5, training: bool = True, inplace: bool = False
) -> _Shared | None:
    return None if training else x


def _constants(x: _Shared, *tensors: Tensor | None) -> bool:
    dtype = x.dtype
    return all(t is None or (not isinstance(t, _Shared) and t.dtype == dtype) for t in tensors)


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
