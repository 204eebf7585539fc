"""The study's grid, initial training × learner × data × scenario, and its table of runs."""

from collections.abc import Sequence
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
class Cell:
    plan: Plan
    data: str
    scenario: str


def grid(
    options: Options,
    data: Sequence[str | None],
    inits: Sequence[str],
    learners: Sequence[str],
    subsets: int | None,
    seeds: int,
    out: Path,
) -> list[Cell]:
    """The initial training varies fastest, so that workers seldom wait for the same backbone."""
    inits = sorted(inits, key=lambda init: init.startswith("moco:"))  # well after MoCo itself
    scale, cells, origins = SCALES[options.scale], dict[Any, Cell](), dict[str, str]()
    wanted = {k: v for k, v in scale.defaults.items() if getattr(options, k) is None}
    classes, names = wanted.pop("classes", options.classes), list[str]()
    options = replace(options, **wanted, probes=options.probes or 0)
    for path in data:
        source = open_source(options := replace(options, data=path))
        count = subsets or (scale.subsets if len(data) == 1 else 1)
        name = source.name.rstrip("/")
        names.append(name)
        if names.count(name) > 1:
            name += f" ({names.count(name)})"
        parts = _subsets(options, source, classes, count, exactly=bool(subsets))
        for (i, part), seed, learner, scenario, init in product(
            enumerate(parts, 1), range(seeds), learners or EXEMPLAR_FREE, SCENARIOS, inits
        ):
            own = replace(options, class_order=("names:", *part), classes=len(part))
            own = replace(own, learner=learner, init=init, split=_split(scenario, len(part)))
            plan = planning.plan(replace(own, seed=options.seed + seed), source, out)
            cell = Cell(plan, f"{name} #{i}" if len(parts) > 1 else name, scenario)
            if origins.setdefault(plan.config.init, plan.options.init) != plan.options.init:
                raise InputError(f"two of --init are called {plan.config.init}: rename one")
            if (twin := cells.setdefault(plan.run, cell)).data != cell.data:
                raise InputError(
                    f"{twin.plan.options.data} and {plan.options.data} have the same name and "
                    "classes: give each data set once, under a name of its own"
                )
    return list(cells.values())


def row(cell: Cell) -> dict[str, Any]:
    """One finished run: its factors, its responses, and the other variables that are screened."""
    config, source, results = cell.plan.config, cell.plan.source, cell.plan.run.scored()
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
        "upscaled": int(width < config.size),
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
    f, b = [max(row[j:]) - row[-1] for j, row in enumerate(a)], steps[0] / sum(steps)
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
    if (options.classes or 0) > len(order) or (exactly and count * each > len(order)) or each < 6:
        raise InputError(
            f"{source.name} has {len(order)} classes: too few for {count} × "
            f"{options.classes or max(each, 6)} (--subsets × --classes, which is 6 at least)"
        )
    return [tuple(order[i * each : (i + 1) * each]) for i in range(min(count, len(order) // each))]


def _split(scenario: str, classes: int) -> str:
    """A first step has two classes at least, and a later one has one."""
    share, steps = SCENARIOS[scenario]
    rest = classes - (first := max(int(share * classes), 2))
    return "+".join(map(str, [first, *splits.spread(rest, min(steps, rest))]))
