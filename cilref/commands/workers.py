"""Several runs at once. A worker is a process that takes the next run whose lock is free.

`--jobs` starts such processes, and so does torchrun. They tell each other nothing: a run's lock
says that it is taken, and its events say how it went.
"""

import os
import pickle
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from threading import Thread

import torch
from rich.console import Console

from cilref.commands import capacity
from cilref.commands.options import EXEMPLAR_FREE, LEARNERS
from cilref.commands.showing import Meter, SoFar, say
from cilref.config import InputError, RunError
from cilref.enumeration.failures import OUT_OF_MEMORY, is_out_of_memory
from cilref.experiments import building, devices, estimates, runner
from cilref.runs.naming import title
from cilref.runs.planning import Plan
from cilref.runs.store import Busy

_Queue = list[tuple[Plan, int]]  # each run, and where its events ended when the command began
_MARK = "\0cilref "  # sets a worker's error apart from what a user's learner prints
# Ctrl+C is for the command, which ends its workers. multiprocessing is no use here, because it
# would run the user's own script again in each of them.
_START = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN);"
    "from cilref.commands.workers import serve; serve()"
)


def run_one(plan: Plan, console: Console) -> None:
    _check([plan], _opened(plan), console)
    with Meter([plan], console) as meter:
        runner.train(plan, _opened(plan), meter.look)


def run_all(plans: Sequence[Plan], console: Console, jobs: int, so_far: SoFar = None) -> None:
    """Do the missing runs, column by column. One that fails is marked, and the others go on."""
    console = console if is_first_worker() else Console(quiet=True)
    _check(plans, torch.device("cpu") if jobs > 1 else _opened(plans[0]), console)
    columns = [_column(plan) for plan in plans]
    missing = [plan for plan in plans if not runner.is_finished(plan)]
    work = {plan.run: estimates.work(plan) for plan in missing}

    def turn(plan: Plan) -> tuple[int, str, float]:
        """A column's longest runs go first, so that no worker idles for long at the end.

        Exemplar-free learners go one after another, or each would wait for their shared start.
        """
        learner = plan.config.learner if plan.config.learner in EXEMPLAR_FREE else ""
        return columns.index(_column(plan)), learner, -work[plan.run]

    missing.sort(key=turn)
    queue = [(plan, plan.run.events()[1]) for plan in missing]
    for plan in (plan for plan in missing if plan.run.status() == "running"):
        say(console, f"Another process has already begun {title(plan.config)}.")
    with Meter(missing, console, [work[plan.run] for plan in missing], so_far) as meter:
        if jobs > 1:
            _supervise(queue, jobs, console, meter)
        else:
            _work(queue, meter.look)


def _column(plan: Plan) -> tuple[object, ...]:
    """What the runs in one column of a table have in common."""
    return plan.config.data, plan.config.backbone, plan.config.steps


def is_first_worker() -> bool:
    """Under torchrun, only this one shows progress and makes the report."""
    return os.environ.get("RANK", "0") == "0"


def _work(queue: _Queue, look: Callable[..., None] = lambda *_: None) -> None:
    """What every worker does. A run that another process has goes to the back of the queue.

    A command tries each run once, so one that fails or kills its worker harms no second worker.
    """
    plans = [plan for plan, _ in queue]
    while queue:
        plan, offset = queue.pop(0)
        try:
            with plan.run.writing(patience=0.1):
                begun = any(event["event"] == "start" for event in plan.run.events(offset)[0])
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
    for other in (other for other in others if not other.takes_every_file):
        is_alike = replace(other.config, steps=plan.config.steps) == plan.config
        if is_alike and other.config.steps[0] == plan.config.steps[0] and other.run.steps_done():
            plan.run.save(plan.saved(other.run.saved().fingerprint))
            with suppress(FileNotFoundError):  # a copy that is cut short fails its checksum
                shutil.copyfile(other.run.checkpoint(1), plan.run.checkpoint(1))
            return


def _device(plan: Plan) -> torch.device:
    return devices.device(plan.options.device, int(os.environ.get("LOCAL_RANK", 0)))


def _opened(plan: Plan) -> torch.device:
    """Only for a process that trains. One that starts workers must leave the cards to them."""
    return devices.opened(_device(plan))


def _check(plans: Sequence[Plan], data_on: torch.device, console: Console) -> None:
    """Refuse bad input, and say once what is left out, before any time is spent on a run."""
    device, notes = _device(plans[0]), []
    for plan in plans:
        building.check(plan, device)
        estimates.check_batch(plan, device)
    say(console, f"Loading {plans[0].config.data}…")
    for plan in plans:
        data = building.data(plan, data_on)
        plan.run.check(plan.config, data.fingerprint)
        notes += [*plan.notes, *data.notes]
    for note in dict.fromkeys(notes):
        say(console, note)


def _supervise(queue: _Queue, jobs: int, console: Console, meter: Meter) -> None:
    """Bad input, a full disk or a stop in one worker ends them all. If one dies, the rest go on.

    They also go on if one finds no room on its card, as in exclusive-process mode.
    """
    with ExitStack() as stack:
        ranks, threads = range(min(jobs, len(queue))), capacity.threads(jobs)
        workers = [stack.enter_context(_Worker(rank, threads, console)) for rank in ranks]
        for worker in workers:
            assert worker.stdin
            with suppress(OSError):  # it has died, as its status will say
                pickle.dump(queue, worker.stdin)
                worker.stdin.flush()
        while any(w.poll() is None for w in workers) and not _fatal_error(workers):
            time.sleep(0.2)
            meter.look()
    if error := _fatal_error(workers):
        raise error
    for code in (worker.returncode for worker in workers if worker.returncode):
        if code < 0:
            raise RunError(f"signal {-code} killed a worker. If memory ran out, use fewer --jobs")
        raise RunError(f"a worker ended with status {code}, for the reason shown above")


def _fatal_error(workers: Sequence["_Worker"]) -> BaseException | None:
    errors = [worker.error for worker in workers if worker.error]
    if len(errors) < len(workers):
        errors = [error for error in errors if not isinstance(error, devices.CardTaken)]
    return errors[0] if errors else None


class _Worker(subprocess.Popen[bytes]):
    """A process that runs `serve`. What it prints goes through the console, above the live bar."""

    def __init__(self, rank: int, threads: int, console: Console) -> None:
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        settings = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
        settings |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8:replace"}
        # glibc would give each batch's memory back to the system, which costs a tenth of the time.
        memory = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
        super().__init__(
            [sys.executable, "-P", "-u", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"LOCAL_RANK": str(rank), **memory, **os.environ, **settings},
        )
        self.error: BaseException | None = None
        self._reader = Thread(target=self._relay, args=[console], daemon=True)
        self._reader.start()

    def _relay(self, console: Console) -> None:
        assert self.stdout
        with self.stdout:
            for line in self.stdout:
                text, _, error = line.decode(errors="replace").rstrip().partition(_MARK)
                if text:
                    console.print(text, soft_wrap=True)
                if error:
                    self.error = pickle.loads(bytes.fromhex(error))

    def __exit__(self, *_: object) -> None:
        self.kill()  # a run resumes from a kill at any moment
        self.wait()
        self._reader.join(1)  # a process that the worker started may hold its output open
        assert self.stdin
        with suppress(OSError):
            self.stdin.close()


def serve() -> None:
    """Read a queue from the standard input, and work through it."""

    def end_with_the_command() -> None:
        os.read(orders.fileno(), 1)  # however the command ends, the system closes this pipe
        os._exit(130)

    orders = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Windows loads no library while stdin is read
    queue = pickle.load(orders)
    Thread(target=end_with_the_command, daemon=True).start()
    try:
        _work(queue)
    except (InputError, OSError, KeyboardInterrupt) as error:  # the command raises it in turn
        print(_MARK + pickle.dumps(error).hex())
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        print(_MARK + pickle.dumps(devices.CardTaken(OUT_OF_MEMORY)).hex())  # the data did not fit
