"""The state of torch in which a model is measured. Each mode is undone when it ends."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cilref.networks import uncompiled

HALF = (torch.float16, torch.bfloat16)
TURNS = threading.RLock()  # backend flags belong to the process, so threads measure in turn
USERS_DEFAULT: ContextVar[torch.device | None] = ContextVar("default device", default=None)
_NARROW = (*HALF, torch.float32)
_DEVICES = ("cpu", "cuda", "mps")


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Tensors that we make without naming a device are on the CPU, whatever the user's default is.

    That default still holds within the calls of a `Measurable`.
    """
    default = torch.get_default_device()
    with ExitStack() as stack:
        if default.type != "cpu":  # a default slows every operation, so none is set needlessly
            token = USERS_DEFAULT.set(default)
            stack.callback(USERS_DEFAULT.reset, token)
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def exact_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode and true float32: no gradients, autocast, TF32 or compiled code."""
    with (
        TURNS,
        torch.no_grad(),
        _without_autocast(),
        eval_mode(model),
        _true_float32(),
        uncompiled(),
    ):
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    if not any(modes.values()):
        yield
        return
    # An overridden `train` may do more than set a flag: LoRA's merges weights, with rounding.
    special = (module for module in modes if type(module).train is not nn.Module.train)
    weights = [(p, p.data.clone()) for module in special for p in module.parameters(recurse=False)]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():  # parents come first
            if module.training != mode:
                module.train(mode)
                module.training = mode
        for weight, values in weights:
            weight.data.copy_(values)


@contextmanager
def same_random_state() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def _true_float32() -> Iterator[None]:
    """Parents come first. A flag that only inherits is then never set, and goes on inheriting."""
    root: Any = torch.backends
    on_cuda = root.cudnn, root.cudnn.conv, root.cudnn.rnn, root.cuda.matmul
    on_cpu = root.mkldnn.conv, root.mkldnn.matmul
    with ExitStack() as stack:
        for backend in (root, *on_cuda, *on_cpu):
            if backend.fp32_precision != "ieee":
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


@contextmanager
def _without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


class Widening(TorchFunctionMode):
    """Runs each operation in `dtype`, on copies of any narrower weights.

    The rounding of half precision would bury every order above the second.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in ("__get__", "__set__"):  # attributes, such as `.shape` and `.data`
            return func(*args, **kwargs)
        if name in ("half", "bfloat16", "float"):
            return args[0].to(self.dtype)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[:1] if writes else ()  # a write to a copy would be lost
        args = self._wide(args[len(target) :])
        with _without_autocast():
            return func(*target, *args, **{key: self._wide(x) for key, x in kwargs.items()})

    def _wide(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._wide, x))
        if isinstance(x, Tensor) and x.dtype != self.dtype and x.dtype in _NARROW:
            return x.to(self.dtype)
        if isinstance(x, torch.dtype) and x in _NARROW:
            return self.dtype
        return x


class WithoutTF32(TorchDispatchMode):
    """Tracing writes `allow_tf32` into each convolution, where the backend flags do not reach."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._convolution.default:
            args = (*args[:-1], False)
        return func(*args, **(kwargs or {}))
