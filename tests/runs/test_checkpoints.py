"""Learners inside a run: checkpoints, resuming within a step, and the user's own."""

import re
from pathlib import Path

import pytest
import torch
from conftest import ROOT, needs, results
from torch.testing import assert_close

from cilref.commands.options import LEARNERS
from cilref.runs import checkpoints
from cilref.runs.store import Run

ALIKE = LEARNERS.keys() - {"icarl", "dsal"}  # these two are the quick suite's


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ALIKE)) for name in LEARNERS]
)
def test_every_learner_resumes_mid_step_under_the_penalty(name, train, monkeypatch):
    needs(name)
    flags = "--split", "3+2", "--learner", name, "--penalty", 0, 0.3, "--epochs", 2, "--memory", 16
    train("whole", *flags)
    monkeypatch.setenv("CILREF_CACHE", "another cache")  # so that no training is shared
    write = checkpoints.write_tensors

    def interrupted(file, content):
        write(file, content)
        if "progress" in file.name:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "SAVE_EVERY", 0)
    monkeypatch.setattr(checkpoints, "write_tensors", interrupted)
    stops = sum(event["event"] == "epoch" for event in Run(Path("whole")).events()[0])
    for _ in range(stops):  # stopped after every single epoch, and none is trained twice
        train("broken", *flags, code=130)
    train("broken", *flags)
    assert results("broken") == results("whole")
    assert_close(
        *(list(checkpoints.read(Run(Path(f)))) for f in ("broken", "whole")), atol=0, rtol=0
    )
    assert all(
        len(results("whole")[key]) == 4 for key in ("forget", "preserve", "strength", "learned")
    )


def test_the_penalty_changes_training_and_a_frozen_branch_is_stored_once(train):
    train("der", "--learner", "der", "--probes", 0)
    train("penalised", "--learner", "der", "--probes", 0, "--penalty", 0.7, 1)
    plain, penalised = (
        torch.load(f"{f}/step-3.pt", weights_only=True) for f in ("der", "penalised")
    )
    assert not torch.equal(plain["network.head.weight"], penalised["network.head.weight"])
    stored = {name.split(".")[2] for name, t in plain.items() if "branches" in name and t.numel()}
    assert stored == {"2"}


def test_the_learner_in_the_docs(train):
    page = (ROOT / "docs/learners.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    Path("my_file.py").write_text(code, "utf-8")
    flags = "--split", "2+2", "--probes", 1, "--epochs", 2, "--batch-size", 16, "--learner"
    train("mine", *flags, "my_file.py:MaskKD,band=0.7,1")
    train("off", *flags, "my_file.py:MaskKD,lam=0")
    train("baseline", *flags, "finetune")
    mine, off, baseline = map(results, ("mine", "off", "baseline"))
    assert mine["forget"] != off["forget"]
    assert mine["pairs"][0] == off["pairs"][0] == baseline["pairs"][0]  # step 1 distils nothing


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) for n in ("foster", "dsal", "tagfex", "bsil")]
)
def test_a_gpu_run_is_measured_again_on_the_cpu(name, train, cuda):
    needs(name)
    flags = "--learner", name, "--penalty", 0.7, 1, "--split", "2+2", "--probes", 1
    train("run", *flags, "--device", "cuda")
    on_gpu = results("run")
    train("run", *flags, "--precision", "float64")
    assert results("run")["forget"] == pytest.approx(on_gpu["forget"], abs=1e-2)
