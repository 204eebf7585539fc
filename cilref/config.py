"""A run's settings: `Config` for its training, and `Probing` for how it is measured."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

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


MAX_VARIABLES = 16
MAX_SIZE = 1024  # pixels along a side
MAX_RESIDENT = 8 * 2**30  # bytes of images held in memory
MAX_BATCH = 16 * 2**30  # bytes of activations in a training batch on the CPU
LARGE_IMAGES = 65  # from this size: the 7×7 stem, ImageNet's augmentation, and folders stream

_ONE_LINE = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]+")  # and nothing for a terminal to obey


class InputError(ValueError):
    """Bad input. The message names the cause, and the command exits 2."""


class RunError(RuntimeError):
    """A run cannot go on, as when its loss is NaN. The command exits 1."""


@dataclass(frozen=True)
class Config:
    """All that training depends on. A new field needs a default, for the runs that lack it."""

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
    cross_entropy: str = "new"  # the baseline's: see `learners.new_class_loss`
    batchnorm: str = "clean"  # or "keep" or "update": see `training._with_penalty`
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
        freeze_lists(self)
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
        ignored = ["memory"] if self.learner in ("finetune", "joint", "lwf", "dsal") else []
        if self.trained_here:
            ignored += ["name"]
        if self.backbone == "audiovisual":
            ignored += ["size"]
        if self.learner in ("dslda", "fetril"):  # only their initial training has a loss
            frozen = self.init.endswith(":frozen")
            if frozen:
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
    patches: tuple[Any, ...]  # each a cell of the 8×8 grid, or a tuple of cells
    seed: int = 0
    images: str = "test"
    other_cells: str = "visible"
    precision: str = "float32"
    max_order: int | None = None  # None measures all orders
    classes_drawn_from: int | None = None  # the seed draws among a step's classes, if this many

    def __post_init__(self) -> None:
        freeze_lists(self)
        if self.max_order and self.max_order >= len(self.patches):
            object.__setattr__(self, "max_order", None)

    @property
    def orders(self) -> int:
        """Orders 1 to this one are measured."""
        return self.max_order or len(self.patches)

    @property
    def variables_name(self) -> str:
        """What titles and reports call the variables."""
        n = len(self.patches)
        cells = sum(len(patch) if isinstance(patch, tuple) else 1 for patch in self.patches)
        if cells == 64:
            return f"{n} regions that cover the image"
        return f"{n} patches, {cells / 64:.0%} of the image"

    def for_steps(self, steps: Sequence[int]) -> "Probing":
        """The same, with the classes drawn in each step that has more classes than probes."""
        larger = [classes for classes in steps if 0 < self.probes < classes]
        return replace(self, classes_drawn_from=min(larger, default=None))


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def freeze_lists(settings: Any) -> None:
    """argparse and JSON give lists, and settings must be hashable."""
    for name, value in vars(settings).items():
        if isinstance(value, list):
            items = (tuple(item) if isinstance(item, list) else item for item in value)
            object.__setattr__(settings, name, tuple(items))
