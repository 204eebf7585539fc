"""What a model's first call reveals: its device, its precision, its modules and any softmax."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cilref.enumeration.modes import HALF

MOVES = (Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as)
_SQUASHING = ("softmax", "sigmoid", "sigmoid_", "special_softmax", "special_expit")


class Watcher(TorchFunctionMode):
    """Watches a model's operations, and hands `adopt` each module from whose methods they come.

    The model is called by an object of the class `caller`.
    """

    def __init__(self, adopt: Callable[[nn.Module], None] | None, caller: type) -> None:
        super().__init__()
        self.saw_train_mode = False
        self.saw_half = False
        self.moved_to: torch.device | None = None  # where a batch of images was first moved
        self.refused: list[Tensor] = []  # the floats given to an operation that failed
        self._adopt = adopt
        self._caller = caller
        self._probabilities: list[Tensor] = []  # the results of softmax and sigmoid

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._adopt:
            self._adopt_callers(self._adopt)
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError:
            self.refused = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()]
            raise
        if isinstance(result, Tensor) and result.dtype in HALF:
            self.saw_half = True
        if func in MOVES and result.dim() > 2 and result.device != args[0].device:
            self.moved_to = self.moved_to or result.device
        if getattr(func, "__name__", "") in _SQUASHING and result.shape[2:].numel() == 1:
            self._probabilities.append(result.flatten().clone())
        return result

    def are_probabilities(self, outputs: Tensor) -> bool:
        """Do they sum to one, or has each come out of a softmax or a sigmoid?"""
        if not outputs.min() >= 0:
            return False
        if outputs.shape[1] > 1 and (outputs.sum(dim=1) - 1).abs().max() < 1e-5:
            return True
        made = [values.to(outputs) for values in self._probabilities]
        return bool(made and torch.isin(outputs, torch.cat(made)).all())

    def _adopt_callers(self, adopt: Callable[[nn.Module], None]) -> None:
        """No hook sees `net.predict(x)`, which does not call `net`. It shows on the call stack."""
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            owner: Any = frame.f_locals.get("self")
            if isinstance(owner, self._caller):
                break
            if isinstance(owner, nn.Module):
                if owner.training:
                    self.saw_train_mode = True
                adopt(owner)
