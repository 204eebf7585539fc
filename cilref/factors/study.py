"""The study's grid, initial training × learner × data × scenario, and its table of runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from cilref import splits
from cilref.commands.options import EXEMPLAR_FREE, Options
from cilref.config import InputError
from cilref.data.choosing import chosen_classes, open_source
from cilref.data.sources import Source
from cilref.runs import planning
from cilref.runs.planning import Plan
from cilref.runs.store import Run


@dataclass(frozen=True)
class _Scale:
    inits: tuple[str, ...]
    subsets: int  # cut from the data, if only one data set is given
    defaults: dict[str, Any]


SCALES = {
    "demo": _Scale(
        ("scratch", "moco", "moco:full", "facebook/dinov2-small"),
        2,
        {"classes": 10, "size": 42, "per_class": 30, "test_per_class": 20, "epochs": 2}
        | {"init_epochs": 20, "batch_size": 32, "backbone": "resnet8w8"},
    ),
    "small": _Scale(
        (
            *("scratch", "moco", "moco:full", "microsoft/resnet-50"),
            *("facebook/dinov2-small", "facebook/dinov2-small:partial"),
        ),
        3,
        {"classes": 20, "size": 56, "per_class": 40, "test_per_class": 20, "epochs": 3}
        | {"init_epochs": 30, "batch_size": 32, "backbone": "resnet8"},
    ),
    "paper": _Scale(
        (
            *("scratch", "moco", "moco:partial", "moco:full"),
            *("microsoft/resnet-50", "microsoft/resnet-50:partial"),
            *("facebook/deit-small-patch16-224", "facebook/deit-small-patch16-224:partial"),
            *("facebook/dinov2-small", "facebook/dinov2-small:partial"),
        ),
        1,
        {"size": 224, "backbone": "resnet50"},
    ),
}
SCENARIOS = {"10% first": (0.1, 9), "50% first": (0.5, 10)}  # the first step's share, later steps


@dataclass(frozen=True)
class Design:
    """What the study varies, besides the scenario."""

    data: Sequence[str | None]
    inits: Sequence[str]
    learners: Sequence[str] = ()  # none stands for all three
    subsets: int | None = None  # of each data set; None leaves it to the scale
    seeds: int = 1


@dataclass(frozen=True)
class Cell:
    """One run of the study, with its data set and its scenario as the analysis names them."""

    plan: Plan
    data: str
    scenario: str


def grid(options: Options, design: Design, out: Path) -> list[Cell]:
    """The initial training varies fastest, so that workers seldom wait for the same backbone."""
    # MoCo's tunings come well after MoCo itself.
    inits = sorted(design.inits, key=lambda init: init.startswith("moco:"))
    learners = design.learners or EXEMPLAR_FREE
    seeds = range(options.seed, options.seed + design.seeds)
    cells = []
    for name, source, on_subset in _data_sets(options, design):
        for seed, learner, scenario, init in product(seeds, learners, SCENARIOS, inits):
            split = _split(scenario, on_subset.classes or 0)
            own = replace(on_subset, seed=seed, learner=learner, init=init, split=split)
            cells.append(Cell(planning.plan(own, source, out), name, scenario))
    _check_init_names(cells)
    return _without_repeats(cells)


def _data_sets(options: Options, design: Design) -> Iterator[tuple[str, Source, Options]]:
    """For each subset of each data set: its name, its source, and the options that select it."""
    scale = SCALES[options.scale]
    defaults = {key: v for key, v in scale.defaults.items() if getattr(options, key) is None}
    classes = defaults.pop("classes", options.classes)
    options = replace(options, **defaults, probes=options.probes or 0)
    usual_count = scale.subsets if len(design.data) == 1 else 1
    count = design.subsets or usual_count
    names = []
    for path in design.data:
        options = replace(options, data=path)
        source = open_source(options)
        name = source.name.rstrip("/")
        names.append(name)
        if names.count(name) > 1:
            name += f" ({names.count(name)})"
        subsets = _subsets(options, source, classes, count, exactly=bool(design.subsets))
        for i, subset in enumerate(subsets, 1):
            numbered = f"{name} #{i}" if len(subsets) > 1 else name
            on_subset = replace(options, class_order=("names:", *subset), classes=len(subset))
            yield numbered, source, on_subset


def _check_init_names(cells: list[Cell]) -> None:
    """The analysis knows a file of weights by its name alone, without its folder."""
    paths: dict[str, str] = {}
    for cell in cells:
        name = cell.plan.config.init
        path = cell.plan.options.init
        if paths.setdefault(name, path) != path:
            raise InputError(f"two of --init are called {name}: rename one")


def _without_repeats(cells: list[Cell]) -> list[Cell]:
    """One cell for each run folder. Two data sets may not share one."""
    by_run: dict[Run, Cell] = {}
    for cell in cells:
        first = by_run.setdefault(cell.plan.run, cell)
        if first.data != cell.data:
            raise InputError(
                f"{first.plan.options.data} and {cell.plan.options.data} have the same name and "
                "classes: give each data set once, under a name of its own"
            )
    return list(by_run.values())


def row(cell: Cell) -> dict[str, Any]:
    """One finished run: its factors, its responses, and the other variables that are screened."""
    config = cell.plan.config
    source = cell.plan.source
    results = cell.plan.run.scored()
    train = [source.items(name)[0][: config.per_class] for name in config.classes]
    width = fmean(source.width(item) or config.size for items in train for item in items[:10])
    return {
        "init": config.init,
        "learner": config.learner,
        "data": cell.data,
        "scenario": cell.scenario,
        "seed": config.seed,
        **metrics(results.accuracy, results.seen_accuracy, config.steps),
        "images_per_class": fmean(map(len, train)),
        "upscaled": 1 if width < config.size else 0,
        "width": width,
        "classes": len(config.classes),
        "first_classes": config.steps[0],
        "first_images": sum(map(len, train[: config.steps[0]])),
        "scale": cell.plan.options.scale,
        "run": cell.plan.run.folder.name,
    }


def over_seeds(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each cell of the design. On frozen weights, seeds can repeat a run exactly."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for run in rows:
        cell = run["init"], run["learner"], run["data"], run["scenario"]
        groups.setdefault(cell, []).append(run)
    responses = "accuracy", "forgetting", "first_accuracy"
    return [
        runs[0] | {key: fmean(run[key] for run in runs) for key in responses}
        for runs in groups.values()
    ]


def metrics(a: list[Any], A: Any, steps: Sequence[int]) -> dict[str, float]:
    """a[j][k] is step j's accuracy after step k, and A[k] is that on all classes seen by step k.

    f_j = max_{k ≥ j} a[j][k] − a[j][K]. Unlike Eq. 11 of the main paper, it is never negative.
    """
    f = [max(row[j:]) - row[-1] for j, row in enumerate(a)]
    b = steps[0] / sum(steps)  # the first step's share of the classes
    return {
        "accuracy": fmean(A[1:]),
        "forgetting": b * f[0] + (1 - b) * fmean(f[1:]),
        "accuracy_with_first": fmean(A),
        "forgetting_unweighted": fmean(f[:-1]),
        "first_accuracy": A[0],
    }


def _subsets(
    options: Options, source: Source, classes: int | None, count: int, exactly: bool
) -> list[tuple[str, ...]]:
    """Runs of the class order that do not overlap: `count` of them, or as many as there can be."""
    order = chosen_classes(replace(options, classes=None, scale="paper"), source)
    each = min(classes, len(order)) if classes else len(order) // count
    too_many_classes = (options.classes or 0) > len(order)
    too_many_subsets = exactly and count * each > len(order)
    if too_many_classes or too_many_subsets or each < 6:
        raise InputError(
            f"{source.name} has {len(order)} classes: too few for {count} × "
            f"{options.classes or max(each, 6)} (--subsets × --classes, which is 6 at least)"
        )
    count = min(count, len(order) // each)
    return [tuple(order[i * each : (i + 1) * each]) for i in range(count)]


def _split(scenario: str, classes: int) -> str:
    """A first step has two classes at least, and a later one has one."""
    share, steps = SCENARIOS[scenario]
    first = max(int(share * classes), 2)
    rest = classes - first
    return "+".join(map(str, [first, *splits.spread(rest, min(steps, rest))]))
