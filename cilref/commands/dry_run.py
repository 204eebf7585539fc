"""`--dry-run`: a command's runs, with the time that they take on this device, and the disk."""

from collections.abc import Sequence

import torch

from cilref.commands import capacity
from cilref.experiments import building, devices, estimates, runner
from cilref.reports.blocks import Report, Table
from cilref.runs.naming import model_name, other_rulings
from cilref.runs.planning import Plan
from cilref.runs.progress import duration, time_left
from cilref.splits import split_name

_COLUMNS = ["#", "model", "backbone", "split", "seed", "time", "disk"]


def report(plans: Sequence[Plan], target: str, notes: list[str], jobs: int) -> Report:
    first = plans[0]
    device = devices.opened(devices.device(first.options.device))
    rows = []
    missing_seconds = []
    missing_bytes = 0.0
    for number, plan in enumerate(plans, 1):
        building.check(plan, device, download=False)
        estimates.check_batch(plan, device)
        size = estimates.disk(plan)
        takes = "done"
        if not runner.is_finished(plan):
            missing_seconds.append(_seconds(plan, device, jobs))
            missing_bytes += size
            takes = duration(missing_seconds[-1])
        config = plan.config
        model = model_name(config) + other_rulings(config)
        split = split_name(config.steps)
        rows.append([number, model, config.backbone, split, config.seed, takes, _bytes(size)])
    table = Table("Runs", _COLUMNS, rows)
    notes = [*notes, _total(len(plans), missing_seconds, missing_bytes, jobs, device)]
    title = f"{target}: dry run"
    return Report("dry-run", title, first.config.data, first.options.scale, [table], notes)


def _total(runs: int, seconds: list[float], size: float, jobs: int, device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        processors = torch.cuda.device_count()
    else:
        name = device.type
        processors = capacity.cores()
    takes = duration(time_left(seconds, workers=min(jobs, processors)))
    return (
        f"{runs} runs, {jobs} at a time on {name}. What is missing takes about {takes} and "
        f"{_bytes(size)} of disk. The time comes from one timed batch and one timed probe, and "
        "may be out by a factor of 2."
    )


def _seconds(plan: Plan, device: torch.device, jobs: int) -> float:
    """With the threads that its worker will have."""
    before = torch.get_num_threads()
    torch.set_num_threads(capacity.threads(jobs))
    try:
        return estimates.seconds_left(plan, device)
    finally:
        torch.set_num_threads(before)


def _bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
