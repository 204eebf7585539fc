"""Many runs, with progress. Each worker, ours or torchrun's, takes the next whose lock is free."""

import os
import pickle
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from rich.console import Console

from cilref.commands import capacity
from cilref.commands.child import PATIENCE, Child, Crash
from cilref.commands.meter import Meter, work_left
from cilref.config import EXEMPLAR_FREE, RunError
from cilref.runs import estimates, experiment, setup
from cilref.runs.journal import Listener
from cilref.runs.naming import title
from cilref.runs.origin import Origin
from cilref.runs.planning import Plan
from cilref.runs.store import Busy, Run


def is_first_worker() -> bool:
    return os.environ.get("RANK", "0") == "0"


def run_one(plan: Plan, console: Console) -> None:
    _check([plan], _device(plan), console)
    with Meter([plan], [work_left(plan)], console) as meter:
        _complete(plan, partial(meter.listen, plan), patience=2)


def run_all(plans: Sequence[Plan], console: Console, jobs: int = 1) -> None:
    """Run what is missing. A run that diverges is marked, and the others go on."""
    missing = [plan for plan in plans if not experiment.is_finished(plan)] if jobs > 1 else []
    count, threads = min(jobs, len(missing)), capacity.threads(jobs)
    with ExitStack() as stack:
        children, pickled = [], pickle.dumps(missing)
        for rank in range(count):
            children.append(Child(pickled, rank, threads, console))
            stack.callback(children[-1].close)
        _check(plans, torch.device("cpu") if children else _device(plans[0]), console)
        queue = _Queue(_longest_first(missing) if children else plans, console)
        with Meter(plans, map(work_left, plans), console, max(count, 1)) as meter:
            if children:
                console.print(f"Workers: {count}. Threads in each: {threads}.")
                _share(queue, children, meter)
            else:
                queue.work(_complete, meter)
    if queue.crashes:
        raise RunError(queue.crashes[0])


class _Queue:
    """The runs that no worker of this command has taken."""

    def __init__(self, plans: Sequence[Plan], console: Console) -> None:
        self._waiting, self.crashes, self.stopped = deque(plans), list[str](), False
        self._console, self._busy = console, set[Run]()
        self._failed_before = {plan.run: _failure(plan.run) for plan in plans}

    def work(self, complete: Callable[[Plan, Listener], None], meter: Meter) -> None:
        """One worker's share. A run that another process has goes to the back, to be waited for."""
        while not self.stopped:
            try:
                plan = self._waiting.popleft()
            except IndexError:
                return
            try:
                with plan.run.writing(PATIENCE):
                    failure = _failure(plan.run)
                if failure and failure != self._failed_before[plan.run]:  # just now, elsewhere
                    raise RunError(failure["cause"])
                complete(plan, partial(meter.listen, plan))
            except Busy:
                if plan.run not in self._busy:
                    self._console.print(f"{title(plan.config)}: another process has it")
                self._busy.add(plan.run)
                self._waiting.append(plan)
            except RunError as error:
                self._console.print(f"{title(plan.config)}: failed: {error}", style="red")
                if isinstance(error, Crash):
                    self.crashes.append(f"{title(plan.config)}: {error}")
                    return
            finally:
                meter.end(plan)


def _share(queue: _Queue, children: Sequence[Child], meter: Meter) -> None:
    """A thread attends to each child. Bad input, a full disk or a stop in one ends them all."""

    def attend(child: Child) -> None:
        queue.work(child.complete, meter)
        child.stop()

    with ThreadPoolExecutor(len(children)) as pool:
        try:
            running = {pool.submit(attend, child) for child in children}
            while running:  # on Windows, Ctrl+C does not end a wait
                ended, running = wait(running, 0.2, FIRST_EXCEPTION)
                for each in ended:
                    each.result()
        finally:
            queue.stopped = True
            for child in children:
                child.stop()
            for child in children:
                child.close()


def _longest_first(plans: Sequence[Plan]) -> list[Plan]:
    """But runs that share their initial training take turns, since one would wait for the other."""
    longest = sorted(plans, key=work_left, reverse=True)
    seen, turn = Counter[Any](), {}
    for plan in longest:
        config = plan.config
        start = config.classes[: config.steps[0]], config.seed, config.init.rpartition(":")[0]
        shared = (config.data, start) if config.learner in EXEMPLAR_FREE else plan.run
        turn[plan.run] = seen[shared]
        seen[shared] += 1
    return sorted(longest, key=lambda plan: turn[plan.run])


def _check(plans: Sequence[Plan], data_on: torch.device, console: Console) -> None:
    """Refuse bad input before any run begins. This also decodes images once, into the cache."""
    device = _device(plans[0])
    for plan in plans:
        setup.check(plan, device)
        estimates.check_batch(plan, device)
    console.print(f"Loading {plans[0].config.data}…")
    notes: dict[str, None] = {}
    for plan in plans:
        plan.run.check(plan.config, (data := setup.data(plan, data_on)).fingerprint)
        notes |= dict.fromkeys(data.notes)
    for note in notes:  # such as what was left out, before any time is spent
        console.print(note, soft_wrap=True)


def _complete(plan: Plan, listen: Listener, patience: float = PATIENCE) -> None:
    experiment.complete(Origin(plan), setup.data(plan, _device(plan)), listen, patience)


def _device(plan: Plan) -> torch.device:
    return setup.device(plan.options.device, int(os.environ.get("LOCAL_RANK", 0)))


def _failure(run: Run) -> dict[str, Any] | None:
    return run.events()[0][-1] if run.status() == "failed" else None
