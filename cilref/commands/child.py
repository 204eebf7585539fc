"""A worker in a process of its own: orders go to its input, and events come from its output.

It is started as a module, since multiprocessing would run the user's script again in it.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any

from rich.console import Console

from cilref.commands.showing import BAD_INPUT
from cilref.config import RunError
from cilref.files import preload
from cilref.runs.planning import Plan
from cilref.runs.store import Busy


class Crash(RunError):
    """A worker died, or its run raised what no run should."""


PATIENCE = 0.2  # seconds that any worker waits for a lock, before it tries another run
_MARK = "\0cilref "  # sets an event apart from what a user's learner prints
_ERRORS = Busy, *BAD_INPUT, RunError, OSError, KeyboardInterrupt  # raised again by the parent
_GRACE = 3  # seconds to end in
# On Linux, keep one batch's memory for the next, in huge pages, and recycle small blocks quickly.
_MALLOC = f"mmap_threshold={2**25} trim_threshold={2**28} hugetlb=1 mxfast=0 tcache_count=200"
_TUNING = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{each}" for each in _MALLOC.split())}


class Child:
    """The parent's side. The process imports torch while the parent loads the data."""

    def __init__(self, plans: bytes, rank: int, threads: int, console: Console) -> None:
        """The plans come in one pickle, so that they still share their sources."""
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        settings = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
        settings |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8:replace"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "cilref.commands.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"LOCAL_RANK": str(rank), **_TUNING, **os.environ, **settings},
        )
        self._console, self._unsent, self._stopped = console, [plans], False
        self._lines = SimpleQueue[bytes | None]()
        Thread(target=self._watch, daemon=True).start()

    def complete(self, plan: Plan, listen: Callable[[dict[str, Any]], None]) -> None:
        """As `experiment.complete`, with the same events and errors."""
        assert self._process.stdin
        with suppress(OSError):  # if it has died, its output says so
            for order in (*self._unsent, plan.run):
                pickle.dump(order, self._process.stdin)
            self._process.stdin.flush()
        self._unsent = []
        while (line := self._lines.get()) is not None:
            text, _, message = line.decode(errors="replace").rstrip().partition(_MARK)
            if text:
                self._console.print(text, soft_wrap=True)
            match json.loads(message or "null"):
                case {"event": "returned"}:
                    return
                case {"event": "raised", "kind": kind, "text": cause}:
                    raise (Crash if kind is None else _ERRORS[kind])(cause)
                case dict(event):
                    listen(event)
        if self._stopped:
            raise KeyboardInterrupt
        code = self._process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        raise Crash(f"the worker {how}. If memory ran out, use fewer --jobs")

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._process.terminate()

    def close(self) -> None:
        """Stop it, and kill it if it won't end. This waits."""
        self.stop()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE)
        self._process.kill()
        self._process.wait()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def _watch(self) -> None:
        """Its end is the process's and not the pipe's, which its own children may hold open."""
        reader = Thread(target=self._read, args=[self._process.stdout], daemon=True)
        reader.start()
        self._process.wait()
        reader.join(1)
        self._lines.put(None)

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                self._lines.put(line)


def _serve() -> None:
    """The child's side."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the parent, which stops them all
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    orders, pipe = SimpleQueue[Any](), os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Windows loads no library while stdin is read
    Thread(target=_receive, args=[pipe, orders], daemon=True).start()
    preload("torch")
    from cilref.runs import experiment, setup
    from cilref.runs.origin import Origin

    plans = {plan.run: plan for plan in pickle.loads(orders.get())}
    while True:
        plan = plans[orders.get()]
        try:
            device = setup.device(plan.options.device, int(os.environ["LOCAL_RANK"]))
            experiment.complete(Origin(plan), setup.data(plan, device), _send, PATIENCE)
            _send({"event": "returned"})
        except _ERRORS as error:
            kind = [isinstance(error, known) for known in _ERRORS].index(True)
            _send({"event": "raised", "kind": kind, "text": str(error)})
            if isinstance(error, KeyboardInterrupt):
                return
        except Exception as error:
            traceback.print_exc()
            _send({"event": "raised", "kind": None, "text": f"{type(error).__name__}: {error}"})


def _receive(pipe: IO[bytes], orders: SimpleQueue[Any]) -> None:
    """However the parent ends, the system closes its side of the pipe. Then so does this end."""
    try:
        while True:
            orders.put(pickle.load(pipe))
    finally:
        os._exit(130)


def _send(event: dict[str, Any]) -> None:
    os.write(1, f"{_MARK}{json.dumps(event)}\n".encode())


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve()
