"""The report screen: a saved table or figure, or a comparison that follows its runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widgets import Static

from cilref.reports.blocks import Report
from cilref.reports.terminal import draw_block
from cilref.runs.store import Run
from cilref.tui.page import BACK, EQUATION, Page
from cilref.tui.topics import LEARNER_LINES


class Block(Static, can_focus=True):
    """A table or a chart of the report."""

    topic = ""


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
            yield Static(id="conclusion")
            yield Static(id="footnotes")

    def on_mount(self) -> None:
        self.follow(self._read, self._draw, 1)

    def topic(self) -> str:
        return self.focused.topic if isinstance(self.focused, Block) else ""

    def _draw(self, report: Report) -> None:
        self.heading(report.title, report.context)
        self.show("#conclusion", report.finding)
        self.query_one("#conclusion").display = bool(report.finding)
        panels = list(self.query(Block))
        if len(panels) != len(report.blocks):
            self.query(Block).remove()
            panels = [Block() for _ in report.blocks]
            self.query_one(VerticalScroll).mount_all(panels, before="#footnotes")
            if panels:
                panels[0].focus(scroll_visible=False)  # the conclusion stays in view
        for panel, block in zip(panels, report.blocks, strict=True):
            panel.topic = block.topic
            self.show(panel, Group(Text(block.title, "bold"), draw_block(block)))
        self.show("#footnotes", "\n".join(report.notes))


def compared(runs: list[Run]) -> ReportPage:
    def read() -> Report:
        from cilref.reports.comparison import comparison

        report = comparison(runs)
        learners = dict.fromkeys(run.saved().config.learner for run in runs)
        lines = [LEARNER_LINES[name] for name in learners if name in LEARNER_LINES]
        finding = " ".join([report.finding, *lines])
        return replace(report, finding=finding, blocks=report.blocks[: report.printed])

    return ReportPage(read)
