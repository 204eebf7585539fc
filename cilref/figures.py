"""Reports as PNG. This needs the `plots` extra, and is imported only where that is installed."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from cilref._files import replacing
from cilref._report import Chart, Report, Table
from cilref.charts import _cell, _colour

_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name stays a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "font.size": 9,
}


def _save(report: Report, path: Path, picture: Any = None) -> None:
    """A panel for each block. `picture` is an image and its patches, and comes first."""
    panels = len(report.blocks) + (picture is not None)
    columns = min(panels, 2)
    rows = -(-panels // columns)
    with rc_context(_STYLE):
        figure = Figure(figsize=(7 * columns, 3.6 * rows + 0.5), layout="constrained")
        figure.suptitle(f"{report.title}\n{report.context}", fontweight="bold")
        axes = (figure.add_subplot(rows, columns, i + 1) for i in range(panels))
        if picture is not None:
            _picture(next(axes), *picture)
        for block, panel in zip(report.blocks, axes, strict=True):
            panel.set_title(block.title)
            _chart(panel, block) if isinstance(block, Chart) else _table(panel, block)
        with replacing(path) as stream:
            figure.savefig(stream, format="png", dpi=110)


def _chart(axes: Any, chart: Chart) -> None:
    width, drawn = 0.8 / len(chart.series), []
    for i, series in enumerate(chart.series.values()):
        values = np.array(series or [None], dtype=float)
        x = np.arange(1, len(values) + 1)
        if chart.axis == "rank":
            drawn += axes.plot(x, values, color=_colour(i))
        else:
            drawn.append(axes.bar(x - 0.4 + (i + 0.5) * width, values, width, color=_colour(i)))
            if series:
                axes.set_xticks(x)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set(xlabel=chart.axis, ylabel=chart.unit)
    axes.legend(drawn, list(chart.series), ncols=1 + len(drawn) // 4)


def _table(axes: Any, table: Table) -> None:
    axes.axis("off")
    cells = [
        table.columns,
        *([_cell(value, table.decimals) for value in row] for row in table.rows),
    ]
    height = min(0.09 * len(cells), 1)
    drawn = axes.table(cells, cellLoc="center", edges="horizontal", bbox=(0, 1 - height, 1, height))
    drawn.auto_set_font_size(False)
    drawn.set_fontsize(9 if len(cells) < 16 else 6)
    drawn.auto_set_column_width(range(len(table.columns)))
    for (row, _), cell in drawn.get_celld().items():
        cell.set_linewidth(0.3)
        cell.set_text_props(fontweight="normal" if row else "bold")


def _picture(axes: Any, image: np.ndarray, patches: dict[str, int]) -> None:
    axes.imshow(image, extent=(0, 8, 8, 0), interpolation="nearest")
    axes.set_axis_off()
    axes.set_title("The probe and its patches")
    for name, cell in patches.items():
        row, column = divmod(cell, 8)
        axes.add_patch(Rectangle((column, row), 1, 1, fill=False, edgecolor="white"))
        tag = {"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0}
        axes.text(column + 0.1, row + 0.1, name, color="white", va="top", bbox=tag)
