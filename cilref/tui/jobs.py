"""A job is an ordinary command in a child process, which outlives the UI and its terminal."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import cilref
from cilref.commands import grammar, shell
from cilref.commands.options import LEARNERS, Options
from cilref.config import InputError
from cilref.data import cifar
from cilref.data.caching import cache
from cilref.data.choosing import open_source
from cilref.reproduce import targets
from cilref.runs import naming, planning
from cilref.runs.store import Run, find_runs
from cilref.tui import variables

REMEDY = "der"
# On Windows a job gets a hidden console of its own, so closing ours leaves it going. With no
# console at all, as under DETACHED_PROCESS, each of its workers would open a window.
_DETACHED = 0x08000000 | 0x00000200  # CREATE_NO_WINDOW, CREATE_NEW_PROCESS_GROUP


@dataclass(eq=False)
class Job:
    title: str
    words: list[str]  # its arguments
    log: Path
    runs: list[Run] = field(default_factory=list)
    report: Path | None = None  # where a table or figure is saved at the end
    base: Run | None = None  # the baseline that its run is compared with at the end
    plans: list[planning.Plan] = field(default_factory=list)  # of its runs, if it is new
    stopped: bool = False
    started_at: float = 0.0
    _process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        paths = [str(Path(cilref.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        with self.log.open("ab") as log:
            log.write(f"$ {shell.command(self.words)}\n".encode(errors="replace"))
            log.flush()
            self.stopped = False
            self.started_at = time.time()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "cilref", *self.words],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
                start_new_session=True,
                creationflags=_DETACHED if sys.platform == "win32" else 0,
            )

    def stop(self) -> None:
        """Ask it to end, and kill it if it won't. Either way it can resume. This waits."""
        if self._process and self.status == "running":
            self.stopped = True
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self._process.kill()
            self._process.wait()

    @property
    def status(self) -> str:
        code = self._process.poll() if self._process else 130
        if code is None:
            return "running"
        if code == 0:
            return "finished"
        return "stopped" if self.stopped or code == 130 else "failed"

    @property
    def cause(self) -> str:
        """Why it failed."""
        code = self._process.returncode if self._process else None
        if code and code < 0:
            return f"It was killed by signal {-code}, perhaps for want of memory."
        return tail(self.log, 1)


def tail(log: Path, lines: int = 200) -> str:
    with suppress(OSError), log.open("rb") as stream:
        stream.seek(max(log.stat().st_size - 65536, 0))
        return "\n".join(stream.read().decode(errors="replace").strip().splitlines()[-lines:])
    return ""


def prepare(words: list[str], out: Path) -> Job:
    """Check `train …` or `reproduce …` as the command would, and find where it will write."""
    if {"-h", "--help", "--out", "--dry-run"} & {word.partition("=")[0] for word in words}:
        raise InputError("--help, --out and --dry-run are for the command line")
    arguments = grammar.parser().parse_args(words)
    options = grammar.options(arguments)
    if options.data in (None, "cifar100") and not cifar.on_disk():
        raise InputError("CIFAR-100 is not on disk: press d in the list of runs, or use shapes")
    if arguments.command == "train":
        plan = planning.plan(options, open_source(options), out)
        return replace(_training(words, naming.title(plan.config), plan.run), plans=[plan])
    request = grammar.request(arguments)
    plans, _ = targets.runs_of(request, out)
    report = targets.heading(request, plans)
    stem = (report.with_sd() if arguments.sd else report).stem
    return Job(
        title=request.name.capitalize(),
        words=[*words, *_out(out)],
        log=out / f"{stem}.log",
        runs=[plan.run for plan in plans],
        report=out / f"{stem}.json",
        plans=list(plans),
    )


def quick(options: Options, out: Path) -> Job:
    """The baseline at the first seed that is not finished, so that there is something to watch."""
    options = replace(options, data=options.data or data_at_hand(out))
    while True:
        job = prepare(["train", *options.flags()], out)
        if job.runs[0].status() != "finished":
            return job
        options = replace(options, seed=options.seed + 1)


def remedy(run: Run, out: Path) -> Job:
    """The same run by a learner that forgets less."""
    check_resumable(run)
    options = replace(run.saved().options, learner=REMEDY, penalty=None)
    return replace(prepare(["train", *options.flags()], out), base=run)


def other_variables(run: Run) -> Job:
    """Measure a finished run on nine regions, or on its patches again. Nothing is trained."""
    check_resumable(run)
    words = ["train", *variables.other_options(run).flags()]
    return _training(words, naming.title(run.saved().config), run)


def data_at_hand(out: Path) -> str:
    """CIFAR-100 if it is in the cache, else the real data of the newest run, else shapes."""
    if cifar.on_disk():
        return "cifar100"
    for run in sorted(find_runs(out), key=lambda run: -run.folder.stat().st_mtime)[:20]:
        with suppress(InputError, OSError, TypeError):
            options = Options(data=run.saved().options.data)
            if options.data not in (None, "cifar100", "shapes") and open_source(options):
                return str(options.data)
    return "shapes"


def resumption(run: Run) -> Job:
    """The command that goes on with a run, rebuilt from its settings."""
    saved = run.saved()
    return _training(["train", *saved.options.flags()], naming.title(saved.config), run)


def check_resumable(run: Run) -> None:
    """A run folder may be someone else's, so the UI never runs code that the folder names."""
    if not run.saved().config.trained_here:
        raise InputError("These networks were trained elsewhere: repeat your analyze command.")
    words = resumption(run).words
    options = grammar.options(grammar.parser().parse_args(words))
    if options.learner not in LEARNERS or options.trust_pickle:
        raise InputError(f"This run loads code. If you trust it, run: {shell.command(words)}")


def download() -> Job:
    return Job("Download CIFAR-100", ["download"], cache() / "download.log")


def _training(words: list[str], title: str, run: Run) -> Job:
    return Job(title, [*words, *_out(run.folder)], run.folder / "log.txt", [run])


def _out(folder: Path) -> list[str]:
    return [f"--out={folder}"] if str(folder).startswith("-") else ["--out", str(folder)]
