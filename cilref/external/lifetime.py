"""The status of a run whose loop is someone else's, and which does not say when it ends."""

import os
import sys
import traceback
from contextlib import ExitStack, suppress

from cilref.runs.store import Run


class Lifetime:
    """It holds the run's lock until `end`, so the run is "running" between steps too."""

    def __init__(self, run: Run) -> None:
        self._run, self._process, self._held = run, os.getpid(), ExitStack()
        self._held.enter_context(run.writing(patience=2))
        self._step, self._old_error = 1, _uncaught()
        self._added = False  # has any call of `add` returned?
        self._reported = False  # does the latest event already say how it ended?
        run.tidy()

    def begin(self, step: int) -> None:
        self._run.log("start")
        self.doing("training", step)

    def was_finished(self) -> bool:
        """Did a loop end well after the latest step was written?"""
        events = [event["event"] for event in self._run.events()[0]]
        return [event for event in events if event in ("step", "finished")][-1:] == ["finished"]

    def doing(self, what: str, step: int | None = None) -> None:
        """How many steps there will be is not known, so neither is the time left."""
        self._step, self._reported = step or self._step, False
        self._run.log("progress", step=self._step, doing=what, done=None, left=None)

    def added(self, step: int) -> None:
        self._added, self._old_error = True, _uncaught()
        self.doing("training", step + 1)

    def report(self, error: BaseException | None) -> None:
        """Log how the loop, or one call of `add`, has ended."""
        self._reported = True
        with suppress(OSError):  # the folder may be gone, or its disk full
            if self.was_finished() or (self._added and error is None):
                self._run.log("finished")
            elif isinstance(error, Exception):
                cause, trace = f"{type(error).__name__}: {error}", traceback.format_exception(error)
                self._run.log("failed", cause=cause[:1000], trace="".join(trace)[-1500:])
            else:
                self._run.log("stopped")

    def end(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._process:  # a DataLoader's forked worker has a copy
            return
        with self._held:
            if not self._reported:
                self.report(error or (None if _uncaught() is self._old_error else _uncaught()))


def _uncaught() -> BaseException | None:
    """The exception that is ending the program, or that last ended a notebook's cell."""
    return getattr(sys, "last_value", None)
