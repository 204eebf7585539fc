"""The processes that `--jobs` starts. Each gets its orders through a pipe, and ends with us."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Thread
from typing import Any

from rich.console import Console

from cilref.config import InputError, RunError
from cilref.enumeration.failures import OUT_OF_MEMORY, is_out_of_memory
from cilref.experiments import devices

_MARK = "\0cilref "  # sets a worker's error apart from what a user's learner prints
# Ctrl+C is for the command, which ends its workers. multiprocessing is no use here, because it
# would run the user's own script again in each of them.
_START = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN);"
    "from cilref.commands import processes, workers; processes.serve(workers.work_through)"
)


def supervise(
    queue: Any, count: int, threads: int, console: Console, look: Callable[[], None]
) -> None:
    """Give the queue to `count` workers, and call `look` now and then until they have ended.

    Bad input, a full disk or a stop in one worker ends them all. The rest go on if one dies, or if
    it finds no room on its card, as in exclusive-process mode.
    """
    with ExitStack() as stack:
        workers = [stack.enter_context(_Worker(rank, threads, console)) for rank in range(count)]
        for worker in workers:
            worker.give(queue)
        while any(worker.poll() is None for worker in workers) and not _fatal_error(workers):
            time.sleep(0.2)
            look()
    error = _fatal_error(workers)
    if error:
        raise error
    for worker in workers:
        _check_status(worker.returncode)


def _fatal_error(workers: Sequence["_Worker"]) -> BaseException | None:
    errors = [worker.error for worker in workers if worker.error]
    if len(errors) < len(workers):  # some worker has a card
        errors = [error for error in errors if not isinstance(error, devices.CardTaken)]
    return errors[0] if errors else None


def _check_status(code: int) -> None:
    if code < 0:
        raise RunError(f"signal {-code} killed a worker. If memory ran out, use fewer --jobs")
    if code > 0:
        raise RunError(f"a worker ended with status {code}, for the reason shown above")


class _Worker(subprocess.Popen[bytes]):
    """A process that runs `serve`. What it prints goes through the console, above the live bar."""

    def __init__(self, rank: int, threads: int, console: Console) -> None:
        super().__init__(
            [sys.executable, "-P", "-u", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_environment(rank, threads),
        )
        self.error: BaseException | None = None
        self._reader = Thread(target=self._relay, args=[console], daemon=True)
        self._reader.start()

    def give(self, queue: Any) -> None:
        assert self.stdin
        with suppress(OSError):  # it has died, as its status will say
            pickle.dump(queue, self.stdin)
            self.stdin.flush()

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


def _environment(rank: int, threads: int) -> dict[str, str]:
    paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    defaults = {
        "LOCAL_RANK": str(rank),
        # glibc would give each batch's memory back to the system, which costs a tenth of the time.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**28),
    }
    fixed = {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONIOENCODING": "utf-8:replace",
    }
    return {**defaults, **os.environ, **fixed}


def serve(work_through: Callable[[Any], None]) -> None:
    """In a worker: read a queue from the standard input, and work through it."""

    def end_with_the_command() -> None:
        os.read(orders.fileno(), 1)  # however the command ends, the system closes this pipe
        os._exit(130)

    orders = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Windows loads no library while stdin is read
    queue = pickle.load(orders)
    Thread(target=end_with_the_command, daemon=True).start()
    try:
        work_through(queue)
    except (InputError, OSError, KeyboardInterrupt) as error:  # the command raises it in turn
        print(_MARK + pickle.dumps(error).hex())
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        print(_MARK + pickle.dumps(devices.CardTaken(OUT_OF_MEMORY)).hex())  # the data did not fit
