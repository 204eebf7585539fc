"""What a model is measured under: eval mode and true float32. All of it is put back afterwards."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

HALF = (torch.float16, torch.bfloat16)
_TURNS = threading.RLock()  # backend flags belong to the process, so threads measure in turn


@contextmanager
def exact_mode(model: nn.Module) -> Iterator[None]:
    """`exact_arithmetic`, and `model.eval()`. For a model that no other thread trains."""
    with exact_arithmetic(), _evaluating(model, {m: m.training for m in model.modules()}):
        yield


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """No gradients, autocast, TF32 or compiled code."""
    with _TURNS, _without_tf32(), torch.no_grad(), ExitStack() as stack:
        for device in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and it is slow to load
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def private_eval(known: Iterable[nn.Module] = ()) -> Iterator[None]:
    """To this thread alone, every module is in eval mode. Use it under `exact_arithmetic`.

    A function does not say which modules it calls, and other threads may be using them. So their
    flags stay as they are, and `nn.Module.training` is answered from here instead. A module that
    needs more than that gets it when it is first called, or at once if it is `known`.
    """
    if "training" in vars(nn.Module):  # this thread is in here already
        yield
        return
    flags, call, seen, stack = _PrivateFlags(), nn.Module.__call__, set(), ExitStack()

    def prepare(module: nn.Module) -> None:
        if module in seen:
            return
        seen.update(parts := list(module.modules()))
        with torch._C.DisableTorchFunction():  # `Widening` must not see its weights change
            stack.enter_context(_buffers_kept(parts))
            if any(map(_has_more_than_flags, parts)):
                modes = {m: vars(m).get("training", m.training) for m in parts}
                stack.enter_context(_evaluating(module, modes))

    def call_in_eval(module: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != flags.thread:
            return call(module, *args, **kwargs)
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            return module.module(*args, **kwargs)  # without its threads and other processes
        prepare(module)
        return call(module, *args, **kwargs)

    base: Any = nn.Module
    base.training, base.__call__ = flags, call_in_eval
    try:
        with stack:
            for module in known:
                prepare(module)
            yield
    finally:
        del base.training
        base.__call__ = call


class _PrivateFlags:
    """`training` as one thread reads and sets it. TorchScript keeps its flag elsewhere."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.flags: dict[nn.Module, bool] = {}

    def __get__(self, module: Any, kind: type) -> bool:
        if module is None or "training" not in vars(module):
            raise AttributeError("training")
        if threading.get_ident() == self.thread:
            return self.flags.get(module, False)
        return vars(module)["training"]

    def __set__(self, module: nn.Module, flag: bool) -> None:
        if threading.get_ident() == self.thread and "training" in vars(module):
            self.flags[module] = flag
        else:
            vars(module)["training"] = flag

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)["training"]


def _has_more_than_flags(module: nn.Module) -> bool:
    is_plain = type(module).train is nn.Module.train and type(module).eval is nn.Module.eval
    return not is_plain or isinstance(module, torch.jit.ScriptModule)


@contextmanager
def _evaluating(model: nn.Module, modes: dict[nn.Module, bool]) -> Iterator[None]:
    """An overridden `train` may do more than set flags: LoRA's merges weights, with rounding."""
    if not any(modes.values()):
        yield
        return
    special = filter(_has_more_than_flags, modes)
    weights = [(p, p.data.clone()) for module in special for p in module.parameters(recurse=False)]
    try:
        model.eval()
        yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():
            if module.training != mode:  # parents come first
                module.train(mode)
                module.training = mode
        for weight, values in weights:
            weight.data.copy_(values)


@contextmanager
def _buffers_kept(modules: list[nn.Module]) -> Iterator[None]:
    """An observer or a counter changes its buffers in eval mode too. BatchNorm never does."""
    kept = [
        (module, name, buffer, buffer.data.clone())
        for module in modules
        if not isinstance(module, nn.modules.batchnorm._NormBase | torch.jit.ScriptModule)
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and not nn.parameter.is_lazy(buffer)
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in kept:
            module._buffers[name] = buffer
            if buffer.device != values.device or not torch.equal(buffer, values):
                buffer.data = values


@contextmanager
def _without_tf32() -> Iterator[None]:
    b: Any = torch.backends
    backends = [b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.matmul]
    precisions = [backend.fp32_precision for backend in backends]
    try:
        older = b.cudnn.allow_tf32  # `cudnn.flags()` fails unless this agrees with the newer flags
    except RuntimeError:  # the caller's own flags disagree
        older = None
    try:
        if older:
            b.cudnn.allow_tf32 = False
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        if older:
            b.cudnn.allow_tf32 = True
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = "none"  # if it inherited its value, it goes on inheriting
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


class Widening(TorchFunctionMode):
    """Runs half precision as float32, since its rounding would bury every order above the second.

    The weights stay as they are: each operation gets float32 copies.
    """

    def __init__(self) -> None:
        super().__init__()
        self.last: list[Tensor] = []  # the float operands of the latest operation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, self.last = getattr(func, "__name__", ""), []
        if name in ("half", "bfloat16"):
            func = Tensor.float
        writes = name in ("__setitem__", "__set__") or (name[-1:] == "_" and name[-2:] != "__")
        target = args[:1] if writes else ()
        args = self._widened(args[len(target) :])
        kwargs = {key: self._widened(x) for key, x in (kwargs or {}).items()}
        with torch._C._DisableAutocast():
            return func(*target, *args, **kwargs)

    def _widened(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._widened, x))
        if isinstance(x, Tensor) and x.is_floating_point():
            self.last.append(x)
            return x.float() if x.dtype in HALF else x
        return torch.float32 if isinstance(x, torch.dtype) and x in HALF else x


class Observer(TorchDispatchMode):
    """A dispatch mode that does not load the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class FirstLook(Observer):
    """Notes whether a model computes in half precision, and whether it draws random numbers.

    If it draws, `stack` rewinds torch's generators when it closes. Rewinding them in any case would
    make another thread's draws repeat.
    """

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self.stack, self.drew, self.saw_half = stack, False, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name()
        if draws and not self.drew:
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            self.stack.enter_context(torch.random.fork_rng(gpus))
            self.drew = True
        result = func(*args, **(kwargs or {}))
        self.saw_half |= getattr(result, "dtype", None) in HALF
        return result
