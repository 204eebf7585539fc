"""Low, middle and high orders, as docs/rules.md defines them."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from cilref.reports.pool import ROUNDING_LIMIT, Pool

BANDS = ("low", "middle", "high")


def orders_in(name: str, n: int) -> list[int]:
    """Of n variables, orders up to 0.3n are low, and orders from 0.7n are high."""

    def band_of(order: int) -> str:
        if 10 * order <= 3 * n:
            return "low"
        return "high" if 10 * order >= 7 * n else "middle"

    return [order for order in range(1, n + 1) if name in ("all", band_of(order))]


def band(values: np.ndarray, name: str) -> np.ndarray:
    """The mean over those of a band's orders that are defined. [seeds, n] -> [seeds]."""
    inside = values[:, [order - 1 for order in orders_in(name, values.shape[1])]]
    return divided(np.nansum(inside, axis=1), np.count_nonzero(~np.isnan(inside), axis=1))


def lead_of_low_orders(values: np.ndarray) -> np.ndarray:
    """The low orders' mean, minus the larger of the middle and the high orders' means."""
    return band(values, "low") - np.fmax(band(values, "middle"), band(values, "high"))


def is_unreliable(pools: Sequence[Pool], bands: Sequence[str]) -> bool:
    """Is rounding error over 10% of a band's strength, on average over the seeds?"""
    for pool, name in product(pools, bands):
        error = pool.strength * pool.orders(lambda results: results.rounding)
        if divided(band(error, name), band(pool.strength, name)).mean() > ROUNDING_LIMIT:
            return True
    return False


def divided(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Without a warning where the quotient is undefined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return above / below
