"""The runs of one model, pooled over their seeds. One run is a pool of one. No torch here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cilref.config import Config, Probing
from cilref.runs.naming import model_name
from cilref.runs.results import Causes, PartsByOrder, Results, Values, for_json
from cilref.runs.store import Run

ROUNDING_LIMIT = 0.1  # of an order's strength


@dataclass
class Pool:
    """Every value has a row for each seed, which is NaN where it is undefined or the run failed.

    Pools that are compared have the same seeds in the same order, so a difference is paired.
    """

    name: str
    config: Config  # the first seed's
    probing: Probing
    runs: list[Run]
    results: list[Results | None]  # None for a run that failed

    @classmethod
    def of_one(cls, results: Results) -> "Pool":
        return cls(model_name(results.config), results.config, results.probing, [], [results])

    @property
    def scored(self) -> list[Results]:
        return [results for results in self.results if results]

    @property
    def only(self) -> Results | None:
        """Its results, if it has just one seed."""
        return self.results[0] if len(self.results) == 1 else None

    def number(self, read: Callable[[Results], float | None]) -> np.ndarray:
        """-> [seeds]."""
        return array([read(results) if results else None for results in self.results])

    def orders(self, read: Callable[[Results], Values | None]) -> np.ndarray:
        """-> [seeds, measured orders]."""
        return array([self._measured(read(each) if each else None) for each in self.results])

    def parts(self, view: str = "mean") -> np.ndarray:
        """What is forgotten, preserved and preserved by chance. -> [3, seeds, measured orders]."""
        views = [(results or PartsByOrder()).view(view) for results in self.results]
        return array([[self._measured(part) for part in parts] for parts in views]).swapaxes(0, 1)

    @property
    def strength(self) -> np.ndarray:
        return self.orders(lambda results: results.strength)

    @property
    def penalty_entropy(self) -> float | None:
        """The mean over the seeds."""
        return for_json(self.number(lambda results: results.penalty_entropy).mean())

    @property
    def causes(self) -> list[Causes]:
        """Each seed's. It is empty unless every seed has them."""
        found = [results.causes for results in self.scored if results.causes]
        return found if len(found) == len(self.results) else []

    def _measured(self, values: Values | None) -> Values:
        return values[: self.probing.orders] if values else [None] * self.probing.orders


def rounded_orders(pools: Sequence[Pool]) -> list[int]:
    """The orders that rounding makes unreliable in any of these runs."""
    orders = set()
    for results in (results for pool in pools for results in pool.scored):
        for order, error in enumerate(results.rounding or [], 1):
            if error and error > ROUNDING_LIMIT:
                orders.add(order)
    return sorted(orders)


def unmeasured_orders(pools: Sequence[Pool]) -> list[int]:
    """The orders that any of these models leaves out."""
    left_out = [range(pool.probing.orders + 1, len(pool.probing.patches) + 1) for pool in pools]
    return list(max(left_out, key=len, default=[]))


def array(values: Any) -> np.ndarray:
    """Numbers from results.json, with NaN for None."""
    return np.array(values, dtype=np.float64)
