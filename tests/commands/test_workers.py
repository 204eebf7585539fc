"""Several runs at once, and their progress."""

import io
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from threading import Thread

import pytest
from conftest import ROOT, SMALL, results, wait_for
from rich.console import Console

from cilref.commands import capacity, workers
from cilref.commands.meter import Meter
from cilref.commands.options import Options
from cilref.config import InputError, RunError
from cilref.data.choosing import open_source
from cilref.experiments import runner
from cilref.factors import study
from cilref.reports.blocks import Report, Table
from cilref.runs import planning
from cilref.runs.store import Run, find_runs

pytestmark = pytest.mark.usefixtures("no_plots")


def own_learner(*lines):
    """Finetune, which runs these lines before each step, with the run's `seed`."""
    start = (
        "import os, pathlib, subprocess, sys, time\n"
        "from cilref.config import RunError\n"
        "from cilref.learners import Finetune\n"
        "class Mine(Finetune):\n"
        "    def learn(self, step):"
    )
    body = [start, "seed = self.config.seed", *lines, "super().learn(step)"]
    Path("mine.py").write_text("\n        ".join(body), "utf-8")
    return "mine.py:Mine"


def figure(npz, *more):
    """The command for three runs."""
    words = "reproduce", "--figure", 2, "--data", npz, *SMALL, "--split", "2+2", "--seeds", 3, *more
    return [str(word) for word in words]


def seeds(npz, count, **more):
    options = Options(data=str(npz), device="cpu", size=16, split="2+2", epochs=1, probes=0)
    options, source = replace(options, **more), open_source(options)
    return [planning.plan(replace(options, seed=s), source, Path("runs")) for s in range(count)]


def counted(kind, out="runs"):
    runs = find_runs(Path(out))
    return [sum(event["event"] == kind for event in run.events()[0]) for run in runs]


def statuses(out="runs"):
    return [run.status() for run in find_runs(Path(out))]


def finished(out="runs"):
    return [results(run.folder) for run in find_runs(Path(out)) if run.status() == "finished"]


@pytest.mark.slow
def test_two_jobs_give_one_jobs_numbers_and_try_a_failing_run_once(cli, npz):
    learner = own_learner(
        "print('[b]é', os.getpid()); pathlib.Path(f'worker {os.getpid()}').touch()",
        "workers = lambda: len(list(pathlib.Path().glob('worker *')))",
        "while os.path.exists('two') and workers() < 3: time.sleep(0.05)",
        "if seed == 2: raise RunError('NaN')",
    )
    cli(*figure(npz, "--learner", learner, "--out", "one"), code=1)
    printed = cli(*figure(npz, "--learner", learner, "--out", "two", "--jobs", 2), code=1)
    assert statuses("two") == ["finished", "failed", "finished"]
    assert counted("start", "two") == [1, 1, 1] and finished("two") == finished("one")
    assert printed.count("seed 2: failed: NaN") == 1 and printed.count(", on cpu") == 3
    processes = {int(line.split()[1]) for line in printed.splitlines() if line.startswith("[b]é")}
    assert len(processes - {os.getpid()}) == 2
    cli(*figure(npz, "--learner", learner, "--out", "two"), code=1)
    assert counted("start", "two") == [1, 2, 1]  # the next command does try it again


def test_a_run_that_another_process_holds_is_done_last(npz):
    first, _, last = plans = seeds(npz, 3)

    def hold():
        with first.run.writing(1):
            Path("held").touch()
            wait_for(lambda: last.run.status() == "finished")

    (other := Thread(target=hold)).start()
    wait_for(Path("held").exists)
    workers.run_all(plans, console := Console(record=True), jobs=1)
    other.join()
    starts = [line[:5] for line in console.export_text().splitlines() if line.startswith("[")]
    assert starts == ["[2/3]", "[3/3]", "[1/3]"] and statuses() == ["finished"] * 3


@pytest.fixture
def taken(monkeypatch):
    """The plans in the order in which they are taken. None is run."""
    order = []
    monkeypatch.setattr(runner, "train", lambda plan, *_, **__: order.append(plan.config))
    return order


def test_runs_go_column_by_column_with_the_longest_first(npz, taken):
    plans = [seeds(npz, 1, split=s, epochs=e)[0] for s in ("2+2", "4+4") for e in (2, 9, 4)]
    workers.run_all(plans, Console(), jobs=1)
    assert [(config.steps[0], config.epochs) for config in taken] == [
        (classes, epochs) for classes in (2, 4) for epochs in (9, 4, 2)
    ]


def test_runs_that_share_their_initial_training_take_turns(npz, taken):
    pytest.importorskip("sklearn")
    cells = study.grid(
        Options(), study.Design([str(npz)], ["scratch", "moco:frozen"], subsets=1), Path()
    )
    workers.run_all([cell.plan for cell in cells], Console(), jobs=1)
    trainings = [(config.init, config.steps[0]) for config in taken]
    assert len(trainings) == 12 and trainings[0] != trainings[1]


@pytest.mark.slow
def test_splits_with_the_same_first_step_learn_it_once_and_get_the_same_numbers(cli, npz, no_plots):
    flags = "--data", npz, *SMALL, "--learner", "icarl", "--probes", 0
    cli("reproduce", "--table", 1, *flags, "--split", "b50-2", "b50-4")
    cli("train", *flags, "--split", "b50-4", "--penalty", 0, 0.3, "--out", "alone")
    shared = next(Path("runs").glob("*high-order_b50-4*"))
    assert results(shared) == results("alone")
    for run, steps in (shared, {2, 3, 4, 5}), (Path("alone"), {1, 2, 3, 4, 5}):
        assert {e["step"] for e in Run(run).events()[0] if e["event"] == "epoch"} == steps


@pytest.mark.parametrize("terminal", [False, True])
def test_the_table_fills_in_as_runs_end(terminal, npz):
    plans = [*seeds(npz, 2), *seeds(npz, 2, split="4+4")]
    console = Console(file=io.StringIO(), force_terminal=terminal, _environ={})

    def so_far():
        table = Table("", ["cells"], [[f"{statuses().count('finished')} are in"]])
        return Report("table", "Table", "", "", [table])

    with Meter(plans, console, [1] * 4, so_far) as meter:
        for plan in plans:
            plan.run.folder.mkdir(parents=True)
            plan.run.log("start", device="cpu")
            meter.look()
            plan.run.log("finished")
            meter.look()
    shown = [count for count in range(5) if f"{count} are in" in console.file.getvalue()]
    assert shown == ([0, 1, 2, 3] if terminal else [])  # the report follows the last run


@pytest.mark.parametrize(("waiting", "left"), [(0, 20), (200, 55)])
def test_time_left_is_shared_among_the_workers(waiting, left, npz):
    plans, console = seeds(npz, 4), Console(record=True)
    with Meter(plans, console, [100, 200, waiting, waiting]):
        for plan, seconds in zip(plans, (20, 40), strict=False):  # 0.2 s for a unit of work
            plan.run.folder.mkdir(parents=True)
            plan.run.log("progress", step=1, doing="epoch 1/2", done=0.5, rest=0.5, takes=seconds)
        plans[1].run.log("start", device="cpu")
    assert f"({left} s left)" in console.export_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        ("raise OSError(28, 'No space')", OSError, "No space"),
        ("raise KeyboardInterrupt", KeyboardInterrupt, None),
    ],
)
def test_a_full_disk_or_a_stop_ends_every_worker(fault, error, cause, npz):
    learner = own_learner(
        "while seed: pathlib.Path('busy').touch(); time.sleep(0.05)",
        "while not os.path.exists('busy'): time.sleep(0.05)",
        fault,
    )
    with pytest.raises(error, match=cause):
        workers.run_all(seeds(npz, 3, learner=learner), console := Console(record=True), jobs=2)
    assert statuses() == ["failed" if error is OSError else "stopped", "stopped"]
    assert "Traceback" not in console.export_text()


@pytest.mark.slow
def test_when_a_worker_dies_the_others_go_on_with_the_same_threads(npz, monkeypatch):
    monkeypatch.setattr(capacity, "cores", lambda: 7)
    # The dying worker's own child outlives it, with its output open, until the test lets it go.
    Path("stays.py").write_text("import os, time\nwhile os.path.exists('mine.py'): time.sleep(0.1)")
    learner = own_learner(
        "print('threads:', os.environ['OMP_NUM_THREADS'])",
        "if seed == 0: subprocess.Popen([sys.executable, 'stays.py']); os._exit(3)",
    )
    try:
        with pytest.raises(RunError, match="status 3"):
            workers.run_all(seeds(npz, 2, learner=learner), console := Console(record=True), jobs=3)
    finally:
        Path("mine.py").unlink()
    assert statuses() == ["stopped", "finished"] and counted("start") == [1, 1]
    assert console.export_text().count("threads: 2") == 3


@pytest.mark.slow
def test_a_learner_that_is_edited_while_workers_start_never_runs(npz):
    plans = seeds(npz, 1, learner=own_learner())
    workers.run_all(plans, Console(), jobs=1)  # so this process holds the code that was planned
    plans = seeds(npz, 2, learner="mine.py:Mine")
    own_learner("pathlib.Path('edited code ran').touch()")
    with pytest.raises(InputError, match="edited"):
        workers.run_all(plans, Console(), jobs=2)
    assert not Path("edited code ran").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize("how", ["kill", "ctrl+c"])
def test_workers_end_with_the_command_and_it_resumes(how, cli, npz):
    hold = "while step.old and os.path.exists('hold'): {}; time.sleep(0.05)"
    words = figure(npz, "--learner", own_learner(hold.format("open(f'held {seed}', 'w').close()")))
    Path("hold").touch()
    Path("script.py").write_text(  # with no main guard. A background job would ignore Ctrl+C.
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"sys.path.insert(0, {str(ROOT)!r}); from cilref.cli import main; sys.exit(main())"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    script = [sys.executable, "script.py", *words, "--jobs", "2"]
    with subprocess.Popen(script, start_new_session=True, **pipes) as command:
        try:
            wait_for(lambda: len(list(Path().glob("held *"))) == 2)
            os.killpg(command.pid, signal.SIGINT) if how == "ctrl+c" else command.kill()
            printed = command.communicate(timeout=60)[0]
            wait_for(lambda: statuses() == ["stopped", "stopped"])
        finally:
            Path("hold").unlink()
    assert command.returncode == (-9 if how == "kill" else 130) and b"Traceback" not in printed
    cli(*words)
    cli(*words, "--out", "whole")
    assert len(finished()) == 3 and finished() == finished("whole")


@pytest.mark.slow
def test_torchruns_workers_share_the_runs_and_print_one_report(cli, npz):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    words = ["--master-addr", "127.0.0.1", ROOT / "run.py", *figure(npz)]
    printed = subprocess.run([*torchrun, *words], capture_output=True, check=True).stdout
    cli(*figure(npz, "--out", "alone"))
    assert counted("start") == [1, 1, 1] and finished() == finished("alone")
    for once in (b"Loading", b"Figure 2: what", b"Saved the whole report"):
        assert printed.count(once) == 1
