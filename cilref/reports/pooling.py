"""The runs of one model, pooled over their seeds, and what is read from values of each seed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from cilref.config import Config, InputError, Probing, for_json
from cilref.forgetting import mean_over_steps
from cilref.reports.report import Chart, Table
from cilref.reports.views import ROUNDING_LIMIT, order_marks, with_chance
from cilref.runs import noise
from cilref.runs.naming import distinct_names
from cilref.runs.probes import Probes, as_parts, tensor
from cilref.runs.results import Fall, Parts, Results, Values
from cilref.runs.store import Identity, Run, differences

HOLDS, FAILS, OPEN = "holds", "does not hold", "inconclusive"
BANDS = ("low", "middle", "high")


@dataclass
class Pool:
    """Every value has a row for each seed, which is NaN where it is undefined or the run failed.

    Pools that are compared have the same seeds in the same order, so a difference is paired.
    """

    name: str
    config: Config  # the first seed's
    probing: Probing
    runs: list[Run]
    results: list[Results | None]  # None for a run that failed

    def number(self, read: Callable[[Results], float | None]) -> Tensor:
        """-> [seeds]."""
        return tensor([results and read(results) for results in self.results])

    def orders(self, read: Callable[[Results], Values | None]) -> Tensor:
        """-> [seeds, measured orders]."""
        n = self.probing.orders
        return tensor([((r and read(r)) or [None] * n)[:n] for r in self.results])

    def parts(self, view: str = "mean") -> Tensor:
        """What is forgotten, preserved and preserved by chance. -> [3, seeds, measured orders]."""
        n, each = self.probing.orders, [(r or Parts()).view(view) for r in self.results]
        return tensor([[(p or [None] * n)[:n] for p in parts] for parts in each]).transpose(0, 1)

    @property
    def strength(self) -> Tensor:
        return self.orders(lambda results: results.strength)

    @cached_property
    def probes(self) -> list[tuple[Probes, Results]]:
        """Each seed's saved outputs. It is empty if a run failed, or was copied without them."""
        pairs = zip(self.runs, self.results, strict=True)
        found = [(Probes.of(run, r.probing), r) for run, r in pairs if r and r.pairs]
        whole = len(found) == len(self.runs) and all(store.has(1, 0, 1) for store, _ in found)
        return found if whole else []

    @cached_property
    def seed_control(self) -> Tensor | None:
        """Each seed against the next, and the last against the first. -> [seeds, 3, orders].

        It needs the same probes in every seed, which other class orders do not give.
        """
        if len(self.probes) < 2 or not all(results.later_pairs for _, results in self.probes):
            return None
        images = {run.saved().fingerprint for run in self.runs}
        probed = {(r.probing.max_order, *r.probe_counts.items()) for _, r in self.probes}
        if len(images) > 1 or len(probed) > 1:
            return None
        pairs = zip(self.probes, [*self.probes[1:], self.probes[0]], strict=True)
        each = [noise.seed_controls(one, other, r)[None] for (one, r), (other, _) in pairs]
        return torch.stack(each)[..., : self.probing.orders]


def pooled(runs: Sequence[Run]) -> tuple[list[Pool], list[str]]:
    """A pool for each model, on the seeds that every model has, and notes on how they were made.

    If there is no such seed, each run stands alone.
    """
    models: list[dict[int, Run]] = []  # by seed
    for run in runs:
        if (saved := run.saved()).config.trained_here and run.status() == "failed":
            raise InputError(run.failure())
        seed = saved.config.seed
        alike = (m for m in models if seed not in m and _model(m[min(m)]) == _model(run))
        if (model := next(alike, None)) is None:
            models.append(model := {})
        model[seed] = run
    seeds = sorted(set.intersection(*map(set, models)))
    groups = [[model[seed] for seed in seeds] for model in models]
    notes = [seeds_note(seeds)]
    if not seeds:
        groups = [[run] for run in runs]
        notes = ["The runs are not paired, since no seed has a run of every model."]
    if left := [run.folder.name for run in runs if not any(run in group for group in groups)]:
        notes.append(f"Left out, since some model lacks their seed: {', '.join(left)}.")

    scored = {run: with_chance(run, run.scored()) for group in groups for run in group}
    for run in groups[0][1:]:
        _check_comparable(groups[0][0], run, scored, paired=False)
    for group in groups[1:]:
        for base, run in zip(groups[0], group, strict=True):
            _check_comparable(base, run, scored, paired=True)
    longest = max(results.steps_done for results in scored.values())
    if any(results.steps_done < longest or not results.finished for results in scored.values()):
        done = [{(key, p.probes) for key, p in r.later_pairs.items()} for r in scored.values()]
        shared = {key for key, _ in set.intersection(*done)}
        scored = {run: _on_pairs(results, shared) for run, results in scored.items()}
        notes.append(f"Some are unfinished: Eq. 5 is over the {len(shared)} step pairs they share.")
    if len({tuple(run.saved().fingerprint.split()[:2]) for run in groups[0]}) > 1:  # of step 1
        notes.append("The seeds differ in their test images too, as under other class orders.")

    probing = min((results.probing for results in scored.values()), key=lambda each: each.orders)
    names = distinct_names([(group[0].saved(), group[0].folder) for group in groups])
    return [
        Pool(name, scored[group[0]].config, probing, group, [scored[run] for run in group])
        for name, group in zip(names, groups, strict=True)
    ], notes


def seeds_note(seeds: Sequence[int]) -> str:
    if len(seeds) == 1:
        return "This is one seed, so with no interval and no seed control. More seeds give both."
    return (
        f"Values are the mean of seeds {', '.join(map(str, seeds))} ± its 95% interval. "
        "A difference is between runs of the same seed."
    )


def _model(run: Run) -> Identity:
    """What a model's seeds have in common. `_check_comparable` sees to the data and the steps."""
    return run.saved().identity("seed", "class order", "data", "steps")


def _check_comparable(one: Run, other: Run, scored: Mapping[Run, Results], paired: bool) -> None:
    """Paired runs must be measured on the same images. Seeds may have their own class orders."""
    a, b = scored[one], scored[other]
    images, other_images = one.saved().fingerprint.split(), other.saved().fingerprint.split()

    def differ(first: Sequence[object], second: Sequence[object]) -> bool:
        """A tracked run lists only its steps so far. Its fingerprint has a word for each step."""
        shared = min(len(first), len(second)) if a.config.tracked else None
        return first[:shared] != second[:shared]

    reordered = differ(a.config.labels or a.config.classes, b.config.labels or b.config.classes)
    if a.config.tracked and not paired:
        # A loop may number its classes in learning order, so another order shows only as other
        # images. The fingerprint's first word is the baseline's.
        images, other_images = images[:1], other_images[:1]
    alike = replace(a.probing, precision=b.probing.precision, max_order=b.probing.max_order)

    if a.config.data != b.config.data and images != other_images:
        reason = f"data: {a.config.data} against {b.config.data}"
    elif differ(a.steps, b.steps):
        reason = "split: " + " against ".join("+".join(map(str, r.steps)) for r in (a, b))
    elif reordered and paired:
        reason = "class order. Give each order a seed of its own, the same for every model"
    elif differ(images, other_images) and (a.config.tracked or not reordered):
        reason = "data: other images, another size or preprocessing, or another baseline"
    elif alike != b.probing:
        reason = f"how they are probed: {differences(vars(alike), vars(b.probing))}"
    else:
        return
    raise InputError(f"{one.folder.name} and {other.folder.name} differ in {reason}")


def _on_pairs(results: Results, shared: set[tuple[int, int]]) -> Results:
    """With Eq. 5 over these step pairs only."""
    if shared == results.later_pairs.keys():
        return results
    kept = [pair for pair in results.pairs if pair.t <= pair.k or (pair.k, pair.t) in shared]
    undefined, pairs = [None] * results.probing.orders, results.later_pairs
    each = {key: tensor([p or undefined for p in pairs[key].view("mean")]) for key in shared}
    parts = as_parts(mean_over_steps(each), len(results.probing.patches)) if each else Parts()
    return replace(results, **vars(parts), **vars(Fall()), pairs=kept)


def chart(
    title: str, series: Mapping[str, Tensor], topic: str, pools: Sequence[Pool], **rest: Any
) -> Chart:
    """Each series is [seeds, orders], and becomes its mean and its interval."""
    spreads = {name: noise.interval(values) for name, values in series.items()}
    means = {name: for_json(mean) for name, (mean, _) in spreads.items()}
    errors = {name: e for name, (_, half) in spreads.items() if (e := for_json(half))}
    samples = {name: each for name, values in series.items() if (each := for_json(values.T))}
    marks = order_marks([results for pool in pools for results in pool.results if results])
    return Chart(title, means, topic, errors=errors, samples=samples, **marks, **rest)


def table(
    title: str, columns: list[str], rows: Sequence[Sequence[Any]], topic: str, style: str = ".2f"
) -> Table:
    """A cell that is a tensor [seeds] becomes its mean and its interval."""

    def estimate(value: Any) -> Sequence[Any]:
        if isinstance(value, Tensor):
            return [*map(for_json, (*noise.interval(value), value))]
        return value, None, None

    cells = [[estimate(value) for value in row] for row in rows]
    means, errors, samples = ([[cell[i] for cell in row] for row in cells] for i in range(3))
    return Table(title, columns, means, topic, style, errors, samples)


def judge(values: Tensor, least: float = 0, most: float = math.inf) -> str:
    """Does the 95% interval over the seeds lie inside this range, outside it, or neither?"""
    mean, half = map(float, noise.interval(values))
    if least < mean - half and mean + half < most:
        return HOLDS
    return FAILS if mean + half <= least or most <= mean - half else OPEN  # and if they are NaN


def band(values: Tensor, name: str) -> Tensor:
    """The mean over orders up to 0.3n (low), from 0.7n (high) or between. [seeds, n] -> [seeds]."""
    tenths, n = 10 * torch.arange(1, values.shape[1] + 1), values.shape[1]
    low, high = tenths <= 3 * n, tenths >= 7 * n
    orders = {"low": low, "middle": ~(low | high), "high": high, "all": tenths > 0}[name]
    return values[:, orders].nanmean(dim=1)


def lead_of_low_orders(values: Tensor) -> Tensor:
    """The low orders' mean, minus the larger of the middle and the high orders' means."""
    return band(values, "low") - torch.fmax(band(values, "middle"), band(values, "high"))


def is_unreliable(pools: Sequence[Pool], bands: Sequence[str]) -> bool:
    """Is rounding error over 10% of a band's strength, on average over the seeds?"""
    for pool, name in product(pools, bands):
        error = pool.strength * pool.orders(lambda results: results.rounding)
        if (band(error, name) / band(pool.strength, name)).mean() > ROUNDING_LIMIT:
            return True
    return False
