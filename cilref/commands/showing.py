"""What commands print: the download first, then the progress of their runs, and the report."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from cilref.commands.options import Options
from cilref.config import InputError
from cilref.data import cifar
from cilref.reports import saving, terminal
from cilref.reports.blocks import Report, printable
from cilref.runs.naming import title
from cilref.runs.planning import Plan
from cilref.runs.progress import duration

BAD_INPUT = InputError, PermissionError, NotADirectoryError, FileNotFoundError, FileExistsError
SoFar = Callable[[], Report | None] | None  # gives the table of the runs that have ended
_SILENCE = 60  # seconds after which a log gets a line that says how far the runs are


def say(console: Console, text: str) -> None:
    """Names from users' files stay text, and a long path stays on one line."""
    console.print(*printable(text.split("\n")), sep="\n", soft_wrap=True)


def with_data(options: Options, console: Console) -> Options:
    """Fetch CIFAR-100 if it is wanted. A demo that didn't ask for it by name can do without."""
    if options.data in (None, "cifar100") and not cifar.on_disk():
        console.print("Downloading CIFAR-100 (169 MB). --data shapes needs no download.")
        try:
            cifar.download()
        except InputError as error:
            if options.data or options.scale != "demo":
                raise
            say(console, f"{error}\nRunning on shapes instead.")
            return replace(options, data="shapes")
    return options


def show(report: Report, console: Console, out: Path | None = None, picture: Any = None) -> None:
    """Print the report. Given a folder, save it there whole."""
    console.print("", terminal.draw_report(report))
    if out is None:
        return
    saving.save(report, out, picture)
    stem, kinds = out / report.stem, "json,csv,png" if saving.can_plot() else "json,csv"
    say(console, f"Saved the whole report as {stem}.{{{kinds}}}, and each piece in {stem}/")
    if not saving.can_plot():
        say(console, 'For PNG and PDF too, install the plots extra: pip install ".[plots]"')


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
        self._plans, self._console, self._so_far = plans, console, so_far
        self._offsets = [plan.run.events()[1] for plan in plans]
        self._work = list(work)
        self._rest = list(self._work)
        self._doing: dict[int, str] = {}  # for each run under way
        self._paces: dict[int, float] = {}  # each run's seconds for a unit of work
        self._ended: set[int] = set()
        self._at_once, self._printed = 1, time.monotonic()
        self._table = self._drawn() if console.is_terminal and plans else []
        self._live = Live(console=console, transient=True, auto_refresh=False)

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
        for i, plan in enumerate(self._plans):
            events, self._offsets[i] = plan.run.events(self._offsets[i])
            for event in events:
                self._read(i, event)
        silent = time.monotonic() - self._printed > _SILENCE
        if silent and self._doing and not self._console.is_terminal:
            self._print(self._state())

    def _read(self, i: int, event: dict[str, Any]) -> None:
        config, several = self._plans[i].config, len(self._plans) > 1
        number = f"[{i + 1}/{len(self._plans)}] " if several else ""
        step = f"step {event.get('step')}/{len(config.steps)}"
        match event["event"]:
            case "start":
                sizes = "" if several else f", steps of {'+'.join(map(str, config.steps))} classes"
                self._doing[i] = "starting"
                self._print(f"{number}{title(config)}{sizes}, on {event['device']}{self._left()}")
            case "progress":
                self._doing[i] = f"{step}, {event['doing']}"
                self._rest[i] = self._work[i] * event["rest"]
                if self._rest[i] and event["rest"] > 0.1:  # later, whole seconds are too coarse
                    self._paces[i] = event["left"] / self._rest[i]
            case "step" if not several:
                learned = f"just-learned accuracy {event['just_learned']:.2f}"
                self._print(f"  {step}: {learned}{self._left()}")
            case "note":
                self._print(f"  {number}{event['text']}")
            case "failed" | "finished":
                if several and "cause" in event:
                    self._print(f"{number}{title(config)}: failed: {event['cause']}")
                self._end(i)
        if self._console.is_terminal and self._doing and event["event"] != "epoch":
            bar = ProgressBar(sum(self._work), sum(self._work) - sum(self._rest), width=20)
            line = Columns([bar, Text(self._state())])
            self._live.update(Group(*self._table, line), refresh=True)

    def _end(self, i: int) -> None:
        self._ended.add(i)
        self._doing.pop(i, None)
        self._rest[i] = 0
        if self._console.is_terminal and len(self._ended) < len(self._plans):
            self._table = self._drawn()

    def _drawn(self) -> list[RenderableType]:
        report = self._so_far() if self._so_far else None
        return ["", terminal.draw_report(report)] if report else []

    def _state(self) -> str:
        ended = f"{len(self._ended)} of {len(self._plans)} runs have ended"
        return f"  {ended if len(self._plans) > 1 else self._doing[0]}{self._left()}"

    def _left(self) -> str:
        """At the rate measured so far. The workers share what is left, but not a single run."""
        self._at_once = max(self._at_once, len(self._doing))
        work = max(sum(self._rest) / self._at_once, *self._rest)
        return f"  ({duration(work * mean(self._paces.values()))} left)" if self._paces else ""

    def _print(self, text: str) -> None:
        self._printed = time.monotonic()
        say(self._console, text)
