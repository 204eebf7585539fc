"""The rows of the list of runs. A folder is read again only when it has changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cilref.reports.report import Report
from cilref.reports.terminal import cell_text
from cilref.runs.planning import title
from cilref.runs.store import Run, find_runs
from cilref.tui.jobs import Job


@dataclass(frozen=True)
class Row:
    target: Run | Job | Path  # a Path is a saved report
    status: str
    title: str
    data: str = ""
    steps: str = ""
    last: str = ""
    fm: str = ""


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
            stamp = [
                _stamp(run.folder / name)
                for name in ("config.json", "results.json", "events.jsonl")
            ]
            seen, row = self._known.get(run.folder, (None, None))
            if row is None or seen != stamp or row.status == "running":
                self._known[run.folder] = stamp, (row := _read(run))
            rows.append(row)
        return rows

    def _report(self, file: Path) -> Row | None:
        stamp = _stamp(file)
        if file not in self._known or self._known[file][0] != stamp:
            try:
                report = Report.load(file)
                self._known[file] = (
                    stamp,
                    Row(file, "report", report.title.split(":")[0], report.context),
                )
            except (OSError, ValueError, KeyError, TypeError, AttributeError):
                self._known[file] = stamp, None  # some other JSON file
        return self._known[file][1]


def _read(run: Run) -> Row:
    try:
        saved, results = run.saved(), run.results()
        if results:
            done, last, fm = results["steps_done"], results["last_accuracy"], results["fm"]
        else:
            done, last, fm = 0, None, None
        data = f"{saved.config.data}, {results.get('scale', saved.options.scale)}"
        steps = f"{done}/{len(saved.config.steps)}"
        return Row(
            run, run.status(), title(saved.config), data, steps, cell_text(last), cell_text(fm)
        )
    except Exception:  # whatever is wrong with one folder, the others are listed
        return Row(run, "damaged", run.folder.name)


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        return (stat := file.stat()).st_mtime_ns, stat.st_size
    except OSError:
        return None
