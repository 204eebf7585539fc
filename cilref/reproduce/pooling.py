"""The runs of a grid, grouped over their seeds, and tables and charts of their mean and spread."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cilref import forgetting, interactions
from cilref.config import Config, Options, defined
from cilref.reports.report import Chart, Table, past_rounding_floor
from cilref.reproduce.targets import Model
from cilref.runs import noise
from cilref.runs.naming import model_name
from cilref.runs.planning import Plan
from cilref.runs.probes import Probes, tensor
from cilref.runs.results import Results, Values


@dataclass
class Cell:
    """The runs of one model in one column, which differ only in seed.

    Every reading has a row for each seed, which is NaN where it is undefined or the run failed.
    """

    plans: list[Plan] = field(default_factory=list)
    results: list[Results | None] = field(default_factory=list)  # None for a run that failed
    ruling: str = ""  # if it repeats a model under another one than the request's

    @property
    def name(self) -> str:
        name = model_name(self.plans[0].config)
        return f"{name}, {self.ruling}" if self.ruling else name

    def number(self, read: Callable[[Results], float | None]) -> Tensor:
        """-> [seeds]."""
        return tensor([results and read(results) for results in self.results])

    def orders(self, read: Callable[[Results], Values | None]) -> Tensor:
        """-> [seeds, n]."""
        undefined = [None] * len(self.plans[0].probing.patches)
        return tensor([(results and read(results)) or undefined for results in self.results])

    def parts(self, view: str = "mean") -> tuple[Tensor, Tensor]:
        """What is forgotten, and what is preserved. -> [seeds, n] twice."""
        return self.orders(lambda r: r.view(view)[0]), self.orders(lambda r: r.view(view)[1])

    @property
    def fm(self) -> Tensor:
        return self.number(lambda results: results.fm)

    @property
    def strength(self) -> Tensor:
        return self.orders(lambda results: results.strength)

    def best_and_final(self) -> Tensor:
        """The two terms of FM. -> [2, seeds]."""
        matrices = [tensor(r.accuracy if r else [[None]]) for r in self.results]
        return torch.stack([forgetting.best_and_final(matrix) for matrix in matrices], dim=1)

    @cached_property
    def sparsity(self) -> tuple[Tensor, Tensor, Tensor]:
        """Means over each probe under the network that has just learned its class.

        |I(S)| by rank [seeds, 2**n − 1], the salient ones' count, and their matching error.
        """
        means = torch.stack([*map(_sparsity, self.plans, self.results)])
        return means[:, :-2], means[:, -2], means[:, -1]

    def with_other_cells(self, other_cells: str) -> "Cell":
        """The same runs, with the strength and its rounding floor under that ruling."""
        if other_cells == self.plans[0].probing.other_cells:
            return self
        readings = []
        for plan, results in zip(self.plans, self.results, strict=True):
            probing = replace(plan.probing, other_cells=other_cells)
            if results and (counts := results.probe_counts):
                own = [Probes.of(plan.run, probing).mean(k, k, n) for k, n in counts.items()]
                strength = defined(torch.stack(own).mean(dim=0))
                rounding = defined(noise.rounding_floor(plan.run, probing, results))
                results = replace(results, strength=strength, rounding=rounding)
            readings.append(results)
        return replace(self, results=readings)

    @cached_property
    def seed_control(self) -> Tensor | None:
        """Each seed against the next, and the last against the first. -> [seeds, 2, n]."""
        measured = [results for results in self.results if results and results.later_pairs]
        if not 2 <= len(measured) == len(self.plans):
            return None
        stores = [Probes.of(plan.run, plan.probing) for plan in self.plans]
        pairs = zip(stores, [*stores[1:], stores[0]], measured, strict=True)
        return torch.stack([noise.seed_controls(*pair)[None] for pair in pairs])


Column = dict[Model, Cell]
Columns = dict[str, Column]  # by backbone and split, as in "resnet18, b0-5"


def columns(plans: Sequence[Plan], options: Options) -> Columns:
    """`options` are the request's, against which a run under the other ruling is told apart."""
    found: Columns = {}
    for plan in plans:
        config, own = plan.config, plan.options
        other = (own.cross_entropy, own.batchnorm) != (options.cross_entropy, options.batchnorm)
        column = found.setdefault(f"{config.backbone}, {own.split}", {})
        model = Model(config.learner, config.penalty, other)
        cell = column.setdefault(model, Cell(ruling=_ruling(config) if other else ""))
        cell.plans.append(plan)
        cell.results.append(plan.run.results() if plan.run.status() == "finished" else None)
    return found


def chart(
    title: str, series: Mapping[str, Tensor], topic: str, cells: Iterable[Cell], **rest: Any
) -> Chart:
    """Each series is [seeds, n]. An order is marked if it is past the floor in any of the runs."""
    spreads = {name: noise.interval(values) for name, values in series.items()}
    means = {name: defined(mean) for name, (mean, _) in spreads.items()}
    errors = {name: e for name, (_, half) in spreads.items() if (e := defined(half))}
    rounded = past_rounding_floor(r for cell in cells for r in cell.results if r)
    return Chart(title, means, topic, errors=errors, rounded=rounded, **rest)


def table(title: str, names: list[str], rows: Sequence[Sequence[Any]], topic: str) -> Table:
    """A cell that is a tensor [seeds] becomes its mean and its interval."""

    def estimate(value: Any) -> Sequence[Any]:
        if isinstance(value, Tensor):
            return [*map(defined, noise.interval(value))]
        return value, None

    means = [[estimate(value)[0] for value in row] for row in rows]
    errors = [[estimate(value)[1] for value in row] for row in rows]
    spread = any(error is not None for row in errors for error in row)
    return Table(title, names, means, topic, errors=errors if spread else [])


def _ruling(config: Config) -> str:
    if config.penalty:
        return f"batchnorm {config.batchnorm}"
    return f"cross-entropy {config.cross_entropy}"


def _sparsity(plan: Plan, results: Results | None) -> Tensor:
    probes, counts = Probes.of(plan.run, plan.probing), results.probe_counts if results else {}
    total = torch.zeros(2**probes.n + 1, dtype=torch.float64)
    for effects in (some for k, count in counts.items() for some in probes.effects(k, k, count)):
        kept = interactions.salient(effects)
        ranked = effects[:, 1:].abs().sort(descending=True).values
        salient = kept.sum(dim=1).double().where(ranked[:, 0].isfinite(), torch.nan)
        error = interactions.matching_error(effects, kept)
        total += torch.column_stack([ranked, salient, error]).sum(0)
    return total / sum(counts.values())
