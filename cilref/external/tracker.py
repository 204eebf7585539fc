"""`Tracker`: measure a model from inside its own training loop, into an ordinary run folder."""

import operator
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cilref.config import ANALYSED, MAX_VARIABLES, Config, InputError, Options, Probing
from cilref.enumeration.calling import Measurable, measurable
from cilref.external.lifetime import Lifetime
from cilref.external.loaders import Reading, own_randomness
from cilref.external.record import Record, Step, labels_of
from cilref.files import digests
from cilref.interactions import GRID, patch_cells, patch_variables
from cilref.runs.results import Results
from cilref.runs.store import Run
from cilref.splits import draw_patches

_OPEN: "weakref.WeakValueDictionary[Path, Tracker]" = weakref.WeakValueDictionary()


class Tracker:
    """Call `add` after each step of your own training. docs/own-models.md has examples.

    probes: the images measured for each step. name, seed: what lists and legends call the run; the
    name defaults to the folder's. classes: classes[label] is that class's name. baseline: what a
    masked patch takes, by default the mean of the first step's inputs. patches: cells of the 8×8
    grid or groups of cells, by default `variables` cells. probe_seed: draws those, and the probes.

    The run ends with the program, or earlier by `close` or at the end of a `with` block.
    """

    def __init__(
        self,
        out: str | Path,
        probes: int = 20,
        *,
        name: str | None = None,
        seed: int = 1,
        classes: Sequence[str] | Mapping[int, str] | None = None,
        baseline: Tensor | float | None = None,
        patches: Sequence[int | Sequence[int]] | None = None,
        variables: int = 12,
        probe_seed: int = 0,
    ) -> None:
        probes, seed, probe_seed = map(operator.index, (probes, seed, probe_seed))
        Options(probes=probes, seed=seed, variables=variables, probe_seed=probe_seed)  # the limits
        cells = draw_patches(variables, probe_seed) if patches is None else _checked(patches)
        config = Config("tracked", (), (), ANALYSED, "external", 0, seed=seed, name=name, labels=())
        if isinstance(classes, int | str):
            raise InputError(f"classes holds a name for each label, and cannot be {classes!r}")
        self._classes, self._baseline, masking = classes, None, "mean"
        if baseline is not None:
            self._baseline = torch.as_tensor(baseline).detach().to("cpu", torch.float64, copy=True)
            masking = digests({"": self._baseline})[""]
        self._step = 0  # the latest that this tracker has taken
        self._data: dict[int, Any] = {}  # by step: where its test images are

        self._run = run = Run(Path(out).expanduser().resolve())
        self._record = Record(run, config, Probing(probes, cells, probe_seed), masking)
        if earlier := _OPEN.get(run.folder):  # as when a notebook's cell is run again
            earlier.close()
        self._lifetime = Lifetime(run)
        self._end, _OPEN[run.folder] = weakref.finalize(self, self._lifetime.end), self
        if not (steps := self._record.steps()):
            self._record.keep_only([], torch.zeros(0))
        self._lifetime.begin(len(steps) + 1)

    def add(self, model: Callable[..., Any], data: Any) -> Results:
        """Score and measure the model of the step that has just ended. -> the results so far.

        model: a module, or any callable from a batch of inputs to logits. data: the step's test
        data, as a DataLoader, a Dataset or a pair of tensors. A label is a column of the logits,
        and the labels not seen before are the step's classes.
        """
        if not self._end.alive:
            raise InputError(f"this tracker is closed: make a new one on {self._run.folder}")
        try:
            self._lifetime.doing("scoring")
            with own_randomness(), measurable(model) as f:
                self._add(f, data)
        except BaseException as error:
            self._lifetime.report(error)
            raise
        self._lifetime.added(self._step)
        return self._run.scored()

    def close(self) -> None:
        """End the run, and let go of its folder and of the test data."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._end.detach():
            self._data = {}
            self._lifetime.end(error)

    def _add(self, f: Measurable, data: Any) -> None:
        recorded, reading = self._record.steps(), Reading.of(data, f)
        t = len(steps := self._steps_until(reading, recorded))
        sources, scores = self._score(f, reading, steps)
        if t > len(recorded):
            self._write(f, reading, steps, scores)
        elif not self._record.has_network(f, steps, scores):
            other = f"{self._run.folder} holds another network for step {t}"
            if self._lifetime.was_finished():
                raise InputError(f"{other}, of a run that finished: use another folder")
            warnings.warn(f"{other}: it and any later ones are replaced", stacklevel=3)
            self._write(f, reading, steps, scores)
        self._step, self._data = t, sources

    def _steps_until(self, reading: Reading, recorded: list[Step]) -> list[Step]:
        """The steps up to the one that this data is of, which a restarted loop may repeat."""
        labels = set(reading.labels.tolist())
        if new := sorted(labels.difference(labels_of(recorded))):
            steps = [*recorded, Step(new, [*map(self._class_name, new)], reading.fingerprint(new))]
        else:
            last = max(k for k, step in enumerate(recorded, 1) if labels.intersection(step.labels))
            steps = recorded[:last]
        if len(steps) <= self._step:
            raise InputError(
                f"the data of step {self._step + 1} has no new class. Call add once a step, with "
                "no data of later classes, and with labels that do not start again at each step"
            )
        if self._step and len(steps) > self._step + 1:
            raise InputError(
                f"{self._run.folder} has other classes at step {self._step + 1}: use another folder"
            )
        if len(steps[0].labels) < 2:
            raise InputError("the first step needs two classes: with one, log-odds are infinite")
        return steps

    def _score(
        self, f: Measurable, new: Reading, steps: list[Step]
    ) -> tuple[dict[int, Any], Tensor]:
        """For each step, the data that holds it and its `Reading.scores`. The newest data is best:
        if it holds the older classes too, the older data need be neither read nor kept."""
        sources, scores, older = {}, [], new
        for k, step in enumerate(steps, 1):
            found = new
            if new.fingerprint(step.labels) != step.fingerprint and k in self._data:
                found = older = (
                    older if older.data is self._data[k] else Reading.of(self._data[k], f)
                )
            if found.fingerprint(step.labels) == step.fingerprint:
                sources[k] = found.data
                scores.append(found.scores(step.labels, labels_of(steps)))
            elif k in self._data or found.rows(step.labels).any():
                raise InputError(
                    f"the test data of step {k} has changed since {self._run.folder} recorded it: "
                    "keep each step's data as it was, or use another folder"
                )
            else:
                raise InputError(
                    f"accuracy needs the test data of step {k}, which {self._run.folder} recorded "
                    "before this tracker began. Give data that holds the older classes too, such "
                    "as ConcatDataset(test_sets[: t + 1]), or use another folder for a new run"
                )
        return sources, torch.tensor(scores, dtype=torch.float64)

    def _write(self, f: Measurable, reading: Reading, steps: list[Step], scores: Tensor) -> None:
        record, t, new = self._record, len(steps), steps[-1].labels
        probing, baseline = record.probing, self._baseline_for(reading.mean, t)
        probes = reading.probes(new, probing.probes, probing.seed)
        record.keep_only(steps[:-1], scores[:-1, 2])
        record.probes.save("setup", baseline=baseline)
        for i, (x, label) in enumerate(probes):
            place, image = labels_of(steps).index(label), reading.picture(x, new)
            record.probes.save(f"step-{t}/{i}", label=place, image=image, input=x)
        for k in range(1, t + 1) if probes else ():
            self._lifetime.doing(f"measuring the probes of step {k}", t)
            record.measure(f, steps, k, min(probing.probes, int(scores[k - 1, 2])))
        record.commit(steps, scores)

    def _baseline_for(self, mean: Tensor, t: int) -> Tensor:
        """It is fixed at the first step. `mean` is that of step t's images."""
        if t > 1:
            baseline = self._record.probes.baseline()
        else:
            baseline = mean if self._baseline is None else self._baseline.to(mean.dtype)
        try:
            return baseline.expand_as(mean)
        except RuntimeError:
            shapes = f"{[*baseline.shape]}, does not fit images of {[*mean.shape]}"
            raise InputError(f"the baseline, {shapes}") from None

    def _class_name(self, label: int) -> str:
        try:
            return str(label if self._classes is None else self._classes[label])
        except LookupError:
            raise InputError(f"classes has no name for label {label}") from None


def _checked(patches: Sequence[int | Sequence[int]]) -> tuple[Any, ...]:
    try:
        patch_variables(patches, GRID, GRID)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not 1 <= len(patches) <= MAX_VARIABLES:
        raise InputError(f"{len(patches)} patches: n is 1 to {MAX_VARIABLES}")
    return tuple(cells[0] if len(cells) == 1 else (*cells,) for cells in map(patch_cells, patches))
