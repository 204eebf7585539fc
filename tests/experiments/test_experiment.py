"""One run from its command to its folder, and what is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import SMALL, results, snapshot, write_npz

from cilref.runs.store import Run


def test_unequal_steps_are_shown(cli):
    data = write_npz(Path("twelve.npz"), 12, 4)
    assert "4+3+3" in cli(
        "train", "--data", data, "--classes", 10, "--split", "b0-3", *SMALL, "--probes", 0
    )
    cli("train", "--data", data, "--split", "6+2+2+2", *SMALL, "--probes", 0, "--out", "run")
    assert [row.count(None) for row in results("run")["accuracy"]] == [0, 1, 2, 3]


def test_the_collapse_is_called_expected(train):
    flags = (
        "--split",
        "2+2+2",
        "--epochs",
        12,
        "--batch-size",
        8,
        "--cross-entropy",
        "all",
        "--probes",
        1,
    )
    assert "expected collapse" in train("run", *flags)
    assert results("run")["just_learned"] > 0.8


def test_seeds(train, unbroken_run):
    shutil.copytree(unbroken_run, "a")
    for out, seed in [("b", 1), ("c", 2)]:
        train(out, "--seed", seed)
    a, b, c = (torch.load(f"{f}/step-1.pt")["network.head.weight"] for f in "abc")
    assert results("a") == results("b") and torch.equal(a, b) and not torch.equal(a, c)
    assert results("a")["probing"] == results("c")["probing"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seed", 2], "seed: 1 against 2"),
        (["--split", "b0-9"], "cannot spread 8 classes over 9 steps"),
        (["--split", "1+7"], "log-odds are infinite"),
        (["--split", "9+9"], "needs 18 classes"),
        (["--split", "half"], "'half' is not b0-T"),
        (["--classes", 99], "only 8"),
        (["--learner", "nope"], "unknown learner 'nope'"),
        (["--learner", "nope.py:X"], "no file nope.py"),
        (["--penalty", 0.7, 0.3], "M1 < M2"),
        (["--penalty", 0, 2], "0 to 1"),
        (["--alpha", "nan"], "--alpha nan"),
        (["--epochs", 0], "--epochs 0"),
        (["--probes", -1], "--probes -1"),
        (["--variables", 30], "1 to 16"),
        (["--size", 5000], "8 to 1024"),
        (["--batch-size", 10**7], "the limit for resnet8w8"),
        (["--data", "shapes", "--size", 1024, "--batch-size", 2], "limit of 8 GiB"),
        (["--device", "tpu"], "cpu, cuda, cuda:N or mps"),
        (["--device", "cuda:99"], "CUDA devices"),
        (["--data", "nowhere"], "no such folder"),
    ],
)
def test_bad_input_names_its_cause_and_harms_nothing(flags, cause, train, finished_run):
    before = snapshot("run")
    assert cause in train("run", *flags, code=2)
    assert snapshot("run") == before


def test_changed_data_is_refused(train):
    train("run", "--data", write_npz(Path("own.npz")), "--probes", 0)
    assert "data has changed" in train("run", "--data", write_npz(Path("own.npz"), each=13), code=2)


def test_a_second_writer_is_told(train):
    with Run(Path("run")).writing(0):
        assert "another process" in train("run", code=2)


def test_a_nan_loss_names_the_step_and_the_epoch(train):
    assert "at step 1, epoch 1" in train("run", "--lr", 1e30, "--batch-size", 8, code=1)
    assert Run(Path("run")).status() == "failed"
    train(
        "run", "--probes", 0
    )  # nothing had been learned, so the corrected command may have the folder


def test_a_loss_that_explodes_and_stays_finite_fails_too(train):
    for _ in range(2):  # its checkpoint does not make it pass the second time
        assert "diverged at step 1" in train(
            "run", "--lr", 50, "--epochs", 4, "--probes", 0, code=1
        )
    train("run", "--epochs", 4, "--probes", 0)
    assert Path("run/earlier-1/step-1.pt").exists() and results("run")["finished"]


def test_it_says_what_it_leaves_out_of_the_data(cli, npz):
    flags = "--data", npz, *SMALL, "--probes", 0, "--split", "b0-2"
    printed = cli("train", *flags, "--classes", 4, "--per-class", 3)
    assert "4 of the 8 classes: --classes 8" in printed
    assert "12 of its classes' 48 training images: --per-class 12" in printed
    assert "This uses" not in cli("train", *flags)


def test_a_newer_format_is_refused_by_name(cli, train, finished_run):
    config = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(config | {"format": 7}))
    assert "format 7" in train("run", code=2) and "format 7" in cli("explain", "run", code=2)
