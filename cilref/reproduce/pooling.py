"""The runs of a grid, grouped over their seeds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from cilref import forgetting
from cilref.config import Config, Options, Probing
from cilref.reproduce.targets import Model
from cilref.runs import noise, readings
from cilref.runs.naming import model_name
from cilref.runs.planning import Plan
from cilref.runs.probes import Probes, as_parts, tensor
from cilref.runs.results import RULINGS, Parts, Results, Values
from cilref.runs.store import Run


@dataclass
class Cell:
    """The runs of one model in one column, which differ only in seed.

    Every value has a row for each seed, which is NaN where it is undefined or the run failed.
    """

    config: Config  # the first seed's
    probing: Probing
    runs: list[Run] = field(default_factory=list)
    results: list[Results | None] = field(default_factory=list)  # None for a run that failed
    ruling: str = ""  # if it repeats a model under another one than the request's

    def add(self, run: Run, finished: bool = True) -> None:
        self.runs.append(run)
        results = readings.completed(run, run.scored()) if finished else None
        self.results.append(results and readings.with_other_way(run, results))

    @property
    def name(self) -> str:
        name = model_name(self.config)
        return f"{name}, {self.ruling}" if self.ruling else name

    def number(self, read: Callable[[Results], float | None]) -> Tensor:
        """-> [seeds]."""
        return tensor([results and read(results) for results in self.results])

    def orders(self, read: Callable[[Results], Values | None]) -> Tensor:
        """-> [seeds, n]."""
        undefined = [None] * len(self.probing.patches)
        return tensor([(results and read(results)) or undefined for results in self.results])

    def parts(self, view: str = "mean") -> Tensor:
        """What is forgotten, preserved and preserved by chance. -> [3, seeds, n]."""
        undefined = [None] * len(self.probing.patches)
        each = [(results or Parts()).view(view) for results in self.results]
        return tensor([[part or undefined for part in parts] for parts in each]).transpose(0, 1)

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

    @property
    def ranked(self) -> Tensor:
        """|I(S)| by rank. -> [seeds, 2**n − 1]."""
        counts = [results.probe_counts if results else {} for results in self.results]
        stores = [Probes.of(run, self.probing) for run in self.runs]
        return torch.stack([ranked for ranked, _, _ in map(readings.sparsity, stores, counts)])

    def under(self, reading: Mapping[str, str]) -> "Cell":
        """The same runs, with their values under these choices of rulings."""
        return replace(self, results=[r and _under(r, reading) for r in self.results])

    @cached_property
    def seed_control(self) -> Tensor | None:
        """Each seed against the next, and the last against the first. -> [seeds, 3, n]."""
        measured = [results for results in self.results if results and results.later_pairs]
        stores = [Probes.of(run, self.probing) for run in self.runs]
        if not (2 <= len(measured) == len(stores) and all(store.has(1, 0, 1) for store in stores)):
            return None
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
        cell = Cell(config, plan.probing, ruling=_ruling(config) if other else "")
        column.setdefault(model, cell).add(plan.run, plan.run.status() == "finished")
    return found


def finished(cells: Iterable[Cell]) -> list[Results]:
    return [results for cell in cells for results in cell.results if results]


def _ruling(config: Config) -> str:
    if config.penalty:
        return f"batchnorm {config.batchnorm}"
    return f"cross-entropy {config.cross_entropy}"


def _under(results: Results, reading: Mapping[str, str]) -> Results:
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
