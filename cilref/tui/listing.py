"""The table of runs and reports, and the reading of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import wrap
from typing import Any, ClassVar, cast

from rich.cells import cell_len
from rich.text import Text
from textual.binding import Binding
from textual.widgets import DataTable

from cilref.reports.blocks import Report, cell_text, printable
from cilref.runs.naming import title, told_apart
from cilref.runs.settings import SavedSettings
from cilref.runs.store import Run, find_runs
from cilref.tui.jobs import Job
from cilref.tui.page import STATUS_STYLES, Launcher, Target

_HEADINGS = "status", "run", "data", "steps", "accuracy", "FM"
_FIXED_WIDTH = 41  # of the columns that never wrap, with all the padding


@dataclass(frozen=True)
class Row:
    target: Target
    status: str
    title: str
    data: str = ""
    steps: str = ""
    accuracy: str = ""
    fm: str = ""
    saved: SavedSettings | None = None


class Listing:
    """Makes the rows. It reads a folder or a report again only if that has changed."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._known: dict[Path, tuple[Any, Row | None]] = {}  # each with its files' stamps

    def rows(self, started: Sequence[Job]) -> list[Row]:
        """What is running, then jobs that left no folder or report, then reports, then runs."""
        runs = self.of(find_runs(self._out))
        reports = filter(None, map(self._report, sorted(self._out.glob("*.json"))))
        listed = {row.target for row in runs}
        pending = [job for job in started if job.report or not listed.intersection(job.runs)]
        unfinished = [
            Row(job, job.status, job.title) for job in pending if job.status != "finished"
        ]
        return sorted([*unfinished, *reports, *runs], key=lambda row: row.status != "running")

    def of(self, runs: Sequence[Run]) -> list[Row]:
        return _told_apart([self._run(run) for run in runs])

    def _run(self, run: Run) -> Row:
        names = "config.json", "results.json", "events.jsonl"
        stamps = [stamp_of(run.folder / name) for name in names]
        seen, row = self._known.get(run.folder, (None, None))
        if row is None or seen != stamps or row.status == "running":
            row = _run_row(run)
            self._known[run.folder] = stamps, row
        return row

    def _report(self, file: Path) -> Row | None:
        stamp = stamp_of(file)
        if file not in self._known or self._known[file][0] != stamp:
            self._known[file] = stamp, _report_row(file)
        return self._known[file][1]


def _run_row(run: Run) -> Row:
    try:
        saved = run.saved()
        results = run.results()
        return Row(
            run,
            run.status(),
            title(saved.config),
            data=f"{saved.config.data}, {saved.scale}",
            steps=f"{results.steps_done if results else 0}/{len(saved.config.steps)}",
            accuracy=cell_text(results and results.last_accuracy),
            fm=cell_text(results and results.fm),
            saved=saved,
        )
    except Exception:  # whatever is wrong with one folder, the others are listed
        return Row(run, "damaged", run.folder.name)


def _report_row(file: Path) -> Row | None:
    """None if it is some other JSON file."""
    try:
        report = Report.load(file)
        name = f"{report.title.split(':')[0]} {report.settings}"
        return Row(file, "report", name, report.context)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _told_apart(rows: list[Row]) -> list[Row]:
    """Runs on the same data that share a title get what differs between them added to it."""
    for data in {row.data for row in rows if row.saved}:
        places = {i: row.saved for i, row in enumerate(rows) if row.saved and row.data == data}
        runs = [(saved, cast(Run, rows[i].target).folder) for i, saved in places.items()]
        names = told_apart([rows[i].title for i in places], runs)
        for i, name in zip(places, names, strict=True):
            rows[i] = replace(rows[i], title=name)
    return rows


def stamp_of(file: Path) -> tuple[int, int] | None:
    """It changes when the file does."""
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size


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
        """The cursor stays on its run."""
        current = self.current
        scrolled = self.scroll_y
        targets = [row.target for row in rows]
        self.listed = rows
        self.marked = [run for run in self.marked if run in targets]

        lines = self._cells(rows)
        self.clear(columns=True)
        for i, heading in enumerate(_HEADINGS):
            # Textual measures a column only when idle, and keeps what it has drawn before that.
            texts = [heading, *(part for line in lines for part in line[i].plain.split("\n"))]
            self.add_column(heading, width=max(map(cell_len, texts)))
        for line in lines:
            self.add_row(*line, height=1 + max(cell.plain.count("\n") for cell in line))
        self.scroll_y = scrolled
        self.move_cursor(row=targets.index(current) if current in targets else 0)

    def _cells(self, rows: list[Row]) -> list[list[Text]]:
        """Long names wrap, so that every column fits the screen."""
        data_width = min(max([4, *(cell_len(row.data) for row in rows)]), 24)
        name_width = max(self.app.size.width - data_width - _FIXED_WIDTH, 8)
        lines = []
        for row in rows:
            status = Text(row.status, STATUS_STYLES.get(row.status, ""))
            if row.target in self.marked:
                status = Text(f"marked {self.marked.index(row.target) + 1}", "bold")
            name = "\n".join(wrap(printable(row.title), name_width))
            data = "\n".join(wrap(printable(row.data), data_width))
            lines.append([status, *map(Text, [name, data, row.steps, row.accuracy, row.fm])])
        return lines
