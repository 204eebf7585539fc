"""`compare` and `explain`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import results

import cilref


def test_compare_gives_eq6_and_refuses_other_terms(train, cli):
    train("base")
    train("lwf", "--learner", "lwf")
    cli("compare", "base", "lwf")
    base, lwf = results("base"), results("lwf")
    delta, _, table = json.loads(next(Path().glob("compare*.json")).read_text())["blocks"]
    assert delta["series"]["lwf"] == pytest.approx(np.subtract(base["forget"], lwf["forget"]))
    assert table["rows"][1][-1] == pytest.approx(lwf["fm"] - base["fm"])
    for name, flags in {
        "split": ("--split", "4+4"),
        "class order": ("--class-order", "sorted"),
        "patches": ("--patches", 9, 10),
        "probes: 2 against 1": ("--probes", 1),
        "data": ("--data", "shapes", "--per-class", 2),
    }.items():
        train("other", *flags)
        assert name in cli("compare", "base", "other", code=2)
        shutil.rmtree("other")


def test_explain_needs_neither_the_data_nor_the_checkpoints(train, cli):
    train("run")
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("*.pt"))
    assert "AC visible" in cli("explain", "copy", "--steps", 2, 3, "--probe", 2, "--visible", "ac")
    salient, theorem, _ = json.loads(next(Path("copy").glob("explain*.json")).read_text())["blocks"]
    saved = np.load(next(Path("copy").glob("probes-*/step-2/1-3.npy")))
    assert theorem["rows"][1][1:3] == pytest.approx([saved[0b101]] * 2)
    assert all(abs(row[2]) == pytest.approx(row[4] + row[5]) for row in salient["rows"])
    assert "1 to 2" in cli("explain", "copy", "--probe", 9, code=2)
    assert "K < T" in cli("explain", "copy", "--steps", 3, 1, code=2)
    assert "not a run folder" in cli("explain", ".", code=2)


def test_a_tracked_run_under_way_is_compared_on_the_steps_it_has(cli):
    x, y = torch.randn(12, 1, 8, 8), torch.arange(12) // 2
    for name, steps in (("whole", 3), ("begun", 2)):
        with cilref.Tracker(name, probes=1, patches=[[0, 1], 2]) as tracker:
            for t in range(1, steps + 1):
                tracker.add(lambda x: x.flatten(1), (x[: 4 * t], y[: 4 * t]))
    assert "over the 1 step pairs they share" in cli("compare", "whole", "begun")
    assert cli("explain", "begun").split("step 1 → 2")[0].count("A") == 2  # one for each cell
