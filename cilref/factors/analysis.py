"""The regression analysis of a table of runs, as factors.json and as a report."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from cilref.config import InputError, defined
from cilref.factors.regression import ALPHA, Regression
from cilref.reports.report import Chart, Report, Table

_WIDEST = 16  # levels in a gain matrix that is drawn


def analysis(model: Regression, response: str, within: Sequence[str]) -> dict[str, Any]:
    """The content of factors.json."""
    rows = model.diagnostics()
    return {
        "response": response,
        **model.summary(),
        "screening": model.screening(),
        "candidates": model.candidates(),
        "coefficients": model.coefficients(),
        "terms": model.anova(),
        "gains": {factor: model.gains(factor) for factor in model.levels},
        "within": {
            f: {level: _inside(model, f, level) for level in model.levels_of(f)} for f in within
        },
        "diagnostics": {
            "max_leverage": rows["leverage"].max(),
            "max_cook": defined(np.nanmax(rows["cook"])),
            "max_abs_studentised": defined(np.nanmax(abs(rows["studentised"]))),
        },
    }


def report(found: dict[str, Any], data: str, scale: str) -> Report:
    blocks: list[Table | Chart] = [*_tables(found), *_matrices(found["gains"], "")]
    notes = [
        f"The additive model has R² {found['r2']:.4f}, adjusted {found['adj_r2']:.4f}, on "
        f"{found['n']} rows.",
        f"A gain is the row's level minus the column's; * is p < {ALPHA} after Bonferroni's "
        f"correction. Gains among more than {_WIDEST} levels are only in factors.json.",
    ]
    for factor, levels in found["within"].items():
        for level, inside in levels.items():
            blocks += _matrices(inside.get("gains", {}), f" where {factor} is {level}")
            if "error" in inside:
                notes.append(f"There is no fit where {factor} is {level}: {inside['error']}.")
    return Report("regression", f"What explains {found['response']}", data, scale, blocks, notes)


def _tables(found: dict[str, Any]) -> Iterator[Table]:
    table = partial(Table, style=".3f")
    rows = [[f, s["r2"], s["adj_r2"], _p(s["p"])] for f, s in found["screening"].items()]
    yield table("Each variable alone", ["variable", "R²", "adjusted R²", "p"], rows)
    models, coefficients, terms = found["candidates"], found["coefficients"], found["terms"].items()
    rows = [[m["model"], m["r2"], m["adj_r2"], m["aic"] and round(m["aic"])] for m in models]
    yield table("Candidate models", ["model", "R²", "adjusted R²", "AIC"], rows)
    rows = [[c["factor"], c["level"], c["value"], c["se"], _p(c["p"])] for c in coefficients]
    yield table("The additive model", ["factor", "level", "coefficient", "SE", "p"], rows)
    rows = [[f, int(t["df"]), t["F"], t["eta2"], t["partial_eta2"], _p(t["p"])] for f, t in terms]
    yield table("ANOVA, type II", ["factor", "df", "F", "η²", "partial η²", "p"], rows)


def _inside(model: Regression, factor: str, level: str) -> dict[str, Any]:
    try:
        part = model.within(factor, level)
    except InputError as error:
        return {"error": str(error)}
    return {**part.summary(), "gains": {name: part.gains(name) for name in part.levels}}


def _matrices(gains: dict[str, list[dict[str, Any]]], where: str) -> Iterator[Table]:
    for factor, pairs in gains.items():
        cells = {}
        for pair in pairs:
            star = "*" if pair["p_bonferroni"] is not None and pair["p_bonferroni"] < ALPHA else ""
            cells[pair["level"], pair["over"]] = f"{pair['gain']:.3g}{star}"
            cells[pair["over"], pair["level"]] = f"{-pair['gain']:.3g}{star}"
        if len(levels := sorted({level for level, _ in cells})) <= _WIDEST:
            rows = [[a, *(cells.get((a, b)) for b in levels)] for a in levels]
            if sum(map(len, levels)) > 40:  # too wide for headings, so the levels are numbered
                rows = [[f"({i}) {row[0]}", *row[1:]] for i, row in enumerate(rows, 1)]
                levels = [f"({i})" for i in range(1, len(levels) + 1)]
            yield Table(f"Gains by {factor}{where}", [factor, *levels], rows)


def _p(p: float | None) -> str | None:
    return None if p is None else f"{p:.2g}"
