"""What a plan names, made real: the device, the data and the learner. All checks come first."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, lru_cache

import torch
from torch import nn

from cilref import learners
from cilref.config import EXEMPLAR_FREE, LARGE_IMAGES, LEARNERS, InputError
from cilref.data.arrays import Arrays, Ave
from cilref.data.files import require
from cilref.data.folders import Folder
from cilref.data.sources import Source
from cilref.data.tensors import WHOLE, Data, Limits, in_memory, streamed
from cilref.enumeration.failures import is_out_of_memory
from cilref.extensions import ave, exemplar_free, initial, pretrained
from cilref.learners import Learner
from cilref.networks import resnet
from cilref.runs import own_learner
from cilref.runs.planning import Plan


class CardTaken(InputError):
    """Another process has the card to itself, or has filled it."""


def device(name: str | None, local_rank: int = 0) -> torch.device:
    """The device of this name. Each worker takes the GPU of its local rank.

    It does not open the card, since a card in exclusive-process mode admits only one process.
    """
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps: torch finds no Apple GPU here")
    if name in ("cpu", "mps"):
        return torch.device(name)
    if not (cuda := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise InputError(f"--device is cpu, cuda, cuda:N or mps, not {name!r}")
    count = torch.cuda.device_count()
    if not (count or torch.version.cuda or torch.version.hip):
        raise InputError(
            f"--device {name}: this build of torch is for the CPU only. https://pytorch.org has "
            "builds for CUDA"
        )
    index = int(cuda[1]) if cuda[1] else local_rank % max(count, 1)
    if index >= count:
        raise InputError(f"--device {name}: torch finds {count} CUDA devices here")
    with _explaining_failures(index):
        torch.cuda.get_device_properties(index)  # this starts the driver
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    return torch.device("cuda", index)


def opened(on: torch.device) -> torch.device:
    """The device, ready for this process to compute on. A card becomes the current one."""
    if on.type == "cuda":
        with _explaining_failures(on.index):
            torch.cuda.set_device(on.index)
            torch.ones(1, device=on).add(1).item()
    return on


@contextmanager
def borrowing(name: str | None) -> Iterator[None]:
    """For a user's own process: afterwards, undo what `device` and `opened` have set."""
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        on = device(name)
        if on.type == "cuda" and torch.cuda.current_device() != on.index:
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield


@contextmanager
def _explaining_failures(index: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        said = str(error).partition("\n")[0]
        other = "choose another card with --device cuda:N, or pass --device cpu"
        if is_out_of_memory(error):
            raise CardTaken(
                f"cuda:{index} is out of memory before any work has begun. nvidia-smi lists the "
                f"programs that fill it. Wait for them to end, {other}"
            ) from error
        if "busy or unavailable" in said:
            raise CardTaken(
                f"cuda:{index} is busy: it admits one process at a time, and another has it. Wait "
                f"for that one to end, {other}"
            ) from error
        if "no kernel image" in said or "invalid device function" in said:
            raise InputError(
                f"this build of torch has no kernels for {torch.cuda.get_device_name(index)}. "
                "Install one that supports this card (https://pytorch.org), or pass --device cpu"
            ) from error
        if re.search("driver|forward compatibility|unsupported toolchain", said, re.IGNORECASE):
            raise InputError(
                "the NVIDIA driver is missing, or too old for this build of torch. Update the "
                f"driver, or pass --device cpu. torch says: {said}"
            ) from error
        raise InputError(
            f"torch cannot compute on cuda:{index}: {said}. Check the card with nvidia-smi, {other}"
        ) from error


def check(plan: Plan, on: torch.device, download: bool = True) -> None:
    config, kind = plan.config, learner_class(plan)
    if config.learner in ("dslda", "fetril"):
        require("factors", "sklearn")
    if isinstance(plan.source, Ave) and config.init != "scratch":
        raise InputError("--init gives a backbone for images, and AVE's clips are features")
    if download and config.backbone == "pretrained":
        pretrained.for_learner(kind, plan.options.init, config.size)
    if config.mixed_precision and on.type == "mps":
        raise InputError("--mixed-precision is for CUDA and the CPU, and not for mps")


def data(plan: Plan, on: torch.device) -> Data:
    """Of a folder, only the files that the run uses are decoded."""
    config, source = plan.config, plan.source
    limits = WHOLE
    if isinstance(source, Folder) and config.trained_here:
        limits = config.per_class, config.test_per_class
    try:
        found = _load(source, config.classes, config.size, limits, on)
    except InputError:
        if earlier := _data_of_earlier_release(plan, on):
            return earlier
        raise
    if not _began_on(found, plan):
        found = _data_of_earlier_release(plan, on) or found
    if config.flip and _is_augmented_own_data(plan):
        note = "Training flips images left to right. If that changes their class, pass --no-flip."
        return replace(found, notes=(*found.notes, note))
    return found


def _is_augmented_own_data(plan: Plan) -> bool:
    config = plan.config
    never_trained = config.backbone == "pretrained" and initial.is_frozen(config)
    return isinstance(plan.source, Folder | Arrays) and config.trained_here and not never_trained


def _data_of_earlier_release(plan: Plan, on: torch.device) -> Data | None:
    """Earlier releases read every file and looked for no copies. Their runs go on that way."""
    if not plan.run.has_begun():
        return None
    found = _load_as_earlier(plan.source, plan.config.classes, plan.config.size, on)
    return found if _began_on(found, plan) else None


def _began_on(data: Data, plan: Plan) -> bool:
    fingerprints = data.fingerprint, data.fingerprint.split()[0]  # older ones have one word
    return plan.run.has_begun() and plan.run.saved().fingerprint in fingerprints


def learner_class(plan: Plan) -> type[Learner]:
    if isinstance(plan.source, Ave):
        return ave.LEARNERS[plan.config.learner]
    code = (plan.config.source or "").partition("+")[0]  # a digest of weights may follow it
    return _learner_class(plan.options.learner, code)


def learner(plan: Plan, data: Data) -> Learner:
    config, kind = plan.config, learner_class(plan)
    if isinstance(plan.source, Ave):
        return kind(config, ave.AudioVisual(width := data.average.shape[1]), width)
    if config.backbone == "pretrained":
        return kind(config, *pretrained.for_learner(kind, plan.options.init, config.size))
    return kind(config, *resnet(config.backbone, config.size))


def stand_in(backbone: str) -> tuple[nn.Module, int]:
    """For estimates, with no data or download: a like backbone, and its width."""
    if backbone == "audiovisual":
        return ave.AudioVisual(768), 768
    return resnet("resnet50", LARGE_IMAGES) if backbone == "pretrained" else resnet(backbone)


@lru_cache(1)
def _load(
    source: Source, classes: tuple[str, ...], size: int, limits: Limits, on: torch.device
) -> Data:
    if isinstance(source, Ave):
        return ave.load(source, classes, on)
    if isinstance(source, Folder) and size >= LARGE_IMAGES:
        return streamed(source, classes, size, on, limits)
    return in_memory(source, classes, size, on, limits)


@lru_cache(1)
def _load_as_earlier(source: Source, classes: tuple[str, ...], size: int, on: torch.device) -> Data:
    source = copy.copy(source)
    source.minds_copies = False
    return _load.__wrapped__(source, classes, size, WHOLE, on)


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
