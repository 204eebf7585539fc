"""The tables and charts of one run, for the command line and the terminal UI."""

from typing import Any

from cilref.config import ANALYSED
from cilref.reports.report import ACCURACIES, Chart, Report, Table, past_rounding_floor
from cilref.reports.seed_control import Controls, seed_controls
from cilref.runs.planning import model_name, title
from cilref.runs.store import Run, measured_pairs
from cilref.splits import step_classes

VIEWS = {"": "mean per subset", "_total": "total over subsets", "_share": "share of the strength"}


def forgetting_chart(
    results: dict[str, Any], controls: Controls, pair: tuple[int, int] | None = None, view: str = ""
) -> Chart:
    """Of one pair of steps, or of all."""
    reading = measured_pairs(results)[pair] if pair else results
    return Chart(
        f"Eq. 4: step {pair[0]} → {pair[1]}" if pair else "Eq. 5: all step pairs",
        {"forgotten": reading.get(f"forget{view}"), "preserved": reading.get(f"preserve{view}")},
        "forgetting",
        VIEWS[view],
        control=controls.get(pair, {}).get(f"forget{view}"),
        rounded=past_rounding_floor([results]),
    )


def seed_note(results: dict[str, Any], controls: Controls) -> list[str]:
    """One line, for the terminal UI's sake."""
    if not measured_pairs(results) or results["learner"] == ANALYSED:
        return []
    if controls:
        return ["One seed. ◆ is Eq. 4 between two seeds: a reference, not to be subtracted."]
    return ["One seed. A run of another --seed, in a folder beside it, adds a seed control."]


def _accuracy_table(results: dict[str, Any]) -> Table:
    rows = [[f"step {k}", *row] for k, row in enumerate(results["accuracy"], 1)]
    names = [f"f{t}" for t in range(1, len(rows) + 1)]
    return Table(
        "Accuracy on each step's classes, under each network", ["classes", *names], rows, "fm"
    )


def run_report(run: Run) -> Report:
    config, results = run.saved().config, run.results()
    controls = seed_controls(run, results)
    scores = [model_name(config), *(results[key] for key in ACCURACIES.values())]
    blocks: list[Table | Chart] = [Table("Accuracy and FM", ["model", *ACCURACIES], [scores], "fm")]
    if len(config.steps) <= 12:  # or else it is too wide for a terminal
        blocks.insert(0, _accuracy_table(results))
    if results["pairs"]:
        blocks.append(forgetting_chart(results, controls))
    notes = [
        f"Step {t}: {', '.join(names[:10])}" + f" and {len(names) - 10} more" * (len(names) > 10)
        for t, names in enumerate(classes_by_step(results), 1)
    ]
    notes += results["notes"] + seed_note(results, controls)
    return Report("run", title(config), results["data"], results["scale"], blocks, notes)


def classes_by_step(results: dict[str, Any]) -> list[list[str]]:
    return [results["classes"][new.start : new.stop] for new in step_classes(results["steps"])]
