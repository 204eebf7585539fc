"""Eq. 6, ΔFM and the strengths of some runs against the first, pooled and paired by seed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cilref.config import InputError
from cilref.forgetting import delta_fm, delta_fm_ceiling, delta_forget, mean_over_steps, shares
from cilref.reports.report import ACCURACIES, Report
from cilref.reports.spread import chart, table
from cilref.runs.naming import distinct_names
from cilref.runs.probes import tensor
from cilref.runs.results import VIEWS, Results, Values
from cilref.runs.store import Run, differences

_Models = dict[str, list[Results]]  # by name, a run for each seed; the baseline is the first


def comparison(runs: Sequence[Run]) -> Report:
    images, scored = [run.saved().fingerprint for run in runs], [run.scored() for run in runs]
    for i in range(1, len(runs)):
        if reason := _incomparable(scored[0], scored[i], images[0], images[i]):
            raise InputError(f"{runs[0].folder.name} and {runs[i].folder.name} differ in {reason}")
    models, notes = _pooled(runs, scored)
    (name, base), *others = models.items()
    scored = [results for each in models.values() for results in each]
    pairs, n = _common_pairs(scored), len(base[0].probing.patches)

    def forgotten(model: list[Results], view: str) -> Tensor:
        return torch.stack([_forgotten(results, pairs, view) for results in model])

    def less_forgotten(view: str) -> dict[str, Tensor]:
        return {m: delta_forget(forgotten(base, view), forgotten(own, view)) for m, own in others}

    strengths = {m: _orders([r.strength for r in own], n) for m, own in [*others, (name, base)]}
    heading, base_fm = f"; above 0 forgets less than {name}", _each(base, ACCURACIES["FM"])
    rows = [
        [m, *(_each(own, read) for read in ACCURACIES.values()), _delta_fm(base, own)]
        for m, own in models.items()
    ]
    blocks = [
        *(
            chart(title + heading, less_forgotten(view), "delta_forget", scored, unit=VIEWS[view])
            for view, title in (("share", "Eq. 6 as shares"), ("mean", "ΔI_forget (Eq. 6)"))
        ),
        chart("Strength of each order", strengths, "strength", scored),
    ]
    scores = table(f"Accuracy, and ΔFM against {name}", ["model", *ACCURACIES, "ΔFM"], rows, "fm")
    if (ceiling := delta_fm_ceiling(base_fm).mean()).isfinite():
        notes.append(f"ΔFM cannot pass its ceiling, 1 − FM = {ceiling:.2f}.")
        notes.append("A model that learns less has less to lose: read FM beside just learned.")
    longest = max(results.steps_done for results in scored)
    if not all(results.finished and results.steps_done == longest for results in scored):
        notes.append(f"Some are unfinished: Eq. 6 is over the {len(pairs)} step pairs they share.")
    notes += dict.fromkeys(note for results in scored for note in results.notes)
    context = base[0].data, " and ".join(sorted({results.scale for results in scored}))
    seeds = [results.config.seed for results in base]
    return Report("compare", f"Compared with {name}", *context, [scores, *blocks], notes, seeds)


def _pooled(runs: Sequence[Run], scored: list[Results]) -> tuple[_Models, list[str]]:
    """On the seeds that every model has. With no such seed, or one model, each run stands alone."""
    groups: list[dict[int, int]] = []  # from a seed to its run's place
    for i, results in enumerate(scored):
        seed = results.config.seed
        twins = (g for g in groups if seed not in g and _is_twin(scored[min(g.values())], results))
        if (group := next(twins, None)) is None:
            groups.append(group := {})
        group[seed] = i
    seeds = sorted(set.intersection(*map(set, groups))) if len(groups) > 1 else []
    places = (
        [[g[seed] for seed in seeds] for g in groups] if seeds else [[i] for i in range(len(runs))]
    )
    notes = [
        "The runs are not paired, since no seed has a run of the baseline and of each other model."
    ]
    if len(seeds) == 1:
        notes = ["One seed, so with no intervals. Runs of more seeds are pooled."]
    elif seeds:
        listed = ", ".join(map(str, seeds))
        notes = [f"The mean of seeds {listed} ± its 95% interval, paired by seed for differences."]
    if left := [run.folder.name for i, run in enumerate(runs) if not any(i in p for p in places)]:
        notes.append(f"Left out, since some model lacks their seed: {', '.join(left)}.")
    names = distinct_names([(runs[p[0]].saved(), runs[p[0]].folder) for p in places])
    return {name: [scored[i] for i in p] for name, p in zip(names, places, strict=True)}, notes


def _is_twin(a: Results, b: Results) -> bool:
    """Of two comparable runs. Networks trained elsewhere go by their name if they have one."""
    if a.config.name:
        return (a.config.name, a.probing) == (b.config.name, b.probing)
    other = replace(b.config, seed=a.config.seed, data=a.config.data)
    return (a.config.in_effect(), a.probing) == (other.in_effect(), b.probing)


def _forgotten(results: Results, pairs: list[tuple[int, int]], view: str) -> Tensor:
    """Eq. 5 over some of the step pairs. -> [n]."""
    own, n = results.later_pairs, len(results.probing.patches)
    parts = {pair: _orders([own[pair].forget, own[pair].preserve], n) for pair in pairs}
    forget, preserve = mean_over_steps(parts) if parts else _orders([None, None], n)
    return shares(forget, preserve)[0] if view == "share" else forget


def _delta_fm(base: list[Results], model: list[Results]) -> Tensor:
    comparable = [a.steps_done == b.steps_done for a, b in zip(base, model, strict=True)]
    rise = delta_fm(*(_each(runs, ACCURACIES["FM"]) for runs in (base, model)))
    return rise.where(torch.tensor(comparable), torch.nan)


def _each(runs: list[Results], read: Callable[[Results], float | None]) -> Tensor:
    return tensor([read(results) for results in runs])


def _orders(rows: list[Values | None], n: int) -> Tensor:
    return tensor([row or [None] * n for row in rows])


def _incomparable(a: Results, b: Results, fingerprint: str, other: str) -> str:
    """The first thing that keeps two runs from being measured on the same terms."""
    first, second = a.config, b.config

    def differ(one: Sequence[object], another: Sequence[object]) -> bool:
        """A tracked run lists only its steps so far, and its fingerprint grows with them."""
        shared = min(len(one), len(another)) if first.tracked else None
        return one[:shared] != another[:shared]

    if first.data != second.data and fingerprint != other:
        return f"data: {first.data} against {second.data}"
    if differ(first.steps, second.steps):
        return "split: " + " against ".join("+".join(map(str, c.steps)) for c in (first, second))
    if differ(first.labels or first.classes, second.labels or second.classes):
        return "class order"
    if differ(fingerprint, other):
        if first.tracked:
            return "data: other images, other preprocessing or another baseline"
        return f"data: other images, or another size ({first.size} and {second.size} pixels)"
    probing = differences(replace(a.probing, precision=b.probing.precision), b.probing)
    return probing and f"how they are probed: {probing}"


def _common_pairs(scored: list[Results]) -> list[tuple[int, int]]:
    """The step pairs that all of them have measured on as many probes."""
    done = [{(key, p.probes) for key, p in results.later_pairs.items()} for results in scored]
    return sorted(pair for pair, _ in set.intersection(*done))
