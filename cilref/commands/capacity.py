"""How many of a command's runs this machine can do at once."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from cilref.experiments import devices, estimates
from cilref.runs.planning import Plan


def jobs(plans: Sequence[Plan], asked: int | None) -> int:
    """The `--jobs` that was asked for, or as many as fill the cores or the GPUs, within memory.

    A CPU's rounding depends on its threads. So the count follows from the machine and the whole
    command, and never from what is free now or from how many runs are left.
    """
    if asked:
        return min(asked, len(plans))
    if cores() == 1 or "WORLD_SIZE" in os.environ:  # torchrun has filled the machine
        return 1
    device = devices.device(plans[0].options.device)
    most = 1
    if device.type == "cpu":  # a few runs over share the cores, so that none idles at the end
        most = len(plans) if len(plans) < 2 * cores() else cores()
    elif device.type == "cuda":
        most = min(_filling_the_gpus(plans, device), cores())
    # The command itself holds the data too, so it counts as a worker.
    within_memory = _fitting(plans, memory(), torch.device("cpu")) - 1
    return max(min(most, within_memory, len(plans)), 1)


def _filling_the_gpus(plans: Sequence[Plan], device: torch.device) -> int:
    uses_every_gpu = plans[0].options.device in (None, "cuda")
    gpus = range(torch.cuda.device_count()) if uses_every_gpu else [device.index]
    room = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
    on_each = min(max(_fitting(plans, room, device), 1), 3)  # one small network cannot fill a GPU
    return len(gpus) * on_each


def _fitting(plans: Sequence[Plan], room: int, device: torch.device) -> int:
    """How many workers fit in four fifths of this many bytes."""
    largest = max(estimates.memory(plan, device) for plan in plans)
    return int(0.8 * room / largest)


def threads(jobs: int) -> int:
    return max(cores() // jobs, 1)


def cores() -> int:
    """torch's count follows OMP_NUM_THREADS, but not every build's follows the affinity."""
    if sys.platform == "linux":
        return min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    return torch.get_num_threads()


def memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or the limit that a container or a scheduler has set."""
    if sys.platform == "win32":
        kibibytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return 1024 * kibibytes.value
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # no limit is written as "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Those of this process's control groups on Linux, and of the groups above them."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controller, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controller else "memory.max"  # version 1, or 2
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controller / folder / file
