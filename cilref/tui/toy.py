"""The playground's picture and network, whose few rules a student can read and switch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_DRAWING = [
    "o......o",
    "oo....oo",
    "oooooooo",
    "w#woow#w",
    "oooooooo",
    "-ooppoo-",
    ".ow##wo.",
    "..owwo..",
]
_INKS = {
    ".": (40, 60, 80),
    "o": (205, 170, 125),
    "w": (250, 250, 240),
    "#": (15, 15, 15),
    "p": (235, 120, 150),
    "-": (250, 250, 240),
}
PICTURE = np.array([[_INKS[sign] for sign in row] for row in _DRAWING], dtype=np.uint8)
PATCHES = {"A": list(range(24)), "B": list(range(24, 40)), "C": list(range(40, 64))}
SUBSETS = {"": 0, "A": 1, "B": 2, "C": 4, "AB": 3, "AC": 5, "BC": 6, "ABC": 7}  # and their bits
DOUBT = -1  # the output when no rule applies


class Rule(NamedTuple):
    name: str
    weight: int  # what it adds to the output when it applies
    applies: Callable[[Any, Any, Any], Any]  # given whether A, B and C are visible


RULES = [
    Rule("A alone", 2, lambda a, b, c: a),
    Rule("B and C", 4, lambda a, b, c: b & c),
    Rule("B or C", 2, lambda a, b, c: b | c),
]
CHANGES = {"kept": 1, "halved": 0.5, "dropped": 0, "reversed": -1, "doubled": 2}


@dataclass(frozen=True)
class Measured:
    """Each list has a number for each subset, at the index of its bits."""

    outputs: list[list[float]]  # f(x_S), of the first and of the later network
    effects: list[list[float]]  # I(S), of both
    forgotten: list[float]
    preserved: list[float]


def measure(first: Sequence[float], later: Sequence[float]) -> Measured:
    """Eq. 1, 2 and 4 on two networks, which give these weights to the rules. It loads torch."""
    import torch

    from cilref import evaluation, forgetting, interactions

    x = torch.tensor(PICTURE).permute(2, 0, 1).float()
    baseline = torch.zeros_like(x)
    patches = list(PATCHES.values())

    def outputs_of(weights: Sequence[float]) -> torch.Tensor:
        def network(images: torch.Tensor) -> torch.Tensor:
            pixels = images[:, 0].flatten(1)
            visible = [pixels[:, patch].any(dim=1) for patch in patches]
            cat = torch.full((len(images),), float(DOUBT))
            for rule, weight in zip(RULES, weights, strict=True):
                cat = torch.where(rule.applies(*visible), cat + weight, cat)
            return torch.stack([cat, torch.zeros_like(cat)], dim=1)

        probe = x[None], torch.tensor([0])
        return evaluation.masked_log_odds(network, probe, baseline, patches)[0]

    outputs = torch.stack([outputs_of(first), outputs_of(later)])
    effects = interactions.harsanyi(outputs)
    forgotten, preserved = forgetting.forgotten_and_preserved(*effects)
    return Measured(outputs.tolist(), effects.tolist(), forgotten.tolist(), preserved.tolist())
