"""What tells a finding from noise: the spread over seeds, the seed control and the rounding floor.

The paper has none of them. docs/rules.md says what each does and does not show.
"""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from cilref import forgetting
from cilref.config import Probing
from cilref.forgetting import strength
from cilref.interactions import harsanyi
from cilref.runs.planning import Plan
from cilref.runs.probes import Probes, parts_by_order
from cilref.runs.results import Results
from cilref.runs.store import Run

_FEW = 6  # patches, whose subsets are enumerated in float64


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

    Its `parts_by_order`, although neither network came from the other. -> [3, n].
    """
    pairs = zip(one.effects(k, k, count), other.effects(k, k, count), strict=True)
    return torch.cat([parts_by_order(a, b) for a, b in pairs]).mean(dim=0)


def seed_controls(
    one: Probes, other: Probes, results: Results
) -> dict[tuple[int, int] | None, Tensor]:
    """For each measured pair (k, t) of a run, step k's control. Under None, their mean by Eq. 5."""
    pairs, counts = results.later_pairs, results.probe_counts
    steps = {k: seed_control(one, other, k, counts[k]) for k in {k for k, _ in pairs}}
    each = {(k, t): steps[k] for k, t in pairs}
    return dict([(None, forgetting.mean_over_steps(each)), *each.items()])


def control_pairs(plan: Plan) -> dict[Probing, set[tuple[int, int]]]:
    """Further ways to measure, each with its pairs (step of the probes, step of the network)."""
    probing, last = plan.probing, len(plan.config.steps)
    own = {(k, k) for k in range(1, last + 1)}
    wanted = {probing: own | {(k, last) for k, _ in own}}
    if plan.both_ways:
        wanted[other_way(probing)] = own
    if probing.precision == "float32":
        wanted |= {_in_float64(plan.run, each, last): pairs for each, pairs in wanted.items()}
    del wanted[probing]
    return wanted if probing.probes else {}


def other_way(probing: Probing) -> Probing:
    return replace(probing, other_cells="masked" if probing.other_cells == "visible" else "visible")


def rounding_floor(run: Run, probing: Probing, results: Results) -> Tensor:
    """For each order, the mean |I in float32 − I in float64| as a share of the mean |I|. -> [n].

    It is over a few probes, under their own network and the last, normalised as Eq. 4 takes them.
    """
    steps, counts = len(results.steps), results.probe_counts
    few = _in_float64(run, probing, steps)
    single, double, total = Probes.of(run, probing), Probes.of(run, few), torch.zeros(()).double()
    for k, t in sorted({(own, later) for own in counts for later in (own, steps)}):
        probes = range(min(counts[k], few.probes))
        measured = double.has(k, 0, t) and single.has(k, counts[k] - 1, t)
        if measured and (scale := single.normaliser(k, t, counts[k])) > 0:
            found, exact = (
                torch.stack([p.values(k, i, t) for i in probes]) for p in (single, double)
            )
            error = _error_by_order(found[:, _same_subsets(probing, few)] - exact, single.n)
            total = total + torch.stack([error, strength(harsanyi(found))]).sum(dim=1) / scale
    error, signal = total.expand(2, single.n)
    return (error / signal).where(error > 0, 0).clamp(max=1e6)


def _in_float64(run: Run, probing: Probing, steps: int) -> Probing:
    """What the floor rests on: four probes or more in all, and the subsets of a few patches.

    A folder that already has the subsets of all its patches in float64 keeps to those.
    """
    whole = replace(probing, precision="float64", probes=min(probing.probes, math.ceil(4 / steps)))
    if (n := len(probing.patches)) <= _FEW or Probes.of(run, whole).has(1, 0, 1):
        return whole
    return replace(whole, patches=tuple(probing.patches[i * n // _FEW] for i in range(_FEW)))


def _same_subsets(probing: Probing, few: Probing) -> Tensor:
    """Where each subset of the few patches is, among those of all. The rest are other cells."""
    bits = [2 ** probing.patches.index(patch) for patch in few.patches]
    subsets = torch.tensor([0])
    for bit in bits:
        subsets = torch.cat([subsets, subsets + bit])
    rest = 2 ** len(probing.patches) - 1 - sum(bits)
    return subsets + rest if probing.other_cells == "visible" else subsets


def _error_by_order(errors: Tensor, n: int) -> Tensor:
    """From the errors of f on some patches' subsets, to those of I on n patches. -> [..., n].

    Each order sums twice as many independent errors as the one before, so its own is √2 times as
    large. The few patches' top two orders have too few subsets to start that from.
    """
    measured = strength(harsanyi(errors))
    if measured.shape[-1] == n:
        return measured
    growth = 2 ** (torch.arange(1, n - _FEW + 3) / 2)
    return torch.cat([measured[..., :-2], measured[..., -3:-2] * growth], dim=-1)


@cache
def _student(degrees: int) -> float:
    """The t that |T| passes with probability 0.05. With T = √ν tan θ, θ has density ∝ cos^(ν−1)."""
    theta = torch.linspace(0, math.pi / 2, 200_001, dtype=torch.float64)
    mass = torch.cumulative_trapezoid(theta.cos().clamp(min=0) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(theta[1:][torch.searchsorted(mass, 0.95 * mass[-1])])
