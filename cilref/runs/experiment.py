"""One run: for each step learn, score, measure and save. Running it again resumes it."""

import traceback
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from cilref.config import LEARNERS, Probing, RunError, defined
from cilref.data.tensors import Data
from cilref.runs import estimates, noise, readings, setup
from cilref.runs.journal import Listener, RunJournal
from cilref.runs.measuring import Measurer
from cilref.runs.origin import Origin
from cilref.runs.planning import Plan
from cilref.runs.probes import Probes, zero_normaliser
from cilref.runs.results import Results
from cilref.runs.scores import Scores
from cilref.runs.store import Saved


def train(
    plan: Plan, device: torch.device, listen: Listener | None = None, patience: float = 2
) -> None:
    """Load the plan's data, and bring its folder to its end."""
    complete(Origin(plan), setup.data(plan, device), listen or (lambda event: None), patience)


def complete(origin: Origin, data: Data, listen: Listener, patience: float = 2) -> None:
    """Bring the plan's folder to its end. Waits `patience` seconds for the lock; −1 is for ever."""
    plan, run = origin.plan, origin.plan.run
    with run.writing(patience):
        run.check(plan.config, data.fingerprint)
        run.tidy()
        if is_finished(plan):
            return
        earlier = run.earlier_results()
        if earlier and not plan.probing.probes:  # "measure none" keeps what was measured
            plan = origin.plan = replace(plan, probing=run.saved().probing)
        if earlier and earlier.finished:
            origin.check_finished()
        saved = Saved(plan.config, plan.probing, plan.options, data.fingerprint)
        if run.has_begun() and not run.saved().is_same_run(saved):
            run.remove("*.pt", "probes-*/**/*")  # of a failed run, whose folder this one takes
        journal = RunJournal(run, origin.costs(), listen)
        run.save(saved)
        journal.log("start", device=str(data.device), threads=torch.get_num_threads())
        try:
            _steps(plan, origin, data, journal, saved.scale, earlier)
        except KeyboardInterrupt:
            journal.log("stopped")
            raise
        except Exception as error:
            with suppress(OSError):
                cause = (str(error) or type(error).__name__)[:1000]
                journal.log("failed", cause=cause, trace=traceback.format_exc()[-1500:])
            if isinstance(error, torch.OutOfMemoryError):
                raise RunError(
                    "out of memory: try a smaller --batch-size, in another --out"
                ) from error
            raise
        journal.log("finished")


def _steps(
    plan: Plan, origin: Origin, data: Data, journal: RunJournal, scale: str, earlier: Results | None
) -> None:
    config, scores = plan.config, Scores(plan.config, data, earlier)
    blank = Results(
        config=config,
        probing=plan.probing,
        data=config.data,
        scale=scale,
        learner=config.learner,
        classes=data.classes,
        steps=list(config.steps),
    )

    def publish(finished: bool = False) -> None:
        if earlier and earlier.finished and not finished:  # those stand until new ones are
            return
        results = replace(measurer.tally.fill(scores.fill(blank)), finished=finished)
        if finished and controls and plan.probing.precision == "float32":
            floor = noise.rounding_floor(plan.run, plan.probing, results)
            results = replace(results, rounding=defined(floor))
        if finished:
            results = readings.completed(plan.run, results)
        if finished and plan.both_ways:
            results = readings.with_other_way(plan.run, results)
        notes = [*data.notes, *origin.notes(results), *_notes(results)]
        plan.run.publish(replace(results, notes=notes))

    def measuring(probing: Probing) -> Measurer:
        progress = partial(journal.measured, estimates.share_of_a_probe(plan, probing))
        return Measurer(replace(plan, probing=probing), data, progress, publish)

    measurer = measuring(plan.probing)
    controls = {measuring(other): pairs for other, pairs in noise.control_pairs(plan).items()}
    for t, (network, earlier_attempt) in enumerate(origin.networks(data, journal), 1):
        scores.add(t, network, earlier_attempt)
        origin.check_step(t, float(scores._within[t - 1, t - 1]))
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
    publish(finished=True)


def _notes(results: Results) -> Iterator[str]:
    measured = results.finished and results.pairs
    if measured and results.probing.precision == "float32" and not results.rounding:
        yield "There is no rounding floor: the network failed in float64."
    yield from zero_normaliser(results)


def is_finished(plan: Plan) -> bool:
    results = plan.run.earlier_results()
    if not results or not results.finished or plan.run.status() != "finished":
        return False
    probes = Probes.of(plan.run, results.probing)
    controls = noise.control_pairs(plan) if plan.config.learner in LEARNERS else {}
    return (
        (results.probing == plan.probing or not plan.probing.probes)
        and all(map(zipfile.is_zipfile, plan.run.own("step-*.pt")))
        and all(probes.has(p.k, i, p.t) for p in results.pairs for i in range(p.probes))
        and all(
            Probes.of(plan.run, control).has(k, i, t)
            for control, wanted in controls.items()
            for k, t in wanted
            for i in range(min(results.probe_counts[k], control.probes))
        )
    )
