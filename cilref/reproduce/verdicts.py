"""`reproduce --claims`: the verdicts, and the tables and charts behind them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from cilref.config import defined
from cilref.reports.report import Report, Table
from cilref.reproduce import rules, summaries
from cilref.reproduce.pooling import Columns
from cilref.reproduce.summaries import Blocks, Section
from cilref.reproduce.targets import Model, Request, claim_models
from cilref.runs.noise import interval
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
        "outside. A claim holds if all its parts do. docs/results.md has the rules.",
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
        details: list[list[Any]] = []
        overall: list[list[Any]] = []
        for number, models in claims.items():
            statement, statistics = rules.CLAIMS[number]
            parts = list(statistics({m: column[m] for m in models if m in column}))
            for ruling in dict.fromkeys(part.ruling for part in parts):
                own = [part for part in parts if part.ruling == ruling]
                label = f"{number}, {ruling}" if ruling else str(number)
                details += [[label, part.name, _claimed(part), *_estimate(part)] for part in own]
                held = sum(part.verdict() == rules.HOLDS for part in own)
                overall.append([label, statement, rules.verdict(own), f"{held} of {len(own)}"])
        names = ["claim", "part", "claimed", "estimate", "95% from", "to", "verdict"]
        yield Table(f"The parts of each claim: {where}", names, details, "claims", style=".3g")
        names = ["claim", "the paper says", "verdict", "parts hold"]
        yield Table(f"Verdicts: {where}", names, overall, "claims")


def _claimed(part: rules.Part) -> str:
    if math.isinf(part.most):
        return f"> {part.least:g}"
    return f"< {part.most:g}" if math.isinf(part.least) else f"{part.least:g} to {part.most:g}"


def _estimate(part: rules.Part) -> list[Any]:
    mean, half = interval(part.values)
    verdict = f"{part.verdict()} (rounding)" if part.rounded else part.verdict()
    return [*map(defined, (mean, mean - half, mean + half)), verdict]


def _strengths_both_ways(columns: Columns) -> Blocks:
    for where, column in columns.items():
        for others in ("visible", "masked"):
            cells = {model: cell.with_other_cells(others) for model, cell in column.items()}
            yield from summaries.strengths({f"{where}, other cells {others}": cells})


_EVIDENCE: dict[int, list[Section]] = {
    1: [summaries.sparsity],
    2: [summaries.forgetting],
    3: [partial(summaries.forgetting, view="share")],
    4: [summaries.less_forgetting],
    5: [summaries.less_forgetting, summaries.more_learning],
    6: [_strengths_both_ways],
    7: [summaries.delta_fm_parts],
}
