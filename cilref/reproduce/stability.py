"""Tables 1 and 2: does a model forget more when it is held to high orders than to low ones?"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cilref.config import PENALTIES, TOOK_HOLD
from cilref.reports import pool_charts
from cilref.reports.blocks import Table
from cilref.reports.estimates import FAILS, HOLDS, OPEN, judge, table
from cilref.reports.one_run import NEAR_ZERO, share_of_maximum
from cilref.reports.pool import Pool
from cilref.reproduce.paper_claims import Column
from cilref.reproduce.targets import CIFAR_SPLITS, PUBLISHED, Model
from cilref.runs.naming import model_name
from cilref.runs.results import Results

Columns = dict[tuple[str, str], Column]  # by backbone and split

TERMS = (
    "FM is how far accuracy on old classes falls, from its best to the end. A penalty holds a "
    "model to low orders, which are interactions of few patches, or to high ones. ΔFM is that "
    "model's FM minus the baseline's, and cannot pass the ceiling, 1 − the baseline's FM. In b0-5 "
    "the classes come in 5 equal steps. In b50-5 half come first, and the rest in 5 steps. A "
    "penalty took hold if, on test images, it is met to "
    f"{TOOK_HOLD} of its maximum; the lowest column's figure is in brackets."
)


class Trio(NamedTuple):
    """The three models behind one column of a learner's table."""

    baseline: Pool
    low: Pool
    high: Pool

    @property
    def excess(self) -> np.ndarray:
        """ΔFM_high − ΔFM_low, which the paper has above 0. -> [seeds]."""
        return pool_charts.fm_rise(self.low, self.high).round(decimals=9)  # a tie stays a tie

    @property
    def rows(self) -> dict[str, np.ndarray]:
        return {
            "ΔFM_low": pool_charts.fm_rise(self.baseline, self.low),
            "ΔFM_high": pool_charts.fm_rise(self.baseline, self.high),
            "ceiling": pool_charts.ceiling(self.baseline),
        }

    @property
    def is_complete(self) -> bool:
        return all(np.isfinite(row).all() for row in self.rows.values())

    @property
    def is_as_in_the_paper(self) -> bool:
        """Is ΔFM_high the larger, to the two decimals that the table prints?"""
        printed = {name: round(float(row.mean()), 2) for name, row in self.rows.items()}
        return printed["ΔFM_high"] > printed["ΔFM_low"]

    @property
    def has_collapsed(self) -> bool:
        return all(pool.number(at_the_end).mean() < NEAR_ZERO for pool in self)


def trios(found: Columns) -> Iterator[tuple[tuple[str, str], Trio]]:
    for where, column in found.items():
        for learner in dict.fromkeys(model.learner for model in column):
            models = [Model(learner, penalty) for penalty in (None, *PENALTIES.values())]
            yield where, Trio(*(column[model] for model in models))


def when_learned(results: Results) -> float | None:
    """The accuracy on the old steps' classes, each just after its own step."""
    return results.old_accuracy[0] if results.old_accuracy else None


def at_the_end(results: Results) -> float | None:
    """The accuracy on the old steps' classes, after the last step."""
    return results.old_accuracy[1] if results.old_accuracy else None


def delta_fm(
    found: Columns, learner: str, backbones: Sequence[str], splits: Sequence[str]
) -> Table:
    """The paper's layout, with our rows above the paper's. A column that is not found is empty."""
    paper = {backbone: rows for (name, backbone), rows in PUBLISHED.items() if name == learner}
    published = max((len(low) for low, _ in paper.values()), default=0)
    columns = list(dict.fromkeys([*CIFAR_SPLITS[:published], *splits]))
    ours = {where: t.rows for where, t in trios(found) if t.baseline.config.learner == learner}
    rows: list[list[Any]] = []
    for backbone in backbones:
        for metric in ("ΔFM_low", "ΔFM_high", "ceiling"):
            cells = [ours.get((backbone, split), {}).get(metric) for split in columns]
            rows.append([f"ours, {backbone}", metric, *cells])
    for backbone, values in paper.items():
        for kept, row in zip(PENALTIES, values, strict=True):
            padding = [None] * (len(columns) - len(row))
            rows.append([f"paper, {backbone}", f"ΔFM_{kept}", *row, *padding])
    title = f"ΔFM of {learner}: how much more it forgets when held to low or high orders"
    return table(title, ["source", "metric", *columns], rows, "fm")


def models(found: Columns) -> Table:
    """What lies behind ΔFM: a row for each model, as a mean over the complete columns."""
    by_name: dict[str, list[Pool]] = {}
    for _, trio in trios(found):
        if not trio.is_complete:
            continue
        for pool in trio:
            by_name.setdefault(model_name(pool.config), []).append(pool)
    rows = []
    for name, pools in by_name.items():
        readers = when_learned, at_the_end, lambda results: results.fm
        means = [np.mean([pool.number(read) for pool in pools], axis=0) for read in readers]
        rows.append([name, _took_hold(pools), *means])
    title = "Accuracy on old classes, as a mean over our columns"
    names = ["model", "penalty took hold", "when learned", "at the end", "FM"]
    return table(title, names, rows, "fm")


def finding(found: Columns) -> str:
    """In how many columns the paper's claim is borne out, and whether that says anything."""
    complete = [trio for _, trio in trios(found) if trio.is_complete]
    if not complete:
        return "No column is complete, so the table shows nothing."
    said = "The paper finds that the high-order model always forgets more than the low-order one. "
    said += _how_often(complete)
    collapsed = len([trio for trio in complete if trio.has_collapsed])
    if collapsed:
        where = "In every column" if collapsed == len(complete) else f"In {collapsed} of them"
        said += (
            f" {where} all three models lose nearly all that they had learned, so FM is at its "
            "limit, and ΔFM shows only which model had learned more."
        )
    return said


def _how_often(complete: Sequence[Trio]) -> str:
    count = len([trio for trio in complete if trio.is_as_in_the_paper])
    columns = "column" if len(complete) == 1 else "columns"
    said = f"Here it does in {count} of {len(complete)} {columns}"
    if len(complete[0].excess) == 1:
        return f"{said}, but one seed cannot tell that from chance (--seeds 3 adds intervals)."
    verdicts = [judge(trio.excess) for trio in complete]
    if set(verdicts) == {OPEN}:
        return f"{said}, but in no column can the seeds tell the difference from chance."
    return (
        f"{said}; the seeds' 95% interval confirms it in {verdicts.count(HOLDS)} and rules it out "
        f"in {verdicts.count(FAILS)}."
    )


def _took_hold(pools: Sequence[Pool]) -> str:
    """It has if it did in every column."""
    if not pools[0].config.penalty:
        return "no penalty"
    entropies = [pool.penalty_entropy for pool in pools if pool.penalty_entropy is not None]
    if len(entropies) < len(pools):
        return "not measured"
    held = len([entropy for entropy in entropies if entropy >= TOOK_HOLD])
    answer = {len(pools): "yes", 0: "no"}.get(held, f"in {held} of {len(pools)}")
    return f"{answer} ({share_of_maximum(min(entropies))})"
