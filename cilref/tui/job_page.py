"""The screen of a command under way that is no single run: a table, a figure or a download."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Static

from cilref.tui import jobs
from cilref.tui.listing import Listing, Row, RunsTable
from cilref.tui.page import BACK, Page, Panel


class JobPage(Page):
    ABOUT = "These are the command's runs. Enter opens one, and the report opens at the end."
    BINDINGS: ClassVar = [
        Binding("s", "stop", "Stop", tooltip="Stop it; it can resume"),
        Binding("r", "resume", "Resume", tooltip="Run the same command again"),
        BACK,
    ]

    def __init__(self, job: jobs.Job) -> None:
        super().__init__()
        self.job = job
        self._listing = Listing(job.log.parent)

    def body(self) -> ComposeResult:
        self.table = RunsTable()
        self.table.display = bool(self.job.runs)
        yield Static(id="message")
        yield self.table
        yield Panel("Output", id="output")

    def on_mount(self) -> None:
        self.follow(self._read, self._draw, 0.5)

    def _read(self) -> tuple[str, list[Row], str]:
        begun = [run for run in self.job.runs if run.has_begun()]
        return self.job.status, self._listing.of(begun), jobs.tail(self.job.log, 6)

    def _draw(self, state: tuple[str, list[Row], str]) -> None:
        status, rows, output = state
        done = [row.status for row in rows].count("finished")
        count = f", {done} of {len(self.job.runs)} runs done" if self.job.runs else ""
        self.heading(self.job.title, status + count)
        self.table.set_rows(rows)
        self.show("#output", output)
        self.refresh_bindings()
        if status == "finished" and self.job.report and self.is_active:
            self.app.switch_screen(self.ui.page_of(self.job.report))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        usable = {"stop": ("running",), "resume": ("stopped", "failed")}
        return action not in usable or self.job.status in usable[action]

    def action_stop(self) -> None:
        self.app.run_worker(self.job.stop, thread=True)

    def action_resume(self) -> None:
        self.ui.launch(lambda: self.job, instead_of=self)
