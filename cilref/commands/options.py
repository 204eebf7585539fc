"""The flags of `train`, typed and checked. It imports nothing heavy, so `--help` is instant.

With a scale and the data, `Options` resolves to a `Config` and a `Probing`.
"""

import re
from dataclasses import Field, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from cilref import splits
from cilref.config import BACKBONES, MAX_SIZE, MAX_VARIABLES, InputError, freeze_lists

EXEMPLAR_FREE = {"bsil": "BSIL", "dslda": "DSLDA", "fetril": "FeTrIL"}  # in factors/
LEARNERS = {  # name: its class in learners.py
    "finetune": "Finetune",
    "joint": "Joint",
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
TUNINGS = ("frozen", "partial", "full")
WEIGHT_FILES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
RUNS = Path("runs")  # the default --out
ANALYZE_OPTIONS = (  # those that apply to networks trained elsewhere
    "data device split seed classes size class_list class_order batch_size probes probe_seed "
    "probe_images variables patches regions other_cells precision max_order"
).split()
OWN_LEARNER = re.compile(r"(.+?\.py:\w+)((?:,\w+=.*)?)")  # its class, and its settings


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
    "demo": Scale(("resnet8w8",), 20, 150, 8, 32, 10, 50),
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
    regions: int | None = _flag(
        None,
        "in place of the patches, measure N×N regions that cover the image",
        type=int,
        choices=(2, 3, 4),
        metavar="N",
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
        freeze_lists(self)
        for setting in fields(self):
            _check_limits(setting, getattr(self, setting.name))
        if self.learner not in LEARNERS and not OWN_LEARNER.fullmatch(self.learner):
            raise InputError(
                f"unknown learner {self.learner!r}: use {', '.join(LEARNERS)}, or FILE.py:Class"
            )
        if self.penalty and round(64 * self.penalty[0]) >= round(64 * self.penalty[1]):
            raise InputError("--penalty needs M1 < M2, by at least one of the 64 cells")
        if self.patches and not len(set(self.patches)) == len(self.patches) <= MAX_VARIABLES:
            raise InputError(f"--patches takes distinct cells, and the limit is {MAX_VARIABLES}")
        if self.regions and (self.patches or self.variables != Options.variables):
            raise InputError("--regions replaces --patches and --variables: give only one")

    @property
    def measured_patches(self) -> tuple[Any, ...]:
        """The variables that a run is measured on."""
        if self.regions:
            return splits.regions(self.regions)
        return self.patches or splits.draw_patches(self.variables, self.probe_seed)

    def flags(self) -> list[str]:
        """The command line that gives these options."""
        words = []
        for name, value in changed(self).items():
            if isinstance(value, tuple):
                words += [flag(name), *map(str, value)]
            elif str(value).startswith("-"):
                words.append(f"{flag(name)}={value}")
            elif value is True:
                words.append(flag(name))
            else:
                words += [flag(name), str(value)]
        return words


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
            source = text
            tuning = "full" if text == "scratch" else default_tuning
        if source == "scratch" and tuning != "full":
            raise InputError(f"--init {text}: from scratch, the whole backbone is trained")
        if source in ("scratch", "moco"):
            return cls(source, source, tuning)
        path = Path(source).expanduser()
        if source and path.exists():
            return cls("path", str(path.absolute()), tuning)
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(WEIGHT_FILES):
            return cls("hub", source, tuning)
        raise InputError(
            f"--init {text} is not scratch, moco, a hub name such as facebook/dinov2-small, or a "
            f"file or folder that exists. It may end in :{', :'.join(TUNINGS)}"
        )

    def __str__(self) -> str:
        return "scratch" if self.kind == "scratch" else f"{self.source}:{self.tuning}"


def _check_limits(setting: Field[Any], value: Any) -> None:
    if value is None:
        return
    name = flag(setting.name)
    rules = setting.metadata
    if "choices" in rules and value not in rules["choices"]:
        raise InputError(f"{name} is one of {rules['choices']}, not {value!r}")
    if "within" in rules:
        least, most = rules["within"]
        numbers = value if isinstance(value, tuple) else [value]
        for number in numbers:
            if not least <= number <= most:
                raise InputError(f"{name} {number} is outside its limits, {least} to {most}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def changed(settings: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their defaults."""
    defaults = {setting.name: setting.default for setting in fields(settings)}
    return {name: value for name, value in asdict(settings).items() if value != defaults[name]}
