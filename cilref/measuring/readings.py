"""What else a run's saved outputs say: Eq. 5 under other readings of the paper, and sparsity.

docs/rules.md defines the readings. Nothing here runs a network, so it serves old folders too.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from cilref import forgetting, interactions
from cilref.config import InputError
from cilref.enumeration.modes import cpu_by_default
from cilref.evaluation import parts_by_order
from cilref.measuring import rounding
from cilref.measuring.probes import Probes, Tally, tensor
from cilref.runs.results import RULINGS, Reading, Results, for_json
from cilref.runs.store import Run


@cpu_by_default()
def completed(run: Run, results: Results) -> Results:
    """With whatever they lack and the saved outputs can give. The folder is only read."""
    results, store = with_chance(run, results), Probes.of(run, results.probing)
    if not (counts := results.probe_counts):
        return results
    with suppress(InputError):  # a copy without its probes
        if not results.readings:
            results = replace(results, readings=_every_reading(store, results))
        if results.salient is None and not results.probing.max_order:
            _, salient, error = map(for_json, sparsity(store, counts))
            results = replace(results, salient=salient, matching_error=error)
    return results


def with_other_way(run: Run, results: Results) -> Results:
    """The strength under the other `other_cells` ruling, if that was measured."""
    counts = results.probe_counts
    other = Probes.of(run, probing := rounding.other_way(results.probing))
    if (
        counts
        and not results.other_strength
        and all(other.has(k, n - 1, k) for k, n in counts.items())
    ):
        strength = torch.stack([other.mean(k, k, n) for k, n in counts.items()]).mean(dim=0)
        floor = rounding.rounding_floor(run, probing, results)
        results = replace(
            results, other_strength=for_json(strength), other_rounding=for_json(floor)
        )
    return results


def with_chance(run: Run, results: Results) -> Results:
    if results.chance or not results.forget:
        return results
    tally = Tally(Probes.of(run, results.probing))
    for pair in results.pairs:
        tally.count(pair.k, pair.t, pair.probes)
    with suppress(InputError):
        return replace(results, **tally.by_order())
    return results


def sparsity(store: Probes, counts: dict[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """Means over each probe under the network that has just learned its class.

    |I(S)| by rank [2**n − 1], the count of the salient ones, and their matching error.
    """
    total = torch.zeros(2**store.n + 1, dtype=torch.float64)
    for effects in (some for k, count in counts.items() for some in store.effects(k, k, count)):
        kept = interactions.salient(effects)
        ranked = effects[:, 1:].abs().sort(descending=True).values
        salient = kept.sum(dim=1).double().where(ranked[:, 0].isfinite(), torch.nan)
        error = interactions.matching_error(effects, kept)
        total += torch.column_stack([ranked, salient, error]).sum(0)
    means = total / sum(counts.values())
    return means[:-2], means[-2], means[-1]


def _every_reading(store: Probes, results: Results) -> list[Reading]:
    """A step with no correct probe is left out of the readings that take only those."""
    means: dict[tuple[str, ...], dict[tuple[int, int], Tensor]] = {
        choices: {} for choices in product(*RULINGS.values())
    }
    for k, count in results.probe_counts.items():
        correct = torch.tensor([store.is_correct(k, i, k) for i in range(count)])
        taken = {"all": torch.ones_like(correct), "correct": correct}
        for t in (pair.t for pair in results.pairs if pair.k == k and pair.t != k):
            for (scale, kept), parts in _of_each_probe(store, results, k, t).items():
                for probes in (name for name in taken if taken[name].any()):
                    chosen = parts[taken[probes], :, : store.orders]
                    means[scale, probes, kept][k, t] = chosen.mean(dim=0)
    return [_reading(choices, pairs, store.orders) for choices, pairs in means.items()]


def _of_each_probe(
    store: Probes, results: Results, k: int, t: int
) -> dict[tuple[str, str], Tensor]:
    """Eq. 4 from network k to t, by normaliser and interactions taken. -> [probes, 3, n]."""
    found: dict[tuple[str, str], list[Tensor]] = {}
    for probes in torch.arange(results.probe_counts[k]).split(16):
        own, other = (store.unnormalised(k, step, probes.tolist()) for step in (k, t))
        taken = {"all": own, "salient": own * interactions.salient(own.nan_to_num())}
        for scale, kept in product(RULINGS["normaliser"], taken):
            before = taken[kept] / _normaliser(results, scale, k, k)
            after = other / _normaliser(results, scale, k, t)
            found.setdefault((scale, kept), []).append(parts_by_order(before, after))
    return {choices: torch.cat(parts) for choices, parts in found.items()}


def _normaliser(results: Results, ruling: str, k: int, t: int) -> Tensor:
    """Of network t, when it is measured on step k's probes. NaN in place of 0."""
    steps = {"step": [k], "seen": range(1, t + 1), "newest": [t]}[ruling]
    pairs = [pair for pair in results.pairs if pair.t == t and pair.k in steps]
    scale = tensor(sum((pair.normaliser or 0) * pair.probes for pair in pairs))
    return scale.where(scale > 0, torch.nan) / sum(pair.probes for pair in pairs)


def _reading(choices: tuple[str, ...], pairs: dict[tuple[int, int], Tensor], n: int) -> Reading:
    """Eq. 21 is Eq. 4 run backwards, so what a pair with t < k has "forgotten" is newly learned."""
    later = {(k, t): parts for (k, t), parts in pairs.items() if t > k}
    earlier = [parts for (k, t), parts in pairs.items() if t < k]
    undefined = torch.full((3, n), torch.nan)
    parts = forgetting.mean_over_steps(later) if later else undefined
    new, old, _ = forgetting.mean_learned(torch.stack(earlier)) if earlier else undefined
    values = *parts, new, forgetting.shares(new, old)[0]
    return Reading(dict(zip(RULINGS, choices, strict=True)), *map(for_json, values))
