"""One run: for each step learn, score, measure and save. Running it again resumes it."""

import shutil
import traceback
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from cilref.config import ANALYSED, LEARNERS, InputError, Probing, RunError, defined
from cilref.data.tensors import Data, sample_by_class
from cilref.files import write_json
from cilref.networks import frozen_copy
from cilref.runs import checkpoints, estimates, noise, setup
from cilref.runs.journal import Listener, RunJournal
from cilref.runs.measuring import Measurer
from cilref.runs.notes import notes
from cilref.runs.planning import Plan
from cilref.runs.probes import Probes
from cilref.runs.scores import Scores
from cilref.runs.store import FORMAT, Saved, own_probes
from cilref.splits import step_classes
from cilref.training import Step

# Each step's network, and whether it comes from an earlier attempt at the run.
_Networks = Callable[[Plan, Data, RunJournal], Iterator[tuple[nn.Module, bool]]]


def _learn(plan: Plan, data: Data, journal: RunJournal) -> Iterator[tuple[nn.Module, bool]]:
    """Train step by step, loading the steps that already have a checkpoint."""
    config, run = plan.config, plan.run
    torch.manual_seed(config.seed)
    learner = setup.learner(plan, data)
    states, before = checkpoints.read(run), dict[str, str]()
    for t, classes in enumerate(step_classes(config.steps), 1):
        old, seen, exemplars = classes.start, classes.stop, learner.exemplars.cpu()
        new = sample_by_class(data.train.labels, classes, config.per_class)
        images = torch.cat([exemplars[exemplars >= 0], *new])
        previous = frozen_copy(learner.network) if old else None
        step = Step(t, old, seen, previous, images, config, data, journal)

        step.seed("grow")
        learner.grow(seen - old)
        learner.to(data.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        state = next(states, None)
        journal.begin(t, finished=state is not None)
        if state is None:
            _forget_from(t, plan, journal)
            learner.learn(step)
            learner._remember(step)
            checkpoints.write(run, t, learner.state_dict(), before)
            journal.drop_progress()
        else:
            learner.load_state_dict(state)
        before = checkpoints.digests(learner.state_dict())
        yield learner.network, state is not None


def complete(
    plan: Plan, data: Data, listen: Listener, patience: float = 2, networks: _Networks = _learn
) -> None:
    """Bring the plan's folder to its end. Waits `patience` seconds for the lock; −1 is for ever."""
    run = plan.run
    with run.writing(patience):
        run.check(plan.config, data.fingerprint)
        if is_finished(plan):
            return
        earlier = _earlier(plan)
        if earlier and not plan.probing.probes:  # "measure none" keeps what was measured
            plan = replace(plan, probing=run.saved().probing)
        files = map(run.checkpoint, range(1, len(plan.config.steps) + 1))
        lost = next((file for file in files if not file.exists()), None)
        if lost and earlier.get("finished") and networks is _learn:
            raise InputError(f"{lost} is missing, and measuring this finished run again needs it")
        saved = Saved(plan.config, plan.probing, plan.options, data.fingerprint)
        journal = RunJournal(run, estimates.step_costs(plan, setup.learner_class(plan)), listen)
        if (run.folder / "config.json").exists():
            old = run.saved()
            if (old.config, old.fingerprint) != (saved.config, saved.fingerprint):
                journal.drop_progress()  # of a failed run, whose folder this one takes
        run.save(saved)
        journal.log("start", device=str(data.device), threads=torch.get_num_threads())
        try:
            _steps(plan, data, journal, networks, earlier)
        except KeyboardInterrupt:
            journal.log("stopped")
            raise
        except Exception as error:
            with suppress(OSError):
                cause = (str(error) or type(error).__name__)[:1000]
                journal.log("failed", cause=cause, trace=traceback.format_exc()[-1500:])
            if isinstance(error, torch.OutOfMemoryError):
                raise RunError(
                    "the device ran out of memory: try a smaller --batch-size"
                ) from error
            raise
        journal.log("finished")


def _steps(
    plan: Plan, data: Data, journal: RunJournal, networks: _Networks, earlier: dict[str, Any]
) -> None:
    config, scores = plan.config, Scores(plan.config, data, earlier)

    def publish(finished: bool = False) -> None:
        results = {
            "format": FORMAT,
            "finished": finished,
            "data": config.data,
            "scale": "external" if config.learner == ANALYSED else plan.options.scale,
            "learner": config.learner,
            "classes": data.classes,
            "steps": config.steps,
            **scores.results(),
            "probing": asdict(plan.probing),
            **measurer.readings.results(),
            "rounding": rounding,
        }
        if finished or not earlier.get("finished"):  # finished results stand until new ones are
            results["notes"] = [*data.notes, *notes(results)]
            write_json(plan.run.folder / "results.json", results)

    measurer = Measurer(plan.run, config, plan.probing, data, journal.measured, publish)
    controls = {
        Measurer(plan.run, config, probing, data, journal.measured, publish): pairs
        for probing, pairs in _control_pairs(plan).items()
    }
    rounding = None
    for t, (network, earlier_attempt) in enumerate(networks(plan, data, journal), 1):
        scores.add(t, network, earlier_attempt)
        publish()
        journal.log("step", step=t, just_learned=float(scores.accuracy[t - 1, t - 1]))
        if plan.probing.probes:
            measurer.add(t, network)
        try:
            for control, pairs in controls.items():
                control.add_only(t, network, [k for k, later in pairs if later == t])
        except Exception as error:  # a user's model need not run in float64
            if config.learner in LEARNERS or isinstance(error, OSError):
                raise
            journal.log("note", text=f"There is no rounding floor: in float64, {error!r:.200}")
            controls = {}
    if controls and plan.probing.precision == "float32":
        measured = {"steps": config.steps, **measurer.readings.results()}
        rounding = defined(noise.rounding_floor(plan.run, plan.probing, measured))
    publish(finished=True)


def _control_pairs(plan: Plan) -> dict[Probing, set[tuple[int, int]]]:
    """Further ways to measure, each with its pairs (step of the probes, step of the network)."""
    probing, last = plan.probing, len(plan.config.steps)
    own = {(k, k) for k in range(1, last + 1)}
    wanted = {probing: own | {(k, last) for k, _ in own}}
    if plan.both_ways:
        other = "masked" if probing.other_cells == "visible" else "visible"
        wanted[replace(probing, other_cells=other)] = own
    if probing.precision == "float32":
        wanted |= {noise.in_float64(each, last): pairs for each, pairs in wanted.items()}
    del wanted[probing]
    return wanted if probing.probes else {}


def is_finished(plan: Plan) -> bool:
    results = _earlier(plan)
    if not results.get("finished") or plan.run.status() != "finished":
        return False
    probing = Probing(**results["probing"])
    probes, pairs = Probes.of(plan.run, probing), results["pairs"]
    controls = _control_pairs(plan) if plan.config.learner in LEARNERS else {}
    return (
        (probing == plan.probing or not plan.probing.probes)
        and all(map(zipfile.is_zipfile, plan.run.folder.glob("step-*.pt")))
        and all(probes.has(p["k"], i, p["t"]) for p in pairs for i in range(p["probes"]))
        and all(
            Probes.of(plan.run, control).has(k, i, t)
            for control, wanted in controls.items()
            for k, t in wanted
            for i in range(min(own_probes(results)[k], control.probes))
        )
        and ("rounding" in results or not controls)
    )


def _earlier(plan: Plan) -> dict[str, Any]:
    with suppress(InputError):  # damaged results are made again from the checkpoints
        return plan.run.results()
    return {}


def _forget_from(step: int, plan: Plan, journal: RunJournal) -> None:
    """Before a step is learned again, remove what was built on its lost checkpoint."""
    run, later = plan.run, range(step, len(plan.config.steps) + 1)
    if _earlier(plan).get("steps_done", 0) < step and not any(
        run.checkpoint(t).exists() for t in later
    ):
        return
    journal.log(
        "note", text=f"{run.checkpoint(step)} is damaged or missing, so it is learned again"
    )
    (run.folder / "results.json").unlink(missing_ok=True)
    for t in reversed(later):
        for folder in run.folder.glob(f"probes-*/step-{t}"):
            shutil.rmtree(folder)
        for file in [*run.folder.glob(f"probes-*/step-*/*-{t}.npy"), run.checkpoint(t)]:
            file.unlink(missing_ok=True)
