"""One probe image: its salient interactions, and Theorem 2 by hand."""

from typing import TYPE_CHECKING, Any, ClassVar

from rich.text import Text
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.widgets import DataTable, Static

from cilref.reports.portrait import portrait
from cilref.reports.terminal import bar, cell_text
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
        self._run, self._pairs, self._pair = run, pairs, pair
        self._probe: int | None = None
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
        self.found, self._probe = found, found.probe
        self.heading(found.title, f"{found.results.data}, {found.results.scale} scale")
        self._list(min(len(self._rows) - 1, 1))

    def on_resize(self) -> None:
        self._list(self.table.cursor_row)

    def _list(self, cursor: int) -> None:
        """Each interaction under both networks, on one scale. I(∅), an offset, has no bar."""
        if not (found := self.found):
            return
        values = [value or 0 for row in self._rows[1:] for value in row[2:4]]
        scale, names = (min([*values, 0]), max([*values, 0])), max(len(r[0]) for r in self._rows)
        room = max((self.size.width - 8 * self._cell - min(max(names, 2), 5) - 26) // 2, 2)
        self.table.clear(columns=True)
        self.table.add_column("S", width=min(max(names, 2), 5))
        self.table.add_columns(f"I(S) at step {found.k}", f"at step {found.t}")
        for letters, _, *effects, _, _ in self._rows:
            cells = [Text(cell_text(value, "+.3f").rjust(6)) for value in effects]
            for i in (0, 1) if letters != "∅" else ():
                cells[i] += bar(effects[i] or 0, None, scale, room, 2 + i)
            self.table.add_row(Text(letters, overflow="ellipsis"), *cells)
        self.table.move_cursor(row=cursor)
        self._draw()

    @property
    def _cell(self) -> int:
        return max(min((self.size.height - 7) // 8, self.size.width // 36) * 2, 2)

    @on(DataTable.RowHighlighted)
    def _draw(self) -> None:
        if not (found := self.found):
            return
        lit, _, before, _, forgotten, preserved = self._rows[self.table.cursor_row]
        share = f" ({forgotten / abs(before):.0%})" if before and forgotten is not None else ""
        lost, kept = cell_text(forgotten, ".3f"), cell_text(preserved, ".3f")
        fate = f"{lit}: forgotten {lost}{share}, preserved {kept}"
        if lit == "∅":
            lit, fate = "", "I(∅) is f with every patch masked. Every sum starts from it."
        self.show("#fate", Text(fate, "bold"))
        if found.image is not None:
            masked = "".join(self.masked)
            self.show("#portrait", portrait(found.image, found.patches, lit, masked, self._cell))
        visible = "".join(letter for letter in found.patches if letter not in self.masked)
        subset, lines = (
            found.subset(visible),
            [f"S = {visible or '∅'}   (capital letters mask and show)"],
        )
        for (step, *sums, _), says in zip(
            found.theorem_2(subset), found.verdicts(subset), strict=True
        ):
            f, total = (cell_text(value, "+.3f") for value in sums)
            lines.append(f"{step}: f(x_S) {f}  Σ I(U) {total}  {says}")
        self.show("#theorem", "\n".join([*lines, found.unit]))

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
            self._probe = ((self._probe or 1) + by - 1) % self.found.probes + 1
            self._load()

    def action_pair(self) -> None:
        pair = self._pairs[(self._pairs.index(self._pair) + 1) % len(self._pairs)]
        self._pair, self._probe = pair, self._probe if pair[0] == self._pair[0] else None
        self._load()
