"""torch's SGD without its class, whose first use costs every worker a second or two of imports."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

_SETTINGS: Any = {"momentum": 0.9, "dampening": 0, "nesterov": False, "maximize": False}


class Momentum:
    """What `fit` needs of `torch.optim.SGD`, with the same steps and the same saved state."""

    def __init__(self, parameters: list[Any], weight_decay: float) -> None:
        if not parameters:
            raise ValueError("there is nothing to train: every parameter is frozen")
        self.param_groups: list[Any] = [{"lr": 0.0, "weight_decay": weight_decay, **_SETTINGS}]
        self._parameters, self._velocities = parameters, dict[int, Tensor | None]()

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        used = {i: p for i, p in enumerate(self._parameters) if p.grad is not None}
        gradients, velocities = [p.grad for p in used.values()], [*map(self._velocities.get, used)]
        sgd([*used.values()], gradients, velocities, foreach=True, **self.param_groups[0])
        self._velocities.update(zip(used, velocities, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"state": {i: {"momentum_buffer": v} for i, v in self._velocities.items()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for i, state in saved["state"].items():
            self._velocities[i] = state["momentum_buffer"].to(self._parameters[i], copy=True)
