"""The application: the keys that work everywhere, and the jobs that it has started."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual import work
from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.screen import Screen

from cilref.config import InputError, Options
from cilref.reports.topics import TOPICS, Topic
from cilref.runs.store import Run, find_runs
from cilref.tui.dialogs import Quitting, equation_sheet, help_sheet
from cilref.tui.home import Home
from cilref.tui.jobs import Job
from cilref.tui.page import Page, explain
from cilref.tui.progress import JobPage
from cilref.tui.watch import Watch


class CilrefApp(App[None]):
    TITLE = "cilref"
    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (80, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (36, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar = [
        Binding("question_mark,f1", "help", "Help", tooltip="This screen, and its keys"),
        Binding("t", "light_or_dark", "Theme", show=False, tooltip="Light or dark"),
        Binding("q", "quit", "Quit", tooltip="Quit; it asks if something is running"),
    ]

    def __init__(self, out: Path, options: Options) -> None:
        super().__init__()
        self.out, self.options = out, options
        self.jobs: list[Job] = []
        self._launching = asyncio.Lock()

    def get_default_screen(self) -> Screen[None]:
        return Home()

    def open(self, target: Run | Job) -> None:
        self.push_screen(_page(target))

    @work
    async def launch(self, prepare: Callable[[], Job], instead_of: Page | None = None) -> None:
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
            await show(_page(job))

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

    async def action_quit(self) -> None:
        if not isinstance(self.screen, Quitting):
            self._quit()

    @work(exclusive=True, group="quit")
    async def _quit(self) -> None:
        async with self._launching:
            live = await asyncio.to_thread(self._live_runs)
        if live or any(job.status == "running" for job in self.jobs):
            if (stop := await self.push_screen_wait(Quitting())) is None:
                return
            if stop:
                await asyncio.gather(*(asyncio.to_thread(job.stop) for job in self.jobs))
                for run in live:
                    with suppress(OSError):  # someone else's
                        run.request_stop()
        self.exit()

    def _live_runs(self) -> list[Run]:
        live = []
        for run in find_runs(self.out):
            with suppress(OSError):
                live += [run] * (run.status() == "running")
        return live

    def action_help(self) -> None:
        keys = [(self.get_key_display(binding), binding) for _, binding in self._keys(self.screen)]
        self.push_screen(help_sheet(getattr(self.screen, "ABOUT", ""), self._topic(), keys))

    def action_equation(self) -> None:
        if topic := self._topic():
            self.push_screen(equation_sheet(topic, self.current_theme.dark))

    def action_light_or_dark(self) -> None:
        self.theme = "textual-light" if self.current_theme.dark else "textual-dark"

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for owner, binding in self._keys(screen):
            run = partial(self.run_action, binding.action, owner)
            yield SystemCommand(binding.description, binding.tooltip, run)

    def _topic(self) -> Topic | None:
        return TOPICS.get(getattr(self.focused, "topic", ""))

    def _keys(self, screen: Screen[Any]) -> list[tuple[Any, Binding]]:
        """The keys that a screen and the application declare, and that work now. One an action."""
        declared = (b for owner in (screen, self) for b in Binding.make_bindings(owner.BINDINGS))
        active, keys = screen.active_bindings, dict[str, tuple[Any, Binding]]()
        for binding in (b for b in declared if b.key in active):
            keys.setdefault(binding.action, (active[binding.key].node, binding))
        return list(keys.values())


def _page(target: Run | Job) -> Page:
    if isinstance(target, Run):
        return Watch(target)
    return Watch(target.runs[0]) if target.runs and not target.report else JobPage(target)
