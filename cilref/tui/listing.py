"""The list of runs, on the first screen and on a grid's. A folder is read again if it changes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, cast

from rich.text import Text
from textual.coordinate import Coordinate
from textual.widgets import DataTable

from cilref.reports.report import Report
from cilref.reports.terminal import cell_text
from cilref.runs.naming import title, told_apart
from cilref.runs.store import Run, Saved, find_runs
from cilref.tui.jobs import Job
from cilref.tui.page import STATUS_STYLES, VIM_KEYS, Launcher, Target


@dataclass(frozen=True)
class Row:
    target: Target
    status: str
    title: str
    data: str = ""
    steps: str = ""
    last: str = ""
    fm: str = ""
    saved: Saved | None = None


class Listing:
    def __init__(self, out: Path) -> None:
        self._out = out
        self._known: dict[Path, tuple[Any, Row | None]] = {}

    def rows(self, jobs: Sequence[Job]) -> list[Row]:
        """What is running, then jobs that left no folder or report, then reports, then runs."""
        runs = self.of(find_runs(self._out))
        reports = [row for file in sorted(self._out.glob("*.json")) if (row := self._report(file))]
        listed = {row.target for row in runs}
        pending = [job for job in jobs if job.report or not listed.intersection(job.runs)]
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
                name = report.title.split(":")[0]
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
    BINDINGS: ClassVar = VIM_KEYS

    def __init__(self) -> None:
        super().__init__(cursor_type="row", cursor_foreground_priority="css")
        self.listed: list[Row] = []
        self.marked: list[Run] = []  # for comparing; the first is the base
        self._cells: list[list[Text]] = []

    def on_mount(self) -> None:
        self.add_columns("", "status", "run", "steps", "last", "FM", "data")

    @property
    def current(self) -> Target | None:
        return self.listed[self.cursor_row].target if self.listed else None

    def on_data_table_row_selected(self) -> None:
        if self.current:
            self.app.push_screen(cast(Launcher, self.app).page_of(self.current))

    def set_rows(self, rows: list[Row]) -> None:
        """Change only the cells that differ, and keep the cursor on its run."""
        targets: list[Any] = [row.target for row in rows]
        self.marked = [run for run in self.marked if run in targets]
        cells = [self._draw(row) for row in rows]
        if targets == [row.target for row in self.listed]:
            for y, (old, new) in enumerate(zip(self._cells, cells, strict=True)):
                for x in (x for x in range(len(new)) if old[x] != new[x]):
                    self.update_cell_at(Coordinate(y, x), new[x], update_width=True)
        else:
            at = self.current
            self.clear().add_rows(cells)
            self.move_cursor(row=targets.index(at) if at in targets else 0)
        self.listed, self._cells = rows, cells

    def _draw(self, row: Row) -> list[Text]:
        mark = str(self.marked.index(row.target) + 1) if row.target in self.marked else ""
        alarm = "! " if row.status in ("damaged", "failed") else ""
        status = Text(alarm + row.status, STATUS_STYLES.get(row.status, ""))
        words = row.title, row.steps, row.last, row.fm, row.data
        return [Text(mark, "bold"), status, *map(Text, words)]
