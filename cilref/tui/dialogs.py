"""Sheets over a screen: help, an equation, a log, and the question on quitting."""

from typing import ClassVar

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Static

from cilref.reports.topics import Topic


class Sheet(ModalScreen[None]):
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
            "[b $accent]s[/]    stop it and quit; it can resume\n"
            "[b $accent]l[/]    leave it going and quit\n"
            "[b $accent]Esc[/]  stay"
        )


def help_sheet(about: str, topic: Topic | None, keys: list[tuple[str, Binding]]) -> Sheet:
    table = Table.grid(padding=(0, 2))
    for key, binding in keys:
        table.add_row(Text(key, "bold"), Text(binding.tooltip or binding.description))
    chart = [Text(), Text(topic.title, "bold"), Text(topic.meaning)] if topic else []
    return Sheet("Help", Group(Text(about), Text(), table, *chart))


def equation_sheet(topic: Topic, dark: bool) -> Sheet:
    from rich.syntax import Syntax  # Pygments would delay the first paint

    theme = "monokai" if dark else "friendly"
    source = Syntax(topic.source(), "python", theme=theme, word_wrap=True)
    parts = Text(topic.meaning), Text(), Text(topic.equation, "bold"), Text(), source
    return Sheet(topic.title, Group(*parts))
