"""What tells a finding from noise: the spread over seeds, the seed control and the rounding floor.

The paper has none of them. docs/results.md says what each does and does not show.
"""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from cilref import forgetting
from cilref.config import Probing
from cilref.runs.probes import Probes
from cilref.runs.results import Results
from cilref.runs.store import Run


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


def seed_controls(
    one: Probes, other: Probes, results: Results
) -> dict[tuple[int, int] | None, Tensor]:
    """For each measured pair (k, t) of a run, step k's control. Under None, their mean by Eq. 5."""
    pairs, counts = results.later_pairs, results.probe_counts
    steps = {k: seed_control(one, other, k, counts[k]) for k in {k for k, _ in pairs}}
    each = {(k, t): steps[k] for k, t in pairs}
    return dict([(None, forgetting.mean_over_steps(each)), *each.items()])


def in_float64(probing: Probing, steps: int) -> Probing:
    """The few probes of each step that the rounding floor is estimated on: four or more in all."""
    return replace(probing, precision="float64", probes=min(probing.probes, math.ceil(4 / steps)))


def rounding_floor(run: Run, probing: Probing, results: Results) -> Tensor:
    """For each order, the mean |I in float32 − I in float64| as a share of the mean |I|. -> [n].

    It is over a few probes, under their own network and the last, normalised as Eq. 4 takes them.
    """
    steps, counts = len(results.steps), results.probe_counts
    few = in_float64(probing, steps)
    single, double, total = Probes.of(run, probing), Probes.of(run, few), torch.zeros(()).double()
    for k, t in sorted({(own, later) for own in counts for later in (own, steps)}):
        probes = range(min(counts[k], few.probes))
        measured = double.has(k, 0, t) and single.has(k, counts[k] - 1, t)
        if measured and (scale := single.normaliser(k, t, counts[k])) > 0:
            exact = double.unnormalised(k, t, probes)
            both = torch.stack([single.unnormalised(k, t, probes) - exact, exact])
            total = total + forgetting.strength(both / scale).sum(dim=1)
    error, signal = total.expand(2, single.n)
    return (error / signal).where(error > 0, 0).clamp(max=1e6)


@cache
def _student(degrees: int) -> float:
    """The t that |T| passes with probability 0.05. With T = √ν tan θ, θ has density ∝ cos^(ν−1)."""
    theta = torch.linspace(0, math.pi / 2, 200_001, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(theta.cos().clamp(min=0) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(theta[1:][torch.searchsorted(mass, 0.95 * mass[-1])])
