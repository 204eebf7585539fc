"""What all screens share: a heading, a footer, panels, launching, and reading in a thread."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from rich.console import RenderableType
from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.screen import ModalScreen, Screen
from textual.widgets import Footer, Static

from cilref.commands.options import Options
from cilref.reports.blocks import printable
from cilref.runs.store import Run
from cilref.tui.jobs import Job

_T = TypeVar("_T")
Target = Run | Job | Path  # what a page shows; a Path is a saved report
BACK = Binding("escape", "app.pop_screen", "Back", tooltip="Go back; runs keep going")
EQUATION = Binding("e", "app.equation", "Equation", tooltip="The focused chart's equation and code")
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
                return self.complain(error)
            show = self.switch_screen if self.screen is instead_of else self.push_screen
            await show(self.page_of(job))

    def complain(self, error: Exception) -> None:
        self.notify(in_words(error), severity="error", markup=False, timeout=15)

    def _start(self, prepare: Callable[[], Job]) -> Job:
        job = prepare()
        if same := next((j for j in self.jobs if j.log == job.log and j.status == "running"), None):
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
        self.show("#heading", Text.assemble((printable(title), "bold"), "  ", printable(context)))

    def show(self, target: str | Static, content: RenderableType) -> None:
        if isinstance(content, str):
            content = as_text(content)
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
            message.update(Text(in_words(error), "bold"))
            message.display = True


class Panel(Static, can_focus=True):
    """A framed chart or table. Its topic is what help and the equation key explain."""

    def __init__(self, topic: str, title: str = "", foot: str = "", id: str | None = None) -> None:
        super().__init__(id=id, markup=False)
        self.topic, self.border_title, self.border_subtitle = topic, Text(title), foot


class Sheet(ModalScreen[None]):
    """Text over a screen: help, an equation or a log."""

    BINDINGS: ClassVar = [
        Binding("escape,q,question_mark,e,l", "dismiss", "Close"),
        Binding("j", "scroll(1)", "Down"),
        Binding("k", "scroll(-1)", "Up"),
    ]

    def __init__(self, title: str, content: RenderableType) -> None:
        super().__init__()
        self._title, self._content = title, content

    def compose(self) -> ComposeResult:
        with VerticalScroll() as sheet:
            sheet.border_title, sheet.border_subtitle = Text(self._title), "↑↓ scroll, Esc closes"
            yield Static(self._content)

    def action_scroll(self, lines: int) -> None:
        self.query_one(VerticalScroll).scroll_relative(y=lines, animate=False)


def as_text(string: str) -> Text:
    """Names come from users' files, so neither markup nor control characters may take effect."""
    return Text("\n".join(printable(string.split("\n"))))


def in_words(error: Exception) -> str:
    expected = isinstance(error, ValueError | OSError)
    return as_text(str(error) if expected else f"This is damaged: {error!r}").plain


def _attempt(action: Callable[[], _T]) -> _T | Exception:
    try:
        return action()
    except Exception as error:
        return error
