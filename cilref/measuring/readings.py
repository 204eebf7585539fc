"""What else a run's saved outputs say: Eq. 5 under other readings of the paper, and sparsity.

docs/rules.md defines the readings. Nothing here runs a network, so it serves any stored run.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from cilref import forgetting, interactions
from cilref.config import InputError
from cilref.enumeration.modes import cpu_by_default
from cilref.measuring import rounding
from cilref.measuring.means import PairMeans, mean_strength, summed_parts, tensor
from cilref.runs.outputs import SavedOutputs, StepOutputs
from cilref.runs.results import RULINGS, Reading, Results, for_json
from cilref.runs.store import Run

_ByPair = dict[tuple[int, int], Tensor]


@cpu_by_default()
def completed(run: Run, results: Results) -> Results:
    """With whatever they lack and the saved outputs can give. The folder is only read."""
    if not results.probe_counts:
        return results
    store = SavedOutputs.of(run, results.probing)
    with suppress(InputError):  # a copy without its probes
        if results.is_incomplete:
            means = PairMeans(store)
            for pair in results.pairs:
                means.count(pair.k, pair.t, pair.probes)
            results = replace(results, **means.by_order())
        if not results.readings:
            results = replace(results, readings=_every_reading(store, results))
        if results.salient is None and not results.probing.max_order:
            _, salient, error = sparsity(store, results.probe_counts)
            results = replace(results, salient=for_json(salient), matching_error=for_json(error))
    return results


def with_other_way(run: Run, results: Results) -> Results:
    """The strength under the other `other_cells` ruling, if that was measured."""
    counts = results.probe_counts
    probing = rounding.other_way(results.probing)
    store = SavedOutputs.of(run, probing)
    is_measured = counts and all(store.has(k, count - 1, k) for k, count in counts.items())
    if results.other_strength or not is_measured:
        return results
    each = [mean_strength(store.step(k, k, count)) for k, count in counts.items()]
    return replace(
        results,
        other_strength=for_json(torch.stack(each).mean(dim=0)[: store.orders]),
        other_rounding=for_json(rounding.rounding_floor(run, probing, results)),
    )


def sparsity(store: SavedOutputs, counts: dict[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """Means over each probe under the network that has just learned its class.

    |I(S)| by rank [2**n − 1], the count of the salient ones, and their matching error.
    """
    total = torch.zeros(2**store.n + 1, dtype=torch.float64)
    for k, count in counts.items():
        for effects in store.effects(k, k, count):
            kept = interactions.salient(effects)
            ranked = effects[:, 1:].abs()
            ranked.numpy().sort(axis=1)  # NumPy sorts several times as fast
            ranked = ranked.flip(1)
            salient = kept.sum(dim=1).double().where(ranked[:, 0].isfinite(), torch.nan)
            error = interactions.matching_error(effects, kept)
            total += torch.column_stack([ranked, salient, error]).sum(0)
    means = total / sum(counts.values())
    return means[:-2], means[-2], means[-1]


def _every_reading(store: SavedOutputs, results: Results) -> list[Reading]:
    """A step with no correct probe is left out of the readings that take only those."""
    means: dict[tuple[str, ...], _ByPair] = {choices: {} for choices in product(*RULINGS.values())}
    for k, count in results.probe_counts.items():
        own = store.step(k, k, count)
        correct = torch.tensor([store.is_correct(k, i, k) for i in range(count)])
        taken = torch.stack([torch.ones_like(correct), correct])  # as in RULINGS["probes"]
        other_networks = [pair.t for pair in results.pairs if pair.k == k and pair.t != k]
        for t in other_networks:
            sums = _sums(own, store.step(k, t, count), taken, results, k, t)
            for (normaliser, kept), total in sums.items():
                every, of_correct = forgetting.mean_by_order(total)[..., : store.orders]
                means[normaliser, "all", kept][k, t] = every / count
                if correct.any():
                    means[normaliser, "correct", kept][k, t] = of_correct / correct.sum()
    return [_reading(choices, pairs, store.orders) for choices, pairs in means.items()]


def _sums(
    own: StepOutputs, other: StepOutputs, taken: Tensor, results: Results, k: int, t: int
) -> dict[tuple[str, str], Tensor]:
    """Eq. 4 from network k to t, by normaliser and by which interactions are kept.

    Each is summed over the probes that a row of `taken` marks. -> [rows, 3, 2**n].
    """
    sums: dict[tuple[str, str], Tensor] = defaultdict(lambda: torch.zeros(()))
    for own_values, other_values in zip(own.values(), other.values(), strict=True):
        weights, taken = taken.tensor_split([len(own_values)], dim=1)
        before = interactions.harsanyi(own_values)
        after = interactions.harsanyi(other_values)
        salient = before * interactions.salient(before.nan_to_num())
        for ruling in RULINGS["normaliser"]:
            scale = _normaliser(results, ruling, k, k)
            normalised = after / _normaliser(results, ruling, k, t)
            for kept, effects in (("all", before), ("salient", salient)):
                parts = summed_parts(effects / scale, normalised, weights)
                sums[ruling, kept] = sums[ruling, kept] + parts
    return sums


def _normaliser(results: Results, ruling: str, k: int, t: int) -> Tensor:
    """Of network t, when it is measured on step k's probes. NaN in place of 0."""
    steps = {"step": [k], "seen": range(1, t + 1), "newest": [t]}[ruling]
    pairs = [pair for pair in results.pairs if pair.t == t and pair.k in steps]
    scale = tensor(sum((pair.normaliser or 0) * pair.probes for pair in pairs))
    return scale.where(scale > 0, torch.nan) / sum(pair.probes for pair in pairs)


def _reading(choices: tuple[str, ...], pairs: _ByPair, n: int) -> Reading:
    """Eq. 21 is Eq. 4 run backwards, so what a pair with t < k has "forgotten" is newly learned."""
    later = {(k, t): parts for (k, t), parts in pairs.items() if t > k}
    earlier = [parts for (k, t), parts in pairs.items() if t < k]
    undefined = torch.full((3, n), torch.nan)
    forget, preserve, chance = forgetting.mean_over_steps(later) if later else undefined
    new, old, _ = forgetting.mean_learned(torch.stack(earlier)) if earlier else undefined
    new_share, _ = forgetting.shares(new, old)
    return Reading(
        choices=dict(zip(RULINGS, choices, strict=True)),
        forget=for_json(forget),
        preserve=for_json(preserve),
        chance=for_json(chance),
        learned=for_json(new),
        learned_share=for_json(new_share),
    )
