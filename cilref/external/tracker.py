"""`Tracker`: measure a model from inside its own training loop, into an ordinary run folder.

The folder keeps probes and their outputs, and neither weights nor test data. A step counts once
results.json has it.
"""

import operator
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cilref.config import ANALYSED, MAX_VARIABLES, Config, InputError, Options, Probing
from cilref.data.files import digests
from cilref.enumeration.calling import baseline_like, measurable
from cilref.external import waiting
from cilref.external.loaders import LoaderImages, Scored, TrackedStep, labels_of, own_randomness
from cilref.interactions import GRID, patch_cells, patch_variables
from cilref.runs.measuring import Foreign
from cilref.runs.probes import Probes
from cilref.runs.progress import Listener, Progress
from cilref.runs.recorder import Recorder, finish
from cilref.runs.results import Results
from cilref.runs.store import Run, Saved, differences
from cilref.splits import draw_patches, step_classes

_OPEN: "weakref.WeakValueDictionary[Path, Tracker]" = weakref.WeakValueDictionary()


class Tracker:
    """Call `add` after each step of your own training. docs/library.md has examples.

    probes: the images measured for each step. name, seed: what lists and legends call the run; the
    name defaults to the folder's. classes: classes[label] is that class's name. baseline: what a
    masked patch takes, by default the mean of the first step's inputs. patches: cells of the 8×8
    grid or groups of cells, by default `variables` cells. probe_seed: draws those, and the probes.
    max_order: measure only the orders up to this one, which takes far fewer passes.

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
        max_order: int | None = None,
    ) -> None:
        probes, seed, probe_seed = map(operator.index, (probes, seed, probe_seed))
        max_order = None if max_order is None else operator.index(max_order)
        Options(  # it checks the limits
            probes=probes,
            seed=seed,
            variables=variables,
            probe_seed=probe_seed,
            max_order=max_order,
        )
        if isinstance(classes, int | str):
            raise InputError(f"classes holds a name for each label, and cannot be {classes!r}")
        cells = draw_patches(variables, probe_seed) if patches is None else _checked(patches)
        self._probing = Probing(probes, cells, probe_seed, max_order=max_order)
        self._config = Config("tracked", (), (), ANALYSED, "external", 0, seed=seed, name=name)
        self._classes = classes.tolist() if isinstance(classes, Tensor) else classes
        self._baseline, self._masking = None, "mean"  # the second begins the run's fingerprint
        if baseline is not None:
            self._baseline = torch.as_tensor(baseline).detach().to("cpu", torch.float64, copy=True)
            self._masking = digests({"": self._baseline})[""]
        self._step = 0  # the latest that this tracker has taken
        self._data: dict[int, Any] = {}  # by step: where its test images are
        self._warned: set[str] = set()

        self._run = run = Run(Path(out).expanduser().resolve())
        self._check_folder()
        if earlier := _OPEN.get(run.folder):  # as when a notebook's cell is run again
            earlier.close()
        self._status = _Status(run)
        self._end, _OPEN[run.folder] = weakref.finalize(self, self._status.end), self
        if not (steps := self._recorded()):
            run.save(self._saved([]))
        run.log("start")
        self._status.doing("training", len(steps) + 1)

    def add(self, model: Callable[..., Any], data: Any) -> Results:
        """Score and measure the model of the step that has just ended. -> the results so far.

        model: a module, or any callable from a batch of inputs to logits. data: the step's test
        data, as a DataLoader, a Dataset or a pair of tensors. A label is a column of the logits,
        and the labels not seen before are the step's classes.
        """
        if not self._end.alive:
            raise InputError(f"this tracker is closed: make a new one on {self._run.folder}")
        try:
            self._status.doing("scoring", self._step + 1)
            with own_randomness():
                self._add(model, data)
        except BaseException as error:
            self._status.report(error)
            raise
        self._status.added(self._step)
        results = self._run.scored()
        for note in set(results.notes) - self._warned:
            warnings.warn(note, stacklevel=2)
        self._warned |= set(results.notes)
        return results

    def close(self) -> None:
        """End the run, and let go of its folder and of the test data."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._end.detach():
            self._data = {}
            self._status.end(error)

    def _add(self, model: Callable[..., Any], data: Any) -> None:
        run, recorded = self._run, self._recorded()
        with measurable(model) as f:
            newest = Scored.of(data, f)
            steps = self._steps_until(newest, recorded)
            passes = self._passes(f, newest, steps)
            device = str(f.placed(newest.mean).device)
        t, network = len(steps), Foreign(model, labels_of(steps))
        store = Probes.of(run, self._probing)
        images = LoaderImages(steps, passes, self._baseline_for(newest, t), store)

        def recorder(
            steps: list[TrackedStep], done: int, listen: Listener | None = None
        ) -> Recorder:
            made = Recorder(run, self._saved(steps), images, Progress(run, 0, 1, listen))
            made.go_on_after(done)
            return made

        if not (repeated := t <= len(recorded) and recorder(steps, 0).holds(t, network)):
            if self._status.was_finished() and self._step < len(recorded):
                raise InputError(
                    f"{run.folder} holds a finished run, and this model is not its step {t}: use "
                    "another folder. To go on with that run, first add its last model again"
                )
            aside = run.go_back_to(t - 1)
            if t <= len(recorded):
                kept = steps[:-1]
                self._publish(kept, recorder(kept, t - 1).results() if kept else None)
                other = f"{run.folder} holds another network for step {t}"
                warnings.warn(f"{other}, so that run is now in {aside}", stacklevel=3)
        if t == 1 and not repeated:
            run.remove("probes-*/**/*")
        run.log("start", device=device)
        with waiting.showing(network, images.baseline, self._probing, t) as listen:
            (ours := recorder(steps, t - 1, listen)).add_step(network)
        if not repeated:
            self._publish(steps, ours.results())
        self._step, self._data = t, {k: each.data for k, each in enumerate(passes, 1)}

    def _check_folder(self) -> None:
        """Earlier networks are gone, so they cannot be measured in another way."""
        run, name = self._run, self._config.name
        if not run.has_begun():
            run.check(self._config, "")
        elif not (saved := run.saved()).config.tracked:
            raise InputError(f"{run.folder} holds a run that is no tracker's: use another folder")
        elif run.results():
            name = name or saved.config.name
            stored = {"name": saved.config.name, "seed": saved.config.seed}
            other = differences(stored, {"name": name, "seed": self._config.seed})
            other = other or differences(vars(saved.probing), vars(self._probing))
            if other or saved.fingerprint.split()[0] != self._masking:
                raise InputError(
                    f"{run.folder} holds a run with other settings ({other or 'the baseline'}): "
                    "use another folder"
                )
        self._config = replace(self._config, name=name or run.folder.name)

    def _recorded(self) -> list[TrackedStep]:
        if not (results := self._run.has_begun() and self._run.results()):
            return []
        labels, names = results.config.labels or (), results.classes
        parts = [slice(new.start, new.stop) for new in step_classes(results.steps)]
        fingerprints = self._run.saved().fingerprint.split()[1:]
        pairs = zip(parts, fingerprints, strict=False)
        return [TrackedStep(labels[part], names[part], each) for part, each in pairs]

    def _saved(self, steps: list[TrackedStep]) -> Saved:
        config = replace(
            self._config,
            classes=tuple(name for step in steps for name in step.names),
            steps=tuple(len(step.labels) for step in steps),
            labels=tuple(labels_of(steps)),
        )
        fingerprint = " ".join([self._masking, *(step.fingerprint for step in steps)])
        return Saved(config, self._probing, Options(), fingerprint)

    def _publish(self, steps: list[TrackedStep], results: Results | None) -> None:
        self._run.save(self._saved(steps))
        if results:
            self._run.publish(results)
        else:
            self._run.remove("results.json")

    def _steps_until(self, newest: Scored, recorded: list[TrackedStep]) -> list[TrackedStep]:
        """The steps up to the one that this data is of, which a restarted loop may repeat."""
        labels = set(newest.labels.tolist())
        if new := sorted(labels.difference(labels_of(recorded))):
            names = [*map(self._class_name, new)]
            steps = [*recorded, TrackedStep(new, names, newest.fingerprint(new))]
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
        if (highest := max(labels_of(steps))) >= (outputs := newest.logits.shape[1]):
            raise InputError(
                f"a label is a column of the logits: there are {outputs}, and a label {highest}"
            )
        return steps

    def _passes(
        self, f: Callable[..., Any], newest: Scored, steps: list[TrackedStep]
    ) -> list[Scored]:
        """For each step, a pass over data that holds it. The newest data is best: if it holds the
        older classes too, the older data need be neither read nor kept."""
        passes, older = [], newest
        for k, step in enumerate(steps, 1):
            found = newest
            if newest.fingerprint(step.labels) != step.fingerprint and k in self._data:
                if older.data is not self._data[k]:
                    older = Scored.of(self._data[k], f)
                found = older
            if found.fingerprint(step.labels) == step.fingerprint:
                passes.append(found)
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
        return passes

    def _baseline_for(self, newest: Scored, t: int) -> Tensor:
        """It is fixed at the first step."""
        if t > 1 and self._probing.probes:
            return baseline_like(Probes.of(self._run, self._probing).baseline(), newest.mean)
        return newest.mean if self._baseline is None else baseline_like(self._baseline, newest.mean)

    def _class_name(self, label: int) -> str:
        try:
            return str(label if self._classes is None else self._classes[label])
        except LookupError:
            raise InputError(f"classes has no name for label {label}") from None


class _Status:
    """Of a run whose loop is someone else's, and does not say when it ends.

    It holds the run's lock until `end`, so the run is "running" between steps too.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._process, self._held = run, os.getpid(), ExitStack()
        self._held.enter_context(run.writing(patience=2))
        self._old_error = _uncaught()
        self._added = False  # has any call of `add` returned?
        self._reported = False  # does the latest event already say how it ended?
        # Release 0.2 called the results finished after every step, so the events must agree.
        ended = any(event["event"] == "finished" for event in run.events()[0])
        results = run.earlier_results() if ended else None
        self._finished_steps = results.steps_done if results and results.finished else 0
        run.tidy()

    def was_finished(self) -> bool:
        """Did an earlier loop end well, with the steps that the folder holds now?"""
        return self._finished_steps > 0 and self._finished_steps == self._run.steps_done()

    def doing(self, what: str, step: int) -> None:
        """How many steps there will be is not known, so neither is the time left."""
        self._reported = False
        self._run.log("progress", step=step, doing=what, done=None, left=None)

    def added(self, step: int) -> None:
        self._added, self._old_error = True, _uncaught()
        self.doing("training", step + 1)

    def report(self, error: BaseException | None) -> None:
        """Log how the loop, or one call of `add`, has ended."""
        self._reported = True
        with suppress(OSError, InputError):  # the folder may be gone, or its disk full
            if self.was_finished():
                self._run.log("finished")
            elif self._added and error is None:
                finish(self._run, self._run.scored())
                self._run.log("finished")
            else:
                self._run.log_failure(error or KeyboardInterrupt())

    def end(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._process:  # a DataLoader's forked worker has a copy
            return
        with self._held:
            if not self._reported:
                self.report(error or (None if _uncaught() is self._old_error else _uncaught()))


def _uncaught() -> BaseException | None:
    """The exception that is ending the program, or that last ended a notebook's cell."""
    return getattr(sys, "last_value", None)


def _checked(patches: Sequence[int | Sequence[int]]) -> tuple[Any, ...]:
    try:
        patch_variables(patches, GRID, GRID)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not 1 <= len(patches) <= MAX_VARIABLES:
        raise InputError(f"{len(patches)} patches: n is 1 to {MAX_VARIABLES}")
    return tuple(cells[0] if len(cells) == 1 else (*cells,) for cells in map(patch_cells, patches))
