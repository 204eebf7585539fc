"""The paper's tables and figures. Each is a list of runs, and a summary of their results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cilref import splits
from cilref.commands.options import LEARNERS, SCALES, Options
from cilref.config import PENALTIES, InputError
from cilref.data.ave import Ave
from cilref.data.choosing import chosen_classes, open_source
from cilref.data.folders import Folder
from cilref.data.sources import Source
from cilref.reports.blocks import Report, run_label
from cilref.runs import own_learner, planning
from cilref.runs.planning import Plan

CIFAR_SPLITS = ("b0-5", "b0-10", "b0-20", "b50-5", "b50-10")
_IMAGENET_SPLITS = ("b0-5", "b0-10", "b50-5")
_SEVEN = ("lwf", "wa", "memo", "der", "foster", "tagfex", "dsal")


class Model(NamedTuple):
    learner: str = "finetune"
    penalty: tuple[float, float] | None = None
    other_ruling: bool = False  # than the request's: on BatchNorm if penalised, else cross-entropy


BASELINE = Model()


@dataclass(frozen=True)
class _Target:
    title: str
    claim: str  # the paper's
    learners: tuple[str, ...] = ("finetune",)
    against_baseline: bool = False
    penalised: bool = False  # each learner also as a low-order and a high-order model
    splits: tuple[str, ...] = CIFAR_SPLITS
    data: str = "cifar100"


_FIGURE_4 = _Target(
    "How much less each learner forgets than the baseline",
    "Every CIL method forgets fewer interactions than the baseline, most of all at low orders. "
    "MEMO often forgets more at high orders.",
    _SEVEN,
    against_baseline=True,
)
TARGETS = {
    "table 1": _Target(
        "Stability of the low-order and high-order models",
        "ΔFM_high is consistently larger than ΔFM_low.",
        penalised=True,
    ),
    "table 2": _Target(
        "Stability of low-order and high-order CIL models",
        "ΔFM_high is consistently larger than ΔFM_low, for each CIL method.",
        ("memo", "lwf", "der", "foster"),
        penalised=True,
        splits=CIFAR_SPLITS[:4],
    ),
    "figure 2": _Target(
        "Forgotten and preserved interactions",
        "Forgotten interactions are on average about 6 times as strong as preserved ones, and "
        "low orders are forgotten most.",
    ),
    "figure 3": replace(_FIGURE_4, title=f"{_FIGURE_4.title}, on ImageNet-100", data="imagenet"),
    "figure 4": _FIGURE_4,
    "figure 5": _Target(
        "The strength of each order under the penalty",
        "The penalty (0, 0.3) weakens orders 0 to 0.3n, and (0.7, 1) weakens orders 0.7n to n.",
        penalised=True,
    ),
    "figure 6": _Target(
        "How much less iCaRL forgets than the baseline, on audio-visual AVE",
        "iCaRL forgets fewer interactions than the baseline, on average over the orders.",
        ("icarl",),
        against_baseline=True,
        splits=("b0-4",),
        data="ave",
    ),
    "figure 7": _Target(
        "How much more MEMO learns than the baseline",
        "MEMO usually learns more new high-order interactions than the baseline.",
        ("memo",),
        against_baseline=True,
    ),
    "figure 8": _Target(
        "Interactions in descending order of strength",
        "Only a few interactions are salient, and all the others are close to 0.",
    ),
    "claims": _Target("Which of the paper's claims hold", ""),
}
_NEEDS = {
    "imagenet": "ImageNet-100 as class folders, DIR/train/<class>/ and DIR/val/<class>/: pass "
    "--data DIR. ImageNet is published at https://image-net.org. With all 1000 classes, add "
    "--class-list FILE, such as imagenet-sub/train.txt of https://github.com/G-U-N/ECCV22-FOSTER",
    "ave": "the AVE feature files: pass --data DIR --trust-pickle. They are published at "
    "https://huggingface.co/datasets/wiberg/AV-CIL_features, and the class lists at "
    "https://github.com/weiguoPian/AV-CIL_ICCV2023",
}

# The paper's own values: (learner, backbone) -> ΔFM_low and ΔFM_high over `CIFAR_SPLITS`.
PUBLISHED = {
    ("finetune", "resnet18"): ((0.08, 0.08, 0.06, 0.02, 0.16), (0.22, 0.21, 0.24, 0.23, 0.31)),
    ("finetune", "resnet34"): ((0.10, 0.05, 0.08, 0.14, 0.08), (0.22, 0.30, 0.28, 0.30, 0.34)),
    ("memo", "resnet18"): ((0.08, 0.07, 0.08, 0.02), (0.17, 0.16, 0.20, 0.13)),
    ("memo", "resnet34"): ((0.18, 0.10, 0.10, 0.10), (0.30, 0.26, 0.23, 0.15)),
    ("lwf", "resnet18"): ((0.20, 0.11, 0.06, 0.15), (0.32, 0.25, 0.29, 0.33)),
    ("lwf", "resnet34"): ((0.07, 0.08, 0.09, 0.04), (0.16, 0.21, 0.23, 0.18)),
    ("der", "resnet18"): ((0.15, 0.09, 0.07, 0.06), (0.32, 0.28, 0.19, 0.24)),
    ("der", "resnet34"): ((0.07, 0.12, 0.15, 0.07), (0.18, 0.26, 0.42, 0.34)),
    ("foster", "resnet18"): ((0.02, 0.05, 0.05, 0.09), (0.21, 0.25, 0.21, 0.30)),
    ("foster", "resnet34"): ((0.04, 0.07, 0.14, 0.08), (0.13, 0.29, 0.23, 0.26)),
}


@dataclass(frozen=True)
class Request:
    """The flags of `reproduce`. Learners, splits and backbones replace the target's own."""

    name: str
    options: Options
    seeds: int = 1
    learners: tuple[str, ...] = ()
    splits: tuple[str, ...] = ()
    backbones: tuple[str, ...] = ()
    imagenet: bool = False
    claims: tuple[int, ...] = ()  # none: all seven

    def __post_init__(self) -> None:
        is_control = self.options.batchnorm == "update" and self.name != "claims"
        is_penalised = self.target.penalised or self.name == "claims"
        if self.options.alpha == 0 and is_penalised and not is_control:
            raise InputError(
                f"--alpha 0 turns off the penalty that --{self.name} is about. For the control, "
                "run a table with --batchnorm update too"
            )
        if self.imagenet and self.name not in ("figure 2", "figure 3", "figure 8"):
            raise InputError("--imagenet goes with --figure 2 or --figure 8")
        measures = self.name.startswith("figure") or (self.name == "claims" and self.claims != (7,))
        if measures and self.options.probes == 0:
            raise InputError(f"--{self.name} needs interactions, so --probes cannot be 0")
        variables = len(self.options.measured_patches)
        if measures and self.name == "claims" and variables < 4:
            raise InputError("--claims needs 4 variables, for low, middle and high orders")
        needs_all = measures and self.name in ("claims", "figure 8")
        if needs_all and (self.options.max_order or variables) < variables:
            raise InputError(f"--{self.name} reads every order, so leave out --max-order")
        if self.target.data in _NEEDS and self.options.data in (None, "cifar100", "shapes"):
            raise InputError(f"{self.name.capitalize()} needs {_NEEDS[self.target.data]}")

    @property
    def is_table(self) -> bool:
        return self.name.startswith("table")

    @property
    def file_name(self) -> str:
        panel = ["imagenet"] if self.imagenet else []
        return "-".join([*self.name.split(), *panel, *map(str, self.claims)])

    @property
    def target(self) -> _Target:
        target = TARGETS[self.name]
        if self.imagenet or target.data == "imagenet":
            return replace(target, splits=_IMAGENET_SPLITS, data="imagenet")
        if self.name == "claims" and self.options.scale != "paper":
            return replace(target, splits=target.splits[:1])
        return target


def runs_of(request: Request, out: Path) -> tuple[list[Plan], list[str]]:
    """The runs of a table or figure, and notes on what they leave out."""
    source = open_source(request.options)
    _check_data(request, source)
    options = _sized(request, source)
    columns, notes = _columns(request, options, source)
    seeds = range(options.seed, options.seed + request.seeds)
    claims = claim_models(request) if request.name == "claims" else {}
    models = [model for each in claims.values() for model in each] or _models(request)
    unmeasured = _unmeasured(request, models) if options.probes is None else set()
    plans = {}
    for seed, backbone, split in product(seeds, _backbones(request), columns):
        for model in dict.fromkeys(models):
            own = replace(_trained_as(model, options), backbone=backbone, split=split, seed=seed)
            if model in unmeasured:
                own = replace(own, probes=0)
            plan = planning.plan(own, source, out)
            plans[plan.run] = replace(plan, both_maskings=model in claims.get(6, ()))
    _check_own_learners(request.learners)
    return list(plans.values()), notes


def _check_data(request: Request, source: Source) -> None:
    needed = request.target.data
    class_list = request.options.class_list
    suits = isinstance(source, Folder) and (len(source.classes) <= 100 or class_list)
    if needed == "imagenet" and not suits:
        raise InputError(f"{request.name.capitalize()} needs {_NEEDS['imagenet']}")
    if (needed == "ave") != isinstance(source, Ave):
        raise InputError(f"Figure 6, and no other target, needs {_NEEDS['ave']}")


def _check_own_learners(learners: Sequence[str]) -> None:
    theirs = {name for name in learners if name not in LEARNERS}
    sources = {(own_learner.name(name), own_learner.code(name)) for name in theirs}
    if len(sources) > len(dict(sources)):
        raise InputError("two of --learner have the same file name and class name: rename one")


def _backbones(request: Request) -> Sequence[str]:
    usual = SCALES[request.options.scale].backbones
    return request.backbones or (usual if request.target.data == "cifar100" else usual[:1])


def _unmeasured(request: Request, models: Sequence[Model]) -> set[Model]:
    """The tables and claim 7 read only accuracies."""
    if request.name != "claims":
        return set(models) if request.is_table else set()
    claims = claim_models(request)
    return set(models).difference(*(claims[number] for number in claims if number != 7))


def heading(request: Request, plans: Sequence[Plan]) -> Report:
    """The report of these runs, with nothing in it yet."""
    asked = replace(_sized(request, plans[0].source), data=None, scale="demo", device=None)
    flags = [*asked.flags(), *(["--seeds", str(request.seeds)] if request.seeds > 1 else [])]
    lists = {"learner": request.learners, "split": request.splits, "backbone": request.backbones}
    flags += [f"--{name} {' '.join(values)}" for name, values in lists.items() if values]
    return Report(
        name=request.file_name,
        title=f"{request.name.capitalize()}: {request.target.title}",
        data=plans[0].config.data,
        scale=request.options.scale,
        seeds=sorted({plan.config.seed for plan in plans}),
        settings=" ".join(flags),
        runs=[run_label(plan.run.folder, plan.config, plan.probing) for plan in plans],
    )


def _sized(request: Request, source: Source) -> Options:
    """Table 1's splits need more classes than the demo takes, so there each class gets less."""
    options = request.options
    by_sizes = any(split[:1].isdigit() for split in request.splits)
    if request.name != "table 1" or options.scale != "demo" or by_sizes:
        return options
    available = len(chosen_classes(replace(options, scale="paper"), source))
    classes = options.classes or min(available, 100)
    if classes <= (SCALES["demo"].classes or 0):
        return options
    return replace(
        options,
        classes=classes,
        per_class=options.per_class or max(5000 // classes, 50),
        test_per_class=options.test_per_class or 20,
        epochs=options.epochs or 4,
    )


def _models(request: Request) -> list[Model]:
    target = request.target
    learners = request.learners or target.learners
    if target.against_baseline:
        if set(learners) == {"finetune"}:
            raise InputError(f"{request.name} compares with finetune: name another --learner")
        learners = ("finetune", *learners)
    penalties = [None, *PENALTIES.values()] if target.penalised else [None]
    return [Model(*pair) for pair in product(learners, penalties)]


def claim_models(request: Request) -> dict[int, list[Model]]:
    """The models that each claim reads. `--learner` replaces those of claims 4 and 7."""

    def penalised(learner: str, other_ruling: bool = False) -> list[Model]:
        return [Model(learner), *(Model(learner, p, other_ruling) for p in PENALTIES.values())]

    compared = [name for name in request.learners or _SEVEN if name != "finetune"]
    table_2 = TARGETS["table 2"].learners if request.options.scale == "paper" else ("lwf",)
    stable = dict.fromkeys(["finetune", *(request.learners or table_2)])
    models = {
        1: [BASELINE],
        2: [BASELINE, Model(other_ruling=True)],
        3: [BASELINE, Model(other_ruling=True)],
        4: [BASELINE, *map(Model, compared)],
        5: [BASELINE, Model("memo")],
        6: penalised("finetune"),
        7: [model for name in stable for model in penalised(name)] + penalised("finetune", True),
    }
    if not compared and 4 in (request.claims or models):
        raise InputError("claim 4 compares with finetune: name another --learner")
    return {number: models[number] for number in request.claims or models}


def _trained_as(model: Model, options: Options) -> Options:
    options = replace(options, learner=model.learner, penalty=model.penalty)
    if model.other_ruling and model.penalty:
        return replace(options, batchnorm="clean" if options.batchnorm == "update" else "update")
    if model.other_ruling:
        return replace(options, cross_entropy="all" if options.cross_entropy == "new" else "new")
    return options


def _columns(request: Request, options: Options, source: Source) -> tuple[list[str], list[str]]:
    """The target's splits that the scale has time for, and the data has classes for."""
    if request.splits:
        return list(request.splits), []
    classes = len(chosen_classes(options, source))
    kept = []
    notes = []
    wanted = request.target.splits
    if options.scale == "demo" and request.name != "table 1" and len(wanted) > 1:
        cut = ", ".join(wanted[1:])
        notes.append(f"To save time, the demo leaves out {cut}: add any with --split.")
        wanted = wanted[:1]
    for split in wanted:
        try:
            splits.step_sizes(split, classes)
            kept.append(split)
        except ValueError as error:
            notes.append(f"Left out: {error}.")
    return kept or [splits.default_split(classes)], notes
