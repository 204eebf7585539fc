"""`reproduce --claims`: the verdicts, and the tables and charts behind them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cilref.reports.report import Report, Table
from cilref.reports.spread import table
from cilref.reproduce import rules, summaries
from cilref.reproduce.pooling import Columns
from cilref.reproduce.summaries import Blocks, Section
from cilref.reproduce.targets import Model, Request, claim_models
from cilref.runs.planning import Plan


def report(request: Request, plans: Sequence[Plan], notes: list[str]) -> Report:
    # A user's own learner goes by its file's name, without the path.
    names = {plan.options.learner: plan.config.learner for plan in plans}
    claims = {
        number: [model._replace(learner=names[model.learner]) for model in models]
        for number, models in claim_models(request).items()
    }
    notes = [
        "A part holds if its interval lies inside the claimed range, and does not if it lies "
        "outside. A claim holds if all its parts do, under every reading of the paper. "
        "docs/rules.md has the rules.",
        *notes,
    ]
    if request.options.scale != "paper":
        notes.append(
            "A small network neither confirms nor refutes the paper at its own scale. "
            "--scale paper would."
        )
    sections = partial(_evidence, claims), summaries.accuracies, partial(_verdicts, claims)
    return summaries.report(request, plans, notes, sections)


def _evidence(claims: dict[int, list[Model]], columns: Columns) -> Blocks:
    for where, column in columns.items():
        for number, models in claims.items():
            for section in _EVIDENCE[number]:
                yield from section({where: {m: column[m] for m in models if m in column}})


def _verdicts(claims: dict[int, list[Model]], columns: Columns) -> Blocks:
    for where, column in columns.items():
        parts = {
            number: rules.CLAIMS[number].parts({m: column[m] for m in models if m in column})
            for number, models in claims.items()
        }
        for number, own in parts.items():
            yield estimates(f"Claim {number}, one ruling at a time: {where}", own)
        yield verdicts(f"Verdicts, over every reading: {where}", parts)


def estimates(title: str, parts: list[rules.Part]) -> Table:
    """Under our reading, and under each that differs from it in one ruling."""
    names, rows = list(dict.fromkeys(part.name for part in parts)), list[list[Any]]()
    for about, own in _by_subject(parts).items():
        for reading, verdict in rules.by_reading(own):
            if len(changed := rules.differences(reading, own[0].reading)) > 1:
                continue
            found = {part.name: part for part in own if part.reading == reading}
            values = [found[name].values if name in found else None for name in names]
            if verdict == rules.OPEN and any(part.rounded for part in found.values()):
                verdict += " (rounding)"
            label = f"{changed[0]}: {reading[changed[0]]}" if changed else "ours"
            rows.append([about, label, _claimed(own[0]), *values, verdict])
    skip = 0 if any(part.about for part in parts) else 1
    columns = ["about", "reading", "claimed", *names, "verdict"][skip:]
    return replace(table(title, columns, [row[skip:] for row in rows], "claims"), style=".3g")


def verdicts(title: str, claims: dict[int, list[rules.Part]]) -> Table:
    rows = []
    for number, parts in claims.items():
        subjects = _by_subject(parts)
        lines = {rules.CLAIMS[number].statement: parts}
        if len(subjects) > 1:
            lines |= {f"… {about}": own for about, own in subjects.items()}
        for says, own in lines.items():
            each = [verdict for _, verdict in rules.by_reading(own)]
            counts = [str(each.count(kind)) for kind in (rules.HOLDS, rules.OPEN, rules.FAILS)]
            decided = ", ".join(rules.deciding(own))
            rows.append([str(number), says, rules.verdict(own), decided, "/".join(counts)])
    names = ["claim", "the paper says", "verdict", "decided by", "readings for/open/against"]
    return Table(title, names, rows, "claims")


def _by_subject(parts: list[rules.Part]) -> dict[str, list[rules.Part]]:
    subjects: dict[str, list[rules.Part]] = {}
    for part in parts:
        subjects.setdefault(part.about, []).append(part)
    return subjects


def _claimed(part: rules.Part) -> str:
    if math.isinf(part.most):
        return f"> {part.least:g}"
    return f"< {part.most:g}" if math.isinf(part.least) else f"{part.least:g} to {part.most:g}"


def strengths_both_ways(columns: Columns) -> Blocks:
    for where, column in columns.items():
        for others in ("visible", "masked"):
            cells = {model: cell.under({"other cells": others}) for model, cell in column.items()}
            yield from summaries.strengths({f"{where}, other cells {others}": cells})


_EVIDENCE: dict[int, list[Section]] = {
    1: [summaries.sparsity],
    2: [summaries.forgetting],
    3: [summaries.shares, summaries.beyond_chance],
    4: [summaries.less_forgetting],
    5: [summaries.less_forgetting, summaries.more_learning],
    6: [strengths_both_ways],
    7: [summaries.delta_fm_parts],
}
