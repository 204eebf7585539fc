"""Rebuild the recorded tables and charts of the docs and the README. It needs no data.

    python docs/evidence/page.py [RUN…]

Each RUN folder is first recorded here, as its config.json and results.json without local paths.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from cilref.config import Config, Options  # noqa: E402
from cilref.reports import spread  # noqa: E402
from cilref.reports.report import ACCURACIES, Report, Table  # noqa: E402
from cilref.reports.terminal import table_texts  # noqa: E402
from cilref.reproduce import rules, summaries, targets, verdicts  # noqa: E402
from cilref.reproduce.pooling import Cell, Column  # noqa: E402
from cilref.runs import readings  # noqa: E402
from cilref.runs.naming import folder_name  # noqa: E402
from cilref.runs.store import Run, find_runs  # noqa: E402

PAGES = HERE.parent / "results.md", HERE.parent / "learners.md", HERE.parents[1] / "README.md"
SETS = {"long": (1, 2, 3, 6, 7), "learners": (4, 5), "recipe": ()}  # the verdicts that each gives
COUNTS = "Readings for/open/against"


def record(run: Run) -> None:
    saved, results = run.saved(), readings.completed(run, run.scored())
    if not (results.finished and results.readings):
        sys.exit(f"{run.folder} is not finished and measured")
    config = replace(saved.config, data="cifar100")
    options = replace(saved.options, data="cifar100")
    copy = Run(HERE / set_of(config) / folder_name(config))
    copy.save(replace(saved, config=config, options=options))
    copy.publish(replace(readings.with_other_way(run, results), data="cifar100"))
    file = copy.folder / "results.json"
    short = json.loads(file.read_bytes(), parse_float=lambda text: float(f"{float(text):.6g}"))
    file.write_text(json.dumps(short, separators=(",", ":")) + "\n")


def set_of(config: Config) -> str:
    return "recipe" if config.epochs is None else "long" if config.epochs == 40 else "learners"


def column(name: str) -> Column:
    found: Column = {}
    for run in sorted(find_runs(HERE / name), key=lambda run: run.saved().config.seed):
        config, probing = (saved := run.saved()).config, saved.probing
        ruling = "cross-entropy all" if config.cross_entropy == "all" else ""
        model = targets.Model(config.learner, config.penalty, bool(ruling))
        found.setdefault(model, Cell(config, probing, ruling=ruling)).add(run)
    return dict(sorted(found.items(), key=lambda item: (item[0] != targets.BASELINE, item[1].name)))


def paired(found: Column, claim: int) -> Column:
    """The claim's models on the seeds that they all have."""
    request = targets.Request(
        "claims", Options(), learners=("finetune",) * (claim == 7), claims=(claim,)
    )
    models = [m for m in targets.claim_models(request)[claim] if not (m.penalty and m.other_ruling)]
    seeds = set.intersection(*({r.config.seed for r in found[m].results} for m in models))
    kept = {m: [r for r in found[m].results if r.config.seed in seeds] for m in models}
    return {m: replace(found[m], results=kept[m], runs=[]) for m in models}


def tables() -> Iterator[tuple[str, Table]]:
    """By the name of their place in the pages."""
    columns, rows = {name: column(name) for name in SETS}, []
    for claim, stated in rules.CLAIMS.items():
        own = paired(next(columns[name] for name in SETS if claim in SETS[name]), claim)
        parts, cell = stated.parts(own), own[targets.BASELINE]
        basis = f"{cell.config.epochs} epochs, {len(cell.results)} seeds"
        whole, *halves = verdicts.verdicts("", {claim: parts}).rows
        rows.append([*whole, basis])
        if claim == 4:
            yield "claim 4", each_learner(parts, halves)
            continue
        rows += [["", *half[1:], ""] for half in halves]
        distinct = [part for part in parts if part.about != "about 6"]  # it has the same numbers
        table = verdicts.estimates("", distinct)
        if claim == 5:  # our reading, and shares: the other rulings alone change no verdict
            table = replace(table, rows=table.rows[:2])
        yield f"claim {claim}", table
    names = ["Claim", "The paper says", "Verdict", "Decided by", COUNTS]
    yield "verdicts", Table("", [*names, "Runs"], rows)
    yield "headlines", Table("", names[1:], [row[1:5] for row in rows])

    yield from recipe(columns["recipe"])

    for name in ("long", "learners"):
        cells = columns[name].values()
        scores = [[cell.name, *map(cell.number, ACCURACIES.values())] for cell in cells]
        yield f"{name} accuracy", spread.table("", ["Model", *ACCURACIES], scores, "")
    shares = []
    for cell in paired(columns["long"], 2).values():
        _, kept, chance = 100 * cell.parts("share")
        shares += [
            [cell.name, "preserved", *kept.T[:6]],
            ["", "beyond chance", *(kept - chance).T[:6]],
        ]
    names = ["Model", "% of the strength", "Order 1", *"23456"]
    yield "chance", replace(spread.table("", names, shares, ""), style=".1f")


def each_learner(parts: list[rules.Part], judged: list[list[str]]) -> Table:
    """Claim 4 under our reading, as an amount and as a share, and its verdict over all readings."""
    rows, ours = [], parts[0].reading
    for learner, row in zip(dict.fromkeys(part.about for part in parts), judged, strict=True):
        own = [part for part in parts if part.about == learner]
        amounts = [1000 * part.values for part in own if part.reading == ours]
        shares = [100 * part.values for part in own if part.reading == ours | {"measure": "share"}]
        rows.append([learner, *amounts, *shares, *row[2:]])
    names = ["ΔI_forget × 1000", "low − others", "As a share, %", "low − others, %"]
    table = spread.table("", ["Learner", *names, "Verdict", "Decided by", COUNTS], rows, "")
    return replace(table, style=".1f")


def recipe(found: Column) -> Iterator[tuple[str, Table]]:
    """The one run of PyCIL's whole recipe: its accuracy, and each part over all readings."""
    (first, kept), (_, second) = found[targets.BASELINE].results[0].accuracy
    names = ["Accuracy", "First step", "Second step", "First step, after the second"]
    yield "recipe accuracy", Table("", names, [["cilref", first, second, kept]], style=".3f")
    rows = []
    for claim in (1, 2, 3):
        parts = rules.CLAIMS[claim].parts(found)
        for name in dict.fromkeys(part.name for part in parts):
            values = [float(part.values[0]) for part in parts if part.name == name]
            rows.append([str(claim), name, values[0], min(values), max(values)])
    yield "recipe", Table("", ["Claim", "Part", "Our reading", "Least", "Most"], rows, style=".3g")


def rebuilt(page: Path, found: dict[str, Table]) -> str:
    """Its text, with each table between its two marks."""

    def fill(mark: re.Match[str]) -> str:
        table = found[mark[1]]
        rows = [table.columns, ["---"] * len(table.columns), *table_texts(table)]
        lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        return f"<!-- recorded: {mark[1]} -->\n{lines}<!-- end -->"

    return re.sub(
        r"<!-- recorded: (.*?) -->.*?<!-- end -->", fill, page.read_text("utf-8"), flags=re.S
    )


def draw() -> None:
    from cilref.reports import figures

    long, learners = column("long"), column("learners")
    sections = {
        "forgetting": summaries.shares({"40 epochs": paired(long, 2)}),
        "learners": summaries.less_forgetting({"30 epochs": paired(learners, 4)}),
        "penalty": verdicts.strengths_both_ways({"40 epochs": paired(long, 6)}),
    }
    for name, blocks in sections.items():
        report = Report(name, "Recorded runs", "CIFAR-100", "small", list(blocks))
        figures.save(report, HERE / f"{name}.png")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        record(Run(Path(folder)))
    found = dict(tables())
    for page in PAGES:
        page.write_text(rebuilt(page, found), "utf-8")
    draw()
