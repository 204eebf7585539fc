"""Calling anyone's model as its own evaluation would, and leaving it as it was."""

import copy
import logging
import random
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cilref.config import InputError
from cilref.enumeration.restoring import Snapshot

MOVES = (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as)
_HALF = (torch.float16, torch.bfloat16)
_DEVICES = ("cpu", "cuda", "mps")
_SQUASHING = ("softmax", "sigmoid", "sigmoid_", "special_softmax", "special_expit")
_TURNS = threading.RLock()  # backend flags belong to the process, so threads measure in turn
_MEASURED: list[Any] = []  # the models of the thread whose turn it is: one may wrap another
_USERS_DEFAULT: ContextVar[torch.device | None] = ContextVar("default device", default=None)
_Place = tuple[torch.device, torch.dtype]


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Tensors that we make without naming a device are on the CPU, whatever the user's default is.

    That default still holds within the calls of a `Measurable`.
    """
    default = torch.get_default_device()
    with ExitStack() as stack:
        if default.type != "cpu":  # a default slows every operation, so none is set needlessly
            stack.callback(_USERS_DEFAULT.reset, _USERS_DEFAULT.set(default))
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def exact_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode and true float32: no gradients, autocast, TF32 or compiled code."""
    with _TURNS, torch.no_grad(), _without_autocast(), _eval_mode(model), ExitStack() as stack:
        # Parents come first. A flag that only inherits is then never set, and goes on inheriting.
        b: Any = torch.backends
        on_cuda = b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul
        for backend in (b, *on_cuda, b.mkldnn.conv, b.mkldnn.matmul):
            if backend.fp32_precision != "ieee":
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and it is slow to load
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def measurable(model: Callable[..., Any], float64: bool = False) -> Iterator["Measurable"]:
    """A module or a function, as a function from a float batch on any device to logits [B, C].

    It runs in `exact_mode`, and in float64 if that is asked for or is its own precision. All that
    it holds, the backend flags and the random state are left as they were, even after an error.
    """
    if not callable(model):
        raise InputError(f"the model must be a module or a function, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    module = model if isinstance(model, nn.Module) else nn.Identity().eval()
    scripts = [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    if any(float64 or weight.dtype in _HALF for part in scripts for weight in part.parameters()):
        # `_Widening` cannot see into TorchScript.
        model = module = copy.deepcopy(module).to(torch.float64 if float64 else torch.float32)
    with _TURNS, cpu_by_default(), _same_random_state(), ExitStack() as stack:
        _MEASURED.append(model)
        stack.callback(_MEASURED.pop)
        snapshot = Snapshot()
        for each in _MEASURED:
            snapshot.add(each)
        stack.callback(snapshot.restore)
        stack.enter_context(exact_mode(module))
        yield Measurable(model, float64, snapshot, stack)


class Measurable:
    """Its first call finds out the device and the precision that the model needs."""

    def __init__(
        self, model: Callable[..., Any], float64: bool, snapshot: Snapshot, stack: ExitStack
    ) -> None:
        self._model = model
        self._float64 = float64
        self._snapshot = snapshot
        self._stack = stack
        self._place: _Place | None = None
        self._widens = False
        self._thread = threading.get_ident()
        for script in snapshot.scripts:  # no hook sees a call of their methods
            if isinstance(script, nn.Module):
                self._adopt(script)
        # A function does not say which modules it calls, so each is caught as it is called.
        stack.enter_context(register_module_forward_pre_hook(self._adopt))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")

    def __call__(self, batch: Any) -> Tensor:
        if self._place is None:
            return self._first_call(as_tensor(batch))
        return self._run(self.placed(batch), nullcontext())

    def placed(self, x: Any) -> Tensor:
        """x on the model's device and in its precision, once the model has been called."""
        assert self._place is not None
        x = as_tensor(x)
        return x if (x.device, x.dtype) == self._place else x.to(*self._place)

    def _run(self, batch: Tensor, watching: AbstractContextManager[Any]) -> Tensor:
        with (
            _USERS_DEFAULT.get() or nullcontext(),
            _WithoutTF32() if self._snapshot.scripts else nullcontext(),
            _Widening(batch.dtype) if self._widens else nullcontext(),
            watching,
        ):
            output = self._model(batch)
        return logits_of(output, len(batch))

    def _adopt(self, module: nn.Module, _: Any = None) -> None:
        """Treat a module as part of the model: record it, and put it in eval mode."""
        if threading.get_ident() == self._thread:
            self._snapshot.add(module)
            if module.training:
                self._stack.enter_context(_eval_mode(module))

    def _first_call(self, batch: Tensor) -> Tensor:
        look = _FirstLook(None if isinstance(self._model, nn.Module) else self._adopt)
        place, logits = self._find_place(batch, look)
        if look.moved_to not in (None, place[0]):
            # The model moves its batch. Activations are shared only if the batch begins there.
            with suppress(RuntimeError, TypeError):  # it needs the batch where it was
                self._run(batch.to(look.moved_to, place[1], copy=True), nullcontext())
                place = look.moved_to, place[1]
        self._refuse_probabilities(batch.to(*place), logits, look)
        self._place = (place[0], torch.float64) if self._float64 else place
        self._widens |= self._float64 or look.saw_half
        return self(batch.clone()) if self._widens or look.saw_train_mode else logits

    def _find_place(self, batch: Tensor, look: "_FirstLook") -> tuple[_Place, Tensor]:
        """The device and precision in which the model takes the batch, and its logits there."""
        model = self._model
        weight = next(model.parameters(), batch) if isinstance(model, nn.Module) else batch
        place = _place_of(weight)
        tried = []
        while True:
            try:
                return place, self._run(batch.to(*place, copy=True), look)
            except RuntimeError as error:
                if "allow_tf32" in str(error):  # `cudnn.flags()` needs this older flag to agree
                    self._stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                    torch.backends.cudnn.allow_tf32 = False
                if self._widens:
                    tried.append(place)
                # A function hides its weights. They show in the operation that refuses the batch.
                untried = [p for p in (*map(_place_of, look.refused), place) if p not in tried]
                if not untried:
                    raise
                place = untried[0]
                self._widens = True

    def _refuse_probabilities(self, batch: Tensor, logits: Tensor, look: "_FirstLook") -> None:
        if not look.are_probabilities(logits):
            return
        other = batch + torch.randn(batch.shape).to(batch)  # one input may give them by chance
        if look.are_probabilities(self._run(other, look)):
            raise InputError(
                "the model returns probabilities, but log-odds are taken from logits: leave "
                "out its last softmax or sigmoid, or return the logarithm of its softmax"
            )


class _FirstLook(TorchFunctionMode):
    """Watches the operations of a model's first call."""

    def __init__(self, adopt: Callable[[nn.Module], None] | None) -> None:
        super().__init__()
        self.adopt = adopt
        self.saw_train_mode = False
        self.saw_half = False
        self.moved_to: torch.device | None = None  # where a batch of images was first moved
        self.refused: list[Tensor] = []  # the floats given to an operation that failed
        self.probabilities: list[Tensor] = []  # the results of softmax and sigmoid

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.adopt:
            self._adopt_callers(self.adopt)
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError:
            self.refused = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()]
            raise
        self.saw_half |= isinstance(result, Tensor) and result.dtype in _HALF
        if func in MOVES and result.dim() > 2 and result.device != args[0].device:
            self.moved_to = self.moved_to or result.device
        if getattr(func, "__name__", "") in _SQUASHING and result.shape[2:].numel() == 1:
            self.probabilities.append(result.flatten().clone())
        return result

    def _adopt_callers(self, adopt: Callable[[nn.Module], None]) -> None:
        """No hook sees `net.predict(x)`, which does not call `net`. It shows on the call stack."""
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            owner = frame.f_locals.get("self")
            if isinstance(owner, Measurable):
                break
            if isinstance(owner, nn.Module):
                self.saw_train_mode |= owner.training
                adopt(owner)

    def are_probabilities(self, outputs: Tensor) -> bool:
        if not outputs.min() >= 0:
            return False
        made = [values.to(outputs) for values in self.probabilities]
        sum_to_one = outputs.shape[1] > 1 and (outputs.sum(dim=1) - 1).abs().max() < 1e-5
        return bool(sum_to_one or (made and torch.isin(outputs, torch.cat(made)).all()))


class _Widening(TorchFunctionMode):
    """Runs each operation in `dtype`, on copies of any narrower weights.

    The rounding of half precision would bury every order above the second.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.narrower = dtype, (*_HALF, torch.float32)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):  # attributes, such as `.shape` and `.data`
            return func(*args, **kwargs)
        if name in ("half", "bfloat16", "float"):
            return args[0].to(self.dtype)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[:1] if writes else ()
        args = self._wide(args[len(target) :])
        with _without_autocast():
            return func(*target, *args, **{key: self._wide(x) for key, x in kwargs.items()})

    def _wide(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._wide, x))
        if isinstance(x, Tensor) and x.dtype != self.dtype and x.dtype in self.narrower:
            return x.to(self.dtype)
        return self.dtype if isinstance(x, torch.dtype) and x in self.narrower else x


class _WithoutTF32(TorchDispatchMode):
    """Tracing writes `allow_tf32` into each convolution, where the backend flags do not reach."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._convolution.default:
            args = (*args[:-1], False)
        return func(*args, **(kwargs or {}))


def logits_of(output: Any, images: int | None = None) -> Tensor:
    """The logits [B, C] in a model's output for B `images`. A list of heads is joined."""
    if len(found := _candidates(output, images)) != 1:
        picking = ".flatten(1)" if isinstance(output, Tensor) else "[0]"
        raise InputError(
            "the model must return logits [B, C], a dict with 'logits', a list of heads, or a "
            f"tuple in which only one part can be the logits, not {_described(output)}. Pick them "
            f"with a wrapper such as `lambda x: model(x){picking}`"
        )
    return found[0]


def as_tensor(x: Any) -> Tensor:
    """A tensor as it is, or a copy of an array, a list or a number."""
    return x if isinstance(x, Tensor) else torch.from_numpy(np.array(x))


def baseline_like(baseline: Any, image: Tensor) -> Tensor:
    """In the image's shape: zeros for None, a value for each channel, or whatever broadcasts."""
    given = as_tensor(0 if baseline is None else baseline)
    values = given.reshape(-1, 1, 1) if given.shape == image.shape[:1] else given
    try:
        return values.to(image.dtype).expand(1, *image.shape)[0].contiguous()
    except RuntimeError:
        raise InputError(
            f"a baseline of shape {list(given.shape)} does not fit images of {list(image.shape)}: "
            "give a number, one for each channel, or an image"
        ) from None


@cache
def say_once(message: str) -> None:
    logging.getLogger("cilref").warning("cilref: %s", message)


def _candidates(output: Any, images: int | None) -> list[Tensor]:
    """The parts of an output that could be the logits."""
    if isinstance(output, Tensor):
        if output.dim() == 1 and len(output) > 1:  # one image, after `.squeeze()`
            output = output[None]
        fits = output.dim() == 2 and images in (None, len(output))
        return [output] if fits and output.is_floating_point() else []
    if isinstance(output, Mapping):
        return _candidates(output.get("logits"), images)
    if hasattr(output, "logits"):
        return _candidates(output.logits, images)
    if not isinstance(output, list | tuple):
        return []
    parts = [_candidates(part, images) for part in output]
    found = list(chain(*parts))
    if isinstance(output, list) and found:
        are_heads = all(len(part) == 1 and len(part[0]) == len(found[0]) for part in parts)
        if are_heads and len(found) > 1:
            widths = " + ".join(str(head.shape[1]) for head in found)
            say_once(f"the model returns a list, which is joined as heads of {widths} classes")
        return [torch.cat(found, dim=1)] if are_heads else []
    return found


def _described(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"{output.dtype} {list(output.shape)}"
    if isinstance(output, list | tuple):
        return f"a {type(output).__name__} of ({', '.join(map(_described, output))})"
    return f"a dict of {list(output)}" if isinstance(output, Mapping) else type(output).__name__


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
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
def _same_random_state() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def _without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _place_of(x: Tensor) -> _Place:
    return x.device, torch.float64 if x.dtype == torch.float64 else torch.float32
