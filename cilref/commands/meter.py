"""The progress of a command's runs, as lines of text and, on a terminal, as a live bar."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean

from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from cilref.commands.showing import say
from cilref.reports import terminal
from cilref.reports.blocks import Report
from cilref.runs.events import Event
from cilref.runs.naming import title
from cilref.runs.planning import Plan
from cilref.runs.progress import duration, time_left

SoFar = Callable[[], Report | None] | None  # gives the table of the runs that have ended
_SILENCE = 60  # seconds after which a log gets a line that says how far the runs are


@dataclass
class _Followed:
    """What is known of one run."""

    plan: Plan
    label: str  # such as "[2/5] ", or nothing if it is the only run
    work: float
    offset: int  # up to which its events have been read
    rest: float = 1  # the share of its work that remains
    pace: float | None = None  # its seconds for a unit of work, as it has measured them
    doing: str = ""  # while it is under way
    has_ended: bool = False


class Meter:
    """Follows runs by their event files, whichever process writes them. Call `look` often.

    It prints a line as each run starts, and for a single run a line after each step. A terminal
    also gets a live bar under the table so far.
    """

    def __init__(
        self,
        plans: Sequence[Plan],
        console: Console,
        work: Iterable[float] = (1,),
        so_far: SoFar = None,
    ) -> None:
        self._console = console
        self._so_far = so_far
        self._has_several = len(plans) > 1
        self._runs: list[_Followed] = []
        for number, (plan, amount) in enumerate(zip(plans, work, strict=True), 1):
            label = f"[{number}/{len(plans)}] " if self._has_several else ""
            _, offset = plan.run.events()
            self._runs.append(_Followed(plan, label, amount, offset))
        self._workers = 1  # the most runs that have been under way at once
        self._printed_at = time.monotonic()
        self._table: list[RenderableType] = []
        self._live = Live(console=console, transient=True, auto_refresh=False)
        self._update_table()

    def __enter__(self) -> "Meter":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.look()
        finally:
            self._live.stop()

    def look(self, *_: object) -> None:
        for run in self._runs:
            events, run.offset = run.plan.run.events(run.offset)
            for event in events:
                self._read(run, event)
                if event["event"] != "epoch":
                    self._update_bar()
        is_silent = time.monotonic() - self._printed_at > _SILENCE
        if is_silent and self._under_way() and not self._console.is_terminal:
            self._print(self._state())

    def _read(self, run: _Followed, event: Event) -> None:
        step = f"step {event.get('step')}/{len(run.plan.config.steps)}"
        match event["event"]:
            case "start":
                self._start(run, event["device"])
            case "progress":
                run.doing = f"{step}, {event['doing']}"
                run.rest = event["rest"]
                if run.work:
                    run.pace = event["takes"] / run.work
            case "step" if not self._has_several:
                learned = f"just-learned accuracy {event['just_learned']:.2f}"
                self._print(f"  {step}: {learned}{self._left()}")
            case "note":
                self._print(f"  {run.label}{event['text']}")
            case "failed" | "finished":
                self._end(run, event.get("cause"))

    def _start(self, run: _Followed, device: str) -> None:
        run.doing = "starting"
        config = run.plan.config
        line = f"{run.label}{title(config)}"
        if not self._has_several:
            line += f", steps of {'+'.join(map(str, config.steps))} classes"
        self._print(f"{line}, on {device}{self._left()}")

    def _end(self, run: _Followed, failure: str | None) -> None:
        if failure and self._has_several:  # a single run's failure is the command's own error
            self._print(f"{run.label}{title(run.plan.config)}: failed: {failure}")
        run.has_ended = True
        run.doing = ""
        run.rest = 0
        self._update_table()

    def _update_table(self) -> None:
        """After the last run there is no need, since the report follows."""
        all_have_ended = all(run.has_ended for run in self._runs)
        if self._so_far and self._console.is_terminal and not all_have_ended:
            report = self._so_far()
            self._table = ["", terminal.draw_report(report)] if report else []

    def _update_bar(self) -> None:
        if self._console.is_terminal and self._under_way():
            total = sum(run.work for run in self._runs)
            done = sum(run.work * (1 - run.rest) for run in self._runs)
            line = Columns([ProgressBar(total, done, width=20), Text(self._state())])
            self._live.update(Group(*self._table, line), refresh=True)

    def _under_way(self) -> list[_Followed]:
        return [run for run in self._runs if run.doing]

    def _state(self) -> str:
        if not self._has_several:
            return f"  {self._runs[0].doing}{self._left()}"
        ended = [run for run in self._runs if run.has_ended]
        return f"  {len(ended)} of {len(self._runs)} runs have ended{self._left()}"

    def _left(self) -> str:
        """The time left at the mean pace of the runs so far, or nothing until one has a pace."""
        self._workers = max(self._workers, len(self._under_way()))
        paces = [run.pace for run in self._runs if run.pace is not None]
        if not paces:
            return ""
        pace = mean(paces)
        seconds = [pace * run.work * run.rest for run in self._runs]
        return f"  ({duration(time_left(seconds, self._workers))} left)"

    def _print(self, text: str) -> None:
        self._printed_at = time.monotonic()
        say(self._console, text)
