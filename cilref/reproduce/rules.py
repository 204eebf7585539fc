"""The paper's seven claims, each as statistics with a rule for deciding (docs/results.md).

A statistic is one number for each seed. Differences are between runs of the same seed.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cilref.config import PENALTIES
from cilref.reports.report import ROUNDING_LIMIT
from cilref.reproduce.pooling import Cell, Column
from cilref.reproduce.summaries import fm_rise, less_forgotten, more_learned, ratio
from cilref.reproduce.targets import BASELINE, Model
from cilref.runs.noise import interval

HOLDS, FAILS, OPEN = "holds", "does not hold", "inconclusive"
BANDS = ("low", "middle", "high")


@dataclass
class Part:
    """The claim is that the statistic's true value lies between `least` and `most`."""

    name: str
    values: Tensor  # [seeds]
    least: float = 0
    most: float = math.inf
    rounded: bool = False  # it reads orders that are past the rounding floor
    ruling: str = ""  # the other ruling, if it is under one

    def verdict(self) -> str:
        mean, half = map(float, interval(self.values))
        if self.rounded or math.isnan(half):
            return OPEN
        if self.least < mean - half and mean + half < self.most:
            return HOLDS
        return FAILS if mean + half <= self.least or self.most <= mean - half else OPEN


def verdict(parts: Iterable[Part]) -> str:
    verdicts = {part.verdict() for part in parts}
    return FAILS if FAILS in verdicts else HOLDS if verdicts == {HOLDS} else OPEN


def sparse(column: Column) -> Iterator[Part]:
    (ranked, salient, error), rounded = column[BASELINE].sparsity, _rounded([column[BASELINE]])
    yield Part("share that is salient", salient / ranked.shape[1], -math.inf, 0.1, rounded)
    yield Part("their matching error", error, -math.inf, 0.1, rounded)


def more_is_forgotten(column: Column) -> Iterator[Part]:
    for cell in (column[BASELINE], column[Model(other_ruling=True)]):
        values, rounded = ratio(cell), _rounded([cell])
        yield Part("forgotten ÷ preserved", values, 1, math.inf, rounded, cell.ruling)
        yield Part("the same is about 6", values, 4, 9, rounded, cell.ruling)


def low_orders_most(column: Column) -> Iterator[Part]:
    cell = column[BASELINE]
    for name, view in (("per subset", "mean"), ("as a share", "share")):
        yield Part(f"low − others, {name}", _lead(cell.parts(view)[0]), rounded=_rounded([cell]))


def learners_forget_less(column: Column) -> Iterator[Part]:
    for model in column:
        if model != BASELINE:
            less = less_forgotten(column, model)
            rounded = _rounded([column[BASELINE], column[model]])
            yield Part(f"{model.learner}: ΔI_forget", less.mean(dim=1), rounded=rounded)
            yield Part(f"{model.learner}: low − others", _lead(less), rounded=rounded)


def memo_at_high_orders(column: Column) -> Iterator[Part]:
    memo = Model("memo")
    rounded = _rounded([column[BASELINE], column[memo]], ["high"])
    yield Part("−ΔI_forget, high", _band(-less_forgotten(column, memo), "high"), rounded=rounded)
    yield Part("ΔI_learn, high", _band(more_learned(column, memo), "high"), rounded=rounded)


def penalty_suppresses(column: Column) -> Iterator[Part]:
    for others in ("visible", "masked"):
        plain = column[BASELINE].with_other_cells(others)
        for kept, targeted in (("high", "low"), ("low", "high")):
            cell = column[Model(penalty=PENALTIES[kept])].with_other_cells(others)
            fall = 1 - _band(cell.strength, targeted) / _band(plain.strength, targeted)
            rounded = _rounded([cell, plain], [targeted])
            yield Part(f"fall of {targeted}, cells {others}", fall, rounded=rounded)


def high_order_is_less_stable(column: Column) -> Iterator[Part]:
    for model, cell in column.items():
        if model.penalty == PENALTIES["high"]:
            high = fm_rise(column, model)
            low = fm_rise(column, model._replace(penalty=PENALTIES["low"]))
            yield Part(f"{model.learner}: high − low", high - low, ruling=cell.ruling)


CLAIMS: dict[int, tuple[str, Callable[[Column], Iterator[Part]]]] = {
    1: ("Interactions are sparse, and the salient ones match the output", sparse),
    2: ("More is forgotten than preserved, by about 6 times", more_is_forgotten),
    3: ("Low orders are forgotten most", low_orders_most),
    4: ("Each learner forgets less than the baseline, most at low orders", learners_forget_less),
    5: ("MEMO forgets and learns more high-order interactions", memo_at_high_orders),
    6: ("The penalty suppresses the orders that it targets", penalty_suppresses),
    7: ("ΔFM_high exceeds ΔFM_low", high_order_is_less_stable),
}


def _band(values: Tensor, band: str) -> Tensor:
    """The mean over orders up to 0.3n (low), from 0.7n (high) or between. [seeds, n] -> [seeds]."""
    n = values.shape[1]
    tenths = 10 * torch.arange(1, n + 1)
    low, high = tenths <= 3 * n, tenths >= 7 * n
    return values[:, {"low": low, "middle": ~(low | high), "high": high}[band]].mean(dim=1)


def _lead(values: Tensor) -> Tensor:
    """The low band minus the larger of the other two."""
    return _band(values, "low") - torch.maximum(_band(values, "middle"), _band(values, "high"))


def _rounded(cells: list[Cell], bands: Sequence[str] = BANDS) -> bool:
    """Does float32's error pass a tenth of a band's strength, on average over the seeds?"""
    for cell in cells:
        strength, share = cell.strength, cell.orders(lambda results: results.rounding)
        for band in bands:
            if (_band(share * strength, band) / _band(strength, band)).mean() > ROUNDING_LIMIT:
                return True
    return False
