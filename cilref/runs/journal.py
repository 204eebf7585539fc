"""A running run's link to its folder: events, progress within a step, and the request to stop."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cilref.runs import checkpoints
from cilref.runs.estimates import StepCost
from cilref.runs.store import Run
from cilref.training import Journal

Listener = Callable[[dict[str, Any]], None]

SAVE_EVERY = 30.0  # seconds between saves within a step; a save waits for its epoch to end
_REPORT_EVERY = 1.0


class RunJournal(Journal):
    def __init__(self, run: Run, costs: list[StepCost], listen: Listener) -> None:
        self._run, self._costs, self._listen = run, costs, listen
        self._total = sum(cost.training + cost.measuring for cost in costs) or 1.0
        self._began = self._saved = time.monotonic()
        self._reported = self._done = self._skipped = 0.0
        self._step, self._images, self._epoch = 1, 0, 0

    def log(self, event: str, **fields: Any) -> None:
        self._listen(self._run.log(event, **fields))

    def begin(self, step: int, finished: bool) -> None:
        self._step, self._images, self._saved = step, 0, time.monotonic()
        if finished:
            self._skipped += self._costs[step - 1].training

    def restore(self, phase: int) -> dict[str, Any] | None:
        with suppress(checkpoints.Damaged):
            progress = checkpoints.load(self._run.folder / f"progress-{self._step}-{phase}.pt")
            self._skipped += self._work(progress["images"] - self._images)
            self._images = progress["images"]
            return dict(progress)
        return None

    def batch(self, epoch: int, epochs: int, images: int) -> None:
        self._images, self._epoch = self._images + images, epoch
        self._advance(self._work(images), doing=f"epoch {epoch}/{epochs}")

    def epoch(self, phase: int, loss: float, state: dict[str, Any], last: bool) -> None:
        self.log("epoch", step=self._step, phase=phase, epoch=self._epoch, loss=loss)
        if last or time.monotonic() - self._saved >= SAVE_EVERY:
            file = self._run.folder / f"progress-{self._step}-{phase}.pt"
            checkpoints.save(file, {**state, "images": self._images})
            self._saved = time.monotonic()

    def drop_progress(self) -> None:
        for file in self._run.folder.glob("progress-*-*.pt"):
            file.unlink()

    def measured(self, share: float, fresh: bool) -> None:
        """`share` of the run's enumerations is done: just now if `fresh`, else earlier."""
        work = share * sum(cost.measuring for cost in self._costs)
        if fresh:
            self._advance(work, doing="measuring")
        else:
            self._skipped += work

    def _work(self, images: int) -> float:
        cost = self._costs[self._step - 1]
        return cost.training * images / max(cost.images, 1)

    def _advance(self, work: float, doing: str) -> None:
        if self._run.stop_requested():
            raise KeyboardInterrupt
        now = time.monotonic()
        if not self._done:  # the first batch pays for imports and warm-up, so the clock starts here
            self._began = self._reported = now
        self._done += work
        if now - self._reported >= _REPORT_EVERY and self._done:
            self._reported = now
            rest = max(self._total - self._done - self._skipped, 0)
            left = rest * (now - self._began) / self._done
            done = round(1 - rest / self._total, 4)
            self.log("progress", step=self._step, doing=doing, done=done, left=round(left))
