"""Tables and charts in the terminal, drawn with Rich. Every chart reads without colour."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil, floor, log10

from rich.box import SIMPLE_HEAD
from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from cilref.reports.blocks import UNRELIABLE, Chart, Report, Table, cell_text
from cilref.runs.results import VIEWS, Results

# Mid-tones, which show on light and on dark. The first two are the paper's blue and orange.
_COLOURS = ("#3b8fd4", "#d9801f", "#3fa45b", "#b867c9", "#d9574e", "#2aa5a5", "#9a9226", "#888888")
_EIGHTHS = " ▏▎▍▌▋▊▉"
_NARROWEST = 19  # cells for one series
_UNDEFINED = "This is undefined. It needs two steps, probes, a normaliser above 0, and no failure."


def draw_report(report: Report) -> RenderableType:
    parts: list[RenderableType] = [Text(f"{report.title} ({report.context})", "bold")]
    for block in report.blocks[: report.printed]:
        parts += [Text(), Text(block.title, "bold"), draw_block(block)]
    return Group(*parts, *map(Text, ["", *report.notes] if report.notes else []))


def draw_block(block: Table | Chart) -> RenderableType:
    return Bars(block) if isinstance(block, Chart) else _Grid(block)


@dataclass
class _Grid:
    """A table. Where it would not fit, each interval goes under its value."""

    table: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RichTable]:
        table, rows = self.table, self.table.texts()
        width = sum(2 + max(map(cell_len, column)) for column in zip(*rows, strict=True)) - 2
        if width > options.max_width:
            rows = [
                [c if table.is_text(j) else c.replace(" ±", "\n±") for j, c in enumerate(row)]
                for row in rows
            ]
        grid = RichTable(box=SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for j, name in enumerate(table.columns):
            side: JustifyMethod = "left" if table.is_text(j) else "right"
            grid.add_column(Text(name), justify=side, overflow="fold")
        for row in rows:
            grid.add_row(*map(Text, row))
        yield grid


@dataclass
class Bars:
    """A line for each order, and the series side by side on one scale, as many as fit."""

    chart: Chart

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        chart = self.chart
        values = [v for series in chart.series.values() for v in series or () if v is not None]
        if not values:
            yield Text(_UNDEFINED)
            return
        if chart.whole:
            yield from _stacked(chart, options.max_width)
            return
        levels = (chart.control or []) + (chart.chance or [])
        scale = min(*values, 0), max(*values, *filter(None, levels), 0)
        if chart.is_logarithmic and scale[1] > 0:
            scale = 10 ** floor(log10(min(filter(None, values))) - 0.1), scale[1]
        length = max(len(series or ()) for series in chart.series.values())
        ranks = sorted({*(2**i for i in range(length.bit_length())), length})
        lines = ranks if chart.axis == "rank" else range(1, length + 1)
        names = list(enumerate(chart.series))
        narrowest = _NARROWEST + (6 if scale[0] < 0 else 0) + (9 if chart.errors else 0)
        narrowest = max(narrowest, *(min(len(name) + 2, 40) for name in chart.series))
        rounds = ceil(len(names) / max((options.max_width - 5) // narrowest, 1))
        abreast = ceil(len(names) / rounds)
        width = (options.max_width - 5) // abreast
        for first in range(0, len(names), abreast):
            group = names[first : first + abreast]
            heads = [(" " + _fit(name, width - 1), f"bold {series_colour(i)}") for i, name in group]
            yield Text.assemble((f"{chart.axis:>5}", "dim"), *heads)
            for line in lines:
                cells = [self._entry(i, name, line, scale, width) for i, name in group]
                yield Text.assemble((chart.label(line).rjust(5), "dim"), *cells)
        span = f"scale {scale[0]:.3g} to {scale[1]:.3g}"
        yield Text(f"{f'log {span}' if scale[0] > 0 else f'{span}, │ is 0'}; {chart.unit}", "dim")
        yield from _keys(chart)

    def _entry(self, i: int, name: str, line: int, scale: tuple[float, float], width: int) -> Text:
        """The number, its interval, and its bar."""
        chart = self.chart
        lists = chart.series[name], chart.errors.get(name), chart.level(i)
        value, error, level = (values[line - 1] if values else None for values in lists)
        text = partial(cell_text, style=".1%") if chart.unit == VIEWS["share"] else _number
        number = f" {text(value):>{8 if scale[0] < 0 else 7}} "
        if chart.errors:
            number += f"±{text(error):<7} "
        if scale[0] > 0:
            value, scale = log10((value or scale[0]) / scale[0]), (0, log10(scale[1] / scale[0]))
        return Text(number) + bar(value or 0, level, scale, max(width - len(number) - 1, 2), i)


def _stacked(chart: Chart, width: int) -> Iterator[Text]:
    """Each order's strength as one bar of full length, so that the weakest read as well."""
    shares, errors = chart.series["preserved"], chart.errors.get("preserved")
    head = "order   |I_k| " + "kept".rjust(9 if errors else 5) + " chance "
    room = min(max(width - len(head), 4), 60)
    key = ("█preserved " if room > 20 else "█kept ", _COLOURS[1]), ("░forgotten", _COLOURS[0])
    yield Text.assemble((head, "dim"), *key, no_wrap=True)
    for i, whole in enumerate(chart.whole or ()):
        lists = shares, errors, chart.chance, chart.control
        kept, error, chance, control = (values[i] if values else None for values in lists)
        spread = "" if not errors else f"±{100 * (error or 0):.0f}".rjust(4)
        numbers = f" {_number(whole):>7} {cell_text(kept, '.0%'):>5}{spread}"
        numbers += f" {cell_text(chance, '.0%'):>6} "
        cells = [] if kept is None else [("░", _COLOURS[0])] * room
        cells[: round((kept or 0) * room)] = [("█", _COLOURS[1])] * round((kept or 0) * room)
        for mark, level in ("◆", None if control is None else 1 - control), ("○", chance):
            if cells and level is not None:
                cells[min(int(level * room), room - 1)] = mark, "bold"
        yield Text.assemble((chart.label(i + 1).rjust(5), "dim"), numbers, *cells)
    yield from _keys(chart)


def _keys(chart: Chart) -> Iterator[Text]:
    marks = {
        "◆ seed control": chart.control,
        "○ chance": chart.chance,
        "± 95% interval": chart.errors,
        f"~ {UNRELIABLE}": chart.rounded,
        chart.left_out: chart.unmeasured,
    }
    if keys := [key for key, shown in marks.items() if shown]:
        yield Text("; ".join(keys), "dim")


def bar(
    value: float, level: float | None, scale: tuple[float, float], room: int, series: int
) -> Text:
    """It leaves the zero line to the left or to the right. A level is never negative."""
    low, high = scale
    per_cell = (high - low) / room or 1.0
    left = min(max(round(-low / per_cell), 1 if low < 0 else 0), room - 1 if high > 0 else room)
    cells = abs(value) / per_cell
    if value < 0:
        halves = min(round(2 * cells), 2 * left)
        before, after = "▐" * (halves % 2) + "█" * (halves // 2), ""
    else:
        eighths = min(round(8 * cells), 8 * (room - left))
        before, after = "", "█" * (eighths // 8) + _EIGHTHS[eighths % 8].strip()
    colour = series_colour(series)
    right = Text(after.ljust(room - left), colour)
    if level is not None and right:
        place = min(int(level / per_cell), len(right) - 1)
        right = Text.assemble(right[:place], "◆○"[series], right[place + 1 :])
    return Text.assemble((before.rjust(left), colour), ("│", "dim"), right)


@dataclass
class Matrix:
    """The accuracy matrix, at as many digits as its pane has room for."""

    results: Results

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        results, rows = self.results, self.results.accuracy
        fm, within = cell_text(results.fm), cell_text(results.fm_within_step)
        new, last = cell_text(results.just_learned), cell_text(results.last_accuracy)
        yield Text.assemble((f"FM {fm}", "bold"), f"  within step {within}")
        yield Text(f"just learned {new}  last {last}")
        width = next((w for w in (5, 3) if 3 + w * len(rows) <= options.max_width), 1)
        prefix = "f" if width > 3 else ""
        heads = (f"{prefix}{t % 10**width}".rjust(width) for t in range(1, len(rows) + 1))
        yield Text(" k " + "".join(heads), "dim", no_wrap=True)
        for k, row in enumerate(rows):
            digits = [_digits(accuracy, width).rjust(width) for accuracy in row]
            cells = [(text, "bold" if i == k else "") for i, text in enumerate(digits)]
            yield Text.assemble((f"{k + 1:>2} ", "dim"), *cells, no_wrap=True)
        if width < 5:
            yield Text("in per cent" if width == 3 else "in tenths", "dim")


def _digits(accuracy: float | None, width: int) -> str:
    if accuracy is None:
        return "·"
    if width == 5:
        return cell_text(accuracy)
    return str(round(100 * accuracy) if width == 3 else min(int(10 * accuracy), 9))


def _number(value: float | None) -> str:
    if value is None:
        return "–"
    if abs(value) >= 10:
        return f"{value:.1f}" if abs(value) < 1e4 else f"{value:.0e}"
    return f"{value:.1e}" if 0 < abs(value) < 1e-4 else f"{value:z.5f}"


def _fit(name: str, width: int) -> str:
    return set_cell_size(name if len(name) <= width else name[: width - 1] + "…", width)


def series_colour(series: int) -> str:
    return _COLOURS[series % len(_COLOURS)]
