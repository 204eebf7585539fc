"""`reproduce --claims`: the verdicts, and the tables and charts behind them."""

import math
from collections.abc import Sequence
from typing import Any

from cilref.config import defined
from cilref.reports.report import Report, Table
from cilref.reproduce import rules, summaries
from cilref.reproduce.pooling import Column, Columns
from cilref.reproduce.summaries import Blocks
from cilref.reproduce.targets import BASELINE, Model, Request, claim_models
from cilref.runs.noise import interval
from cilref.runs.planning import Plan


def report(request: Request, plans: Sequence[Plan], notes: list[str]) -> Report:
    def summary(columns: Columns) -> Blocks:
        needed = {
            where: {
                number: {m: column[m] for m in _named(models, plans) if m in column}
                for number, models in claim_models(request).items()
            }
            for where, column in columns.items()
        }
        for where, claims in needed.items():
            for number, column in claims.items():
                yield from _evidence(number, column, where)
        yield from summaries.accuracies(columns)
        for where, claims in needed.items():
            yield from _verdicts(claims, ", ".join(where))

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
    return summaries.report(request, plans, notes, summary)


def _named(models: list[Model], plans: Sequence[Plan]) -> list[Model]:
    """A user's own learner goes by its file's name, without the path."""
    names = {plan.options.learner: plan.config.learner for plan in plans}
    return [model._replace(learner=names[model.learner]) for model in models]


def _verdicts(claims: dict[int, Column], where: str) -> Blocks:
    details: list[list[Any]] = []
    overall: list[list[Any]] = []
    for number, column in claims.items():
        statement, statistics = rules.CLAIMS[number]
        parts = list(statistics(column))
        for repeat in dict.fromkeys(part.repeat for part in parts):
            own = [part for part in parts if part.repeat == repeat]
            label = f"{number}, {repeat}" if repeat else str(number)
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


def _evidence(number: int, column: Column, where: tuple[str, str]) -> Blocks:
    if number == 1:
        yield from summaries.sparsity({where: column})
    elif number == 2:
        yield from (summaries.forgetting_chart(c, where, model=m) for m, c in column.items())
    elif number == 3:
        yield summaries.forgetting_chart(column[BASELINE], where, "share")
    elif number == 4:
        yield summaries.less_forgotten_chart(column, where)
    elif number == 5:
        yield summaries.less_forgotten_chart(column, where)
        yield summaries.more_learned_chart(column, where)
    elif number == 6:
        for others in ("visible", "masked"):
            cells = [cell.with_other_cells(others) for cell in column.values()]
            yield summaries.strength_chart(cells, f"{', '.join(where)}, other cells {others}")
    else:
        yield from summaries.delta_fm_parts({where: column})
