"""`factors`: run the study and analyse it, or analyse a table of runs from anywhere."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from cilref.commands import grammar, showing
from cilref.config import RUNS, InputError, changed, flag
from cilref.extensions.settings import Init
from cilref.factors import spreadsheet, study
from cilref.files import preload, require, write_csv, write_json
from cilref.reports.report import Report, Table, file_stem

if TYPE_CHECKING:
    from cilref.factors.regression import Regression

_MODEL = ("learner", "init", "data")  # the supplement's Eq. 1: Incr + Train + Data
_SCREENED = "scenario first_accuracy images_per_class upscaled width classes first_images".split()
_WITHIN = ("data", "learner", "scenario")
_Row = dict[str, Any]
_Context = tuple[str, str]  # the data and the scale


def main(arguments: Namespace, console: Console) -> int:
    require("statsmodels")
    if arguments.csv:
        return _analyse_file(arguments, console)
    if arguments.response or arguments.factors or arguments.within:
        raise InputError("--response, --factors and --within go with --csv FILE")
    return _run_study(arguments, console)


def _analyse_file(arguments: Namespace, console: Console) -> int:
    if not (arguments.response and arguments.factors):
        raise InputError("--csv needs --response COLUMN and --factors COLUMN…")
    given = {k for k, v in changed(grammar.options(arguments)).items() if v is not None}
    given |= {name for name in ("data", "init", "learner") if vars(arguments)[f"{name}s"]}
    if arguments.jobs:
        given.add("jobs")
    if given:
        raise InputError(f"{flag(min(given))} is for running the study, and does not go with --csv")
    if unknown := set(arguments.within) - set(arguments.factors):
        raise InputError(f"--within {min(unknown)} is not one of the --factors")
    table = spreadsheet.read(arguments.csv, arguments.response, arguments.factors)
    from cilref.factors.regression import Regression

    context, out = (arguments.csv.name, ""), None if arguments.dry_run else arguments.out or RUNS
    _analyse(Regression(*table), arguments.response, arguments.within, context, out, console)
    return 0


def _run_study(arguments: Namespace, console: Console) -> int:
    options, out = grammar.options(arguments), arguments.out or RUNS
    data, notes = arguments.datas or [None], []
    inits = [*(arguments.inits or study.SCALES[options.scale].inits)]
    if options.scale == "paper" and not arguments.datas:
        raise InputError("--scale paper runs on your data sets: pass each as --data DIR")
    if arguments.byol:
        inits += [f"{arguments.byol}:{how}" for how in ("frozen", "partial", "full")]
    elif options.scale == "paper" and not arguments.inits:
        notes.append("BYOL's three strategies are left out: add them with --byol FILE.")

    def grid() -> list[study.Cell]:
        narrowed = inits, arguments.learners, arguments.subsets, arguments.seeds or 1
        return study.grid(options, data, *narrowed, out)

    cells = grid()  # bad input is refused before any download
    preload("torch")
    from cilref.commands import capacity, dry_run, workers

    if arguments.dry_run:
        plans = [cell.plan for cell in cells]
        jobs = capacity.jobs(plans, arguments.jobs)
        showing.show(dry_run.report(plans, "The study", notes, jobs), console)
        return 0
    data = [showing.with_data(replace(options, data=path), console).data for path in data]
    if options.scale == "demo" and not arguments.inits:
        for init in [init for init in inits if not _is_at_hand(init, cells[0].plan.config.size)]:
            inits.remove(init)
            notes.append(f"Pretrained weights are left out: {init} could not be downloaded.")
            console.print(notes[-1], style="yellow", soft_wrap=True)
    cells = grid()
    plans = [cell.plan for cell in cells]
    workers.run_all(plans, console, capacity.jobs(plans, arguments.jobs))
    if not workers.is_first_worker():
        return 0
    finished = [cell for cell in cells if cell.plan.run.status() == "finished"]
    notes += [cell.plan.run.failure() for cell in cells if cell not in finished]
    names = list(dict.fromkeys(cell.plan.config.data for cell in cells))
    context = ", ".join(names) if len(names) < 4 else f"{len(names)} data sets", options.scale
    _conclude([study.row(cell) for cell in finished], context, notes, out, console)
    return int(finished != cells)


def _is_at_hand(init: str, size: int) -> bool:
    from cilref.extensions import pretrained

    try:
        if (parsed := Init.parse(init)).kind == "hub":
            pretrained.backbone(parsed.source, size)
    except pretrained.Unavailable:
        return False
    return True


def _conclude(
    rows: list[_Row], context: _Context, notes: list[str], out: Path, console: Console
) -> None:
    """Write the table of runs, analyse both responses, and end with what explains each."""
    from cilref.factors.regression import Regression

    folder, summary = out / file_stem("factors", *context), []
    if rows:
        write_csv(folder / "runs.csv", [list(rows[0]), *(list(row.values()) for row in rows)])
    runs, rows = len(rows), study.over_seeds(rows)
    if runs > len(rows):
        notes.append("Seeds are averaged before the regression.")
    columns = {name: [row[name] for row in rows] for name in (*_MODEL, *_SCREENED)}
    varying = {name: column for name, column in columns.items() if len(set(column)) > 1}
    factors = {name: varying.pop(name) for name in _MODEL if name in varying}
    if constant := [name for name in columns if name not in factors | varying]:
        notes.append(f"The same in every run, and so not analysed: {', '.join(constant)}.")
    within = [name for name in _WITHIN if name in factors | varying]
    for response in ("accuracy", "forgetting"):
        try:
            model = Regression([row[response] for row in rows], factors, varying)
        except InputError as error:
            notes.append(f"There is no regression of {response}: {error}.")
            stem = file_stem("regression", *context)
            tables = f"{stem}.json", f"{stem}.csv", f"{stem}.png"
            for stale in ("factors.json", "diagnostics.png", *tables):  # an earlier study's
                (folder / response / stale).unlink(missing_ok=True)
            continue
        found = _analyse(model, response, within, context, folder / response, console)
        for name, term in found["terms"].items():
            alone = found["screening"][name]["r2"]
            summary.append([response, name, alone, term["eta2"], term["partial_eta2"]])
    names = ["response", "factor", "R² alone", "η²", "partial η²"]
    table = Table(f"What explains each response, in {runs} runs", names, summary)
    showing.show(Report("summary", "The study", *context, [table], notes), console, folder)
    if rows:
        console.print(f"Saved {folder / 'runs.csv'}", soft_wrap=True)


def _analyse(
    model: "Regression",
    response: str,
    within: Sequence[str],
    context: _Context,
    out: Path | None,
    console: Console,
) -> dict[str, Any]:
    from cilref.factors import analysis

    found = analysis.analysis(model, response, within)
    showing.show(report := analysis.report(found, *context), console, out)
    if out is None:
        return found
    write_json(out / "factors.json", found)
    console.print(f"Saved {out / 'factors.json'}", soft_wrap=True)
    if showing.can_plot():
        from cilref.factors.diagnostics import save_diagnostics

        title = f"{report.title} ({report.context})"
        save_diagnostics(model.diagnostics(), title, out / "diagnostics.png")
        console.print(f"Saved {out / 'diagnostics.png'}", soft_wrap=True)
    return found
