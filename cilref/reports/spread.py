"""Tables and charts from values that have a row for each seed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from cilref.config import defined
from cilref.reports.report import Chart, Table, past_rounding_floor
from cilref.runs.noise import interval
from cilref.runs.results import Results


def chart(
    title: str, series: Mapping[str, Tensor], topic: str, runs: Iterable[Results], **rest: Any
) -> Chart:
    """Each series is [seeds, n]. An order is marked if it is past the floor in any of the runs."""
    spreads = {name: interval(values) for name, values in series.items()}
    means = {name: defined(mean) for name, (mean, _) in spreads.items()}
    errors = {name: e for name, (_, half) in spreads.items() if (e := defined(half))}
    samples = {name: each for name, values in series.items() if (each := defined(values.T))}
    rounded = past_rounding_floor(runs)
    return Chart(title, means, topic, errors=errors, samples=samples, rounded=rounded, **rest)


def table(title: str, names: list[str], rows: Sequence[Sequence[Any]], topic: str) -> Table:
    """A cell that is a tensor [seeds] becomes its mean and its interval."""

    def estimate(value: Any) -> Sequence[Any]:
        if isinstance(value, Tensor):
            return [*map(defined, (*interval(value), value))]
        return value, None, None

    cells = [[estimate(value) for value in row] for row in rows]
    means, errors, samples = ([[cell[i] for cell in row] for row in cells] for i in range(3))
    spread = any(error is not None for row in errors for error in row)
    return Table(title, names, means, topic, errors=errors if spread else [], samples=samples)
