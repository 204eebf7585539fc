"""Run folders: what they hold, and that nothing is lost."""

import errno
import json
import os
import random
import shutil
import signal
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, SMALL, needs, results, snapshot, spawn, wait_for, write_npz
from torch.testing import assert_close

import cilref
from cilref import files
from cilref.config import LEARNERS
from cilref.data.choosing import open_source
from cilref.runs import checkpoints, measuring, planning, setup
from cilref.runs.store import Run


def networks(folder):
    """Each step's network, rebuilt from the folder."""
    run = Run(Path(folder))
    options = run.saved().options
    plan = planning.plan(options, open_source(options), Path())
    data = setup.data(plan, torch.device("cpu"))
    learner = setup.learner(plan, data)
    for size, state in zip(plan.config.steps, checkpoints.read(run), strict=True):
        learner.grow(size)
        learner.load_state_dict(state)
        yield cilref.networks.frozen_copy(learner.network), data


@pytest.mark.parametrize("learner", ["finetune", "der", "memo"])
def test_results_equal_the_equations_applied_by_hand(learner, train):
    train("run", "--learner", learner, "--split", "4+2+2", "--epochs", 3, "--precision", "float64")
    found, (nets, (data, *_)) = results("run"), zip(*networks("run"), strict=True)
    x, y = next(data.batches(data.test, [torch.arange(40)]))
    for k, (a, b) in enumerate([(0, 4), (4, 6), (6, 8)]):
        own = (y >= a) & (y < b)
        row = [(net(x[own]).argmax(1) == y[own]).double().mean().item() for net in nets[k:]]
        assert found["accuracy"][k] == pytest.approx([None] * k + row)

    def effects(k, net):
        rows = []
        for i in range(2):
            probe = np.load(next(Path("run").glob(f"probes-*/step-{k}/{i}.npz")))
            image = data.normalise(torch.from_numpy(probe["image"]).permute(2, 0, 1))
            patches, label = found["probing"]["patches"], int(probe["label"])
            assert label == [0, 4, 6][k - 1] + i
            rows.append(
                cilref.extract_interactions(net.double(), image, label, patches, data.baseline)
            )
        rows = np.stack(rows)
        return rows / abs(rows[:, 1:].sum(1)).mean()

    def lost(a, b):
        lost = abs(a) - (a * b > 0) * np.minimum(abs(a), abs(b))
        return np.array(
            [lost[:, [S.bit_count() == m for S in range(16)]].mean() for m in (1, 2, 3, 4)]
        )

    def extended(k, classes):
        net, (x, y) = (
            cilref.networks.frozen_copy(nets[k - 2]).float(),
            next(data.batches(data.train, [torch.arange(96)])),
        )
        means = torch.stack([net.features(x[y == c]).mean(0) for c in classes])
        rows = means / means.norm(dim=1, keepdim=True) * net.head.weight.norm(dim=1).mean()
        net.head.weight.data = torch.cat([net.head.weight, rows])
        net.head.bias.data = torch.cat([net.head.bias, net.head.bias.mean().repeat(2)])
        return net

    pair = lambda k, t: lost(effects(k, nets[k - 1]), effects(k, nets[t - 1]))  # noqa: E731
    assert found["forget"] == pytest.approx(
        (pair(1, 2) + (pair(1, 3) + pair(2, 3)) / 2) / 2, abs=1e-7
    )
    new = [
        lost(effects(k, nets[k - 1]), effects(k, extended(k, c)))
        for k, c in [(2, [4, 5]), (3, [6, 7])]
    ]
    assert found["learned"] == pytest.approx(np.mean(new, axis=0), abs=1e-4)


def test_a_frozen_branch_is_enumerated_once_for_each_probe(train, monkeypatch):
    calls, outputs = [], measuring.all_outputs
    monkeypatch.setattr(
        measuring, "all_outputs", lambda *a: calls.append(a[1].dtype) or outputs(*a)
    )
    train("run", "--learner", "der", "--split", "2+2+2+2")
    assert calls.count(torch.float32) == 4 * 4 * 2  # branches, steps, probes


def test_one_step_has_no_forgetting_and_two_steps_have(train):
    train("one", "--split", "b0-1")
    train("two", "--split", "b0-2")
    one, two = results("one"), results("two")
    assert one["fm"] is one["forget"] is one["preserve"] is None and len(one["strength"]) == 4
    assert np.isfinite([two["fm"], *two["forget"], *two["preserve"]]).all()


def test_unequal_steps_are_shown(cli):
    data = write_npz(Path("twelve.npz"), 12, 4)
    assert "4+3+3" in cli("train", "--data", data, "--classes", 10, "--split", "b0-3", *SMALL)
    cli("train", "--data", data, "--split", "6+2+2+2", *SMALL, "--out", "run")
    assert [row.count(None) for row in results("run")["accuracy"]] == [0, 1, 2, 3]


def test_the_collapse_is_called_expected(train):
    flags = "--split", "2+2+2", "--epochs", 12, "--batch-size", 8, "--cross-entropy", "all"
    assert "expected collapse" in train("run", *flags)
    assert results("run")["just_learned"] > 0.8


def test_seeds(train):
    for out, seed in [("a", 1), ("b", 1), ("c", 2)]:
        train(out, "--seed", seed)
    a, b, c = (torch.load(f"{f}/step-1.pt")["network.head.weight"] for f in "abc")
    assert results("a") == results("b") and torch.equal(a, b) and not torch.equal(a, c)
    assert results("a")["probing"] == results("c")["probing"]


@pytest.mark.parametrize(
    "change",
    [
        ("--probes", 3),
        ("--patches", 9, 10),
        ("--other-cells", "masked"),
        ("--probe-images", "train"),
    ],
)
def test_other_probes_measure_again_and_never_retrain(change, train):
    train("run")
    before, stamps = (
        results("run"),
        [f.stat().st_mtime_ns for f in sorted(Path("run").glob("*.pt"))],
    )
    train("run", *change)
    train("fresh", *change)
    assert results("run") == results("fresh") and results("run")["forget"] != before["forget"]
    assert [f.stat().st_mtime_ns for f in sorted(Path("run").glob("*.pt"))] == stamps
    train("run", "--probes", 0)
    assert results("run") == results("fresh")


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
        (["--device", "mps"], "float64"),
        (["--device", "cuda:99"], "CUDA devices"),
        (["--mixed-precision"], "needs a GPU"),
        (["--data", "nowhere"], "no such folder"),
    ],
)
def test_bad_input_names_its_cause_and_harms_nothing(flags, cause, train):
    train("run", "--probes", 0)
    before = snapshot("run")
    assert cause in train("run", *flags, code=2)
    assert snapshot("run") == before


def test_changed_data_is_refused(train):
    train("run", "--data", write_npz(Path("own.npz")))
    assert "data has changed" in train("run", "--data", write_npz(Path("own.npz"), each=13), code=2)


def test_a_second_writer_is_told(train):
    with Run(Path("run")).writing(0):
        assert "another process" in train("run", code=2)


def test_a_nan_loss_names_the_step_and_the_epoch(train):
    assert "at step 1, epoch 1" in train("run", "--lr", 1e30, "--batch-size", 8, code=1)
    assert Run(Path("run")).status() == "failed"
    train("run")  # nothing had been learned, so the corrected command may have the folder


@pytest.mark.parametrize("name", ["step-2.pt", "results.json", "events.jsonl"])
def test_a_truncated_file_is_made_again(name, train):
    train("run", "--learner", "der")
    expected, first = results("run"), Path("run/step-1.pt").stat().st_mtime_ns
    file = Path("run", name)
    file.write_bytes(file.read_bytes()[:-20])
    train("run", "--learner", "der")
    assert results("run") == expected and Path("run/step-1.pt").stat().st_mtime_ns == first
    assert len(list(checkpoints.read(Run(Path("run"))))) == 3
    assert [json.loads(line) for line in Path("run/events.jsonl").read_text().splitlines()]


def test_a_cut_output_is_measured_again_and_lost_checkpoints_never_retrain(train):
    train("run")
    file = next(Path("run").glob("probes-*/step-1/0-2.npy"))
    whole = file.read_bytes()
    file.write_bytes(whole[:-8])
    train("run")
    assert file.read_bytes() == whole
    Path("run/step-1.pt").unlink()
    before = snapshot("run")
    train("run")
    assert "step-1.pt is missing" in train("run", "--probes", 3, code=2)
    assert snapshot("run") == before


def test_a_full_disk_keeps_finished_steps(train, monkeypatch):
    def replace(source, target, real=os.replace):
        if Path(target).name == "step-2.pt":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "replace", replace)
        assert "No space left" in train("run", code=1)
    assert [f.name for f in Path("run").glob("step-*")] == ["step-1.pt"]
    train("run")
    train("whole")
    assert results("run") == results("whole")


def test_a_checkpoint_from_a_gpu_opens_on_the_cpu(train):
    train("run")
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


def test_a_format_1_folder_opens_and_resumes(cli):
    """The fixture is this command's folder, stopped after step 2. It must never be made again."""
    shutil.copytree(ROOT / "tests/format-1", "run")
    before, weights = results("run"), Path("run/step-2.pt").read_bytes()
    assert "Theorem 2" in cli("explain", "run") and not before["finished"]
    flags = "--data shapes --learner memo --split 2+2+2 --size 16 --per-class 16 --epochs 2"
    printed = cli("train", *flags.split(), "--probes", 1, "--variables", 4, "--out", "run")
    after = results("run")
    assert "learned again" not in printed and Path("run/step-2.pt").read_bytes() == weights
    assert after["finished"] and after["accuracy"][0][:2] == before["accuracy"][0][:2]


def test_a_newer_format_is_refused_by_name(cli, train):
    train("run")
    config = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(config | {"format": 7}))
    assert "format 7" in train("run", code=2) and "format 7" in cli("explain", "run", code=2)


SIGNALS = [getattr(signal, "SIGKILL", signal.SIGTERM), signal.SIGTERM, signal.SIGINT]
if os.name == "nt":
    SIGNALS = [signal.SIGTERM]


@pytest.mark.parametrize(
    "kill", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 50))]
)
def test_a_killed_run_resumes_to_the_unbroken_result(kill, cli, npz, monkeypatch):
    chance, learner = random.Random(kill), list(LEARNERS)[(kill + kill // 12 + 4) % len(LEARNERS)]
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
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    prelude += f"; from cilref.runs import journal; journal.SAVE_EVERY = {chance.choice([0, 30])}"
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
