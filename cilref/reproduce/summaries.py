"""From the runs of a table, a figure or the claims to its report."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cilref.commands import shell
from cilref.commands.options import Options
from cilref.measuring import readings
from cilref.reports import pool_charts
from cilref.reports.blocks import Chart, Report, Table
from cilref.reports.pool_charts import Blocks, Section
from cilref.reports.seed_pools import OPEN, Pool, seeds_note, table
from cilref.reproduce import paper_claims, stability
from cilref.reproduce.paper_claims import Part
from cilref.reproduce.stability import Columns
from cilref.reproduce.targets import Model, Request, claim_models, heading
from cilref.runs.naming import model_name, other_rulings
from cilref.runs.planning import Plan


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
        sections = _FIGURES[request.name]
        blocks = [b for w, own in found.items() for b in placed(sections, [*own.values()], w)]
        said = [f"The paper's claim: {request.target.claim}", seeds_note(blank.seeds)]
        filled = replace(blank, blocks=blocks, notes=said)
    closing = pool_charts.closing_notes(filled.blocks[: filled.printed], pools)
    return replace(filled, notes=[*filled.notes, *notes, *closing, *failures])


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
        config, own, run, results = plan.config, plan.options, plan.run, None
        other = (own.cross_entropy, own.batchnorm) != (options.cross_entropy, options.batchnorm)
        column = found.setdefault((config.backbone, own.split or ""), {})
        empty = Pool(model_name(config) + other_rulings(config), config, plan.probing, [], [])
        pool = column.setdefault(Model(config.learner, config.penalty, other), empty)
        if plan.is_done:
            results = run.scored()
        if results and plan.probing.probes:
            results = readings.with_other_way(run, readings.completed(run, results))
        pool.runs.append(run)
        pool.results.append(results)
    return found


def placed(sections: Iterable[Section], pools: Sequence[Pool], where: Sequence[str]) -> Blocks:
    """The sections' blocks, each with the column in its title."""
    for section in sections:
        for block in section(pools):
            yield replace(block, title=f"{block.title} ({', '.join(where)})")


def _claims(blank: Report, found: Columns, plans: Sequence[Plan], request: Request) -> Report:
    """A command prints only each column's verdicts. The tables and charts behind them are saved."""
    names = {plan.options.learner: plan.config.learner for plan in plans}  # FILE.py has no path
    judged, evidence = [], list[Table | Chart]()
    for where, column in found.items():
        parts, place = {}, ", ".join(where)
        for number, models in claim_models(request).items():
            named = (model._replace(learner=names[model.learner]) for model in models)
            own = {model: column[model] for model in named if model in column}
            parts[number] = paper_claims.CLAIMS[number].parts(own)
            title = f"Claim {number}, one ruling at a time ({place})"
            evidence.append(estimates(title, parts[number]))
            evidence += placed(_EVIDENCE[number], [*own.values()], where)
        evidence += placed([pool_charts.accuracies], [*column.values()], where)
        judged.append(verdicts(f"Verdicts, under our reading of the paper ({place})", parts))
    notes = [
        seeds_note(blank.seeds),
        "A reading is one way to settle what the paper leaves open. A claim holds if the 95% "
        "interval of each of its parts lies inside the claimed range. docs/rules.md has the rules.",
    ]
    if blank.scale != "paper":
        notes.append("A small network neither confirms nor refutes the paper at its own scale.")
    return replace(blank, blocks=[*judged, *evidence], notes=notes, printed=len(judged))


def verdicts(title: str, claims: Mapping[int, list[Part]]) -> Table:
    rows = []
    for number, parts in claims.items():
        claim, (_, ours) = paper_claims.CLAIMS[number], paper_claims.by_reading(parts)[0]
        rows.append([f"{number}. {claim.statement}", ours, claim.finding(parts)])
    return Table(title, ["the paper says", "verdict", "we found"], rows, "claims")


def estimates(title: str, parts: list[Part]) -> Table:
    """Under our reading, and under each that differs from it in one ruling."""
    names, rows = list(dict.fromkeys(part.name for part in parts)), list[list[Any]]()
    for about, own in paper_claims.by_subject(parts).items():
        for reading, verdict in paper_claims.by_reading(own):
            if len(changed := paper_claims.differences(reading, own[0].reading)) > 1:
                continue
            found = {part.name: part for part in own if part.reading == reading}
            values = [found[name].values if name in found else None for name in names]
            if verdict == OPEN and any(part.rounded for part in found.values()):
                verdict += " (rounding)"
            label = f"{changed[0]}: {reading[changed[0]]}" if changed else "ours"
            rows.append([about, label, _claimed(own[0]), *values, verdict])
    skip = 0 if any(part.about for part in parts) else 1
    headings = ["about", "reading", "claimed", *names, "verdict"][skip:]
    return table(title, headings, [row[skip:] for row in rows], "claims", ".3g")


def _claimed(part: Part) -> str:
    if math.isinf(part.most):
        return f"> {part.least:g}"
    return f"< {part.most:g}" if math.isinf(part.least) else f"{part.least:g} to {part.most:g}"


def strengths_both_ways(pools: Sequence[Pool]) -> Blocks:
    for others in ("visible", "masked"):
        for chart in pool_charts.strengths(
            [paper_claims.under(p, {"other cells": others}) for p in pools]
        ):
            yield replace(chart, title=f"{chart.title}, other cells {others}")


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
        pool_charts.really_lost,
        pool_charts.accuracies,
    ],
    **{f"figure {number}": [*_EQ_6, pool_charts.accuracies] for number in (3, 4, 6)},
    "figure 5": [pool_charts.strengths, pool_charts.accuracies],
    "figure 7": [pool_charts.more_learning, pool_charts.accuracies],
    "figure 8": [pool_charts.sparsity],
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
