"""`--dry-run`: the runs of a table or figure, with estimated time on this device and disk."""

from collections.abc import Sequence

import torch

from cilref.commands import capacity
from cilref.reports.report import Report, Table, duration
from cilref.runs import estimates, experiment, rehearsal, setup
from cilref.runs.naming import model_name, other_rulings
from cilref.runs.planning import Plan
from cilref.splits import split_name

_START = 5  # seconds to import torch and load the data


def report(plans: Sequence[Plan], target: str, notes: list[str], jobs: int) -> Report:
    device, rows, times, space = setup.device(plans[0].options.device), [], [0.0], 0.0
    for number, plan in enumerate(plans, 1):
        setup.check(plan, device, download=False)
        estimates.check_batch(plan, device)
        config, size, takes = plan.config, estimates.disk(plan), "done"
        if not experiment.is_finished(plan):
            times.append(_seconds(plan, device, jobs))
            space, takes = space + size, duration(times[-1])
        model = model_name(config) + other_rulings(config)
        what = model, config.backbone, split_name(config.steps), config.seed
        rows.append([number, *what, takes, _bytes(size)])
    table = Table("Runs", ["#", "model", "backbone", "split", "seed", "time", "disk"], rows)
    name = {"cpu": "this CPU", "mps": "mps"}.get(device.type) or torch.cuda.get_device_name(device)
    abreast = min(
        jobs, capacity.cores() if device.type == "cpu" else torch.cuda.device_count() or 1
    )
    seconds = _START + max(sum(times) / abreast, *times) if space else 0
    total = (
        f"{len(plans)} runs, {jobs} at a time. What is missing takes an estimated "
        f"{duration(seconds)} on {name}, and {_bytes(space)} of disk. The time comes from a "
        "rehearsal on a few images, and may be out by a factor of 2."
    )
    data, scale = plans[0].config.data, plans[0].options.scale
    return Report("dry-run", f"{target}: dry run", data, scale, [table], [*notes, total])


def _seconds(plan: Plan, device: torch.device, jobs: int) -> float:
    """With the threads that its worker will have."""
    threads = torch.get_num_threads()
    torch.set_num_threads(capacity.threads(jobs))
    try:
        return rehearsal.seconds(plan, device)
    finally:
        torch.set_num_threads(threads)


def _bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
