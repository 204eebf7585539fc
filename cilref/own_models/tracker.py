"""`Tracker`: measure a model from inside its own training loop, into an ordinary run folder.

The folder keeps probes and their outputs, and neither weights nor test data. A step counts once
results.json has it.
"""

import operator
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cilref.commands.options import Options
from cilref.config import ANALYSED, MAX_VARIABLES, Config, InputError, Probing
from cilref.data.storage import digests
from cilref.enumeration.calling import measurable
from cilref.enumeration.conversions import baseline_like
from cilref.enumeration.modes import cpu_by_default
from cilref.interactions import GRID, patch_cells, patch_variables
from cilref.measuring.means import PairMeans
from cilref.measuring.measurers import Foreign
from cilref.measuring.recorder import Recorder
from cilref.measuring.scores import with_refitted
from cilref.own_models import progress_bar
from cilref.own_models.loaders import own_randomness
from cilref.own_models.refitting import refitted_accuracies
from cilref.own_models.status import Status
from cilref.own_models.tracked_images import DataPass, TrackedImages, TrackedStep, labels_of
from cilref.runs import upgrade
from cilref.runs.outputs import SavedOutputs
from cilref.runs.progress import Listener, Progress
from cilref.runs.results import Results
from cilref.runs.settings import SavedSettings, differences
from cilref.runs.store import Run
from cilref.splits import step_classes

_Function = Callable[..., Any]
_OPEN: "weakref.WeakValueDictionary[Path, Tracker]" = weakref.WeakValueDictionary()


class Tracker:
    """Call `add` after each step of your own training. docs/library.md has examples.

    probes: the images measured for each step. name, seed: what lists and legends call the run; the
    name defaults to the folder's. classes: classes[label] is that class's name. baseline: what a
    masked patch takes, by default the mean of the first step's inputs. patches: cells of the 8×8
    grid or groups of cells, by default `variables` cells. probe_seed: draws those, and the probes.
    max_order: measure only the orders up to this one, which takes far fewer passes. regions: in
    place of the patches, N×N regions that cover the image. precision: that of the masked passes.

    The run counts as finished once the loop says so, by `close` or at the end of a `with` block.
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
        regions: int | None = None,
        precision: str = "float32",
    ) -> None:
        options = _options(
            precision,
            probes=probes,
            seed=seed,
            variables=variables,
            probe_seed=probe_seed,
            max_order=max_order,
            regions=regions,
        )
        if isinstance(classes, int | str):
            raise InputError(f"classes holds a name for each label, and cannot be {classes!r}")
        self._probing = _probing(options, patches)
        self._config = Config(
            "tracked", (), (), ANALYSED, "external", 0, seed=options.seed, name=name
        )
        self._classes = classes.tolist() if isinstance(classes, Tensor) else classes
        self._baseline = None
        self._masking = "mean"  # it begins the run's fingerprint
        if baseline is not None:
            self._baseline = torch.as_tensor(baseline).detach().to("cpu", torch.float64, copy=True)
            self._masking = digests({"": self._baseline})[""]
        self._step = 0  # the latest that this tracker has taken
        self._data: dict[int, Any] = {}  # by step: where its test images are
        self._warned: set[str] = set()
        self._handled: BaseException | None = None  # what the loop was handling at the latest step

        self._run = Run(Path(out).expanduser().resolve())
        self._check_folder()
        self._open()
        self._store = SavedOutputs.of(self._run, self._probing)
        self._means = PairMeans(self._store)

    def add(self, model: _Function, data: Any, features: _Function | None = None) -> Results:
        """Score and measure the model of the step that has just ended. -> the results so far.

        model: a module, or any callable from a batch of inputs to logits. data: the step's test
        data, as a DataLoader, a Dataset or a pair of tensors. A label is a column of the logits,
        and the labels not seen before are the step's classes. features: a module or a function from
        a batch of inputs to what the head reads, [B, D], which gives `refitted_accuracy`.
        """
        if not self._end.alive:
            raise InputError(f"this tracker is closed: make a new one on {self._run.folder}")
        try:
            self._status.doing("scoring", self._step + 1)
            with own_randomness(), cpu_by_default():
                self._add(model, data, features)
        except BaseException as error:
            self._status.report(error)
            raise
        self._status.added(self._step)
        self._handled = sys.exception()
        results = self._run.scored()
        for note in set(results.notes) - self._warned:
            warnings.warn(note, stacklevel=2)
        self._warned |= set(results.notes)
        return results

    def close(self) -> None:
        """Say that the loop has finished, and let go of the folder and of the test data."""
        error = sys.exception()  # there is one if a crash has led to an `except` or a `finally`
        self.__exit__(None, None if error is self._handled else error, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if self._end.alive:
                self._status.conclude(error)
        finally:
            self._let_go()

    def _open(self) -> None:
        """Take the folder, and hold it until this tracker is closed or collected."""
        run = self._run
        earlier = _OPEN.get(run.folder)
        if earlier:  # as when a notebook's cell is run again
            earlier._let_go()
        self._status = Status(run)
        self._end = weakref.finalize(self, self._status.end)
        _OPEN[run.folder] = self
        steps = self._recorded()
        if not steps:
            run.save(self._without_steps())
        run.log("start")
        self._status.doing("training", len(steps) + 1)

    def _let_go(self) -> None:
        self._data = {}
        self._end()

    def _add(self, model: _Function, data: Any, features: _Function | None) -> None:
        images, device = self._read(model, data, features)  # it refuses before anything is written
        steps = images.steps
        t = len(steps)
        network = Foreign(model, labels_of(steps))
        is_repeat = self._is_repeat(network, images)
        if not is_repeat:
            self._make_room(steps, images)

        self._run.log("start", device=str(device))
        with progress_bar.showing(t) as listen:
            recorder = self._recorder(steps, images, t - 1, listen)
            recorder.add_step(network)
        if is_repeat:
            self._update_step(images)
        else:
            self._store.flush(t)
            self._run.save(self._saved(steps, images))
            self._run.publish(recorder.results())
        self._step = t
        self._data = {k: each.data for k, each in enumerate(images.passes, 1)}

    def _read(
        self, model: _Function, data: Any, features: _Function | None
    ) -> tuple[TrackedImages, torch.device]:
        """Pass the model over the test data of every step so far. Also gives the model's device."""
        recorded = self._recorded()
        with measurable(model) as f:
            newest = DataPass.of(data, f)
            steps = self._steps_until(newest, recorded)
            passes = self._passes(f, newest, steps)
            device = f.placed(newest.mean).device
            _check_single_image(f, newest.mean)
        refitted = None
        if features is not None:
            refitted = refitted_accuracies(features, steps, passes, device)
        baseline = self._baseline_for(newest, len(steps))
        return TrackedImages(steps, passes, baseline, self._store, refitted), device

    def _is_repeat(self, network: Foreign, images: TrackedImages) -> bool:
        """Does the folder already hold the newest step, from this network and this data?"""
        steps = images.steps
        t = len(steps)
        recorded = self._recorded()
        if t > len(recorded) or recorded[t - 1].fingerprint != steps[-1].fingerprint:
            return False
        saved = self._saved(steps, images)
        return Recorder(self._run, saved, images, Progress(self._run, 0, 1)).holds(t, network)

    def _update_step(self, images: TrackedImages) -> None:
        """A repeated step may come with its data in another order, and with features."""
        images.renumber(self._saved(images.steps, images).probing)
        self._store.flush(len(images.steps))
        if images.refitted:
            stored = self._run.scored()
            refitted = with_refitted(stored, images.refitted)
            self._run.publish(replace(stored, refitted_accuracy=refitted))

    def _recorder(
        self,
        steps: list[TrackedStep],
        images: TrackedImages,
        done: int,
        listen: Listener | None = None,
    ) -> Recorder:
        saved = self._saved(steps, images)
        recorder = Recorder(self._run, saved, images, Progress(self._run, 0, 1, listen))
        recorder.go_on_after(done, self._means)
        return recorder

    def _make_room(self, steps: list[TrackedStep], images: TrackedImages) -> None:
        """Take the folder back to before the last of these steps, keeping a copy of its run."""
        run = self._run
        kept = steps[:-1]
        replaces_a_step = run.steps_done() > len(kept)
        aside = run.go_back_to(len(kept))
        if aside and self._status.is_finished():
            Run(aside).log("finished")
        if not kept:
            run.remove("results.json", "probes-*/**/*")
            run.save(self._without_steps())
        elif replaces_a_step:
            run.publish(self._recorder(kept, images, len(kept)).results())
            run.save(self._saved(kept, images))
        if replaces_a_step:
            warnings.warn(
                f"{run.folder} holds another network or other data for step {len(steps)}, so that "
                f"run is now in {aside}",
                stacklevel=4,
            )

    def _check_folder(self) -> None:
        """Earlier networks are gone, so they cannot be measured in another way."""
        run = self._run
        name = self._config.name
        if not run.has_begun():
            run.check(self._config, "")
        elif not run.saved().config.tracked:
            raise InputError(f"{run.folder} holds a run that is no tracker's: use another folder")
        elif run.results():
            name = name or run.saved().config.name
            other = self._other_settings(run.saved(), name)
            if other:
                raise InputError(
                    f"{run.folder} holds a run with other settings ({other}): use another folder"
                )
        self._config = replace(self._config, name=name or run.folder.name)

    def _other_settings(self, saved: SavedSettings, name: str | None) -> str:
        """How a stored run differs from this tracker's, in words."""
        stored = {"name": saved.config.name, "seed": saved.config.seed}
        probing = replace(saved.probing, classes_drawn_from=None)  # that follows from the steps
        same_masking = saved.fingerprint.split()[0] == self._masking
        return (
            differences(stored, {"name": name, "seed": self._config.seed})
            or differences(vars(probing), vars(self._probing))
            or ("" if same_masking else "the baseline")
        )

    def _recorded(self) -> list[TrackedStep]:
        results = self._run.results() if self._run.has_begun() else None
        if not results:
            return []
        labels = results.config.labels or ()
        fingerprints = self._run.saved().fingerprint.split()[1:]
        steps = []
        for new, fingerprint in zip(step_classes(results.steps), fingerprints, strict=False):
            own = slice(new.start, new.stop)
            steps.append(TrackedStep(labels[own], results.classes[own], fingerprint))
        return steps

    def _without_steps(self) -> SavedSettings:
        return SavedSettings(
            replace(self._config, labels=()), self._probing, Options(), self._masking
        )

    def _saved(self, steps: list[TrackedStep], images: TrackedImages) -> SavedSettings:
        """The folder's run with these steps. It goes on drawing its probes as it began."""
        config = replace(
            self._config,
            classes=tuple(name for step in steps for name in step.names),
            steps=tuple(len(step.labels) for step in steps),
            labels=tuple(labels_of(steps)),
        )
        probing = self._probing
        if not upgrade.took_first_classes(self._run.saved()):
            probing = probing.for_steps(config.steps)
        fingerprint = " ".join([self._masking, *(step.fingerprint for step in steps)])
        return SavedSettings(
            config, probing, Options(), fingerprint, images.digest_until(len(steps))
        )

    def _steps_until(self, newest: DataPass, recorded: list[TrackedStep]) -> list[TrackedStep]:
        """The steps up to the one that this data is of."""
        labels = set(newest.labels.tolist())
        earlier = recorded[: self._step or _steps_before(labels, recorded)]
        new = sorted(labels.difference(labels_of(earlier)))
        if not new:
            raise InputError(
                f"the data of step {self._step + 1} has no new class. Call add once a step, with "
                "no data of later classes, and with labels that do not start again at each step"
            )
        names = [self._class_name(label) for label in new]
        steps = [*earlier, TrackedStep(new, names, newest.fingerprint(new))]
        if len(steps[0].labels) < 2:
            raise InputError("the first step needs two classes: with one, log-odds are infinite")
        highest = max(labels_of(steps))
        outputs = newest.logits.shape[1]
        if highest >= outputs:
            raise InputError(
                f"a label is a column of the logits: there are {outputs}, and a label {highest}"
            )
        return steps

    def _passes(
        self, f: Callable[..., Any], newest: DataPass, steps: list[TrackedStep]
    ) -> list[DataPass]:
        """For each step, a pass over data that holds it. The newest data is best: if it holds the
        older classes too, the older data need be neither read nor kept."""
        passes = []
        older = newest
        for k, step in enumerate(steps, 1):
            found = newest
            if newest.fingerprint(step.labels) != step.fingerprint and k in self._data:
                if older.data is not self._data[k]:
                    older = DataPass.of(self._data[k], f)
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

    def _baseline_for(self, newest: DataPass, t: int) -> Tensor:
        """It is fixed at the first step."""
        if t > 1 and self._probing.probes:
            return baseline_like(self._store.baseline(), newest.mean)
        return newest.mean if self._baseline is None else baseline_like(self._baseline, newest.mean)

    def _class_name(self, label: int) -> str:
        try:
            return str(label if self._classes is None else self._classes[label])
        except LookupError:
            raise InputError(f"classes has no name for label {label}") from None


def _steps_before(labels: set[int], recorded: list[TrackedStep]) -> int:
    """How many of the folder's steps come before a loop whose first data has these labels."""
    met = [k for k, step in enumerate(recorded) if labels.intersection(step.labels)]
    if not all(labels.issuperset(recorded[k].labels) for k in met):
        return 0  # the loop divides the classes in another way, so it is a new run
    if labels.difference(labels_of(recorded)):
        return len(recorded)
    return met[-1]


def _check_single_image(f: Callable[[Tensor], Tensor], x: Tensor) -> None:
    try:
        f(x[None].clone())
    except ValueError as error:  # as from a BatchNorm1d without running statistics
        raise InputError(
            f"the model fails on a batch of one image, on which interactions are defined: {error}. "
            "If a BatchNorm causes this, train it with running statistics"
        ) from error


def _options(precision: str, **numbers: int | None) -> Options:
    """The keywords as flags, which know their limits."""
    whole: dict[str, Any] = {
        name: operator.index(number) for name, number in numbers.items() if number is not None
    }
    try:
        return Options(precision=precision, **whole)
    except InputError as error:
        as_keywords = re.sub(r"--([\w-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise InputError(as_keywords) from None


def _probing(options: Options, patches: Sequence[int | Sequence[int]] | None) -> Probing:
    if options.regions and patches is not None:
        raise InputError("regions replaces patches and variables: give only one")
    return Probing(
        probes=options.probes or 0,
        patches=options.measured_patches if patches is None else _checked(patches),
        seed=options.probe_seed,
        precision=options.precision,
        max_order=options.max_order,
    )


def _checked(patches: Sequence[int | Sequence[int]]) -> tuple[Any, ...]:
    try:
        patch_variables(patches, GRID, GRID)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not 1 <= len(patches) <= MAX_VARIABLES:
        raise InputError(f"{len(patches)} patches: n is 1 to {MAX_VARIABLES}")
    return tuple(cells[0] if len(cells) == 1 else (*cells,) for cells in map(patch_cells, patches))
