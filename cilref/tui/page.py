"""What all full screens share: a heading, a footer, and reading that never blocks a key."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer, Static

from cilref.tui.launcher import Launcher, explain

_T = TypeVar("_T")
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


def _attempt(work: Callable[[], _T]) -> _T | Exception:
    try:
        return work()
    except Exception as error:
        return error
