"""The runs of one model, pooled over their seeds, and what is read from values of each seed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations, product
from typing import Any

import torch
from torch import Tensor

from cilref.config import Config, InputError, Probing
from cilref.measuring import seeds
from cilref.measuring.probes import Probes, tensor
from cilref.reports.blocks import Chart, Table
from cilref.reports.likeness import Member, check_alike, cut_alike, run_names
from cilref.reports.one_run import ROUNDING_LIMIT, order_marks, with_chance
from cilref.runs.naming import distinct_names
from cilref.runs.results import Parts, Results, Values, for_json
from cilref.runs.settings import Identity
from cilref.runs.store import Run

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

    @property
    def penalty_entropy(self) -> float | None:
        """The mean over the seeds."""
        return for_json(self.number(lambda results: results.penalty_entropy).mean())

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
        each = [seeds.seed_controls(one, other, r)[None] for (one, r), (other, _) in pairs]
        return torch.stack(each)[..., : self.probing.orders]


def pooled(runs: Sequence[Run]) -> tuple[list[Pool], list[str]]:
    """A pool for each model, on the seeds that every model has, and notes on how they were made.

    If there is no such seed, each run stands alone.
    """
    names = run_names(runs)
    members = [_member(run, names[run]) for run in runs]
    groups = _by_model(members)
    is_paired = bool(groups[0])
    if not is_paired:
        groups = [[member] for member in members]
    _check_groups(groups)
    lacking = _outside(groups, members)
    furthest = _furthest_seeds(groups)
    behind = _outside(furthest, [*chain(*groups)])

    notes = [seeds_note([member.saved.config.seed for member in furthest[0]])]
    if not is_paired:
        notes = ["The runs are not paired, since no seed has a run of every model."]
    if lacking:
        notes.append(f"Left out, since some model lacks their seed: {lacking}.")
    if behind:
        notes.append(f"Left out, since a run of their seed has not come as far: {behind}.")
    notes += _unfinished_note([*chain(*furthest)])
    if len({tuple(member.saved.fingerprint.split()[:2]) for member in furthest[0]}) > 1:
        notes.append("The seeds have other test images at each step, as under other class orders.")
    return _pools(furthest), notes


def _member(run: Run, name: str) -> Member:
    saved = run.saved()
    if saved.config.trained_here and run.status() == "failed":
        raise InputError(f"{run.failure(name)} Run it again, or leave it out.")
    return Member(name, run, saved, with_chance(run, run.scored()))


def _by_model(members: Sequence[Member]) -> list[list[Member]]:
    """For each model, its runs of the seeds that every model has."""
    models: list[dict[int, Member]] = []  # by seed
    for member in members:
        seed = member.saved.config.seed
        alike = [m for m in models if seed not in m and _model(m[min(m)]) == _model(member)]
        if alike:
            alike[0][seed] = member
        else:
            models.append({seed: member})
    seeds = sorted(set.intersection(*map(set, models)))
    return [[model[seed] for seed in seeds] for model in models]


def _model(member: Member) -> Identity:
    """What a model's seeds have in common. `check_alike` sees to the data and the steps."""
    return member.saved.identity("seed", "class order", "data", "steps")


def _check_groups(groups: Sequence[Sequence[Member]]) -> None:
    for one, other in combinations(groups[0], 2):
        check_alike(one, other, paired=False)
    for same_seed in zip(*groups, strict=True):
        for one, other in combinations(same_seed, 2):
            check_alike(one, other, paired=True)


def _furthest_seeds(groups: Sequence[Sequence[Member]]) -> list[list[Member]]:
    """A seed has come as far as its slowest model. Those that lag behind the others go."""
    seeds = zip(*groups, strict=True)
    reached = [min(member.progress for member in same_seed) for same_seed in seeds]
    kept = [i for i, progress in enumerate(reached) if progress == max(reached)]
    return [[group[i] for i in kept] for group in groups]


def _outside(groups: Sequence[Sequence[Member]], members: Sequence[Member]) -> str:
    """The names of the members that are in no group."""
    inside = set(chain(*groups))
    return ", ".join(member.name for member in members if member not in inside)


def _unfinished_note(members: Sequence[Member]) -> list[str]:
    longest = max(len(member.results.steps) for member in members)
    unfinished = [member.name for member in members if member.progress < (longest, True)]
    if not unfinished:
        return []
    steps = min(member.results.steps_done for member in members)
    return [
        f"Unfinished: {', '.join(unfinished)}. So every run is shown as it was after step {steps} "
        f"of {longest}, on the probes that all of them have measured."
    ]


def _pools(groups: Sequence[Sequence[Member]]) -> list[Pool]:
    members = [*chain(*groups)]
    results = dict(zip(members, cut_alike(members), strict=True))
    probing = min((each.probing for each in results.values()), key=lambda each: each.orders)
    names = distinct_names([(group[0].saved, group[0].run.folder) for group in groups])
    pools = []
    for name, group in zip(names, groups, strict=True):
        runs = [member.run for member in group]
        pools.append(Pool(name, group[0].saved.config, probing, runs, [results[m] for m in group]))
    return pools


def seeds_note(seeds: Sequence[int]) -> str:
    if len(seeds) == 1:
        return "This is one seed, so with no interval and no seed control. More seeds give both."
    return (
        f"Values are the mean of seeds {', '.join(map(str, seeds))} ± its 95% interval. "
        "A difference is between runs of the same seed."
    )


def chart(
    title: str, series: Mapping[str, Tensor], topic: str, pools: Sequence[Pool], **rest: Any
) -> Chart:
    """Each series is [seeds, orders], and becomes its mean and its interval."""
    spreads = {name: seeds.interval(values) for name, values in series.items()}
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
            return [*map(for_json, (*seeds.interval(value), value))]
        return value, None, None

    cells = [[estimate(value) for value in row] for row in rows]
    means, errors, samples = ([[cell[i] for cell in row] for row in cells] for i in range(3))
    return Table(title, columns, means, topic, style, errors, samples)


def judge(values: Tensor, least: float = 0, most: float = math.inf) -> str:
    """Does the 95% interval over the seeds lie inside this range, outside it, or neither?"""
    mean, half = map(float, seeds.interval(values))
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
