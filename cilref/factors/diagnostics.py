"""The four diagnostic plots of a regression. This needs the `plots` and `factors` extras."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from statsmodels.graphics.gofplots import ProbPlot

from cilref.files import replacing
from cilref.reports.figures import STYLE


def save_diagnostics(rows: dict[str, np.ndarray], title: str, path: Path) -> None:
    """`rows` is `Regression.diagnostics()`."""
    r, name = rows["studentised"], "studentised residual"
    normal = ProbPlot(r[np.isfinite(r)])
    quantiles = normal.theoretical_quantiles
    panels = [
        ("Residuals", "fitted value", rows["fitted"], "residual", rows["residual"]),
        ("Normal Q-Q", "normal quantile", quantiles, name, normal.sample_quantiles),
        ("Scale and location", "fitted value", rows["fitted"], f"√|{name}|", abs(r) ** 0.5),
        ("Leverage", "leverage", rows["leverage"].round(12), name, r),
    ]
    with rc_context(STYLE):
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
        with replacing(path) as stream:
            figure.savefig(stream, format="png", dpi=110)
