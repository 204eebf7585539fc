"""Tables and figures, end to end at a very small size."""

import csv
from pathlib import Path

import numpy as np
import pytest
from conftest import SMALL, blocks, pictures, results
from PIL import Image

from cilref.backbones.audiovisual import _AveData
from cilref.data.ave import AVE_FILES
from cilref.runs.store import find_runs

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def reproduce(cli, npz):
    return lambda *words, code=0: cli(
        "reproduce", "--data", npz, *SMALL, "--split", "b0-2", *words, code=code
    )


def run(pattern):
    return results(next(Path("runs").glob(f"*_{pattern}_*")))


def test_table_1_and_its_figures_share_runs(reproduce):
    printed = reproduce("--table", 1)
    base, low, high = run("finetune"), run("finetune-low-order"), run("finetune-high-order")
    rows = {tuple(row[:2]): row[2:] for row in blocks("table-1")[0]["rows"]}
    assert rows["ours, resnet8w8", "ΔFM_low"][-1] == pytest.approx(low["fm"] - base["fm"])
    assert rows["ours, resnet8w8", "ΔFM_high"][-1] == pytest.approx(high["fm"] - base["fm"])
    assert rows["ours, resnet8w8", "ceiling"][-1] == pytest.approx(1 - base["fm"])
    assert "colours.npz, demo scale" in printed and "of 1 column," in printed
    assert "Accuracy, and" not in printed  # the rest is in the saved report
    trained = {file: file.stat().st_mtime_ns for file in Path("runs").glob("*/*.pt")}
    for figure, claim in (2, 3), (5, 6), (8, 1):
        assert f"Claim {claim} is inconclusive here" in reproduce("--figure", figure)  # one seed
    assert trained == {file: file.stat().st_mtime_ns for file in Path("runs").glob("*/*.pt")}
    assert blocks("figure-2")[0]["series"] == {
        "forgotten": base["forget"],
        "preserved": base["preserve"],
    }
    assert blocks("figure-5")[0]["series"]["finetune high-order"] == high["strength"]
    curve = blocks("figure-8")[0]["series"]["finetune"]
    assert curve == sorted(curve, reverse=True)
    assert sum(curve) == pytest.approx(np.dot(base["strength"], [4, 6, 4, 1]))
    with next(Path("runs").glob("figure-2*.csv")).open(encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["value"]) == base["forget"][0]


@pytest.mark.slow
def test_figures_4_and_7_and_table_2(reproduce):
    reproduce("--figure", 4)
    reproduce("--figure", 7)
    reproduce("--table", 2, "--learner", "lwf")
    base, series = run("finetune"), blocks("figure-4")[0]["series"]
    assert list(series) == ["lwf", "wa", "memo", "der", "foster", "tagfex", "dsal"]
    assert series["der"] == pytest.approx(np.subtract(base["forget"], run("der")["forget"]))
    assert blocks("figure-7")[0]["series"]["memo"] == pytest.approx(
        np.subtract(run("memo")["learned"], base["learned"])
    )
    rows = blocks("table-2")[0]["rows"]
    assert rows[1][-1] == pytest.approx(run("lwf-high-order")["fm"] - run("lwf")["fm"])
    assert rows[3] == ["paper, resnet18", "ΔFM_low", 0.20, 0.11, 0.06, 0.15, None]


def test_a_grid_goes_on_after_a_nan_and_marks_the_cell(reproduce):
    printed = reproduce("--table", 1, "--alpha", 1e30, "--batch-size", 4, code=1)
    assert "diverged" in printed and blocks("table-1")[0]["rows"][1][-1] is None
    assert blocks("table-1")[2]["rows"][2][0] == "finetune high-order (failed)"
    assert [run.status() for run in find_runs(Path("runs"))] == ["failed", "failed", "finished"]


@pytest.mark.parametrize(
    ("words", "need"),
    [
        (["--figure", 3], "image-net.org"),
        (["--figure", 8, "--imagenet"], "image-net.org"),
        (["--figure", 6], "AV-CIL_features"),
    ],
)
def test_targets_without_their_data_say_where_it_is(words, need, cli):
    assert need in cli("reproduce", *words, code=2)


@pytest.mark.slow
def test_imagenet_targets_on_large_jpegs(cli):
    for part, each in (("train", 3), ("val", 1)):
        for i, (image, label) in enumerate(zip(*pictures(101, each, seed=each), strict=True)):
            Path(f"d/{part}/n{label:03}").mkdir(parents=True, exist_ok=True)
            size = (900, 700) if label < 4 else (8, 8)
            Image.fromarray(image).resize(size).save(f"d/{part}/n{label:03}/{i}.JPEG")
    flags = "--data", "d", "--split", "b0-2", "--epochs", 1, "--probes", 1, "--variables", 3
    assert "--class-list" in cli("reproduce", "--figure", 3, *flags, code=2)
    Path("list.txt").write_text("n000\nn001\nn002\nn003\n")
    cli("reproduce", "--figure", 3, *flags, "--class-list", "list.txt", "--learner", "icarl")
    cli("reproduce", "--figure", 2, "--imagenet", *flags, "--class-list", "list.txt")
    assert len(find_runs(Path("runs"))) == 2
    assert len(blocks("figure-3")[0]["series"]["icarl"]) == 3
    assert np.load(next(Path("runs").glob("*/probes-*/step-1/0.npz")))["image"].shape == (
        224,
        224,
        3,
    )


@pytest.mark.slow
def test_figure_6_on_generated_features(cli):
    random = np.random.RandomState(0)
    clips = {
        p: {str(c): [f"{p}{c}-{i}" for i in range(6)] for c in range(8)}
        for p in ("train", "val", "test")
    }
    centres = 3 * random.randn(8, 16)
    label = {clip: int(c) for part in clips.values() for c, names in part.items() for clip in names}
    content = {
        "clips": clips,
        "names": {f"sound {c}": c for c in range(8)},
        "audio": {clip: (centres[c] + random.randn(16)).astype("f") for clip, c in label.items()},
        "video": {
            clip: (centres[c] + random.randn(24, 16)).astype("f") for clip, c in label.items()
        },
    }
    Path("ave").mkdir()
    for what, name in AVE_FILES.items():
        np.save(f"ave/{name}", content[what])
    assert "--trust-pickle" in cli("reproduce", "--figure", 6, "--data", "ave", code=2)
    cli("reproduce", "--figure", 6, "--data", "ave", "--trust-pickle", "--epochs", 20, "--lr", 0.02)
    assert len(blocks("figure-6")[0]["series"]["icarl"]) == 12
    assert (
        run("icarl")["classes"][:2] == ["sound 0", "sound 1"] and run("icarl")["steps"] == [2] * 4
    )
    assert run("icarl")["last_accuracy"] > max(0.8, run("finetune")["last_accuracy"])
    assert "time slices" in cli("explain", next(Path("runs").glob("*_icarl_*")))
    variables = _AveData(None, None, np.zeros((25, 16)), None, None).variables(range(12)).log2()
    assert variables[0].tolist() == [8] * 4 + [9] * 4 + [10] * 4 + [11] * 4
    assert variables[1:, 5].tolist() == [time for time in range(8) for _ in range(3)]
