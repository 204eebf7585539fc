"""Several runs at once. A worker is a process that takes the next run whose lock is free.

`--jobs` starts such processes, and so does torchrun. They tell each other nothing: a run's lock
says that it is taken, and its events say how it went.
"""

import _thread
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Thread
from typing import Any

import torch
from rich.console import Console

from cilref.commands import capacity
from cilref.commands.showing import BAD_INPUT, Meter, SoFar, column, say
from cilref.config import EXEMPLAR_FREE, RunError
from cilref.runs import estimates, experiment, setup
from cilref.runs.planning import Plan
from cilref.runs.store import Busy

_Queue = list[tuple[Plan, int]]  # each run, and where its events ended when the command began
_ENDS_ALL = *BAD_INPUT, OSError, KeyboardInterrupt  # the command raises these for its worker
_MARK = "\0cilref "  # sets such an error apart from what a user's learner prints
_GRACE = 3  # seconds that a worker gets to stop in
# Ctrl+C is for the command, which stops its workers. multiprocessing is no use here, because it
# would run the user's own script again in each of them.
_START = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN);"
    "from cilref.commands.workers import serve; serve()"
)


def run_one(plan: Plan, console: Console) -> None:
    _check([plan], _device(plan), console)
    with Meter([plan], console) as meter:
        experiment.train(plan, _device(plan), meter.look)


def run_all(plans: Sequence[Plan], console: Console, jobs: int, so_far: SoFar = None) -> None:
    """Do the runs that are missing. One that fails is marked, and the others go on."""
    console = console if is_first_worker() else Console(quiet=True)
    missing = [plan for plan in plans if not experiment.is_finished(plan)]
    with ExitStack() as stack:
        ranks = range(min(jobs, len(missing)) if jobs > 1 else 0)
        processes = [_Process(rank, capacity.threads(jobs), console) for rank in ranks]
        stack.callback(_stop, processes)
        _check(plans, torch.device("cpu") if processes else _device(plans[0]), console)
        missing = _in_order(missing)
        queue = [(plan, plan.run.events()[1]) for plan in missing]
        meter = stack.enter_context(Meter(missing, console, map(estimates.work, missing), so_far))
        if processes:
            _supervise(processes, queue, meter)
        else:
            _work(queue, meter.look)


def is_first_worker() -> bool:
    """Under torchrun, only this one shows progress and makes the report."""
    return os.environ.get("RANK", "0") == "0"


def _work(queue: _Queue, look: Callable[..., None] = lambda *_: None) -> None:
    """What every worker does. A run that another process has goes to the back of the line.

    A command tries each run once, so one that fails or kills its worker harms no second worker.
    """
    waiting = deque(queue)
    while waiting:
        plan, offset = turn = waiting.popleft()
        try:
            with plan.run.writing(patience=0.1):
                begun = any(event["event"] == "start" for event in plan.run.events(offset)[0])
            if not (begun and plan.run.saved().probing == plan.probing):
                experiment.train(plan, _device(plan), look, patience=0)
        except Busy:
            waiting.append(turn)
        except RunError:
            pass  # its events give the cause
        look()


def _device(plan: Plan) -> torch.device:
    return setup.device(plan.options.device, int(os.environ.get("LOCAL_RANK", 0)))


def _check(plans: Sequence[Plan], data_on: torch.device, console: Console) -> None:
    """Refuse bad input, and say what is left out, before any time is spent on a run."""
    device, notes = _device(plans[0]), dict[str, None]()
    for plan in plans:
        setup.check(plan, device)
        estimates.check_batch(plan, device)
    say(console, f"Loading {plans[0].config.data}…")
    for plan in plans:
        data = setup.data(plan, data_on)
        plan.run.check(plan.config, data.fingerprint)
        notes |= dict.fromkeys([*plan.notes, *data.notes])
    for note in notes:
        say(console, note)


def _in_order(plans: Sequence[Plan]) -> list[Plan]:
    """Column by column, with each column's longest runs first, so that the last ones are short.

    Runs that share their initial training take turns, since one would wait for the other.
    """
    columns, seen, places = list(map(column, plans)), Counter[Any](), {}
    for plan in (longest := sorted(plans, key=estimates.work, reverse=True)):
        config = plan.config
        start = config.classes[: config.steps[0]], config.seed, config.init.rpartition(":")[0]
        shared = (config.data, start) if config.learner in EXEMPLAR_FREE else plan.run
        places[plan.run] = seen[shared], columns.index(column(plan))
        seen[shared] += 1
    return sorted(longest, key=lambda plan: places[plan.run])


class _Process(subprocess.Popen[bytes]):
    """A worker that `--jobs` starts. It reads its runs from its input, and stops when that ends."""

    def __init__(self, rank: int, threads: int, console: Console) -> None:
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        settings = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
        settings |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8:replace"}
        super().__init__(
            [sys.executable, "-P", "-u", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"LOCAL_RANK": str(rank), **os.environ, **settings},
        )
        self.error: BaseException | None = None
        self.reader = Thread(target=self._relay, args=[console], daemon=True)
        self.reader.start()

    def _relay(self, console: Console) -> None:
        assert self.stdout
        with self.stdout:
            for line in self.stdout:
                text, _, error = line.decode(errors="replace").rstrip().partition(_MARK)
                if text:
                    console.print(text, soft_wrap=True)
                if error:
                    kind, cause = json.loads(error)
                    self.error = _ENDS_ALL[kind](cause)


def _supervise(processes: list[_Process], queue: _Queue, meter: Meter) -> None:
    """Bad input, a full disk or a stop in one worker ends them all. If one dies, the rest go on."""
    for process in processes:
        assert process.stdin
        with suppress(OSError):  # it has died, as its status will say
            pickle.dump(queue, process.stdin)
            process.stdin.flush()
    while any(p.poll() is None for p in processes) and not any(p.error for p in processes):
        time.sleep(0.2)
        meter.look()
    _stop(processes)
    for process in processes:
        if process.error and str(process.error):  # the others were only stopped
            raise process.error
    if any(process.error for process in processes):
        raise KeyboardInterrupt
    for code in (process.returncode for process in processes if process.returncode):
        if code < 0:
            raise RunError(f"signal {-code} killed a worker. If memory ran out, use fewer --jobs")
        raise RunError(f"a worker ended with status {code}, for the reason shown above")


def _stop(processes: list[_Process]) -> None:
    for process in processes:
        assert process.stdin
        with suppress(OSError):
            process.stdin.close()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
        process.kill()
        process.wait()
        process.reader.join(1)  # a process that the worker started may hold its output open


def serve() -> None:
    """The inside of a `_Process`."""

    def stop_with_the_command() -> None:
        os.read(orders.fileno(), 1)  # however the command ends, the system closes this pipe
        _thread.interrupt_main(signal.SIGTERM)
        time.sleep(_GRACE)
        os._exit(130)

    orders = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Windows loads no library while stdin is read
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        queue = pickle.load(orders) if orders.peek() else []
        Thread(target=stop_with_the_command, daemon=True).start()
        _work(queue)
    except _ENDS_ALL as error:
        kind = [isinstance(error, known) for known in _ENDS_ALL].index(True)
        print(_MARK + json.dumps([kind, str(error)]))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
