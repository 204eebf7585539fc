"""`analyze`: measure networks that were trained elsewhere, into an ordinary run folder."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilref.config import ANALYSED, ANALYZE_OPTIONS, RUNS, InputError, Options, digest
from cilref.data import cifar
from cilref.data.choosing import listed_classes, open_source
from cilref.data.tensors import Data, as_normalisation
from cilref.enumeration.classifiers import exact_mode, logits_of
from cilref.enumeration.modes import Widening
from cilref.files import digests
from cilref.runs import experiment, naming, planning, setup
from cilref.runs.estimates import Costs
from cilref.runs.journal import RunJournal
from cilref.runs.origin import Origin
from cilref.runs.probes import Probes
from cilref.runs.results import Results
from cilref.runs.scores import Scores
from cilref.runs.store import Run
from cilref.splits import step_classes

_Build = Callable[[list[int]], nn.Module]  # from the class counts of the steps so far


def analyze(
    models: Sequence[nn.Module],
    data: str | Path,
    split: str | Sequence[int],
    out: str | Path,
    *,
    name: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    original_ids: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Measure one module for each step, write the run folder `out`, and return its results.json.

    The arguments are the flags of the `analyze` command, such as `class_order=[3, 0, 1, 2]`,
    `size=64` or `probes=20`. The modules are left as they were.
    """
    if unknown := set(options) - set(ANALYZE_OPTIONS):
        raise TypeError(f"analyze() has no option {min(unknown)!r}")
    if (order := options.get("class_order")) is not None:
        options["class_order"] = (order,) if isinstance(order, str) else tuple(map(str, order))
    if not isinstance(split, str):
        split = "+".join(map(str, np.ravel(split)))
    if not all(np.ndim(patch) == 0 for patch in options.get("patches") or ()):
        raise InputError("analyze takes single cells as patches: for groups, use cilref.Tracker")
    _check_distinct(models)
    plan = plan_for(Options(data=str(data), split=split, **options), len(models), name)
    given = Given(plan, lambda steps: models[len(steps) - 1], [*map(repr, models)])
    experiment.complete(given, given.prepare(mean, std, original_ids, Path(out)), lambda _: None)
    for note in given.notes(given.plan.run.scored()):
        warnings.warn(note, stacklevel=2)
    return given.plan.run.read("results.json")


def plan_for(options: Options, networks: int, name: str | None = None) -> planning.Plan:
    """No scale cuts the data here: the networks have learned all the classes of their split."""
    probes = 10 if options.probes is None else options.probes
    options = replace(options, scale="small", probes=probes)
    plan = planning.plan(options, open_source(options), RUNS)
    if networks != len(steps := plan.config.steps):
        raise InputError(f"split {options.split} has {len(steps)} steps, for {networks} networks")
    if options.data == "cifar100":
        cifar.download()
    config = replace(plan.config, learner=ANALYSED, backbone="external", epochs=None, memory=0)
    return replace(plan, config=replace(config, name=name))


@dataclass
class Given(Origin):
    """Networks that are only measured. `code` is what identifies them besides their weights."""

    build: _Build
    code: list[str]

    def prepare(self, mean: Any, std: Any, original_ids: bool, out: Path | None) -> Data:
        """Try every network before anything is written, and name the run after them."""
        plan, classes = self.plan, self.plan.config.classes
        data = _normalised(setup.data(plan, setup.device(plan.options.device)), mean, std)
        ids = listed_classes(plan.options, plan.source) if original_ids else classes
        self._outputs, weights = [ids.index(name) for name in classes], []
        for t in range(1, len(plan.config.steps) + 1):
            weights.append(digest(digests(self._network(t, data).state_dict())))
        source = digest([self.code, weights, self._outputs, data.mean.tolist(), data.std.tolist()])
        config = replace(plan.config, source=source)
        self.plan = replace(plan, config=config, run=Run(out or RUNS / naming.folder_name(config)))
        self.plan.run.check(config, data.fingerprint)
        if self.plan.run.has_begun() and self.plan.run.saved().config.source == source:
            self._check_outputs(data)
        return data

    def networks(self, data: Data, journal: RunJournal) -> Iterator[tuple[nn.Module, bool]]:
        for t in range(1, len(self.plan.config.steps) + 1):
            journal.begin(t)
            yield self._network(t, data), True

    def costs(self) -> Costs:
        return Costs(images=[], training=[], measuring=1)

    def check_finished(self) -> None:
        pass

    def notes(self, results: Results) -> Iterator[str]:
        def guessing(accuracy: float | None, classes: int) -> bool:
            return classes > 1 and (accuracy or 0) < 1 / classes + min(1 / classes, 0.15)

        if steps := ", ".join(
            str(k + 1)
            for k, new in enumerate(step_classes(results.steps)[: results.steps_done])
            if guessing(results.accuracy[k][k], new.stop)
            or guessing(results.within_step_accuracy[k][k], len(new))
        ):
            yield (
                f"Warning: accuracy is near chance on the classes just learned at step {steps}. "
                "Likely causes: the class order (--class-order), the normalisation (--mean, "
                "--std), the input size (--size), a head in the data's own order (--original-ids), "
                "the --split, or checkpoints out of order."
            )

    def _check_outputs(self, data: Data) -> None:
        """Equal weights are not enough: a tensor or a setting outside them may have changed."""
        config, run = self.plan.config, self.plan.run
        probing, earlier = run.saved().probing, run.earlier_results()
        probes, scores = Probes.of(run, probing), Scores(config, data, None)
        variables, baseline = data.variables(probing.patches), data.baseline
        games = {}
        for k in range(1, len(config.steps) + 1):
            with suppress(InputError, KeyError):  # it is not measured yet, damaged, or no image
                probe = probes.probe(k, 0)
                x = data.normalise(torch.from_numpy(probe["image"]).permute(2, 0, 1))
                if probing.other_cells == "masked":
                    x = x.where(variables.to(x.device) != 0, baseline)
                games[k] = x, baseline, variables, int(probe["label"])
        for t in range(1, len(config.steps) + 1):
            network, same = self._network(t, data), True
            if probed := [k for k in games if probes.has(k, 0, t)]:
                with exact_mode(network):
                    same = all(probes.came_from(k, 0, t, network, *games[k]) for k in probed)
            elif earlier and t <= earlier.steps_done:
                scores.add(t, network, scored_before=False)
                saved = [row[t - 1] for row in earlier.accuracy[:t]]
                same = scores.accuracy[:t, t - 1].tolist() == saved
            if not same:
                raise InputError(
                    f"network {t} gives other outputs than {run.folder} holds, from the same "
                    "weights: something outside its state_dict has changed. Use another --out"
                )

    def _network(self, t: int, data: Data) -> nn.Module:
        steps = list(self.plan.config.steps[:t])
        with torch.random.fork_rng(devices=[]):
            model = _SeenClasses(_copy(self.build(steps.copy())), self._outputs[: sum(steps)])
            _try(model.to(data.device, torch.float32).eval(), data, t)
        return model


class _SeenClasses(nn.Module):
    """The logits of the classes seen so far, even from a head that has all classes at once."""

    def __init__(self, model: nn.Module, outputs: list[int]) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs
        self.has_half = True  # beyond its weights, as in `x.half()`; `_try` finds out

    def forward(self, x: Tensor) -> Tensor:
        with Widening() if self.has_half else nullcontext():
            logits = logits_of(self.model(x.contiguous()), len(x))
        if logits.shape[1] < (needed := max(self.outputs) + 1):
            raise InputError(f"a network has {logits.shape[1]} outputs, for {needed} classes")
        return logits[:, self.outputs]


def _check_distinct(models: Sequence[nn.Module]) -> None:
    instead = "To measure a model as it changes, or a function, use cilref.Tracker in your loop"
    if isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList):
        raise InputError(f"analyze takes a list with a module for each step. {instead}")
    first: dict[nn.Module, int] = {}
    for t, model in enumerate(models, 1):
        if not isinstance(model, nn.Module):
            raise InputError(f"network {t} is a {type(model).__name__}, not a module. {instead}")
        if (k := first.setdefault(_unwrapped(model), t)) != t:
            raise InputError(
                f"networks {k} and {t} are the same module object, which holds only its latest "
                f"weights. {instead}"
            )


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without torch's own wrappers, such as DataParallel and what `torch.compile` gives."""
    children = list(model.children())
    is_wrapper = type(model).__module__.startswith("torch.") and len(children) == 1
    return _unwrapped(children[0]) if is_wrapper else model


def _copy(model: nn.Module) -> nn.Module:
    """`deepcopy` refuses a tensor that was computed with gradients, such as `weight_norm`'s."""
    values = (value for module in model.modules() for value in vars(module).values())
    computed = [value for value in values if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


def _try(model: _SeenClasses, data: Data, t: int) -> None:
    """Run it on two images. `Widening` is slow, so it stays only if it makes a difference."""
    x, _ = next(data.batches(data.test, [torch.arange(2)]))
    try:
        with exact_mode(model):
            widened, model.has_half = model(x), False
            try:  # on a copy: a buffer may count calls, and the run is named after the buffers too
                model.has_half = not torch.equal(_copy(model)(x), widened)
            except RuntimeError:
                model.has_half = True
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"network {t} fails on images {list(x.shape)}; is --size right? {error!r}"
        ) from error


def _normalised(data: Data, mean: Sequence[float] | None, std: Sequence[float] | None) -> Data:
    if mean is None and std is None:
        return data
    mean, std = (np.ravel(() if given is None else given).tolist() for given in (mean, std))
    if not {len(mean), len(std)} <= {1, 3} or not min(std) > 0:
        raise InputError("--mean and --std go together, with one value or three, and std above 0")
    mean, std = ([float(v) for v in values] * (3 // len(values)) for values in (mean, std))
    shift, scale = as_normalisation(mean, std, data.device)
    return replace(data, mean=shift, std=scale)
