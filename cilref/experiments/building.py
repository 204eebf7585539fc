"""What a plan names, made real: the data and the learner. All checks come first."""

import copy
from dataclasses import replace
from functools import cache, lru_cache
from importlib import import_module

import torch
from torch import nn

from cilref import learners
from cilref.backbones import audiovisual, pretrained
from cilref.commands.options import EXEMPLAR_FREE, LEARNERS
from cilref.config import LARGE_IMAGES, InputError
from cilref.data.arrays import Arrays
from cilref.data.ave import Ave
from cilref.data.folders import Folder
from cilref.data.importing import require
from cilref.data.sources import Source
from cilref.data.tensors import WHOLE, Limits, in_memory, streamed
from cilref.learners import Learner
from cilref.networks import resnet
from cilref.runs import own_learner
from cilref.runs.planning import Plan
from cilref.samples import Data


def check(plan: Plan, on: torch.device, download: bool = True) -> None:
    config = plan.config
    kind = learner_class(plan)
    if config.learner in ("dslda", "fetril"):
        require("factors", "sklearn")
    if isinstance(plan.source, Ave) and config.init != "scratch":
        raise InputError("--init gives a backbone for images, and AVE's clips are features")
    if download and config.backbone == "pretrained":
        pretrained.for_learner(kind, plan.options.init, config.size)
    if config.mixed_precision and on.type == "mps":
        raise InputError("--mixed-precision is for CUDA and the CPU, and not for mps")


def data(plan: Plan, on: torch.device) -> Data:
    """A quick trial on a folder, which limits its test images too, decodes only what it uses."""
    config = plan.config
    source = _with_copies(plan.source) if plan.takes_every_file else plan.source
    limits = WHOLE
    is_trial = config.trained_here and config.test_per_class and not plan.takes_every_file
    if isinstance(source, Folder) and is_trial:
        limits = config.per_class, config.test_per_class
    found = _load(source, config.classes, config.size, limits, on)
    if config.flip and _is_augmented_own_data(plan):
        note = "Training flips images left to right. If that changes their class, pass --no-flip."
        return replace(found, notes=(*found.notes, note))
    return found


def _is_augmented_own_data(plan: Plan) -> bool:
    config = plan.config
    never_trained = config.backbone == "pretrained" and config.init.endswith(":frozen")
    return isinstance(plan.source, Folder | Arrays) and config.trained_here and not never_trained


def learner_class(plan: Plan) -> type[Learner]:
    if isinstance(plan.source, Ave):
        return audiovisual.LEARNERS[plan.config.learner]
    return _learner_class(plan.options.learner, plan.code)


def learner(plan: Plan, data: Data) -> Learner:
    config = plan.config
    kind = learner_class(plan)
    if isinstance(plan.source, Ave):
        width = data.average.shape[1]
        return kind(config, audiovisual.AudioVisual(width), width)
    if config.backbone == "pretrained":
        return kind(config, *pretrained.for_learner(kind, plan.options.init, config.size))
    return kind(config, *resnet(config.backbone, config.size))


def stand_in(backbone: str) -> tuple[nn.Module, int]:
    """For estimates, with no data or download: a like backbone, and its width."""
    if backbone == "audiovisual":
        return audiovisual.AudioVisual(768), 768
    if backbone == "pretrained":
        return resnet("resnet50", LARGE_IMAGES)
    return resnet(backbone)


@lru_cache(1)
def _load(
    source: Source, classes: tuple[str, ...], size: int, limits: Limits, on: torch.device
) -> Data:
    if isinstance(source, Ave):
        return audiovisual.load(source, classes, on)
    if isinstance(source, Folder) and size >= LARGE_IMAGES:
        return streamed(source, classes, size, on, limits)
    return in_memory(source, classes, size, on, limits)


@cache
def _with_copies(source: Source) -> Source:
    lenient = copy.copy(source)
    lenient.minds_copies = False
    return lenient


@cache
def _learner_class(name: str, version: str | None) -> type[Learner]:
    with torch.random.fork_rng(devices=[]):
        if name in EXEMPLAR_FREE:  # the second study is loaded only when it is used
            found = getattr(import_module("cilref.factors.exemplar_free"), LEARNERS[name])
        elif name in LEARNERS:
            found = getattr(learners, LEARNERS[name])
        else:
            found = own_learner.load(name, version)
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise InputError(f"{name} is not a subclass of cilref.learners.Learner")
    return found
