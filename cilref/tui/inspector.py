"""One probe image: its salient interactions, and Theorem 2 by hand."""

from typing import TYPE_CHECKING, Any, ClassVar

from rich.text import Text
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.widgets import DataTable, Static

from cilref.reports.portrait import portrait
from cilref.reports.terminal import cell_text
from cilref.runs.store import Run
from cilref.tui.page import BACK, EQUATION, VIM_KEYS, Page

if TYPE_CHECKING:
    from cilref.reports.explaining import Explanation

_LISTED = 300


class _Interactions(DataTable[Text]):
    topic = "interactions"
    BINDINGS: ClassVar = VIM_KEYS


class Inspect(Page):
    ABOUT = (
        "Moving through the list lights up an interaction's patches. Type a patch's capital letter "
        "to mask or show it, or press Enter to show only the lit ones: the output f(x_S) always "
        "equals the sum of the interactions among the visible patches."
    )
    BINDINGS: ClassVar = [
        Binding("n", "probe(1)", "Next image", tooltip="The next probe of this step"),
        Binding("b", "probe(-1)", "Previous image", show=False),
        Binding("p", "pair", "Pair", tooltip="The next pair of steps (k, t)"),
        Binding("x", "reset", "Mask all/none", tooltip="Mask every patch, or show them all"),
        EQUATION,
        BACK,
    ]

    def __init__(self, run: Run, pairs: list[tuple[int, int]], pair: tuple[int, int]) -> None:
        super().__init__()
        self._run, self._pairs, self._pair, self._probe = run, pairs, pair, 1
        self.found: Explanation | None = None
        self.masked: set[str] = set()
        self._rows: list[list[Any]] = []

    def body(self) -> ComposeResult:
        self.table = _Interactions(cursor_type="row")
        yield Static("Computing the interactions…", id="message", classes="shown")
        with Horizontal(id="probe"):
            yield Static(id="portrait")
            yield self.table
        yield Static(id="fate")
        yield Static(id="theorem")

    @on(events.Mount)
    def _load(self) -> None:
        def read() -> tuple["Explanation", list[list[Any]]]:
            from cilref.reports.explaining import Explanation  # torch: not on the UI's thread

            found = Explanation.of(self._run, self._pair, self._probe)
            return found, found.salient()[:_LISTED]

        self.follow(read, self._fill, None)

    def _fill(self, loaded: tuple["Explanation", list[list[Any]]]) -> None:
        found, self._rows = loaded
        self.found = found
        self.heading(found.title, f"{found.results.data}, {found.results.scale} scale")
        columns = "patches", f"I at {found.k}", f"I at {found.t}", "salient at", "forgotten"
        self.table.clear(columns=True).add_columns(*columns)
        for letters, steps, before, after, lost, _ in self._rows:
            numbers = [Text(cell_text(v, ".3f"), justify="right") for v in (before, after, lost)]
            self.table.add_row(Text(letters), *numbers[:2], Text(steps), numbers[2])
        self._draw()

    @on(events.Resize)
    @on(DataTable.RowHighlighted)
    def _draw(self) -> None:
        if not (found := self.found):
            return
        lit, fate = "", "No interaction is salient: the output does not depend on the patches."
        if self._rows:
            lit, _, before, _, forgotten, preserved = self._rows[self.table.cursor_row]
            share = f" ({forgotten / abs(before):.0%})" if before and forgotten is not None else ""
            lost, kept = cell_text(forgotten, ".3f"), cell_text(preserved, ".3f")
            fate = f"{lit}: forgotten {lost}{share}, preserved {kept}"
        self.show("#fate", Text(fate, "bold"))
        if found.image is not None:
            cell = max(min((self.size.height - 6) // 8, self.size.width // 30) * 2, 2)
            masked = "".join(self.masked)
            self.show("#portrait", portrait(found.image, found.patches, lit, masked, cell))
        visible = "".join(letter for letter in found.patches if letter not in self.masked)
        lines = [f"S = {visible or '∅'}   (capital letters mask and show)"] + [
            f"{step}: f(x_S) {f:+.4f}  Σ I(U) {total:+.4f}  salient {salient:+.4f}"
            for step, f, total, salient in found.theorem_2(found.subset(visible))
        ]
        self.show("#theorem", "\n".join(lines))

    def on_data_table_row_selected(self) -> None:
        if self.found:
            self.masked = set(self.found.patches) - set(self._rows[self.table.cursor_row][0])
            self._draw()

    def on_key(self, event: events.Key) -> None:
        if self.found and event.character in self.found.patches:
            self.masked ^= {str(event.character)}
            self._draw()

    def action_reset(self) -> None:
        self.masked = set() if self.masked or not self.found else set(self.found.patches)
        self._draw()

    def action_probe(self, by: int) -> None:
        if self.found:
            self._probe = (self._probe + by - 1) % self.found.probes + 1
            self._load()

    def action_pair(self) -> None:
        pair = self._pairs[(self._pairs.index(self._pair) + 1) % len(self._pairs)]
        self._pair, self._probe = pair, self._probe if pair[0] == self._pair[0] else 1
        self._load()
