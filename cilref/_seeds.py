"""The runs of a grid, grouped over their seeds, and tables and charts of their mean and spread."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from cilref import _controls, forgetting, interactions
from cilref._plans import Plan, model_name
from cilref._probes import Probes
from cilref._report import Chart, Table, past_rounding_floor
from cilref.config import Options, defined
from cilref.paper import _Model
from cilref.store import _measured_pairs


@dataclass
class Cell:
    """The runs of one model in one column, which differ only in seed.

    Every reading has a row for each seed, which is NaN where it is undefined or the run failed.
    """

    plans: list[Plan] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # empty for a run that failed

    @property
    def name(self) -> str:
        return model_name(self.plans[0].config)

    def number(self, key: str) -> Tensor:
        """-> [seeds]."""
        return tensor([results.get(key) for results in self.results])

    def orders(self, key: str) -> Tensor:
        """-> [seeds, n]."""
        undefined = [None] * len(self.plans[0].probing.patches)
        return tensor([results.get(key) or undefined for results in self.results])

    def best_and_final(self) -> Tensor:
        """The two terms of FM. -> [2, seeds]."""
        matrices = [tensor(results.get("accuracy", [[None]])) for results in self.results]
        return torch.stack([forgetting.best_and_final(matrix) for matrix in matrices], dim=1)

    def sparsity(self) -> tuple[Tensor, Tensor, Tensor]:
        """Means over each probe under the network that has just learned its class.

        |I(S)| by rank [seeds, 2**n − 1], the salient ones' count, and their matching error.
        """
        rows = []
        for plan, results in zip(self.plans, self.results, strict=True):
            probes, total, count = Probes.of(plan.run, plan.probing), 0.0, 0
            for k, own in _own_probes(results):
                for effects in probes.effects(k, k, own):
                    kept = interactions.salient(effects)
                    ranked = effects[:, 1:].abs().sort(descending=True).values
                    error = interactions.matching_error(effects, kept)
                    row = torch.column_stack([ranked, kept.sum(dim=1), error])
                    total, count = total + row.sum(dim=0), count + len(row)  # type: ignore[assignment]
            rows.append(torch.ones(2**probes.n + 1).double() * total / count)
        means = torch.stack(rows)
        return means[:, :-2], means[:, -2], means[:, -1]

    def with_other_cells(self, other_cells: str) -> "Cell":
        """The same runs, with the strength and its rounding floor under that ruling."""
        if other_cells == self.plans[0].probing.other_cells:
            return self
        readings = []
        for plan, results in zip(self.plans, self.results, strict=True):
            probing, steps = replace(plan.probing, other_cells=other_cells), len(plan.config.steps)
            probes, reading = Probes.of(plan.run, probing), {}
            if results:
                own = torch.stack([probes.mean(k, k, count) for k, count in _own_probes(results)])
                reading["strength"] = defined(own.mean(dim=0))
                reading["rounding"] = defined(_controls.rounding_floor(plan.run, probing, steps))
            readings.append(reading)
        return Cell(self.plans, readings)

    def seed_control(self) -> Tensor | None:
        """Each seed against the next, and the last against the first. -> [seeds, 2, n]."""
        pairs = list(_measured_pairs(self.results[0]))
        if len(self.plans) < 2 or not pairs or not all(self.results):
            return None
        stores, counts = (
            [Probes.of(p.run, p.probing) for p in self.plans],
            _own_probes(self.results[0]),
        )
        steps = [(k, count) for k, count in counts if k < len(self.plans[0].config.steps)]
        controls = (
            {k: _controls.seed_control(one, other, k, count) for k, count in steps}
            for one, other in zip(stores, [*stores[1:], stores[0]], strict=True)
        )
        return torch.stack([_controls.over_pairs(control, pairs) for control in controls])


Column = dict[_Model, Cell]
Columns = dict[tuple[str, str], Column]  # by (backbone, split)


def columns(plans: Sequence[Plan], options: Options) -> Columns:
    """`options` are the request's, against which a run under the other ruling is told apart."""
    found: Columns = {}
    for plan in plans:
        config, own = plan.config, plan.options
        other = (own.cross_entropy, own.batchnorm) != (options.cross_entropy, options.batchnorm)
        column = found.setdefault((config.backbone, str(own.split)), {})
        cell = column.setdefault(_Model(config.learner, config.penalty, other), Cell())
        cell.plans.append(plan)
        cell.results.append(plan.run.results() if plan.run.status() == "finished" else {})
    return found


def chart(
    title: str, series: Mapping[str, Tensor], topic: str, cells: Iterable[Cell], **rest: Any
) -> Chart:
    """Each series is [seeds, n]. An order is marked if it is past the floor in any of the runs."""
    spreads = {name: _controls.interval(values) for name, values in series.items()}
    return Chart(
        title,
        {name: defined(mean) for name, (mean, _) in spreads.items()},
        topic,
        errors={name: e for name, (_, half) in spreads.items() if (e := defined(half))},
        rounded=past_rounding_floor(results for cell in cells for results in cell.results),
        **rest,
    )


def table(title: str, names: list[str], rows: Sequence[Sequence[Any]], topic: str) -> Table:
    """A cell that is a tensor [seeds] becomes its mean and its interval."""

    def parts(row: Sequence[Any]) -> Iterator[Sequence[Any]]:
        for value in row:
            is_seeds = isinstance(value, Tensor)
            yield [*map(defined, _controls.interval(value))] if is_seeds else (value, None)

    split = [list(zip(*parts(row), strict=True)) for row in rows]
    means, errors = ([list(row[i]) for row in split] for i in (0, 1))
    spread = any(error is not None for row in errors for error in row)
    return Table(title, names, means, topic, errors=errors if spread else [])


def tensor(values: Any) -> Tensor:
    """The inverse of `defined`."""
    if isinstance(values, list):
        return torch.stack([tensor(value) for value in values])
    return torch.tensor(torch.nan if values is None else values, dtype=torch.float64)


def _own_probes(results: dict[str, Any]) -> list[tuple[int, int]]:
    """Each step, and how many probes it has."""
    return [(p["k"], p["probes"]) for p in results.get("pairs", []) if p["k"] == p["t"]]
