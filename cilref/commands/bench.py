"""`bench`: each row of `workloads` in a process of its own, so that its peak memory is its own."""

import platform
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from typing import Any

import torch
from rich.console import Console

from cilref.commands import workloads
from cilref.config import InputError
from cilref.reports.report import Chart, Report, Table
from cilref.runs import setup


def run(quick: bool, only: list[str], device_name: str | None, console: Console) -> Report:
    if unknown := set(only) - set(workloads.ROWS):
        raise InputError(f"there is no row {min(unknown)!r}: use {', '.join(workloads.ROWS)}")
    device, found = setup.device(device_name), []
    if device.type == "mps":
        raise InputError("bench compares with float64, which mps lacks: use --device cpu")
    names = only or (workloads.QUICK if quick else workloads.ROWS)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            console.print(f"Timing {name}…")
            found += pool.submit(workloads.ROWS[name], device, quick).result()

    speed = [
        [r.name, *_summary(r.baseline), *_summary(r.ours), _ratio(r.baseline, r.ours), r.peak]
        for r in found
    ]
    detail = [[r.name, *r.detail] for r in found if r.detail]
    columns = ["work", "baseline ms", "± %", "ours ms", "± %", "times as fast", "peak MB"]
    blocks: list[Table | Chart] = [Table("Median times", columns, speed)]
    if detail:
        columns = ["work", "best batch", "plain GMAC", "our GMAC", "plain error", "our error"]
        title = "Multiply-adds, and mean |I − I_float64| in millionths"
        blocks.append(Table(title, columns, detail))
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    notes = [
        f"{where}, {torch.get_num_threads()} threads, torch {torch.__version__}. A large matrix "
        f"product runs at {workloads.peak_rate(device):.0f} GMAC/s.",
        "± is half the range of the repeats. Peak memory is the whole process's, before its "
        "baseline runs. The baselines are described in docs/performance.md.",
    ]
    if "eq2" in names and not any(r.baseline for r in found if r.name.startswith("Eq. 2")):
        notes.append("Eq. 2 has no baseline, since shapiq is not installed: pip install shapiq")
    return Report("bench", "Speed", "generated data", "quick" if quick else "full", blocks, notes)


def _summary(seconds: list[float]) -> list[Any]:
    if not seconds:
        return [None, None]
    return [1000 * median(seconds), round(50 * (max(seconds) - min(seconds)) / median(seconds))]


def _ratio(baseline: list[float], ours: list[float]) -> float | None:
    return median(baseline) / median(ours) if baseline else None
