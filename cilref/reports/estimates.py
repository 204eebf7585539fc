"""From a value for each seed to their mean and its interval, in a chart or a table."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cilref.measuring.student import student
from cilref.reports.blocks import Chart, Table
from cilref.reports.pool import Pool, rounded_orders, unmeasured_orders
from cilref.runs.results import for_json

HOLDS, FAILS, OPEN = "holds", "does not hold", "inconclusive"


def interval(values: np.ndarray) -> tuple[Any, Any]:
    """The mean over seeds, and half the width of its 95% interval by Student's t: NaN for one seed.

    To pair two models by seed, pass their difference. [seeds, ...] -> [...] twice.
    """
    seeds = len(values)
    mean = values.mean(axis=0)
    if seeds < 2:
        return mean, np.full_like(mean, np.nan)
    with np.errstate(invalid="ignore"):  # an infinite ratio has no spread
        return mean, student(seeds - 1) * values.std(axis=0, ddof=1) / math.sqrt(seeds)


def judge(values: np.ndarray, least: float = 0, most: float = math.inf) -> str:
    """Does the 95% interval over the seeds lie inside this range, outside it, or neither?"""
    mean, half = map(float, interval(values))
    if least < mean - half and mean + half < most:
        return HOLDS
    if mean + half <= least or most <= mean - half:
        return FAILS
    return OPEN  # also if they are NaN


def chart(
    title: str, series: Mapping[str, np.ndarray], topic: str, pools: Sequence[Pool], **rest: Any
) -> Chart:
    """Each series is [seeds, orders], and becomes its mean and its interval."""
    means, errors, samples = {}, {}, {}
    for name, values in series.items():
        mean, half = map(for_json, interval(values))
        means[name] = mean
        if half:
            errors[name] = half
        if of_each_seed := for_json(values.T):
            samples[name] = of_each_seed
    return Chart(
        title,
        means,
        topic,
        errors=errors,
        samples=samples,
        rounded=rounded_orders(pools),
        unmeasured=unmeasured_orders(pools),
        models=[pool.name for pool in pools],
        **rest,
    )


def table(
    title: str, columns: list[str], rows: Sequence[Sequence[Any]], topic: str, style: str = ".2f"
) -> Table:
    """A cell that is an array [seeds] becomes its mean and its interval."""
    cells = [[_estimate(value) for value in row] for row in rows]
    means = [[mean for mean, _, _ in row] for row in cells]
    errors = [[half for _, half, _ in row] for row in cells]
    samples = [[of_each_seed for _, _, of_each_seed in row] for row in cells]
    return Table(title, columns, means, topic, style, errors, samples)


def _estimate(value: Any) -> tuple[Any, Any, Any]:
    if not isinstance(value, np.ndarray):
        return value, None, None
    mean, half = interval(value)
    return for_json(mean), for_json(half), for_json(value)
