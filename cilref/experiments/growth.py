"""How large a learner is at each step. It is read off the learner, grown without training."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from cilref.config import Config
from cilref.experiments import building
from cilref.runs.planning import Plan


@dataclass(frozen=True)
class Size:
    """A learner at one step."""

    backbone: int  # parameters; the next three are multiples of it
    learning: float
    frozen: float
    predictor: float
    stored: int  # bytes that the step's checkpoint adds to the folder


def sizes(plan: Plan) -> list[Size]:
    """A user's learner is run only for real, so the learner that it extends answers for it."""
    bases = building.learner_class(plan).__mro__
    built_in = next(base for base in bases if base.__module__.startswith("cilref."))
    return _grown(built_in, plan.config.backbone, len(plan.config.steps))


@cache
def _grown(kind: type, backbone: str, steps: int) -> list[Size]:
    found = []
    with torch.device("meta"):  # shapes without values, so that no memory is taken
        module, width = building.stand_in(backbone)
        one = _parameters(module)
        learner = kind(Config("", (), (), "", backbone, 2), module, width)
        for step in range(1, steps + 1):
            learner.grow(2)
            learning = sum(p.numel() for p in learner.parameters() if p.requires_grad)
            frozen = _parameters(learner) - learning
            predictor = _parameters(learner.network)
            changed = learning + frozen if step == 1 else learning
            stored = 4 * changed + sum(buffer.nbytes for buffer in learner.buffers())
            found.append(Size(one, learning / one, frozen / one, predictor / one, stored))
    return found


def _parameters(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())
