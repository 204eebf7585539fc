"""Rough costs, for the time left and for `--dry-run`. They never touch a result.

The unit of work is one image trained on once by a plain network of the run's backbone.
"""

from dataclasses import dataclass
from functools import cache

from cilref.config import ANALYSED, BACKBONES, EXEMPLAR_FREE, LARGE_IMAGES, Config
from cilref.learners import Learner
from cilref.runs.planning import Plan
from cilref.splits import step_classes

# Work for each image at step t > 1: a + b·t. A frozen backbone's forward pass counts as a third.
_LATER = {
    "finetune": (1, 0),
    "der": (2 / 3, 1 / 3),
    "memo": (0.85, 0.2),
    "foster": (1.7, 0),
    "tagfex": (2.5, 1 / 3),
}
_GROWING = {"der": 1, "tagfex": 1, "memo": 0.75}  # backbones added to the network at each step
_STORED = {"foster": 2, "tagfex": 2.4}  # backbones written at each step


@dataclass(frozen=True)
class StepCost:
    images: int  # that `fit` will see
    training: float
    measuring: float


def step_costs(plan: Plan, learner: type[Learner]) -> list[StepCost]:
    config, costs = plan.config, []
    counts = [len(plan.source.items(name)[0][: config.per_class]) for name in config.classes]
    wide = BACKBONES.get(config.backbone, ((), 512))[1] >= 64
    for t, new in enumerate(step_classes(config.steps), 1):
        old, seen = new.start, new.stop
        images = sum(counts[old:seen]) + learner.keeps_exemplars * min(
            config.memory, sum(counts[:old])
        )
        phases = [learner.later, getattr(learner, "compression", None)] if old else [learner.first]
        images *= sum(config.epochs or s.epochs for s in phases if s and s.epochs)
        if not old and config.learner in EXEMPLAR_FREE:
            images = sum(counts[:seen]) * _initial_passes(config)
        images *= config.learner != ANALYSED
        images *= 1 + (learner.augmentation == "two views")
        fixed, each = _LATER.get(config.learner, (4 / 3, 0)) if old else (1, 0)
        work = images * (fixed + each * t) * (2 if config.penalty else 1)
        enumerations = plan.probing.probes * (t + 1) * (1 + (config.learner in _GROWING))
        each_probe = 2 ** len(plan.probing.patches) / (12 if wide else 150)
        costs.append(StepCost(images, work, enumerations * each_probe))
    return costs


def _initial_passes(config: Config) -> int:
    """Over the first step's images. MoCo's two views count as two, even if it is shared."""
    tuning = config.epochs or (90 if config.size >= LARGE_IMAGES else 160)
    if config.init == "scratch":
        return config.init_epochs or tuning
    moco = 2 * (config.init_epochs or config.epochs or 100) * config.init.startswith("moco:")
    return moco + (1 if config.init.endswith(":frozen") else tuning)


def work(plan: Plan, learner: type[Learner]) -> float:
    """Without the training of steps that have their checkpoint."""
    costs = enumerate(step_costs(plan, learner), 1)
    return sum(c.training * (not plan.run.checkpoint(t).exists()) + c.measuring for t, c in costs)


def disk(plan: Plan) -> float:
    """Bytes in the finished run folder."""
    config, steps = plan.config, len(plan.config.steps)
    weights, width = _size(config.backbone)
    each_step = weights * _STORED.get(config.learner, _GROWING.get(config.learner, 1))
    if config.learner == "dsal":
        each_step = weights / steps + 16 * min(16 * width, 8192) ** 2  # its two matrices R
    if config.learner in ("dslda", "fetril"):
        each_step = weights / steps + 8 * width**2 * (config.learner == "dslda")
    outputs = (steps + 3) / 2 * 8 * 2 ** len(plan.probing.patches) + 3 * config.size**2
    return steps * (each_step + plan.probing.probes * outputs)


def activations(config: Config) -> int:
    """Bytes that are kept for the backward pass of one image."""
    pretrained = config.backbone == "pretrained"  # taken as a ResNet-50 with ImageNet's stem
    blocks, width = BACKBONES["resnet50" if pretrained else config.backbone]
    pixels = config.size**2 // (16 if pretrained or config.size >= LARGE_IMAGES else 1)
    passes = (4 if config.learner == "tagfex" else 1) * (2 if config.penalty else 1)
    return (
        passes
        * 4
        * width
        * pixels
        * int(4 + sum(5 * count / 2**i for i, count in enumerate(blocks)))
    )


@cache
def _size(backbone: str) -> tuple[int, int]:
    """A backbone's bytes, and its number of features."""
    if backbone in ("resnet50", "pretrained"):  # a ViT-S is as large
        return 94 * 10**6, 2048
    blocks, width = BACKBONES.get(backbone, ((1,), 384))
    widths = [width * 2**i for i in range(len(blocks))]
    return int(
        sum(36 * w * w * (2 * n - 0.5) for w, n in zip(widths, blocks, strict=True))
    ), widths[-1]
