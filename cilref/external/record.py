"""A tracked run's folder. It keeps probes and their outputs, and neither weights nor test data.

A step counts once results.json has it. What a crash leaves of a later one is written again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from cilref.config import Config, InputError, Options, Probing
from cilref.enumeration.calling import Measurable
from cilref.enumeration.classifiers import all_outputs
from cilref.interactions import log_odds, patch_variables
from cilref.runs.probes import Probes, Tally, tensor, zero_normaliser
from cilref.runs.results import Results
from cilref.runs.scores import with_accuracy
from cilref.runs.store import Run, Saved, differences
from cilref.splits import step_classes


@dataclass(frozen=True)
class Step:
    labels: Sequence[int]  # of its classes, sorted
    names: Sequence[str]
    fingerprint: str  # of their test images


def labels_of(steps: Sequence[Step]) -> list[int]:
    """In learning order."""
    return list(chain(*(step.labels for step in steps)))


class Record:
    """`config` has no steps. `masking` names the baseline, and begins the run's fingerprint."""

    def __init__(self, run: Run, config: Config, probing: Probing, masking: str) -> None:
        self.run, self.probing, self.probes = run, probing, Probes.of(run, probing)
        self._config, self._masking = config, masking
        if not run.has_begun():
            run.check(config, "")
        elif not (saved := run.saved()).config.tracked:
            raise InputError(f"{run.folder} holds a run that is no tracker's: use another folder")
        elif run.results():
            self._go_on_from(saved)
        self._config = replace(self._config, name=self._config.name or run.folder.name)
        self._read_pairs(len(self.steps()))

    def steps(self) -> list[Step]:
        if not (results := self.run.has_begun() and self.run.results()):
            return []
        labels, names = results.config.labels or (), results.classes
        parts = [slice(new.start, new.stop) for new in step_classes(results.steps)]
        fingerprints = self.run.saved().fingerprint.split()[1:]
        return [Step(labels[p], names[p], f) for p, f in zip(parts, fingerprints, strict=False)]

    def has_network(self, f: Measurable, steps: list[Step], scores: Tensor) -> bool:
        """Is f the network of the last of these steps, by its accuracies and a few outputs?"""
        results, t = self.run.scored(), len(steps)
        if [row[t - 1] for row in results.accuracy[:t]] != scores[:, 0].tolist():
            return False
        probed = [k for k in results.probe_counts if k <= t]
        return all(self.probes.came_from(k, 0, t, *self._game(f, steps, k, 0)) for k in probed)

    def keep_only(self, steps: list[Step], counts: Tensor) -> None:
        """Remove all of later steps. counts: of each step's test images."""
        t, before, folder = len(steps), len(self.steps()), self.probes.folder.name
        if not steps:
            self.run.remove("results.json", "probes-*/**/*")
            self._save([])
            self._read_pairs(0)
        elif t < before:
            self._read_pairs(t)
            self._publish(steps, self._matrices(t), counts)
        for later in range(t + 1, before + 2):
            self.run.remove(f"{folder}/step-{later}/*", f"{folder}/step-*/*-{later}.np?")

    def measure(self, f: Measurable, steps: list[Step], k: int, count: int) -> None:
        """Eq. 1 on all masked copies of step k's probes. f is the network of the last step."""
        for i in range(count):
            of_seen, x, baseline, variables, label = self._game(f, steps, k, i)
            logits = all_outputs(of_seen, x, baseline, variables, self.probes.n)
            values = log_odds(logits.cpu(), label)
            if not values.isfinite().all():
                raise InputError(f"the log-odds of a probe of step {k} are not all finite")
            self.probes.write(k, i, len(steps), values, logits)
        self._tally.update(self.probes, k, len(steps), count)

    def commit(self, steps: list[Step], scores: Tensor) -> None:
        """scores: for each step its accuracy, its accuracy within the step, and its images."""
        t = len(steps)
        matrices = torch.nn.functional.pad(self._matrices(t - 1), (0, 1, 0, 1), value=torch.nan)
        matrices[:, :, -1] = scores[:, :2].T
        self._publish(steps, matrices, scores[:, 2])
        self.run.log("step", step=t, just_learned=float(scores[-1, 0]))

    def _go_on_from(self, saved: Saved) -> None:
        """Earlier networks are gone, so they cannot be measured in another way."""
        old, new = saved.config, self._config
        self._config = new = replace(new, name=new.name or old.name)
        other = differences(replace(new, name=old.name, seed=old.seed), new)
        other = other or differences(saved.probing, self.probing)
        if other or saved.fingerprint.split()[0] != self._masking:
            raise InputError(
                f"{self.run.folder} holds a run with other settings ({other or 'the baseline'}): "
                "use another folder"
            )

    def _game(
        self, f: Measurable, steps: list[Step], k: int, i: int
    ) -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor, Tensor, int]:
        """f on the classes seen; a probe's input, baseline and variables; its column among them."""
        probe, seen = self.probes.probe(k, i), labels_of(steps)
        x, baseline = f.placed(torch.from_numpy(probe["input"])), f.placed(self.probes.baseline())
        variables = patch_variables(self.probing.patches, *x.shape[-2:])
        return lambda x: f(x)[:, seen], x, baseline, variables, int(probe["label"])

    def _read_pairs(self, t: int) -> None:
        self._tally = Tally()
        for pair in self.run.scored().pairs if t else ():
            if pair.t <= t:
                self._tally.update(self.probes, pair.k, pair.t, pair.probes)

    def _matrices(self, t: int) -> Tensor:
        """The accuracy, and that within each step, of the first t steps. -> [2, t, t]."""
        if not t:
            return torch.empty(2, 0, 0, dtype=torch.float64)
        results = self.run.scored()
        return tensor([results.accuracy, results.within_step_accuracy])[:, :t, :t]

    def _config_of(self, steps: list[Step]) -> Config:
        names = tuple(chain(*(step.names for step in steps)))
        sizes = tuple(len(step.labels) for step in steps)
        return replace(self._config, classes=names, steps=sizes, labels=tuple(labels_of(steps)))

    def _save(self, steps: list[Step]) -> None:
        fingerprint = " ".join([self._masking, *(step.fingerprint for step in steps)])
        self.run.save(Saved(self._config_of(steps), self.probing, Options(), fingerprint))

    def _publish(self, steps: list[Step], matrices: Tensor, counts: Tensor) -> None:
        config = self._config_of(steps)
        blank = Results(
            config=config,
            probing=self.probing,
            data=config.data,
            scale="external",
            learner=config.learner,
            classes=list(config.classes),
            steps=list(config.steps),
            finished=True,  # every step that it lists is measured
        )
        results = self._tally.fill(with_accuracy(blank, matrices[0], matrices[1], counts))
        results = replace(results, notes=zero_normaliser(results))
        if len(steps) < len(self.steps()):  # config.json never has fewer steps than results.json
            self.run.publish(results)
        self._save(steps)
        self.run.publish(results)
