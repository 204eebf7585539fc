"""A running run's link to its folder: events, what was saved before, and the request to stop."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from cilref.files import Damaged, read_tensors, write_tensors
from cilref.runs import checkpoints
from cilref.runs.estimates import Costs
from cilref.runs.store import Run
from cilref.training import Journal

Listener = Callable[[dict[str, Any]], None]

SAVE_EVERY = 30.0  # seconds between saves within a step; a save waits for its epoch to end
_REPORT_EVERY = 1.0


class RunJournal(Journal):
    def __init__(self, run: Run, costs: Costs, listen: Listener) -> None:
        self._run, self._costs, self._listen = run, costs, listen
        self._total = sum(costs.training) + costs.measuring or 1.0
        self._began = self._saved = time.monotonic()
        self._reported = self._done = self._skipped = 0.0
        self._step, self._images, self._epoch = 1, 0, 0
        self._states, self.resumed = checkpoints.read(run), False

    def log(self, event: str, **fields: Any) -> None:
        self._listen(self._run.log(event, **fields))

    def resume(self, learner: nn.Module, step: int) -> bool:
        self._step, self._images, self._saved = step, 0, time.monotonic()
        state = next(self._states, None)
        if state is None:
            self._forget_from(step)
        else:
            learner.load_state_dict(state)
            self._skipped += self._costs.training[step - 1]
        self.resumed = state is not None
        return self.resumed

    def begin(self, step: int) -> None:
        """In place of `resume`, for a network that is only measured."""
        self._step = step

    def restore(self, phase: int) -> dict[str, Any] | None:
        with suppress(Damaged):
            progress = read_tensors(self._run.folder / f"progress-{self._step}-{phase}.pt")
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
            write_tensors(file, {**state, "images": self._images})
            self._saved = time.monotonic()

    def measured(self, share: float, fresh: bool) -> None:
        """`share` of the run's enumerations is done: just now if `fresh`, else earlier."""
        work = share * self._costs.measuring
        if fresh:
            self._advance(work, doing="measuring")
        else:
            self._skipped += work

    def _forget_from(self, step: int) -> None:
        """Before a step is learned again, remove what was built on its lost checkpoint."""
        run, later = self._run, range(step, len(self._costs.training) + 1)
        scored = (results := run.earlier_results()) and results.steps_done >= step
        if scored or any(run.checkpoint(t).exists() for t in later):
            lost = run.checkpoint(step)
            self.log("note", text=f"{lost} is damaged or missing, so it is learned again")
            run.remove("results.json")
            for t in reversed(later):
                run.remove(f"probes-*/step-{t}/*", f"probes-*/step-*/*-{t}.np?", f"step-{t}.pt")

    def _work(self, images: int) -> float:
        i = self._step - 1
        return self._costs.training[i] * images / max(self._costs.images[i], 1)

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
