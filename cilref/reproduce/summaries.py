"""From the runs of a table, a figure or the claims to its report."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cilref.commands import shell
from cilref.commands.options import Options
from cilref.measuring import readings
from cilref.reports import pool_charts
from cilref.reports.blocks import Chart, Report, Table
from cilref.reports.comparison import closing_notes
from cilref.reports.estimates import OPEN, table
from cilref.reports.pool import Pool
from cilref.reports.pool_charts import Blocks, Section
from cilref.reports.seed_pools import seeds_note
from cilref.reproduce import findings, paper_claims, stability
from cilref.reproduce.paper_claims import CLAIMS, Column
from cilref.reproduce.stability import Columns
from cilref.reproduce.targets import Model, Request, claim_models, heading
from cilref.reproduce.verdicts import Statistic, by_reading, by_subject, changes, verdict
from cilref.runs.naming import model_name, other_rulings
from cilref.runs.planning import Plan
from cilref.runs.results import Results


def report(request: Request, plans: Sequence[Plan], notes: list[str]) -> Report:
    found = columns(plans, request.options)
    blank = heading(request, plans)
    pools = [pool for column in found.values() for pool in column.values()]
    failures = [plan.run.failure() for plan in plans if not plan.is_done]
    if request.is_table:
        return _table(blank, found, plans, request, [*notes, *failures])
    if request.name == "claims":
        filled = _claims(blank, found, plans, request)
    else:
        filled = _figure(blank, found, request)
    closing = closing_notes(filled.blocks[: filled.printed], pools)
    return replace(filled, notes=[*filled.notes, *notes, *closing, *failures])


def _figure(blank: Report, found: Columns, request: Request) -> Report:
    blocks: list[Table | Chart] = []
    said = [f"The paper's claim: {request.target.claim}"]
    for where, column in found.items():
        blocks += placed(_FIGURES[request.name], [*column.values()], where)
        said += _verdicts_on_a_figure(request, column, ", ".join(where))
    return replace(blank, blocks=blocks, finding="\n".join(said), notes=[seeds_note(blank.seeds)])


def _verdicts_on_a_figure(request: Request, column: Column, place: str) -> Iterator[str]:
    """A claim's rule needs the paper's own models, and low, middle and high orders."""
    probing = next(iter(column.values())).probing
    if request.learners or probing.max_order or len(probing.patches) < 4:
        return
    for number in _CLAIMS_OF_FIGURES.get(request.name, []):
        statistics = list(CLAIMS[number].measure(column, {}))
        said = f"Claim {number} {findings.VERBS[verdict(statistics)]} here ({place})."
        yield f"{said} {findings.finding(number, statistics)}"


def _table(
    blank: Report, found: Columns, plans: Sequence[Plan], request: Request, notes: list[str]
) -> Report:
    """A command prints ΔFM, the models behind it and the finding. Each column's are saved too."""
    printed = [*_delta_fm(found, plans), stability.models(found)]
    sections = pool_charts.accuracies, pool_charts.parts_of_delta_fm, pool_charts.strengths
    trios = list(stability.trios(found))
    saved = [block for where, trio in trios for block in placed(sections, trio, where)]
    scored = [results for _, trio in trios for pool in trio for results in pool.results if results]
    noted = dict.fromkeys(note for results in scored for note in results.notes)
    about_data = [note for note in noted if note not in plans[0].notes]  # said at the start
    notes = [stability.TERMS, *about_data, *notes, "", stability.finding(found)]
    if request.name == "table 1" and any(trio.has_collapsed for _, trio in trios):
        asked = request.options
        same_data = Options(data=asked.data, scale=asked.scale, device=asked.device)
        notes.append("Table 2 tests learners that keep some accuracy, so FM is not at its limit:")
        notes.append(f"  {shell.command(['reproduce', '--table', '2', *same_data.flags()])}")
    return replace(blank, blocks=[*printed, *saved], notes=notes, printed=len(printed))


def _delta_fm(found: Columns, plans: Sequence[Plan]) -> list[Table]:
    """A table for each learner."""
    backbones = list(dict.fromkeys(plan.config.backbone for plan in plans))
    splits = [plan.options.split or "" for plan in plans]
    learners = dict.fromkeys(plan.config.learner for plan in plans)
    return [stability.delta_fm(found, learner, backbones, splits) for learner in learners]


def so_far(request: Request, plans: Sequence[Plan]) -> Report | None:
    """Table 1 or 2 while it fills in. Table 2's four tables leave out the paper's rows."""
    if not request.is_table:
        return None
    tables = _delta_fm(_ended(request, plans), plans)
    if len(tables) > 1:
        tables = [replace(t, rows=[row for row in t.rows if "ours" in row[0]]) for t in tables]
    return replace(heading(request, plans), blocks=[*tables])


def _ended(request: Request, plans: Sequence[Plan]) -> Columns:
    """A table's columns, with the seeds whose three models have all ended."""

    def trio(plan: Plan) -> tuple[object, ...]:
        return plan.config.backbone, plan.config.steps, plan.config.learner, plan.config.seed

    waiting = {trio(plan) for plan in plans if plan.run.status() not in ("finished", "failed")}
    return columns([plan for plan in plans if trio(plan) not in waiting], request.options)


def columns(plans: Sequence[Plan], options: Options) -> Columns:
    """`options` are the request's, against which a run under the other ruling is told apart."""
    found: Columns = {}
    for plan in plans:
        config = plan.config
        own = plan.options
        other = own.cross_entropy != options.cross_entropy or own.batchnorm != options.batchnorm
        column = found.setdefault((config.backbone, own.split or ""), {})
        empty = Pool(model_name(config) + other_rulings(config), config, plan.probing, [], [])
        pool = column.setdefault(Model(config.learner, config.penalty, other), empty)
        pool.runs.append(plan.run)
        pool.results.append(_results(plan))
    return found


def _results(plan: Plan) -> Results | None:
    if not plan.is_done:
        return None
    results = plan.run.scored()
    if not plan.probing.probes:
        return results
    return readings.with_other_way(plan.run, readings.completed(plan.run, results))


def placed(sections: Iterable[Section], pools: Sequence[Pool], where: Sequence[str]) -> Blocks:
    """The sections' blocks, each with the column in its title."""
    for section in sections:
        for block in section(pools):
            yield replace(block, title=f"{block.title} ({', '.join(where)})")


def _claims(blank: Report, found: Columns, plans: Sequence[Plan], request: Request) -> Report:
    """A command prints only each column's verdicts. The tables and charts behind them are saved."""
    names = {plan.options.learner: plan.config.learner for plan in plans}  # FILE.py has no path
    judged = []
    evidence: list[Table | Chart] = []
    said = []
    for where, column in found.items():
        place = ", ".join(where)
        claims = {}
        for number, models in claim_models(request).items():
            named = (model._replace(learner=names[model.learner]) for model in models)
            own = {model: column[model] for model in named if model in column}
            claims[number] = CLAIMS[number].statistics(own)
            title = f"Claim {number}, one ruling at a time ({place})"
            evidence.append(estimates(title, claims[number]))
            evidence += placed(_EVIDENCE[number], [*own.values()], where)
        evidence += placed([pool_charts.accuracies], [*column.values()], where)
        judged.append(verdicts(f"Verdicts, under our reading of the paper ({place})", claims))
        overview = findings.overview({number: _ours(each) for number, each in claims.items()})
        said.append(f"{place}: {overview}" if len(found) > 1 else overview)
    notes = [
        seeds_note(blank.seeds),
        "A reading is one way to settle what the paper leaves open. A claim holds if the 95% "
        "interval of each of its parts lies inside the claimed range. docs/rules.md has the rules.",
    ]
    if blank.scale != "paper":
        notes.append("A small network neither confirms nor refutes the paper at its own scale.")
    blocks = [*judged, *evidence]
    return replace(blank, finding="\n".join(said), blocks=blocks, notes=notes, printed=len(judged))


def verdicts(title: str, claims: Mapping[int, list[Statistic]]) -> Table:
    rows = []
    for number, statistics in claims.items():
        statement = f"{number}. {CLAIMS[number].statement}"
        rows.append([statement, _ours(statistics), findings.finding(number, statistics)])
    return Table(title, ["the paper says", "verdict", "we found"], rows, "claims")


def _ours(statistics: Sequence[Statistic]) -> str:
    """The verdict under our reading."""
    _, found = by_reading(statistics)[0]
    return found


def estimates(title: str, statistics: list[Statistic]) -> Table:
    """Under our reading, and under each that differs from it in one ruling."""
    names = list(dict.fromkeys(statistic.name for statistic in statistics))
    headings = ["reading", "claimed", *names, "verdict"]
    if not any(statistic.about for statistic in statistics):
        return table(title, headings, list(_rows(statistics, names)), "claims", ".3g")
    subjects = by_subject(statistics).items()
    rows = [[about, *row] for about, own in subjects for row in _rows(own, names)]
    return table(title, ["about", *headings], rows, "claims", ".3g")


def _rows(statistics: Sequence[Statistic], names: Sequence[str]) -> Iterator[list[Any]]:
    for reading, found in by_reading(statistics):
        changed = changes(statistics[0].reading, reading)
        if len(changed) > 1:
            continue
        own = {each.name: each for each in statistics if each.reading == reading}
        values = [own[name].values if name in own else None for name in names]
        if found == OPEN and any(each.rounded for each in own.values()):
            found += " (rounding)"
        label = "".join(f"{ruling}: {choice}" for ruling, choice in changed.items()) or "ours"
        yield [label, _claimed(statistics[0]), *values, found]


def _claimed(statistic: Statistic) -> str:
    least, most = statistic.least, statistic.most
    if math.isinf(most):
        return f"> {least:g}"
    return f"< {most:g}" if math.isinf(least) else f"{least:g} to {most:g}"


def strengths_both_ways(pools: Sequence[Pool]) -> Blocks:
    for others in ("visible", "masked"):
        read_so = [paper_claims.under(pool, {"other cells": others}) for pool in pools]
        for chart in pool_charts.strengths(read_so):
            yield replace(chart, title=f"Other cells {others}. {chart.title}")


def _parts_by_learner(pools: Sequence[Pool]) -> Blocks:
    for learner in dict.fromkeys(pool.config.learner for pool in pools):
        yield from pool_charts.parts_of_delta_fm([p for p in pools if p.config.learner == learner])


_EQ_6: list[Section] = [pool_charts.less_forgetting, pool_charts.smaller_share_forgotten]
_FIGURES: dict[str, Sequence[Section]] = {
    "figure 2": [
        pool_charts.forgotten_and_preserved,
        pool_charts.shares,
        pool_charts.beyond_chance,
        pool_charts.ratios,
        pool_charts.low_against_others,
        pool_charts.accuracies,
    ],
    **{f"figure {number}": [*_EQ_6, pool_charts.accuracies] for number in (3, 4, 6)},
    "figure 5": [pool_charts.strengths, pool_charts.accuracies],
    "figure 7": [pool_charts.more_learning, pool_charts.accuracies],
    "figure 8": [pool_charts.sparsity],
}
_CLAIMS_OF_FIGURES = {
    "figure 2": [2, 3],
    "figure 3": [4],
    "figure 4": [4],
    "figure 5": [6],
    "figure 7": [5],
    "figure 8": [1],
}
_EVIDENCE: dict[int, Sequence[Section]] = {
    1: [pool_charts.sparsity],
    2: [pool_charts.forgotten_and_preserved],
    3: [pool_charts.shares, pool_charts.beyond_chance],
    4: _EQ_6,
    5: [*_EQ_6, pool_charts.more_learning],
    6: [strengths_both_ways],
    7: [_parts_by_learner],
}
