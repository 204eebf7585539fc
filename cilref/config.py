"""Typed settings. This module imports nothing heavy, so every list of choices lives here.

`Options` is what a user asks for. With a scale and the data it resolves to a `Config`, the
training settings that identify a run, and a `Probing`, which says how the run is measured.
"""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

EXEMPLAR_FREE = {"bsil": "BSIL", "dslda": "DSLDA", "fetril": "FeTrIL"}  # in extensions/
LEARNERS = {  # name: its class in learners.py
    "finetune": "Finetune",
    "replay": "Replay",
    "lwf": "LwF",
    "icarl": "ICaRL",
    "wa": "WA",
    "der": "DER",
    "memo": "MEMO",
    "foster": "FOSTER",
    "tagfex": "TagFex",
    "dsal": "DSAL",
    **EXEMPLAR_FREE,
}
BACKBONES = {  # name: (blocks in each stage, width of the first stage)
    "resnet8w8": ((1, 1, 1), 8),
    "resnet8": ((1, 1, 1), 16),
    "resnet20": ((3, 3, 3), 16),
    "resnet32": ((5, 5, 5), 16),
    "resnet18": ((2, 2, 2, 2), 64),
    "resnet34": ((3, 4, 6, 3), 64),
    "resnet50": ((3, 4, 6, 3), 256),  # of bottleneck blocks
}
ANALYSED = "analysed"  # stands for the learner of networks that were trained elsewhere
# The paper names a penalised model after the orders that it keeps.
PENALTIES = {"low": (0.7, 1.0), "high": (0.0, 0.3)}
TOOK_HOLD = 0.95  # a penalty has taken hold once Eq. 9, in eval mode, is this share of its maximum
TUNINGS = ("frozen", "partial", "full")
WEIGHT_FILES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")

RUNS = Path("runs")  # the default --out
ANALYZE_OPTIONS = (  # those that apply to networks trained elsewhere
    "data device split seed classes size class_list class_order batch_size probes probe_seed "
    "probe_images variables patches other_cells precision max_order"
).split()

MAX_VARIABLES = 16
MAX_SIZE = 1024  # pixels along a side
MAX_RESIDENT = 8 * 2**30  # bytes of images held in memory
MAX_BATCH = 16 * 2**30  # bytes of activations in a training batch on the CPU
LARGE_IMAGES = 65  # from this size: the 7×7 stem, ImageNet's augmentation, and folders stream

OWN_LEARNER = re.compile(r"(.+?\.py:\w+)((?:,\w+=.*)?)")  # its class, and its settings
_ONE_LINE = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]+")  # and nothing for a terminal to obey


class InputError(ValueError):
    """Bad input. The message names the cause, and the command exits 2."""


class RunError(RuntimeError):
    """A run cannot go on, as when its loss is NaN. The command exits 1."""


@dataclass(frozen=True)
class Scale:
    """Defaults. None means all of them, or for epochs the paper's schedules."""

    backbones: tuple[str, ...]
    classes: int | None
    per_class: int | None
    epochs: int | None
    batch_size: int
    exemplars: int  # the memory is this many for each class of the whole run
    probes: int


SCALES = {
    "demo": Scale(("resnet8w8",), 20, 150, 8, 32, 10, 10),
    "small": Scale(("resnet8",), None, None, 8, 64, 20, 40),
    "paper": Scale(("resnet18", "resnet34"), None, None, None, 128, 20, 100),
}


def _flag(default: Any, help: str, **argparse: Any) -> Any:
    """A field that is also a flag. `within` is the range of a number; the rest is for argparse."""
    return field(default=default, metadata={"help": help, **argparse})


def _count(help: str, least: int, most: int = 10**6, default: int | None = None) -> Any:
    return _flag(default, help, type=int, metavar="N", within=(least, most))


@dataclass(frozen=True)
class Options:
    """The flags of `train`. None leaves the choice to the scale and the data."""

    data: str | None = _flag(None, "cifar100 (default) or its path, shapes, class folders, an .npz")
    scale: str = _flag("demo", "how much to train and measure", choices=tuple(SCALES))
    device: str | None = _flag(None, "cpu, cuda, cuda:N or mps (default: CUDA if there is one)")
    learner: str = _flag("finetune", f"{', '.join(LEARNERS)}, or FILE.py:Class[,name=value…]")
    split: str | None = _flag(None, "b0-T, b50-T or sizes such as 6+2+2 (default b0-5)")
    backbone: str | None = _flag(None, "the network to train", choices=tuple(BACKBONES))
    penalty: tuple[float, float] | None = _flag(
        None, "train with Eq. 10", type=float, nargs=2, metavar=("M1", "M2"), within=(0, 1)
    )
    alpha: float = _flag(
        1.0,
        "the penalty's weight; 0 with --batchnorm update is the control",
        type=float,
        within=(0, 1e30),
    )
    seed: int = _count("the training seed", 0, 2**32 - 1, default=1)
    epochs: int | None = _count("epochs of every phase, on a cosine schedule", 1)
    classes: int | None = _count("use the first N classes of the class order", 2)
    per_class: int | None = _count("train on at most N images of each class", 1)
    test_per_class: int | None = _count("score at most N test images of each class", 1)
    batch_size: int | None = _count("images in a training batch", 2, 10**9)
    lr: float | None = _flag(None, "learning rate (default 0.1)", type=float, within=(1e-12, 1e38))
    memory: int | None = _count("exemplars kept in all, by learners that keep any", 0, 10**7)
    size: int = _count("the side of the images, in pixels", 8, MAX_SIZE, default=32)
    no_flip: bool = _flag(False, "never mirror a training image", action="store_true")
    class_list: str | None = _flag(None, "a file that names the classes to use", metavar="FILE")
    class_order: tuple[str, ...] | None = _flag(
        None,
        "names or ids in learning order, or `sorted`; begin with names: or ids: if it is unclear",
        nargs="+",
        metavar="CLASS",
    )
    cross_entropy: str = _flag("new", "the logits in finetune's loss", choices=("new", "all"))
    batchnorm: str | None = _flag(
        None,
        "BatchNorm under the penalty: masked images get the unmasked batch's statistics (clean, "
        "the default) or their own, and then keep or update the running ones",
        choices=("clean", "keep", "update"),
    )
    head_decay: str | None = _flag(
        None,
        "on a short schedule, the head's weight decay is matched to the full recipe's, or plain",
        choices=("matched", "plain"),
    )
    mixed_precision: bool = _flag(False, "train in bfloat16", action="store_true")
    trust_pickle: bool = _flag(False, "read AVE's files, which can run code", action="store_true")
    init: str = _flag(
        "scratch", "the backbone's start: scratch, moco, a hub name or a file[:partial|:full]"
    )
    init_epochs: int | None = _count("their first step's epochs, from scratch or by moco", 1)
    pseudo_count: float = _flag(
        1.0, "bsil's count for old classes", type=float, within=(1e-30, 1e9)
    )
    donor: str = _flag("euclidean", "fetril's nearest class", choices=("euclidean", "cosine"))
    probes: int | None = _count("images measured for each step; 0 measures none", 0)
    probe_seed: int = _count("draws the patches and the probes", 0, 2**32 - 1, default=0)
    probe_images: str = _flag("test", "where probes come from", choices=("test", "train"))
    variables: int = _count("n, the number of patches drawn", 1, MAX_VARIABLES, default=12)
    patches: tuple[int, ...] | None = _flag(
        None, "cells of the 8×8 grid", type=int, nargs="+", metavar="CELL", within=(0, 63)
    )
    other_cells: str = _flag(
        "visible",
        "whether the cells that are not patches stay visible",
        choices=("visible", "masked"),
    )
    precision: str = _flag(
        "float32", "the floating-point type of the masked passes", choices=("float32", "float64")
    )
    max_order: int | None = _count("measure only orders 1 to N, in far fewer passes", 1, 16)

    def __post_init__(self) -> None:
        _freeze_lists(self)
        for setting in fields(self):
            value, rules = getattr(self, setting.name), setting.metadata
            if value is None:
                continue
            if value not in rules.get("choices", [value]):
                raise InputError(
                    f"{flag(setting.name)} is one of {rules['choices']}, not {value!r}"
                )
            least, most = rules.get("within", (None, None))
            for number in value if isinstance(value, tuple) else [value]:
                if least is not None and not least <= number <= most:
                    raise InputError(
                        f"{flag(setting.name)} {number} is outside its limits, {least} to {most}"
                    )
        if self.learner not in LEARNERS and not OWN_LEARNER.fullmatch(self.learner):
            raise InputError(
                f"unknown learner {self.learner!r}: use {', '.join(LEARNERS)}, or FILE.py:Class"
            )
        if self.penalty and round(64 * self.penalty[0]) >= round(64 * self.penalty[1]):
            raise InputError("--penalty needs M1 < M2, by at least one of the 64 cells")
        if self.patches and not len(set(self.patches)) == len(self.patches) <= MAX_VARIABLES:
            raise InputError(f"--patches takes distinct cells, and the limit is {MAX_VARIABLES}")

    def flags(self) -> list[str]:
        """The command line that gives these options."""
        words = []
        for name, value in changed(self).items():
            if isinstance(value, tuple):
                words += [flag(name), *map(str, value)]
            elif str(value).startswith("-"):
                words.append(f"{flag(name)}={value}")
            else:
                words += [flag(name)] if value is True else [flag(name), str(value)]
        return words


@dataclass(frozen=True)
class Config:
    """All that training depends on. A new field needs a default, which keeps old runs' names."""

    data: str  # its name, without the path
    classes: tuple[str, ...]  # in learning order
    steps: tuple[int, ...]
    learner: str
    backbone: str
    batch_size: int
    epochs: int | None = None
    lr: float | None = None
    per_class: int | None = None
    memory: int = 0
    size: int = 32
    seed: int = 1
    penalty: tuple[float, float] | None = None
    alpha: float = 1.0
    cross_entropy: str = "new"
    batchnorm: str = "keep"  # with a penalty, the usual ruling is "clean"
    mixed_precision: bool = False
    source: str | None = None  # a digest of the user's own learner, weights or networks
    test_per_class: int | None = None
    init: str = "scratch"
    init_epochs: int | None = None
    pseudo_count: float = 1.0
    donor: str = "euclidean"
    head_decay: str = "plain"  # or "matched": see `training.head_decay`
    flip: bool = True  # may training mirror an image?
    name: str | None = None  # what the user calls the model in lists and legends
    labels: tuple[int, ...] | None = None  # in a tracked run, each class's column of the logits

    def __post_init__(self) -> None:
        _freeze_lists(self)
        text = self.name.strip(" ") if isinstance(self.name, str) else ""
        if self.name is not None and not _ONE_LINE.fullmatch(text):
            raise InputError(f"a run's name is one line of text, not {self.name!r}")

    @property
    def trained_here(self) -> bool:
        return self.learner != ANALYSED

    @property
    def tracked(self) -> bool:
        """Does a `Tracker` write it? Then its steps are those so far."""
        return self.labels is not None

    def in_effect(self) -> "Config":
        """Without the settings that this run ignores. Runs that agree in the rest are one run."""
        ignored = ["memory"] if self.learner in ("finetune", "lwf", "dsal") else []
        if self.trained_here:
            ignored += ["name"]
        if self.backbone == "audiovisual":
            ignored += ["size"]
        if self.learner in ("dslda", "fetril"):  # only their initial training has a loss
            if frozen := self.init.endswith(":frozen"):
                ignored += ["lr", "penalty", "alpha", "batchnorm"]
            if frozen and self.backbone == "pretrained":
                ignored += ["epochs", "mixed_precision"]
            if self.init_epochs and (frozen or self.init == "scratch"):
                ignored += ["epochs"]
        return replace(self, **{name: getattr(Config, name) for name in ignored})


@dataclass(frozen=True)
class Probing:
    """How a run's networks are measured. Changing it never retrains them."""

    probes: int
    patches: tuple[Any, ...]  # cells; in a tracked run, also tuples of cells
    seed: int = 0
    images: str = "test"
    other_cells: str = "visible"
    precision: str = "float32"
    max_order: int | None = None  # None measures all orders
    classes_drawn_from: int | None = None  # the seed draws among a step's classes, if this many

    def __post_init__(self) -> None:
        _freeze_lists(self)
        if self.max_order and self.max_order >= len(self.patches):
            object.__setattr__(self, "max_order", None)

    @property
    def orders(self) -> int:
        """Orders 1 to this one are measured."""
        return self.max_order or len(self.patches)

    def for_steps(self, steps: Sequence[int]) -> "Probing":
        """The same, with the classes drawn in each step that has more classes than probes."""
        larger = [classes for classes in steps if 0 < self.probes < classes]
        return replace(self, classes_drawn_from=min(larger, default=None))


@dataclass(frozen=True)
class Init:
    """What `--init` names: where a backbone's weights come from, and how much of it is trained."""

    kind: str  # scratch, moco, hub or path
    source: str  # a path is absolute
    tuning: str

    @classmethod
    def parse(cls, text: str, default_tuning: str = "frozen") -> "Init":
        """SOURCE or SOURCE:TUNING. A path that exists goes before a hub name."""
        source, _, tuning = text.rpartition(":")
        if not source or tuning not in TUNINGS:
            source, tuning = text, "full" if text == "scratch" else default_tuning
        if source == "scratch" and tuning != "full":
            raise InputError(f"--init {text}: from scratch, the whole backbone is trained")
        if source in ("scratch", "moco"):
            return cls(source, source, tuning)
        if source and (path := Path(source).expanduser()).exists():
            return cls("path", str(path.absolute()), tuning)
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(WEIGHT_FILES):
            return cls("hub", source, tuning)
        raise InputError(
            f"--init {text} is not scratch, moco, a hub name such as facebook/dinov2-small, or a "
            f"file or folder that exists. It may end in :{', :'.join(TUNINGS)}"
        )

    def __str__(self) -> str:
        return "scratch" if self.kind == "scratch" else f"{self.source}:{self.tuning}"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def changed(settings: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their defaults."""
    defaults = {setting.name: setting.default for setting in fields(settings)}
    return {k: v for k, v in asdict(settings).items() if defaults[k] is MISSING or v != defaults[k]}


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def for_json(value: Any) -> Any:
    """Numbers, or tensors of them, as JSON should hold them: what is undefined is None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        items = [for_json(item) for item in value]
        return items if any(item is not None for item in items) else None
    return value if value is not None and math.isfinite(value) else None


def _freeze_lists(settings: Any) -> None:
    """argparse and JSON give lists, and settings must be hashable."""
    for name, value in vars(settings).items():
        if isinstance(value, list):
            items = (tuple(item) if isinstance(item, list) else item for item in value)
            object.__setattr__(settings, name, tuple(items))
