"""`factors`: run the study and analyse it, or analyse a table of runs from anywhere."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from cilref.commands import grammar, showing
from cilref.commands.options import RUNS, Init, Options, changed, flag
from cilref.config import InputError, digest
from cilref.data.storage import write_csv, write_json
from cilref.factors import spreadsheet, study
from cilref.factors.regression import ALPHA, Regression
from cilref.reports import saving
from cilref.reports.blocks import Report, Table, file_stem

_MODEL = ("learner", "init", "data")  # the supplement's Eq. 1: Incr + Train + Data
_SCREENED = "scenario first_accuracy images_per_class upscaled width classes first_images".split()
_WITHIN = ("data", "learner", "scenario")
_WIDEST = 16  # levels in a matrix of gains that is shown


def main(arguments: Namespace, console: Console) -> int:
    if arguments.csv:
        return _analyse_file(arguments, console)
    if arguments.response or arguments.factors or arguments.within:
        raise InputError("--response, --factors and --within go with --csv FILE")
    return _run_study(arguments, console)


def _analyse_file(arguments: Namespace, console: Console) -> int:
    response, factors, within = arguments.response, arguments.factors, arguments.within
    if not (response and factors):
        raise InputError("--csv needs --response COLUMN and --factors COLUMN…")
    given = {k for k, v in changed(grammar.options(arguments)).items() if v is not None}
    given |= {name for name in ("data", "init", "learner") if vars(arguments)[f"{name}s"]}
    given |= {name for name in ("jobs", "seeds", "subsets", "byol") if vars(arguments)[name]}
    if given:
        raise InputError(f"{flag(min(given))} is for running the study, and does not go with --csv")
    if unknown := set(within) - set(factors):
        raise InputError(f"--within {min(unknown)} is not one of the --factors")
    model = Regression(response, *spreadsheet.read(arguments.csv, response, factors))
    settings = _as_flags({"response": [response], "factors": factors, "within": within})
    about = Report("", "", arguments.csv.name, "", settings=settings)
    _analyse(model, within, about, None if arguments.dry_run else arguments.out or RUNS, console)
    return 0


def _run_study(arguments: Namespace, console: Console) -> int:
    from cilref.commands import capacity, dry_run, workers

    options, out, notes = grammar.options(arguments), arguments.out or RUNS, []
    data, usual = arguments.datas or [None], study.SCALES[options.scale].inits
    inits = [*(arguments.inits or usual)]
    if options.scale == "paper" and not arguments.datas:
        raise InputError("--scale paper runs on your data sets: pass each as --data DIR")
    if arguments.byol:
        inits += [f"{arguments.byol}:{how}" for how in ("frozen", "partial", "full")]
    elif options.scale == "paper" and not arguments.inits:
        notes.append("BYOL's three strategies are left out: add them with --byol FILE.")

    def grid() -> list[study.Cell]:
        narrowed = inits, arguments.learners, arguments.subsets, arguments.seeds or 1
        return study.grid(options, data, *narrowed, out)

    plans = [cell.plan for cell in grid()]  # bad input is refused before any download
    if arguments.dry_run:
        jobs = capacity.jobs(plans, arguments.jobs)
        showing.show(dry_run.report(plans, "The study", notes, jobs), console)
        return 0
    data = [showing.with_data(replace(options, data=path), console).data for path in data]
    if options.scale == "demo" and not arguments.inits:
        for init in [init for init in inits if not _is_at_hand(init, plans[0].config.size)]:
            inits.remove(init)
            notes.append(f"Pretrained weights are left out: {init} could not be downloaded.")
            console.print(notes[-1], style="yellow", soft_wrap=True)
    cells = grid()
    plans = [cell.plan for cell in cells]
    workers.run_all(plans, console, capacity.jobs(plans, arguments.jobs))
    if not workers.is_first_worker():
        return 0

    finished = [cell for cell in cells if cell.plan.is_done]
    notes += [cell.plan.run.failure() for cell in cells if cell not in finished]
    names = list(dict.fromkeys(plan.config.data for plan in plans))
    name = ", ".join(names) if len(names) < 4 else f"{len(names)} data sets"
    chosen = {"init": inits != [*usual] and inits, "learner": arguments.learners}
    chosen |= {"subsets": arguments.subsets, "seeds": arguments.seeds}
    settings = _as_flags(chosen | changed(replace(options, scale=Options.scale, device=None)))
    # Each choice of runs has a folder of its own, so a quick study never replaces a long one.
    own = digest([plan.run.folder.name for plan in plans])[:6] if settings or data[1:] else ""
    summary = Report("summary", "The study", name, options.scale, [], notes, settings=settings)
    _conclude(finished, summary, out / file_stem("factors", name, options.scale, own), console)
    return int(finished != cells)


def _is_at_hand(init: str, size: int) -> bool:
    from cilref.backbones import pretrained, published

    try:
        if (parsed := Init.parse(init)).kind == "hub":
            pretrained.backbone(parsed.source, size)
    except published.Unavailable:
        return False
    return True


def _as_flags(settings: Mapping[str, Any]) -> str:
    lists = {name: v if isinstance(v, list) else [v] for name, v in settings.items() if v}
    return " ".join(" ".join([flag(name), *map(str, values)]) for name, values in lists.items())


def _conclude(cells: list[study.Cell], summary: Report, folder: Path, console: Console) -> None:
    """Write the table of runs, analyse both responses, and end with what explains each."""
    if runs := [study.row(cell) for cell in cells]:
        write_csv(folder / "runs.csv", [list(runs[0]), *(list(run.values()) for run in runs)])
        showing.say(console, f"Saved {folder / 'runs.csv'}")
    rows, explained = study.over_seeds(runs), []
    if len(rows) < len(runs):
        summary.notes.append("Seeds are averaged before the regression.")
    columns = {name: [row[name] for row in rows] for name in (*_MODEL, *_SCREENED)}
    varying = {name: column for name, column in columns.items() if len(set(column)) > 1}
    if constant := ", ".join(name for name in columns if name not in varying):
        summary.notes.append(f"These are the same in every run, so are not analysed: {constant}.")
    within = [name for name in _WITHIN if name in varying]
    factors = {name: varying.pop(name) for name in _MODEL if name in varying}
    for response in ("accuracy", "forgetting"):
        try:
            model = Regression(response, [row[response] for row in rows], factors, varying)
        except InputError as error:
            summary.notes.append(f"There is no regression of {response}: {error}.")
            continue
        found = _analyse(model, within, summary, folder / response, console)
        for name, term in found["terms"].items():
            alone = found["screening"][name]["r2"]
            explained.append([response, name, alone, term["eta2"], term["partial_eta2"]])
    headings = ["response", "factor", "R² alone", "η²", "partial η²"]
    table = Table(f"What explains each response, in {len(runs)} runs", headings, explained)
    showing.show(replace(summary, blocks=[table]), console, folder)


def _analyse(
    model: Regression, within: Sequence[str], about: Report, out: Path | None, console: Console
) -> dict[str, Any]:
    """Show the analysis, and save it in `out`. `about` gives the data, scale and settings."""
    found = model.findings(within)
    blocks: list[Any] = [*_tables(found), *_gain_matrices(found["gains"], "")]
    notes = [
        f"The additive model has R² {found['r2']:.4f}, adjusted {found['adj_r2']:.4f}, on "
        f"{found['n']} rows.",
        f"A gain is the row's level minus the column's. A * marks p < {ALPHA} after Bonferroni's "
        f"correction. Gains among more than {_WIDEST} levels are only in factors.json.",
    ]
    for factor, levels in found["within"].items():
        for level, inside in levels.items():
            blocks += _gain_matrices(inside.get("gains", {}), f" where {factor} is {level}")
            if "error" in inside:
                notes.append(f"There is no fit where {factor} is {level}: {inside['error']}.")
    title = f"What explains {found['response']}"
    report = replace(about, name="regression", title=title, blocks=blocks, notes=notes)
    showing.show(report, console, out)
    if out:
        write_json(out / "factors.json", found)
        showing.say(console, f"Saved {out / 'factors.json'}")
    if out and saving.can_plot():
        model.plot_diagnostics(f"{report.title} ({report.data})", out / "diagnostics.png")
        showing.say(console, f"Saved {out / 'diagnostics.png'}")
    return found


def _tables(found: dict[str, Any]) -> Iterator[Table]:
    def p(entry: dict[str, Any]) -> str | None:
        return None if entry["p"] is None else f"{entry['p']:.2g}"

    rows = [[name, s["r2"], s["adj_r2"], p(s)] for name, s in found["screening"].items()]
    yield Table("Each variable alone", ["variable", "R²", "adjusted R²", "p"], rows, style=".3f")
    models, terms = found["candidates"], found["terms"].items()
    rows = [[m["model"], m["r2"], m["adj_r2"], m["aic"] and round(m["aic"])] for m in models]
    yield Table("Candidate models", ["model", "R²", "adjusted R²", "AIC"], rows, style=".3f")
    rows = [[c["factor"], c["level"], c["value"], c["se"], p(c)] for c in found["coefficients"]]
    headings = ["factor", "level", "coefficient", "SE", "p"]
    yield Table("The additive model", headings, rows, style=".3f")
    rows = [[name, int(t["df"]), t["F"], t["eta2"], t["partial_eta2"], p(t)] for name, t in terms]
    yield Table("ANOVA, type II", ["factor", "df", "F", "η²", "partial η²", "p"], rows, style=".3f")


def _gain_matrices(gains: dict[str, list[dict[str, Any]]], where: str) -> Iterator[Table]:
    for factor, pairs in gains.items():
        levels = sorted({pair[key] for pair in pairs for key in ("level", "over")})
        if len(levels) > _WIDEST:
            continue
        rows, starred = [[level, *[None] * len(levels)] for level in levels], []
        for pair in pairs:
            i, j = levels.index(pair["level"]), levels.index(pair["over"])
            rows[i][j + 1], rows[j][i + 1] = pair["gain"], -pair["gain"]
            if pair["p_bonferroni"] is not None and pair["p_bonferroni"] < ALPHA:
                starred += [[i, j + 1], [j, i + 1]]
        if sum(map(len, levels)) > 40:  # too wide for headings, so the levels are numbered
            rows = [[f"({i}) {row[0]}", *row[1:]] for i, row in enumerate(rows, 1)]
            levels = [f"({i})" for i in range(1, len(levels) + 1)]
        title = f"Gains by {factor}{where}"
        yield Table(title, [factor, *levels], rows, style=".3g", starred=starred)
