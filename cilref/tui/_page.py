"""What all full screens share: a heading, a footer, and reading that never blocks a key."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer, Static

if TYPE_CHECKING:
    from cilref.tui.app import _App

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
    def ui(self) -> "_App":
        return cast("_App", self.app)

    def compose(self) -> ComposeResult:
        yield Static(Text("cilref", "bold"), id="heading")
        yield from self.body()
        yield Footer(show_command_palette=False, compact=True)

    def body(self) -> ComposeResult:
        yield from ()

    def heading(self, title: str, context: str = "") -> None:
        self.show("#heading", Text.assemble((title, "bold"), f"  {context}"))

    def show(self, selector: str, content: RenderableType) -> None:
        """A string is shown as it is, never as markup."""
        self.query_one(selector, Static).update(
            Text(content) if isinstance(content, str) else content
        )

    def follow(
        self, read: Callable[[], _T], draw: Callable[[_T], Any], every: float | None
    ) -> None:
        """Read in a thread, and draw what changed: once, or `every` so many seconds."""

        async def loop() -> None:
            last: Any = self
            while True:
                if self.is_current:
                    try:
                        if (found := await asyncio.to_thread(read)) != last and self.is_attached:
                            draw(last := found)
                    except Exception as error:
                        last = self
                        self.failed(error)
                    if every is None:
                        return
                await asyncio.sleep(every or 0.1)

        self.run_worker(cast(Any, loop), group="follow", exclusive=True)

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
