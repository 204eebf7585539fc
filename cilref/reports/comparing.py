"""Eq. 6, ΔFM and the strengths of some runs, against the first of them."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from cilref.config import Config, InputError, defined
from cilref.forgetting import delta_fm, delta_fm_ceiling, delta_forget, mean_over_steps
from cilref.reports.report import ACCURACIES, Chart, Report, Table, past_rounding_floor
from cilref.runs.naming import model_name, title
from cilref.runs.probes import tensor
from cilref.runs.results import Results, Values
from cilref.runs.store import Run, differences


def comparison(runs: Sequence[Run]) -> Report:
    images, scored = [run.saved().fingerprint for run in runs], [run.scored() for run in runs]
    base, folders = scored[0], [run.folder.name for run in runs]
    for i in range(1, len(runs)):
        if reason := _incomparable(base, scored[i], images[0], images[i]):
            raise InputError(f"{folders[0]} and {folders[i]} differ in {reason}")
    names, pairs = _names([results.config for results in scored], folders), _common_pairs(scored)
    named = dict(zip(names, scored, strict=True))

    deltas = {name: _delta_forget(base, named[name], pairs) for name in names[1:]}
    strengths = {name: results.strength for name, results in named.items()}
    rounded, ceiling = past_rounding_floor(scored), defined(delta_fm_ceiling(tensor(base.fm)))
    rows = [
        [name, *(read(results) for read in ACCURACIES.values()), _delta_fm(base, results)]
        for name, results in named.items()
    ]
    heading = f"ΔI_forget (Eq. 6); above 0 forgets less than {names[0]}"
    blocks: list[Table | Chart] = [
        Chart(heading, deltas, "delta_forget", rounded=rounded),
        Chart("Strength of each order", strengths, "strength", rounded=rounded),
        Table(f"Accuracy, and ΔFM against {names[0]}", ["model", *ACCURACIES, "ΔFM"], rows, "fm"),
    ]
    notes = [] if ceiling is None else [f"ΔFM cannot pass its ceiling, 1 − FM = {ceiling:.2f}."]
    notes.append("Each run is one seed, so there are no intervals: see reproduce --seeds.")
    longest = max(results.steps_done for results in scored)
    if not all(results.finished and results.steps_done == longest for results in scored):
        notes.append(f"Some are unfinished: Eq. 6 is over the {len(pairs)} step pairs they share.")
    scale = " and ".join(sorted({results.scale for results in scored}))
    return Report("compare", f"Compared with {names[0]}", base.data, scale, blocks, notes)


def _delta_forget(base: Results, run: Results, pairs: list[tuple[int, int]]) -> Values | None:
    """Eq. 6, from Eq. 5 over some of the step pairs."""

    def forget(results: Results) -> Tensor:
        own, undefined = results.later_pairs, [None] * len(results.probing.patches)
        return mean_over_steps({pair: tensor(own[pair].forget or undefined) for pair in pairs})

    return defined(delta_forget(forget(base), forget(run))) if pairs else None


def _delta_fm(base: Results, run: Results) -> float | None:
    comparable = run.steps_done == base.steps_done
    return defined(delta_fm(tensor(base.fm), tensor(run.fm))) if comparable else None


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


def _names(configs: list[Config], folders: list[str]) -> list[str]:
    """The shortest kind of name that tells the runs apart."""
    for names in ([*map(model_name, configs)], [*map(title, configs)], folders):
        if len(set(names)) == len(folders):
            return names
    return [f"{number}: {folder}" for number, folder in enumerate(folders, 1)]


def _common_pairs(scored: list[Results]) -> list[tuple[int, int]]:
    """The step pairs that all of them have measured on as many probes."""
    done = [{(key, p.probes) for key, p in results.later_pairs.items()} for results in scored]
    return sorted(pair for pair, _ in set.intersection(*done))
