"""What all full screens share: a heading, a footer, launching, and reading that blocks no key."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from rich.console import RenderableType
from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer, Static

from cilref.config import InputError, Options
from cilref.runs.store import Run
from cilref.tui.jobs import Job

_T = TypeVar("_T")
Target = Run | Job | Path  # what a page shows; a Path is a saved report
BACK = Binding("escape", "app.pop_screen", "Back", show=False, tooltip="Go back; runs keep going")
EQUATION = Binding("e", "app.equation", "Equation", tooltip="The focused chart's equation and code")
VIM_KEYS: list[BindingType] = [
    Binding("j", "cursor_down", "Down", show=False),
    Binding("k", "cursor_up", "Up", show=False),
]
STATUS_STYLES = {
    "running": "bold #3b8fd4",
    "failed": "bold #d9574e",
    "damaged": "bold #d9574e",
    "stopped": "#d9801f",
}


class Launcher(App[None]):
    """The part of the application that its pages call on: the jobs that it has started."""

    def __init__(self, out: Path, options: Options) -> None:
        super().__init__()
        self.out, self.options = out, options
        self.jobs: list[Job] = []
        self._launching = asyncio.Lock()

    def page_of(self, target: Target) -> Screen[None]:
        raise NotImplementedError

    @work
    async def launch(self, prepare: Callable[[], Job], instead_of: "Page | None" = None) -> None:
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


class Page(Screen[None]):
    ABOUT = ""  # for the help screen

    @property
    def ui(self) -> Launcher:
        return cast(Launcher, self.app)

    def compose(self) -> ComposeResult:
        yield Static(Text("cilref", "bold"), id="heading")
        yield from self.body()
        yield Footer(show_command_palette=False, compact=True)

    def body(self) -> ComposeResult:
        yield from ()

    def heading(self, title: str, context: str = "") -> None:
        self.show("#heading", Text.assemble((title, "bold"), f"  {context}"))

    def show(self, target: str | Static, content: RenderableType) -> None:
        """A string is shown as it is, never as markup."""
        if isinstance(content, str):
            content = Text(content)
        else:
            self.app.console.render_lines(content)  # damaged data must fail here, not when painted
        (self.query_one(target, Static) if isinstance(target, str) else target).update(content)

    def follow(
        self,
        read: Callable[[], _T],
        draw: Callable[[_T], Any],
        every: float | None,
        after: float = 0,
    ) -> None:
        """Read in a thread, and draw what changed: once, or `every` so many seconds.

        It rests while another screen is on top, and a later call replaces it.
        """

        async def loop() -> None:
            drawn: Any = self  # nothing yet
            await asyncio.sleep(after)
            while True:
                if self.is_active:
                    found = await asyncio.to_thread(_attempt, read)
                    if self.is_active:
                        drawn = self._present(found, draw) if found != drawn else drawn
                        if every is None:
                            return
                await asyncio.sleep(every or 0.1)

        self.run_worker(cast(Any, loop), group="follow", exclusive=True)

    def _present(self, found: Any, draw: Callable[[Any], Any]) -> Any:
        if not isinstance(found, Exception):
            self.query("#message").set(display=False)
            if not isinstance(outcome := _attempt(lambda: draw(found)), Exception):
                return found
            found = outcome
        self.failed(found)
        return found

    def failed(self, error: Exception) -> None:
        """Reading or drawing failed: the screen stays up, and says why."""
        for message in self.query("#message").results(Static):
            message.update(Text(explain(error), "bold"))
            message.display = True


class Panel(Static, can_focus=True):
    """A framed chart or table. Its topic is what help and the equation key explain."""

    def __init__(self, topic: str, title: str = "", id: str | None = None) -> None:
        super().__init__(id=id, markup=False)
        self.topic, self.border_title = topic, Text(title)


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError | OSError) else f"This is damaged: {error!r}"


def _attempt(action: Callable[[], _T]) -> _T | Exception:
    try:
        return action()
    except Exception as error:
        return error
