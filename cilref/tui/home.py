"""The first screen, which lists the runs and the saved reports."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import Static

from cilref.runs.store import Run
from cilref.tui import jobs
from cilref.tui.form import Form
from cilref.tui.listing import Listing, Row, RunsTable
from cilref.tui.page import Page
from cilref.tui.report_page import compared

_EMPTY = """\
[b]There are no runs yet.[/b]

[b]p[/]  play with a toy network, which needs no training
[b]r[/]  start a quick run, and watch a real one forget
[b]n[/]  set up any run, table or figure
[b]d[/]  download CIFAR-100 (169 MB)
[b]?[/]  help"""


class Home(Page):
    ABOUT = (
        "This lists every run, table and figure in the output folder. Enter opens one. To compare "
        "runs, mark the baseline with space, then mark the others, and press c."
    )
    BINDINGS: ClassVar = [
        Binding("r", "quick", "Quick run", tooltip="Train the baseline and watch it forget"),
        Binding("n", "new", "New", tooltip="Set up any run, table or figure"),
        Binding("space", "mark", "Mark", tooltip="Choose runs to compare, the baseline first"),
        Binding("c", "compare", "Compare", tooltip="Compare the marked runs"),
        Binding("d", "download", "Download", show=False, tooltip="Fetch CIFAR-100"),
    ]

    def body(self) -> ComposeResult:
        self.table = RunsTable()
        yield Static(id="message")
        yield Static(_EMPTY, id="empty")
        yield self.table

    def on_mount(self) -> None:
        self.heading("cilref", f"runs in {self.ui.out}")
        self.table.display = False
        listing = Listing(self.ui.out)
        self.follow(lambda: listing.rows(self.ui.jobs), self._draw, 0.5)

    def _draw(self, rows: list[Row]) -> None:
        self.table.set_rows(rows)
        self.table.display = bool(rows)
        self.query_one("#empty").display = not rows
        if rows and not self.focused:
            self.table.focus()
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("mark", "compare") or bool(self.table.listed)

    def action_quick(self) -> None:
        self.ui.launch(lambda: jobs.quick(self.ui.options, self.ui.out))

    def action_download(self) -> None:
        self.ui.launch(jobs.download)

    def action_new(self) -> None:
        self.app.push_screen(Form())

    def action_mark(self) -> None:
        run = self.table.current
        if isinstance(run, Run):
            marked = self.table.marked
            if run in marked:
                marked.remove(run)
            else:
                marked.append(run)
            self.table.set_rows(self.table.listed)
        self.table.action_cursor_down()

    def action_compare(self) -> None:
        if len(self.table.marked) < 2:
            self.notify("Mark two or more runs with space, the baseline first.")
        else:
            self.app.push_screen(compared(list(self.table.marked)))
