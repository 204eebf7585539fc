"""Calling anyone's model as its own evaluation would, and putting its modes back afterwards."""

import copy
import logging
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from cilref.config import InputError

_HALF = (torch.float16, torch.bfloat16)
_DEVICES = ("cpu", "cuda", "mps")
_SQUASHING = ("softmax", "sigmoid", "sigmoid_", "special_softmax", "special_expit")
_TURNS = threading.RLock()  # backend flags belong to the process, so threads measure in turn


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

    It runs in `exact_mode`, and in float64 if that is asked for or is its own precision. Its modes,
    the backend flags and torch's random state are left as they were.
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
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with exact_mode(module), torch.random.fork_rng(gpus), ExitStack() as stack:
        yield Measurable(model, float64, stack)


class Measurable:
    """Its first call finds out the device and the precision that the model needs."""

    def __init__(self, model: Callable[..., Any], float64: bool, stack: ExitStack) -> None:
        self._model, self._float64, self._stack = model, float64, stack
        self._place: tuple[torch.device, torch.dtype] | None = None
        self._widens, self._thread = False, threading.get_ident()
        # A function does not say which modules it calls, so each is caught as it is called.
        stack.enter_context(register_module_forward_pre_hook(self._put_in_eval_mode))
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
        with _Widening(batch.dtype) if self._widens else nullcontext(), watching:
            output = self._model(batch)
        return logits_of(output, len(batch))

    def _put_in_eval_mode(self, module: nn.Module, _: Any = None) -> None:
        if module.training and threading.get_ident() == self._thread:
            self._stack.enter_context(_eval_mode(module))

    def _first_call(self, batch: Tensor) -> Tensor:
        model = self._model
        weight = next(model.parameters(), batch) if isinstance(model, nn.Module) else batch
        look = _FirstLook(None if isinstance(model, nn.Module) else self._put_in_eval_mode)
        attempts = [(_place_of(weight), False)]
        for place, self._widens in attempts:  # a failure may add something else to try
            try:
                logits = self._run(batch.to(*place, copy=True), look)
                break
            except RuntimeError as error:
                if "allow_tf32" in str(error):  # `cudnn.flags()` needs this older flag to agree
                    self._stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                    torch.backends.cudnn.allow_tf32 = False
                # A function hides its weights. They show in the operation that refuses the batch.
                attempts += {(p, True) for p in (place, *map(_place_of, look.refused))} - {
                    *attempts
                }
                if (place, self._widens) == attempts[-1]:
                    raise
        if look.are_probabilities(logits):  # one input may give such values by chance
            other = batch.to(*place) + torch.randn(batch.shape).to(*place)
            if look.are_probabilities(self._run(other, look)):
                raise InputError(
                    "the model returns probabilities, but log-odds are taken from logits: leave "
                    "out its last softmax or sigmoid, or return the logarithm of its softmax"
                )
        self._place = (place[0], torch.float64) if self._float64 else place
        self._widens |= self._float64 or look.saw_half
        return self(batch.clone()) if self._widens or look.saw_train_mode else logits


class _FirstLook(TorchFunctionMode):
    """Watches the operations of a model's first call."""

    def __init__(self, put_in_eval_mode: Callable[[nn.Module], None] | None) -> None:
        super().__init__()
        self.put_in_eval_mode, self.saw_train_mode, self.saw_half = put_in_eval_mode, False, False
        self.refused: list[Tensor] = []  # the floats given to an operation that failed
        self.probabilities: list[Tensor] = []  # the results of softmax and sigmoid

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.put_in_eval_mode:
            # No hook sees `net.predict(x)`, which does not call `net`. It shows on the call stack.
            for frame, _ in traceback.walk_stack(sys._getframe(1)):
                if isinstance(owner := frame.f_locals.get("self"), Measurable):
                    break
                if isinstance(owner, nn.Module) and owner.training:
                    self.put_in_eval_mode(owner)
                    self.saw_train_mode = True
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError:
            self.refused = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()]
            raise
        self.saw_half |= isinstance(result, Tensor) and result.dtype in _HALF
        if getattr(func, "__name__", "") in _SQUASHING and result.shape[2:].numel() == 1:
            self.probabilities.append(result.flatten().clone())
        return result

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
def _without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _place_of(x: Tensor) -> tuple[torch.device, torch.dtype]:
    return x.device, torch.float64 if x.dtype == torch.float64 else torch.float32
