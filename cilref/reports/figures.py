"""A report as one PNG, and a chart as a PDF. This needs the `plots` extra."""

import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from cilref.data.storage import replacing
from cilref.reports.blocks import UNRELIABLE, Chart, Report, Table
from cilref.reports.terminal import series_colour
from cilref.runs.results import Values

STYLE: Any = {
    "text.parse_math": False,  # a $ in a name stays a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "font.size": 9,
}

_ERRORS = {"fmt": "none", "color": "black", "linewidth": 0.7}
_BELOW: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.24)}
_QUANTITIES = {"delta_forget": "ΔI_forget, ", "delta_learn": "ΔI_learn, ", "strength": "|I(S)|, "}


def save_all(report: Report, folder: Path, picture: Any = None) -> None:
    """The PNG, and a PDF for each chart, numbered by its place in the report."""
    save(report, folder / f"{report.stem}.png", picture)
    for stale in (pieces := folder / report.stem).glob("[0-9]*-chart.pdf"):
        stale.unlink()
    for number, block in enumerate(report.blocks, 1):
        if isinstance(block, Chart):
            save_alone(block, pieces / f"{number}-chart.pdf")


def save(report: Report, path: Path, picture: Any = None) -> None:
    """A panel for each block. `picture` is an image and its patches, and comes first."""
    panels: list[Any] = report.blocks if picture is None else [picture, *report.blocks]
    columns = min(len(panels), 2)
    rows = [panels[i : i + columns] for i in range(0, len(panels), columns)]
    heights = [max(map(_height, row)) for row in rows]
    notes = [line for note in report.notes[:12] for line in textwrap.wrap(note, 115 * columns)]
    with rc_context(STYLE):
        size = 7.5 * columns, sum(heights) + 0.6 + 0.16 * len(notes)
        figure = Figure(figsize=size, layout="constrained")
        figure.supxlabel("\n".join(notes), x=0.01, ha="left", fontsize=8)
        figure.suptitle(
            f"{report.title}\n{textwrap.shorten(report.context, 160)}", fontweight="bold"
        )
        grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
        for i, panel in enumerate(panels):
            axes = figure.add_subplot(grid[divmod(i, columns)])
            if isinstance(panel, Chart):
                drawn = _chart(axes, panel)  # its legend goes below, or a ◆ passes for data
                axes.legend(**_legend(drawn, 120), **_BELOW)
            elif isinstance(panel, Table):
                _table(axes, panel, _height(panel) / heights[i // columns])
            else:
                show_patches(axes, panel[0], panel[1], "The probe and its patches")
        with replacing(path) as stream:
            figure.savefig(stream, format="png", dpi=min(110, 30000 / sum(heights)))


def save_alone(chart: Chart, path: Path) -> None:
    """As wide as a column of a paper, with no title: the caption is its author's to write."""
    with rc_context(STYLE | {"font.size": 7, "pdf.fonttype": 42}):
        figure = Figure(figsize=(3.3, 2.5), layout="constrained")
        drawn = _chart(figure.add_subplot(), replace(chart, title=""))
        figure.legend(**_legend(drawn, 55), loc="outside lower center")
        with replacing(path) as stream:
            figure.savefig(stream, format="pdf", metadata={"CreationDate": None})


def _height(panel: Any) -> float:
    """In inches."""
    return 0.6 + 0.25 * len(panel.rows) if isinstance(panel, Table) else 3.9


def _chart(axes: Any, chart: Chart) -> dict[str, Any]:
    """-> what the legend lists."""
    drawn = _stacked(axes, chart) if chart.whole else _abreast(axes, chart)
    orders = range(1, max(len(series or ()) for series in chart.series.values()) + 1)
    if chart.axis == "order":
        axes.set_xticks(orders, [f"{m}\n~" if m in chart.rounded else m for m in orders])
    if chart.is_logarithmic and any(any(series or ()) for series in chart.series.values()):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.axhline(0, color="black", linewidth=0.6)
    marks = f"~ {UNRELIABLE}" if chart.rounded else "", chart.left_out
    label = "\n".join([chart.axis, *filter(None, marks)])
    quantity = _QUANTITIES.get(chart.topic, "") + chart.unit
    axes.set(title=chart.title, xlabel=label, ylabel=quantity)
    return drawn


def _legend(drawn: dict[str, Any], letters: int) -> dict[str, Any]:
    """`letters` is how many fit across it."""
    columns = max(1, letters // (7 + max(map(len, drawn))))
    return {"handles": [*drawn.values()], "labels": [*drawn], "ncols": columns}


def _abreast(axes: Any, chart: Chart) -> dict[str, Any]:
    width, drawn = 0.8 / len(chart.series), {}
    for i, (name, series) in enumerate(chart.series.items()):
        values, errors = _array(series), _array(chart.errors.get(name))
        x, colour = np.arange(1, len(values) + 1), series_colour(i)
        if chart.axis == "rank":
            (drawn[name],) = axes.plot(x, values, color=colour)
            axes.fill_between(x, values - errors, values + errors, color=colour, alpha=0.3)
            continue
        x = x - 0.4 + (i + 0.5) * width
        drawn[name] = axes.bar(x, values, width, color=colour)
        axes.errorbar(x, values, errors, **_ERRORS)
        if level := chart.level(i):
            drawn |= _level(axes, x, _array(level), i)
    return drawn


def _stacked(axes: Any, chart: Chart) -> dict[str, Any]:
    """Shares, with the strength that they are shares of along the top."""
    whole, kept = _array(chart.whole), _array(chart.series["preserved"])
    x = np.arange(1, len(whole) + 1)
    drawn = {
        "preserved": axes.bar(x, kept, color=series_colour(1)),
        "forgotten": axes.bar(x, 1 - kept, bottom=kept, color=series_colour(0), alpha=0.45),
    }
    errors = _array(chart.errors.get("preserved"))
    axes.errorbar(x, np.broadcast_to(kept, x.shape), errors, **_ERRORS)  # undefined is one NaN
    for i, level in enumerate([1 - _array(chart.control), _array(chart.chance)]):
        if chart.level(i):
            drawn |= _level(axes, x, level, i)
    top = axes.secondary_xaxis("top")
    top.set_xticks(x, [f"{value:.2g}" for value in whole], rotation=60, fontsize="small")
    top.set_xlabel("strength per subset")
    axes.set_ylim(0, 1)
    return drawn


def _level(axes: Any, x: np.ndarray, values: np.ndarray, series: int) -> dict[str, Any]:
    key, marker = [("seed control", "D"), ("chance level", "o")][series]
    style = {"color": "white", "edgecolor": "black", "linewidth": 0.7, "s": 12, "zorder": 3}
    return {key: axes.scatter(x, values, marker=marker, **style)}


def _array(values: Values | None) -> np.ndarray:
    return np.array(values or [None], dtype=float)


def _table(axes: Any, table: Table, height: float) -> None:
    """`height` is its share of the panel's."""
    axes.set_title(table.title)
    axes.axis("off")
    cells = [table.columns, *table.texts()]
    drawn = axes.table(cells, cellLoc="center", edges="horizontal", bbox=(0, 1 - height, 1, height))
    letters = sum(2 + max(map(len, column)) for column in zip(*cells, strict=True))
    drawn.auto_set_font_size(False)
    drawn.set_fontsize(min(9, 850 / letters))
    drawn.auto_set_column_width(range(len(table.columns)))
    for (row, _), cell in drawn.get_celld().items():
        cell.set_linewidth(0.3)
        cell.set_text_props(fontweight="normal" if row else "bold")


def show_patches(axes: Any, image: np.ndarray, patches: dict[str, Any], title: str) -> None:
    """The image, with each patch outlined and named. A patch is a cell, or a list of cells."""
    aspect = image.shape[0] / image.shape[1]
    axes.imshow(image, extent=(0, 8, 8, 0), interpolation="nearest", aspect=aspect)
    axes.set(title=title, xlim=(0, 8), ylim=(8, 0))
    axes.set_axis_off()
    for name, patch in patches.items():
        places, outline = sorted(divmod(cell, 8) for cell in np.ravel(patch)), set[Any]()
        for y, x in places:  # an edge between two of its cells comes twice, and so drops out
            outline ^= {(x, x + 1, y + d, y + d) for d in (0, 1)}
            outline ^= {(x + d, x + d, y, y + 1) for d in (0, 1)}
        for edge in sorted(outline):
            axes.plot(edge[:2], edge[2:], color="white", linewidth=1)
        row, column = places[0]
        tag = {"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0}
        axes.text(column + 0.1, row + 0.1, name, color="white", va="top", bbox=tag)
