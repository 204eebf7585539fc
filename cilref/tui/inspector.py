"""The image screen: one prediction, built up from its interactions, under two networks."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.widgets import Static

from cilref.reports.portrait import Term, portrait, waterfall
from cilref.runs.store import Run
from cilref.tui.page import BACK, EQUATION, Page, Panel

if TYPE_CHECKING:
    from cilref.reports.explaining import Explanation


class ImagePage(Page):
    ABOUT = (
        "Each bar starts where the one above it ends, so the interactions add up to the network's "
        "output. Click a patch, or type its capital letter, to mask or show it. The interactions "
        "that need it then drop out, and the others still add up to the output."
    )
    BINDINGS: ClassVar = [
        Binding("down,j", "move(1)", "Term", tooltip="Choose a term, and light up its patches"),
        Binding("up,k", "move(-1)", "Previous term", show=False),
        Binding("enter", "isolate", "Isolate", show=False, tooltip="Show only the lit patches"),
        Binding("x", "mask_all", "Mask all", tooltip="Mask every patch, or show them all again"),
        Binding("n", "probe(1)", "Next image", tooltip="The next probe image of this step"),
        Binding("b", "probe(-1)", "Previous image", show=False),
        Binding("p", "pair", "Pair", tooltip="The next pair of steps"),
        EQUATION,
        BACK,
    ]

    def __init__(self, run: Run, pairs: list[tuple[int, int]], pair: tuple[int, int]) -> None:
        super().__init__()
        self._run, self._pairs, self._pair = run, pairs, pair
        self._probe: int | None = None
        self._found: Explanation | None = None
        self._masked: set[str] = set()
        self._terms: list[Term] = []
        self._chosen = 0

    def body(self) -> ComposeResult:
        yield Static("Computing the interactions…", id="message", classes="shown")
        with Horizontal(id="probe"):
            yield Static(id="portrait")
            yield Panel("interactions", id="sum")
        yield Static(id="caption")

    @on(events.Mount)
    def _load(self) -> None:
        def read() -> "Explanation":
            from cilref.reports.explaining import Explanation  # torch: not on the UI's thread

            return Explanation(self._run, self._pair, self._probe)

        def keep(found: "Explanation") -> None:
            self._found, self._probe = found, found.probe
            self.heading(found.title, f"{found.results.data}, {found.results.scale} scale")
            self._draw()

        self.follow(read, keep, None)

    @property
    def _cell(self) -> int:
        """The width of a grid cell in characters: the largest even one that leaves room."""
        return 2 * max(min((self.size.height - 8) // 8, self.size.width // 40), 1)

    @on(events.Resize)
    def _draw(self) -> None:
        if not (found := self._found):
            return
        letters = "".join(letter for letter in found.patches if letter not in self._masked)
        visible = found.subset(letters)
        self._terms = found.terms(visible, max(4 * self._cell - 5, 5))
        self._chosen = min(max(self._chosen, 0), len(self._terms) - 1)
        term, width = self._terms[self._chosen], self.size.width - 2
        if found.image is not None:
            masked, width = "".join(self._masked), width - 8 * self._cell - 1
            picture = portrait(found.image, found.patches, term.letters, masked, self._cell)
            self.show("#portrait", picture)
        heads = [f"after step {step}" for step in found.steps]
        self.show("#sum", waterfall(self._terms, heads, width, self._chosen))
        hint = f"S = {letters or '∅'}. Click a patch or type its capital letter to mask or show it."
        self.show("#caption", "\n".join([term.meaning, *found.verdicts(visible), hint, found.unit]))

    def _mask(self, letters: set[str]) -> None:
        self._masked = letters
        self._draw()

    def on_key(self, event: events.Key) -> None:
        if self._found and event.character in self._found.patches:
            self._mask(self._masked ^ {str(event.character)})

    def on_click(self, event: events.Click) -> None:
        picture = self.query_one("#portrait").content_region
        if self._found and event.screen_offset in picture:
            x, y = event.screen_offset - picture.offset
            cell = 8 * (2 * y // self._cell) + x // self._cell
            hit = {name for name, cells in self._found.patches.items() if cell in np.ravel(cells)}
            self._mask(self._masked ^ hit)

    def action_move(self, by: int) -> None:
        self._chosen += by
        self._draw()

    def action_isolate(self) -> None:
        if self._found and (letters := self._terms[self._chosen].letters):
            self._mask(set(self._found.patches) - set(letters))

    def action_mask_all(self) -> None:
        if self._found:
            self._mask(set() if self._masked else set(self._found.patches))

    def action_probe(self, by: int) -> None:
        if self._found:
            self._probe = ((self._probe or 1) + by - 1) % self._found.probes + 1
            self._load()

    def action_pair(self) -> None:
        pair = self._pairs[(self._pairs.index(self._pair) + 1) % len(self._pairs)]
        self._pair, self._probe = pair, self._probe if pair[0] == self._pair[0] else None
        self._load()
