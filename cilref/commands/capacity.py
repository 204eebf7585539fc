"""How many workers a command gets, and how many threads each has.

A CPU's results depend on its threads. So both follow from the machine and the whole command, and
never from what is free now or how many runs are left.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from cilref.runs import estimates, setup
from cilref.runs.planning import Plan

_ON_A_GPU = 3  # one small network cannot fill it
_USABLE = 0.8  # of memory


def jobs(plans: Sequence[Plan], asked: int | None) -> int:
    """The `--jobs` that was asked for, or as many as fill the cores or the GPUs, within memory."""
    if asked:
        return min(asked, len(plans))
    if cores() == 1 or "WORLD_SIZE" in os.environ:  # torchrun has filled the machine
        return 1
    name, each = plans[0].options.device, max(map(estimates.memory, plans))
    device, most = setup.device(name), 1
    if device.type == "cpu":  # a few runs over share the cores, so that none idles at the end
        most = len(plans) if len(plans) < 2 * cores() else cores()
    elif device.type == "cuda":
        gpus = range(torch.cuda.device_count()) if name in (None, "cuda") else [device.index]
        room = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
        most = min(len(gpus) * min(max(int(_USABLE * room / each), 1), _ON_A_GPU), cores())
    fitting = int(_USABLE * memory() / each) - 1  # the command itself holds the data too
    return max(min(most, fitting, len(plans)), 1)


def threads(jobs: int) -> int:
    return max(cores() // jobs, 1)


def cores() -> int:
    """torch's count follows OMP_NUM_THREADS, but not every build's follows the affinity."""
    if sys.platform == "linux":
        return min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    return torch.get_num_threads()


def memory() -> int:
    """The machine's bytes, or the limit that a container or a scheduler has set."""
    if sys.platform == "win32":
        kibibytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return 1024 * kibibytes.value
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_limits(Path("/"))])


def _limits(root: Path) -> list[int]:
    """Of this process's control groups on Linux, in both versions, and of the groups above them."""
    limits, top = [], root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, kind, name = line.split(":", 2)
            file, group = "memory.limit_in_bytes" if kind else "memory.max", Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no limit is written as "max"
                    limits.append(int((top / kind / folder / file).read_text()))
    return limits
