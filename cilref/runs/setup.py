"""What a plan names, made real: the device, the data and the learner. All checks come first."""

import re
from functools import cache, lru_cache

import torch
from torch import nn

from cilref import learners
from cilref.config import EXEMPLAR_FREE, LARGE_IMAGES, LEARNERS, InputError
from cilref.data.ave_files import Ave
from cilref.data.folders import Folder
from cilref.data.sources import Source
from cilref.data.tensors import Data, in_memory
from cilref.extensions import ave, exemplar_free, pretrained
from cilref.extensions.settings import Init
from cilref.files import require
from cilref.learners import Learner
from cilref.networks import resnet
from cilref.runs import own_learner
from cilref.runs.planning import Plan


def device(name: str | None, local_rank: int = 0) -> torch.device:
    """Each worker of torchrun takes the GPU of its local rank."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps: torch finds no Apple GPU here")
    if name in ("cpu", "mps"):
        return torch.device(name)
    if not (cuda := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise InputError(f"--device is cpu, cuda, cuda:N or mps, not {name!r}")
    count = torch.cuda.device_count()
    index = int(cuda[1]) if cuda[1] else local_rank % max(count, 1)
    if index >= count:
        raise InputError(f"--device {name}: torch finds {count} CUDA devices here")
    torch.cuda.set_device(index)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return torch.device("cuda", index)


def check(plan: Plan, on: torch.device, download: bool = True) -> None:
    config = plan.config
    learner_class(plan)
    if config.learner in ("dslda", "fetril"):
        require("sklearn")
    if download and config.backbone == "pretrained":
        _pretrained(plan)
    if config.mixed_precision and on.type != "cuda":
        raise InputError("--mixed-precision needs a CUDA GPU")


def data(plan: Plan, on: torch.device) -> Data:
    return _load(plan.source, plan.config.classes, plan.config.size, on)


def learner_class(plan: Plan) -> type[Learner]:
    if isinstance(plan.source, Ave):
        return ave.LEARNERS[plan.config.learner]
    return _learner_class(plan.options.learner, plan.config.source)


def learner(plan: Plan, data: Data, download: bool = True) -> Learner:
    config, kind = plan.config, learner_class(plan)
    if isinstance(plan.source, Ave):
        return kind(config, ave.AudioVisual(width := data.average.shape[1]), width)
    if config.backbone == "pretrained":
        return kind(config, *(_pretrained(plan) if download else stand_in(config.backbone)))
    return kind(config, *resnet(config.backbone, config.size))


def stand_in(backbone: str) -> tuple[nn.Module, int]:
    """For estimates, with no data or download: a like backbone, and its width."""
    if backbone == "audiovisual":
        return ave.AudioVisual(768), 768
    return resnet("resnet50", LARGE_IMAGES) if backbone == "pretrained" else resnet(backbone)


def _pretrained(plan: Plan) -> tuple[nn.Sequential, int]:
    return pretrained.backbone(Init.parse(plan.options.init).source, plan.config.size)


@lru_cache(1)
def _load(source: Source, classes: tuple[str, ...], size: int, on: torch.device) -> Data:
    if isinstance(source, Ave):
        return ave.load(source, classes, on)
    if isinstance(source, Folder) and size >= LARGE_IMAGES:
        from cilref.data.streaming import streamed  # torchvision takes seconds to import

        return streamed(source, classes, size, on)
    return in_memory(source, classes, size, on)


@cache
def _learner_class(name: str, version: str | None) -> type[Learner]:
    with torch.random.fork_rng(devices=[]):
        module = exemplar_free if name in EXEMPLAR_FREE else learners
        found = (
            getattr(module, LEARNERS[name]) if name in LEARNERS else own_learner.load(name, version)
        )
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise InputError(f"{name} is not a subclass of cilref.learners.Learner")
    return found
