"""Many runs, with progress. Under torchrun, each worker takes the next run whose lock is free."""

import os
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from cilref import _ave, _estimates, _setup, experiment
from cilref._plans import Plan, model_name, title
from cilref._report import Report, Table, duration
from cilref.config import BACKBONES, RunError
from cilref.networks import _resnet
from cilref.splits import split_name
from cilref.store import _Busy


def is_first_worker() -> bool:
    return os.environ.get("RANK", "0") == "0"


def run_all(plans: Sequence[Plan], console: Console, alone: bool = False) -> None:
    """Run what is missing. In a grid, a run that fails is marked and the others go on."""
    device = _setup.device(plans[0].options.device, int(os.environ.get("LOCAL_RANK", 0)))
    for plan in plans:
        _setup.check(plan, device)
    console.print(f"Loading {plans[0].config.data}…")
    for plan in plans:
        plan.run.check(plan.config, _setup.data(plan, device).fingerprint)

    with Meter(plans, console) as meter:
        pending = list(plans)
        for patience in [2] if alone else [0.2, -1]:  # take the free runs, then wait for the rest
            for plan in list(pending):
                meter.begin(plan, pending)
                try:
                    experiment._run(plan, _setup.data(plan, device), meter.listen, patience)
                except _Busy:
                    if alone:
                        raise
                    console.print(f"{title(plan.config)}: another process has it")
                    continue
                except RunError as error:
                    if alone:
                        raise
                    console.print(f"{title(plan.config)}: failed: {error}", style="red")
                pending.remove(plan)


def dry_run(plans: Sequence[Plan], target: str) -> Report:
    device = _setup.device(plans[0].options.device)

    @cache
    def pace(backbone: str, size: int, batch: int) -> float:
        batch = batch if device.type == "cuda" else min(batch, max(2**15 // size**2, 2))
        if backbone not in BACKBONES:
            clips = torch.randn(min(batch, 8), 1569, 768, device=device)
            return _estimates.seconds_per_image(_ave.AudioVisual(768).to(device), clips)
        x = torch.randn(batch, size, size, 3, device=device).permute(0, 3, 1, 2)
        return _estimates.seconds_per_image(_resnet(backbone, size)[0].to(device), x)

    rows: list[list[Any]] = []
    seconds = space = 0.0
    for number, plan in enumerate(plans, 1):
        _setup.check(plan, device)
        c, size = plan.config, _estimates.disk(plan)
        needs = _work(plan) and _work(plan) * pace(c.backbone, c.size, c.batch_size)
        seconds, space = seconds + needs, space + size * bool(needs)
        cost = [duration(needs) if needs else "done", _bytes(size)]
        rows.append([number, model_name(c), c.backbone, split_name(c.steps), c.seed, *cost])
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU"
    table = Table("Runs", ["#", "model", "backbone", "split", "seed", "time", "disk"], rows)
    total = (
        f"{len(plans)} runs. What is missing takes an estimated {duration(seconds)} on {name}, and "
        f"{_bytes(space)} of disk. The time comes from a few timed batches, and is rough."
    )
    return Report(
        "dry-run",
        f"{target}: dry run",
        plans[0].config.data,
        plans[0].options.scale,
        [table],
        [total],
    )


class Meter:
    """A bar for the whole grid in a terminal, and a line for each finished step anywhere."""

    def __init__(self, plans: Sequence[Plan], console: Console) -> None:
        self._plans, self._console = plans, console
        self._work = {plan.run: _work(plan) for plan in plans}
        text, left = (
            TextColumn(f"{{task.{f}}}", markup=False) for f in ("description", "fields[left]")
        )
        columns = text, BarColumn(20), TaskProgressColumn(), left
        self._bar = Progress(
            *columns,
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=sum(self._work.values()) or 1, left="")
        self._pace, self._left, self._printed = 0.0, "", time.monotonic()

    def __enter__(self) -> "Meter":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def begin(self, plan: Plan, pending: Sequence[Plan]) -> None:
        self._plan, self._later = plan, sum(self._work[p.run] for p in pending if p is not plan)
        self._place = f"[{self._plans.index(plan) + 1}/{len(self._plans)}]"

    def listen(self, event: dict[str, Any]) -> None:
        plan, kind = self._plan, event["event"]
        step = f"step {event.get('step')}/{len(plan.config.steps)}"
        if kind == "start":
            sizes = "+".join(map(str, plan.config.steps))
            self._console.print(f"{self._place} {title(plan.config)}, steps of {sizes} classes")
        elif kind == "progress":
            rest = self._work[plan.run] * (1 - event["done"])
            if rest > 0.02 * self._work[plan.run]:
                self._pace = event["left"] / rest
            later = self._later * self._pace / int(os.environ.get("WORLD_SIZE", 1))
            self._left = f"{duration(event['left'] + later)} left"
            doing, done = f"{step}, {event['doing']}", sum(self._work.values()) - rest - self._later
            self._bar.update(
                self._task, description=f"{self._place} {doing}", completed=done, left=self._left
            )
            if not self._console.is_terminal and time.monotonic() - self._printed > 60:
                self._print(doing)
        elif kind == "step":
            self._print(f"{step}: just-learned accuracy {event['just_learned']:.2f}")
        elif kind == "note":
            self._print(event["text"])

    def _print(self, text: str) -> None:
        self._printed = time.monotonic()
        self._console.print(f"  {text}" + f"  ({self._left})" * bool(self._left))


def _work(plan: Plan) -> float:
    finished = experiment._is_finished(plan)
    return 0.0 if finished else _estimates.work(plan, _setup.learner_class(plan))


def _bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
