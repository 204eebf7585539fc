"""Any callable as a plain function from a batch to its logits."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from cilref.config import InputError
from cilref.enumeration import modes
from cilref.enumeration.sharing import say_once
from cilref.networks import Network

exact_mode = modes.exact_mode
_LAYERS = (
    *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Conv2d, nn.BatchNorm2d, nn.ReLU),
    *(nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.Flatten, nn.Linear),
)


@contextmanager
def measurable(model: Callable[..., Any]) -> Iterator["Measurable"]:
    """`model` as a function from a float batch, on any device, to logits [B, C].

    It runs eagerly, in eval mode and true float32 (or its own float64), without gradients. Its
    weights and modes, the backend flags and torch's random state are left as they were.
    """
    if not callable(model):
        raise InputError(f"the model must be a module or a function, not {type(model).__name__}")
    parts = model.modules() if isinstance(model, nn.Module) else []
    scripted = [part for part in parts if isinstance(part, torch.jit.ScriptModule)]
    if any(weight.dtype in modes.HALF for part in scripted for weight in _weights(part)):
        model = copy.deepcopy(model).float()  # type: ignore[attr-defined]  # out of Widening's sight
    with modes.exact_arithmetic(), modes.private_eval(_named_by(model)), ExitStack() as stack:
        yield Measurable(model, stack)


class Measurable:
    """Its first call finds out the device and the precision that the model needs."""

    def __init__(self, model: Callable[..., Any], stack: ExitStack) -> None:
        self._model, self._look = model, modes.FirstLook(stack)
        self._place: tuple[torch.device, torch.dtype] | None = None
        self._widens, self.is_ours = False, _is_ours(model)
        if self.is_ours:
            self._place = _place_of(next(_weights(model)))

    def __call__(self, batch: Tensor) -> Tensor:
        if self._place is None:
            return logits_of(self._first_call(batch), len(batch))
        batch = self.placed(batch)
        with modes.Widening() if self._widens else nullcontext():
            return logits_of(self._model(batch), len(batch))

    def placed(self, x: Tensor) -> Tensor:
        """x on the model's device and in its precision, once it has been called."""
        assert self._place is not None
        return x if (x.device, x.dtype) == self._place else x.to(*self._place)

    def _first_call(self, batch: Tensor) -> Any:
        places = [_place_of(next(_weights(self._model), batch))]
        with suppress(RuntimeError), self._look:
            output = self._model(batch.to(*places[0], copy=True))
            if not self._look.saw_half:
                self._place = places[0]
                return output
        # A function hides its weights. They show in the operation that refuses the batch.
        widening = modes.Widening()
        for place in places:
            moved = batch.to(*place, copy=True)
            try:
                with widening, self._look:
                    output = self._model(moved)
                break
            except RuntimeError:
                places += {_place_of(x) for x in widening.last} - {*places}
                if place == places[-1]:
                    raise
        self._place, self._widens = place, True
        return output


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


def _candidates(output: Any, images: int | None) -> list[Tensor]:
    if isinstance(output, Tensor):
        if output.dim() == 1 and len(output) > 1:  # one image, after `.squeeze()`
            output = output[None]
        fits = output.dim() == 2 and images in (None, len(output))
        return [output] if fits and output.is_floating_point() else []
    if isinstance(output, Mapping):
        return _candidates(output.get("logits"), images)
    if hasattr(output, "logits"):
        return _candidates(output.logits, images)
    parts = (
        [_candidates(part, images) for part in output] if isinstance(output, list | tuple) else []
    )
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


def _named_by(model: Any, names: tuple[str, ...] = (), depth: int = 4) -> Iterator[nn.Module]:
    """The modules that a function names, directly or as attributes. It may never call them."""
    found: list[Any] = []
    if isinstance(model, nn.Module):
        yield model
    elif isinstance(model, torch.ScriptMethod):
        yield torch.jit._recursive.wrap_cpp_module(model.owner)
    elif isinstance(model, partial):
        found, names = [model.func, *model.args], _names_in(model.func)
    elif inspect.ismethod(model):
        found, names = [model.__self__], _names_in(model)
    elif inspect.isfunction(model):
        with suppress(ValueError):  # one of its variables has no value yet
            scope, names = inspect.getclosurevars(model), _names_in(model)
            found = [
                *scope.nonlocals.values(),
                *scope.globals.values(),
                *(model.__defaults__ or ()),
            ]
    elif not inspect.ismodule(model):
        found = [value for name, value in getattr(model, "__dict__", {}).items() if name in names]
    for each in found if depth else ():
        yield from _named_by(each, names, depth - 1)


def _names_in(function: Any) -> tuple[str, ...]:
    return function.__code__.co_names if hasattr(function, "__code__") else ()


def _is_ours(model: Any) -> bool:
    """Is it a cilref network, unaltered? That keeps images apart, and needs no looking into."""

    def is_plain(part: nn.Module) -> bool:
        known = type(part) in _LAYERS or type(part).__module__ == Network.__module__
        altered = part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part)
        by_batch = isinstance(part, nn.BatchNorm2d) and part.running_mean is None
        return known and not (altered or by_batch or getattr(part, "start_dim", 1) != 1)

    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    if type(model) is not Network or any(hooks) or not all(map(is_plain, model.modules())):
        return False
    kinds = {(type(weight), weight.dtype) for weight in _weights(model)}
    return bool(kinds) and kinds <= {(nn.Parameter, torch.float32), (Tensor, torch.float32)}


def _weights(model: Any) -> Iterator[Tensor]:
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else []
    return (tensor for tensor in tensors if tensor.is_floating_point())


def _place_of(x: Tensor) -> tuple[torch.device, torch.dtype]:
    return x.device, torch.float64 if x.dtype == torch.float64 else torch.float32
