"""Progress at the command line, drawn from the events of the run in hand."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from cilref.reports.report import duration
from cilref.runs import estimates, experiment
from cilref.runs.naming import title
from cilref.runs.planning import Plan


def work_left(plan: Plan) -> float:
    """In the units of `estimates`."""
    if experiment.is_finished(plan):
        return 0.0
    return estimates.work(plan)


class Meter:
    """A bar for all the runs in a terminal, and a line for each finished step anywhere."""

    def __init__(self, plans: Sequence[Plan], work: Iterable[float], console: Console) -> None:
        self._plans, self._console = plans, console
        self._work = dict(zip((plan.run for plan in plans), work, strict=True))
        self._total = sum(self._work.values())
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(20),
            TaskProgressColumn(),
            TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=self._total or 1, left="")
        self._paces: dict[str, float] = {}  # seconds for a unit of work, by backbone
        self._pace, self._left, self._printed = 0.0, "", time.monotonic()

    def __enter__(self) -> "Meter":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def begin(self, plan: Plan, pending: Sequence[Plan]) -> None:
        self._plan, self._later = plan, defaultdict[str, float](float)
        for other in (other for other in pending if other is not plan):
            self._later[other.config.backbone] += self._work[other.run]
        self._place = f"[{self._plans.index(plan) + 1}/{len(self._plans)}]"

    def listen(self, event: dict[str, Any]) -> None:
        config, kind = self._plan.config, event["event"]
        step = f"step {event.get('step')}/{len(config.steps)}"
        if kind == "start":
            sizes = "+".join(map(str, config.steps))
            self._console.print(f"{self._place} {title(config)}, steps of {sizes} classes")
        elif kind == "progress":
            self._advance(f"{step}, {event['doing']}", event["done"], event["left"])
        elif kind == "step":
            self._print(f"{step}: just-learned accuracy {event['just_learned']:.2f}")
        elif kind == "note":
            self._print(event["text"])

    def _advance(self, doing: str, done: float, seconds_left: float) -> None:
        """Runs to come go at their backbone's latest pace, and are shared among the workers."""
        rest = self._work[self._plan.run] * (1 - done)
        if rest and done < 0.9:  # nearer its end, the rounded seconds say little of the pace
            self._paces[self._plan.config.backbone] = self._pace = seconds_left / rest
        later = sum(work * self._paces.get(name, self._pace) for name, work in self._later.items())
        later /= int(os.environ.get("WORLD_SIZE", 1))
        self._left = f"{duration(seconds_left + later)} left"
        text, completed = f"{self._place} {doing}", self._total - rest - sum(self._later.values())
        self._bar.update(self._task, description=text, completed=completed, left=self._left)
        if not self._console.is_terminal and time.monotonic() - self._printed > 60:
            self._print(doing)

    def _print(self, text: str) -> None:
        self._printed = time.monotonic()
        self._console.print(f"  {text}  ({self._left})" if self._left else f"  {text}")
