"""How a verdict is decided (docs/rules.md). `findings` puts it into words.

A reading is a choice for each ruling that bears on a claim, and ours comes first.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from cilref.reports.estimates import FAILS, HOLDS, OPEN, judge
from cilref.reports.pool import Pool

Choices = dict[str, str]  # for each ruling
DEPENDS = "depends on the reading"


@dataclass
class Statistic:
    """A number for each seed, whose true value is claimed to lie between `least` and `most`."""

    name: str
    values: np.ndarray  # [seeds]
    least: float = 0
    most: float = math.inf
    rounded: bool = False  # it reads orders that rounding makes unreliable
    about: str = ""  # the learner, or the half of the claim, which gets its own verdict too
    reading: Choices = field(default_factory=dict)
    penalised: Sequence[Pool] = ()  # the models whose penalty it relies on

    def verdict(self) -> str:
        return OPEN if self.rounded else judge(self.values, self.least, self.most)


def by_reading(statistics: Sequence[Statistic]) -> list[tuple[Choices, str]]:
    """Each reading, and the verdict of all its statistics together."""
    verdicts: dict[tuple[tuple[str, str], ...], set[str]] = {}
    for statistic in statistics:
        verdicts.setdefault(tuple(statistic.reading.items()), set()).add(statistic.verdict())
    return [(dict(reading), _together(found)) for reading, found in verdicts.items()]


def _together(verdicts: set[str]) -> str:
    if FAILS in verdicts:
        return FAILS
    return HOLDS if verdicts == {HOLDS} else OPEN


def verdict(statistics: Sequence[Statistic]) -> str:
    """Over all the readings."""
    found = {each for _, each in by_reading(statistics)} or {OPEN}
    return found.pop() if len(found) == 1 else DEPENDS


def dissent(statistics: Sequence[Statistic]) -> list[tuple[Choices, str]]:
    """The smallest changes to our reading that give another verdict, each with that verdict."""
    (ours, our_verdict), *others = by_reading(statistics)
    found = [(changes(ours, reading), each) for reading, each in others if each != our_verdict]
    fewest = min((len(changed) for changed, _ in found), default=0)
    return [(changed, each) for changed, each in found if len(changed) == fewest]


def changes(ours: Mapping[str, str], other: Mapping[str, str]) -> Choices:
    """The other reading's choices, where they are not ours."""
    return {ruling: choice for ruling, choice in other.items() if ours[ruling] != choice}


def by_subject(statistics: Sequence[Statistic]) -> dict[str, list[Statistic]]:
    subjects: dict[str, list[Statistic]] = {}
    for statistic in statistics:
        subjects.setdefault(statistic.about, []).append(statistic)
    return subjects
