"""Several runs at once. A worker is a process that takes the next run whose lock is free.

`--jobs` starts such processes, and so does torchrun. They tell each other nothing: a run's lock
says that it is taken, and its events say how it went.
"""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from rich.console import Console

from cilref.commands import capacity, processes
from cilref.commands.meter import Meter, SoFar
from cilref.commands.options import EXEMPLAR_FREE, LEARNERS
from cilref.commands.showing import say
from cilref.config import RunError
from cilref.experiments import building, devices, estimates, runner
from cilref.runs.naming import title
from cilref.runs.planning import Plan
from cilref.runs.store import Busy

_Queue = list[tuple[Plan, int]]  # each run, and where its events ended when the command began


def run_one(plan: Plan, console: Console) -> None:
    _check([plan], _opened(plan), console)
    with Meter([plan], console) as meter:
        runner.train(plan, _opened(plan), meter.look)


def run_all(plans: Sequence[Plan], console: Console, jobs: int, so_far: SoFar = None) -> None:
    """Do the missing runs, column by column. One that fails is marked, and the others go on."""
    if not is_first_worker():
        console = Console(quiet=True)
    data_on = torch.device("cpu") if jobs > 1 else _opened(plans[0])
    _check(plans, data_on, console)
    missing, work = _missing_in_turn(plans)
    queue = [(plan, plan.run.events()[1]) for plan in missing]
    for plan in missing:
        if plan.run.status() == "running":
            say(console, f"Another process has already begun {title(plan.config)}.")
    with Meter(missing, console, work, so_far) as meter:
        if jobs > 1:
            count = min(jobs, len(queue))
            processes.supervise(queue, count, capacity.threads(jobs), console, meter.look)
        else:
            work_through(queue, meter.look)


def _missing_in_turn(plans: Sequence[Plan]) -> tuple[list[Plan], list[float]]:
    """The runs that have not finished, in the order in which to take them, and the work of each.

    A column's longest runs go first, so that no worker idles for long at the end. Exemplar-free
    learners go one after another, or each would wait for their shared start.
    """
    columns = [_column(plan) for plan in plans]
    missing = [plan for plan in plans if not runner.is_finished(plan)]
    work = {plan.run: estimates.work(plan) for plan in missing}

    def turn(plan: Plan) -> tuple[int, str, float]:
        learner = plan.config.learner if plan.config.learner in EXEMPLAR_FREE else ""
        return columns.index(_column(plan)), learner, -work[plan.run]

    missing.sort(key=turn)
    return missing, [work[plan.run] for plan in missing]


def _column(plan: Plan) -> tuple[object, ...]:
    """What the runs in one column of a table have in common."""
    return plan.config.data, plan.config.backbone, plan.config.steps


def is_first_worker() -> bool:
    """Under torchrun, only this one shows progress and makes the report."""
    return os.environ.get("RANK", "0") == "0"


def work_through(queue: _Queue, look: Callable[..., None] = lambda *_: None) -> None:
    """What every worker does. A run that another process has goes to the back of the queue.

    A command tries each run once, so one that fails or kills its worker harms no second worker.
    """
    plans = [plan for plan, _ in queue]
    while queue:
        plan, offset = queue.pop(0)
        try:
            with plan.run.writing(patience=0.1):
                events, _ = plan.run.events(offset)
                begun = any(event["event"] == "start" for event in events)
                _share_first_step(plan, plans)
            if not (begun and plan.run.saved().probing == plan.probing):
                runner.train(plan, _opened(plan), look, patience=0.1)
        except Busy:
            queue.append((plan, offset))
        except RunError:
            pass  # its events give the cause
        look()


def _share_first_step(plan: Plan, others: Sequence[Plan]) -> None:
    """b50-5 and b50-10 learn the same first step, so the later run starts from the earlier one's.

    A user's learner may look at the steps to come, and so always learns its own.
    """
    if plan.run.has_begun() or plan.config.learner not in LEARNERS:
        return
    for other in others:
        if _has_the_same_first_step(other, plan) and other.run.steps_done():
            plan.run.save(plan.saved(other.run.saved().fingerprint))
            with suppress(FileNotFoundError):  # a copy that is cut short fails its checksum
                shutil.copyfile(other.run.checkpoint(1), plan.run.checkpoint(1))
            return


def _has_the_same_first_step(other: Plan, plan: Plan) -> bool:
    is_alike = replace(other.config, steps=plan.config.steps) == plan.config
    has_the_same_files = other.takes_every_file == plan.takes_every_file
    return is_alike and has_the_same_files and other.config.steps[0] == plan.config.steps[0]


def _device(plan: Plan) -> torch.device:
    return devices.device(plan.options.device, int(os.environ.get("LOCAL_RANK", 0)))


def _opened(plan: Plan) -> torch.device:
    """Only for a process that trains. One that starts workers must leave the cards to them."""
    return devices.opened(_device(plan))


def _check(plans: Sequence[Plan], data_on: torch.device, console: Console) -> None:
    """Refuse bad input, and say once what is left out, before any time is spent on a run."""
    device = _device(plans[0])
    for plan in plans:
        building.check(plan, device)
        estimates.check_batch(plan, device)
    say(console, f"Loading {plans[0].config.data}…")
    notes = []
    for plan in plans:
        data = building.data(plan, data_on)
        plan.run.check(plan.config, data.fingerprint)
        notes += [*plan.notes, *data.notes]
    for note in dict.fromkeys(notes):
        say(console, note)
