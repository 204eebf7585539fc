"""What tells a finding from noise: the spread over seeds, the seed control and the rounding floor.

The paper has none of them. docs/results.md says what each does and does not show.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from cilref import forgetting
from cilref._probes import Probes
from cilref.config import Probing
from cilref.store import _Run


def interval(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean over seeds, and half the width of its 95% interval by Student's t: NaN for one seed.

    To pair two models by seed, pass their difference. [seeds, ...] -> [...] twice.
    """
    seeds, mean = len(values), values.mean(dim=0)
    if seeds < 2:
        return mean, torch.full_like(mean, torch.nan)
    return mean, _student(seeds - 1) * values.std(dim=0) / math.sqrt(seeds)


def seed_control(one: Probes, other: Probes, k: int, count: int) -> Tensor:
    """Eq. 4 between two networks of step k that differ only in seed, on that step's probes.

    "Forgotten" and "preserved" by order, although neither network came from the other. -> [2, n].
    """
    pairs = zip(one.effects(k, k, count), other.effects(k, k, count), strict=True)
    parts = [torch.stack(forgetting.forgotten_and_preserved(a, b)) for a, b in pairs]
    return forgetting.mean_by_order(torch.cat(parts, dim=1)).mean(dim=1)


def over_pairs(controls: dict[int, Tensor], pairs: Iterable[tuple[int, int]]) -> Tensor:
    """Each step's seed control, weighted as Eq. 5 weights the step pairs (k, t). -> [2, n]."""
    return forgetting.mean_over_steps({(k, t): controls[k] for k, t in pairs})


def in_float64(probing: Probing, steps: int) -> Probing:
    """The few probes that the rounding floor is estimated on: four in all, or one a step."""
    return replace(probing, precision="float64", probes=min(probing.probes, math.ceil(4 / steps)))


def rounding_floor(run: _Run, probing: Probing, steps: int) -> Tensor:
    """For each order, the mean |I in float32 − I in float64| as a share of the mean |I|. -> [n]."""
    exact = in_float64(probing, steps)
    stores = Probes.of(run, probing), Probes.of(run, exact)
    probes = [(k, i) for k in range(1, steps + 1) for i in range(exact.probes)]
    single, double = (
        torch.cat([store.unnormalised(k, k, [i]) for k, i in probes if stores[1].has(k, i, k)])
        for store in stores
    )
    error, signal = (forgetting.strength(part).sum(dim=0) for part in (single - double, double))
    return (error / signal).where(error > 0, 0)


@cache
def _student(degrees: int) -> float:
    """The t that |T| passes with probability 0.05. With T = √ν tan θ, θ has density ∝ cos^(ν−1)."""
    theta = torch.linspace(0, math.pi / 2, 200_001, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(theta.cos().clamp(min=0) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(theta[1:][torch.searchsorted(mass, 0.95 * mass[-1])])
