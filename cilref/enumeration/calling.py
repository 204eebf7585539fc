"""Calling anyone's model as its own evaluation would, and leaving it as it was."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from cilref.config import InputError
from cilref.enumeration.conversions import as_tensor, logits_of
from cilref.enumeration.first_call import Watcher
from cilref.enumeration.modes import (
    HALF,
    TURNS,
    USERS_DEFAULT,
    Widening,
    WithoutTF32,
    cpu_by_default,
    eval_mode,
    exact_mode,
    same_random_state,
)
from cilref.enumeration.restoring import Snapshot

_MEASURED: list[Any] = []  # the models of the thread whose turn it is: one may wrap another


class _Place(NamedTuple):
    """Where, and in what precision, a model takes its batch."""

    device: torch.device
    dtype: torch.dtype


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
    if isinstance(model, nn.Module):
        model = _with_wide_scripts(model, float64)
    module = model if isinstance(model, nn.Module) else nn.Identity().eval()
    with (
        TURNS,
        cpu_by_default(),
        same_random_state(),
        _restored(model) as snapshot,
        exact_mode(module),
        ExitStack() as stack,
    ):
        yield Measurable(model, float64, snapshot, stack)


def _with_wide_scripts(model: nn.Module, float64: bool) -> nn.Module:
    """`Widening` cannot see into TorchScript, so a model that would need it there is copied."""
    scripts = [part for part in model.modules() if isinstance(part, torch.jit.ScriptModule)]
    weights = [weight for script in scripts for weight in script.parameters()]
    if weights and float64:
        return copy.deepcopy(model).to(torch.float64)
    if any(weight.dtype in HALF for weight in weights):
        return copy.deepcopy(model).to(torch.float32)
    return model


@contextmanager
def _restored(model: Callable[..., Any]) -> Iterator[Snapshot]:
    """At the end, the model is put back as it was, and so is any model that it wraps."""
    snapshot = Snapshot()
    for each in (*_MEASURED, model):
        snapshot.add(each)
    _MEASURED.append(model)
    try:
        yield snapshot
    finally:
        _MEASURED.pop()
        snapshot.restore()


class Measurable:
    """Its first call finds out the device and the precision that the model needs.

    Whatever it changes on the way is undone when `stack` closes.
    """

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
            USERS_DEFAULT.get() or nullcontext(),
            WithoutTF32() if self._snapshot.scripts else nullcontext(),
            Widening(batch.dtype) if self._widens else nullcontext(),
            watching,
        ):
            output = self._model(batch)
        return logits_of(output, len(batch))

    def _adopt(self, module: nn.Module, _: Any = None) -> None:
        """Treat a module as part of the model: record it, and put it in eval mode."""
        if threading.get_ident() == self._thread:
            self._snapshot.add(module)
            if module.training:
                self._stack.enter_context(eval_mode(module))

    def _first_call(self, batch: Tensor) -> Tensor:
        is_module = isinstance(self._model, nn.Module)
        watcher = Watcher(adopt=None if is_module else self._adopt, caller=Measurable)
        place, logits = self._find_place(batch, watcher)
        if watcher.moved_to:
            place = self._follow_move(batch, place, watcher.moved_to)
        self._refuse_probabilities(batch.to(*place), logits, watcher)
        self._place = _Place(place.device, torch.float64) if self._float64 else place
        if self._float64 or watcher.saw_half:
            self._widens = True
        if self._widens or watcher.saw_train_mode:  # these logits are not those of later calls
            return self(batch.clone())
        return logits

    def _find_place(self, batch: Tensor, watcher: Watcher) -> tuple[_Place, Tensor]:
        """The place in which the model takes the batch, and its logits there.

        A function hides its weights. They show in the operation that refuses the batch, so their
        places are tried next. Every try but the first is made with `Widening`.
        """
        model = self._model
        weight = next(model.parameters(), batch) if isinstance(model, nn.Module) else batch
        place = _place_of(weight)
        tried_widened = []
        while True:
            try:
                return place, self._run(batch.to(*place, copy=True), watcher)
            except RuntimeError as error:
                if "allow_tf32" in str(error):
                    self._clear_older_tf32_flag()
                if self._widens:
                    tried_widened.append(place)
                candidates = [*map(_place_of, watcher.refused), place]
                untried = [each for each in candidates if each not in tried_widened]
                if not untried:
                    raise
                place = untried[0]
                self._widens = True

    def _clear_older_tf32_flag(self) -> None:
        """A model that calls `cudnn.flags()` needs this flag to agree with the newer ones."""
        self._stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
        torch.backends.cudnn.allow_tf32 = False

    def _follow_move(self, batch: Tensor, place: _Place, moved_to: torch.device) -> _Place:
        """The model moves its batch. Activations are shared only if the batch begins there."""
        if moved_to == place.device:
            return place
        try:
            self._run(batch.to(moved_to, place.dtype, copy=True), nullcontext())
        except (RuntimeError, TypeError):  # it needs the batch where it was
            return place
        return _Place(moved_to, place.dtype)

    def _refuse_probabilities(self, batch: Tensor, logits: Tensor, watcher: Watcher) -> None:
        if not watcher.are_probabilities(logits):
            return
        other = batch + torch.randn(batch.shape).to(batch)  # one input may give them by chance
        if watcher.are_probabilities(self._run(other, watcher)):
            raise InputError(
                "the model returns probabilities, but log-odds are taken from logits: leave "
                "out its last softmax or sigmoid, or return the logarithm of its softmax"
            )


def _place_of(x: Tensor) -> _Place:
    return _Place(x.device, torch.float64 if x.dtype == torch.float64 else torch.float32)
