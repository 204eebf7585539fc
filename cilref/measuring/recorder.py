"""The one way into a run: `Recorder.add_step` scores a network, measures it and saves the results.

`train` gives it the networks that it trains, `analyze` those of checkpoints, and a `Tracker` the
model of the user's own loop.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from cilref.commands.options import LEARNERS
from cilref.config import Probing, RunError
from cilref.enumeration.modes import exact_mode
from cilref.measuring import readings, rounding
from cilref.measuring.images import DataImages, Images
from cilref.measuring.means import PairMeans
from cilref.measuring.measurers import Foreign, LearnerMeasurer, Measurer
from cilref.measuring.scores import Scores
from cilref.runs.outputs import SavedOutputs
from cilref.runs.progress import Progress
from cilref.runs.results import FEWEST_PROBES, Results, for_json
from cilref.runs.settings import SavedSettings
from cilref.runs.store import Run
from cilref.splits import step_classes

_NEAR_CHANCE = (
    "Warning: accuracy is near chance on the classes just learned at step {steps}. Check that the "
    "model's scores are largest for the right class, which distances are not; that its outputs are "
    "in the order of the labels{order}; that the images are prepared as in its training{images}; "
    "and that each network is its step's."
)
_ANALYZE_FLAGS = {
    "order": " (--class-order, --original-ids, --split)",
    "images": " (--size, --mean, --std)",
}
_PAUSE = 1.0  # seconds between two publications within a step


class Recorder:
    """`notes` go into the results. `both_maskings` measures under both of those rulings."""

    def __init__(
        self,
        run: Run,
        saved: SavedSettings,
        images: Images,
        progress: Progress,
        notes: Sequence[str] = (),
        both_maskings: bool = False,
    ) -> None:
        self._run = run
        self._scale = saved.scale
        self._config = saved.config
        self._probing = saved.probing
        self._images = images
        self._progress = progress
        self._notes = notes
        self._both_maskings = both_maskings
        self._earlier = run.earlier_results()
        self._store = SavedOutputs.of(run, saved.probing)

        self._done = 0  # steps
        self._scores = Scores(saved.config, images)
        self._means = PairMeans(self._store)
        self._entropies: list[float] = []  # of each step's network, if there is a penalty
        self._enumerations = self._enumerations_after(0)
        self._next_publication = 0.0

        self._measurer = self._measurer_for(saved.probing)
        pairs = rounding.control_pairs(saved.probing, len(saved.config.steps), both_maskings)
        self._controls = [(self._measurer_for(other), each) for other, each in pairs.items()]

    def add_step(self, network: Any, scored_before: bool = False) -> None:
        """The next step's network: a learner's, or a `Foreign` one.

        `scored_before` says that any accuracies that the folder holds for the step are its own.
        """
        self._done += 1
        t = self._done
        self._score(t, network, scored_before)
        self._publish_live()
        just_learned = float(self._scores.among_all[t - 1, t - 1])
        self._progress.log("step", step=t, just_learned=just_learned)
        if self._probing.probes:
            self._measurer.add(t, network, range(1, t + 1))
            self._publish_live()
            self._measure_controls(t, network)

    def go_on_after(self, t: int, means: PairMeans) -> None:
        """Take steps 1 to t as the folder holds them, since their networks are gone.

        `means` is kept from one recorder to the next, which spares reading those steps again.
        """
        pairs = []
        if t and self._earlier:
            for step in range(1, t + 1):
                self._scores.take(step, self._earlier)
            pairs = [pair for pair in self._earlier.pairs if pair.t <= t]
        means.take(pairs)
        self._means = means
        self._done = t
        self._enumerations = self._enumerations_after(t)

    def holds(self, t: int, network: Foreign) -> bool:
        """Could the folder's step t have come from this network? Equal weights cannot tell."""
        if self._store.has(1, 0, t):
            return self._measurer.gives_saved_outputs(t, network)
        if self._earlier and self._earlier.steps_done >= t:
            return self._scores.agree(t, network, self._earlier)
        return True

    def results(self) -> Results:
        """Of the steps so far."""
        results = self._live_results()
        if self._done == len(self._config.steps) and self._probing.precision == "float32":
            floor = rounding.rounding_floor(self._run, self._probing, results)
            results = replace(results, rounding=for_json(floor))
        return results

    def _live_results(self) -> Results:
        config = self._config
        results = Results(
            config=config,
            probing=self._probing,
            data=config.data,
            scale=self._scale,
            learner=config.learner,
            classes=self._images.class_names,
            steps=list(config.steps),
            steps_done=self._done,
            penalty_entropy=for_json(fmean(self._entropies)) if self._entropies else None,
            **self._scores.fields(self._done),
            **self._means.by_order(),
        )
        return replace(results, notes=[*self._notes, *self._findings(results)])

    def _score(self, t: int, network: Any, scored_before: bool) -> None:
        if scored_before and self._earlier and self._has_scores(self._earlier, t):
            self._scores.take(t, self._earlier)
        else:
            self._scores.score(t, network)
        self._check_divergence(t)
        if self._config.penalty and isinstance(self._images, DataImages):
            with exact_mode(network):
                self._entropies.append(self._images.penalty_entropy(network, t))

    def _has_scores(self, stored: Results, t: int) -> bool:
        """Do stored results hold all that scoring network t would give?"""
        if stored.steps_done < t:
            return False
        return stored.refitted_accuracy is not None or not self._config.trained_here

    def _check_divergence(self, t: int) -> None:
        """A loss can explode and stay finite. It leaves a network that only guesses."""
        new = step_classes(self._config.steps)[t - 1]
        if len(new) == 1 or self._scores.within_step[t - 1, t - 1] >= 1 / len(new) + 0.1:
            return
        events, _ = self._run.events()
        epochs = [event for event in events if event["event"] == "epoch" and event["step"] == t]
        untrained = [epoch.get("first", math.inf) for epoch in epochs if epoch["epoch"] == 1]
        worst = max((epoch["loss"] for epoch in epochs), default=0)
        if worst > 2 * max([math.log(new.stop), *untrained]):
            raise RunError(
                f"training diverged at step {t}: the loss reached {worst:.3g}, and the step's "
                "classes were not learned. Try a lower --lr"
            )

    def _measure_controls(self, t: int, network: Any) -> None:
        try:
            for control, pairs in self._controls:
                control.add(t, network, sorted(k for k, later in pairs if later == t))
        except Exception as error:  # a user's model need not run in float64
            if self._config.learner in LEARNERS or isinstance(error, OSError):
                raise
            self._progress.log("note", text=f"In float64 the network fails: {error!r:.200}")
            self._controls = []

    def _findings(self, results: Results) -> Iterator[str]:
        near_chance = ", ".join(map(str, self._scores.steps_near_chance(self._done)))
        if near_chance and self._config.tracked:
            yield _NEAR_CHANCE.format(steps=near_chance, order="", images="")
        elif near_chance and not self._config.trained_here:
            yield _NEAR_CHANCE.format(steps=near_chance, **_ANALYZE_FLAGS)
        flat = [pair for pair in results.pairs if pair.normaliser == 0]
        if flat:
            yield (
                f"Network {flat[0].t} gives step {flat[0].k}'s probes the same output with every "
                "patch masked. So its normaliser is zero, and the normalised interactions are "
                "undefined."
            )

    def _publish_live(self, pause: float = 0) -> None:
        """So that charts are live. It takes a tenth of the time at most, and less with a `pause`.

        Finished results stand until new ones are, and a tracked step counts only once it is whole.
        """
        if self._config.tracked or (self._earlier and self._earlier.finished):
            return
        began = time.monotonic()
        if began >= self._next_publication + pause:
            self._run.publish(self._live_results())
            self._next_publication = began + 10 * (time.monotonic() - began)

    def _measurer_for(self, probing: Probing) -> Measurer:
        def on_probe(fresh: bool) -> None:
            is_rounding_control = probing.precision != self._probing.precision  # it costs little
            share = 0 if is_rounding_control else 1 / self._enumerations
            self._progress.measured(share, self._done, fresh)

        kind = LearnerMeasurer if self._config.trained_here else Measurer
        on_pair = self._on_pair if probing == self._probing else None
        live = self._scale == "demo"
        return kind(self._run, self._config, probing, self._images, on_probe, on_pair, live)

    def _on_pair(self, k: int, t: int, probes: int) -> None:
        self._means.count(k, t, probes)
        # A pair that has just begun would take the intervals off a live chart.
        if probes >= FEWEST_PROBES or self._probing.probes < FEWEST_PROBES:
            self._publish_live(_PAUSE)

    def _enumerations_after(self, done: int) -> int:
        """How often a probe is measured under a network, in the steps that are to come."""
        steps = range(done + 1, len(self._config.steps) + 1)
        pairs = sum(steps)  # network t is measured on the probes of t steps
        if self._config.trained_here:
            pairs += len(steps) - 1  # those of Eq. 21
        if self._both_maskings:
            pairs += len(steps)
        return self._probing.probes * pairs


def finish(run: Run, results: Results) -> None:
    """Save the results as finished, with all that the saved outputs can add to them."""
    run.publish(replace(readings.completed(run, results), finished=True))
