"""Reports on run folders: one run, and runs against each other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cilref._plans import model_name, title
from cilref._report import ACCURACIES, Chart, Report, Table
from cilref.config import InputError, Probing, defined
from cilref.store import _differences, _Run, _Saved

VIEWS = {"": "mean per subset", "_total": "total over subsets", "_share": "share of the strength"}


def forgetting_chart(reading: dict[str, Any], view: str = "") -> Chart:
    """`reading` is results.json, or one of its `pairs`."""
    series = {
        "forgotten": reading.get(f"forget{view}"),
        "preserved": reading.get(f"preserve{view}"),
    }
    name = (
        f"Eq. 4: step {reading['k']} → {reading['t']}"
        if "k" in reading
        else "Eq. 5: all step pairs"
    )
    return Chart(name, series, "forgetting", VIEWS[view])


def accuracy_table(results: dict[str, Any]) -> Table:
    rows = [[f"step {k}", *row] for k, row in enumerate(results["accuracy"], 1)]
    names = [f"f{t}" for t in range(1, len(rows) + 1)]
    return Table(
        "Accuracy on each step's classes, under each network", ["classes", *names], rows, "fm"
    )


def run_report(run: _Run) -> Report:
    saved, results = run.saved(), run.results()
    summary = Table(
        "Accuracy and FM",
        ["model", *ACCURACIES],
        [_scores(model_name(saved.config), results)],
        "fm",
    )
    blocks: list[Table | Chart] = [accuracy_table(results), summary]
    if len(saved.config.steps) > 12:  # too wide for a terminal, and results.json has it
        blocks.pop(0)
    if results["pairs"]:
        blocks.append(forgetting_chart(results))
    steps, names = [], iter(results["classes"])
    for t, size in enumerate(results["steps"], 1):
        shown = [next(names) for _ in range(size)]
        steps.append(f"Step {t}: {', '.join(shown[:10])}" + f" and {size - 10} more" * (size > 10))
    return Report(
        "run",
        title(saved.config),
        results["data"],
        results["scale"],
        blocks,
        steps + results["notes"],
    )


def comparison(runs: Sequence[_Run]) -> Report:
    """Eq. 6, ΔFM and the strengths of some runs, against the first of them."""
    from cilref._summaries import tensor
    from cilref.forgetting import delta_forget, mean_over_steps

    saved, results = [run.saved() for run in runs], [run.results() for run in runs]
    for run, found in zip(runs, results, strict=True):
        if not found:
            raise InputError(f"{run.folder.name} has no results yet")
    saved = [
        replace(own, probing=Probing(**r["probing"])) for own, r in zip(saved, results, strict=True)
    ]
    for run, own in zip(runs, saved, strict=True):
        if reason := _incomparable(saved[0], own):
            raise InputError(f"{runs[0].folder.name} and {run.folder.name} differ in {reason}")
    names = [model_name(own.config) for own in saved]
    for longer in (
        (title(own.config) for own in saved),
        (run.folder.name for run in runs),
        (f"{i}: {r.folder}" for i, r in enumerate(runs)),
    ):
        if len(set(names)) < len(names):
            names = list(longer)

    # Live runs are compared on the step pairs that all of them have measured in full.
    pairs = [{(p["k"], p["t"]): p for p in found["pairs"] if p["k"] < p["t"]} for found in results]
    common = [
        key
        for key, p in pairs[0].items()
        if all(o.get(key, {}).get("probes") == p["probes"] for o in pairs)
    ]
    forget = [
        {
            key: tensor(own[key]["forget"] or [None] * len(saved[0].probing.patches))
            for key in common
        }
        for own in pairs
    ]
    deltas = {
        name: defined(delta_forget(mean_over_steps(forget[0]), mean_over_steps(own)))
        if own
        else None
        for name, own in zip(names[1:], forget[1:], strict=True)
    }
    rows, base = [], results[0]
    for name, found in zip(names, results, strict=True):
        level = found["steps_done"] == base["steps_done"]
        rows.append(
            [
                *_scores(name, found),
                defined(tensor(found["fm"]) - tensor(base["fm"])) if level else None,
            ]
        )
    blocks: list[Table | Chart] = [
        Chart(f"ΔI_forget (Eq. 6); above 0 forgets less than {names[0]}", deltas, "delta_forget"),
        Chart(
            "Strength of each order",
            {n: f["strength"] for n, f in zip(names, results, strict=True)},
            "strength",
        ),
        Table(f"Accuracy, and ΔFM against {names[0]}", ["model", *ACCURACIES, "ΔFM"], rows, "fm"),
    ]
    notes = (
        [f"ΔFM cannot pass its ceiling, 1 − FM = {1 - base['fm']:.2f}."]
        if base["fm"] is not None
        else []
    )
    if not all(found["finished"] for found in results):
        notes.append(
            f"Not all runs are finished: Eq. 6 is over the {len(common)} step pairs they share."
        )
    scale = " and ".join(dict.fromkeys(found["scale"] for found in results))
    return Report("compare", f"Compared with {names[0]}", base["data"], scale, blocks, notes)


def _scores(name: str, results: dict[str, Any]) -> list[Any]:
    return [name, *(results[key] for key in ACCURACIES.values())]


def _incomparable(a: _Saved, b: _Saved) -> str:
    """The first thing that keeps two runs from being measured on the same terms."""
    first, second = a.config, b.config
    if first.data != second.data and a.fingerprint != b.fingerprint:
        return f"data: {first.data} against {second.data}"
    if first.steps != second.steps:
        return "split: " + " against ".join("+".join(map(str, c.steps)) for c in (first, second))
    if first.classes != second.classes:
        return "class order"
    if a.fingerprint != b.fingerprint:
        return f"data: other images, or another size ({first.size} and {second.size} pixels)"
    probing = _differences(replace(a.probing, precision=b.probing.precision), b.probing)
    return probing and f"how they are probed: {probing}"
