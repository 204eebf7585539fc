"""From the finished runs of a table or figure to its report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cilref import forgetting as equations
from cilref import interactions
from cilref._plans import Plan, model_name
from cilref._probes import Probes
from cilref._report import ACCURACIES, Chart, Report, Table
from cilref.config import PENALTIES, defined
from cilref.paper import _CIFAR_SPLITS, _PUBLISHED, _Request

_Blocks = Iterator[Table | Chart]


@dataclass
class _Cell:
    """The runs of one model in one column, which differ only in seed."""

    plans: list[Plan]
    results: list[dict[str, Any]]  # empty for a run that failed

    def mean(self, key: str) -> Tensor:
        """Over the seeds. NaN if it is undefined for any of them."""
        values = [results.get(key) for results in self.results]
        if any(value is None for value in values):
            return torch.tensor(torch.nan)
        return tensor(values).mean(dim=0)


_Column = dict[tuple[str, tuple[float, float] | None], _Cell]  # by (learner, penalty)
_Columns = dict[tuple[str, str], _Column]  # by (backbone, split)


def tensor(values: Any) -> Tensor:
    """The inverse of `defined`."""
    if isinstance(values, list):
        return torch.stack([tensor(value) for value in values])
    return torch.tensor(torch.nan if values is None else values, dtype=torch.float64)


def report(request: _Request, plans: Sequence[Plan], notes: list[str]) -> Report:
    columns: _Columns = {}
    for plan in plans:
        config, finished = plan.config, plan.run.status() == "finished"
        column = columns.setdefault((config.backbone, str(plan.options.split)), {})
        cell = column.setdefault((config.learner, config.penalty), _Cell([], []))
        cell.plans.append(plan)
        cell.results.append(plan.run.results() if finished else {})
        notes = [*notes, *cell.results[-1].get("notes", [])]
        if not finished:
            cause = plan.run.events()[0][-1].get("cause", "it was stopped")
            notes.append(f"{plan.run.folder.name} failed, so its cells are empty: {cause}.")
    target, first = request.target, plans[0]
    summary = _SUMMARIES[target.summary]
    seeds = "one seed" if request.seeds == 1 else f"the mean of {request.seeds} seeds"
    notes = [
        f"The paper's claim: {target.claim}",
        f"Ours: {len(first.config.classes)} classes of {first.config.data}, {seeds}.",
        *dict.fromkeys(notes),
    ]
    title = f"{request.name.capitalize()}: {target.title}"
    return Report(
        request.file_name, title, first.config.data, first.options.scale, [*summary(columns)], notes
    )


def stability(columns: _Columns) -> _Blocks:
    """Tables 1 and 2: ΔFM = FM(penalised model) − FM(the same learner, unpenalised)."""
    learners = list(dict.fromkeys(learner for column in columns.values() for learner, _ in column))
    for learner in learners:
        paper = {b: values for (name, b), values in _PUBLISHED.items() if name == learner}
        published = _CIFAR_SPLITS[: max((len(low) for low, _ in paper.values()), default=0)]
        names = list(dict.fromkeys([*published, *(split for _, split in columns)]))
        rows: list[list[Any]] = []
        for backbone in dict.fromkeys(backbone for backbone, _ in columns):
            ours = [columns.get((backbone, split), {}) for split in names]
            for kept, penalty in PENALTIES.items():
                row = [_delta_fm(column, learner, penalty) for column in ours]
                rows.append([f"ours, {backbone}", f"ΔFM_{kept}", *row])
            ceilings = [defined(1 - c[learner, None].mean("fm")) if c else None for c in ours]
            rows.append([f"ours, {backbone}", "ceiling", *ceilings])
        for backbone, values in paper.items():
            for kept, row_values in zip(PENALTIES, values, strict=True):
                padding = [None] * (len(names) - len(row_values))
                rows.append([f"paper, {backbone}", f"ΔFM_{kept}", *row_values, *padding])
        yield Table(
            f"ΔFM of {learner}; its ceiling is 1 − FM", ["source", "metric", *names], rows, "fm"
        )
    yield from _accuracies(columns)
    where, column = next(iter(columns.items()))
    if len(learners) == 1 and column[learners[0], None].plans[0].probing.probes:
        yield from _forgetting_charts({where: column})
        yield from _strength_charts({where: column})


def forgetting(columns: _Columns) -> _Blocks:
    """Figure 2."""
    yield from _forgetting_charts(columns)
    rows = []
    for where, column in columns.items():
        for (learner, _), cell in column.items():
            ratios = [
                cell.mean(f"forget{view}").sum() / cell.mean(f"preserve{view}").sum()
                for view in ("", "_total")
            ]
            rows.append([learner, ", ".join(where), *map(defined, ratios)])
    names = ["model", "column", "means per subset", "totals"]
    yield Table("Forgotten ÷ preserved, summed over the orders", names, rows, "forgetting")
    yield from _accuracies(columns)


def less_forgetting(columns: _Columns) -> _Blocks:
    """Figures 3, 4 and 6."""
    title = "ΔI_forget (Eq. 6); above 0 forgets less"
    yield from _differences(columns, title, "forget", equations.delta_forget, "delta_forget")


def more_learning(columns: _Columns) -> _Blocks:
    """Figure 7."""
    title = "ΔI_learn (Eq. 22); above 0 learns more"
    yield from _differences(columns, title, "learned", equations.delta_learn, "delta_learn")


def strengths(columns: _Columns) -> _Blocks:
    """Figure 5."""
    yield from _strength_charts(columns)
    yield from _accuracies(columns)


def sparsity(columns: _Columns) -> _Blocks:
    """Figure 8: each probe under the network that has just learned its class."""
    rows = []
    for where, column in columns.items():
        series = {}
        for (learner, _), cell in column.items():
            curve, salient, error, count = (torch.zeros((), dtype=torch.float64),) * 3 + (0,)
            for effects in _own_effects(cell):
                kept = interactions.salient(effects)
                curve = curve + effects[:, 1:].abs().sort(descending=True).values.sum(dim=0)
                error = error + interactions.matching_error(effects, kept).sum()
                salient, count = salient + kept.sum(), count + len(effects)
            series[learner] = defined(curve / count)
            numbers = [defined(salient / count), curve.numel(), defined(error / count)]
            rows.append([learner, ", ".join(where), *numbers])
        yield Chart(
            f"|I(S)| by rank: {', '.join(where)}", series, "sparsity", "mean over probes", "rank"
        )
    names = ["model", "column", "salient", "of", "matching error"]
    yield Table("Salient interactions, at 5% of an image's strongest", names, rows, "sparsity")


def _own_effects(cell: _Cell) -> Iterator[Tensor]:
    for plan, results in zip(cell.plans, cell.results, strict=True):
        probes = Probes(plan.run.probes(plan.probing), len(plan.probing.patches))
        for pair in results.get("pairs", []):
            if pair["k"] == pair["t"]:
                yield from probes.effects(pair["k"], pair["k"], pair["probes"])


def _delta_fm(column: _Column, learner: str, penalty: tuple[float, float]) -> float | None:
    if (learner, penalty) not in column:
        return None
    return defined(column[learner, penalty].mean("fm") - column[learner, None].mean("fm"))


def _forgetting_charts(columns: _Columns) -> _Blocks:
    for where, column in columns.items():
        for (learner, penalty), cell in column.items():
            if not penalty:
                parts = {"forgotten": cell.mean("forget"), "preserved": cell.mean("preserve")}
                series = {name: defined(values) for name, values in parts.items()}
                yield Chart(f"Eq. 5: {learner}, {', '.join(where)}", series, "forgetting")


def _strength_charts(columns: _Columns) -> _Blocks:
    for where, column in columns.items():
        series = {
            model_name(c.plans[0].config): defined(c.mean("strength")) for c in column.values()
        }
        yield Chart(f"Strength of each order: {', '.join(where)}", series, "strength")


def _differences(
    columns: _Columns, title: str, key: str, delta: Callable[[Tensor, Tensor], Tensor], topic: str
) -> _Blocks:
    for where, column in columns.items():
        base = column["finetune", None].mean(key)
        others = {name: cell for (name, _), cell in column.items() if name != "finetune"}
        series = {name: defined(delta(base, cell.mean(key))) for name, cell in others.items()}
        yield Chart(f"{title}: {', '.join(where)}", series, topic)
    yield from _accuracies(columns)


def _accuracies(columns: _Columns) -> _Blocks:
    for where, column in columns.items():
        rows = [
            [model_name(cell.plans[0].config) + " (failed)" * (not all(cell.results))]
            + [defined(cell.mean(key)) for key in ACCURACIES.values()]
            for cell in column.values()
        ]
        yield Table(f"Accuracy and FM: {', '.join(where)}", ["model", *ACCURACIES], rows, "fm")


_SUMMARIES = {
    summary.__name__: summary
    for summary in (stability, forgetting, less_forgetting, more_learning, strengths, sparsity)
}
