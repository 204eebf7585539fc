"""Eq. 6, ΔFM and the strengths of some runs, against the first of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from cilref.config import InputError, defined
from cilref.forgetting import delta_fm, delta_fm_ceiling, delta_forget, mean_over_steps
from cilref.reports.report import ACCURACIES, Chart, Report, Table, past_rounding_floor
from cilref.runs.naming import model_name, title
from cilref.runs.probes import tensor
from cilref.runs.results import Results
from cilref.runs.store import Run, differences


@dataclass
class _Compared:
    folder: str
    fingerprint: str
    results: Results

    def forget(self, pairs: list[tuple[int, int]]) -> Tensor:
        """Eq. 5 over some of the step pairs."""
        own, undefined = self.results.later_pairs, [None] * len(self.results.probing.patches)
        return mean_over_steps({pair: tensor(own[pair].forget or undefined) for pair in pairs})

    def delta_fm(self, base: "_Compared") -> float | None:
        if self.results.steps_done != base.results.steps_done:
            return None
        return defined(delta_fm(tensor(base.results.fm), tensor(self.results.fm)))


def comparison(folders: Sequence[Run]) -> Report:
    base, *others = runs = [
        _Compared(run.folder.name, run.saved().fingerprint, run.scored()) for run in folders
    ]
    for run in others:
        if reason := _incomparable(base, run):
            raise InputError(f"{base.folder} and {run.folder} differ in {reason}")
    named, pairs = dict(zip(_names(runs), runs, strict=True)), _common_pairs(runs)
    base_name, ceiling = next(iter(named)), defined(delta_fm_ceiling(tensor(base.results.fm)))

    deltas = {
        name: defined(delta_forget(base.forget(pairs), run.forget(pairs))) if pairs else None
        for name, run in list(named.items())[1:]
    }
    strengths = {name: run.results.strength for name, run in named.items()}
    rounded = past_rounding_floor(run.results for run in runs)
    rows = [
        [name, *(read(run.results) for read in ACCURACIES.values()), run.delta_fm(base)]
        for name, run in named.items()
    ]
    heading = f"ΔI_forget (Eq. 6); above 0 forgets less than {base_name}"
    blocks: list[Table | Chart] = [
        Chart(heading, deltas, "delta_forget", rounded=rounded),
        Chart("Strength of each order", strengths, "strength", rounded=rounded),
        Table(f"Accuracy, and ΔFM against {base_name}", ["model", *ACCURACIES, "ΔFM"], rows, "fm"),
    ]
    notes = [] if ceiling is None else [f"ΔFM cannot pass its ceiling, 1 − FM = {ceiling:.2f}."]
    notes.append("Each run is one seed, so there are no intervals: see reproduce --seeds.")
    if not all(run.results.finished for run in runs):
        notes.append(f"Some are unfinished: Eq. 6 is over the {len(pairs)} step pairs they share.")
    data, scale = base.results.data, " and ".join(sorted({r.results.scale for r in runs}))
    return Report("compare", f"Compared with {base_name}", data, scale, blocks, notes)


def _incomparable(a: _Compared, b: _Compared) -> str:
    """The first thing that keeps two runs from being measured on the same terms."""
    first, second = a.results.config, b.results.config
    if first.data != second.data and a.fingerprint != b.fingerprint:
        return f"data: {first.data} against {second.data}"
    if first.steps != second.steps:
        return "split: " + " against ".join("+".join(map(str, c.steps)) for c in (first, second))
    if first.classes != second.classes:
        return "class order"
    if a.fingerprint != b.fingerprint:
        return f"data: other images, or another size ({first.size} and {second.size} pixels)"
    one, other = a.results.probing, b.results.probing
    probing = differences(replace(one, precision=other.precision), other)
    return probing and f"how they are probed: {probing}"


def _names(runs: list[_Compared]) -> list[str]:
    """The shortest kind of name that tells the runs apart."""
    configs = [run.results.config for run in runs]
    for names in ([*map(model_name, configs)], [*map(title, configs)], [r.folder for r in runs]):
        if len(set(names)) == len(runs):
            return names
    return [f"{number}: {run.folder}" for number, run in enumerate(runs, 1)]


def _common_pairs(runs: list[_Compared]) -> list[tuple[int, int]]:
    """The step pairs that all of them have measured on as many probes."""
    done = [{(key, p.probes) for key, p in r.results.later_pairs.items()} for r in runs]
    return sorted(pair for pair, _ in set.intersection(*done))
