"""`--dry-run`: the runs of a table or figure, with estimated time on this device and disk."""

import math
import time
from collections.abc import Sequence
from functools import cache

import torch

from cilref.commands.meter import work_left
from cilref.reports.report import Report, Table, duration
from cilref.runs import estimates, setup
from cilref.runs.naming import model_name, other_rulings
from cilref.runs.planning import Plan
from cilref.splits import split_name


def report(plans: Sequence[Plan], target: str, notes: list[str]) -> Report:
    device, rows, seconds, space = setup.device(plans[0].options.device), [], 0.0, 0.0
    for number, plan in enumerate(plans, 1):
        setup.check(plan, device, download=False)
        estimates.check_batch(plan, device)
        config, size, takes = plan.config, estimates.disk(plan), "done"
        if work := work_left(plan):
            needed = work * _pace(config.backbone, config.size, config.batch_size, device)
            seconds, space, takes = seconds + needed, space + size, duration(needed)
        model = model_name(config) + other_rulings(config)
        what = model, config.backbone, split_name(config.steps), config.seed
        rows.append([number, *what, takes, _bytes(size)])
    table = Table("Runs", ["#", "model", "backbone", "split", "seed", "time", "disk"], rows)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU"
    total = (
        f"{len(plans)} runs. What is missing takes an estimated {duration(seconds)} on {name}, and "
        f"{_bytes(space)} of disk. The time comes from a few timed batches, and is rough."
    )
    data, scale = plans[0].config.data, plans[0].options.scale
    return Report("dry-run", f"{target}: dry run", data, scale, [table], [*notes, total])


@cache
def _pace(backbone: str, size: int, batch: int, device: torch.device) -> float:
    """Seconds to train on one image."""
    model, _, shape = setup.stand_in(backbone, size)
    batch = batch if device.type == "cuda" else min(batch, max(3 * 2**15 // math.prod(shape), 2))
    x = torch.randn(batch, *shape[1:], shape[0], device=device).movedim(-1, 1)  # channels-last
    model.to(device)
    for _ in range(2):  # the first pass is a warm-up
        start = time.perf_counter()
        torch.autograd.grad(model(x).sum(), list(model.parameters()))[0].cpu()  # waits for a GPU
    return (time.perf_counter() - start) / len(x)


def _bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
