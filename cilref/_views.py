"""The tables and charts of one run, for the command line and the terminal UI."""

from typing import Any

from cilref._plans import model_name, title
from cilref._report import ACCURACIES, Chart, Report, Table
from cilref.splits import step_classes
from cilref.store import _Run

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


def _accuracy_table(results: dict[str, Any]) -> Table:
    rows = [[f"step {k}", *row] for k, row in enumerate(results["accuracy"], 1)]
    names = [f"f{t}" for t in range(1, len(rows) + 1)]
    return Table(
        "Accuracy on each step's classes, under each network", ["classes", *names], rows, "fm"
    )


def run_report(run: _Run) -> Report:
    config, results = run.saved().config, run.results()
    scores = [model_name(config), *(results[key] for key in ACCURACIES.values())]
    blocks: list[Table | Chart] = [Table("Accuracy and FM", ["model", *ACCURACIES], [scores], "fm")]
    if len(config.steps) <= 12:  # or else it is too wide for a terminal
        blocks.insert(0, _accuracy_table(results))
    if results["pairs"]:
        blocks.append(forgetting_chart(results))
    notes = [
        f"Step {t}: {', '.join(names[:10])}" + f" and {len(names) - 10} more" * (len(names) > 10)
        for t, names in enumerate(classes_by_step(results), 1)
    ]
    notes += results["notes"]
    return Report("run", title(config), results["data"], results["scale"], blocks, notes)


def classes_by_step(results: dict[str, Any]) -> list[list[str]]:
    return [results["classes"][new.start : new.stop] for new in step_classes(results["steps"])]
