"""A running run's events: what it is doing, the time left, and whether it is asked to stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cilref.runs.store import Run

Listener = Callable[[dict[str, Any]], None]
_REPORT_EVERY = 1.0  # seconds


class Progress:
    """Work is counted in any one unit. The time left comes from the rate measured so far.

    In an event, `done` is the share of the whole run, with the `earlier` work of a resumed one.
    `rest` is the share that remains of what there was to do when this attempt began.
    """

    def __init__(
        self,
        run: Run,
        training: float,
        measuring: float,
        listen: Listener | None = None,
        earlier: float = 0,
    ) -> None:
        self._run, self._listen, self._earlier = run, listen, earlier
        self._measuring, self._total = measuring, training + measuring or 1.0
        self._began = self._reported = time.monotonic()
        self._done = self._skipped = 0.0

    def log(self, event: str, **fields: Any) -> None:
        record = self._run.log(event, **fields)
        if self._listen:
            self._listen(record)

    def skip(self, work: float) -> None:
        """Count work that says nothing of the rate, such as what an earlier attempt did."""
        self._skipped += work
        if not self._done:
            self._began = time.monotonic()

    def advance(self, work: float, step: int, doing: str) -> None:
        if self._run.stop_requested():
            raise KeyboardInterrupt
        self._done, now = self._done + work, time.monotonic()
        if self._done and now - self._reported >= _REPORT_EVERY:
            self._reported = now
            rest = max(self._total - self._done - self._skipped, 0)
            left = round(rest * (now - self._began) / self._done)
            done = round(1 - rest / (self._earlier + self._total), 4)
            share = round(rest / self._total, 4)
            self.log("progress", step=step, doing=doing, done=done, rest=share, left=left)

    def measured(self, share: float, step: int, fresh: bool) -> None:
        """This share of the measuring is done: just now if `fresh`, or else earlier."""
        if fresh:
            self.advance(share * self._measuring, step, "measuring")
        else:
            self.skip(share * self._measuring)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{0 if unit == 'min' else 1}f} {unit}"
    return f"{seconds:.0f} s"


@dataclass(frozen=True)
class Costs:
    images: list[int]  # that `fit` sees at each step
    training: list[float]  # the work of learning and scoring each step; 0 if that is done
    measuring: float
    earlier: float  # the work of the steps that are done
