"""After a kill, a full disk or a damaged file, nothing is lost."""

import errno
import json
import os
import random
import signal
import time
import zipfile
from pathlib import Path

import pytest
from conftest import SMALL, needs, results, snapshot, spawn, wait_for
from torch.testing import assert_close

from cilref.commands.options import LEARNERS
from cilref.data import storage
from cilref.runs import checkpoints
from cilref.runs.store import Run


@pytest.mark.parametrize("name", ["step-2.pt", "results.json", "events.jsonl"])
def test_a_truncated_file_is_made_again(name, train, finished_run):
    expected, first = results("run"), Path("run/step-1.pt").stat().st_mtime_ns
    file = Path("run", name)
    file.write_bytes(file.read_bytes()[:-20])
    train("run")
    assert results("run") == expected and Path("run/step-1.pt").stat().st_mtime_ns == first
    assert len(list(checkpoints.read(Run(Path("run"))))) == 3
    assert [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_block_of_zeros_in_any_stored_file_is_found_and_mended(train):
    train("run", "--variables", 8)
    expected, folder = results("run"), next(Path("run").glob("probes-*/setup.npz")).parent
    names = "setup.npz", "step-1/0.npz", "step-1/0-2.npz", "step-2/1-1.npy", "../step-3.pt"
    for file in (folder / name for name in names):
        whole = file.read_bytes()
        middle = len(whole) // 2
        file.write_bytes(whole[:middle] + bytes(200) + whole[middle + 200 :])
        assert Run(Path("run")).damaged("*.pt", "probes-*/**/*") == [Path(os.path.normpath(file))]
        train("run", "--variables", 8)
        assert results("run") == expected and not Run(Path("run")).damaged("*.pt", "probes-*/**/*")


def test_lost_checkpoints_never_retrain(train, finished_run):
    Path("run/step-1.pt").unlink()
    before = snapshot("run")
    train("run")
    assert "step-1.pt is missing" in train("run", "--probes", 3, code=2)
    assert snapshot("run") == before


def test_a_full_disk_keeps_finished_steps(train, monkeypatch, unbroken_run):
    def replace(source, target, real=os.replace):
        if Path(target).name == "step-2.pt":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(storage.os, "replace", replace)
        assert "No space left" in train("run", code=1)
    assert [f.name for f in Path("run").glob("step-*")] == ["step-1.pt"]
    train("run")
    assert results("run") == results(unbroken_run)


@pytest.mark.parametrize(
    "member", [pytest.param("baseline.npy", marks=pytest.mark.slow), "top.npy"]
)
def test_a_stop_while_an_archive_is_half_written_is_a_stop(
    member, train, monkeypatch, unbroken_run
):
    def interrupted(archive, name, *args, real=zipfile.ZipFile.open, **kwargs):
        handle = real(archive, name, *args, **kwargs)
        if getattr(name, "filename", name) == member and archive.mode == "w":
            os.kill(os.getpid(), signal.SIGTERM)
        return handle

    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "open", interrupted)
        assert "stopped" in train("run", code=130)
    train("run")
    assert results("run") == results(unbroken_run)


def test_a_checkpoint_from_a_gpu_opens_on_the_cpu(train, finished_run):
    expected = next(checkpoints.read(Run(Path("run"))))
    with zipfile.ZipFile("run/step-1.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("run/step-1.pt", "w") as archive:
        for name, content in members.items():
            if name.endswith("data.pkl"):
                assert b"X\x03\0\0\0cpu" in content
                content = content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
            archive.writestr(name, content)
    assert_close(next(checkpoints.read(Run(Path("run")))), expected)


def stored(folder):
    return json.loads(Path(folder, "config.json").read_text())


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture
def stopped(train, monkeypatch):
    """A run that is stopped in its first batch."""

    def run(*words):
        with monkeypatch.context() as patch:
            patch.setattr("torch.optim.SGD.step", raising(KeyboardInterrupt))
            train(*words, code=130)

    return run


@pytest.mark.parametrize(
    "first",
    [["--learner", "lwf"], ["--head-decay", "plain"], ["--batchnorm", "keep"]],
    ids=lambda flags: flags[0],
)
def test_a_command_inherits_nothing_from_another_that_had_its_folder(first, stopped):
    penalty = "--penalty", 0, 0.3
    stopped("used", *penalty, *first)
    stopped("used", *penalty)
    stopped("fresh", *penalty)
    assert stored("used") == stored("fresh")


def test_the_epochs_of_a_failed_run_are_kept_when_another_takes_its_folder(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.RunJournal, "save_step", raising(OSError("No space left")))
        train("run", code=1)
    epochs, config = Path("run/progress-1-1.pt").read_bytes(), stored("run")
    train("run", "--seed", 2, "--probes", 0)
    assert Path("run/earlier-1/progress-1-1.pt").read_bytes() == epochs
    assert stored("run/earlier-1") == config


@pytest.mark.parametrize(
    "end", ["failed", pytest.param("stopped", marks=pytest.mark.slow), "killed"]
)
def test_a_finished_run_stands_until_it_has_been_measured_again(
    end, train, cli, monkeypatch, finished_run
):
    before = results("run"), stored("run")
    error, code = (OSError("No space left"), 1) if end == "failed" else (KeyboardInterrupt, 130)
    with monkeypatch.context() as patch:
        patch.setattr("cilref.runs.outputs.write_array", raising(error))
        patch.setattr("cilref.reports.saving.can_plot", lambda: False)
        if end == "killed":  # it has no time to log anything
            patch.setattr(Run, "log_failure", lambda *_: None)
        train("run", "--variables", 3, code=code)
        assert Run(Path("run")).status() == "finished"
        assert "order that is forgotten" in cli("compare", "run", "run")
    train("run", "--probes", 0)
    assert (results("run"), stored("run")) == before
    train("run", "--variables", 3)
    assert len(results("run")["forget"]) == len(stored("run")["probing"]["patches"]) == 3


SIGNALS = [getattr(signal, "SIGKILL", signal.SIGTERM), signal.SIGTERM, signal.SIGINT]
if os.name == "nt":
    SIGNALS = [signal.SIGTERM]


@pytest.mark.parametrize(
    "kill", [pytest.param(i, marks=pytest.mark.slow) for i in range(len(LEARNERS))]
)
def test_a_killed_run_resumes_to_the_unbroken_result(kill, cli, npz, monkeypatch):
    chance, learner = random.Random(kill), list(LEARNERS)[kill]
    needs(learner)
    words = [
        "train",
        "--data",
        npz,
        "--split",
        "4+2+2",
        *SMALL,
        "--learner",
        learner,
        "--epochs",
        3,
    ]
    cli(*words, "--out", "whole")
    monkeypatch.setenv("CILREF_CACHE", "another")  # which has no initial training in it
    events = Run(Path("whole")).events()[0]
    run, target = Run(Path("killed")), chance.randrange(1, len(events) - 2)
    prelude = f"from cilref.runs import checkpoints as c; c.SAVE_EVERY = {chance.choice([0, 30])}"
    with spawn(*words, "--out", "killed", prelude=prelude) as process:
        wait_for(lambda: len(run.events()[0]) >= target or process.poll() is not None)
        time.sleep(chance.uniform(0, 0.03))  # the moment itself is what is random
        process.send_signal(SIGNALS[kill % len(SIGNALS)])
        printed = process.communicate()[0]
    assert process.returncode and b"Traceback" not in printed
    cli(*words, "--out", "killed")
    assert results("killed") == results("whole")
    assert_close(
        *(list(checkpoints.read(Run(Path(f)))) for f in ("killed", "whole")), atol=0, rtol=0
    )
