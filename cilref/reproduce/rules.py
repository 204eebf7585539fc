"""The paper's seven claims, each as statistics with a rule for deciding (docs/rules.md).

A statistic is one number for each seed. Differences are between runs of the same seed. A reading
is a choice for each ruling that bears on the claim, and ours comes first.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product

import torch
from torch import Tensor

from cilref.config import PENALTIES
from cilref.reports.report import ROUNDING_LIMIT
from cilref.reproduce.pooling import Cell, Column
from cilref.reproduce.summaries import fm_rise, less_forgotten, more_learned, ratio
from cilref.reproduce.targets import BASELINE, Model
from cilref.runs.noise import interval
from cilref.runs.results import RULINGS

HOLDS, FAILS, OPEN, DEPENDS = "holds", "does not hold", "inconclusive", "depends on the reading"
BANDS = ("low", "middle", "high")
_AS_AMOUNT_OR_SHARE = RULINGS | {"measure": ("amount", "share")}


@dataclass
class Part:
    """The claim is that the statistic's true value lies between `least` and `most`."""

    name: str
    values: Tensor  # [seeds]
    least: float = 0
    most: float = math.inf
    rounded: bool = False  # it reads orders that are past the rounding floor
    about: str = ""  # the learner, or the half of the claim, which gets its own verdict too
    reading: dict[str, str] = field(default_factory=dict)

    def verdict(self) -> str:
        mean, half = map(float, interval(self.values))
        if self.rounded or math.isnan(half):
            return OPEN
        if self.least < mean - half and mean + half < self.most:
            return HOLDS
        return FAILS if mean + half <= self.least or self.most <= mean - half else OPEN


def by_reading(parts: Sequence[Part]) -> list[tuple[dict[str, str], str]]:
    """Each reading, and the verdict of all its parts together."""
    verdicts: dict[tuple[tuple[str, str], ...], set[str]] = {}
    for part in parts:
        verdicts.setdefault(tuple(part.reading.items()), set()).add(part.verdict())
    return [
        (dict(reading), FAILS if FAILS in found else HOLDS if found == {HOLDS} else OPEN)
        for reading, found in verdicts.items()
    ]


def verdict(parts: Sequence[Part]) -> str:
    found = {each for _, each in by_reading(parts)} or {OPEN}
    return found.pop() if len(found) == 1 else DEPENDS


def deciding(parts: Sequence[Part]) -> list[str]:
    """The rulings that can change the verdict alone, the one that does so most often first."""
    rulings: list[str] = []
    for (one, first), (other, second) in combinations(by_reading(parts), 2):
        if first != second and len(changed := differences(one, other)) == 1:
            rulings += changed
    return sorted(dict.fromkeys(rulings), key=rulings.count, reverse=True)


def differences(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [ruling for ruling in one if one[ruling] != other[ruling]]


def sparse(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    cell = column[BASELINE]
    share = cell.number(lambda r: r.salient) / (2 ** len(cell.probing.patches) - 1)
    error, rounded = cell.number(lambda r: r.matching_error), _rounded([cell], reading)
    yield Part("share that is salient", share, -math.inf, 0.1, rounded)
    yield Part("their matching error", error, -math.inf, 0.1, rounded)


def more_is_forgotten(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    for cell in _baselines(column):
        part = Part("forgotten ÷ preserved", ratio(cell), rounded=_rounded([cell], reading))
        part.reading = {"cross-entropy": cell.config.cross_entropy}
        yield replace(part, least=1, about="more")
        yield replace(part, least=4, most=9, about="about 6")


def low_orders_most(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    for cell in _baselines(column):
        lead, ruling = _lead(cell.parts()[0]), {"cross-entropy": cell.config.cross_entropy}
        yield Part("low − others", lead, rounded=_rounded([cell], reading), reading=ruling)


def learners_forget_less(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    for model in (model for model in column if model != BASELINE):
        less = less_forgotten(column, model)
        rounded = _rounded([column[BASELINE], column[model]], reading)
        yield Part("ΔI_forget", less.nanmean(dim=1), rounded=rounded, about=model.learner)
        yield Part("low − others", _lead(less), rounded=rounded, about=model.learner)


def memo_at_high_orders(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    memo = Model("memo")
    rounded = _rounded([column[BASELINE], column[memo]], reading, "high")
    yield Part("−ΔI_forget, high", _band(-less_forgotten(column, memo), "high"), rounded=rounded)
    yield Part("ΔI_learn, high", _band(more_learned(column, memo), "high"), rounded=rounded)


def penalty_suppresses(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    plain = column[BASELINE]
    for kept, band in product(PENALTIES, ("low", "high")):
        cell = column[Model(penalty=PENALTIES[kept])]
        fall = 1 - _band(cell.strength, band) / _band(plain.strength, band)
        part = Part(f"{kept}-order model", fall, rounded=_rounded([cell, plain], reading, band))
        if band == kept:
            yield replace(part, least=-math.inf, most=0.1, about="the other band is spared")
        else:
            yield replace(part, about="the targeted band falls")


def high_order_is_less_stable(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    for model, cell in column.items():
        if model.penalty == PENALTIES["high"]:
            high = fm_rise(column, model)
            low = fm_rise(column, model._replace(penalty=PENALTIES["low"]))
            ruling = {"batchnorm": cell.config.batchnorm}
            yield Part("ΔFM_high − ΔFM_low", high - low, about=model.learner, reading=ruling)


@dataclass(frozen=True)
class Claim:
    statement: str
    statistics: Callable[[Column, Mapping[str, str]], Iterator[Part]]
    rulings: Mapping[str, Sequence[str]]  # those that need no other run

    def parts(self, column: Column) -> list[Part]:
        """Under every reading, less those that have nothing to measure."""
        failed, parts = any(None in cell.results for cell in column.values()), []
        for choices in product(*self.rulings.values()):
            reading = dict(zip(self.rulings, choices, strict=True))
            cells = {model: cell.under(reading) for model, cell in column.items()}
            for part in self.statistics(cells, reading):
                empty = part.values.isnan().any() or not part.values.any()
                if failed or not (empty and _narrows(reading)):
                    parts.append(replace(part, reading=reading | part.reading))
        return parts


CLAIMS = {
    1: Claim("Interactions are sparse, and the salient ones match the output", sparse, {}),
    2: Claim("More is forgotten than preserved, by about 6 times", more_is_forgotten, RULINGS),
    3: Claim("Low orders are forgotten most", low_orders_most, _AS_AMOUNT_OR_SHARE),
    4: Claim(
        "Each learner forgets less than the baseline, most at low orders",
        learners_forget_less,
        _AS_AMOUNT_OR_SHARE,
    ),
    5: Claim(
        "MEMO forgets and learns more high-order interactions",
        memo_at_high_orders,
        _AS_AMOUNT_OR_SHARE,
    ),
    6: Claim(
        "The penalty suppresses the orders that it targets, and spares the others",
        penalty_suppresses,
        {"other cells": ("visible", "masked")},
    ),
    7: Claim(
        "ΔFM_high exceeds ΔFM_low",
        high_order_is_less_stable,
        {"accuracy": ("all seen", "within step")},
    ),
}


def _narrows(reading: Mapping[str, str]) -> bool:
    return reading.get("probes") == "correct" or reading.get("interactions") == "salient"


def _baselines(column: Column) -> list[Cell]:
    """Under each cross-entropy ruling that was run."""
    return [column[model] for model in (BASELINE, Model(other_ruling=True)) if model in column]


def _band(values: Tensor, band: str) -> Tensor:
    """The mean over orders up to 0.3n (low), from 0.7n (high) or between. [seeds, n] -> [seeds]."""
    tenths, n = 10 * torch.arange(1, values.shape[1] + 1), values.shape[1]
    low, high = tenths <= 3 * n, tenths >= 7 * n
    orders = {"low": low, "middle": ~(low | high), "high": high, "all": tenths > 0}[band]
    return values[:, orders].nanmean(dim=1)


def _lead(values: Tensor) -> Tensor:
    """The low band minus the larger of the other two."""
    return _band(values, "low") - torch.fmax(_band(values, "middle"), _band(values, "high"))


def _rounded(cells: list[Cell], reading: Mapping[str, str], only: str = "") -> bool:
    """Does float32's error pass a tenth of the strength that is read, on average over the seeds?"""
    bands = [only] if only else BANDS if reading.get("measure") == "share" else ["all"]
    for cell, band in product(cells, bands):
        strength, share = cell.strength, cell.orders(lambda results: results.rounding)
        if (_band(share * strength, band) / _band(strength, band)).mean() > ROUNDING_LIMIT:
            return True
    return False
