"""From the finished runs of a table or figure to its report, which is a list of sections."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from torch import Tensor

from cilref.config import PENALTIES, Options, defined
from cilref.forgetting import delta_fm, delta_fm_ceiling, delta_forget, delta_learn
from cilref.reports.report import ACCURACIES, SEED_CONTROL, Chart, Report, Table
from cilref.reports.spread import chart, table
from cilref.reports.terminal import cell_text
from cilref.reproduce import pooling
from cilref.reproduce.pooling import Cell, Column, Columns, finished
from cilref.reproduce.targets import BASELINE, CIFAR_SPLITS, PUBLISHED, Model, Request
from cilref.runs.planning import Plan
from cilref.runs.probes import as_parts, tensor
from cilref.runs.results import VIEWS

Blocks = Iterator[Table | Chart]
Section = Callable[[Columns], Blocks]


def report(
    request: Request, plans: Sequence[Plan], notes: list[str], sections: Sequence[Section] = ()
) -> Report:
    target, config, asked = request.target, plans[0].config, request.options
    columns = pooling.columns(plans, asked)
    blocks = [
        block for section in sections or _SECTIONS[request.name] for block in section(columns)
    ]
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
    numbers = sorted({plan.config.seed for plan in plans})
    return Report(request.file_name, title, config.data, asked.scale, blocks, notes, numbers)


def in_brief(full: Report, request: Request, plans: Sequence[Plan]) -> Report:
    """What Tables 1 and 2 print: ΔFM, and how to read it. The saved report has the rest."""
    if not request.name.startswith("table"):
        return full
    cells = next(iter(pooling.columns(plans, request.options).values())).values()
    learned = ", ".join(
        f"{cell.name} {cell_text(defined(cell.number(lambda r: r.just_learned).mean()))}"
        for cell in list(cells)[:3]
    )
    notes = [
        "FM is how far accuracy on old classes fell. ΔFM_low is how much further it fell in a "
        "model that was held to low orders, and ΔFM_high in one held to high orders.",
        f"Learning less also lowers FM. Just-learned accuracy: {learned}.",
        *(note for note in full.notes if note != SEED_CONTROL),
    ]
    tables = [block for block in full.blocks if block.title.startswith("ΔFM of ")]
    return replace(full, blocks=tables, notes=notes)


def stability(columns: Columns) -> Blocks:
    """Tables 1 and 2: ΔFM = FM(penalised model) − FM(the same learner, unpenalised)."""
    learners = list(dict.fromkeys(model.learner for column in columns.values() for model in column))
    backbones, splits = zip(*(where.split(", ", 1) for where in columns), strict=True)
    for learner in learners:
        paper = {b: values for (name, b), values in PUBLISHED.items() if name == learner}
        published = CIFAR_SPLITS[: max((len(low) for low, _ in paper.values()), default=0)]
        names = list(dict.fromkeys([*published, *splits]))
        rows: list[list[Any]] = []
        for backbone in dict.fromkeys(backbones):
            ours = [columns.get(f"{backbone}, {split}", {}) for split in names]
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
    if len(learners) == 1 and (plain := column[Model(learners[0])]).probing.probes:
        yield from shares({where: {Model(learners[0]): plain}})
        yield from strengths({where: column})


def forgetting(columns: Columns, view: str = "mean") -> Blocks:
    """Figure 2."""
    for where, column in columns.items():
        for cell in column.values():
            forget, preserve, chance = cell.parts(view)
            series, control = {"forgotten": forget, "preserved": preserve}, None
            if (seeds := cell.seed_control) is not None:
                each = [as_parts(means).view(view)[0] or [None] * means.shape[1] for means in seeds]
                control = defined(tensor(each).mean(dim=0))
            title = f"{'Eq. 5, as shares' if view == 'share' else 'Eq. 5'}: {cell.name}, {where}"
            levels = {"control": control, "chance": defined(chance.mean(dim=0))}
            if view == "share":
                levels["whole"] = defined(cell.parts()[:2].sum(dim=0).mean(dim=0))
            yield chart(title, series, "forgetting", finished([cell]), unit=VIEWS[view], **levels)


def shares(columns: Columns) -> Blocks:
    return forgetting(columns, "share")


def beyond_chance(columns: Columns) -> Blocks:
    for where, column in columns.items():
        each = {cell.name: cell.parts("share") for cell in column.values()}
        series = {name: preserve - chance for name, (_, preserve, chance) in each.items()}
        title = f"Preserved beyond chance: {where}"
        yield chart(title, series, "forgetting", finished(column.values()), unit=VIEWS["share"])


def ratios(columns: Columns) -> Blocks:
    cells = [(where, cell) for where, column in columns.items() for cell in column.values()]
    rows = [[cell.name, where, ratio(cell), ratio(cell, "total")] for where, cell in cells]
    names = ["model", "column", "means per subset", "totals"]
    yield table("Forgotten ÷ preserved, summed over the orders", names, rows, "forgetting")


def less_forgetting(columns: Columns) -> Blocks:
    """Figures 3, 4 and 6. Models start from different strengths, which the shares allow for."""
    for (where, column), view in product(columns.items(), ("mean", "share")):
        series = {m.learner: less_forgotten(column, m, view) for m in column if m != BASELINE}
        title = (
            f"ΔI_forget (Eq. 6{', as shares' * (view == 'share')}); above 0 forgets less: {where}"
        )
        yield chart(title, series, "delta_forget", finished(column.values()), unit=VIEWS[view])


def more_learning(columns: Columns) -> Blocks:
    """Figure 7."""
    for where, column in columns.items():
        series = {m.learner: more_learned(column, m) for m in column if m != BASELINE}
        title = f"ΔI_learn (Eq. 22); above 0 learns more: {where}"
        yield chart(title, series, "delta_learn", finished(column.values()))


def strengths(columns: Columns) -> Blocks:
    """Figure 5."""
    for where, column in columns.items():
        series = {cell.name: cell.strength for cell in column.values()}
        yield chart(
            f"Strength of each order: {where}", series, "strength", finished(column.values())
        )


def sparsity(columns: Columns) -> Blocks:
    """Figure 8."""
    rows = []
    for where, column in columns.items():
        series = {}
        for cell in column.values():
            series[cell.name] = cell.ranked
            salient, error = (
                cell.number(lambda r: r.salient),
                cell.number(lambda r: r.matching_error),
            )
            rows.append([cell.name, where, salient, series[cell.name].shape[1], error])
        title = f"|I(S)| by rank: {where}"
        yield chart(title, series, "sparsity", [], unit="mean over probes", axis="rank")
    names = ["model", "column", "salient", "of", "matching error"]
    yield table("Salient interactions, at 5% of an image's strongest", names, rows, "sparsity")


def ratio(cell: Cell, view: str = "mean") -> Tensor:
    forget, preserve, _ = cell.parts(view)
    return forget.sum(dim=1) / preserve.sum(dim=1)


def less_forgotten(column: Column, model: Model, view: str = "mean") -> Tensor:
    """Eq. 6. -> [seeds, n]."""
    return delta_forget(*(column[m].parts(view)[0] for m in (BASELINE, model)))


def more_learned(column: Column, model: Model) -> Tensor:
    """Eq. 22. -> [seeds, n]."""
    return delta_learn(*(column[m].orders(lambda r: r.learned) for m in (BASELINE, model)))


def fm_rise(column: Column, model: Model) -> Tensor:
    """ΔFM against the same learner without the penalty. -> [seeds]."""
    return delta_fm(column[Model(model.learner)].fm, column[model].fm)


def accuracies(columns: Columns) -> Blocks:
    for where, column in columns.items():
        rows = []
        for cell in column.values():
            label = cell.name if all(cell.results) else f"{cell.name} (failed)"
            rows.append([label, *map(cell.number, ACCURACIES.values())])
        yield table(f"Accuracy and FM: {where}", ["model", *ACCURACIES], rows, "fm")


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
                rows.append([cell.name, fm_rise(column, model), best, final, *rest])
        names = ["model", "ΔFM", "Δ best", "Δ final", "ceiling", "ΔFM within step"]
        yield table(f"ΔFM = Δ best − Δ final accuracy: {where}", names, rows, "fm")


_SECTIONS: dict[str, list[Section]] = {
    **{f"table {number}": [stability] for number in (1, 2)},
    "figure 2": [forgetting, shares, beyond_chance, ratios, accuracies],
    **{f"figure {number}": [less_forgetting, accuracies] for number in (3, 4, 6)},
    "figure 5": [strengths, accuracies],
    "figure 7": [more_learning, accuracies],
    "figure 8": [sparsity],
}
