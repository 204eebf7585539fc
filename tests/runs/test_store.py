"""Whose folder it is, which files in it are cilref's, and `cilref.load`."""

import dataclasses
import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from conftest import ROOT, SMALL, needs, results, snapshot
from torch.testing import assert_close

import cilref
from cilref.commands.options import LEARNERS
from cilref.config import Config, InputError
from cilref.experiments import building
from cilref.runs import checkpoints
from cilref.runs.store import Run


def test_load_gives_results_json_and_the_settings(finished_run):
    found, raw = cilref.load("run"), results("run")
    assert {"format": 1, **json.loads(json.dumps(found.to_json()))} == raw
    assert (found.fm, found.accuracy, found.forget) == (raw["fm"], raw["accuracy"], raw["forget"])
    assert (found.config.learner, found.config.seed, found.probing.probes) == ("finetune", 1, 2)
    assert list(found.later_pairs) == [(1, 2), (1, 3), (2, 3)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.fm = 0


def test_load_needs_no_torch_and_writes_nothing():
    shutil.copytree(ROOT / "tests/releases/format-1", folder := Path("run").absolute())
    before = set(folder.rglob("*"))
    code = f"import sys, cilref; print(cilref.load({str(folder)!r}).fm, 'torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).stdout
    assert printed.split() == [b"0.07999999999999996", b"False"]
    assert Run(folder).status() == "stopped" and set(folder.rglob("*")) == before


def test_load_names_what_is_wrong():
    shutil.copytree(ROOT / "tests/releases/format-1", "run")
    with pytest.raises(InputError, match="not a run folder"):
        cilref.load("nowhere")
    for change in ({"pairs": [{}]}, {"probing": 3}):
        Path("run/results.json").write_text(
            json.dumps(results(ROOT / "tests/releases/format-1") | change)
        )
        with pytest.raises(InputError, match=r"results\.json is damaged"):
            cilref.load("run")
    Path("run/results.json").unlink()
    with pytest.raises(InputError, match="no results yet"):
        cilref.load("run")


def test_only_its_own_files_are_removed(train, finished_run):
    probes = next(Path("run").glob("probes-*/setup.npz")).parent.name
    theirs = [
        *("notes.2024.partial", "progress-my-notes.pt", "step-best.pt", "probes-mine/step-2/a.txt"),
        *("inner/step-1.pt.77.partial", f"{probes}/step-2/notes.txt", f"{probes}/step-1/my-2.npy"),
    ]
    ours = ["step-2.pt.77.partial", f"{probes}/step-1/0-1.npy.77.partial"]
    for file in (Path("run", name) for name in theirs + ours):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("kept")
    Path("run/step-2.pt").write_text("damaged")
    assert "learned again" in train("run")
    assert [Path("run", name).read_text() for name in theirs] == ["kept"] * len(theirs)
    assert not any(Path("run", name).exists() for name in ours)
    assert "step 1/" not in train("run")


def test_someone_elses_events_are_not_cut(train):
    Path("run").mkdir()
    Path("run/events.jsonl").write_text("mine")
    assert "without a config.json" in train("run", code=2)
    assert Path("run/events.jsonl").read_text() == "mine"


def test_an_ignored_setting_makes_no_second_run(cli, npz):
    words = "train", "--data", npz, *SMALL, "--split", "2+2", "--probes", 1
    cli(*words, "--memory", 100)
    (folder,), before = Path("runs").iterdir(), snapshot("runs")
    for more in ([], ["--memory", 100], ["--memory", 7, "--out", folder]):
        assert "step 1/" not in cli(*words, *more)
    assert snapshot("runs") == before
    assert "◆" in cli(*words, "--seed", 2)  # and it is still the other seed's twin
    for memory in (8, 16):
        assert "step 1/" in cli(*words, "--learner", "icarl", "--memory", memory, "--probes", 0)


def test_the_memory_counts_for_just_the_learners_that_keep_one():
    for name in LEARNERS.keys() - {"bsil", "dslda", "fetril"}:  # theirs is always 0
        config = Config("", (), (), name, "", 2, memory=5)
        assert (
            bool(config.in_effect().memory) == building._learner_class(name, None).keeps_exemplars
        )


@pytest.mark.parametrize(
    ("init", "ignored"),
    [("scratch", ["--epochs", 2]), ("moco", ["--epochs", 2, "--lr", 1, "--penalty", 0, 0.3])],
)
def test_what_frozen_learners_ignore_really_changes_nothing(init, ignored, train, monkeypatch):
    needs("dslda")
    flags = (
        "--learner",
        "dslda",
        "--init",
        init,
        "--init-epochs",
        1,
        "--probes",
        0,
        "--split",
        "2+2",
    )
    train("one", *flags)
    monkeypatch.setenv("CILREF_CACHE", "another cache")
    train("other", *flags, *ignored)
    assert_close(*(list(checkpoints.read(Run(Path(f)))) for f in ("one", "other")), atol=0, rtol=0)
    assert "step 1/" not in train("one", *flags, *ignored)


@pytest.mark.parametrize(
    "fault",
    [
        "def loss(self, x, y, step): raise KeyError",
        "def grow(self, n_new): super().grow(n_new + 1)",  # it fails after its checkpoint
    ],
)
def test_a_learner_that_crashed_in_its_first_step_can_be_fixed(fault, train, npz):
    start = "from cilref.learners import Learner\nclass Mine(Learner):\n    "
    Path("mine.py").write_text(start + fault)
    flags = "--learner", "mine.py:Mine", "--split", "2+2", "--probes", 1
    with suppress(KeyError):
        train("run", *flags, code=1)
    assert Run(Path("run")).status() == "failed"
    Path("mine.py").write_text(start + "pass")
    train("run", *flags)
    train("fresh", *flags)
    assert results("run") == results("fresh")


def test_a_stopped_first_step_keeps_its_folder(train, finished_run):
    for file in [*Path("run").glob("step-*"), Path("run/results.json")]:
        file.unlink()
    torch.save({}, "run/progress-1-1.pt")
    Run(Path("run")).log("stopped")
    assert "other settings" in train("run", "--seed", 2, code=2)
