"""Where a run's networks come from: the loop over steps, wrapped in checkpoints."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from cilref.config import InputError
from cilref.data.tensors import Data
from cilref.files import digests
from cilref.runs import checkpoints, estimates, setup
from cilref.runs.journal import RunJournal
from cilref.runs.naming import title
from cilref.runs.planning import Plan
from cilref.runs.results import Results
from cilref.training import learn_steps

_EXPLODED = 2  # times the cross-entropy of a guess
_COLLAPSE = "Old steps' accuracy falls toward 0 under finetune: the expected collapse."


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
        t = results.steps_done
        if results.learner == "finetune" and t > 1 and (results.accuracy[0][t - 1] or 0) < 0.1:
            yield _COLLAPSE
        yield from self._divergence(results)
        if results.pairs and (scores := setup.learner_class(self.plan).not_logits):
            yield f"{scores} and not logits. Eq. 1 takes them as they are."

    def _divergence(self, results: Results) -> Iterator[str]:
        """A loss can explode and stay finite. It leaves a network that only guesses."""
        epochs = [event for event in self.plan.run.events()[0] if event["event"] == "epoch"]
        for t, classes in enumerate(results.steps[: results.steps_done], 1):
            worst = max((event["loss"] for event in epochs if event["step"] == t), default=0)
            accuracy = results.within_step_accuracy[t - 1][t - 1] or 0
            exploded = worst > _EXPLODED * math.log(sum(results.steps[:t]))
            if exploded and accuracy < 1 / classes + 0.1:
                yield (
                    f"{title(self.plan.config)} diverged at step {t}: the loss reached "
                    f"{worst:.3g}, and the step's classes were not learned. Try a lower --lr."
                )
                return
