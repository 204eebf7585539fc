"""Progress at the command line, drawn from the events of the runs in hand."""

import os
import time
from collections.abc import Iterable, Sequence
from threading import Lock
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from cilref.reports.report import duration
from cilref.runs import estimates, experiment
from cilref.runs.naming import title
from cilref.runs.planning import Plan
from cilref.runs.store import Run


def work_left(plan: Plan) -> float:
    """In the units of `estimates`."""
    if experiment.is_finished(plan):
        return 0.0
    return estimates.work(plan)


class Meter:
    """A bar for all the runs in a terminal, and a line for each finished step anywhere."""

    def __init__(
        self, plans: Sequence[Plan], work: Iterable[float], console: Console, jobs: int = 1
    ) -> None:
        self._plans, self._console, self._jobs = plans, console, jobs
        self._work = dict(zip((plan.run for plan in plans), work, strict=True))
        self._rest, self._total = dict(self._work), sum(self._work.values())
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
        self._seconds: dict[Run, float] = {}  # left, for each run in hand
        self._paces: dict[str, float] = {}  # seconds for a unit of work, by backbone
        self._pace, self._left, self._printed = 0.0, "", time.monotonic()
        self._lock = Lock()  # each worker's events come on a thread of their own

    def __enter__(self) -> "Meter":
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def listen(self, plan: Plan, event: dict[str, Any]) -> None:
        config, kind = plan.config, event["event"]
        step = f"step {event.get('step')}/{len(config.steps)}"
        with self._lock:
            if kind == "start":
                sizes = "+".join(map(str, config.steps))
                text = f"{title(config)}, steps of {sizes} classes"
                self._console.print(f"{self._place(plan)} {text}")
            elif kind == "progress":
                self._advance(plan, f"{step}, {event['doing']}", event["done"], event["left"])
            elif kind == "step":
                self._print(plan, f"{step}: just-learned accuracy {event['just_learned']:.2f}")
            elif kind == "note":
                self._print(plan, event["text"])

    def end(self, plan: Plan) -> None:
        """The run is over, or another process has it."""
        with self._lock:
            self._rest[plan.run] = 0
            self._seconds.pop(plan.run, None)

    def _advance(self, plan: Plan, doing: str, done: float, seconds_left: float) -> None:
        rest = self._rest[plan.run] = self._work[plan.run] * (1 - done)
        if rest and done < 0.9:  # nearer its end, the rounded seconds say little of the pace
            self._paces[plan.config.backbone] = self._pace = seconds_left / rest
        self._seconds[plan.run] = seconds_left
        self._left = f"{duration(self._seconds_left())} left"
        text = f"{self._place(plan)} {doing}"
        if self._jobs > 1:
            text = f"{len(self._seconds)} of {len(self._plans)} runs under way"
        completed = self._total - sum(self._rest.values())
        self._bar.update(self._task, description=text, completed=completed, left=self._left)
        if not self._console.is_terminal and time.monotonic() - self._printed > 60:
            self._print(plan, doing)

    def _seconds_left(self) -> float:
        """Runs to come go at their backbone's latest pace, and are shared among the workers."""
        later = sum(
            self._rest[plan.run] * self._paces.get(plan.config.backbone, self._pace)
            for plan in self._plans
            if plan.run not in self._seconds
        )
        ours = sum(self._seconds.values()) + later / int(os.environ.get("WORLD_SIZE", 1))
        return max(ours / self._jobs, *self._seconds.values())

    def _place(self, plan: Plan) -> str:
        return f"[{self._plans.index(plan) + 1}/{len(self._plans)}]"

    def _print(self, plan: Plan, text: str) -> None:
        self._printed = time.monotonic()
        if self._jobs > 1:
            text = f"{self._place(plan)} {text}"
        self._console.print(f"  {text}  ({self._left})" if self._left else f"  {text}")
