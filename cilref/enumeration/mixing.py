"""Does a model treat each image of a batch as if it were alone?

A small batch goes through the model. Beside each tensor that is computed from it goes a tensor of
owners: for each element, the bit 2**i of the image it comes from, or 0 for a constant. The rules
below carry owners through each operation whatever the values are, so no lucky sample can hide a
mixture. An operation without a rule counts as mixing.
"""

from collections.abc import Callable, Iterable
from functools import cache, reduce
from itertools import filterfalse
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from cilref.enumeration.modes import Observer

_CONSTANT = torch.zeros((), dtype=torch.uint8)
_Owners = Callable[[Tensor], Tensor]


def follow(model: Callable[[Tensor], Tensor], batch: Tensor) -> tuple[Tensor, str | None]:
    """The outputs [B, C] for up to 8 images, and why the model cannot be batched, if it cannot."""
    follower, bits = _Follower(), (2 ** torch.arange(len(batch), device="cpu")).byte()
    follower.assign(batch, _leading(bits, batch.dim()))
    with follower, _Exports(follower):
        outputs = model(batch)
    if cause := follower.read or follower.mixture(outputs):
        return outputs, cause
    rows = _along(follower.owners(outputs), [1])
    if rows is None or not torch.equal(rows[:, 0], bits):
        return outputs, "its outputs cannot be traced to their own images"
    return outputs, None


class _Follower(Observer):
    """Owners belong to a tensor's storage, so views, and writes through them, need no rule.

    A mixture matters only once it reaches the outputs: many models also return a loss.
    """

    def __init__(self) -> None:
        super().__init__()
        # For a storage: a layout and its owners, or the cause of a mixture.
        self.known: WeakKeyDictionary[Any, tuple[Any, Tensor] | str] = WeakKeyDictionary()
        self.read: str | None = None

    def follows(self, x: Tensor) -> bool:
        return x.untyped_storage() in self.known

    def mixture(self, x: Tensor) -> str | None:
        entry = self.known.get(x.untyped_storage())
        return entry if isinstance(entry, str) else None

    def reads(self, name: str) -> None:
        self.read = self.read or f"`{name}` reads the images' values"

    def owners(self, x: Tensor) -> Tensor:
        """They have x's dims, some of which may be of size 1 and broadcast."""
        entry: Any = self.known.get(x.untyped_storage())
        if entry is None:
            return _CONSTANT.view([1] * x.dim())
        return entry[1] if entry[0] == _layout(x) else self._flat(x).as_strided(*_layout(x))

    def assign(self, x: Tensor, owners: Tensor) -> None:
        owners.expand(x.shape)  # raises if a rule does not fit
        if owners.dim() < x.dim():
            owners = owners[(None,) * (x.dim() - owners.dim())]
        entry = self.known.get(storage := x.untyped_storage())
        if entry is None or entry[0] == _layout(x):
            self.known[storage] = _layout(x), owners
        else:  # x is a part of it
            flat = self._flat(x)
            flat.as_strided(*_layout(x)).copy_(owners)
            self.known[storage] = (flat.shape, (1,), 0), flat

    def _flat(self, x: Tensor) -> Tensor:
        """The owner of each element of x's storage."""
        entry: Any = self.known[storage := x.untyped_storage()]
        flat = _CONSTANT.new_zeros(storage.nbytes() // x.itemsize)
        flat.as_strided(*entry[0]).copy_(entry[1])
        return flat

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, tags, defaults, writes) = kwargs or {}, _described(func)
        inputs = [x for x in _tensors([*args, *kwargs.values()]) if self.follows(x)]
        if not inputs or name in _SHAPE_ONLY or Tag.inplace_view in tags:
            return func(*args, **kwargs)
        if name not in _KNOWN and Tag.pointwise not in tags:
            with self:  # in inference mode, operations such as `linear` arrive whole
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        named = defaults | kwargs | dict(zip(defaults, args, strict=False))
        results = _tensors([result])
        sized_by_values = Tag.dynamic_output_shape in tags and (
            name != "index" or any(_is_mask(i) and self.follows(i) for i in _tensors(args[1]))
        )
        if sized_by_values or isinstance(result, int | float):
            self.reads("item" if name == "local_scalar_dense" else name)
        elif func.is_view and any(y.itemsize != args[0].itemsize for y in results):
            self.known[args[0].untyped_storage()] = f"`{name}` may mix the images"
        elif outputs := _tensors(map(named.get, writes)) or [*filterfalse(self.follows, results)]:
            cause = next(filter(None, map(self.mixture, inputs)), None)
            with torch._C.DisableTorchFunction():
                owners = None if cause else _rule(func, named, inputs, outputs[0], self.owners)
                for y in outputs:
                    if owners is None:
                        self.known[y.untyped_storage()] = cause or f"`{name}` may mix the images"
                    elif y.shape == outputs[0].shape:  # the others are kept for the backward pass
                        self.assign(y, owners)
        return result


class _Exports(TorchFunctionMode):
    """These hand values to Python without an operation that `_Follower` would see."""

    def __init__(self, follower: _Follower) -> None:
        super().__init__()
        self.follower = follower

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, follower, kwargs = getattr(func, "__name__", ""), self.follower, kwargs or {}
        handed = args[:1] if name in _EXPORTS else []
        if name in _FROM_LISTS:
            handed = [x for x in _tensors(tree_leaves(args)) if x.numel() == 1]
        if any(map(follower.follows, handed)):
            follower.reads(name)
        before, result = follower.read, func(*args, **kwargs)
        if name == "one_hot" and max(kwargs.get("num_classes", -1), -1, *args[1:]) > 0:
            follower.read = before  # it read them only to check their range
        return result


def _rule(
    func: Any, named: dict[str, Any], inputs: list[Tensor], y: Tensor, owners: _Owners
) -> Tensor | None:
    """The owners of the result y, up to broadcasting. `inputs` are the operands that have any."""
    (name, tags, *_), (x, *others) = _described(func), named.values()
    only_x = all(operand is x for operand in inputs)
    if Tag.pointwise in tags or name in _POINTWISE:
        return _joined(map(owners, inputs))
    if name in _ALONG_DIM:
        dim = named.get("dim")
        dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
        found = _joined(_along(owners(operand), dims) for operand in inputs)
        return found if found is None or y.dim() == x.dim() else found.squeeze(tuple(dims))
    if name in _PRODUCTS:
        *added, left, right = _tensors(named.values())
        return _joined(
            [*map(owners, added), _along(owners(left), [-1]), _along(owners(right), [-2])]
        )
    if name in _MOVES:
        parts = [owners(part).expand(part.shape) for part in _tensors([x])]
        return func(parts[0] if isinstance(x, Tensor) else parts, *others)
    if name in _ATTENTION or (name in _PER_IMAGE and only_x and len(x) == len(y)):
        found = _joined(_along(owners(operand), range(1, operand.dim())) for operand in inputs)
        return found if found is None else _leading(found, y.dim())
    if name in _BATCH_NORMS and only_x:
        return _along(owners(x), [0, *range(2, x.dim())] if named.get("training") else [])
    if name in _LAYER_NORMS and only_x:
        return _along(owners(x), range(-len(named["normalized_shape"]), 0))
    if name == "constant_pad_nd":
        return func(owners(x).expand(x.shape), named["pad"])
    if name == "index_fill" and only_x:
        return owners(x)
    if name == "index_put":
        return _put(x, named["indices"], named["values"], owners)
    if name == "index":
        return _looked_up(x, named["indices"], y, owners)
    if name == "index_select":
        return _looked_up(x, [None] * (named["dim"] % x.dim()) + [named["index"]], y, owners)
    return _looked_up(x, [named["indices"]], y, owners) if name == "embedding" else None


def _looked_up(x: Tensor, indices: list[Any], y: Tensor, owners: _Owners) -> Tensor | None:
    """y = x[indices]. An index that comes from an image could have pointed anywhere in its dim."""
    dims = [d for d, index in enumerate(indices) if index is not None]
    chosen = [d for d in dims if owners(indices[d]).any()]
    source = _along(owners(x), chosen)
    if source is None or (chosen and any(_is_mask(indices[d]) for d in dims)):
        return None
    found = torch.ops.aten.index(source.expand(x.shape), _on_cpu(indices))
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # where y has the indices' dims
    after = y.dim() - first - max(indices[d].dim() for d in dims)
    return _joined([found, *(owners(indices[d])[(..., *[None] * after)] for d in chosen)])


def _put(x: Tensor, indices: list[Any], values: Tensor, owners: _Owners) -> Tensor | None:
    """x[indices] = values, for constant indices, or for one mask and one value."""
    if not any(owners(index).any() for index in _tensors(indices)):
        before = owners(x).expand(x.shape).contiguous()
        return _joined([before, torch.ops.aten.index_put(before, _on_cpu(indices), owners(values))])
    if len(indices) == 1 and _is_mask(indices[0]) and indices[0].shape == x.shape:
        return None if values.dim() else _joined(map(owners, [x, indices[0], values]))
    return None


def _on_cpu(indices: list[Any]) -> list[Any]:
    return [index if index is None else index.cpu() for index in indices]


def _along(owners: Tensor, dims: Iterable[int]) -> Tensor | None:
    """The one owner along these dims, which keep size 1. None if there are two."""
    if not (dims := tuple(d for d in dims if owners.dim() and owners.shape[d] > 1)):
        return owners
    highest = owners.amax(dims, keepdim=True)
    return None if (owners & ~highest).max() else highest


def _joined(parts: Iterable[Any]) -> Tensor | None:
    """The one owner at each place of tensors that broadcast. None if there are two."""
    parts = list({id(part): part for part in parts}.values())
    if any(part is None for part in parts):
        return None
    bits = reduce(torch.bitwise_or, parts)
    return None if len(parts) > 1 and bits.numel() and (bits & (bits - 1)).max() else bits


def _leading(owners: Tensor, dims: int) -> Tensor:
    return owners if owners.dim() == dims else owners.reshape(-1, *[1] * (dims - 1))


def _layout(x: Tensor) -> tuple[Any, Any, Any]:
    return x.shape, x.stride(), x.storage_offset()


@cache
def _described(func: Any) -> tuple[str, set[Tag], dict[str, Any], list[str]]:
    """An operation's name and tags, its arguments with their defaults, and those it writes to."""
    arguments = func._schema.arguments
    defaults = {a.name: a.default_value for a in arguments}
    writes = [a.name for a in arguments if a.is_write]
    return func.overloadpacket.__name__.strip("_"), set(func.tags), defaults, writes


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in (list, tuple):
            found += [x for x in value if isinstance(x, Tensor)]
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# ATen's names, without their outer underscores.
_SHAPE_ONLY = _names(
    "empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones "
    "new_full"
)
_POINTWISE = _names(  # those that torch does not tag so in every form
    "to_copy copy fill zero masked_fill where tril triu floor_divide complex polar threshold gelu "
    "silu mish elu celu leaky_relu prelu_kernel hardtanh hardswish hardsigmoid hardshrink softplus "
    "softshrink log_sigmoid_forward"
)
_ALONG_DIM = _names(
    "sum mean prod var std var_mean std_mean max min amax amin aminmax argmax argmin any all "
    "median mode logsumexp norm linalg_vector_norm softmax log_softmax safe_softmax cumsum cumprod "
    "sort topk kthvalue glu gather scatter scatter_add fft_r2c fft_c2c fft_c2r"
)
_PRODUCTS = _names("mm addmm bmm baddbmm")
_MOVES = _names("cat stack roll flip repeat")
_ATTENTION = _names(
    "scaled_dot_product_flash_attention scaled_dot_product_flash_attention_for_cpu "
    "scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention "
    "scaled_dot_product_attention_math_for_mps grid_sampler_2d"
)
_PER_IMAGE = _names(
    "convolution native_group_norm avg_pool2d max_pool2d max_pool2d_with_indices im2col col2im "
    "adaptive_avg_pool2d adaptive_max_pool2d avg_pool3d max_pool3d_with_indices "
    "adaptive_avg_pool3d reflection_pad2d replication_pad2d pixel_shuffle pixel_unshuffle "
    "channel_shuffle upsample_nearest2d upsample_nearest_exact2d upsample_bilinear2d "
    "upsample_bilinear2d_aa upsample_bicubic2d upsample_bicubic2d_aa"
)
_BATCH_NORMS = _names(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm native_batch_norm_legit "
    "native_batch_norm_legit_no_training batch_norm_no_update"
)
_LAYER_NORMS = _names("native_layer_norm fused_rms_norm")
_KNOWN = _POINTWISE | _ALONG_DIM | _ATTENTION | _PER_IMAGE | _BATCH_NORMS | _LAYER_NORMS
_EXPORTS = _names("tolist numpy __array__ __dlpack__ data_ptr __float__ __int__ __index__")
_FROM_LISTS = _names("tensor as_tensor asarray new_tensor __getitem__ __setitem__")
