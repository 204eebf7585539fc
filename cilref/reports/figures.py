"""A report as one PNG, and a chart as a PDF. This needs the `plots` extra."""

import textwrap
from io import BytesIO
from itertools import cycle
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from cilref.data.storage import replacing
from cilref.reports import colours
from cilref.reports.blocks import UNRELIABLE, Chart, Report, Table
from cilref.runs.results import Values

STYLE: Any = {
    "text.parse_math": False,  # a $ in a name stays a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "font.size": 9,
}

_COLUMN_STYLE: Any = STYLE | {"font.size": 7, "axes.titlesize": 7}
_BELOW: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.24)}
_CHANCE_LINE: Any = {"linestyle": (0, (3, 2)), "linewidth": 0.7}
_AXES = {"order": "order (how many variables interact)", "rank": "rank (strongest first)"}
_QUANTITIES = {  # by topic, with a place for the unit
    "delta_forget": "less forgotten,\n{}",
    "delta_learn": "more learned,\n{}",
    "strength": "strength, {}",
    "sparsity": "strength, {}",
    "forgotten_share": "forgotten {}",
}
_Legend = dict[str, Any]  # each label, and what is drawn beside it


def save_all(report: Report, folder: Path, picture: Any = None) -> None:
    """The PNG, and a PDF for each chart. If a report prints just one chart, that is its PNG."""
    png = folder / f"{report.stem}.png"
    printed = [block for block in report.blocks[: report.printed] if isinstance(block, Chart)]
    if report.printed and len(printed) == 1:
        with replacing(png) as stream:
            stream.write(as_png(printed[0]))
    else:
        save(report, png, picture)
    for block, path in report.pieces(folder):
        if isinstance(block, Chart):
            save_alone(block, path.with_suffix(".pdf"), truetype=block in printed)


def save(report: Report, path: Path, picture: Any = None) -> None:
    """A panel for each block. `picture` is an image and its patches, and comes first."""
    panels: list[Any] = report.blocks if picture is None else [picture, *report.blocks]
    columns = min(len(panels), 2)
    rows = [panels[i : i + columns] for i in range(0, len(panels), columns)]
    heights = [max(map(_height, row)) for row in rows]
    said = [report.finding, *report.notes[:12]]
    notes = [line for note in said for line in textwrap.wrap(note, 115 * columns)]
    with rc_context(STYLE):
        size = 7.5 * columns, sum(heights) + 0.6 + 0.16 * len(notes)
        figure = Figure(figsize=size, layout="constrained")
        figure.supxlabel("\n".join(notes), x=0.01, ha="left", fontsize=8)
        context = textwrap.shorten(report.context, 160)
        figure.suptitle(f"{report.title}\n{context}", fontweight="bold")
        grid = figure.add_gridspec(len(rows), columns, height_ratios=heights)
        for i, panel in enumerate(panels):
            row, column = divmod(i, columns)
            _panel(figure.add_subplot(grid[row, column]), panel, heights[row])
        with replacing(path) as stream:
            figure.savefig(stream, format="png", dpi=min(110, 30000 / sum(heights)))


def save_alone(chart: Chart, path: Path, truetype: bool) -> None:
    """Publishers ask for TrueType fonts, but embedding one doubles the time that a chart takes."""
    style = _COLUMN_STYLE | {"pdf.fonttype": 42} if truetype else _COLUMN_STYLE
    with rc_context(style), replacing(path) as stream:
        alone(chart).savefig(stream, format="pdf", metadata={"CreationDate": None})


def as_png(chart: Chart) -> bytes:
    stream = BytesIO()
    with rc_context(_COLUMN_STYLE):
        alone(chart).savefig(stream, format="png", dpi=250)
    return stream.getvalue()


def alone(chart: Chart) -> Figure:
    """As wide as a column of a paper."""
    figure = Figure()
    drawn = _chart(figure.add_subplot(), chart, letters=52)
    legend = _legend(drawn, letters=62)
    figure.legend(**legend, loc="outside lower center", columnspacing=1.2, handletextpad=0.5)
    lines_below = ceil(len(drawn) / legend["ncols"]) + len(_remarks(chart))
    figure.set_size_inches(3.3, 2.4 + 0.13 * lines_below)
    ConstrainedLayoutEngine().execute(figure)  # or saving would draw it and embed its font twice
    return figure


def _height(panel: Any) -> float:
    """In inches."""
    return 0.6 + 0.25 * len(panel.rows) if isinstance(panel, Table) else 3.9


def _panel(axes: Any, panel: Any, height: float) -> None:
    if isinstance(panel, Chart):
        drawn = _chart(axes, panel, letters=90)
        axes.legend(**_legend(drawn, letters=120), **_BELOW)  # below, or a ◆ passes for data
    elif isinstance(panel, Table):
        _table(axes, panel, _height(panel) / height)
    else:
        image, patches = panel
        show_patches(axes, image, patches, "The probe and its variables")


def _chart(axes: Any, chart: Chart, letters: int) -> _Legend:
    """`letters` is how many fit across it."""
    if chart.whole:
        drawn = _stacked(axes, chart)
    elif chart.topic == "forgotten_share":
        drawn = _lines(axes, chart)
    elif chart.axis == "rank":
        drawn = _curves(axes, chart)
    else:
        drawn = _abreast(axes, chart)
    if chart.axis == "order":
        orders = range(1, chart.length + 1)
        axes.set_xticks(
            orders, [f"{m}\n~" if m in chart.rounded else m for m in orders], linespacing=0.6
        )
    _scale(axes, chart)
    axes.set_title(_wrapped(chart.title, letters), y=None if chart.whole else 1)
    axes.set_xlabel("\n".join([_AXES[chart.axis], *_remarks(chart)]))
    quantity = _QUANTITIES.get(chart.topic)
    axes.set_ylabel(quantity.format(chart.unit) if quantity else chart.unit)
    return drawn


def _wrapped(title: str, letters: int) -> str:
    """A long title gives its variables a line of their own."""
    lines = title.replace(", on ", ",\non ").splitlines() if len(title) > letters else [title]
    return "\n".join(textwrap.fill(line, letters) for line in lines)


def _remarks(chart: Chart) -> list[str]:
    remarks = {
        f"Error bars: {chart.spread_name}": chart.spread_name,
        f"~ {UNRELIABLE}": chart.rounded,
        chart.left_out.capitalize(): chart.unmeasured,
    }
    return [remark for remark, applies in remarks.items() if applies]


def _scale(axes: Any, chart: Chart) -> None:
    if chart.is_part_of_one:
        axes.set_ylim(0, 1)
    elif chart.is_logarithmic and any(chart.values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    else:
        axes.axhline(0, color="black", linewidth=0.6)


def _legend(drawn: _Legend, letters: int) -> dict[str, Any]:
    columns = max(1, letters // (7 + max(map(len, drawn))))
    return {"handles": [*drawn.values()], "labels": [*drawn], "ncols": columns}


def _abreast(axes: Any, chart: Chart) -> _Legend:
    width = 0.8 / len(chart.series)
    drawn = {}
    for i, (name, series) in enumerate(chart.series.items()):
        x = _places(chart) - 0.4 + (i + 0.5) * width
        drawn[name] = axes.bar(x, _array(series, chart), width, color=chart.colour(name))
        _error_bars(axes, x, chart, name, "black")
        drawn |= _marks(axes, x, chart.control_of(name), chart.chance_of(name))
    return drawn


def _lines(axes: Any, chart: Chart) -> _Legend:
    """The models stand a little apart, so that no error bar hides another."""
    step = min(0.6 / len(chart.series), 0.015 * chart.length)
    markers = cycle("os^vDP<>Xh")
    drawn = {}
    for i, (name, series) in enumerate(chart.series.items()):
        x = _places(chart) + (i - (len(chart.series) - 1) / 2) * step
        colour = chart.colour(name)
        style = {"marker": next(markers), "markersize": 2.5, "linewidth": 1, "clip_on": False}
        (drawn[name],) = axes.plot(x, _array(series, chart), color=colour, zorder=3, **style)
        _error_bars(axes, x, chart, name, colour)
        if name in chart.chances:
            tick = "_" if chart.length == 1 else ""  # a line of one point would not show
            level = _array(chart.chances[name], chart)
            axes.plot(x, level, marker=tick, color=colour, **_CHANCE_LINE)
    if chart.chances:
        drawn["by chance"] = Line2D([], [], color="black", **_CHANCE_LINE)
    axes.set_xlim(0.5, chart.length + 0.5)
    return drawn


def _curves(axes: Any, chart: Chart) -> _Legend:
    x = _places(chart)
    drawn = {}
    for name, series in chart.series.items():
        (drawn[name],) = axes.plot(x, _array(series, chart), color=chart.colour(name))
        axes.fill_between(x, *_spans(chart, name), color=chart.colour(name), alpha=0.3)
    return drawn


def _stacked(axes: Any, chart: Chart) -> _Legend:
    """Shares, with the strength that they are shares of along the top."""
    x = _places(chart)
    kept = _array(chart.series["preserved"], chart)
    drawn = {
        "preserved": axes.bar(x, kept, color=colours.PRESERVED),
        "forgotten": axes.bar(x, 1 - kept, bottom=kept, color=colours.FORGOTTEN, alpha=0.45),
    }
    _error_bars(axes, x, chart, "preserved", "black")
    shared = (1 - _array(chart.control, chart)).tolist() if chart.control else None
    drawn |= _marks(axes, x, shared, chart.chance)
    strengths = [f"{value:.2g}" for value in _array(chart.whole, chart)]
    top = axes.secondary_xaxis("top")
    top.set_xticks(x, strengths, rotation=60, fontsize="small")
    top.set_xlabel("strength per subset")
    return drawn


def _error_bars(axes: Any, x: np.ndarray, chart: Chart, name: str, colour: str) -> None:
    if chart.spread_name:
        axes.vlines(x, *_spans(chart, name), color=colour, linewidth=0.7)


def _marks(axes: Any, x: np.ndarray, control: Values | None, chance: Values | None) -> _Legend:
    style = {"color": "white", "edgecolor": "black", "linewidth": 0.7, "s": 12, "zorder": 3}
    drawn = {}
    if control:
        drawn["seed control"] = axes.scatter(x, np.array(control, float), marker="D", **style)
    if chance:
        drawn["chance level"] = axes.scatter(x, np.array(chance, float), marker="o", **style)
    return drawn


def _places(chart: Chart) -> np.ndarray:
    return np.arange(1, chart.length + 1)


def _spans(chart: Chart, name: str) -> np.ndarray:
    """The low and the high end at each place. -> [2, places]."""
    spans = [chart.span(name, place) or (None, None) for place in range(1, chart.length + 1)]
    return np.array(spans, dtype=float).reshape(-1, 2).T


def _array(values: Values | None, chart: Chart) -> np.ndarray:
    return np.array(values or [None] * chart.length, dtype=float)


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
        places = sorted(divmod(cell, 8) for cell in np.ravel(patch))
        for edge in _outline(places):
            axes.plot(edge[:2], edge[2:], color="white", linewidth=1)
        row, column = places[0]
        tag = {"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0}
        axes.text(column + 0.1, row + 0.1, name, color="white", va="top", bbox=tag)


def _outline(places: list[tuple[int, int]]) -> list[tuple[int, int, int, int]]:
    """The edges around these cells. One between two of them comes twice, and so drops out."""
    edges = set[tuple[int, int, int, int]]()
    for y, x in places:
        edges ^= {(x, x + 1, y + d, y + d) for d in (0, 1)}
        edges ^= {(x + d, x + d, y, y + 1) for d in (0, 1)}
    return sorted(edges)
