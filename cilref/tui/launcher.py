"""The part of the application that its pages call on: the jobs that it has started."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from textual import work
from textual.app import App
from textual.screen import Screen

from cilref.config import InputError, Options
from cilref.runs.store import Run
from cilref.tui.jobs import Job


class Launcher(App[None]):
    def __init__(self, out: Path, options: Options) -> None:
        super().__init__()
        self.out, self.options = out, options
        self.jobs: list[Job] = []
        self._launching = asyncio.Lock()

    def page_of(self, target: Run | Job) -> Screen[None]:
        raise NotImplementedError

    def open(self, target: Run | Job) -> None:
        self.push_screen(self.page_of(target))

    @work
    async def launch(
        self, prepare: Callable[[], Job], instead_of: Screen[None] | None = None
    ) -> None:
        """Start the job and show it. What is already running is shown, and not started twice."""
        if self._launching.locked():
            return
        async with self._launching:
            try:
                job = await asyncio.to_thread(self._start, prepare)
            except Exception as error:
                self.notify(explain(error), severity="error", markup=False, timeout=15)
                return
            show = self.switch_screen if self.screen is instead_of else self.push_screen
            await show(self.page_of(job))

    def _start(self, prepare: Callable[[], Job]) -> Job:
        job = prepare()
        if same := next((j for j in self.jobs if j.log == job.log and j.status == "running"), None):
            if job.report and same.words != job.words:
                raise InputError(f"{job.title} is already running on this data, with other flags.")
            return same
        if job.report or not any(run.status() == "running" for run in job.runs):
            job.start()
            self.jobs[:] = [*(other for other in self.jobs if other.log != job.log), job]
        return job


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError | OSError) else f"This is damaged: {error!r}"
