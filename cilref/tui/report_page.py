"""The report screen: a saved table or figure, or a comparison that follows its runs."""

from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widgets import Static

from cilref.reports.blocks import Report
from cilref.reports.terminal import draw_block
from cilref.runs.store import Run
from cilref.tui.page import BACK, EQUATION, Page, Panel


class ReportPage(Page):
    ABOUT = "Tab moves to the next chart or table, and e shows the equation of the focused one."
    BINDINGS: ClassVar = [
        Binding("tab,j", "app.focus_next", "Next chart", tooltip="Focus the next chart or table"),
        Binding("shift+tab,k", "app.focus_previous", "Previous chart", show=False),
        EQUATION,
        BACK,
    ]

    def __init__(self, read: Callable[[], Report]) -> None:
        super().__init__()
        self._read = read

    def body(self) -> ComposeResult:
        yield Static("Reading…", id="message", classes="shown")
        with VerticalScroll(can_focus=False):
            yield Static(id="notes")

    def on_mount(self) -> None:
        self.follow(self._read, self._draw, 1)

    def _draw(self, report: Report) -> None:
        self.heading(report.title, report.context)
        if len(panels := list(self.query(Panel))) != len(report.blocks):
            self.query(Panel).remove()
            panels = [Panel(block.topic) for block in report.blocks]
            self.query_one(VerticalScroll).mount_all(panels, before="#notes")
            self.call_after_refresh(self.focus_next)
        for panel, block in zip(panels, report.blocks, strict=True):
            panel.border_title = Text(block.title)
            self.show(panel, draw_block(block))
        self.show("#notes", "\n".join([report.finding, *report.notes]))


def compared(runs: list[Run]) -> ReportPage:
    def read() -> Report:
        from cilref.reports.comparison import comparison

        return comparison(runs)

    return ReportPage(read)
