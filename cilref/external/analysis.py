"""`analyze`: measure networks that were trained elsewhere, into an ordinary run folder."""

import copy
import warnings
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

from cilref.commands import grammar
from cilref.commands.meter import Meter
from cilref.config import ANALYSED, RUNS, InputError, Options, digest
from cilref.data import cifar
from cilref.data.tensors import Data, as_normalisation
from cilref.enumeration.paths import exact_mode, logits_of
from cilref.files import load_object, python_file
from cilref.runs import checkpoints, experiment, planning, setup
from cilref.runs.journal import RunJournal
from cilref.runs.planning import Plan
from cilref.runs.store import Run

_Build = Callable[[list[int]], nn.Module]


def analyze(
    models: Sequence[nn.Module],
    data: str | Path,
    split: str,
    out: str | Path,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    original_ids: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Measure one module for each step, write the run folder `out`, and return its results.

    The arguments are the flags of the `analyze` command, such as `class_order=[3, 0, 1, 2]`,
    `size=64` or `probes=20`. The modules are left as they were.
    """
    if unknown := set(options) - set(grammar.ANALYZE):
        raise TypeError(f"analyze() has no option {min(unknown)!r}")
    if (order := options.get("class_order")) is not None:
        options["class_order"] = (order,) if isinstance(order, str) else tuple(map(str, order))
    asked = Options(data=str(data), split=split, **options)
    plan = _plan(asked, len(models))

    def network(steps: list[int]) -> nn.Module:
        return copy.deepcopy(models[len(steps) - 1])

    code = [repr(model) for model in models]
    results = _measure(
        plan, network, code, (mean, std), original_ids, Path(out), Console(quiet=True)
    ).results()
    for note in results["notes"]:
        if note.startswith("Warning"):
            warnings.warn(note, stacklevel=2)
    return results


def from_files(arguments: Namespace, console: Console) -> Run:
    files = arguments.checkpoints
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"there is no checkpoint {missing[0]}")
    if not (arguments.data and arguments.split):
        raise InputError("analyze needs the --data and the --split that the networks learned")
    plan = _plan(grammar.options(arguments), len(files))
    build = load_object(arguments.model)

    def network(steps: list[int]) -> nn.Module:
        try:
            model = build(steps)
        except Exception as error:
            raise InputError(f"{arguments.model}({steps}) raised {error!r}") from error
        if not isinstance(model, nn.Module):
            raise InputError(f"{arguments.model} returned {type(model).__name__}, not an nn.Module")
        return _load_weights(model, files[len(steps) - 1])

    code = [repr(python_file(arguments.model)[0].read_bytes().splitlines())]
    return _measure(
        plan,
        network,
        code,
        (arguments.mean, arguments.std),
        arguments.original_ids,
        arguments.out,
        console,
    )


def _plan(options: Options, networks: int) -> Plan:
    """No scale cuts the data here: the networks have learned all the classes of their split."""
    options = replace(
        options, scale="small", probes=10 if options.probes is None else options.probes
    )
    plan = planning.plan(options, planning.open_source(options), RUNS)
    if networks != len(steps := plan.config.steps):
        raise InputError(
            f"split {options.split} has {len(steps)} steps, and there are {networks} networks"
        )
    if options.data == "cifar100":
        cifar.download()
    config = replace(plan.config, learner=ANALYSED, backbone="external", epochs=None, memory=0)
    return replace(plan, config=config)


def _measure(
    plan: Plan,
    build: _Build,
    code: list[str],
    normalisation: tuple[Sequence[float] | None, Sequence[float] | None],
    original_ids: bool,
    out: Path | None,
    console: Console,
) -> Run:
    device, steps = setup.device(plan.options.device), list(plan.config.steps)
    data = _normalised(setup.data(plan, device), *normalisation)

    listed = planning.listed_classes(plan.options, plan.source)
    outputs = [listed.index(c) if original_ids else i for i, c in enumerate(plan.config.classes)]

    def network(t: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            model = build(steps[:t])
        return _SeenClasses(model, outputs[: sum(steps[:t])]).to(device, torch.float32).eval()

    weights = []
    for t in range(1, len(steps) + 1):  # every fault is found before anything is written
        _try(model := network(t), data, t)
        weights.append(digest(checkpoints.digests(model.state_dict())))
    source = digest([code, weights, outputs, data.mean.tolist(), data.std.tolist()])
    config = replace(plan.config, source=source)
    plan = replace(plan, config=config, run=Run(out or RUNS / planning.folder_name(config)))

    def networks(_: Plan, __: Data, journal: RunJournal) -> Iterator[tuple[nn.Module, bool]]:
        for t in range(1, len(steps) + 1):
            journal.begin(t, finished=True)
            yield network(t), True

    with Meter([plan], console) as meter:
        meter.begin(plan, [plan])
        experiment.complete(plan, data, meter.listen, networks=networks)
    return plan.run


class _SeenClasses(nn.Module):
    """The logits of the classes seen so far, even from a head that has all classes at once."""

    def __init__(self, model: nn.Module, outputs: list[int]) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, x: Tensor) -> Tensor:
        logits, needed = logits_of(self.model(x.contiguous())), max(self.outputs) + 1
        if logits.shape[1] < needed:
            raise InputError(
                f"a network has {logits.shape[1]} outputs where the split needs {needed}"
            )
        return logits[:, self.outputs]


def _try(model: nn.Module, data: Data, t: int) -> None:
    x, _ = next(data.batches(data.test, [torch.arange(2)]))
    try:
        with exact_mode(model):
            model(x)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"network {t} fails on images {list(x.shape)}; is --size right? {error!r}"
        ) from error


def _normalised(data: Data, mean: Sequence[float] | None, std: Sequence[float] | None) -> Data:
    if mean is None and std is None:
        return data
    if mean is None or std is None or not {len(mean), len(std)} <= {1, 3} or not min(std) > 0:
        raise InputError("--mean and --std go together, with one value or three, and std above 0")
    mean, std = ([float(v) for v in values] * (3 // len(values)) for values in (mean, std))
    shift, scale = as_normalisation(mean, std, data.device)
    return replace(data, mean=shift, std=scale)


def _load_weights(model: nn.Module, file: Path) -> nn.Module:
    try:
        saved = checkpoints.load(file)
    except (checkpoints.Damaged, KeyError, IndexError) as error:
        raise InputError(
            f"{file} is damaged, or holds more than tensors and plain values. Checkpoints load "
            "with weights_only=True, so save model.state_dict() and not the model"
        ) from error
    wanted = model.state_dict()
    plain = {_unwrapped(name): name for name in wanted}
    plain = plain if len(plain) == len(wanted) else {}
    found = {
        where: {
            name if name in wanted else plain.get(_unwrapped(name), name): v
            for name, v in state.items()
        }
        for where, state in _state_dicts(saved, "")
    }
    if not found:
        raise InputError(f"{file} holds no state dict")
    overlap = {where: len(state.keys() & wanted.keys()) for where, state in found.items()}
    best = [where for where in found if overlap[where] == max(overlap.values())]
    if overlap[best[0]] and len({digest(checkpoints.digests(found[where])) for where in best}) > 1:
        raise InputError(f"{file} holds several sets of weights ({', '.join(best)}): save only one")
    state = OrderedDict(found[best[0]])
    vars(state).update(vars(wanted))  # the modules' versions, which some of them insist on
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        faults = [line.strip()[:400] for line in str(error).splitlines()[1:]]
        more = f" And {len(faults) - 6} more." * (len(faults) > 6)
        raise InputError(f"{file} does not fit the model. {' '.join(faults[:6])}{more}") from error
    return model


def _state_dicts(saved: Any, where: str) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Every mapping of names to tensors, however deep."""
    if isinstance(saved, Mapping):
        if state := {
            k: v for k, v in saved.items() if isinstance(k, str) and isinstance(v, Tensor)
        }:
            yield where or "the top level", state
        for key, value in saved.items():
            yield from _state_dicts(value, f"{where}[{key!r}]")


def _unwrapped(name: str) -> str:
    """Without the prefixes that DataParallel and torch.compile add."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))
