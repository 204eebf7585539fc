"""The screens that list runs: the first screen, and that of a table or figure under way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import wrap
from typing import Any, ClassVar, cast

from rich.cells import cell_len
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.widgets import DataTable, Static

from cilref.reports.blocks import Report, cell_text, printable
from cilref.runs.naming import title, told_apart
from cilref.runs.settings import SavedSettings
from cilref.runs.store import Run, find_runs
from cilref.tui import jobs
from cilref.tui.form import Form
from cilref.tui.page import BACK, STATUS_STYLES, Launcher, Page, Target
from cilref.tui.report_page import compared

_EMPTY = """\
[b]Watch a network forget, order by order.[/b]

[b $accent]r[/]  start a quick run
[b $accent]n[/]  set up any run, table or figure
[b $accent]d[/]  download CIFAR-100 (169 MB)
[b $accent]?[/]  help"""


@dataclass(frozen=True)
class Row:
    target: Target
    status: str
    title: str
    data: str = ""
    steps: str = ""
    last: str = ""
    fm: str = ""
    saved: SavedSettings | None = None


class Listing:
    """Makes the rows. It reads a folder or a report again only if that has changed."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._known: dict[Path, tuple[Any, Row | None]] = {}

    def rows(self, started: Sequence[jobs.Job]) -> list[Row]:
        """What is running, then jobs that left no folder or report, then reports, then runs."""
        runs = self.of(find_runs(self._out))
        reports = [row for file in sorted(self._out.glob("*.json")) if (row := self._report(file))]
        listed = {row.target for row in runs}
        pending = [job for job in started if job.report or not listed.intersection(job.runs)]
        rows = [Row(job, job.status, job.title) for job in pending if job.status != "finished"]
        return sorted(rows + reports + runs, key=lambda row: row.status != "running")

    def of(self, runs: Sequence[Run]) -> list[Row]:
        rows = []
        for run in runs:
            names = "config.json", "results.json", "events.jsonl"
            stamp = [_stamp(run.folder / name) for name in names]
            seen, row = self._known.get(run.folder, (None, None))
            if row is None or seen != stamp or row.status == "running":
                self._known[run.folder] = stamp, (row := _read(run))
            rows.append(row)
        return _told_apart(rows)

    def _report(self, file: Path) -> Row | None:
        stamp = _stamp(file)
        if file not in self._known or self._known[file][0] != stamp:
            try:
                report = Report.load(file)
                name = f"{report.title.split(':')[0]} {report.settings}"
                self._known[file] = stamp, Row(file, "report", name, report.context)
            except (OSError, ValueError, KeyError, TypeError, AttributeError):
                self._known[file] = stamp, None  # some other JSON file
        return self._known[file][1]


def _read(run: Run) -> Row:
    try:
        saved, results = run.saved(), run.results()
        steps = f"{results.steps_done if results else 0}/{len(saved.config.steps)}"
        last, fm = map(cell_text, (results and results.last_accuracy, results and results.fm))
        data = f"{saved.config.data}, {saved.scale}"
        return Row(run, run.status(), title(saved.config), data, steps, last, fm, saved)
    except Exception:  # whatever is wrong with one folder, the others are listed
        return Row(run, "damaged", run.folder.name)


def _told_apart(rows: list[Row]) -> list[Row]:
    for data in {row.data for row in rows if row.saved}:
        places = {i: row.saved for i, row in enumerate(rows) if row.saved and row.data == data}
        runs = [(saved, cast(Run, rows[i].target).folder) for i, saved in places.items()]
        for i, name in zip(places, told_apart([rows[i].title for i in places], runs), strict=True):
            rows[i] = replace(rows[i], title=name)
    return rows


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        return (stat := file.stat()).st_mtime_ns, stat.st_size
    except OSError:
        return None


class RunsTable(DataTable[Text]):
    BINDINGS: ClassVar = [
        Binding("j", "cursor_down", "Down", show=False),
        Binding("k", "cursor_up", "Up", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(cursor_type="row", cursor_foreground_priority="css")
        self.listed: list[Row] = []
        self.marked: list[Run] = []  # for comparing; the first is the baseline

    @property
    def current(self) -> Target | None:
        return self.listed[self.cursor_row].target if self.listed else None

    def on_data_table_row_selected(self) -> None:
        if self.current:
            self.app.push_screen(cast(Launcher, self.app).page_of(self.current))

    def on_resize(self) -> None:
        self.set_rows(self.listed)

    def set_rows(self, rows: list[Row]) -> None:
        """The cursor stays on its run. Long names wrap, so that every column fits the screen."""
        at, top, targets = self.current, self.scroll_y, [row.target for row in rows]
        self.listed, self.marked = rows, [run for run in self.marked if run in targets]
        data_width = min(max([4, *(cell_len(row.data) for row in rows)]), 24)
        name_width = max(self.app.size.width - data_width - 37, 12)
        lines = []
        for row in rows:
            status = Text(row.status, STATUS_STYLES.get(row.status, ""))
            if row.target in self.marked:
                status = Text(f"marked {self.marked.index(row.target) + 1}", "bold")
            name = wrap(printable(row.title), name_width)
            data = wrap(printable(row.data), data_width)
            cells = "\n".join(name), "\n".join(data), row.steps, row.last, row.fm
            lines.append([status, *map(Text, cells)])
        self.clear(columns=True)
        for i, heading in enumerate(("status", "run", "data", "steps", "last", "FM")):
            # Textual measures a column only when idle, and keeps what it has drawn before that.
            texts = [heading, *(part for line in lines for part in line[i].plain.split("\n"))]
            self.add_column(heading, width=max(map(cell_len, texts)))
        for line in lines:
            self.add_row(*line, height=1 + max(cell.plain.count("\n") for cell in line))
        self.scroll_y = top
        self.move_cursor(row=targets.index(at) if at in targets else 0)


class Home(Page):
    ABOUT = (
        "This lists every run, table and figure in the output folder. Enter opens one. To compare "
        "runs, mark the baseline with space, then mark the others, and press c."
    )
    BINDINGS: ClassVar = [
        Binding("r", "quick", "Quick run", tooltip="Train the baseline and watch it forget"),
        Binding("n", "new", "New", tooltip="Set up any run, table or figure"),
        Binding("space", "mark", "Mark", tooltip="Choose runs to compare, the baseline first"),
        Binding("c", "compare", "Compare", tooltip="Eq. 6 and strengths of the marked runs"),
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
        self.table.display, self.query_one("#empty").display = bool(rows), not rows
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
        if isinstance(run := self.table.current, Run):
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


class JobPage(Page):
    ABOUT = "These are the command's runs. Enter opens one, and the report opens at the end."
    BINDINGS: ClassVar = [
        Binding("s", "stop", "Stop", tooltip="Stop it; it can resume"),
        Binding("r", "resume", "Resume", tooltip="Run the same command again"),
        BACK,
    ]

    def __init__(self, job: jobs.Job) -> None:
        super().__init__()
        self.job, self._listing = job, Listing(job.log.parent)

    def body(self) -> ComposeResult:
        self.table = RunsTable()
        self.table.display = bool(self.job.runs)
        yield Static(id="message")
        yield self.table
        yield Static(id="output")

    def on_mount(self) -> None:
        self.query_one("#output").border_title = "Output"
        self.follow(self._read, self._draw, 0.5)

    def _read(self) -> tuple[str, list[Row], str]:
        begun = [run for run in self.job.runs if run.has_begun()]
        return self.job.status, self._listing.of(begun), jobs.tail(self.job.log, 6)

    def _draw(self, state: tuple[str, list[Row], str]) -> None:
        status, rows, output = state
        done = sum(row.status == "finished" for row in rows)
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
