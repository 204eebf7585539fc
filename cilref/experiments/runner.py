"""Carry out a plan: train each step, and give its network to the recorder. Repeating it resumes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from cilref.config import InputError, RunError
from cilref.enumeration.failures import OUT_OF_MEMORY, is_out_of_memory
from cilref.experiments import building, estimates
from cilref.measuring import readings
from cilref.measuring.images import DataImages
from cilref.measuring.recorder import Recorder, finish
from cilref.runs.checkpoints import RunJournal
from cilref.runs.outputs import SavedOutputs
from cilref.runs.planning import Plan
from cilref.runs.progress import Listener, Progress
from cilref.samples import Data
from cilref.training import learn_steps


def train(
    plan: Plan, device: torch.device, listen: Listener | None = None, patience: float = 2
) -> None:
    """Bring the plan's folder to its end. Waits `patience` seconds for the lock; −1 is for ever."""
    run = plan.run
    config = plan.config
    data = building.data(plan, device)
    with run.writing(patience):
        run.check(config, data.fingerprint)
        if is_finished(plan):
            return
        plan = with_stored_probing(plan)
        _check_checkpoints_are_there(plan)
        costs = estimates.costs(plan)
        progress = Progress(run, sum(costs.training), costs.measuring, listen, costs.earlier)

        with recording(plan, data, progress, _notes(plan)) as recorder:
            torch.manual_seed(config.seed)
            learner = building.learner(plan, data)
            journal = RunJournal(run, costs, progress)
            for network in learn_steps(learner, config, data, journal):
                journal.save_step(learner)
                recorder.add_step(network, scored_before=journal.resumed)


def _check_checkpoints_are_there(plan: Plan) -> None:
    """A finished run is never trained again just to measure it."""
    earlier = plan.run.earlier_results()
    if not (earlier and earlier.finished):
        return
    for step in range(1, len(plan.config.steps) + 1):
        file = plan.run.checkpoint(step)
        if not file.exists():
            raise InputError(f"{file} is missing, and measuring this run again needs it")


def _notes(plan: Plan) -> list[str]:
    scores = building.learner_class(plan).not_logits
    if plan.probing.probes and scores:
        return [*plan.notes, f"{scores} and not logits. Eq. 1 takes them as they are."]
    return plan.notes


@contextmanager
def recording(
    plan: Plan, data: Data, progress: Progress, notes: Sequence[str] = ()
) -> Iterator[Recorder]:
    """Begin the run, and at the end of the block finish it, or log why it did not finish."""
    run = plan.run
    saved = plan.saved(data.fingerprint)
    run.begin(saved)
    progress.log("start", device=str(data.device), threads=torch.get_num_threads())
    try:
        # A run that takes every file may list its images in another way than its source does.
        source = None if plan.takes_every_file else plan.source
        images = DataImages(plan.config, data, source)
        notes = [*data.notes, *notes]
        recorder = Recorder(run, saved, images, progress, notes, plan.both_maskings)
        yield recorder
        results = recorder.results()
        run.save(saved)
        finish(run, readings.with_other_way(run, results) if plan.both_maskings else results)
    except BaseException as error:
        run.log_failure(error)
        if is_out_of_memory(error):
            raise RunError(
                f"{OUT_OF_MEMORY}, or try a smaller --batch-size in another --out"
            ) from error
        raise
    progress.log("finished")


def with_stored_probing(plan: Plan) -> Plan:
    """Asking for no probes keeps what was measured."""
    earlier = plan.run.earlier_results()
    if plan.probing.probes or not earlier:
        return plan
    return replace(plan, probing=earlier.probing)


def is_finished(plan: Plan) -> bool:
    """Does the folder hold all that the plan asks for, with every file sound?"""
    if not plan.is_done:
        return False
    run = plan.run
    results = run.scored()
    probes = SavedOutputs.of(run, results.probing)
    return (
        (results.other_strength is not None or not plan.both_maskings)
        and all(probes.has(p.k, i, p.t) for p in results.pairs for i in range(p.probes))
        and not run.damaged("step-*.pt", "probes-*/**/*")
    )
