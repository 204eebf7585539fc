"""A regression as a report, as factors.json, and as the plots of its diagnostics."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from statsmodels.graphics.gofplots import ProbPlot

from cilref.commands import showing
from cilref.data.storage import replacing, write_json
from cilref.factors.regression import ALPHA, Regression
from cilref.reports import saving
from cilref.reports.blocks import Report, Table

_WIDEST = 16  # levels in a matrix of gains that is shown
_Json = dict[str, Any]


def show(
    model: Regression, within: Sequence[str], about: Report, out: Path | None, console: Console
) -> _Json:
    """Show the findings, save them in `out`, and return them.

    `about` gives the report its data, scale and settings.
    """
    found = model.findings(within)
    report = _report(found, about)
    showing.show(report, console, out)
    if out:
        write_json(out / "factors.json", found)
        showing.say(console, f"Saved {out / 'factors.json'}")
    if out and saving.can_plot():
        _plot_diagnostics(model, f"{report.title} ({report.data})", out / "diagnostics.png")
        showing.say(console, f"Saved {out / 'diagnostics.png'}")
    return found


def _report(found: _Json, about: Report) -> Report:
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
    return replace(about, name="regression", title=title, blocks=blocks, notes=notes)


def _tables(found: _Json) -> Iterator[Table]:
    rows = [[name, s["r2"], s["adj_r2"], _p(s)] for name, s in found["screening"].items()]
    yield Table("Each variable alone", ["variable", "R²", "adjusted R²", "p"], rows, style=".3f")

    rows = [[m["model"], m["r2"], m["adj_r2"], _aic(m)] for m in found["candidates"]]
    yield Table("Candidate models", ["model", "R²", "adjusted R²", "AIC"], rows, style=".3f")

    rows = [[c["factor"], c["level"], c["value"], c["se"], _p(c)] for c in found["coefficients"]]
    headings = ["factor", "level", "coefficient", "SE", "p"]
    yield Table("The additive model", headings, rows, style=".3f")

    terms = found["terms"].items()
    rows = [[name, int(t["df"]), t["F"], t["eta2"], t["partial_eta2"], _p(t)] for name, t in terms]
    yield Table("ANOVA, type II", ["factor", "df", "F", "η²", "partial η²", "p"], rows, style=".3f")


def _p(entry: _Json) -> str | None:
    return None if entry["p"] is None else f"{entry['p']:.2g}"


def _aic(model: _Json) -> int | None:
    return None if model["aic"] is None else round(model["aic"])


def _gain_matrices(gains: dict[str, list[_Json]], where: str) -> Iterator[Table]:
    for factor, pairs in gains.items():
        levels = sorted({pair[key] for pair in pairs for key in ("level", "over")})
        if len(levels) <= _WIDEST:
            yield _gain_matrix(f"Gains by {factor}{where}", factor, levels, pairs)


def _gain_matrix(title: str, factor: str, levels: list[str], pairs: list[_Json]) -> Table:
    """Column 0 names the row's level, so level j has column j + 1."""
    rows: list[list[Any]] = [[level, *[None] * len(levels)] for level in levels]
    starred = []
    for pair in pairs:
        i = levels.index(pair["level"])
        j = levels.index(pair["over"])
        rows[i][j + 1] = pair["gain"]
        rows[j][i + 1] = -pair["gain"]
        if pair["p_bonferroni"] is not None and pair["p_bonferroni"] < ALPHA:
            starred += [[i, j + 1], [j, i + 1]]
    headings = levels
    if sum(map(len, levels)) > 40:  # too wide for headings, so the levels are numbered
        rows = [[f"({i}) {row[0]}", *row[1:]] for i, row in enumerate(rows, 1)]
        headings = [f"({i})" for i in range(1, len(levels) + 1)]
    return Table(title, [factor, *headings], rows, style=".3g", starred=starred)


def _plot_diagnostics(model: Regression, title: str, path: Path) -> None:
    """The four usual plots of a regression, as a PNG. This needs the `plots` extra."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from cilref.reports.figures import STYLE

    rows = model.diagnostics()
    name = "studentised residual"
    r = rows["studentised"]
    fitted = model.fit.fittedvalues
    qq = ProbPlot(r[np.isfinite(r)])
    panels = [
        ("Residuals", "fitted value", fitted, "residual", model.fit.resid),
        ("Normal Q-Q", "normal quantile", qq.theoretical_quantiles, name, qq.sample_quantiles),
        ("Scale and location", "fitted value", fitted, f"√|{name}|", abs(r) ** 0.5),
        ("Leverage", "leverage", rows["leverage"].round(12), name, r),
    ]
    with rc_context(STYLE), replacing(path) as stream:
        figure = Figure(figsize=(10, 7.5), layout="constrained")
        figure.suptitle(title, fontweight="bold")
        axes = figure.subplots(2, 2).ravel()
        for panel, (heading, across, x, up, y) in zip(axes, panels, strict=True):
            dots = panel.scatter(x, y, s=6, c=rows["cook"] if panel is axes[3] else None)
            panel.set(title=heading, xlabel=across, ylabel=up)
        axes[0].axhline(0, color="black", linewidth=0.6)
        axes[1].axline((0, 0), slope=1, color="black", linewidth=0.6)
        axes[3].locator_params(axis="x", nbins=5)
        figure.colorbar(dots, label="Cook's distance")
        figure.savefig(stream, format="png", dpi=110)
