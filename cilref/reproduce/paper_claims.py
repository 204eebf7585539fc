"""The paper's seven claims, each as statistics with the range that it claims (docs/rules.md).

A statistic is one number for each seed. Differences are between runs of the same seed.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from cilref.config import PENALTIES
from cilref.measuring.means import as_parts, tensor
from cilref.reports.bands import BANDS, band, divided, is_unreliable, lead_of_low_orders
from cilref.reports.pool import Pool
from cilref.reports.pool_charts import fm_rise, less_forgotten, more_learned, ratio
from cilref.reproduce.targets import BASELINE, Model
from cilref.reproduce.verdicts import Choices, Statistic
from cilref.runs.results import RULINGS, PartsByOrder, Results

Column = dict[Model, Pool]  # the models of one backbone and split
_AS_AMOUNT_OR_SHARE = RULINGS | {"measure": ("amount", "share")}


def sparse(column: Column, reading: Choices) -> Iterator[Statistic]:
    pool = column[BASELINE]
    share = pool.number(lambda r: r.salient) / (2 ** len(pool.probing.patches) - 1)
    error = pool.number(lambda r: r.matching_error)
    rounded = _rounded([pool], reading)
    yield Statistic("share that is salient", share, -math.inf, 0.1, rounded)
    yield Statistic("their matching error", error, -math.inf, 0.1, rounded)


def more_is_forgotten(column: Column, reading: Choices) -> Iterator[Statistic]:
    for pool in _baselines(column):
        times = _of_baseline("forgotten ÷ preserved", ratio(pool), pool, reading)
        yield replace(times, least=1, about="more")
        yield replace(times, least=4, most=9, about="about 6")


def low_orders_most(column: Column, reading: Choices) -> Iterator[Statistic]:
    for pool in _baselines(column):
        yield _of_baseline("low orders' lead", lead_of_low_orders(pool.parts()[0]), pool, reading)


def learners_forget_less(column: Column, reading: Choices) -> Iterator[Statistic]:
    for model, pool in column.items():
        if model == BASELINE:
            continue
        less = less_forgotten(column[BASELINE], pool)
        lead = lead_of_low_orders(less)
        rounded = _rounded([column[BASELINE], pool], reading)
        yield Statistic("ΔI_forget", band(less, "all"), rounded=rounded, about=model.learner)
        yield Statistic("low orders' lead", lead, rounded=rounded, about=model.learner)


def memo_at_high_orders(column: Column, reading: Choices) -> Iterator[Statistic]:
    pools = column[BASELINE], column[Model("memo")]
    rounded = is_unreliable(pools, ["high"])
    yield Statistic("−ΔI_forget, high", band(-less_forgotten(*pools), "high"), rounded=rounded)
    yield Statistic("ΔI_learn, high", band(more_learned(*pools), "high"), rounded=rounded)


def penalty_suppresses(column: Column, reading: Choices) -> Iterator[Statistic]:
    plain = column[BASELINE]
    for kept, orders in product(PENALTIES, ("low", "high")):
        pool = column[Model(penalty=PENALTIES[kept])]
        left = divided(band(pool.strength, orders), band(plain.strength, orders))
        rounded = is_unreliable([pool, plain], [orders])
        fall = Statistic(f"{kept}-order model", 1 - left, rounded=rounded, penalised=[pool])
        if orders == kept:
            yield replace(fall, least=-math.inf, most=0.1, about="the other band is spared")
        else:
            yield replace(fall, about="the targeted band falls")


def high_order_is_less_stable(column: Column, reading: Choices) -> Iterator[Statistic]:
    for model, high in column.items():
        if model.penalty != PENALTIES["high"]:
            continue
        plain = column[Model(model.learner)]
        low = column[model._replace(penalty=PENALTIES["low"])]
        yield Statistic(
            "ΔFM_high − ΔFM_low",
            fm_rise(plain, high) - fm_rise(plain, low),
            about=model.learner,
            reading={"batchnorm": high.config.batchnorm},
            penalised=[low, high],
        )


@dataclass(frozen=True)
class Claim:
    statement: str
    measure: Callable[[Column, Choices], Iterator[Statistic]]
    rulings: Mapping[str, Sequence[str]]  # those that need no other run

    def statistics(self, column: Column) -> list[Statistic]:
        """Under every reading, less those that have nothing to measure."""
        has_failed = any(None in pool.results for pool in column.values())
        found = []
        for choices in product(*self.rulings.values()):
            reading = dict(zip(self.rulings, choices, strict=True))
            pools = {model: under(pool, reading) for model, pool in column.items()}
            for statistic in self.measure(pools, reading):
                if has_failed or not _has_nothing_to_measure(statistic, reading):
                    found.append(replace(statistic, reading=reading | statistic.reading))
        return found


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
        "A model held to high orders forgets more than one held to low orders",
        high_order_is_less_stable,
        {"accuracy": ("all seen", "within step")},
    ),
}


def under(pool: Pool, reading: Choices) -> Pool:
    """The same runs, with their values under these choices of rulings."""
    results = [_read_as(each, reading) if each else None for each in pool.results]
    return replace(pool, results=results)


def _read_as(results: Results, reading: Choices) -> Results:
    if reading.get("other cells", results.probing.other_cells) != results.probing.other_cells:
        results = replace(results, strength=results.other_strength, rounding=results.other_rounding)
    if reading.get("accuracy") == "within step":
        results = replace(results, fm=results.fm_within_step)
    if RULINGS.keys() <= reading.keys():
        results = _with_stored_reading(results, reading)
    return results


def _with_stored_reading(results: Results, reading: Choices) -> Results:
    matching = [each for each in results.readings if each.choices.items() <= reading.items()]
    if not matching or not matching[0].forget:
        return replace(results, **vars(PartsByOrder()), learned=None)
    stored = matching[0]
    parts = as_parts(tensor([stored.forget, stored.preserve, stored.chance]))
    results = replace(results, **vars(parts), learned=stored.learned)
    if reading.get("measure") == "share":
        results = replace(results, forget=parts.forget_share, learned=stored.learned_share)
    return results


def _has_nothing_to_measure(statistic: Statistic, reading: Choices) -> bool:
    """A reading that takes only some probes or interactions can be left with none."""
    takes_some = reading.get("probes") == "correct" or reading.get("interactions") == "salient"
    is_empty = np.isnan(statistic.values).any() or not statistic.values.any()
    return takes_some and bool(is_empty)


def _baselines(column: Column) -> list[Pool]:
    """Under each cross-entropy ruling that was run."""
    return [column[model] for model in (BASELINE, Model(other_ruling=True)) if model in column]


def _of_baseline(name: str, values: np.ndarray, pool: Pool, reading: Choices) -> Statistic:
    own_ruling = {"cross-entropy": pool.config.cross_entropy}
    return Statistic(name, values, rounded=_rounded([pool], reading), reading=own_ruling)


def _rounded(pools: Sequence[Pool], reading: Choices) -> bool:
    """An amount reads all orders together, and a share reads each band."""
    return is_unreliable(pools, BANDS if reading.get("measure") == "share" else ["all"])
