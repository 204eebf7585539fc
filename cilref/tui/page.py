"""What all screens share: a heading, a footer, tabs, panels, launching, and reading in a thread."""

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
from textual.widgets import Footer, Static, Tab, Tabs

from cilref.commands.options import Options
from cilref.reports.blocks import printable
from cilref.runs.store import Run
from cilref.tui.jobs import Job

_T = TypeVar("_T")
Target = Run | Job | Path  # what a page shows; a Path is a saved report
BACK = Binding("escape", "app.pop_screen", "Back", tooltip="Go back; runs keep going")
EQUATION = Binding("e", "app.equation", "Equation", tooltip="This chart's equation, and its code")
TAB_KEYS = [
    Binding("right,tab", "next_tab(1)", "View", key_display="←→", tooltip="Move between the tabs"),
    Binding("left,shift+tab", "next_tab(-1)", show=False),
]
STATUS_STYLES = {"running": "bold", "failed": "bold reverse", "damaged": "bold reverse"}


class Launcher(App[None]):
    """The part of the application that its pages call on: the jobs that it has started."""

    def __init__(self, out: Path, options: Options) -> None:
        super().__init__()
        self.out = out
        self.options = options
        self.jobs: list[Job] = []
        self._launching = asyncio.Lock()

    def page_of(self, target: Target) -> Screen[None]:
        raise NotImplementedError

    @work
    async def launch(self, prepare: Callable[[], Job], instead_of: "Page | None" = None) -> None:
        """Start the job, and show it."""
        job = await self.start(prepare)
        if job:
            show = self.switch_screen if self.screen is instead_of else self.push_screen
            await show(self.page_of(job))

    async def start(self, prepare: Callable[[], Job]) -> Job | None:
        """What is already running is not started twice. None if it is refused, and it says why."""
        if self._launching.locked():
            return None
        async with self._launching:
            try:
                return await asyncio.to_thread(self._start, prepare)
            except Exception as error:
                self.complain(error)
                return None

    def complain(self, error: Exception) -> None:
        self.notify(in_words(error), severity="error", markup=False, timeout=15)

    def _start(self, prepare: Callable[[], Job]) -> Job:
        job = prepare()
        for earlier in self.jobs:
            if earlier.log == job.log and earlier.status == "running":
                return earlier
        if job.report or not any(run.status() == "running" for run in job.runs):
            job.start()
            self.jobs[:] = [*(other for other in self.jobs if other.log != job.log), job]
        return job


class Page(Screen[None]):
    ABOUT = ""  # for the help screen
    BINDINGS: ClassVar = [
        Binding("pagedown", "scroll(10)", show=False),
        Binding("pageup", "scroll(-10)", show=False),
    ]

    @property
    def ui(self) -> Launcher:
        return cast(Launcher, self.app)

    def topic(self) -> str:
        """What help and the equation key explain: one of `TOPICS`, if any."""
        return ""

    def worked(self) -> str:
        """That topic's equation, with the numbers that are on the screen."""
        return ""

    def compose(self) -> ComposeResult:
        yield Static(Text("cilref", "bold"), id="heading")
        yield from self.body()
        yield Footer(show_command_palette=False, compact=True)

    def body(self) -> ComposeResult:
        yield from ()

    def action_scroll(self, lines: int) -> None:
        for pane in self.query(VerticalScroll):
            pane.scroll_relative(y=lines, animate=False)

    def heading(self, title: str, context: str = "") -> None:
        self.show("#heading", Text.assemble((printable(title), "bold"), "  ", printable(context)))

    def show(self, target: str | Static, content: RenderableType) -> None:
        if isinstance(content, str):
            content = as_text(content)
        else:
            self.app.console.render_lines(content)  # damaged data must fail here, not when painted
        widget = self.query_one(target, Static) if isinstance(target, str) else target
        widget.update(content)

    def say(self, message: str) -> None:
        """Above the page's content, until something is next drawn."""
        for line in self.query("#message").results(Static):
            line.update(as_text(message))
            line.display = True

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
                await self._until_active()
                found = await asyncio.to_thread(_attempt, read)
                await self._until_active()
                if found != drawn:
                    drawn = self._present(found, draw)
                if every is None:
                    return
                await asyncio.sleep(every)

        self.run_worker(cast(Any, loop), group="follow", exclusive=True)

    async def _until_active(self) -> None:
        while not self.is_active:
            await asyncio.sleep(0.1)

    def _present(self, found: Any, draw: Callable[[Any], Any]) -> Any:
        """Draw it, and give it back. If reading or drawing has failed, that gives the error."""
        error = found
        if not isinstance(found, Exception):
            self.query("#message").set(display=False)
            error = _attempt(lambda: draw(found))
        if isinstance(error, Exception):
            self.failed(error)
            return error
        return found

    def failed(self, error: Exception) -> None:
        """Reading or drawing failed: the screen stays up, and says why."""
        self.say(in_words(error))


class TabbedPage(Page):
    TABS: ClassVar[dict[str, str]] = {}  # each tab's id, and its name

    def __init__(self) -> None:
        super().__init__()
        self.tab = next(iter(self.TABS))

    def tab_bar(self) -> Tabs:
        tabs = Tabs(*(Tab(name, id=f"tab-{tab}") for tab, name in self.TABS.items()))
        tabs.can_focus = False
        return tabs

    def open_tab(self, tab: str) -> None:
        self.query_one(Tabs).active = f"tab-{tab}"

    def action_next_tab(self, by: int) -> None:
        tabs = list(self.TABS)
        active = self.query_one(Tabs).active.removeprefix("tab-")  # `self.tab` lags a quick key
        self.open_tab(tabs[(tabs.index(active or self.tab) + by) % len(tabs)])

    def on_tabs_tab_activated(self, event: Tabs.TabActivated) -> None:
        self.tab = str(event.tab.id).removeprefix("tab-")
        self.tab_changed()

    def tab_changed(self) -> None:
        raise NotImplementedError


class Panel(Static):
    """A framed chart or table."""

    def __init__(self, title: str = "", id: str | None = None, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes, markup=False)
        self.border_title = Text(title)


class Sheet(ModalScreen[None]):
    """Text over a screen: help, an equation or a log."""

    BINDINGS: ClassVar = [
        Binding("escape,q,question_mark,e,l", "dismiss", "Close"),
        Binding("j", "scroll(1)", "Down"),
        Binding("k", "scroll(-1)", "Up"),
    ]

    def __init__(self, title: str, content: RenderableType) -> None:
        super().__init__()
        self._title = title
        self._content = content

    def compose(self) -> ComposeResult:
        with VerticalScroll() as sheet:
            sheet.border_title = Text(self._title)
            sheet.border_subtitle = "↑↓ scroll, Esc closes"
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
