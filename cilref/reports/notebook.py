"""What a report prints, as text and as HTML, for a Python prompt and for a notebook."""

from base64 import b64encode
from html import escape
from io import StringIO

from rich.console import Console

from cilref.reports import saving, terminal
from cilref.reports.blocks import Chart, Report, Table


def as_text(report: Report) -> str:
    return _plain(terminal.draw_report(report))


def as_html(report: Report) -> str:
    parts = [f"<h4>{escape(report.title)} ({escape(report.context)})</h4>"]
    parts.append(f"<p>{escape(report.finding)}</p>")
    for block in report.blocks[: report.printed]:
        parts.append(_table(block) if isinstance(block, Table) else _chart(block))
    parts += [f"<p><small>{escape(note)}</small></p>" for note in report.notes]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'  # a $ stays a $


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    head = row(table.columns, "th")
    body = "".join(row(cells, "td") for cells in table.texts())
    caption = f"<caption>{escape(table.title)}</caption>"
    return f"<table>{caption}<thead>{head}</thead><tbody>{body}</tbody></table>"


def _chart(chart: Chart) -> str:
    if not saving.can_plot():
        return f"<pre>{escape(chart.title)}\n{escape(_plain(terminal.Bars(chart)))}</pre>"
    from cilref.reports import figures

    image = b64encode(figures.as_png(chart)).decode()
    return f'<img width="560" alt="{escape(chart.title)}" src="data:image/png;base64,{image}">'


def _plain(drawing: object) -> str:
    text = StringIO()
    Console(file=text, width=100, force_terminal=False, force_jupyter=False).print(drawing)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
