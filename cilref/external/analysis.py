"""`analyze`: measure networks that were trained elsewhere, into an ordinary run folder."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilref.config import ANALYSED, ANALYZE_OPTIONS, RUNS, InputError, Options, digest
from cilref.data import cifar
from cilref.data.choosing import listed_classes, open_source
from cilref.data.files import digests
from cilref.data.tensors import Data, as_normalisation
from cilref.enumeration.calling import measurable
from cilref.runs import experiment, naming, planning, setup
from cilref.runs.images import DataImages
from cilref.runs.measuring import Foreign
from cilref.runs.planning import Plan
from cilref.runs.progress import Listener, Progress
from cilref.runs.recorder import Recorder
from cilref.runs.store import Run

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
    options = {key: v.tolist() if hasattr(v, "tolist") else v for key, v in options.items()}
    if options.get("class_order") is not None:
        options["class_order"] = tuple(map(str, np.ravel(options["class_order"])))
    if not isinstance(split, str):
        split = "+".join(map(str, np.ravel(split)))
    if not all(np.ndim(patch) == 0 for patch in options.get("patches") or ()):
        raise InputError("analyze takes single cells as patches: for groups, use cilref.Tracker")
    _check_distinct(models)
    plan = plan_for(Options(data=str(data), split=split, **options), len(models), name)
    networks = lambda steps: models[len(steps) - 1], [*map(repr, models)]
    analysis = prepare(plan, *networks, mean, std, original_ids, Path(out))
    analysis.measure()
    for note in analysis.plan.run.scored().notes:
        warnings.warn(note, stacklevel=2)
    return analysis.plan.run.read("results.json")


def plan_for(options: Options, networks: int, name: str | None = None) -> Plan:
    """No scale cuts the data here: the networks have learned all the classes of their split."""
    probes = 10 if options.probes is None else options.probes
    options = replace(options, scale="small", probes=probes)
    plan = planning.plan(options, open_source(options), RUNS)
    if networks != len(steps := plan.config.steps):
        raise InputError(f"split {options.split} has {len(steps)} steps, for {networks} networks")
    if not plan.source.has_test_images:
        raise InputError(
            f"{options.data} has no test images, and the networks may have trained on all the "
            "others. Add a test folder, a test.txt, or x_test and y_test"
        )
    if options.data == "cifar100":
        cifar.download()
    config = replace(plan.config, learner=ANALYSED, backbone="external", name=name)
    config = replace(config, epochs=None, memory=0, head_decay="plain")
    return replace(plan, config=config)


@dataclass
class Analysis:
    plan: Plan
    data: Data
    build: _Build
    columns: list[int]  # of the logits, for each class in learning order

    def measure(self, listen: Listener | None = None) -> None:
        run = self.plan.run
        with run.writing(patience=2):
            run.check(self.plan.config, self.data.fingerprint)
            self._check_outputs()
            if experiment.is_finished(self.plan):
                return
            plan, progress = experiment.with_stored_probing(self.plan), Progress(run, 0, 1, listen)
            with experiment.recording(plan, self.data, progress) as recorder:
                for t in range(1, len(plan.config.steps) + 1):
                    recorder.add_step(self.network(t), scored_before=True)

    def network(self, t: int) -> Foreign:
        steps, device = list(self.plan.config.steps[:t]), self.data.device
        with torch.random.fork_rng(devices=[]):
            model = self.build(steps.copy())
        if any(weight.device != device for weight in model.parameters()):
            model = _copy(model).to(device)
        return Foreign(model, self.columns[: sum(steps)])

    def _check_outputs(self) -> None:
        """Equal weights are not enough: a tensor or a setting outside them may have changed."""
        run = self.plan.run
        if not run.earlier_results():
            return
        run.tidy()
        images = DataImages(self.plan.config, self.data)
        stored = Recorder(run, run.saved(), images, Progress(run, 0, 0))
        for t in range(1, len(self.plan.config.steps) + 1):
            if not stored.holds(t, self.network(t)):
                raise InputError(
                    f"network {t} gives other outputs than {run.folder} holds, from the same "
                    "weights: something outside its state_dict has changed. Use another --out"
                )


def prepare(
    plan: Plan,
    build: _Build,
    code: list[str],
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    original_ids: bool,
    out: Path | None,
) -> Analysis:
    """Try every network before anything is written, and name the run after them.

    `code` is what identifies the networks besides their weights.
    """
    data = _normalised(setup.data(plan, setup.device(plan.options.device)), mean, std)
    ids = listed_classes(plan.options, plan.source) if original_ids else plan.config.classes
    analysis = Analysis(plan, data, build, [ids.index(name) for name in plan.config.classes])
    steps = range(1, len(plan.config.steps) + 1)
    weights = [_try(analysis.network(t), data, t) for t in steps]
    source = digest([code, weights, analysis.columns, data.mean.tolist(), data.std.tolist()])
    config = replace(plan.config, source=source)
    run = Run(out or RUNS / naming.folder_name(config))
    run.check(config, data.fingerprint)
    probing = plan.probing.for_steps(config.steps)
    if run.has_begun():
        probing = run.saved().continued(config, probing)
    return replace(analysis, plan=replace(plan, config=config, probing=probing, run=run))


def _try(network: Foreign, data: Data, t: int) -> str:
    """Run it on two images. -> a digest of its weights."""
    x, _ = next(data.batches(data.test, [torch.arange(2)]))
    try:
        with measurable(network.model) as f:
            outputs = f(x.contiguous()).shape[1]
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"network {t} fails on images {list(x.shape)}; is --size right? {error!r}"
        ) from error
    if outputs <= max(network.columns):
        raise InputError(
            f"network {t} has {outputs} outputs, for {max(network.columns) + 1} classes"
        )
    assert isinstance(network.model, nn.Module)
    state = network.model.state_dict(prefix="model.")
    return digest(digests({k: v.float() if v.is_floating_point() else v for k, v in state.items()}))


def _check_distinct(models: Sequence[nn.Module]) -> None:
    instead = "To measure a model as it changes, or a function, use cilref.Tracker in your loop"
    if isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList):
        raise InputError(f"analyze takes a list with a module for each step. {instead}")
    first: dict[Any, int] = {}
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


def _normalised(data: Data, mean: Sequence[float] | None, std: Sequence[float] | None) -> Data:
    if mean is None and std is None:
        return data
    mean, std = (np.ravel(() if given is None else given).tolist() for given in (mean, std))
    if not {len(mean), len(std)} <= {1, 3} or not min(std) > 0:
        raise InputError("--mean and --std go together, with one value or three, and std above 0")
    mean, std = ([float(v) for v in values] * (3 // len(values)) for values in (mean, std))
    shift, scale = as_normalisation(mean, std, data.device)
    return replace(data, mean=shift, std=scale)
