"""The rough cost of a run in time, disk and memory. No result depends on it.

The unit of work is one image trained on once by one backbone, and a forward pass is a third of it.
What a learner adds to its backbone is read off the learner itself, grown without training.
"""

import math
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from cilref.config import BACKBONES, LARGE_IMAGES, MAX_BATCH, Config, InputError
from cilref.enumeration.extracting import extract_interactions
from cilref.experiments import building
from cilref.networks import move, resnet
from cilref.runs.planning import Plan
from cilref.runs.progress import Costs
from cilref.splits import draw_patches, step_classes

_GIB = 2**30
_CLIP = 1 + 8 * 196, 768  # the shape of one of AVE's inputs


@dataclass(frozen=True)
class _Size:
    """A learner at one step."""

    backbone: int  # parameters; the next three are multiples of it
    learning: float
    frozen: float
    predictor: float
    stored: int  # bytes that the step's checkpoint adds to the folder


def costs(plan: Plan) -> Costs:
    config, learner, images, training = plan.config, building.learner_class(plan), [], []
    items = [plan.source.items(name) for name in config.classes]
    train = [len(part[: config.per_class]) for part, _ in items]
    test = [len(part[: config.test_per_class]) for _, part in items]
    for classes, size in zip(step_classes(config.steps), _sizes(plan), strict=True):
        old, seen = classes.start, classes.stop
        kept = min(config.memory, sum(train[:old])) if learner.keeps_exemplars else 0
        if learner.keeps_everything:
            kept = sum(train[:old])
        epochs = learner.epochs_in_step(config, first=not old)
        images.append((sum(train[old:seen]) + kept) * epochs * _views(plan))
        each = max(size.learning + size.frozen / 3, 1) * (2 if config.penalty else 1)
        scored = sum(test[:seen]) if epochs else sum(train[old:seen] + test[old:seen])
        training.append(images[-1] * each + scored * size.predictor / 3)
    learned = plan.run.steps_learned()
    left = [0 if step < learned else cost for step, cost in enumerate(training)]
    measuring = _enumerations(plan) * _work_of_a_probe(plan)
    return Costs(images, left, measuring, sum(training[:learned]))


def work(plan: Plan) -> float:
    """The training that is left and all the measuring, in units that all backbones share."""
    found = costs(plan)
    return (sum(found.training) + found.measuring) * _sizes(plan)[0].backbone


def seconds_left(plan: Plan, device: torch.device) -> float:
    """From one timed batch and one timed probe."""
    config, probing = plan.config, plan.probing
    image = _timed_image(config.backbone, config.size, config.batch_size, device)
    probe = image * _subsets(plan) / 3
    if probing.probes and config.backbone in BACKBONES:
        probe = min(probe, _timed_probe(config.backbone, config.size, len(probing.patches), device))
    return sum(costs(plan).training) * image + _enumerations(plan) * probe


def disk(plan: Plan) -> float:
    """Bytes in the finished run folder."""
    steps, probes = len(plan.config.steps), plan.probing.probes
    outputs = probes * steps * (steps + 3) / 2 * 9 * 2 ** len(plan.probing.patches)
    pictures = probes * steps * 3 * plan.config.size**2
    return sum(size.stored for size in _sizes(plan)) + outputs + pictures


def memory(plan: Plan, device: torch.device) -> float:
    """Bytes that a worker takes on the device, at its peak."""
    config, last = plan.config, _sizes(plan)[-1]
    pixels = plan.source.bytes_held(config.classes, config.size)
    weights = 4 * (last.stored + 4 * last.backbone * last.predictor)  # with gradients and copies
    deep = plan.probing.probes and not config.backbone.startswith("resnet8")
    # In a GPU's larger batches, a ResNet-18's enumeration peaks at 2.7 GiB.
    enumeration = (_GIB if device.type == "cpu" else 3 * _GIB) if deep else 0
    return _GIB + pixels + weights + max(config.batch_size * _activations(plan), enumeration)


def check_batch(plan: Plan, device: torch.device) -> None:
    config, each = plan.config, _activations(plan)
    room = MAX_BATCH
    if device.type == "cuda":  # `mem_get_info` would open the card
        room = torch.cuda.get_device_properties(device).total_memory
    if config.batch_size * each > room:
        raise InputError(
            f"a batch of {config.batch_size} is too large for memory: the limit for "
            f"{config.backbone} at {config.size} pixels is --batch-size {room // each} "
            f"({room / _GIB:.0f} GiB of activations)"
        )


def _enumerations(plan: Plan) -> float:
    """Of one backbone on one probe. Network t meets the probes of steps 1 to t + 1."""
    sizes = _sizes(plan)
    if sizes[-1].frozen > len(sizes) - 1.1 or sizes[-1].learning < 0.1:
        return plan.probing.probes * len(sizes) * sizes[-1].predictor  # each frozen one only once
    return plan.probing.probes * sum((t + 1) * size.predictor for t, size in enumerate(sizes, 1))


def _subsets(plan: Plan) -> int:
    n = len(plan.probing.patches)
    return sum(math.comb(n, order) for order in range(plan.probing.orders + 1))


def _work_of_a_probe(plan: Plan) -> float:
    """Sharing makes a shallow ResNet's 2**n passes far cheaper, and a deep one's somewhat."""
    backbone = plan.config.backbone
    saving = 50 if backbone.startswith("resnet8") else 3 if backbone in BACKBONES else 1
    return min(2 ** len(plan.probing.patches) / saving, _subsets(plan)) / 3


def _activations(plan: Plan) -> int:
    """Bytes that are kept for the backward pass of one image."""
    config = plan.config
    pretrained = config.backbone == "pretrained"  # taken as a ResNet-50 with ImageNet's stem
    if not (resnet := BACKBONES.get("resnet50" if pretrained else config.backbone)):
        return 0
    pixels = config.size**2 // (16 if pretrained or config.size >= LARGE_IMAGES else 1)
    maps = int(4 + sum(5 * count / 2**i for i, count in enumerate(resnet[0])))
    passes = _views(plan) * max(int(_sizes(plan)[0].learning), 1) * (2 if config.penalty else 1)
    return 4 * resnet[1] * pixels * maps * passes


def _views(plan: Plan) -> int:
    return 2 if building.learner_class(plan).augmentation == "two views" else 1


def _sizes(plan: Plan) -> list[_Size]:
    """A user's learner is run only for real, so the learner that it extends answers for it."""
    ours = next(
        k for k in building.learner_class(plan).__mro__ if k.__module__.startswith("cilref.")
    )
    return _grown(ours, plan.config.backbone, len(plan.config.steps))


@cache
def _grown(kind: type, backbone: str, steps: int) -> list[_Size]:
    with torch.device("meta"):  # shapes without values, so that no memory is taken
        module, width = building.stand_in(backbone)
        one, sizes = sum(p.numel() for p in module.parameters()), list[_Size]()
        learner = kind(Config("", (), (), "", backbone, 2), module, width)
        for _ in range(steps):
            learner.grow(2)
            learning = sum(p.numel() for p in learner.parameters() if p.requires_grad)
            frozen = sum(p.numel() for p in learner.parameters()) - learning
            predictor = sum(p.numel() for p in learner.network.parameters())
            changed = learning if sizes else learning + frozen
            stored = 4 * changed + sum(buffer.nbytes for buffer in learner.buffers())
            sizes.append(_Size(one, learning / one, frozen / one, predictor / one, stored))
    return sizes


@cache
def _timed_image(backbone: str, size: int, batch: int, device: torch.device) -> float:
    """Seconds to train on one image. A CPU is as fast on a small batch, which is sooner timed."""
    shape = _CLIP if backbone == "audiovisual" else (3, size, size)
    count = min(batch, max(2**17 // math.prod(shape), 2)) if device.type == "cpu" else batch
    module, _ = resnet(backbone, size) if backbone in BACKBONES else building.stand_in(backbone)
    x = torch.randn(count, *shape, device=device)
    move(module, device)
    return _timed(lambda: module(x).sum().backward(), device) / count


@cache
def _timed_probe(backbone: str, size: int, n: int, device: torch.device) -> float:
    """Seconds to enumerate one image. Where that takes long, fewer patches stand for all n."""
    module, x = resnet(backbone, size)[0], torch.randn(3, size, size, device=device)
    move(module, device)
    for few in range(n % 2 or 2, n + 1, 2):
        seconds = _timed(partial(extract_interactions, module, x, 0, draw_patches(few)), device)
        if seconds > 0.5:
            break
    return seconds * 2 ** (n - few)


def _timed(work: Callable[[], object], device: torch.device) -> float:
    """The quicker of two calls, since the first one warms up."""
    return min(timeit.repeat(work, number=1, repeat=2, timer=partial(_clock, device)))


def _clock(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return timeit.default_timer()
