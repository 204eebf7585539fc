"""The paper's seven claims, each as statistics with a rule for deciding (docs/rules.md).

A statistic is one number for each seed. Differences are between runs of the same seed. A reading
is a choice for each ruling that bears on the claim, and ours comes first.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product

from torch import Tensor

from cilref.commands.options import LEARNERS
from cilref.config import PENALTIES
from cilref.measuring.probes import as_parts, tensor
from cilref.measuring.seeds import interval
from cilref.reports.blocks import cell_text
from cilref.reports.one_run import penalty_sentence
from cilref.reports.pool_charts import fm_rise, less_forgotten, more_learned, ratio
from cilref.reports.seed_pools import (
    BANDS,
    FAILS,
    HOLDS,
    OPEN,
    Pool,
    band,
    is_unreliable,
    judge,
    lead_of_low_orders,
)
from cilref.reproduce.targets import BASELINE, Model
from cilref.runs.results import RULINGS, Parts, Results, for_json

Column = dict[Model, Pool]  # the models of one backbone and split
DEPENDS = "depends on the reading"
_AS_AMOUNT_OR_SHARE = RULINGS | {"measure": ("amount", "share")}
_VERBS = {HOLDS: "holds", OPEN: "is inconclusive", FAILS: "does not hold"}
_TITLES = LEARNERS | {"dsal": "DS-AL", "icarl": "iCaRL"}
_QUESTIONS = {  # what each ruling decides
    "normaliser": "which images the normaliser is taken over",
    "probes": "whether misclassified images count",
    "interactions": "whether only salient interactions count",
    "measure": "whether forgetting is an amount or a share of each order's strength",
    "cross-entropy": "which classes the baseline's loss covers",
    "other cells": "whether the image outside the patches is masked",
    "accuracy": "whether the classes of other steps compete in the accuracy",
    "batchnorm": "whether masked images update BatchNorm's statistics",
}


@dataclass
class Part:
    """The claim is that the statistic's true value lies between `least` and `most`."""

    name: str
    values: Tensor  # [seeds]
    least: float = 0
    most: float = math.inf
    rounded: bool = False  # it reads orders that rounding makes unreliable
    about: str = ""  # the learner, or the half of the claim, which gets its own verdict too
    reading: dict[str, str] = field(default_factory=dict)
    penalised: Sequence[Pool] = ()  # the models whose penalty it relies on

    def verdict(self) -> str:
        return OPEN if self.rounded else judge(self.values, self.least, self.most)

    @property
    def rest(self) -> "Part":
        """What a fall leaves."""
        return replace(self, values=1 - self.values)

    def __format__(self, style: str) -> str:
        """Its mean and its interval, for a sentence."""
        mean, half = map(for_json, interval(self.values))
        return cell_text(mean, style) + (f" ±{half:{style}}" if half is not None else "")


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


def by_subject(parts: Sequence[Part]) -> dict[str, list[Part]]:
    subjects: dict[str, list[Part]] = {}
    for part in parts:
        subjects.setdefault(part.about, []).append(part)
    return subjects


def differences(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [ruling for ruling in one if one[ruling] != other[ruling]]


def sparse(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    pool = column[BASELINE]
    share = pool.number(lambda r: r.salient) / (2 ** len(pool.probing.patches) - 1)
    error, rounded = pool.number(lambda r: r.matching_error), _rounded([pool], reading)
    yield Part("share that is salient", share, -math.inf, 0.1, rounded)
    yield Part("their matching error", error, -math.inf, 0.1, rounded)


def more_is_forgotten(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    for pool in _baselines(column):
        part = Part("forgotten ÷ preserved", ratio(pool), rounded=_rounded([pool], reading))
        part.reading = {"cross-entropy": pool.config.cross_entropy}
        yield replace(part, least=1, about="more")
        yield replace(part, least=4, most=9, about="about 6")


def low_orders_most(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    for pool in _baselines(column):
        lead = lead_of_low_orders(pool.parts()[0])
        ruling = {"cross-entropy": pool.config.cross_entropy}
        yield Part("low orders' lead", lead, rounded=_rounded([pool], reading), reading=ruling)


def learners_forget_less(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    for model in (model for model in column if model != BASELINE):
        less = less_forgotten(column[BASELINE], column[model])
        rounded = _rounded([column[BASELINE], column[model]], reading)
        yield Part("ΔI_forget", less.nanmean(dim=1), rounded=rounded, about=model.learner)
        yield Part(
            "low orders' lead", lead_of_low_orders(less), rounded=rounded, about=model.learner
        )


def memo_at_high_orders(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    pools = column[BASELINE], column[Model("memo")]
    rounded = is_unreliable(pools, ["high"])
    yield Part("−ΔI_forget, high", band(-less_forgotten(*pools), "high"), rounded=rounded)
    yield Part("ΔI_learn, high", band(more_learned(*pools), "high"), rounded=rounded)


def penalty_suppresses(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    plain = column[BASELINE]
    for kept, orders in product(PENALTIES, ("low", "high")):
        pool = column[Model(penalty=PENALTIES[kept])]
        fall = 1 - band(pool.strength, orders) / band(plain.strength, orders)
        part = Part(f"{kept}-order model", fall, rounded=is_unreliable([pool, plain], [orders]))
        part.penalised = [pool]
        if orders == kept:
            yield replace(part, least=-math.inf, most=0.1, about="the other band is spared")
        else:
            yield replace(part, about="the targeted band falls")


def high_order_is_less_stable(column: Column, reading: Mapping[str, str]) -> Iterator[Part]:
    for model, pool in column.items():
        if model.penalty == PENALTIES["high"]:
            plain, low = column[Model(model.learner)], model._replace(penalty=PENALTIES["low"])
            excess = fm_rise(plain, pool) - fm_rise(plain, column[low])
            ruling = {"batchnorm": pool.config.batchnorm}
            part = Part("ΔFM_high − ΔFM_low", excess, about=model.learner, reading=ruling)
            yield replace(part, penalised=[column[low], pool])


@dataclass(frozen=True)
class Claim:
    statement: str
    found: str  # a sentence, with a place for each part of one reading
    statistics: Callable[[Column, Mapping[str, str]], Iterator[Part]]
    rulings: Mapping[str, Sequence[str]]  # those that need no other run
    of_learners: str = ""  # what a learner does if it bears the claim out
    opposite: str = ""  # and what it does if the first part fails

    def parts(self, column: Column) -> list[Part]:
        """Under every reading, less those that have nothing to measure."""
        failed, parts = any(None in pool.results for pool in column.values()), []
        for choices in product(*self.rulings.values()):
            reading = dict(zip(self.rulings, choices, strict=True))
            pools = {model: under(pool, reading) for model, pool in column.items()}
            for part in self.statistics(pools, reading):
                empty = part.values.isnan().any() or not part.values.any()
                if failed or not (empty and _narrows(reading)):
                    parts.append(replace(part, reading=reading | part.reading))
        return parts

    def finding(self, parts: Sequence[Part]) -> str:
        """What our reading gives, and then whether the other readings agree."""
        ours = [part for part in parts if part.reading == parts[0].reading]
        said = self.found.format(*ours)
        if self.of_learners and len(learners := by_subject(ours)) > 1:
            said = self._by_learner(learners)
        entropies = {pool.name: pool.penalty_entropy for part in ours for pool in part.penalised}
        if entropies:
            said += f" {penalty_sentence(entropies)}"
        each = [found for _, found in by_reading(parts)]
        others = [f"{_VERBS[k]} in {each.count(k)}" for k in _VERBS if k in {*each} - {each[0]}]
        if not others:
            return f"{said} The other readings that we ran agree." if each[1:] else said
        said += f" This verdict stands in {each.count(each[0])} of the {len(each)} ways to read "
        said += f"the paper, and the claim {' and '.join(others)}."
        rulings = deciding(parts)
        return f"{said} It depends most on {_QUESTIONS[rulings[0]]}." if rulings else said

    def _by_learner(self, learners: Mapping[str, Sequence[Part]]) -> str:
        titled = {_TITLES.get(name, name): own for name, own in learners.items()}
        holds, fails, unknown = (
            [name for name in titled if verdict(titled[name]) == found]
            for found in (HOLDS, FAILS, OPEN)
        )
        said = f"{len(holds)} of the {len(titled)} learners {self.of_learners}"
        said += f": {', '.join(holds)}." if holds else "."
        for name in fails:
            is_opposite = titled[name][0].verdict() == FAILS
            said += f" {name} {self.opposite}." if is_opposite else f" This is not so for {name}."
        return said + (f" We cannot tell for {', '.join(unknown)}." if unknown else "")


CLAIMS = {
    1: Claim(
        "Interactions are sparse, and the salient ones match the output",
        "{0:.1%} of the interactions are salient, and their matching error is {1:.1%}, where we "
        "required both to be under 10%.",
        sparse,
        {},
    ),
    2: Claim(
        "More is forgotten than preserved, by about 6 times",
        "Summing each order's mean per subset, {0:.1f} times as much is forgotten as is preserved, "
        "where we required 4 to 9.",
        more_is_forgotten,
        RULINGS,
    ),
    3: Claim(
        "Low orders are forgotten most",
        "On average, a low-order interaction loses {0:.3f} more than one of middle or high order, "
        "in normalised log-odds.",
        low_orders_most,
        _AS_AMOUNT_OR_SHARE,
    ),
    4: Claim(
        "Each learner forgets less than the baseline, most at low orders",
        "{0.about} forgets {0:.4f} less per subset, and gains {1:.4f} more at low orders than at "
        "the others.",
        learners_forget_less,
        _AS_AMOUNT_OR_SHARE,
        of_learners="forget less than finetuning, most at low orders",
        opposite="forgets more",
    ),
    5: Claim(
        "MEMO forgets and learns more high-order interactions",
        "At high orders, MEMO forgets {0:.4f} more per subset than the baseline, and learns "
        "{1:.4f} more.",
        memo_at_high_orders,
        _AS_AMOUNT_OR_SHARE,
    ),
    6: Claim(
        "The penalty suppresses the orders that it targets, and spares the others",
        "A penalty on high orders leaves them {1.rest:.0%} of their strength, and the low ones "
        "{0.rest:.0%}. A penalty on low orders leaves them {2.rest:.0%}, and the high ones "
        "{3.rest:.0%}.",
        penalty_suppresses,
        {"other cells": ("visible", "masked")},
    ),
    7: Claim(
        "A model held to high orders forgets more than one held to low orders",
        "With {0.about}, the high-order model's FM minus the low-order model's is {0:.3f}. The "
        "paper has it above 0.",
        high_order_is_less_stable,
        {"accuracy": ("all seen", "within step")},
        of_learners="forget more when held to high orders",
        opposite="forgets less",
    ),
}


def under(pool: Pool, reading: Mapping[str, str]) -> Pool:
    """The same runs, with their values under these choices of rulings."""
    return replace(pool, results=[r and _read_as(r, reading) for r in pool.results])


def _read_as(results: Results, reading: Mapping[str, str]) -> Results:
    if reading.get("other cells", results.probing.other_cells) != results.probing.other_cells:
        results = replace(results, strength=results.other_strength, rounding=results.other_rounding)
    if reading.get("accuracy") == "within step":
        results = replace(results, fm=results.fm_within_step)
    if not RULINGS.keys() <= reading.keys():
        return results
    found = [each for each in results.readings if each.choices.items() <= reading.items()]
    if not (found and (own := found[0]).forget):
        return replace(results, **vars(Parts()), learned=None)
    parts = as_parts(tensor([own.forget, own.preserve, own.chance]))
    results = replace(results, **vars(parts), learned=own.learned)
    if reading.get("measure") == "share":
        results = replace(results, forget=parts.forget_share, learned=own.learned_share)
    return results


def _narrows(reading: Mapping[str, str]) -> bool:
    return reading.get("probes") == "correct" or reading.get("interactions") == "salient"


def _baselines(column: Column) -> list[Pool]:
    """Under each cross-entropy ruling that was run."""
    return [column[model] for model in (BASELINE, Model(other_ruling=True)) if model in column]


def _rounded(pools: Sequence[Pool], reading: Mapping[str, str]) -> bool:
    """An amount reads all orders together, and a share reads each band."""
    return is_unreliable(pools, BANDS if reading.get("measure") == "share" else ["all"])
