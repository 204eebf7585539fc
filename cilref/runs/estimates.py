"""Rough costs, for the time left and for `--dry-run`. They never touch a result.

The unit of work is one image trained on once by a plain network of the run's backbone. What a
learner adds to that is read off the learner itself, grown through its first steps.
"""

from dataclasses import dataclass
from functools import cache

import torch

from cilref.config import BACKBONES, LARGE_IMAGES, MAX_BATCH, Config, InputError
from cilref.learners import Learner
from cilref.runs import setup
from cilref.runs.planning import Plan
from cilref.splits import step_classes
from cilref.training import learning_state


@dataclass(frozen=True)
class Costs:
    images: list[int]  # that `fit` sees at each step
    training: list[float]  # the work of each step
    measuring: float


@dataclass(frozen=True)
class _Size:
    learning: float  # parameters, counted in backbones
    frozen: float
    stored: int  # bytes that the step adds to the folder


def costs(plan: Plan) -> Costs:
    config, learner, images, training = plan.config, setup.learner_class(plan), [], []
    counts = [len(plan.source.items(name)[0][: config.per_class]) for name in config.classes]
    _, second, third = _sizes(learner, "resnet8w8")
    added = third.frozen - second.frozen  # at each step
    for t, new in enumerate(step_classes(config.steps), 1):
        kept = min(config.memory, sum(counts[: new.start])) if learner.keeps_exemplars else 0
        epochs = learner.epochs_in_step(config, first=t == 1)
        images.append((sum(counts[new.start : new.stop]) + kept) * epochs * _views(learner))
        backbones = 1 if t == 1 else second.learning + (second.frozen + added * (t - 2)) / 3
        training.append(images[-1] * backbones * (2 if config.penalty else 1))
    wide = BACKBONES.get(config.backbone, ((), 512))[1] >= 64
    each = 2 ** len(plan.probing.patches) / (12 if wide else 150) * (2 if added > 0.1 else 1)
    return Costs(images, training, _enumerations(plan) * each)


def work(plan: Plan) -> float:
    """Without the training of steps that have their checkpoint."""
    found = costs(plan)
    steps = enumerate(found.training, 1)
    return found.measuring + sum(work for t, work in steps if not plan.run.checkpoint(t).exists())


def disk(plan: Plan) -> float:
    """Bytes in the finished run folder."""
    config, steps = plan.config, len(plan.config.steps)
    first, _, later = _sizes(setup.learner_class(plan), config.backbone)
    outputs = _enumerations(plan) * 8 * 2 ** len(plan.probing.patches)
    pictures = steps * plan.probing.probes * 3 * config.size**2
    return first.stored + (steps - 1) * later.stored + outputs + pictures


def check_batch(plan: Plan, device: torch.device) -> None:
    """Refuse a batch if what is kept for its backward pass cannot fit."""
    config, learner = plan.config, setup.learner_class(plan)
    pretrained = config.backbone == "pretrained"  # taken as a ResNet-50 with ImageNet's stem
    if not (resnet := BACKBONES.get("resnet50" if pretrained else config.backbone)):
        return
    pixels = config.size**2 // (16 if pretrained or config.size >= LARGE_IMAGES else 1)
    maps = int(4 + sum(5 * count / 2**i for i, count in enumerate(resnet[0])))
    passes = _views(learner) * max(int(_sizes(learner, "resnet8w8")[0].learning), 1)
    each = 4 * resnet[1] * pixels * maps * passes * (2 if config.penalty else 1)
    room = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else MAX_BATCH
    if config.batch_size > room // each:
        raise InputError(
            f"a batch of {config.batch_size} is too large for memory: the limit for "
            f"{config.backbone} at {config.size} pixels is --batch-size {room // each} "
            f"({room / 2**30:.0f} GiB of activations)"
        )


def _enumerations(plan: Plan) -> int:
    return plan.probing.probes * sum(t + 1 for t in range(1, len(plan.config.steps) + 1))


def _views(learner: type[Learner]) -> int:
    return 2 if learner.augmentation == "two views" else 1


def _sizes(kind: type[Learner], backbone: str) -> list[_Size]:
    """At steps 1, 2 and 3. A user's learner is run only for real, so its parent answers for it."""
    return _grown(next(k for k in kind.__mro__ if k.__module__.startswith("cilref.")), backbone)


@cache
def _grown(kind: type, backbone: str) -> list[_Size]:
    with torch.random.fork_rng(devices=[]):
        module, width, _ = setup.stand_in(backbone, 32)
        one, sizes = sum(p.numel() for p in module.parameters()), list[_Size]()
        learner = kind(Config("", (), (), "", backbone, 2), module, width)
        for _ in range(3):
            learner.grow(2)
            learning = sum(p.numel() for p in learner.parameters() if p.requires_grad) / one
            frozen = sum(p.numel() for p in learner.parameters() if not p.requires_grad) / one
            state = learning_state(learner)() if sizes else learner.state_dict()
            distinct = {tensor.data_ptr(): tensor.nbytes for tensor in state.values()}
            sizes.append(_Size(learning, frozen, sum(distinct.values())))
    return sizes
