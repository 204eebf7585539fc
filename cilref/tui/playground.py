"""The playground: a toy network whose rules one can switch, and Eq. 2 and 4 on its outputs."""

from functools import partial
from typing import ClassVar

from rich.columns import Columns
from rich.console import Group
from rich.text import Text
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, VerticalScroll
from textual.widgets import Static

from cilref.reports.bars import Bar
from cilref.reports.colours import FORGOTTEN, PRESERVED
from cilref.reports.portrait import CHOSEN, GREY, half_blocks, pixels_of, sign_colour
from cilref.tui import jobs, toy, worked
from cilref.tui.page import BACK, EQUATION, TAB_KEYS, Panel, TabbedPage

_INTERACTIONS = [letters for letters in toy.SUBSETS if letters]
_LOADING = "Loading the equations…"
_FIRST = (
    "This cat has three patches: A is its ears, B its eyes and C its mouth. f(S) is the network's "
    "evidence for a cat when only the patches in S are visible."
)
_LATER = (
    "The network goes on to learn other classes, which changes its rules. These are the later "
    "network's outputs. What has it kept of each interaction?"
)
_number = partial(worked.number, style="g")


class Playground(TabbedPage):
    ABOUT = (
        "The keys 1, 2 and 3 switch the toy network's rules on and off, and Eq. 2 finds the rules "
        "again from its eight outputs alone. The keys 4, 5 and 6 change each rule in a later "
        "network, and Eq. 4 says what that has preserved. A real run first divides each network's "
        "interactions by its scale, which the playground leaves out."
    )
    TABS: ClassVar = {"first": "What is an interaction?", "later": "What is forgetting?"}
    BINDINGS: ClassVar = [
        *TAB_KEYS,
        Binding("down,j", "move(1)", "Term", key_display="↑↓", tooltip="Choose an interaction"),
        Binding("up,k", "move(-1)", show=False),
        *(
            Binding(str(i + 1), f"switch({i})", f"Switch the rule {rule.name}", show=False)
            for i, rule in enumerate(toy.RULES)
        ),
        *(
            Binding(str(i + 4), f"change({i})", f"Change the later rule {rule.name}", show=False)
            for i, rule in enumerate(toy.RULES)
        ),
        Binding(
            "r", "quick", "Train a real one", tooltip="Train the baseline, and watch it forget"
        ),
        EQUATION,
        BACK,
    ]

    def __init__(self) -> None:
        super().__init__()
        self._on = [True, True, False]
        self._changes = ["halved", "kept", "kept"]
        self._chosen = "BC"
        self._found: toy.Measured | None = None

    def topic(self) -> str:
        return "interactions" if self.tab == "first" else "forgetting"

    def body(self) -> ComposeResult:
        yield Static(id="message")
        yield self.tab_bar()
        parts = {
            "first": (_FIRST, "The network's rules", "Its interactions, by Eq. 2"),
            "later": (_LATER, "The later network's rules", "Each interaction, split by Eq. 4"),
        }
        with VerticalScroll(can_focus=False):
            for name, (introduction, rules, bars) in parts.items():
                with Container(id=name, classes="part"):
                    yield Static(introduction, classes="introduction")
                    yield Static(classes="copies")
                    with Container(classes="below"):
                        with Container(classes="panels"):
                            yield Panel(rules, classes="rules")
                            yield Panel(bars, classes="bars")
                        yield Static(classes="working")

    def on_mount(self) -> None:
        self.heading("Playground", "a toy network that looks for a cat, and needs no training")
        self._draw()
        self.call_after_refresh(self._measure)  # torch loads only after the first paint

    def _weights(self) -> tuple[list[float], list[float]]:
        """Of the rules, in the first network and in the later one."""
        first: list[float] = []
        later = []
        for rule, is_on, change in zip(toy.RULES, self._on, self._changes, strict=True):
            first.append(rule.weight if is_on else 0)
            later.append(first[-1] * toy.CHANGES[change])
        return first, later

    def _measure(self) -> None:
        self.follow(partial(toy.measure, *self._weights()), self._keep, None)

    def _keep(self, found: toy.Measured) -> None:
        self._found = found
        self._draw()

    def tab_changed(self) -> None:
        for part in self.query(".part"):
            part.set_class(part.id == self.tab, "chosen")

    @on(events.Resize)
    def _draw(self) -> None:
        found = self._found
        zoom = 2 if self.size.width >= 138 and self.size.height >= 44 else 1
        self.tab_changed()
        self.show("#first .rules", self._first_rules())
        self.show("#later .rules", self._later_rules())
        for network, part in enumerate(self.TABS):
            outputs = found.outputs[network] if found else None
            self.show(f"#{part} .copies", _copies(outputs, self._chosen, zoom))
        if not found:
            self.show("#first .bars", _LOADING)
            self.show("#later .bars", _LOADING)
            return
        self.show("#first .bars", _effect_bars(found, self._chosen))
        self.show("#later .bars", _split_bars(found, self._chosen))
        self.show("#first .working", _eq_2(found, self._chosen))
        self.show("#later .working", _eq_4(found, self._chosen))

    def _first_rules(self) -> Text:
        lines = []
        for i, rule in enumerate(toy.RULES):
            state = "[on] " if self._on[i] else "[off]"
            text = f"{state} {rule.name} adds {rule.weight}"
            lines.append(_keyed(i + 1, text, self._on[i]))
        lines.append(Text(f"Without any rule, f is {_number(toy.DOUBT)}."))
        lines.append(Text("\nPress 1, 2 or 3 to switch a rule.", "dim"))
        return Text("\n").join(lines)

    def _later_rules(self) -> Text:
        lines = []
        _, later = self._weights()
        for i, rule in enumerate(toy.RULES):
            text = f"{rule.name} is {self._changes[i]}: {_number(later[i])}"
            if not self._on[i]:
                text = f"{rule.name} is off; {i + 1} turns it on"
            lines.append(_keyed(i + 4, text, self._on[i]))
        lines.append(Text("\n\nPress 4, 5 or 6 to change a rule.", "dim"))
        return Text("\n").join(lines)

    def worked(self) -> str:
        if not self._found:
            return ""
        write = _eq_2 if self.tab == "first" else _eq_4
        return write(self._found, self._chosen).plain

    def action_move(self, by: int) -> None:
        place = _INTERACTIONS.index(self._chosen) + by
        self._chosen = _INTERACTIONS[place % len(_INTERACTIONS)]
        self._draw()

    def action_switch(self, rule: int) -> None:
        self._on[rule] = not self._on[rule]
        self._measure()

    def action_change(self, rule: int) -> None:
        changes = list(toy.CHANGES)
        place = changes.index(self._changes[rule]) + 1
        self._changes[rule] = changes[place % len(changes)]
        self._chosen = "A" if rule == 0 else "BC"
        self.open_tab("later")
        self._measure()

    def action_quick(self) -> None:
        self.ui.launch(lambda: jobs.quick(self.ui.options, self.ui.out), instead_of=self)


def _keyed(key: int, text: str, is_on: bool) -> Text:
    return Text.assemble((f" {key} ", "bold reverse"), " ", (text, "" if is_on else "dim"))


def _copies(outputs: list[float] | None, chosen: str, zoom: int) -> Columns:
    """The eight masked pictures, each over its output. Those in Eq. 2 for `chosen` stand out."""
    copies = []
    for letters, S in toy.SUBSETS.items():
        pixels = toy.PICTURE.copy()
        for letter in set(toy.PATCHES) - set(letters):
            pixels[pixels_of(toy.PATCHES[letter], 8, 8)] = GREY
        picture = half_blocks(pixels.repeat(zoom, axis=0).repeat(zoom, axis=1))
        output = _number(outputs[S]) if outputs else "…"
        style = "bold" if set(letters) <= set(chosen) else "dim"
        copies.append(Group(picture, Text(f"f({letters or '∅'})={output}", style)))
    return Columns(copies, width=8 * zoom + 1, padding=0)


def _name(letters: str, chosen: str) -> Text:
    return Text.assemble((f"I({letters})".ljust(6), CHOSEN if letters == chosen else ""))


def _effect_bars(found: toy.Measured, chosen: str) -> Text:
    lines = []
    for letters in _INTERACTIONS:
        effect = found.effects[0][toy.SUBSETS[letters]]
        bar = Bar(effect, sign_colour(effect)).draw((-2, 4), room=24)
        lines.append(Text.assemble(_name(letters, chosen), f" {_number(effect):>3} ", bar))
    return Text("\n", no_wrap=True).join(lines)


def _split_bars(found: toy.Measured, chosen: str) -> Text:
    lines = []
    for letters in _INTERACTIONS:
        S = toy.SUBSETS[letters]
        before, after = (_number(effects[S]) for effects in found.effects)
        preserved = "━" * round(5 * found.preserved[S]), PRESERVED
        forgotten = "─" * round(5 * found.forgotten[S]), FORGOTTEN
        numbers = f" {before:>3} → {after:<3} "
        lines.append(Text.assemble(_name(letters, chosen), numbers, preserved, forgotten))
    return Text("\n", no_wrap=True).join(lines)


def _eq_2(found: toy.Measured, letters: str) -> Text:
    effect = found.effects[0][toy.SUBSETS[letters]]
    f = worked.by_letters(found.outputs[0], toy.SUBSETS.__getitem__)
    equation = worked.eq_2_in_symbols(letters), worked.eq_2_in_numbers(letters, f, effect, "g")
    names = " and ".join([", ".join(letters[:-1]), letters[-1]])
    if len(letters) == 1:
        meaning = f"{letters} adds {_number(effect)} by itself."
    elif effect > 0:
        meaning = f"Together, {names} add {_number(effect)} more than their parts explain."
    elif effect < 0:
        meaning = f"Together, {names} add {_number(-effect)} less than their parts explain."
    else:
        meaning = f"Together, {names} add nothing that their parts do not explain."
    meaning += (
        " An interaction is such an effect of a set of patches. Its order is their number, "
        f"which is {len(letters)} here."
    )
    return Text.assemble(("\n".join(equation), "bold"), "\n", meaning)


def _eq_4(found: toy.Measured, letters: str) -> Text:
    S = toy.SUBSETS[letters]
    before, after = (effects[S] for effects in found.effects)
    equation = worked.eq_4(before, after, found.forgotten[S], found.preserved[S], "g")
    return Text.assemble(
        (equation, "bold"),
        f"\nI({letters}) went from {_number(before)} to {_number(after)}. What both networks "
        "share, in sign and in size, is ",
        ("preserved (━)", PRESERVED),
        ". The rest of the first one's strength is ",
        ("forgotten (─)", FORGOTTEN),
        ".",
    )
