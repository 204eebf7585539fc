"""The application: its screens, and the keys that work everywhere."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual import work
from textual.app import SystemCommand
from textual.binding import Binding
from textual.screen import Screen

from cilref.config import InputError
from cilref.reports.report import Report
from cilref.reports.topics import TOPICS, Topic
from cilref.runs.store import Run, find_runs
from cilref.tui.dialogs import Quitting, equation_sheet, help_sheet
from cilref.tui.home import Home
from cilref.tui.page import Launcher, Target
from cilref.tui.progress import JobPage
from cilref.tui.reading import Reading
from cilref.tui.watch import Watch


class CilrefApp(Launcher):
    TITLE = "cilref"
    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (80, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (36, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar = [
        Binding("question_mark,f1", "help", "Help", tooltip="This screen, and its keys"),
        Binding("t", "light_or_dark", "Theme", show=False, tooltip="Light or dark"),
        Binding("q", "quit", "Quit", tooltip="Quit; it asks if something is running"),
    ]

    def get_default_screen(self) -> Screen[None]:
        return Home()

    def page_of(self, target: Target) -> Screen[None]:
        if isinstance(target, Path):
            return Reading(partial(Report.load, target))
        if isinstance(target, Run):
            return Watch(target)
        return Watch(target.runs[0]) if target.runs and not target.report else JobPage(target)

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
            with suppress(OSError, InputError):
                if run.status() == "running" and not run.saved().config.tracked:
                    live.append(run)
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
