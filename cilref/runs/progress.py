"""A running run's events: what it is doing, the time left, and whether it is asked to stop."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from cilref.runs.store import Run

Listener = Callable[[dict[str, Any]], None]
_REPORT_EVERY = 1.0  # seconds


class Progress:
    """Work is counted in any one unit. The time left comes from the rate measured so far.

    In an event, `done` is the share of the whole run, with the `earlier` work of a resumed one.
    The other three are about what there was to do when this attempt began: `rest` is the share of
    it that remains, `takes` is the seconds for all of it, and `left` is their product.
    """

    def __init__(
        self,
        run: Run,
        training: float,
        measuring: float,
        listen: Listener | None = None,
        earlier: float = 0,
    ) -> None:
        self._run = run
        self._listen = listen
        self._earlier = earlier
        self._measuring = measuring
        self._total = training + measuring or 1.0
        self._timed = 0.0  # the work that has been done since `_began`
        self._skipped = 0.0
        self._began = time.monotonic()
        self._reported = self._began

    def log(self, event: str, **fields: Any) -> None:
        record = self._run.log(event, **fields)
        if self._listen:
            self._listen(record)

    def skip(self, work: float) -> None:
        """Count work that says nothing of the rate, such as what an earlier attempt did."""
        self._skipped += work
        if not self._timed:
            self._began = time.monotonic()

    def advance(self, work: float, step: int, doing: str) -> None:
        if self._run.stop_requested():
            raise KeyboardInterrupt
        self._timed += work
        now = time.monotonic()
        if not self._timed or now - self._reported < _REPORT_EVERY:
            return
        self._reported = now
        pace = (now - self._began) / self._timed  # seconds for a unit of work
        rest = max(self._total - self._timed - self._skipped, 0)
        self.log(
            "progress",
            step=step,
            doing=doing,
            done=round(1 - rest / (self._earlier + self._total), 4),
            rest=round(rest / self._total, 4),
            takes=round(self._total * pace, 2),
            left=round(rest * pace),
        )

    def measured(self, share: float, step: int, fresh: bool) -> None:
        """This share of the measuring is done: just now if `fresh`, or else earlier."""
        if fresh:
            self.advance(share * self._measuring, step, "measuring")
        else:
            self.skip(share * self._measuring)


def time_left(seconds: Iterable[float], workers: int) -> float:
    """For runs that each need this many more seconds. Workers share the runs, but not one run."""
    each = list(seconds)
    return max([sum(each) / workers, *each])


def duration(seconds: float) -> str:
    if seconds >= 2 * 86400:
        return f"{seconds / 86400:.1f} days"
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s"


@dataclass(frozen=True)
class Costs:
    """The work of a run, as `estimates.costs` counts it."""

    images: list[int]  # that `fit` sees at each step
    training: list[float]  # the work of learning and scoring each step; 0 if that is done
    measuring: float
    earlier: float  # the work of the steps that are done
