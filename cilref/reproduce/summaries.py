"""From the finished runs of a table or figure to its report."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from cilref.config import PENALTIES, Options, defined
from cilref.forgetting import delta_fm, delta_fm_ceiling, delta_forget, delta_learn
from cilref.reports.report import ACCURACIES, SEED_CONTROL, Chart, Report, Table
from cilref.reproduce import pooling
from cilref.reproduce.pooling import Cell, Column, Columns, chart, table
from cilref.reproduce.targets import BASELINE, CIFAR_SPLITS, PUBLISHED, Model, Request
from cilref.runs.planning import Plan
from cilref.runs.probes import as_parts, tensor
from cilref.runs.results import VIEWS

Blocks = Iterator[Table | Chart]


def report(
    request: Request,
    plans: Sequence[Plan],
    notes: list[str],
    summary: Callable[[Columns], Blocks] | None = None,
) -> Report:
    target, config, asked = request.target, plans[0].config, request.options
    columns = pooling.columns(plans, asked)
    blocks = list((summary or _SUMMARIES[request.name])(columns))
    seeds = f"the mean of {request.seeds} seeds ± its 95% interval, paired by seed for differences"
    if request.seeds == 1:
        seeds = "one seed, so with no interval and no seed control: --seeds 3 gives both"
    rulings = Options(
        cross_entropy=asked.cross_entropy, batchnorm=asked.batchnorm, other_cells=asked.other_cells
    ).flags()
    first = [f"The paper's claim: {target.claim}"] if target.claim else []
    first.append(f"Ours: {len(config.classes)} classes of {config.data}, {seeds}.")
    if rulings:
        first.append(f"Rulings other than the defaults: {' '.join(rulings)}.")
    if any(isinstance(block, Chart) and block.control for block in blocks):
        first.append(SEED_CONTROL)
    results = [r for column in columns.values() for cell in column.values() for r in cell.results]
    of_runs = dict.fromkeys(note for each in results if each for note in each.notes)
    failures = [plan.run.failure() for plan in plans if plan.run.status() != "finished"]
    notes = [*first, *notes, *of_runs, *failures]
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
                row = [fm_rise(c, Model(learner, penalty)) if c else None for c in ours]
                rows.append([f"ours, {backbone}", f"ΔFM_{kept}", *row])
            ceilings = [delta_fm_ceiling(c[Model(learner)].fm) if c else None for c in ours]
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
            rows.append([cell.name, ", ".join(where), ratio(cell), ratio(cell, "total")])
    names = ["model", "column", "means per subset", "totals"]
    yield table("Forgotten ÷ preserved, summed over the orders", names, rows, "forgetting")
    yield from accuracies(columns)


def less_forgetting(columns: Columns) -> Blocks:
    """Figures 3, 4 and 6."""
    yield from (less_forgotten_chart(column, where) for where, column in columns.items())
    yield from accuracies(columns)


def more_learning(columns: Columns) -> Blocks:
    """Figure 7."""
    yield from (more_learned_chart(column, where) for where, column in columns.items())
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


def ratio(cell: Cell, view: str = "mean") -> Tensor:
    forget, preserve = cell.parts(view)
    return forget.sum(dim=1) / preserve.sum(dim=1)


def less_forgotten(column: Column, model: Model) -> Tensor:
    """Eq. 6. -> [seeds, n]."""
    return delta_forget(*(column[m].orders(lambda r: r.forget) for m in (BASELINE, model)))


def more_learned(column: Column, model: Model) -> Tensor:
    """Eq. 22. -> [seeds, n]."""
    return delta_learn(*(column[m].orders(lambda r: r.learned) for m in (BASELINE, model)))


def fm_rise(column: Column, model: Model) -> Tensor:
    """ΔFM against the same learner without the penalty. -> [seeds]."""
    return delta_fm(column[Model(model.learner)].fm, column[model].fm)


def forgetting_chart(
    cell: Cell, where: tuple[str, str], view: str = "mean", model: Model = BASELINE
) -> Chart:
    series, control = dict(zip(("forgotten", "preserved"), cell.parts(view), strict=True)), None
    if (seeds := cell.seed_control) is not None:
        each = [as_parts(means).view(view)[0] or [None] * means.shape[1] for means in seeds]
        control = defined(tensor(each).mean(dim=0))
    title = f"{'Eq. 5, as shares' if view == 'share' else 'Eq. 5'}: {name(model, cell)}"
    title += f", {', '.join(where)}"
    return chart(title, series, "forgetting", [cell], unit=VIEWS[view], control=control)


def strength_chart(cells: list[Cell], where: str) -> Chart:
    series = {cell.name: cell.strength for cell in cells}
    return chart(f"Strength of each order: {where}", series, "strength", cells)


def less_forgotten_chart(column: Column, where: tuple[str, str]) -> Chart:
    series = {m.learner: less_forgotten(column, m) for m in column if m != BASELINE}
    title = f"ΔI_forget (Eq. 6); above 0 forgets less: {', '.join(where)}"
    return chart(title, series, "delta_forget", column.values())


def more_learned_chart(column: Column, where: tuple[str, str]) -> Chart:
    series = {m.learner: more_learned(column, m) for m in column if m != BASELINE}
    title = f"ΔI_learn (Eq. 22); above 0 learns more: {', '.join(where)}"
    return chart(title, series, "delta_learn", column.values())


def accuracies(columns: Columns) -> Blocks:
    for where, column in columns.items():
        rows = []
        for model, cell in column.items():
            label = name(model, cell) if all(cell.results) else f"{name(model, cell)} (failed)"
            rows.append([label, *map(cell.number, ACCURACIES.values())])
        yield table(f"Accuracy and FM: {', '.join(where)}", ["model", *ACCURACIES], rows, "fm")


def delta_fm_parts(columns: Columns) -> Blocks:
    """A model can seem to forget more only because it had learned more."""
    for where, column in columns.items():
        rows = []
        for model, cell in column.items():
            if model.penalty:
                plain = column[Model(model.learner)]
                best, final = cell.best_and_final() - plain.best_and_final()
                within = delta_fm(*(c.number(lambda r: r.fm_within_step) for c in (plain, cell)))
                rest = delta_fm_ceiling(plain.fm), within
                rows.append([name(model, cell), fm_rise(column, model), best, final, *rest])
        names = ["model", "ΔFM", "Δ best", "Δ final", "ceiling", "ΔFM within step"]
        yield table(f"ΔFM = Δ best − Δ final accuracy: {', '.join(where)}", names, rows, "fm")


def name(model: Model, cell: Cell) -> str:
    return f"{cell.name}, {ruling(cell)}" if model.other_ruling else cell.name


def ruling(cell: Cell) -> str:
    """The one that a repeated model is trained under."""
    config = cell.plans[0].config
    if config.penalty:
        return f"batchnorm {config.batchnorm}"
    return f"cross-entropy {config.cross_entropy}"


_SUMMARIES = {
    **dict.fromkeys(["table 1", "table 2"], stability),
    "figure 2": forgetting,
    **dict.fromkeys(["figure 3", "figure 4", "figure 6"], less_forgetting),
    "figure 5": strengths,
    "figure 7": more_learning,
    "figure 8": sparsity,
}
