"""Choosing and opening a device, with a remedy for each way in which a card can fail."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from cilref.config import InputError
from cilref.enumeration.failures import is_out_of_memory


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
    return _card(name, local_rank)


def _card(name: str, local_rank: int) -> torch.device:
    cuda = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if not cuda:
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
        raise _explained(error, index) from error


def _explained(error: RuntimeError, index: int) -> InputError:
    """torch's error about this card, in words that name the remedy."""
    said = str(error).partition("\n")[0]
    other = "choose another card with --device cuda:N, or pass --device cpu"
    if is_out_of_memory(error):
        return CardTaken(
            f"cuda:{index} is out of memory before any work has begun. nvidia-smi lists the "
            f"programs that fill it. Wait for them to end, {other}"
        )
    if "busy or unavailable" in said:
        return CardTaken(
            f"cuda:{index} is busy: it admits one process at a time, and another has it. Wait "
            f"for that one to end, {other}"
        )
    if "no kernel image" in said or "invalid device function" in said:
        return InputError(
            f"this build of torch has no kernels for {torch.cuda.get_device_name(index)}. "
            "Install one that supports this card (https://pytorch.org), or pass --device cpu"
        )
    if re.search("driver|forward compatibility|unsupported toolchain", said, re.IGNORECASE):
        return InputError(
            "the NVIDIA driver is missing, or too old for this build of torch. Update the "
            f"driver, or pass --device cpu. torch says: {said}"
        )
    return InputError(
        f"torch cannot compute on cuda:{index}: {said}. Check the card with nvidia-smi, {other}"
    )
