"""The one way into a run: `Recorder.add_step` scores a network, measures it and saves the results.

`experiment` gives it the networks that it trains, `analyze` those of checkpoints, and a `Tracker`
the model of the user's own loop.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from cilref import evaluation
from cilref.commands.options import LEARNERS
from cilref.config import InputError, Probing, RunError
from cilref.enumeration.modes import exact_mode
from cilref.forgetting import forgetting_measure
from cilref.measuring import readings, rounding
from cilref.measuring.images import DataImages, Images
from cilref.measuring.measurers import Foreign, LearnerMeasurer, Measurer
from cilref.measuring.probes import Probes, Tally, tensor
from cilref.runs.progress import Progress
from cilref.runs.results import Results, for_json
from cilref.runs.settings import SavedSettings
from cilref.runs.store import Run
from cilref.splits import step_classes

_NEAR_CHANCE = (
    "Warning: accuracy is near chance on the classes just learned at step {}. Check that the "
    "model's scores are largest for the right class, which distances are not; that its outputs are "
    "in the order of the labels (--class-order, --original-ids, --split); that the images are "
    "prepared as in its training (--size, --mean, --std); and that each network is its step's."
)


class Recorder:
    """`notes` go into the results. `both_maskings` also measures under the other `other_cells`."""

    def __init__(
        self,
        run: Run,
        saved: SavedSettings,
        images: Images,
        progress: Progress,
        notes: Sequence[str] = (),
        both_maskings: bool = False,
    ) -> None:
        self._run, self._saved, self._images, self._progress = run, saved, images, progress
        self._notes, self._both_maskings = notes, both_maskings
        self._config, self._probing = saved.config, saved.probing
        self._earlier, self._classes = run.earlier_results(), step_classes(saved.config.steps)
        # [0, k, i] is network i's accuracy on step k's images, and [1, k, i] that within step k
        self._scores = torch.full((2, *[len(self._classes)] * 2), torch.nan, dtype=torch.float64)
        self._tally, self._done = Tally(Probes.of(run, saved.probing)), 0
        self._probes, self._next_publication = self._probes_after(0), 0.0
        self._entropies: list[float] = []  # of each step's network, if there is a penalty
        self._measurer = self._measurer_for(saved.probing)
        pairs = rounding.control_pairs(saved.probing, len(self._classes), both_maskings)
        self._controls = [(self._measurer_for(other), each) for other, each in pairs.items()]

    def add_step(self, network: Any, scored_before: bool = False) -> None:
        """The next step's network: a learner's, or a `Foreign` one.

        `scored_before` says that any accuracies that the folder holds for the step are its own.
        """
        self._done = t = self._done + 1
        if scored_before and self._earlier and self._earlier.steps_done >= t:
            self._scores[:, :t, t - 1] = _scores_of(self._earlier, t)
        else:
            self._scores[:, :t, t - 1] = self._score(network, t)
        self._check_divergence(t)
        if self._config.penalty and isinstance(self._images, DataImages):
            with exact_mode(network):
                self._entropies.append(self._images.penalty_entropy(network, t))
        self._publish_live()
        self._progress.log("step", step=t, just_learned=float(self._scores[0, t - 1, t - 1]))
        if not self._probing.probes:
            return
        self._measurer.add(t, network, range(1, t + 1))
        self._publish_live()
        try:
            for control, pairs in self._controls:
                control.add(t, network, sorted(k for k, later in pairs if later == t))
        except Exception as error:  # a user's model need not run in float64
            if self._config.learner in LEARNERS or isinstance(error, OSError):
                raise
            self._progress.log("note", text=f"In float64 the network fails: {error!r:.200}")
            self._controls = []

    def go_on_after(self, t: int) -> None:
        """Take steps 1 to t as the folder holds them, since their networks are gone."""
        if t and (earlier := self._earlier):
            for i in range(t):
                self._scores[:, : i + 1, i] = _scores_of(earlier, i + 1)
            self._tally.take(pair for pair in earlier.pairs if pair.t <= t)
        self._done, self._probes = t, self._probes_after(t)

    def holds(self, t: int, network: Foreign) -> bool:
        """Could the folder's step t have come from this network? Equal weights cannot tell."""
        if Probes.of(self._run, self._probing).has(1, 0, t):
            return self._measurer.gives_saved_outputs(t, network)
        if self._earlier and self._earlier.steps_done >= t:
            return torch.equal(self._score(network, t), _scores_of(self._earlier, t))
        return True

    def results(self) -> Results:
        """Of the steps so far."""
        config, t = self._config, self._done
        accuracy, within = self._scores[:, :t, :t]
        counts = torch.tensor([len(self._images.labels(k)) for k in range(1, t + 1)])
        overall = counts.double() @ accuracy.nan_to_num() / counts.cumsum(0)
        results = Results(
            config=config,
            probing=self._probing,
            data=config.data,
            scale=self._saved.scale,
            learner=config.learner,
            classes=self._images.class_names,
            steps=list(config.steps),
            steps_done=t,
            accuracy=[[*map(for_json, row)] for row in self._scores[0].tolist()],
            within_step_accuracy=[[*map(for_json, row)] for row in self._scores[1].tolist()],
            fm=for_json(forgetting_measure(accuracy)),
            fm_within_step=for_json(forgetting_measure(within)),
            just_learned=for_json(accuracy.diagonal().mean()),
            seen_accuracy=for_json(overall),
            last_accuracy=for_json(overall[-1]),
            average_accuracy=for_json(overall.mean()),
            penalty_entropy=for_json(fmean(self._entropies)) if self._entropies else None,
            **self._tally.by_order(),
        )
        if t == len(config.steps) and self._probing.precision == "float32":
            floor = rounding.rounding_floor(self._run, self._probing, results)
            results = replace(results, rounding=for_json(floor))
        return replace(results, notes=[*self._notes, *self._findings(results)])

    def _score(self, network: Any, t: int) -> Tensor:
        """The accuracy on each step's images, among all classes seen and within it. -> [2, t]."""
        if isinstance(network, Foreign):
            with network.called(self._images.baseline) as (f, _):
                logits = [z.cpu() for z in self._images.logits(f, t)]
        else:
            with exact_mode(network):
                logits = [z.cpu() for z in self._images.logits(network, t)]
        scores = []
        for k, (z, own) in enumerate(zip(logits, self._classes, strict=False), 1):
            if not z.amax(dim=1).isfinite().all():
                if not self._config.trained_here:
                    raise InputError(f"the logits of network {t} on the test data are not finite")
                raise RunError(f"training diverged: step {t}'s logits are not finite. Lower --lr")
            if z.shape[1] != self._classes[t - 1].stop:
                raise RunError(f"after step {t}, the network must give a logit for each class seen")
            y = self._images.labels(k)
            scores.append([evaluation.accuracy(z, y), evaluation.within_step_accuracy(z, y, own)])
        return torch.tensor(scores, dtype=torch.float64).T

    def _check_divergence(self, t: int) -> None:
        """A loss can explode and stay finite. It leaves a network that only guesses."""
        new = self._classes[t - 1]
        if len(new) == 1 or self._scores[1, t - 1, t - 1] >= 1 / len(new) + 0.1:
            return
        epochs = [e for e in self._run.events()[0] if e["event"] == "epoch" and e["step"] == t]
        untrained = [epoch.get("first", math.inf) for epoch in epochs if epoch["epoch"] == 1]
        worst = max((epoch["loss"] for epoch in epochs), default=0)
        if worst > 2 * max([math.log(new.stop), *untrained]):
            raise RunError(
                f"training diverged at step {t}: the loss reached {worst:.3g}, and the step's "
                "classes were not learned. Try a lower --lr"
            )

    def _findings(self, results: Results) -> Iterator[str]:
        def guesses(accuracy: Tensor, classes: int) -> bool:
            return classes > 1 and bool(accuracy < 1 / classes + min(1 / classes, 0.15))

        overall, within = self._scores.diagonal(dim1=1, dim2=2)
        near_chance = [
            str(k + 1)
            for k, new in enumerate(self._classes[: self._done])
            if guesses(overall[k], new.stop) or guesses(within[k], len(new))
        ]
        if near_chance and not self._config.trained_here:
            yield _NEAR_CHANCE.format(", ".join(near_chance))
        if pair := next((pair for pair in results.pairs if pair.normaliser == 0), None):
            yield (
                f"Network {pair.t} gives step {pair.k}'s probes the same output with every patch "
                "masked. So its normaliser is zero, and the normalised interactions are undefined."
            )

    def _publish_live(self) -> None:
        """So that charts are live. It takes a tenth of the time at most.

        Finished results stand until new ones are, and a tracked step counts only once it is whole.
        """
        began = time.monotonic()
        stands = self._config.tracked or (self._earlier and self._earlier.finished)
        if began >= self._next_publication and not stands:
            self._run.publish(self.results())
            self._next_publication = began + 10 * (time.monotonic() - began)

    def _measurer_for(self, probing: Probing) -> Measurer:
        def on_probe(fresh: bool) -> None:
            counts = probing.precision == self._probing.precision  # the rounding floor costs little
            self._progress.measured(counts / self._probes, self._done, fresh)

        def on_pair(k: int, t: int, probes: int) -> None:
            self._tally.count(k, t, probes)
            self._publish_live()

        kind = LearnerMeasurer if self._config.trained_here else Measurer
        made = partial(kind, self._run, self._config, probing, self._images, on_probe)
        return made(on_pair if probing == self._probing else None, live=self._saved.scale == "demo")

    def _probes_after(self, done: int) -> int:
        """How often a probe is measured under a network, in the steps that are to come."""
        steps = range(done + 1, len(self._classes) + 1)
        extended = self._config.trained_here * (len(steps) - 1)
        return self._probing.probes * (sum(steps) + extended + self._both_maskings * len(steps))


def finish(run: Run, results: Results) -> None:
    """Save the results as finished, with all that the saved outputs can add to them."""
    run.publish(replace(readings.completed(run, results), finished=True))


def _scores_of(results: Results, t: int) -> Tensor:
    """Of network t. -> [2, t]."""
    matrices = results.accuracy, results.within_step_accuracy
    return tensor([[row[t - 1] for row in matrix[:t]] for matrix in matrices])
