"""`factors`: run the study and analyse it, or analyse a table of runs from anywhere."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from cilref.commands import grammar, showing
from cilref.commands.options import RUNS, TUNINGS, Init, Options, changed, flag
from cilref.config import InputError, digest
from cilref.data.storage import write_csv
from cilref.factors import presenting, spreadsheet, study
from cilref.factors.regression import Regression
from cilref.reports.blocks import Report, Table, file_stem
from cilref.runs.planning import Plan

_MODEL = ("learner", "init", "data")  # the supplement's Eq. 1: Incr + Train + Data
_SCREENED = "scenario first_accuracy images_per_class upscaled width classes first_images".split()
_WITHIN = ("data", "learner", "scenario")


def main(arguments: Namespace, console: Console) -> int:
    if arguments.csv:
        return _analyse_file(arguments, console)
    if arguments.response or arguments.factors or arguments.within:
        raise InputError("--response, --factors and --within go with --csv FILE")
    return _run_study(arguments, console)


def _analyse_file(arguments: Namespace, console: Console) -> int:
    response = arguments.response
    factors = arguments.factors
    within = arguments.within
    if not (response and factors):
        raise InputError("--csv needs --response COLUMN and --factors COLUMN…")
    given = _study_settings_given(arguments)
    if given:
        raise InputError(f"{flag(min(given))} is for running the study, and does not go with --csv")
    unknown = set(within) - set(factors)
    if unknown:
        raise InputError(f"--within {min(unknown)} is not one of the --factors")
    model = Regression(response, *spreadsheet.read(arguments.csv, response, factors))
    settings = _as_flags({"response": [response], "factors": factors, "within": within})
    about = Report("", "", arguments.csv.name, "", settings=settings)
    out = None if arguments.dry_run else arguments.out or RUNS
    presenting.show(model, within, about, out, console)
    return 0


def _study_settings_given(arguments: Namespace) -> set[str]:
    options = changed(grammar.options(arguments))
    given = {name for name, value in options.items() if value is not None}
    given |= {name for name in ("data", "init", "learner") if getattr(arguments, f"{name}s")}
    given |= {name for name in ("jobs", "seeds", "subsets", "byol") if getattr(arguments, name)}
    return given


def _run_study(arguments: Namespace, console: Console) -> int:
    from cilref.commands import capacity, dry_run, workers

    options = grammar.options(arguments)
    out = arguments.out or RUNS
    design, notes = _design(arguments, options)
    # This refuses bad input before any download.
    plans = [cell.plan for cell in study.grid(options, design, out)]
    if arguments.dry_run:
        jobs = capacity.jobs(plans, arguments.jobs)
        showing.show(dry_run.report(plans, "The study", notes, jobs), console)
        return 0

    data = [showing.with_data(replace(options, data=path), console).data for path in design.data]
    design = replace(design, data=data)
    if options.scale == "demo" and not arguments.inits:
        missing = [init for init in design.inits if not _is_at_hand(init, plans[0].config.size)]
        design = replace(design, inits=[init for init in design.inits if init not in missing])
        for init in missing:
            notes.append(f"Pretrained weights are left out: {init} could not be downloaded.")
            console.print(notes[-1], style="yellow", soft_wrap=True)
    cells = study.grid(options, design, out)
    plans = [cell.plan for cell in cells]
    workers.run_all(plans, console, capacity.jobs(plans, arguments.jobs))
    if not workers.is_first_worker():
        return 0

    finished = [cell for cell in cells if cell.plan.is_done]
    notes += [cell.plan.run.failure() for cell in cells if cell not in finished]
    name = _name_of_the_data(plans)
    settings = _unusual_settings(arguments, options, design)
    summary = Report("summary", "The study", name, options.scale, [], notes, settings=settings)
    # Each choice of runs has a folder of its own, so a quick study never replaces a long one.
    choice = ""
    if settings or len(design.data) > 1:
        choice = digest([plan.run.folder.name for plan in plans])[:6]
    _conclude(finished, summary, out / file_stem("factors", name, options.scale, choice), console)
    return 0 if finished == cells else 1


def _design(arguments: Namespace, options: Options) -> tuple[study.Design, list[str]]:
    """What the study varies, and notes on what it leaves out."""
    if options.scale == "paper" and not arguments.datas:
        raise InputError("--scale paper runs on your data sets: pass each as --data DIR")
    inits = list(arguments.inits or study.SCALES[options.scale].inits)
    notes = []
    if arguments.byol:
        inits += [f"{arguments.byol}:{tuning}" for tuning in TUNINGS]
    elif options.scale == "paper" and not arguments.inits:
        notes.append("BYOL's three strategies are left out: add them with --byol FILE.")
    data = arguments.datas or [None]
    seeds = arguments.seeds or 1
    return study.Design(data, inits, arguments.learners, arguments.subsets, seeds), notes


def _name_of_the_data(plans: Sequence[Plan]) -> str:
    names = list(dict.fromkeys(plan.config.data for plan in plans))
    return ", ".join(names) if len(names) < 4 else f"{len(names)} data sets"


def _unusual_settings(arguments: Namespace, options: Options, design: study.Design) -> str:
    """The flags that set this study apart from its scale's."""
    has_usual_inits = tuple(design.inits) == study.SCALES[options.scale].inits
    chosen = {
        "init": None if has_usual_inits else design.inits,
        "learner": design.learners,
        "subsets": design.subsets,
        "seeds": arguments.seeds,
    }
    return _as_flags(chosen | changed(replace(options, scale=Options.scale, device=None)))


def _is_at_hand(init: str, size: int) -> bool:
    from cilref.backbones import pretrained, published

    parsed = Init.parse(init)
    try:
        if parsed.kind == "hub":
            pretrained.backbone(parsed.source, size)
    except published.Unavailable:
        return False
    return True


def _as_flags(settings: Mapping[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        if value:
            values = value if isinstance(value, list) else [value]
            words += [flag(name), *map(str, values)]
    return " ".join(words)


def _conclude(cells: list[study.Cell], summary: Report, folder: Path, console: Console) -> None:
    """Write the table of runs, analyse both responses, and end with what explains each."""
    runs = [study.row(cell) for cell in cells]
    if runs:
        write_csv(folder / "runs.csv", [list(runs[0]), *(list(run.values()) for run in runs)])
        showing.say(console, f"Saved {folder / 'runs.csv'}")
    rows = study.over_seeds(runs)
    if len(rows) < len(runs):
        summary.notes.append("Seeds are averaged before the regression.")
    columns = {name: [row[name] for row in rows] for name in (*_MODEL, *_SCREENED)}
    varying = {name: column for name, column in columns.items() if len(set(column)) > 1}
    constant = ", ".join(name for name in columns if name not in varying)
    if constant:
        summary.notes.append(f"These are the same in every run, so are not analysed: {constant}.")
    within = [name for name in _WITHIN if name in varying]
    factors = {name: column for name, column in varying.items() if name in _MODEL}
    screened = {name: column for name, column in varying.items() if name in _SCREENED}
    explained = []
    for response in ("accuracy", "forgetting"):
        try:
            model = Regression(response, [row[response] for row in rows], factors, screened)
        except InputError as error:
            summary.notes.append(f"There is no regression of {response}: {error}.")
            continue
        found = presenting.show(model, within, summary, folder / response, console)
        for name, term in found["terms"].items():
            alone = found["screening"][name]["r2"]
            explained.append([response, name, alone, term["eta2"], term["partial_eta2"]])
    headings = ["response", "factor", "R² alone", "η²", "partial η²"]
    table = Table(f"What explains each response, in {len(runs)} runs", headings, explained)
    showing.show(replace(summary, blocks=[table]), console, folder)
