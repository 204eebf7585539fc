"""Why accuracy fell: the three causes, as one sentence and as bars. No torch here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from rich.console import Console, ConsoleOptions, RenderableType
from rich.text import Text

from cilref.reports import colours
from cilref.reports.bars import Bar
from cilref.reports.blocks import Table, cell_text
from cilref.reports.estimates import HOLDS, judge
from cilref.runs.results import Causes

NEGLIGIBLE = 0.03  # of accuracy: a smaller fall has no main cause, and a smaller lead is a tie
UNSPLIT = "head or features"
NOT_REFITTED = (
    "No head was refitted, so a stale head cannot be told from lost features. A tracker refits one "
    "if it is given `features=`."
)
_MEANINGS = {
    "outvoted": "they are outvoted by the classes of other steps",
    "stale head": "the head is stale, and no longer fits the features",
    "lost features": "the features that told them apart are lost",
    UNSPLIT: "the head is stale or the features are lost",
}
_NOUNS = {
    "outvoted": "outvoting",
    "stale head": "a stale head",
    "lost features": "lost features",
    UNSPLIT: "in the head or the features",
}
_REMEDIES = {
    "outvoted": "comes back if only a step's own classes compete",
    "stale head": "comes back if the head is also fitted anew",
    "lost features": "does not come back with a new head",
    UNSPLIT: "stays lost among a step's own classes",
}


def amounts(seeds: Sequence[Causes]) -> dict[str, np.ndarray]:
    """Each cause's part of the fall, for each seed. They add up to the fall."""
    outvoted = np.array([causes.outvoted for causes in seeds])
    if not all(causes.refitted for causes in seeds):
        fall = np.array([causes.fall for causes in seeds])
        return {"outvoted": outvoted, UNSPLIT: fall - outvoted}
    return {
        "outvoted": outvoted,
        "stale head": np.array([causes.stale_head for causes in seeds]),
        "lost features": np.array([causes.lost_features for causes in seeds]),
    }


def main_causes(seeds: Sequence[Causes]) -> list[str]:
    """The largest cause, and any that it does not clearly lead. None, if accuracy hardly fell."""
    if fmean(causes.fall for causes in seeds) < NEGLIGIBLE:
        return []
    each = amounts(seeds)
    largest, *others = sorted(each, key=lambda name: -each[name].mean())
    rivals = [name for name in others if each[name].mean() >= NEGLIGIBLE / 2]
    return [largest, *(name for name in rivals if not _is_clear(each[largest] - each[name]))]


def _is_clear(lead: np.ndarray) -> bool:
    if lead.mean() < NEGLIGIBLE:
        return False
    return len(lead) == 1 or judge(lead) == HOLDS


def sentence(causes: Causes | None) -> str:
    """How far one run's accuracy fell, and mainly why. It is empty until there is an old step."""
    return f"Accuracy on the old classes {what_happened([causes])}." if causes else ""


def what_happened(seeds: Sequence[Causes]) -> str:
    """Such as "fell from 0.76 to 0.00, mainly because they are outvoted…"."""
    then, now = np.mean([causes.among_all for causes in seeds], axis=0)
    change = f"from {then:.2f} to {now:.2f}"
    main = [_MEANINGS[name] for name in main_causes(seeds)]
    if not main:
        verb = "rose" if now - then >= NEGLIGIBLE else "hardly changed,"
        return f"{verb} {change}, so there is no fall to explain"
    if len(main) == 1:
        return f"fell {change}, mainly because {main[0]}"
    return f"fell {change}, and no cause clearly leads: {'; and '.join(main)}"


def in_short(main: Sequence[str]) -> str:
    """What `main_causes` found, for a sentence about several models."""
    if not main:
        return "accuracy falls little or not at all"
    if len(main) == 1:
        return f"the main cause is {_NOUNS[main[0]]}"
    return f"the main cause may be {' or '.join(_NOUNS[name] for name in main)}"


def table(causes: Causes) -> Table:
    rows = [[name, float(each[0]), _REMEDIES[name]] for name, each in amounts([causes]).items()]
    title = "Accuracy lost to each cause"
    return Table(title, ["cause", "accuracy lost", "which"], rows, "causes")


def draw(causes: Causes | None) -> RenderableType:
    if causes is None:
        return Text("The causes need two steps, and the accuracies within a step.")
    return CauseBars(table(causes))


@dataclass
class CauseBars:
    """A bar for each row of `table`, with what the cause means beside it or under it."""

    table: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        names, values, remedies = zip(*self.table.rows, strict=True)
        scale = min(*values, 0), max(*values, 0.1)  # so that a tiny fall gets a tiny bar
        name_width = max(map(len, names))
        room = options.max_width - name_width - 8
        beside_remedies = room - max(map(len, remedies)) - 1
        fits_beside = beside_remedies >= 20
        room = min(max(beside_remedies if fits_beside else room, 2), 40)
        for name, value, remedy in self.table.rows:
            line = Text(f"{name:<{name_width}} {cell_text(value):>5} ", no_wrap=True)
            line += Bar(value, colours.FALL).draw(scale, room)
            has_remedy = round(value, 2) > 0
            if has_remedy and fits_beside:
                line.append(f" {remedy}", "dim")
            yield line
            if has_remedy and not fits_beside and len(remedy) + 2 <= options.max_width:
                yield Text(f"  {remedy}", "dim")
        if round(min(values), 2) < 0:
            yield Text("A cause below 0 won some accuracy back.", "dim")
