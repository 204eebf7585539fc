"""`compare` and `explain`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import results

import cilref
from cilref.reports.explaining import Explanation
from cilref.runs.store import Run


def test_compare_gives_eq6_and_refuses_other_terms(train, cli):
    train("base")
    train("lwf", "--learner", "lwf")
    cli("compare", "base", "lwf")
    base, lwf = results("base"), results("lwf")
    table, shares, delta, _ = json.loads(next(Path().glob("compare*.json")).read_text())["blocks"]
    for chart, key in (delta, "forget"), (shares, "forget_share"):
        assert chart["series"]["lwf"] == pytest.approx(np.subtract(base[key], lwf[key]))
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


def test_compare_pools_and_pairs_seeds_and_names_what_differs(train, cli):
    runs = {"a1": (1, 0.1), "b2": (2, 0.02), "a2": (2, 0.1), "b1": (1, 0.02), "b3": (3, 0.02)}
    for name, (seed, lr) in runs.items():
        train(name, "--seed", seed, "--lr", lr, "--split", "2+2")
    assert "lacks their seed: b3" in cli("compare", *runs, "--sd", "--out", "out")
    with next(Path("out").glob("*.csv")).open(encoding="utf-8-sig") as file:
        rows = [r for r in csv.DictReader(file) if r["block"].startswith("ΔI") and r["row"] == "1"]
    less = [results(f"a{s}")["forget"][0] - results(f"b{s}")["forget"][0] for s in (1, 2)]
    assert {row["column"] for row in rows} == {"finetune, lr 0.02"}
    found = {row["seed"]: float(row["value"]) for row in rows}
    assert found == pytest.approx({"mean": np.mean(less), "1": less[0], "2": less[1]})
    assert float(rows[0]["sd"]) == pytest.approx(np.std(less, ddof=1))
    assert float(rows[0]["ci95"]) == pytest.approx(12.706 * np.std(less, ddof=1) / 2**0.5, 1e-3)
    fm = [results(f"a{seed}")["fm"] for seed in (1, 2)]
    latex = next(Path("out").glob("*/1-table.tex")).read_text()
    assert f"{np.mean(fm):.2f} $\\pm${np.std(fm, ddof=1):.2f}" in latex.replace("$-$", "-")
    assert "not paired" in cli("compare", "a1", "b2")


def test_predictions_are_saved_and_the_inspector_opens_on_a_forgotten_image():
    x, y = torch.eye(4).repeat(2, 16).view(8, 1, 8, 8), torch.arange(8) % 4
    with cilref.Tracker("run", probes=4, patches=[2, 3], classes=list("abcd")) as tracker:
        tracker.add(lambda x: 3 * x[:, 0, 0, :4], (x[y < 2], y[y < 2]))
        tracker.add(lambda x: 3 * x[:, 0, 0, [0, 3, 1, 2]], (x, y))  # b is now taken for c
    found = Explanation.of(Run(Path("run")), None, None)
    assert found.verdicts(0b11) == ["✓ b 95%", "✗ c 87%, b 4%"]


def test_explain_needs_neither_the_data_nor_the_checkpoints(train, cli):
    train("run")
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("*.pt"))
    assert "AC visible" in cli("explain", "copy", "--steps", 2, 3, "--probe", 2, "--visible", "ac")
    salient, theorem, _ = json.loads(next(Path("copy").glob("explain*.json")).read_text())["blocks"]
    saved = np.load(next(Path("copy").glob("probes-*/step-2/1-3.npy")))
    scale = next(p for p in results("run")["pairs"] if (p["k"], p["t"]) == (2, 3))["normaliser"]
    assert theorem["rows"][1][1:3] == pytest.approx([saved[0b101] / scale] * 2)
    assert f"{1 / (1 + np.exp(-saved[0b101])):.0%}" in theorem["rows"][1][-1]
    empty, *rows = salient["rows"]
    assert (empty[0], empty[3]) == ("∅", pytest.approx(saved[0] / scale))
    for letters, _, _, after, *_ in (row for row in rows if len(row[0]) == 1):
        assert after == pytest.approx((saved[2 ** "ABCD".index(letters)] - saved[0]) / scale)
    assert all(abs(row[2]) == pytest.approx(row[4] + row[5]) for row in rows)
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
