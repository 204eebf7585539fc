"""What this machine can do with a command's runs: how many at once, and in how long."""

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from cilref.experiments import building, devices, estimates, runner
from cilref.reports.blocks import Report, Table
from cilref.runs.naming import model_name, other_rulings
from cilref.runs.planning import Plan
from cilref.runs.progress import duration
from cilref.splits import split_name


def jobs(plans: Sequence[Plan], asked: int | None) -> int:
    """The `--jobs` that was asked for, or as many as fill the cores or the GPUs, within memory.

    A CPU's rounding depends on its threads. So the count follows from the machine and the whole
    command, and never from what is free now or from how many runs are left.
    """
    if asked:
        return min(asked, len(plans))
    if cores() == 1 or "WORLD_SIZE" in os.environ:  # torchrun has filled the machine
        return 1

    def fitting(room: int, on: torch.device) -> int:
        return int(0.8 * room / max(estimates.memory(plan, on) for plan in plans))

    device, most = devices.device(plans[0].options.device), 1
    if device.type == "cpu":  # a few runs over share the cores, so that none idles at the end
        most = len(plans) if len(plans) < 2 * cores() else cores()
    elif device.type == "cuda":
        every = plans[0].options.device in (None, "cuda")
        gpus = range(torch.cuda.device_count()) if every else [device.index]
        room = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
        on_each = min(max(fitting(room, device), 1), 3)  # one small network cannot fill a GPU
        most = min(len(gpus) * on_each, cores())
    # The command itself holds the data too.
    return max(min(most, fitting(memory(), torch.device("cpu")) - 1, len(plans)), 1)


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
    with suppress(OSError):  # Linux's control groups, in both versions, and the groups above them
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, kind, name = line.split(":", 2)
            file, group = "memory.limit_in_bytes" if kind else "memory.max", Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no limit is written as "max"
                    limits.append(int((root / "sys/fs/cgroup" / kind / folder / file).read_text()))
    return min(limits)


def dry_run(plans: Sequence[Plan], target: str, notes: list[str], jobs: int) -> Report:
    """The runs of a table or figure, with the time that they take on this device, and the disk."""
    device = devices.opened(devices.device(plans[0].options.device))
    rows, times, space = [], [0.0], 0.0
    for number, plan in enumerate(plans, 1):
        building.check(plan, device, download=False)
        estimates.check_batch(plan, device)
        config, size, takes = plan.config, estimates.disk(plan), "done"
        if not runner.is_finished(plan):
            times.append(_seconds(plan, device, jobs))
            space, takes = space + size, duration(times[-1])
        model = model_name(config) + other_rulings(config)
        what = model, config.backbone, split_name(config.steps), config.seed
        rows.append([number, *what, takes, _bytes(size)])
    table = Table("Runs", ["#", "model", "backbone", "split", "seed", "time", "disk"], rows)
    abreast = min(jobs, torch.cuda.device_count() if device.type == "cuda" else cores())
    seconds = max(sum(times) / abreast, *times)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    total = (
        f"{len(plans)} runs, {jobs} at a time on {name}. What is missing takes about "
        f"{duration(seconds)} and {_bytes(space)} of disk. The time comes from one timed batch "
        "and one timed probe, and may be out by a factor of 2."
    )
    data, scale = plans[0].config.data, plans[0].options.scale
    return Report("dry-run", f"{target}: dry run", data, scale, [table], [*notes, total])


def _seconds(plan: Plan, device: torch.device, jobs: int) -> float:
    """With the threads that its worker will have."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads(jobs))
    try:
        return estimates.seconds_left(plan, device)
    finally:
        torch.set_num_threads(before)


def _bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
