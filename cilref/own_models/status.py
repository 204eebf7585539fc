"""Whether a tracked run is running, finished, stopped or failed."""

import os
import sys
from contextlib import ExitStack, suppress

from cilref.config import InputError
from cilref.measuring import readings
from cilref.measuring.recorder import finish
from cilref.runs.store import Run


class Status:
    """Of a run whose loop is someone else's. It is finished only if the loop says so.

    It holds the run's lock until `end`, so the run is "running" between steps too.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._process = os.getpid()
        self._held = ExitStack()
        self._held.enter_context(run.writing(patience=2))
        self._old_error = _uncaught()
        self._step = 0  # the latest for which `add` has returned
        self._reported = False  # does the latest event already say how it ended?
        run.tidy()

    def is_finished(self) -> bool:
        """Did an earlier loop finish, with the steps that the folder holds now?"""
        results = self._run.earlier_results()
        return results is not None and results.finished

    def doing(self, what: str, step: int) -> None:
        """How many steps there will be is not known, so neither is the time left."""
        self._reported = False
        self._run.log("progress", step=step, doing=what, done=None, left=None)

    def added(self, step: int) -> None:
        self._step = step
        self._old_error = _uncaught()
        self.doing("training", step + 1)

    def conclude(self, error: BaseException | None) -> None:
        """The loop says that it is over, with this error or with none."""
        if self._reported or os.getpid() != self._process:
            return
        took_every_step = 0 < self._step == self._run.steps_done()
        if error is None and took_every_step and not self.is_finished():
            finish(self._run, self._run.scored())
        self.report(error)

    def report(self, error: BaseException | None) -> None:
        """Log how the loop, or one call of `add`, has ended."""
        self._reported = True
        with suppress(OSError, InputError):  # the folder may be gone, or its disk full
            if self.is_finished():
                self._run.log("finished")
            else:
                self._run.log_failure(error or KeyboardInterrupt())

    def end(self) -> None:
        """Let go of the folder. A loop that has said nothing is stopped, with whole results."""
        if os.getpid() != self._process:  # a DataLoader's forked worker has a copy
            return
        with self._held:
            if self._reported:
                return
            with suppress(OSError, InputError):
                if self._step and not self.is_finished():
                    self._run.publish(readings.completed(self._run, self._run.scored()))
            self.report(None if _uncaught() is self._old_error else _uncaught())


def _uncaught() -> BaseException | None:
    """The exception that is ending the program, or that last ended a notebook's cell."""
    return getattr(sys, "last_value", None)
