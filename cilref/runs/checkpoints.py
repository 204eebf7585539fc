"""What wraps training so that it can stop and go on: saved steps, and saved epochs.

step-T.pt is a learner's `state_dict()` after step T. A tensor that the step before already holds
is not stored again. In its place stands an empty tensor under the key "name=its name at the step
before". So a frozen branch is stored once.
"""

import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cilref.config import RunError
from cilref.data.storage import Damaged, digests, read_tensors, write_tensors
from cilref.runs.progress import Costs, Progress
from cilref.runs.store import Run
from cilref.training import Journal, trainable_state

State = dict[str, Tensor]
SAVE_EVERY = 30.0  # seconds between saves within a step; a save waits for its epoch to end


def read(run: Run) -> Iterator[State]:
    """The whole state of each step in turn, up to the first that is missing or damaged."""
    state: State = {}
    for step in itertools.count(1):
        try:
            state = _with_repeats(read_tensors(run.checkpoint(step)), state)
        except (Damaged, KeyError):
            return
        yield state


def _with_repeats(stored: State, before: State) -> State:
    """The whole state, given a checkpoint's content and the whole state of the step before."""
    state = {}
    for key, tensor in stored.items():
        name, _, earlier_name = key.partition("=")
        state[name] = before[earlier_name] if earlier_name else tensor
    return state


def _without_repeats(state: State, now: dict[str, str], before: dict[str, str]) -> State:
    """A checkpoint's content, given each tensor's digest at this step and at the one before."""
    earlier_names = {content: name for name, content in before.items()}
    stored = {}
    for name, content in now.items():
        if before.get(name) == content:
            stored[f"{name}={name}"] = torch.empty(0)
        elif content in earlier_names:
            stored[f"{name}={earlier_names[content]}"] = torch.empty(0)
        else:
            stored[name] = state[name].cpu()
    return stored


class RunJournal(Journal):
    """Keeps a run's steps and epochs in its folder, and counts its batches as progress."""

    def __init__(self, run: Run, costs: Costs, progress: Progress) -> None:
        self._run = run
        self._costs = costs
        self._progress = progress
        self._stored_states = read(run)
        self._digests: dict[str, str] = {}  # of the tensors of the last step that ended
        self._step = 1
        self._images = 0  # that this step has trained on so far
        self._saved_at = time.monotonic()
        self._doing = ""
        self._losses: list[Tensor] = []  # of this epoch's batches
        self._is_warm = False
        self.resumed = False  # was the current step loaded, and not learned?

    def resume(self, learner: nn.Module, step: int) -> bool:
        self._step = step
        self._images = 0
        self._saved_at = time.monotonic()
        run = self._run
        state = next(self._stored_states, None)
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
        before = self._digests
        self._digests = digests(state)
        if self.resumed:
            return
        stored = _without_repeats(state, self._digests, before)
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
        file = self._run.folder / f"progress-{self._step}-{phase}.pt"
        done = self._load_epoch(file, module, optimiser, best)
        for epoch in range(done + 1, count + 1):
            self._doing = f"epoch {epoch}/{count}"
            self._losses = []
            yield epoch
            self._log_epoch(phase, epoch)
            if epoch == count or time.monotonic() - self._saved_at >= SAVE_EVERY:
                states = {"module": trainable_state(module), "optimiser": optimiser.state_dict()}
                write_tensors(file, {"epoch": epoch, "images": self._images, **states, **best})
                self._saved_at = time.monotonic()

    def batch(self, loss: Tensor, images: int) -> None:
        self._losses.append(loss)
        self._images += images
        if self._is_warm:
            self._progress.advance(self._work(images), self._step, self._doing)
        else:  # the first batch also pays for imports
            self._progress.skip(self._work(images))
            self._is_warm = True

    def _load_epoch(
        self, file: Path, module: nn.Module, optimiser: torch.optim.Optimizer, best: dict[str, Any]
    ) -> int:
        """Restore the saved epoch and return its number, or 0 if there is none."""
        try:
            saved = read_tensors(file)
        except Damaged:
            return 0
        module.load_state_dict(saved["module"], strict=False)
        momenta = {"state": saved["optimiser"]["state"]}
        optimiser.load_state_dict(optimiser.state_dict() | momenta)
        best.update(score=saved["score"], best=saved["best"])
        self._progress.skip(self._work(saved["images"] - self._images))
        self._images = saved["images"]
        return saved["epoch"]

    def _log_epoch(self, phase: int, epoch: int) -> None:
        step = self._step
        first = float(self._losses[0])
        loss = float(torch.stack(self._losses).mean())
        if not math.isfinite(loss):
            raise RunError(
                f"training diverged: the loss became NaN or infinite at step {step}, "
                f"epoch {epoch}. Try a lower --lr"
            )
        self._progress.log("epoch", step=step, phase=phase, epoch=epoch, loss=loss, first=first)

    def _work(self, images: int) -> float:
        """What training on this many images is worth, in the units of `Costs`."""
        i = self._step - 1
        return self._costs.training[i] * images / max(self._costs.images[i], 1)
