"""A running run's link to its folder: events, what was saved before, and the request to stop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from cilref.config import RunError
from cilref.files import Damaged, read_tensors, write_tensors
from cilref.runs import checkpoints
from cilref.runs.estimates import Costs
from cilref.runs.store import Run
from cilref.training import Journal, trainable_state

Listener = Callable[[dict[str, Any]], None]

SAVE_EVERY = 30.0  # seconds between saves within a step; a save waits for its epoch to end
_REPORT_EVERY = 1.0


class RunJournal(Journal):
    def __init__(self, run: Run, costs: Costs, listen: Listener) -> None:
        self._run, self._costs, self._listen = run, costs, listen
        self._total = sum(costs.training) + costs.measuring or 1.0
        self._began = self._saved = time.monotonic()
        self._reported = self._done = self._skipped = 0.0
        self._step, self._images = 1, 0
        self._doing, self._losses = "", list[Tensor]()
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

    def epochs(
        self,
        phase: int,
        count: int,
        module: nn.Module,
        optimiser: torch.optim.Optimizer,
        best: dict[str, Any],
    ) -> Iterator[int]:
        """Go on from the last epoch that was saved, and save one every `SAVE_EVERY` seconds."""
        file, done = self._run.folder / f"progress-{self._step}-{phase}.pt", 0
        with suppress(Damaged):
            saved = read_tensors(file)
            module.load_state_dict(saved["module"], strict=False)
            optimiser.load_state_dict(
                optimiser.state_dict() | {"state": saved["optimiser"]["state"]}
            )
            best.update(score=saved["score"], best=saved["best"])
            self._skipped += self._work(saved["images"] - self._images)
            done, self._images = saved["epoch"], saved["images"]
        for epoch in range(done + 1, count + 1):
            self._doing, self._losses = f"epoch {epoch}/{count}", []
            yield epoch
            first, loss = float(self._losses[0]), float(torch.stack(self._losses).mean())
            if not math.isfinite(loss):
                raise RunError(
                    f"training diverged: the loss became NaN or infinite at step {self._step}, "
                    f"epoch {epoch}. Try a lower --lr"
                )
            self.log("epoch", step=self._step, phase=phase, epoch=epoch, loss=loss, first=first)
            if epoch == count or time.monotonic() - self._saved >= SAVE_EVERY:
                states = {"module": trainable_state(module), "optimiser": optimiser.state_dict()}
                write_tensors(file, {"epoch": epoch, "images": self._images, **states, **best})
                self._saved = time.monotonic()

    def batch(self, loss: Tensor, images: int) -> None:
        self._losses.append(loss)
        self._images += images
        self._advance(self._work(images), self._doing)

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
