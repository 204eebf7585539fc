"""The image screen: one prediction, built up from its interactions, as the steps go by."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from rich.text import Text
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import Static

from cilref.config import InputError, Probing
from cilref.reports import colours
from cilref.reports.portrait import Term, portrait, term_bars
from cilref.runs.store import Run
from cilref.tui import jobs, variables, worked
from cilref.tui.page import BACK, EQUATION, Page

if TYPE_CHECKING:
    from cilref.reports.explaining import Explanation, Verdict

_MASKING = "Click a patch to mask it."


@dataclass(frozen=True)
class _Choice:
    """What is shown: a probe of step k, under networks k and t."""

    k: int
    t: int
    probe: int | None = None  # None is the one that went furthest from right to wrong
    probing: Probing | None = None  # None is that of the run's results


class ImagePage(Page):
    ABOUT = (
        "Each column adds up to one network's output, which is its log-odds for the image's class. "
        "A red bar speaks against that class. To mask a patch, click it or type its capital "
        "letter. The interactions that need it then drop out, and the others still add up."
    )
    BINDINGS: ClassVar = [
        Binding(
            "right",
            "network(1)",
            "Step",
            key_display="←→",
            tooltip="Step through the later networks",
        ),
        Binding("left", "network(-1)", show=False),
        Binding("down,j", "move(1)", "Term", key_display="↑↓", tooltip="Choose an interaction"),
        Binding("up,k", "move(-1)", show=False),
        Binding("v", "values", "Values", show=False, tooltip="Raw or normalised values"),
        Binding("g", "variables", "Regions", tooltip="Nine regions, or the patches again"),
        Binding("n", "probe(1)", "Next", tooltip="The next image of this step"),
        Binding("b", "probe(-1)", "Previous image", show=False),
        Binding("s", "images", "Other images", show=False, tooltip="The next step's images"),
        Binding("enter", "isolate", "Isolate", show=False, tooltip="Show only the lit patches"),
        Binding("x", "mask_all", "Mask all", show=False, tooltip="Mask or show every patch"),
        EQUATION,
        BACK,
    ]

    def __init__(self, run: Run, pairs: list[tuple[int, int]], can_switch: bool) -> None:
        super().__init__()
        self._run = run
        self._pairs = pairs
        self._choice = _Choice(*min(pairs))
        self._found: Explanation | None = None
        self._can_switch = can_switch  # between the patches and nine regions
        self._normalised = False
        self._masked: set[str] = set()
        self._terms: list[Term] = []
        self._chosen = 1  # the strongest interaction

    def body(self) -> ComposeResult:
        yield Static("Computing the interactions…", id="message", classes="shown")
        yield Static(id="timeline")
        with VerticalScroll(can_focus=False):
            with Horizontal(id="probe"):
                yield Static(id="portrait")
                with Vertical(id="beside"):
                    yield Static(id="sum")
                    yield Static(id="verdicts")
            yield Static(id="caption")
            yield Static(id="worked")

    def on_mount(self) -> None:
        self._load(self._choice)

    def _load(self, choice: _Choice) -> None:
        def read() -> "Explanation":
            from cilref.reports.explaining import Explanation  # torch: not on the UI's thread

            return Explanation(self._run, (choice.k, choice.t), choice.probe, choice.probing)

        self._choice = choice
        self.follow(read, self._keep, None)

    def _keep(self, found: "Explanation") -> None:
        self._found = found
        self._choice = replace(self._choice, probe=found.probe, probing=found.probing)
        self.heading(found.title, found.probing.variables_name)
        self._draw()

    @property
    def _cell(self) -> int:
        """The width of a grid cell in characters: the largest even one that leaves room."""
        by_height = (self.size.height - 8) // 8
        by_width = self.size.width // 34
        return 2 * max(min(by_height, by_width), 1)

    @on(events.Resize)
    def _draw(self) -> None:
        found = self._found
        if not found:
            return
        visible = found.subset("".join(set(found.patches) - self._masked))
        count = max(4 * self._cell - 9, 3)  # what leaves the sum as tall as the picture
        self._terms = found.terms(visible, count, self._normalised)
        self._chosen = min(max(self._chosen, 0), len(self._terms) - 1)
        term = self._terms[self._chosen]

        width = self.size.width - 2
        self.show("#timeline", _timeline(found.verdicts(visible), found.steps[1], width))
        if found.image is not None:
            masked = "".join(self._masked)
            picture = portrait(found.image, found.patches, term.letters, masked, self._cell)
            self.show("#portrait", picture)
            width -= 8 * self._cell + 1
        heads = [f"after step {step}" for step in found.steps]
        digits = found.digits(self._normalised)
        self.show("#sum", term_bars(self._terms, heads, width, self._chosen, digits))
        masking = f"Visible: {found.letters(visible) or 'no patch'}." if self._masked else _MASKING
        self.show("#verdicts", "\n".join([*found.verdict_lines(visible), masking]))
        offer = " Press v for raw values." if self._normalised else " Press v to see that."
        self.show("#caption", f"{term.meaning}\n{found.unit(self._normalised)}{offer}")
        self.show("#worked", self.worked())

    def topic(self) -> str:
        return "interactions"

    def worked(self) -> str:
        found = self._found
        letters = self._terms[self._chosen].letters if self._terms else ""
        if not (found and letters):
            return ""
        S = found.subset(letters)
        style = f".{found.digits(False)}f"
        lines = [worked.eq_2_in_symbols(letters)]
        for step, outputs, effects in zip(found.steps, found.outputs, found.raw, strict=True):
            f = worked.by_letters(outputs, found.subset)
            numbers = worked.eq_2_in_numbers(letters, f, float(effects[S]), style)
            lines.append(f"{numbers}   after step {step}")

        normalised_style = f".{found.digits(True)}f"
        divisions = []
        for row, normaliser in enumerate(found.normalisers.tolist()):
            raw = worked.number(float(found.raw[row, S]), ".3g")
            quotient = worked.number(float(found.normalised[row, S]), normalised_style)
            divisions.append(f"{raw} / {normaliser:.3g} = {quotient}")
        lines.append(f"normalised: {', and '.join(divisions)}")
        before, after = found.normalised[:, S].tolist()
        lines.append(worked.eq_4(before, after, *found.split(S), normalised_style))
        return "\n".join(lines)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "variables" or self._can_switch

    def action_network(self, by: int) -> None:
        choice = replace(self._choice, t=self._choice.t + by)
        if (choice.k, choice.t) in self._pairs:
            self._load(choice)

    def action_probe(self, by: int) -> None:
        if self._found and self._choice.probe:
            place = (self._choice.probe - 1 + by) % self._found.probes
            self._load(replace(self._choice, probe=place + 1))

    def action_images(self) -> None:
        later = [pair for pair in self._pairs if pair[0] > self._choice.k]
        k, t = min(later or self._pairs)
        self._load(_Choice(k, t, None, self._choice.probing))

    def action_values(self) -> None:
        self._normalised = not self._normalised
        self._draw()

    async def action_variables(self) -> None:
        """Show the same image measured in the other way, and first measure it if need be."""
        if not self._found:
            return
        try:
            wanted = self._run.saved().probing
            if wanted == self._found.probing:
                wanted = variables.other_probing(self._run)
            is_measured = variables.is_measured(self._run, wanted)
        except Exception as error:  # the folder is damaged or gone
            self.failed(error)
            return
        if is_measured:
            self._switch_to(wanted)
            return
        job = await self.ui.start(lambda: jobs.other_variables(self._run))
        if job:
            self._await_measuring(job, wanted)

    def _await_measuring(self, job: jobs.Job, wanted: Probing) -> None:
        def draw(status: str) -> None:
            if status == "running":
                self.say(f"Measuring {wanted.variables_name}. Nothing is trained again…")
            elif variables.is_measured(self._run, wanted):
                self._switch_to(wanted)
            else:
                raise InputError(f"The run could not be measured again. {job.cause}")

        self.follow(lambda: job.status, draw, 0.25)

    def _switch_to(self, probing: Probing) -> None:
        self._masked = set()
        self._load(replace(self._choice, probing=probing))

    def action_move(self, by: int) -> None:
        self._chosen += by
        self._draw()

    def action_isolate(self) -> None:
        letters = self._terms[self._chosen].letters if self._terms else ""
        if self._found and letters:
            self._mask(set(self._found.patches) - set(letters))

    def action_mask_all(self) -> None:
        if self._found:
            self._mask(set() if self._masked else set(self._found.patches))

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

    def _mask(self, letters: set[str]) -> None:
        self._masked = letters
        self._draw()


def _timeline(verdicts: "dict[int, Verdict]", shown: int, width: int) -> Text:
    """Whether each step's network is right about the image, for as many steps as fit."""
    line = Text("Right or wrong after step ")
    room = max((width - len(line)) // 6, 1)
    steps = list(verdicts)
    first = max(min(steps.index(shown) - room // 2, len(steps) - room), 0)
    for step in steps[first : first + room]:
        mark = verdicts[step].mark
        colour = colours.FALL if mark == "✗" else ""
        opening, closing = "[]" if step == shown else "  "
        style = "bold" if step == shown else ""
        line += Text.assemble(f"{opening}{step} ", (mark, colour), closing, style=style)
    return line
