"""Where a run's networks come from: the loop over steps, wrapped in checkpoints."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from cilref.config import InputError, RunError
from cilref.data.tensors import Data
from cilref.files import digests
from cilref.forgetting import best_and_final
from cilref.runs import checkpoints, estimates, setup
from cilref.runs.journal import RunJournal
from cilref.runs.planning import Plan
from cilref.runs.probes import tensor
from cilref.runs.results import Results
from cilref.training import learn_steps

_EXPLODED = 2  # times the loss before any update, or the cross-entropy of a guess
_COLLAPSE = "The old classes' accuracy fell below 0.1: the expected collapse under finetune."


@dataclass
class Origin:
    """It trains them. `external` has one that is given them."""

    plan: Plan

    def networks(self, data: Data, journal: RunJournal) -> Iterator[tuple[nn.Module, bool]]:
        """Each step's network, and whether an earlier attempt at the run had the same one."""
        config, run, before = self.plan.config, self.plan.run, dict[str, str]()
        torch.manual_seed(config.seed)
        learner = setup.learner(self.plan, data)
        for t, network in enumerate(learn_steps(learner, config, data, journal), 1):
            if not journal.resumed:
                checkpoints.write(run, t, learner.state_dict(), before)
                run.remove("progress-*")
            before = digests(learner.state_dict())
            yield network, journal.resumed

    def costs(self) -> estimates.Costs:
        return estimates.costs(self.plan)

    def check_finished(self) -> None:
        """A finished run is never trained again in order to measure it."""
        for t in range(1, len(self.plan.config.steps) + 1):
            if not (file := self.plan.run.checkpoint(t)).exists():
                raise InputError(f"{file} is missing, and measuring this run again needs it")

    def notes(self, results: Results) -> Iterator[str]:
        yield from self.plan.notes
        if results.learner == "finetune" and results.steps_done > 1:
            done = tensor(results.accuracy)[: results.steps_done, : results.steps_done]
            best, final = best_and_final(done)
            if final < 0.1 and final < best / 4:
                yield _COLLAPSE
        if results.pairs and (scores := setup.learner_class(self.plan).not_logits):
            yield f"{scores} and not logits. Eq. 1 takes them as they are."

    def check_step(self, t: int, accuracy: float) -> None:
        """A loss can explode and stay finite. It leaves a network that only guesses."""
        steps, events = self.plan.config.steps, self.plan.run.events()[0]
        epochs = [event for event in events if event["event"] == "epoch" and event["step"] == t]
        if not epochs or steps[t - 1] == 1 or accuracy >= 1 / steps[t - 1] + 0.1:
            return
        starts = [epoch.get("first", math.inf) for epoch in epochs if epoch["epoch"] == 1]
        worst = max(epoch["loss"] for epoch in epochs)
        if worst > _EXPLODED * max(math.log(sum(steps[:t])), *starts, 0):
            raise RunError(
                f"training diverged at step {t}: the loss reached {worst:.3g}, and the step's "
                "classes were not learned. Try a lower --lr"
            )
