"""The rounding floor: how much of each order is only float32's error (docs/rules.md)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from cilref.config import Probing
from cilref.forgetting import strength
from cilref.interactions import harsanyi
from cilref.runs.outputs import SavedOutputs
from cilref.runs.results import Results
from cilref.runs.store import Run

_FEW = 6  # patches, whose subsets are enumerated in float64


def control_pairs(
    probing: Probing, steps: int, both_maskings: bool
) -> dict[Probing, set[tuple[int, int]]]:
    """Further ways to measure, each with its pairs (step of the probes, step of the network)."""
    own = {(k, k) for k in range(1, steps + 1)}
    wanted = {probing: own | {(k, steps) for k, _ in own}}
    if both_maskings:
        wanted[other_way(probing)] = own
    if probing.precision == "float32":
        wanted |= {_in_float64(each, steps): pairs for each, pairs in wanted.items()}
    del wanted[probing]
    return wanted if probing.probes else {}


def other_way(probing: Probing) -> Probing:
    return replace(probing, other_cells="masked" if probing.other_cells == "visible" else "visible")


def rounding_floor(run: Run, probing: Probing, results: Results) -> Tensor:
    """For each order, the mean |I in float32 − I in float64| as a share of the mean |I|.

    It is over a few probes, under their own network and the last, normalised as Eq. 4 takes them.
    It is NaN if none was measured in float64.
    """
    steps = len(results.steps)
    few = _in_float64(probing, steps)
    single = SavedOutputs.of(run, probing)
    double = SavedOutputs.of(run, few)
    terms = []
    for k, count in sorted(results.probe_counts.items()):
        probes = range(min(count, few.probes))
        for t in sorted({k, steps}):
            if not (double.has(k, probes[-1], t) and single.has(k, count - 1, t)):
                continue
            found = torch.stack([single.values(k, i, t) for i in probes])
            exact = torch.stack([double.values(k, i, t) for i in probes])
            error = _error_by_order(found[:, _same_subsets(probing, few)] - exact, few, single.n)
            scale = single.normaliser(k, t, count)
            if scale > 0:
                terms.append(torch.stack([error, strength(harsanyi(found))]).sum(dim=1) / scale)
    if not terms:
        return torch.full((probing.orders,), torch.nan)
    error, signal = torch.stack(terms).sum(dim=0)[:, : probing.orders]
    return (error / signal).where(error > 0, 0).clamp(max=1e6)


def _in_float64(probing: Probing, steps: int) -> Probing:
    """What the floor rests on: four probes or more in all, and a few of their subsets."""
    whole = replace(probing, precision="float64", probes=min(probing.probes, math.ceil(4 / steps)))
    if probing.max_order:
        return replace(whole, max_order=min(probing.max_order, 2))
    n = len(probing.patches)
    if n <= _FEW:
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


def _error_by_order(errors: Tensor, few: Probing, n: int) -> Tensor:
    """From the errors of f on a few subsets, to those of I at every order of n patches.

    Each order sums twice as many independent errors as the one before, so its own is √2 times as
    large. Where there are fewer patches, their top two orders have too few subsets to start from.
    """
    known = few.orders if len(few.patches) == n else few.orders - 2
    measured = strength(harsanyi(errors))[..., :known]
    growth = 2 ** (torch.arange(1, n - known + 1) / 2)
    return torch.cat([measured, measured[..., -1:] * growth], dim=-1)
