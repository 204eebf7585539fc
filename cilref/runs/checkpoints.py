"""What wraps training so that it can stop and go on: saved steps, and saved epochs.

step-T.pt is a learner's `state_dict()` after step T. A tensor that the step before already holds
is not stored again. In its place stands an empty tensor under the key "name=its name at the step
before". So a frozen branch is stored once.
"""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from cilref.config import RunError
from cilref.data.storage import Damaged, digests, read_tensors, write_tensors
from cilref.runs.progress import Costs, Progress
from cilref.runs.store import Run
from cilref.training import Journal, trainable_state

SAVE_EVERY = 30.0  # seconds between saves within a step; a save waits for its epoch to end


def read(run: Run) -> Iterator[dict[str, Tensor]]:
    """The whole state of each step in turn, up to the first that is missing or damaged."""
    state: dict[str, Tensor] = {}
    for step in range(1, 10**6):
        try:
            saved = read_tensors(run.checkpoint(step))
            stored = {tuple(key.split("=")): tensor for key, tensor in saved.items()}
            state = {key[0]: state[key[1]] if key[1:] else t for key, t in stored.items()}
        except (Damaged, KeyError):
            return
        yield state


class RunJournal(Journal):
    def __init__(self, run: Run, costs: Costs, progress: Progress) -> None:
        self._run, self._costs, self._progress = run, costs, progress
        self._states, self._before = read(run), dict[str, str]()
        self._step, self._images, self._saved = 1, 0, time.monotonic()
        self._doing, self._losses, self._is_warm = "", list[Tensor](), False
        self.resumed = False  # was the current step loaded, and not learned?

    def resume(self, learner: nn.Module, step: int) -> bool:
        self._step, self._images, self._saved = step, 0, time.monotonic()
        run, state = self._run, next(self._states, None)
        self.resumed = state is not None
        if state is not None:
            learner.load_state_dict(state)
        elif run.files_after(step - 1) or run.steps_done() >= step:
            lost = run.checkpoint(step)
            self._progress.log("note", text=f"{lost} is damaged or missing, so it is learned again")
            run.go_back_to(step - 1)
            run.remove("results.json")
        return self.resumed

    def save_step(self, learner: nn.Module) -> None:
        state = learner.state_dict()
        before, self._before = self._before, digests(state)
        if self.resumed:
            return
        known, stored = {content: name for name, content in before.items()}, {}
        for name, content in self._before.items():
            if content in known:
                earlier = name if before.get(name) == content else known[content]
                stored[f"{name}={earlier}"] = torch.empty(0)
            else:
                stored[name] = state[name].cpu()
        write_tensors(self._run.checkpoint(self._step), stored)
        self._run.remove("progress-*")
        rest = self._costs.training[self._step - 1] - self._work(self._images)
        self._progress.advance(max(rest, 0), self._step, "scoring")

    def epochs(
        self,
        phase: int,
        count: int,
        module: nn.Module,
        optimiser: torch.optim.Optimizer,
        best: dict[str, Any],
    ) -> Iterator[int]:
        """Go on from the last epoch that was saved, and save one every `SAVE_EVERY` seconds."""
        step, done = self._step, 0
        file = self._run.folder / f"progress-{step}-{phase}.pt"
        with suppress(Damaged):
            saved = read_tensors(file)
            module.load_state_dict(saved["module"], strict=False)
            momenta = {"state": saved["optimiser"]["state"]}
            optimiser.load_state_dict(optimiser.state_dict() | momenta)
            best.update(score=saved["score"], best=saved["best"])
            self._progress.skip(self._work(saved["images"] - self._images))
            done, self._images = saved["epoch"], saved["images"]
        for epoch in range(done + 1, count + 1):
            self._doing, self._losses = f"epoch {epoch}/{count}", []
            yield epoch
            first, loss = float(self._losses[0]), float(torch.stack(self._losses).mean())
            if not math.isfinite(loss):
                raise RunError(
                    f"training diverged: the loss became NaN or infinite at step {step}, "
                    f"epoch {epoch}. Try a lower --lr"
                )
            self._progress.log("epoch", step=step, phase=phase, epoch=epoch, loss=loss, first=first)
            if epoch == count or time.monotonic() - self._saved >= SAVE_EVERY:
                states = {"module": trainable_state(module), "optimiser": optimiser.state_dict()}
                write_tensors(file, {"epoch": epoch, "images": self._images, **states, **best})
                self._saved = time.monotonic()

    def batch(self, loss: Tensor, images: int) -> None:
        self._losses.append(loss)
        self._images += images
        if self._is_warm:
            self._progress.advance(self._work(images), self._step, self._doing)
        else:  # the first batch also pays for imports
            self._progress.skip(self._work(images))
            self._is_warm = True

    def _work(self, images: int) -> float:
        i = self._step - 1
        return self._costs.training[i] * images / max(self._costs.images[i], 1)
