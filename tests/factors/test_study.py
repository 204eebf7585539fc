"""The second study's grid and metrics."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import SMALL, results, snapshot, write_folders

from cilref.factors import study

pytest.importorskip("sklearn")


def test_the_studys_metrics_by_hand():
    a = [[0.8, 0.9, 0.5], [None, 0.6, 0.4], [None, None, 1.0]]
    assert study.metrics(a, [0.8, 0.7, 0.6], (4, 2, 2)) == pytest.approx(
        {
            "accuracy": 0.65,
            "forgetting": 0.5 * 0.4 + 0.25 * (0.2 + 0),
            "accuracy_with_first": 0.7,
            "forgetting_unweighted": 0.3,
            "first_accuracy": 0.8,
        }
    )


@pytest.mark.slow
def test_the_study_without_a_network(cli, offline, no_plots, monkeypatch):
    pytest.importorskip("statsmodels")
    demo = study.SCALES["demo"]
    inits = ("scratch", "moco", "nobody/nothing")
    monkeypatch.setitem(study.SCALES, "demo", type(demo)(inits, 2, demo.defaults))
    for name, each in (("a.npz", 12), ("=b.npz", 6)):  # noise, so that there is forgetting
        x = np.random.RandomState(each).randint(0, 256, (6 * each, 16, 16, 3), np.uint8)
        np.savez(name, x=x, y=np.arange(6 * each) % 6)
    data = "--data", "a.npz", "--data", "=b.npz"
    words = "factors", *data, *SMALL[:4], "--init-epochs", 1, "--learner", "dslda", "fetril"
    assert "nobody/nothing could not be downloaded" in cli(*words)
    (file,) = Path("runs").glob("*/runs.csv")
    rows = list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))
    assert (
        len({(r["init"], r["learner"], r["data"], r["scenario"]) for r in rows}) == len(rows) == 16
    )
    last, run = rows[-1], results(Path("runs", rows[-1]["run"]))
    assert (last["data"], last["first_images"], last["width"]) == ("'=b.npz", "15", "16.0")
    assert run["steps"] == [3, 1, 1, 1]
    assert float(last["accuracy"]) == pytest.approx(
        (4 * run["average_accuracy"] - run["accuracy"][0][0]) / 3
    )
    found = json.loads((file.parent / "forgetting/factors.json").read_text())
    assert {"first_accuracy", "scenario", "images_per_class"} < set(found["screening"])
    assert list(found["within"]) == ["data", "learner", "scenario"]
    cli(
        "factors",
        "--csv",
        file,
        "--response",
        "forgetting",
        "--factors",
        *found["terms"],
        "--out",
        "o",
    )
    assert json.loads(Path("o/factors.json").read_text())["r2"] == pytest.approx(found["r2"])
    before = snapshot(Path("runs", last["run"]))
    assert "step 1/" not in cli(*words) and snapshot(Path("runs", last["run"])) == before
    table = file.read_bytes()
    cli(*words[:-1])  # a smaller study of the same data
    assert file.read_bytes() == table and len(list(Path("runs").glob("*/runs.csv"))) == 2


def test_a_small_study_on_numbered_folders(cli, no_plots):
    """Its subsets are lists of names, which here could be taken for ids."""
    pytest.importorskip("statsmodels")
    write_folders(Path("d"), [*map(str, range(12))], each=2)
    flags = "--learner", "dslda", "--init", "scratch", "--init-epochs", 1, "--classes", 6
    cli("factors", "--data", "d", *SMALL[:4], *flags, "--subsets", 1)
    (file,) = Path("runs").glob("*/runs.csv")
    runs = [
        results(Path("runs", row["run"])) for row in csv.DictReader(file.open(encoding="utf-8"))
    ]
    order = np.random.RandomState(1993).permutation(sorted(map(str, range(12)))).tolist()
    assert [run["classes"] for run in runs] == [order[:6]] * 2
    assert [run["steps"] for run in runs] == [[2, 1, 1, 1, 1], [3, 1, 1, 1]]


def test_the_papers_design_has_78_runs_for_a_data_set(cli, monkeypatch):
    pytest.importorskip("statsmodels")
    monkeypatch.setattr("cilref.experiments.estimates.seconds_left", lambda *_: 60)
    Path("byol.pth").touch()
    printed = cli(
        "factors", "--scale", "paper", "--data", "shapes", "--byol", "byol.pth", "--dry-run"
    )
    assert "78 runs" in printed and set(re.findall(r"b5?0-\d+", printed)) == {"b0-10", "b50-10"}
    assert "too few for 9 × 20" in cli(
        "factors", "--data", "shapes", "--subsets", 9, "--classes", 20, code=2
    )
    assert "--init is for running" in cli(
        "factors", "--csv", "t", "--response", "y", "--factors", "x", "--init", "moco", code=2
    )
