"""The application, and the keys that work everywhere: playground, help, equation and quit."""

import asyncio
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, ClassVar

from rich.console import Group
from rich.table import Table
from rich.text import Text
from textual import work
from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding
from textual.screen import ModalScreen, Screen
from textual.widgets import Static

from cilref.config import InputError
from cilref.reports.blocks import Report
from cilref.runs.store import Run, find_runs
from cilref.tui.home import Home
from cilref.tui.job_page import JobPage
from cilref.tui.page import Launcher, Page, Sheet, Target
from cilref.tui.playground import Playground
from cilref.tui.report_page import ReportPage
from cilref.tui.run_page import RunPage
from cilref.tui.topics import TOPICS, Topic


def _end_with_the_terminal() -> None:
    """End as a hangup signal would, since a terminal can go away without one. Jobs go on.

    Textual would read the dead terminal for ever, and cannot exit, because that needs drawing.
    """
    while os.isatty(0):
        time.sleep(0.5)
    os._exit(129)


class Quitting(ModalScreen[bool | None]):
    """Gives True to stop what is running, False to leave it going, and None to stay."""

    BINDINGS: ClassVar = [
        Binding("s", "dismiss(True)", "Stop and quit"),
        Binding("l", "dismiss(False)", "Leave running and quit"),
        Binding("escape", "dismiss(None)", "Stay"),
    ]

    def compose(self) -> ComposeResult:
        yield Static(
            "[b]Something is still running.[/]\n\n"
            "[b]s[/]    stop it and quit; it can resume\n"
            "[b]l[/]    leave it going and quit\n"
            "[b]Esc[/]  stay"
        )


class CilrefApp(Launcher):
    TITLE = "cilref"
    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (80, "wide"), (138, "vast")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (40, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar = [
        Binding("p,f2", "playground", "Playground", tooltip="A toy network whose rules you set"),
        Binding("question_mark,f1", "help", "Help", tooltip="This screen, and its keys"),
        Binding("t", "light_or_dark", "Theme", show=False, tooltip="Light or dark"),
        Binding("q", "quit", "Quit", tooltip="Quit; it asks if something is running"),
    ]

    def on_mount(self) -> None:
        if not self.is_headless:
            Thread(target=_end_with_the_terminal, daemon=True).start()
        if not find_runs(self.out) and not any(self.out.glob("*.json")):
            self.action_playground()

    def get_default_screen(self) -> Screen[None]:
        return Home()

    def page_of(self, target: Target) -> Screen[None]:
        if isinstance(target, Path):
            return ReportPage(partial(Report.load, target))
        if isinstance(target, Run):
            return RunPage(target)
        return RunPage(target.runs[0]) if target.runs and not target.report else JobPage(target)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "playground" or not isinstance(self.screen, Playground)

    def action_playground(self) -> None:
        self.push_screen(Playground())

    async def action_quit(self) -> None:
        if not isinstance(self.screen, Quitting):
            self._quit()

    @work(exclusive=True, group="quit")
    async def _quit(self) -> None:
        async with self._launching:
            live = await asyncio.to_thread(self._live_runs)
        if live or any(job.status == "running" for job in self.jobs):
            stop = await self.push_screen_wait(Quitting())
            if stop is None:
                return
            if stop:
                await self._stop_all(live)
        self.exit()

    async def _stop_all(self, live: list[Run]) -> None:
        await asyncio.gather(*(asyncio.to_thread(job.stop) for job in self.jobs))
        for run in live:
            with suppress(OSError):  # someone else's
                run.request_stop()

    def _live_runs(self) -> list[Run]:
        live = []
        for run in find_runs(self.out):
            with suppress(OSError, InputError):
                if run.status() == "running" and not run.saved().config.tracked:
                    live.append(run)
        return live

    def action_help(self) -> None:
        keys = Table.grid(padding=(0, 2))
        for _, key in self._keys(self.screen):
            keys.add_row(Text(self.get_key_display(key), "bold"), key.tooltip or key.description)
        about = self.screen.ABOUT if isinstance(self.screen, Page) else ""
        topic = self._topic()
        chart = [Text(), Text(topic.title, "bold"), Text(topic.meaning)] if topic else []
        self.push_screen(Sheet("Help", Group(Text(about), "", keys, *chart)))

    def action_equation(self) -> None:
        from rich.syntax import Syntax  # Pygments would delay the first paint

        topic = self._topic()
        if not (topic and isinstance(self.screen, Page)):
            return
        parts = [Text(topic.meaning), Text(topic.equation, "bold")]
        worked = self.screen.worked()
        if worked:
            parts.append(Text(f"With the chosen interaction's numbers:\n{worked}"))
        theme = "monokai" if self.current_theme.dark else "friendly"
        source = Syntax(topic.source(), "python", theme=theme, word_wrap=True)
        self.push_screen(Sheet(topic.title, Group(Text("\n\n").join(parts), "", source)))

    def action_light_or_dark(self) -> None:
        self.theme = "textual-light" if self.current_theme.dark else "textual-dark"

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for owner, binding in self._keys(screen):
            run = partial(self.run_action, binding.action, owner)
            yield SystemCommand(binding.description, binding.tooltip, run)

    def _topic(self) -> Topic | None:
        return TOPICS.get(self.screen.topic()) if isinstance(self.screen, Page) else None

    def _keys(self, screen: Screen[Any]) -> list[tuple[Any, Binding]]:
        """For each action that works now, its first key and the widget that owns it."""
        active = screen.active_bindings
        keys: dict[str, tuple[Any, Binding]] = {}
        for binding in Binding.make_bindings([*screen.BINDINGS, *self.BINDINGS]):
            if binding.key in active and binding.description:
                keys.setdefault(binding.action, (active[binding.key].node, binding))
        return list(keys.values())
