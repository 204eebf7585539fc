"""How the penalty's masked images pass through BatchNorm. The paper does not say.

In training, BatchNorm normalises a batch by that batch's own mean and variance. A masked batch
would then go through another function than an unmasked one, and the network could meet the penalty
in training and ignore it in eval mode. So masked images get the unmasked batch's statistics.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cilref.networks import uncompiled

Model = Callable[[Tensor], Tensor]
# For each layer, known by its weight: the mean and the 1/σ at each of its calls.
Statistics = dict[Tensor | None, list[tuple[Tensor, Tensor]]]


@contextmanager
def noting(statistics: Statistics) -> Iterator[None]:
    """Within this, BatchNorm works as usual, and adds each batch's statistics to `statistics`."""

    def normalise(x: Tensor, mean: Any, var: Any, weight: Any, bias: Any, **how: Any) -> Tensor:
        if x.is_cpu:
            settings = True, how["momentum"], how["eps"]
            y, *found = torch.native_batch_norm(x, weight, bias, mean, var, *settings)
            moments = _FastMoments.apply(x, *found)
        else:
            y = F.batch_norm(x, mean, var, weight, bias, **how)
            moments = _moments(x, how["eps"])
        statistics.setdefault(_layer(weight), []).append(moments)
        return y

    with _InPlaceOfBatchNorm(normalise):
        yield


def normalised_like(x: Tensor, model: Model, statistics: Statistics) -> Model:
    """`model`, with every BatchNorm held to the statistics that it has on the batch x.

    Gradients flow through those statistics, and the running ones are left alone. If `statistics`
    were not noted while model(x) was computed, that pass is made here.
    """
    if isinstance(model, nn.DataParallel):
        model = model.module
    calls: Counter[Tensor | None] = Counter()

    def normalise(z: Tensor, _: Any, __: Any, weight: Any, bias: Any, **how: Any) -> Tensor:
        layer = _layer(weight)
        if layer not in statistics:
            statistics.clear()
            with noting(statistics):
                model(x)
        mean, inverse_std = statistics[layer][calls[layer]]
        calls[layer] += 1
        scale = inverse_std if weight is None else inverse_std * weight
        shift = -mean * scale if bias is None else bias - mean * scale
        return _per_channel(z, scale, shift)

    def held(images: Tensor) -> Tensor:
        calls.clear()
        # A compiled model would be compiled anew for each layer's statistics.
        with running_statistics_kept() as paused, _InPlaceOfBatchNorm(normalise), uncompiled():
            logits = model(images)
        if paused and not calls:
            raise ValueError(
                "the penalty cannot reach this model's BatchNorm, which is synchronised or runs in "
                "other threads. Give it a model with plain BatchNorm layers, on one device"
            )
        return logits

    return held


@contextmanager
def running_statistics_kept() -> Iterator[list[Any]]:
    """Within this, no BatchNorm remembers a batch. A hook finds them, even inside a function."""
    paused: list[nn.modules.batchnorm._BatchNorm] = []

    def pause(module: nn.Module, _: Any) -> None:
        if module.training and _hides_batchnorm(module):
            raise ValueError("the penalty cannot reach into TorchScript: train the plain module")
        if not isinstance(module, nn.modules.batchnorm._BatchNorm):
            return
        if module.training and module.track_running_stats:
            module.track_running_stats = False
            paused.append(module)

    try:
        with nn.modules.module.register_module_forward_pre_hook(pause):
            yield paused
    finally:
        for module in paused:
            module.track_running_stats = True


class _InPlaceOfBatchNorm(TorchFunctionMode):
    """Within it, `normalise` is called wherever BatchNorm would use the batch's own statistics."""

    def __init__(self, normalise: Callable[..., Tensor]) -> None:
        self._normalise = normalise

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **(kwargs or {}))


def _moments(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the 1/σ of each channel of a batch, in at least float32."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(x, dim=[0, *range(2, x.dim())], correction=0)
    return mean, (variance + eps).rsqrt()


class _FastMoments(torch.autograd.Function):
    """`_moments` is slow on a CPU, so this gives gradients to those that BatchNorm has computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, inverse_std: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, mean, inverse_std)
        return mean.clone(), inverse_std.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        """Over a channel's n values, ∂mean/∂x = 1/n and ∂(1/σ)/∂x = −(x − mean) / (n σ³)."""
        x, mean, inverse_std = ctx.saved_tensors
        of_mean, of_inverse_std = gradients
        n = x.numel() // len(mean)
        slope = -of_inverse_std * inverse_std**3 / n
        return _per_channel(x, slope, of_mean / n - slope * mean), None, None


def _per_channel(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x · scale + shift, by BatchNorm's own fast kernel, with a mean of 0 and a variance of 1."""
    zeros = torch.zeros_like(scale)
    return torch.native_batch_norm(x, scale, shift, zeros, zeros, False, 0, 1)[0]


def _hides_batchnorm(module: nn.Module) -> bool:
    if not isinstance(module, torch.jit.ScriptModule):
        return False
    return any(name.endswith("running_mean") for name, _ in module.named_buffers())


def _layer(weight: Tensor | None) -> Tensor | None:
    """Layers without a weight of their own are told apart only by the order of their calls."""
    return weight if isinstance(weight, nn.Parameter) else None
