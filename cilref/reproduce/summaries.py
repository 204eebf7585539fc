"""From the finished runs of a table or figure to its report."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from cilref.config import PENALTIES, Options, defined
from cilref.forgetting import delta_forget, delta_learn
from cilref.reports.report import ACCURACIES, SEED_CONTROL, Chart, Report, Table
from cilref.reports.views import VIEWS
from cilref.reproduce import pooling
from cilref.reproduce.pooling import Cell, Column, Columns, chart, table
from cilref.reproduce.targets import BASELINE, CIFAR_SPLITS, PUBLISHED, Model, Request
from cilref.runs.planning import Plan
from cilref.runs.probes import as_views

Blocks = Iterator[Table | Chart]


def report(
    request: Request,
    plans: Sequence[Plan],
    notes: list[str],
    summary: Callable[[Columns], Blocks] | None = None,
) -> Report:
    target, config, columns = (
        request.target,
        plans[0].config,
        pooling.columns(plans, request.options),
    )
    blocks = list((summary or _SUMMARIES[target.summary])(columns))
    results = [r for column in columns.values() for cell in column.values() for r in cell.results]
    seeds = f"the mean of {request.seeds} seeds ± its 95% interval, paired by seed for differences"
    if request.seeds == 1:
        seeds = "one seed, so with no interval and no seed control: --seeds 3 gives both"
    asked = request.options
    rulings = Options(
        cross_entropy=asked.cross_entropy, batchnorm=asked.batchnorm, other_cells=asked.other_cells
    ).flags()
    notes = [
        *[f"The paper's claim: {target.claim}"] * bool(target.claim),
        f"Ours: {len(config.classes)} classes of {config.data}, {seeds}.",
        *[f"Rulings other than the defaults: {' '.join(rulings)}."] * bool(rulings),
        *[SEED_CONTROL] * any(isinstance(block, Chart) and block.control for block in blocks),
        *notes,
        *dict.fromkeys(note for each in results for note in each.get("notes", [])),
        *(plan.run.failure() for plan in plans if plan.run.status() != "finished"),
    ]
    title = f"{request.name.capitalize()}: {target.title}"
    return Report(request.file_name, title, config.data, request.options.scale, blocks, notes)


def stability(columns: Columns) -> Blocks:
    """Tables 1 and 2: ΔFM = FM(penalised model) − FM(the same learner, unpenalised)."""
    learners = list(dict.fromkeys(model.learner for column in columns.values() for model in column))
    for learner in learners:
        paper = {b: values for (name, b), values in PUBLISHED.items() if name == learner}
        published = CIFAR_SPLITS[: max((len(low) for low, _ in paper.values()), default=0)]
        names = list(dict.fromkeys([*published, *(split for _, split in columns)]))
        rows: list[list[Any]] = []
        for backbone in dict.fromkeys(backbone for backbone, _ in columns):
            ours = [columns.get((backbone, split), {}) for split in names]
            for kept, penalty in PENALTIES.items():
                row = [delta_fm(column, Model(learner, penalty)) for column in ours]
                rows.append([f"ours, {backbone}", f"ΔFM_{kept}", *row])
            ceilings = [1 - c[Model(learner)].number("fm") if c else None for c in ours]
            rows.append([f"ours, {backbone}", "ceiling", *ceilings])
        for backbone, values in paper.items():
            for kept, row_values in zip(PENALTIES, values, strict=True):
                padding = [None] * (len(names) - len(row_values))
                rows.append([f"paper, {backbone}", f"ΔFM_{kept}", *row_values, *padding])
        title = f"ΔFM of {learner}; its ceiling is 1 − FM"
        yield table(title, ["source", "metric", *names], rows, "fm")
    yield from accuracies(columns)
    yield from delta_fm_parts(columns)
    where, column = next(iter(columns.items()))
    if len(learners) == 1 and (plain := column[Model(learners[0])]).plans[0].probing.probes:
        yield forgetting_chart(plain, where)
        yield strength_chart(list(column.values()), ", ".join(where))


def forgetting(columns: Columns) -> Blocks:
    """Figure 2."""
    rows = []
    for where, column in columns.items():
        for cell in column.values():
            yield forgetting_chart(cell, where)
            rows.append([cell.name, ", ".join(where), ratio(cell), ratio(cell, "_total")])
    names = ["model", "column", "means per subset", "totals"]
    yield table("Forgotten ÷ preserved, summed over the orders", names, rows, "forgetting")
    yield from accuracies(columns)


def less_forgetting(columns: Columns) -> Blocks:
    """Figures 3, 4 and 6."""
    yield from (delta_chart(column, "forget", where) for where, column in columns.items())
    yield from accuracies(columns)


def more_learning(columns: Columns) -> Blocks:
    """Figure 7."""
    yield from (delta_chart(column, "learned", where) for where, column in columns.items())
    yield from accuracies(columns)


def strengths(columns: Columns) -> Blocks:
    """Figure 5."""
    for where, column in columns.items():
        yield strength_chart(list(column.values()), ", ".join(where))
    yield from accuracies(columns)


def sparsity(columns: Columns) -> Blocks:
    """Figure 8."""
    rows = []
    for where, column in columns.items():
        series = {}
        for cell in column.values():
            series[cell.name], salient, error = cell.sparsity
            rows.append([cell.name, ", ".join(where), salient, series[cell.name].shape[1], error])
        title = f"|I(S)| by rank: {', '.join(where)}"
        yield chart(title, series, "sparsity", [], unit="mean over probes", axis="rank")
    names = ["model", "column", "salient", "of", "matching error"]
    yield table("Salient interactions, at 5% of an image's strongest", names, rows, "sparsity")


def ratio(cell: Cell, view: str = "") -> Tensor:
    return cell.orders(f"forget{view}").sum(dim=1) / cell.orders(f"preserve{view}").sum(dim=1)


def delta(column: Column, model: Model, key: str) -> Tensor:
    """Eq. 6 for "forget", or Eq. 22 for "learned". -> [seeds, n]."""
    equation = delta_forget if key == "forget" else delta_learn
    return equation(column[BASELINE].orders(key), column[model].orders(key))


def delta_fm(column: Column, model: Model, key: str = "fm") -> Tensor | None:
    if model not in column:
        return None
    return column[model].number(key) - column[Model(model.learner)].number(key)


def forgetting_chart(
    cell: Cell, where: tuple[str, str], view: str = "", model: Model = BASELINE
) -> Chart:
    series = {
        "forgotten": cell.orders(f"forget{view}"),
        "preserved": cell.orders(f"preserve{view}"),
    }
    control = None
    if (seeds := cell.seed_control) is not None:
        control = defined(as_views(*seeds.unbind(dim=1))[f"forget{view}"].mean(dim=0))
    title = f"Eq. 5{', as shares' * (view == '_share')}: {name(model, cell)}, {', '.join(where)}"
    return chart(title, series, "forgetting", [cell], unit=VIEWS[view], control=control)


def strength_chart(cells: list[Cell], where: str) -> Chart:
    series = {cell.name: cell.orders("strength") for cell in cells}
    return chart(f"Strength of each order: {where}", series, "strength", cells)


def delta_chart(column: Column, key: str, where: tuple[str, str]) -> Chart:
    title, topic = {
        "forget": ("ΔI_forget (Eq. 6); above 0 forgets less", "delta_forget"),
        "learned": ("ΔI_learn (Eq. 22); above 0 learns more", "delta_learn"),
    }[key]
    series = {m.learner: delta(column, m, key) for m in column if m != BASELINE}
    return chart(f"{title}: {', '.join(where)}", series, topic, column.values())


def accuracies(columns: Columns) -> Blocks:
    for where, column in columns.items():
        rows = [
            [name(model, cell) + " (failed)" * (not all(cell.results))]
            + [cell.number(key) for key in ACCURACIES.values()]
            for model, cell in column.items()
        ]
        yield table(f"Accuracy and FM: {', '.join(where)}", ["model", *ACCURACIES], rows, "fm")


def delta_fm_parts(columns: Columns) -> Blocks:
    """A model can seem to forget more only because it had learned more."""
    for where, column in columns.items():
        rows = []
        for model, cell in column.items():
            if model.penalty:
                plain = column[Model(model.learner)]
                best, final = cell.best_and_final() - plain.best_and_final()
                rest = 1 - plain.number("fm"), delta_fm(column, model, "fm_within_step")
                rows.append([name(model, cell), delta_fm(column, model), best, final, *rest])
        names = ["model", "ΔFM", "Δ best", "Δ final", "ceiling", "ΔFM within step"]
        yield table(f"ΔFM = Δ best − Δ final accuracy: {', '.join(where)}", names, rows, "fm")


def name(model: Model, cell: Cell) -> str:
    return cell.name + f", {ruling(cell)}" * model.other_ruling


def ruling(cell: Cell) -> str:
    """The one that a repeated model is trained under."""
    config = cell.plans[0].config
    return (
        f"batchnorm {config.batchnorm}"
        if config.penalty
        else f"cross-entropy {config.cross_entropy}"
    )


_SUMMARIES = {
    summary.__name__: summary
    for summary in (stability, forgetting, less_forgetting, more_learning, strengths, sparsity)
}
