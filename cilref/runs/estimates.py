"""Rough costs, for the time left and for `--dry-run`. They never touch a result.

The unit of work is one image trained on once by a plain network of the run's backbone. What a
learner adds to that is read off the learner itself, grown through its first steps.
"""

from dataclasses import dataclass
from functools import cache

import torch

from cilref.config import (
    BACKBONES,
    LARGE_IMAGES,
    MAX_BATCH,
    Config,
    InputError,
    Probing,
)
from cilref.learners import Learner
from cilref.runs import noise, setup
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
    network: float  # those of the predictor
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
    # Sharing makes a shallow network's 2**n passes far cheaper, and a deep one's somewhat.
    each = 2 ** len(plan.probing.patches) / (150 if config.backbone.startswith("resnet8") else 9)
    return Costs(images, training, enumerations(plan) * each)


def share_of_a_probe(plan: Plan, probing: Probing) -> float:
    """Of the run's measuring: one probe under one network, as the plan has it or for a control."""
    return _weight(plan, probing) / (pairs(plan) or 1)


def pairs(plan: Plan) -> float:
    """Of a probe and a network, Eq. 21's and the controls' included."""
    steps, controls = len(plan.config.steps), noise.control_pairs(plan).items()
    own = plan.probing.probes * (steps * (steps + 3) / 2 - 1)
    return own + sum(_weight(plan, other) * other.probes * len(kt) for other, kt in controls)


def enumerations(plan: Plan) -> float:
    """Of one backbone on one probe. Branches that stay frozen are enumerated once for all steps."""
    sizes, probes = network_sizes(plan), plan.probing.probes
    own = sum((t + 1) * size for t, size in enumerate(sizes, 1))
    controls = pairs(plan) - probes * (sum(range(len(sizes) + 2)) - 2)
    if _keeps_branches(plan):
        own = len(sizes) * sizes[-1]
    return probes * own + controls * sizes[-1]


def scoring(plan: Plan) -> float:
    """Forward passes of one backbone: on the test images, and on the training ones for Eq. 21."""
    config, total = plan.config, 0.0
    train = [len(plan.source.items(c)[0][: config.per_class]) for c in config.classes]
    test = [len(plan.source.items(c)[1][: config.test_per_class]) for c in config.classes]
    frozen = not setup.learner_class(plan).epochs_in_step(config, first=False)
    for new, size in zip(step_classes(config.steps), network_sizes(plan), strict=True):
        total += size * sum(test[new.start if frozen else 0 : new.stop])
        if plan.probing.probes and new.start and not frozen:
            total += size * sum(train[new.start : new.stop])
    return total


def network_sizes(plan: Plan) -> list[float]:
    """Each step's predictor, in backbones."""
    _, second, third = (s.network for s in _sizes(setup.learner_class(plan), "resnet8w8"))
    return [1, *(second + (third - second) * t for t in range(len(plan.config.steps) - 1))]


def work(plan: Plan) -> float:
    """Without the training of steps that have their checkpoint."""
    found = costs(plan)
    steps = enumerate(found.training, 1)
    return found.measuring + sum(work for t, work in steps if not plan.run.checkpoint(t).exists())


def disk(plan: Plan) -> float:
    """Bytes in the finished run folder."""
    config, steps = plan.config, len(plan.config.steps)
    first, _, later = _sizes(setup.learner_class(plan), config.backbone)
    outputs = pairs(plan) * 9 * 2 ** len(plan.probing.patches)
    pictures = steps * plan.probing.probes * 3 * config.size**2
    return first.stored + (steps - 1) * later.stored + outputs + pictures


def memory(plan: Plan) -> float:
    """Bytes at the peak of a process that runs it."""
    config, learner = plan.config, setup.learner_class(plan)
    pixels = plan.source.bytes_held(config.classes, config.size)
    weights = 4 * _sizes(learner, config.backbone)[0].stored * network_sizes(plan)[-1]
    tables = 2**30 if plan.probing.probes and not config.backbone.startswith("resnet8") else 0
    return 2**30 + pixels + weights + max(config.batch_size * _activations(plan), tables)


def check_batch(plan: Plan, device: torch.device) -> None:
    config, each = plan.config, _activations(plan)
    room = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else MAX_BATCH
    if config.batch_size * each > room:
        raise InputError(
            f"a batch of {config.batch_size} is too large for memory: the limit for "
            f"{config.backbone} at {config.size} pixels is --batch-size {room // each} "
            f"({room / 2**30:.0f} GiB of activations)"
        )


def _activations(plan: Plan) -> int:
    """Bytes that are kept for the backward pass of one image."""
    config, learner = plan.config, setup.learner_class(plan)
    pretrained = config.backbone == "pretrained"  # taken as a ResNet-50 with ImageNet's stem
    if not (resnet := BACKBONES.get("resnet50" if pretrained else config.backbone)):
        return 0
    pixels = config.size**2 // (16 if pretrained or config.size >= LARGE_IMAGES else 1)
    maps = int(4 + sum(5 * count / 2**i for i, count in enumerate(resnet[0])))
    passes = _views(learner) * max(int(_sizes(learner, "resnet8w8")[0].learning), 1)
    return 4 * resnet[1] * pixels * maps * passes * (2 if config.penalty else 1)


def _weight(plan: Plan, probing: Probing) -> float:
    """The cost of a pair measured in this way, beside the plan's own. Float64 takes thrice."""
    subsets = 2.0 ** (len(probing.patches) - len(plan.probing.patches))
    return subsets if probing.precision == plan.probing.precision else 3 * subsets + 0.1


def _keeps_branches(plan: Plan) -> bool:
    """Does each step's network hold all of the one before, in whole backbones that are frozen?"""
    _, second, third = _sizes(setup.learner_class(plan), "resnet8w8")
    return second.learning < 0.1 or third.frozen - second.frozen > 0.9


def _views(learner: type[Learner]) -> int:
    return 2 if learner.augmentation == "two views" else 1


def _sizes(kind: type[Learner], backbone: str) -> list[_Size]:
    """At steps 1, 2 and 3. A user's learner is run only for real, so its parent answers for it."""
    return _grown(next(k for k in kind.__mro__ if k.__module__.startswith("cilref.")), backbone)


@cache
def _grown(kind: type, backbone: str) -> list[_Size]:
    with torch.random.fork_rng(devices=[]):
        module, width = setup.stand_in(backbone)
        one, sizes = sum(p.numel() for p in module.parameters()), list[_Size]()
        learner = kind(Config("", (), (), "", backbone, 2), module, width)
        for _ in range(3):
            learner.grow(2)
            learning = sum(p.numel() for p in learner.parameters() if p.requires_grad) / one
            frozen = sum(p.numel() for p in learner.parameters() if not p.requires_grad) / one
            state = learning_state(learner)() if sizes else learner.state_dict()
            distinct = {tensor.data_ptr(): tensor.nbytes for tensor in state.values()}
            network = sum(p.numel() for p in learner.network.parameters()) / one
            sizes.append(_Size(learning, frozen, network, sum(distinct.values())))
    return sizes
