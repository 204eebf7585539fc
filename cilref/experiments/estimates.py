"""The rough cost of a run in time, disk and memory. No result depends on it.

The unit of work is one image trained on once by one backbone, and a forward pass is a third of it.
"""

import math

import torch

from cilref.config import BACKBONES, LARGE_IMAGES, MAX_BATCH, InputError
from cilref.experiments import building, growth, timing
from cilref.runs.planning import Plan
from cilref.runs.progress import Costs
from cilref.splits import step_classes

_GIB = 2**30


def costs(plan: Plan) -> Costs:
    config = plan.config
    learner = building.learner_class(plan)
    items = [plan.source.items(name) for name in config.classes]
    train = [len(part[: config.per_class]) for part, _ in items]  # images of each class
    test = [len(part[: config.test_per_class]) for _, part in items]
    images = []
    training = []
    for classes, size in zip(step_classes(config.steps), growth.sizes(plan), strict=True):
        old, seen = classes.start, classes.stop
        new = sum(train[old:seen])
        epochs = learner.epochs_in_step(config, first=not old)
        trained = (new + _kept(plan, sum(train[:old]))) * epochs * _views(plan)
        # Without epochs, the backbone is frozen, and each image passes through it only once.
        scored = sum(test[:seen]) if epochs else new + sum(test[old:seen])
        work_of_an_image = max(size.learning + size.frozen / 3, 1) * _penalty_factor(plan)
        images.append(trained)
        training.append(trained * work_of_an_image + scored * size.predictor / 3)
    learned = plan.run.steps_learned()
    left = [0 if step < learned else cost for step, cost in enumerate(training)]
    measuring = _enumerations(plan) * _work_of_a_probe(plan)
    return Costs(images, left, measuring, sum(training[:learned]))


def work(plan: Plan) -> float:
    """The training that is left and all the measuring, in units that all backbones share."""
    found = costs(plan)
    return (sum(found.training) + found.measuring) * growth.sizes(plan)[0].backbone


def seconds_left(plan: Plan, device: torch.device) -> float:
    """Before a run has a pace of its own: from one timed batch and one timed probe."""
    config = plan.config
    image = timing.seconds_an_image(config.backbone, config.size, config.batch_size, device)
    probe = image * _subsets(plan) / 3
    if plan.probing.probes and config.backbone in BACKBONES:
        n = len(plan.probing.patches)
        probe = min(probe, timing.seconds_a_probe(config.backbone, config.size, n, device))
    return sum(costs(plan).training) * image + _enumerations(plan) * probe


def disk(plan: Plan) -> float:
    """Bytes in the finished run folder."""
    steps = len(plan.config.steps)
    probes = plan.probing.probes
    pairs = steps * (steps + 3) / 2  # of a network and a step's probes
    outputs = probes * pairs * 9 * 2 ** len(plan.probing.patches)  # 9 bytes for a subset
    pictures = probes * steps * 3 * plan.config.size**2
    return sum(size.stored for size in growth.sizes(plan)) + outputs + pictures


def memory(plan: Plan, device: torch.device) -> float:
    """Bytes that a worker takes on the device, at its peak."""
    config = plan.config
    last = growth.sizes(plan)[-1]
    pixels = plan.source.bytes_held(config.classes, config.size)
    weights = 4 * (last.stored + 4 * last.backbone * last.predictor)  # with gradients and copies
    batch = config.batch_size * _activations(plan)
    return _GIB + pixels + weights + max(batch, _memory_of_enumeration(plan, device))


def check_batch(plan: Plan, device: torch.device) -> None:
    config = plan.config
    each = _activations(plan)
    room = MAX_BATCH
    if device.type == "cuda":  # `mem_get_info` would open the card
        room = torch.cuda.get_device_properties(device).total_memory
    if config.batch_size * each > room:
        raise InputError(
            f"a batch of {config.batch_size} is too large for memory: the limit for "
            f"{config.backbone} at {config.size} pixels is --batch-size {room // each} "
            f"({room / _GIB:.0f} GiB of activations)"
        )


def _kept(plan: Plan, old_images: int) -> int:
    """How many images of the old classes a step trains on."""
    learner = building.learner_class(plan)
    if learner.keeps_everything:
        return old_images
    if learner.keeps_exemplars:
        return min(plan.config.memory, old_images)
    return 0


def _enumerations(plan: Plan) -> float:
    """Of one backbone on one probe. Network t meets the probes of steps 1 to t + 1."""
    sizes = growth.sizes(plan)
    last = sizes[-1]
    freezes_old_backbones = last.frozen > len(sizes) - 1.1
    trains_no_backbone = last.learning < 0.1
    if freezes_old_backbones or trains_no_backbone:  # a frozen one meets each probe only once
        return plan.probing.probes * len(sizes) * last.predictor
    return plan.probing.probes * sum((t + 1) * size.predictor for t, size in enumerate(sizes, 1))


def _subsets(plan: Plan) -> int:
    n = len(plan.probing.patches)
    return sum(math.comb(n, order) for order in range(plan.probing.orders + 1))


def _work_of_a_probe(plan: Plan) -> float:
    """Sharing makes a shallow ResNet's 2**n passes far cheaper, and a deep one's somewhat."""
    backbone = plan.config.backbone
    saving = 1
    if backbone in BACKBONES:
        saving = 50 if _is_shallow(backbone) else 3
    return min(2 ** len(plan.probing.patches) / saving, _subsets(plan)) / 3


def _memory_of_enumeration(plan: Plan, device: torch.device) -> int:
    if not plan.probing.probes or _is_shallow(plan.config.backbone):
        return 0
    # In a GPU's larger batches, a ResNet-18's enumeration peaks at 2.7 GiB.
    return _GIB if device.type == "cpu" else 3 * _GIB


def _is_shallow(backbone: str) -> bool:
    return backbone.startswith("resnet8")


def _activations(plan: Plan) -> int:
    """Bytes that are kept for the backward pass of one image."""
    config = plan.config
    is_pretrained = config.backbone == "pretrained"  # taken as a ResNet-50 with ImageNet's stem
    backbone = "resnet50" if is_pretrained else config.backbone
    if backbone not in BACKBONES:
        return 0
    blocks_by_stage, width = BACKBONES[backbone]
    pixels = config.size**2
    if is_pretrained or config.size >= LARGE_IMAGES:
        pixels //= 16  # that stem shrinks each side by 4
    # A block keeps five feature maps, and those of each stage are half as large as the last's.
    maps = int(4 + sum(5 * blocks / 2**stage for stage, blocks in enumerate(blocks_by_stage)))
    backbones = max(int(growth.sizes(plan)[0].learning), 1)
    passes = _views(plan) * backbones * _penalty_factor(plan)
    return 4 * width * pixels * maps * passes


def _penalty_factor(plan: Plan) -> int:
    """By how much the penalty's masked images multiply the work and the activations of a batch."""
    return 2 if plan.config.penalty else 1


def _views(plan: Plan) -> int:
    return 2 if building.learner_class(plan).augmentation == "two views" else 1
