"""`analyze`: measure networks that were trained elsewhere, into an ordinary run folder."""

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cilref.commands.options import ANALYZE_OPTIONS, RUNS, Options
from cilref.config import ANALYSED, InputError, digest
from cilref.data import cifar
from cilref.data.choosing import listed_classes, open_source
from cilref.data.storage import digests
from cilref.enumeration.calling import measurable
from cilref.enumeration.failures import is_out_of_memory
from cilref.enumeration.modes import cpu_by_default
from cilref.experiments import building, devices, runner
from cilref.measuring.images import DataImages
from cilref.measuring.measurers import Foreign
from cilref.measuring.recorder import Recorder
from cilref.own_models import batches
from cilref.runs import naming, planning
from cilref.runs.planning import Plan
from cilref.runs.progress import Listener, Progress
from cilref.runs.store import Run
from cilref.samples import Data, as_normalisation

_Build = Callable[[list[int]], nn.Module]  # from the class counts of the steps so far


@cpu_by_default()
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
    unknown = set(options) - set(ANALYZE_OPTIONS)
    if unknown:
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
    code = [repr(model) for model in models]

    def build(steps: list[int]) -> nn.Module:
        return models[len(steps) - 1]

    with devices.borrowing(plan.options.device):
        analysis = prepare(plan, build, code, mean, std, original_ids, Path(out))
        analysis.measure()
    for note in analysis.plan.run.scored().notes:
        warnings.warn(note, stacklevel=2)
    return analysis.plan.run.read("results.json")


def plan_for(options: Options, networks: int, name: str | None = None) -> Plan:
    """No scale cuts the data here: the networks have learned all the classes of their split."""
    probes = 10 if options.probes is None else options.probes
    options = replace(options, scale="small", probes=probes)
    plan = planning.plan(options, open_source(options), RUNS)
    steps = plan.config.steps
    if networks != len(steps):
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

    @cpu_by_default()
    def measure(self, listen: Listener | None = None) -> None:
        run = self.plan.run
        with run.writing(patience=2):
            run.check(self.plan.config, self.data.fingerprint)
            self._check_outputs()
            if runner.is_finished(self.plan):
                return
            plan = runner.with_stored_probing(self.plan)
            progress = Progress(run, 0, 1, listen)
            with runner.recording(plan, self.data, progress) as recorder:
                for t in range(1, len(plan.config.steps) + 1):
                    recorder.add_step(self.network(t), scored_before=True)

    def network(self, t: int) -> Foreign:
        steps = list(self.plan.config.steps[:t])
        device = self.data.device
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


class _GreyData(Data):
    """For networks that take one channel. Its weights are those of Pillow and torchvision."""

    def normalise(self, x: Tensor) -> Tensor:
        red, green, blue = super().normalise(x).split(1, dim=-3)
        return 0.299 * red + 0.587 * green + 0.114 * blue


@cpu_by_default()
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
    device = devices.opened(devices.device(plan.options.device))
    data = _normalised(building.data(plan, device), mean, std)
    ids = listed_classes(plan.options, plan.source) if original_ids else plan.config.classes
    analysis = Analysis(plan, data, build, [ids.index(name) for name in plan.config.classes])
    if _takes_grey_images(analysis.network(1), data):
        data = _in_grey(data, mean, std)
        analysis.data = data
    weights = _try_all(analysis)
    source = digest([code, weights, analysis.columns, data.mean.tolist(), data.std.tolist()])
    config = replace(plan.config, source=source)
    run = Run(out or RUNS / naming.folder_name(config))
    run.check(config, data.fingerprint)
    probing = plan.probing.for_steps(config.steps)
    named = replace(plan, config=config, probing=probing, run=run)
    return replace(analysis, plan=planning.in_folder(named))


def _sample(data: Data, count: int) -> Tensor:
    """Some test images, from across the classes."""
    total = len(data.test.labels)
    indices = torch.from_numpy(np.linspace(0, total - 1, min(count, total), dtype=np.int64))
    x, _ = next(data.batches(data.test, [indices]))
    return x.contiguous()


def _takes_grey_images(network: Foreign, data: Data) -> bool:
    def runs_on(x: Tensor) -> bool:
        with suppress(Exception), measurable(network.model) as f:  # `_try` reports any failure
            f(x)
            return True
        return False

    x = _sample(data, 2)
    return not runs_on(x) and runs_on(x[:, :1].contiguous())


def _in_grey(data: Data, mean: Sequence[float] | None, std: Sequence[float] | None) -> Data:
    if mean is None or std is None or len(np.unique(mean)) > 1 or len(np.unique(std)) > 1:
        raise InputError(
            "the networks take grey images, so give --mean and --std one value each, as in their "
            "training. For pixels that were left in 0..1, give --mean 0 --std 1"
        )
    return _GreyData(**vars(data))


def _try_all(analysis: Analysis) -> list[str]:
    """Refuse networks that cannot be those of the steps. -> a digest of each one's weights."""
    x = _sample(analysis.data, batches.SAMPLE)
    weights = []
    first_step: dict[tuple[str, str], int] = {}  # of each distinct network
    for t in range(1, len(analysis.plan.config.steps) + 1):
        network = analysis.network(t)
        outputs = _digest({"logits": _try(network, x, t)})
        assert isinstance(network.model, nn.Module)
        weights.append(_digest(network.model.state_dict(prefix="model.")))
        k = first_step.setdefault((weights[-1], outputs), t)
        if k != t:
            raise InputError(
                f"networks {k} and {t} have the same weights, so one of them is not its step's. "
                "Save or deepcopy each network when its step ends, since a state_dict that is kept "
                "for later follows the training. If the model really never changes, measure it "
                "with cilref.Tracker"
            )
    return weights


def _try(network: Foreign, x: Tensor, t: int) -> Tensor:
    """Run it on a few images. -> their logits."""
    try:
        with measurable(network.model) as f:
            logits = f(x.clone()).to("cpu", copy=True)
            depends_on_batch = batches.depends_on_batch(f, x)
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"network {t} fails on images {list(x.shape)}; is --size right? {error!r}"
        ) from error
    if logits.shape[1] <= max(network.columns):
        raise InputError(
            f"network {t} has {logits.shape[1]} outputs, for {max(network.columns) + 1} classes"
        )
    if depends_on_batch:
        raise InputError(
            f"network {t} {batches.CAUSE}, and analyze does not know yours. Use cilref.Tracker, "
            "and give it the batches on which you evaluate"
        )
    return logits


def _digest(state: dict[str, Tensor]) -> str:
    return digest(digests({k: v.float() if v.is_floating_point() else v for k, v in state.items()}))


def _check_distinct(models: Sequence[nn.Module]) -> None:
    instead = "To measure a model as it changes, or a function, use cilref.Tracker in your loop"
    if isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList):
        raise InputError(f"analyze takes a list with a module for each step. {instead}")
    for t, model in enumerate(models, 1):
        if not isinstance(model, nn.Module):
            raise InputError(f"network {t} is a {type(model).__name__}, not a module. {instead}")
    for (k, earlier), (t, later) in combinations(enumerate(models, 1), 2):
        shared = _shared_weight(earlier, later)
        if shared:
            raise InputError(
                f"networks {k} and {t} share the weight {shared}, which holds only its latest "
                "values. Keep a copy.deepcopy of the model when each step ends. If that part was "
                f"frozen all along, call requires_grad_(False) on it. {instead}"
            )


def _shared_weight(one: nn.Module, other: nn.Module) -> str | None:
    """The name of a weight that can be trained, and that lies in the same memory in both."""
    by_address = {weight.data_ptr(): weight for weight in other.parameters() if weight.numel()}
    for name, weight in one.named_parameters():
        twin = by_address.get(weight.data_ptr())
        if twin is not None and (weight.requires_grad or twin.requires_grad):
            return name
    return None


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
