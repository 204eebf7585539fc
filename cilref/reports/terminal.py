"""Tables and charts in the terminal, drawn with Rich. Every chart reads without colour."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, floor, log10
from textwrap import fill

from rich.box import SIMPLE_HEAD
from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from cilref.reports import colours
from cilref.reports.bars import Bar, Span
from cilref.reports.blocks import UNRELIABLE, Chart, Report, Table, at, cell_text
from cilref.reports.causes import CauseBars
from cilref.runs.results import Results

_SHORTEST_BAR = 8  # cells, with its zero line and the gap after it
_MATRIX_HEAD = "after step".rjust(17)
_UNDEFINED = "This is undefined. It needs two steps, probes, a normaliser above 0, and no failure."


def draw_report(report: Report) -> RenderableType:
    parts: list[RenderableType] = [Text(f"{report.title} ({report.context})", "bold")]
    if report.finding:
        parts += [Text(), Text(report.finding)]
    for block in report.blocks[: report.printed]:
        parts += [Text(), Text(block.title, "bold"), draw_block(block)]
    if report.notes:
        parts += [Text(), *map(Text, report.notes)]
    return Group(*parts)


def draw_block(block: Table | Chart) -> RenderableType:
    if isinstance(block, Chart):
        return Bars(block)
    return CauseBars(block) if block.topic == "causes" else _Grid(block)


@dataclass
class _Grid:
    """A table. Where it would not fit, each interval goes under its value."""

    table: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RichTable]:
        table = self.table
        rows = table.texts()
        width = sum(2 + max(map(cell_len, column)) for column in zip(*rows, strict=True)) - 2
        if width > options.max_width:
            rows = [self._on_two_lines(row) for row in rows]
        grid = RichTable(box=SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for j, name in enumerate(self._headings(rows, options.max_width)):
            side: JustifyMethod = "left" if table.is_text(j) else "right"
            grid.add_column(Text(name), justify=side, overflow="fold")
        for row in rows:
            grid.add_row(*map(Text, row))
        yield grid

    def _headings(self, rows: list[list[str]], room: int) -> list[str]:
        """Where they would not fit, they wrap between words. Rich would break a long word."""
        names = self.table.columns
        cells = [max((cell_len(row[j]) for row in rows), default=1) for j in range(len(names))]
        columns = list(zip(names, cells, strict=True))
        if sum(max(cell_len(name), width) + 2 for name, width in columns) - 2 <= room:
            return names
        return [
            fill(name, max([width, 1, *map(len, name.split())]), break_on_hyphens=False)
            for name, width in columns
        ]

    def _on_two_lines(self, row: list[str]) -> list[str]:
        is_text = self.table.is_text
        return [cell if is_text(j) else cell.replace(" ±", "\n±") for j, cell in enumerate(row)]


@dataclass
class Bars:
    """A line for each order, and the series side by side on one scale, as many as fit."""

    chart: Chart

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        chart = self.chart
        if not chart.values:
            yield Text(_UNDEFINED)
            return
        if chart.whole:
            yield from _stacked(chart, options.max_width)
        else:
            yield from _abreast(chart, options.max_width)
        if keys := _keys(chart):
            yield Text("; ".join(keys), "dim")


def _abreast(chart: Chart, width: int) -> Iterator[Text]:
    scale = _scale(chart)
    lines = _lines(chart)
    names = list(chart.series)
    numbers = {name: _numbers(chart, name, lines) for name in names}
    number_width = max(len(number) for column in numbers.values() for number in column)
    longest_name = min(max(map(len, names)) + 2, 40)
    narrowest = max(number_width + _SHORTEST_BAR, longest_name)
    rounds = ceil(len(names) / max((width - 5) // narrowest, 1))
    abreast = ceil(len(names) / rounds)
    each = (width - 5) // abreast
    room = min(max(each - number_width - 1, 2), 60)
    for first in range(0, len(names), abreast):
        group = names[first : first + abreast]
        heads = [(" " + _fit(name, each - 1), f"bold {chart.colour(name)}") for name in group]
        yield Text.assemble((f"{chart.axis:>5}", "dim"), *heads)
        for row, line in enumerate(lines):
            text = Text.assemble((chart.label(line).rjust(5), "dim"))
            for name in group:
                entry = Text(numbers[name][row].ljust(number_width))
                entry += _bar(chart, name, line, scale, room)
                entry.pad_right(max(each - len(entry), 0))
                text += entry
            yield text
    yield Text(f"{_scale_name(chart, scale)}; {chart.unit}", "dim")


def _lines(chart: Chart) -> list[int]:
    """Every order, or the ranks that are powers of two."""
    if chart.axis == "rank":
        return sorted({*(2**i for i in range(chart.length.bit_length())), chart.length})
    return list(range(1, chart.length + 1))


def _scale(chart: Chart) -> Span:
    """It starts above 0 only if it is logarithmic."""
    values = chart.values
    if chart.is_part_of_one:
        return 0, 1
    if chart.is_logarithmic and max(values) > 0:
        return 10 ** floor(log10(min(filter(None, values))) - 0.1), max(values)
    levels = filter(None, (chart.control or []) + (chart.chance or []))
    spans = (chart.span(name, line) for name in chart.series for line in _lines(chart))
    tops = [span[1] for span in spans if span and chart.intervals]
    return min(*values, 0), max(*values, *levels, *tops, 0)


def _scale_name(chart: Chart, scale: Span) -> str:
    style = ".0%" if chart.is_share else ".3g"
    ends = f"scale {scale[0]:{style}} to {scale[1]:{style}}"
    return f"log {ends}" if scale[0] > 0 else f"{ends}, │ is 0"


def _numbers(chart: Chart, name: str, lines: list[int]) -> list[str]:
    """The values of a series, aligned, each with its spread."""
    values = [at(chart.series[name], line) for line in lines]
    texts = [_percent(value) if chart.is_share else _amount(value) for value in values]
    width = max(map(len, texts))
    return [
        f" {text:>{width}} {_spread(chart, name, line)}"
        for text, line in zip(texts, lines, strict=True)
    ]


def _spread(chart: Chart, name: str, line: int) -> str:
    """An interval over the probes is lopsided, so it is given by its ends. Only shares fit so."""
    half = chart.spread(name, line)
    if half is not None:
        return f"±{100 * half:.0f} " if chart.is_share else f"±{_amount(half)} "
    span = chart.span(name, line)
    if span and chart.is_share:
        return f"{100 * span[0]:.0f}–{100 * span[1]:.0f} "
    return ""


def _bar(chart: Chart, name: str, line: int, scale: Span, room: int) -> Text:
    value = at(chart.series[name], line) or 0
    span = chart.span(name, line)
    least, most = scale
    if least > 0:

        def decades(amount: float) -> float:
            return log10(max(amount, least) / least)

        span = (decades(span[0]), decades(span[1])) if span else None
        return Bar(decades(value), chart.colour(name), span).draw((0, decades(most)), room)
    chance = at(chart.chance_of(name), line)
    control = at(chart.control_of(name), line)
    return Bar(value, chart.colour(name), span, chance, control).draw(scale, room)


def _stacked(chart: Chart, width: int) -> Iterator[Text]:
    """Each order's strength as one bar of full length, so that the weakest read as well."""
    lines = _lines(chart)
    numbers = _numbers(chart, "preserved", lines)
    number_width = max(6, *map(len, numbers))
    head = "order strength" + " kept".ljust(number_width) + "chance "
    room = min(max(width - len(head) - 1, 4), 60)
    kept_key = "━ preserved  " if room > 24 else "━kept ", colours.PRESERVED
    forgotten_key = "─ forgotten" if room > 24 else "─forgotten", colours.FORGOTTEN
    yield Text.assemble((head, "dim"), kept_key, forgotten_key, no_wrap=True)
    for line, number in zip(lines, numbers, strict=True):
        kept = at(chart.series["preserved"], line)
        chance = at(chart.chance, line)
        control = at(chart.control, line)
        text = Text.assemble((chart.label(line).rjust(5), "dim"))
        text.append(f" {_amount(at(chart.whole, line)):>8}{number:<{number_width}}")
        text.append(f"{_percent(chance):>6} ")
        if kept is not None:
            span = chart.span("preserved", line)
            shared = None if control is None else 1 - control
            bar = Bar(kept, colours.PRESERVED, span, chance, shared, colours.FORGOTTEN)
            text += bar.draw((0, 1), room)
        yield text


def _keys(chart: Chart) -> list[str]:
    marks = {
        "◆ seed control": chart.control,
        "┃ chance": chart.chance or chart.chances,
        f"╍╌ {chart.spread_name}": chart.spread_name,
        f"~ {UNRELIABLE}": chart.rounded,
        chart.left_out: chart.unmeasured,
    }
    return [key for key, is_shown in marks.items() if is_shown]


@dataclass
class Matrix:
    """The accuracy matrix or, where that would not fit, each step's first and last accuracy."""

    results: Results

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        results = self.results
        steps = len(results.accuracy)
        if len(_MATRIX_HEAD) + 5 * steps <= options.max_width:
            yield from self._whole()
        else:
            yield from self._first_and_last(options.max_width)

    def _whole(self) -> Iterator[Text]:
        rows = self.results.accuracy
        heads = (str(t).rjust(5) for t in range(1, len(rows) + 1))
        yield Text(_MATRIX_HEAD + "".join(heads), "dim", no_wrap=True)
        for k, row in enumerate(rows):
            name = f"step {k + 1}'s classes".ljust(len(_MATRIX_HEAD))
            line = Text.assemble((name, "dim"), no_wrap=True)
            for t, accuracy in enumerate(row):
                text = "·" if accuracy is None else cell_text(accuracy)
                line.append(text.rjust(5), "bold" if t == k else "")
            yield line

    def _first_and_last(self, width: int) -> Iterator[Text]:
        done = self.results.steps_done
        entries = []
        for k, row in enumerate(self.results.accuracy[:done]):
            change = f"{cell_text(row[k])}→{cell_text(row[done - 1])}"
            entries.append(Text.assemble((f"{k + 1:>2} ", "dim"), change))
        yield Text("each step's classes, when learned→now", "dim")
        lines = ceil(len(entries) / max((width + 1) // 13, 1))
        for first in range(lines):
            yield Text(" ").join(entries[first::lines])


def fm_sentence(results: Results) -> str:
    """FM is a fall in accuracy, and is worded so that it cannot be taken for an accuracy."""
    if results.fm is None:
        return ""
    said = f"Accuracy {_change(results.fm)} (FM)"
    if results.fm_within_step is not None:
        said += f", and {_change(results.fm_within_step)} when only a step's own classes compete"
    return f"{said}."


def _change(fall: float) -> str:
    return f"rose by {-fall:.2f}" if round(fall, 2) < 0 else f"fell by {fall:z.2f}"


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:z.0%}"


def _amount(value: float | None) -> str:
    if value is None:
        return "–"
    if abs(value) >= 10:
        return f"{value:.1f}" if abs(value) < 1e4 else f"{value:.0e}"
    return f"{value:.1e}" if 0 < abs(value) < 1e-4 else f"{value:z.5f}"


def _fit(name: str, width: int) -> str:
    return set_cell_size(name if len(name) <= width else name[: width - 1] + "…", width)
