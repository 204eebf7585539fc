"""`compare` and `explain`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import results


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
