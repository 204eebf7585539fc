"""Several workers, and the time left."""

import os
import pickle
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, SMALL, blocks, results, spawn, wait_for
from rich.console import Console

from cilref.commands import capacity, meter, workers
from cilref.commands.child import Child, Crash
from cilref.config import InputError, Options
from cilref.data.choosing import open_source
from cilref.factors import study
from cilref.runs import experiment, planning
from cilref.runs.store import Busy, find_runs

ONE = {"OMP_NUM_THREADS": "1"}


def own_learner(*lines):
    """Finetune, which runs these lines before each step, with the run's `seed`."""
    start = (
        "import os, pathlib, subprocess, sys, time\n"
        "from cilref.config import InputError, RunError\n"
        "from cilref.learners import Finetune\n"
        "class Mine(Finetune):\n"
        "    def learn(self, step):"
    )
    body = [start, "seed = self.config.seed", *lines, "super().learn(step)"]
    Path("mine.py").write_text("\n        ".join(body), "utf-8")
    return "mine.py:Mine"


def figure(npz, *more):
    return "reproduce", "--figure", 2, "--data", npz, *SMALL, "--split", "2+2", "--seeds", 3, *more


def seeds(npz, count, **options):
    options = Options(data=str(npz), device="cpu", size=16, **options)
    source = open_source(options)
    return [planning.plan(replace(options, seed=s), source, Path("runs")) for s in range(count)]


def logged(out, kind):
    return [[e for e in run.events()[0] if e["event"] == kind] for run in find_runs(Path(out))]


def statuses(out="runs"):
    return [run.status() for run in find_runs(Path(out))]


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_two_jobs_give_one_jobs_numbers_and_fail_a_run_once(cli, npz, one_thread):
    learner = own_learner("print('[b]é', os.getpid())", "if seed == 2: raise RunError('NaN')")
    cli(*figure(npz, "--learner", learner, "--out", "one"), code=1)
    printed = cli(*figure(npz, "--learner", learner, "--out", "two", "--jobs", 2), code=1)
    assert statuses("two") == ["finished", "failed", "finished"]
    assert [len(starts) for starts in logged("two", "start")] == [1, 1, 1]
    assert printed.count("failed: NaN") == 1 and "[3/3] step 2/2" in printed
    processes = {int(line.split()[1]) for line in printed.splitlines() if line.startswith("[b]é")}
    assert len(processes - {os.getpid()}) == 2
    for run in find_runs(Path("two"))[::2]:
        assert results(run.folder) == results(Path("one", run.folder.name))


def test_a_workers_errors_keep_their_kind(npz):
    faults = {
        "raise InputError('a')": (InputError, "^a$"),
        "raise PermissionError('b')": (PermissionError, "^b$"),
        "raise OSError(28, 'full')": (OSError, "28. full"),
        "raise KeyError('c')": (Crash, "KeyError: 'c'"),
        "input()": (Crash, "EOFError"),
        # Its own child outlives it, with its output open, until the test lets it go.
        "subprocess.Popen([sys.executable, 'stays.py']); os._exit(3)": (Crash, "status 3"),
    }
    Path("stays.py").write_text("import os, time\nwhile os.path.exists('mine.py'): time.sleep(0.1)")
    learner = own_learner(*(f"if seed == {i}: {line}" for i, line in enumerate(faults)))
    plans = seeds(npz, len(faults), learner=learner)
    child = Child(pickle.dumps(plans), 0, 1, console := Console(record=True))
    try:
        with plans[0].run.writing(1), pytest.raises(Busy):
            child.complete(plans[0], print)
        for plan, (kind, text) in zip(plans, faults.values(), strict=True):
            with pytest.raises(kind, match=text) as caught:
                child.complete(plan, print)
            assert caught.type is kind
    finally:
        Path("mine.py").unlink()
        child.close()
    assert "in learn" in console.export_text()  # the traceback


@pytest.fixture
def pretend(monkeypatch):
    """Children without processes. They do `pretend.run`, and note what they were given."""
    made = SimpleNamespace(threads=[], order=[], closed=0, run=lambda plan: None)

    class Pretended:
        def __init__(self, plans, rank, threads, console):
            made.threads.append(threads)

        def complete(self, plan, listen):
            made.order.append(plan.config.seed)
            made.run(plan)

        def stop(self):
            pass

        def close(self):
            made.closed += 1

    monkeypatch.setattr(workers, "Child", Pretended)
    return made


def test_threads_do_not_depend_on_the_runs_that_are_left(npz, pretend, monkeypatch):
    monkeypatch.setattr(capacity, "cores", lambda: 7)
    for done in range(4):
        monkeypatch.setattr(experiment, "is_finished", lambda plan, n=done: plan.config.seed < n)
        workers.run_all(seeds(npz, 4), Console(), jobs=3)
    assert pretend.threads == [2] * (3 + 3 + 2 + 1)


@pytest.mark.parametrize(
    ("error", "code"),
    [(InputError, 2), (FileExistsError, 2), (OSError, 1), (KeyboardInterrupt, 130), (Crash, 1)],
)
def test_exit_codes_are_those_of_one_job(error, code, cli, npz, pretend):
    def run(plan):
        if plan.config.seed == 1:
            raise error("the cause")

    pretend.run = run
    printed = cli(*figure(npz, "--jobs", 2), code=code)
    assert ("stopped" if code == 130 else "the cause") in printed.splitlines()[-1]
    assert pretend.closed >= 2
    if error is Crash:
        assert sorted(pretend.order) == [1, 2, 3]


def test_the_longest_runs_start_first_and_shared_trainings_take_turns(npz):
    options = Options(data=str(npz), split="2+2")
    source = open_source(options)
    plans = [planning.plan(replace(options, epochs=e), source, Path()) for e in (2, 9, 4)]
    assert [plan.config.epochs for plan in workers._longest_first(plans)] == [9, 4, 2]

    cells = study.grid(Options(), ["shapes"], ["scratch", "moco:frozen"], [], 1, 1, Path())
    plans = workers._longest_first([cell.plan for cell in cells])
    trainings = [(plan.config.init, plan.config.steps[0]) for plan in plans]
    assert len(plans) == 12 and len(set(trainings[:4])) == 4


def test_a_run_that_just_failed_elsewhere_is_not_tried_again(npz, monkeypatch):
    plans, tried = seeds(npz, 2), []

    def complete(origin, data, listen, patience):
        tried.append(origin.plan.config.seed)
        if len(tried) == 1:  # meanwhile, in another of torchrun's workers:
            plans[1].run.folder.mkdir()
            plans[1].run.log("failed", cause="NaN")

    monkeypatch.setattr(experiment, "complete", complete)
    monkeypatch.setattr(type(plans[1].run), "check", lambda *_: None)
    workers.run_all(plans, console := Console(record=True))
    assert tried == [0] and "failed: NaN" in console.export_text()
    workers.run_all(plans, console)  # but the next command does try it
    assert tried == [0, 0, 1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize("how", ["kill", "terminate", "ctrl+c", "stop one run"])
def test_workers_end_with_the_command_and_it_resumes(how, cli, npz, one_thread):
    hold = "while step.old and os.path.exists('hold'): {}; time.sleep(0.05)"
    words = figure(npz, "--learner", own_learner(hold.format("open(f'held {seed}', 'w').close()")))
    Path("hold").touch()
    with spawn(*words, "--jobs", 2, start_new_session=True, env=os.environ | ONE) as command:
        try:
            wait_for(lambda: len(list(Path().glob("held *"))) == 2)
            if how == "ctrl+c":
                os.killpg(command.pid, signal.SIGINT)
            elif how == "stop one run":
                find_runs(Path("runs"))[0].request_stop()
                Path("hold").unlink()
            else:
                getattr(command, how)()
            printed = command.communicate(timeout=60)[0]
            wait_for(lambda: "running" not in statuses())  # a worker that lives has its lock
        finally:
            Path("hold").unlink(missing_ok=True)
    assert command.returncode == (-9 if how == "kill" else 130) and b"Traceback" not in printed
    if how == "kill":
        cli(*words, "--jobs", 2)
        cli(*words, "--out", "whole")
        assert blocks("figure-2") == blocks("figure-2", "whole")
    else:
        assert logged("runs", "stopped")[0]


@pytest.mark.slow
def test_a_script_needs_no_main_guard(npz):
    words = [str(word) for word in figure(npz, "--jobs", 2)]
    script = f"import sys; sys.path.append({str(ROOT)!r}); from cilref.cli import main\n"
    Path("script.py").write_text(f"{script}print('begun'); sys.exit(main({words!r}))")
    printed = subprocess.check_output([sys.executable, "script.py"], env=os.environ | ONE)
    assert printed.count(b"begun") == 1 and statuses() == ["finished"] * 3


@pytest.mark.slow
def test_two_workers_give_one_workers_table_even_after_a_kill(npz):
    words = [
        "reproduce",
        "--table",
        "1",
        "--data",
        str(npz),
        *SMALL,
        "--split",
        "b0-4",
        "--epochs",
        "3",
    ]
    env = os.environ | ONE
    alone = spawn(*words, "--out", "one", env=env)
    with spawn(*words, "--out", "two", env=env | {"RANK": "1", "WORLD_SIZE": "2"}) as worker:
        wait_for(lambda: any(Path("two").glob("*/step-1.pt")))
        worker.kill()
    alone.communicate()
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
    ]
    printed = subprocess.run(
        [*torchrun, ROOT / "run.py", *words, "--out", "two"],
        env=env,
        capture_output=True,
        check=True,
    ).stdout
    assert blocks("table-1", "two") == blocks("table-1", "one")
    assert printed.count(b"Table 1:") == 1
    starts = [sum(e["event"] == "start" for e in run.events()[0]) for run in find_runs(Path("two"))]
    assert sorted(starts) == [1, 1, 2]


def test_time_left_keeps_a_pace_for_each_backbone():
    plans = [
        SimpleNamespace(run=i, config=SimpleNamespace(backbone=name, steps=[2, 2]))
        for i, name in enumerate(["small", "large", "small"])
    ]
    shown = meter.Meter(plans, [100] * 3, console := Console(record=True))
    half_way = {"event": "progress", "doing": "", "done": 0.5}
    shown.listen(plans[0], half_way | {"left": 5})  # so a small run takes 10 s
    shown.end(plans[0])
    shown.listen(plans[1], half_way | {"left": 50})
    shown.listen(plans[1], {"event": "note", "text": ""})
    assert "(60 s left)" in console.export_text()


@pytest.mark.parametrize(("later", "left"), [(0, 30), (200, 50)])
def test_time_left_is_shared_among_the_jobs(later, left):
    config = SimpleNamespace(backbone="", steps=[2, 2])
    plans = [SimpleNamespace(run=i, config=config) for i in range(3)]
    shown = meter.Meter(plans, [100, 200, later], console := Console(record=True), jobs=2)
    for plan, seconds in zip(plans, (10, 30), strict=False):  # the last: 0.3 s a unit
        shown.listen(plan, {"event": "progress", "doing": "", "done": 0.5, "left": seconds})
    shown.listen(plans[0], {"event": "note", "text": "x"})
    assert f"[1/3] x  ({left} s left)" in console.export_text()


def test_time_left_leaves_out_the_runs_that_another_worker_took(monkeypatch, npz):
    plans, taken = seeds(npz, 3), [0]

    def half_way(origin, data, listen, patience):  # a run takes 10 s
        if taken:
            raise Busy(taken.pop())
        listen({"event": "progress", "doing": "", "done": 0.5, "left": 5})
        listen({"event": "note", "text": f"seed {origin.plan.config.seed}"})

    monkeypatch.setattr(workers, "work_left", lambda plan: 100)
    monkeypatch.setattr(experiment, "complete", half_way)
    workers.run_all(plans, console := Console(record=True))
    assert "seed 1  (15 s left)\n  seed 2  (5 s left)\n  seed 0" in console.export_text()
