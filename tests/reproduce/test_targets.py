"""Tables and figures, end to end at a very small size."""

import csv
import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT, SMALL, pictures, results, spawn, wait_for
from PIL import Image
from rich.console import Console

from cilref.commands import meter, workers
from cilref.config import Options
from cilref.data.ave_files import FILES
from cilref.data.choosing import open_source
from cilref.extensions.ave import _AveData
from cilref.reports.report import Chart
from cilref.reports.terminal import Bars
from cilref.runs import experiment, planning
from cilref.runs.store import Busy, find_runs


@pytest.fixture
def reproduce(cli, npz):
    return lambda *words, code=0: cli(
        "reproduce", "--data", npz, *SMALL, "--split", "b0-2", *words, code=code
    )


def blocks(name, out="runs"):
    return json.loads(next(Path(out).glob(f"{name}_*.json")).read_text())["blocks"]


def run(pattern):
    return results(next(Path("runs").glob(f"*_{pattern}_*")))


def test_table_1_and_its_figures_share_runs(reproduce):
    printed = reproduce("--table", 1)
    base, low, high = run("finetune"), run("finetune-low-order"), run("finetune-high-order")
    rows = {tuple(row[:2]): row[2:] for row in blocks("table-1")[0]["rows"]}
    assert rows["ours, resnet8w8", "ΔFM_low"][-1] == pytest.approx(low["fm"] - base["fm"])
    assert rows["ours, resnet8w8", "ΔFM_high"][-1] == pytest.approx(high["fm"] - base["fm"])
    assert rows["ours, resnet8w8", "ceiling"][-1] == pytest.approx(1 - base["fm"])
    assert rows["paper, resnet18", "ΔFM_high"] == [0.22, 0.21, 0.24, 0.23, 0.31, None]
    assert "colours.npz, demo scale" in printed and "just learned" in printed
    for figure in (2, 5, 8):
        assert "step 1/" not in reproduce("--figure", figure)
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
    if find_spec("matplotlib"):
        assert Image.open(next(Path("runs").glob("figure-8*.png"))).width > 500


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
    assert "finetune high-order (failed)" in printed and "step 1, epoch 1" in printed
    assert [run.status() for run in find_runs(Path("runs"))] == ["failed", "failed", "finished"]


def test_the_paper_scale_dry_run_lists_30_runs_and_writes_nothing(cli, monkeypatch):
    monkeypatch.setattr("cilref.commands.dry_run._pace", lambda *_: 0.001)
    printed = cli("reproduce", "--table", 1, "--scale", "paper", "--dry-run")
    assert "30 runs" in printed and printed.count("resnet34") == 15 and "GB of disk" in printed
    assert not list(Path().iterdir())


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


def test_imagenet_targets_on_large_jpegs(cli):
    for part, each in (("train", 3), ("val", 1)):
        for i, (image, label) in enumerate(zip(*pictures(101, each), strict=True)):
            Path(f"d/{part}/n{label:03}").mkdir(parents=True, exist_ok=True)
            size = (900, 700) if label < 4 else (8, 8)
            Image.fromarray(image).resize(size).save(f"d/{part}/n{label:03}/{i}.JPEG")
    flags = "--data", "d", "--split", "b0-2", "--epochs", 1, "--probes", 1, "--variables", 3
    assert "--class-list" in cli("reproduce", "--figure", 3, *flags, code=2)
    Path("list.txt").write_text("n000\nn001\nn002\nn003\n")
    cli("reproduce", "--figure", 3, *flags, "--class-list", "list.txt", "--learner", "icarl")
    assert "step 1/" not in cli(
        "reproduce", "--figure", 2, "--imagenet", *flags, "--class-list", "list.txt"
    )
    assert len(blocks("figure-3")[0]["series"]["icarl"]) == 3
    assert np.load(next(Path("runs").glob("*/probes-*/step-1/0.npz")))["image"].shape == (
        224,
        224,
        3,
    )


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
    for what, name in FILES.items():
        np.save(f"ave/{name}", content[what])
    assert "--trust-pickle" in cli("reproduce", "--figure", 6, "--data", "ave", code=2)
    cli("reproduce", "--figure", 6, "--data", "ave", "--trust-pickle", "--epochs", 20, "--lr", 0.02)
    assert len(blocks("figure-6")[0]["series"]["icarl"]) == 12
    assert (
        run("icarl")["classes"][:2] == ["sound 0", "sound 1"] and run("icarl")["steps"] == [2] * 4
    )
    assert run("icarl")["last_accuracy"] > max(0.8, run("finetune")["last_accuracy"])
    assert "time slices" in cli("explain", next(Path("runs").glob("*_icarl_*")))
    variables = (
        _AveData([], None, None, np.zeros((25, 16)), None, None, "").variables(range(12)).log2()
    )
    assert variables[0].tolist() == [8] * 4 + [9] * 4 + [10] * 4 + [11] * 4
    assert variables[1:, 5].tolist() == [time for time in range(8) for _ in range(3)]


@pytest.mark.slow
def test_two_workers_give_one_workers_table_even_after_a_kill(npz):
    words = [
        "reproduce",
        "--table",
        "1",
        "--data",
        str(npz),
        *SMALL,
        "--split",
        "b0-4",
        "--epochs",
        "3",
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    alone = spawn(*words, "--out", "one", env=env)
    with spawn(*words, "--out", "two", env=env | {"RANK": "1", "WORLD_SIZE": "2"}) as worker:
        wait_for(lambda: any(Path("two").glob("*/step-1.pt")))
        worker.kill()
    alone.communicate()
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
    ]
    printed = subprocess.run(
        [*torchrun, ROOT / "run.py", *words, "--out", "two"],
        env=env,
        capture_output=True,
        check=True,
    ).stdout
    assert blocks("table-1", "two") == blocks("table-1", "one")
    assert printed.count(b"Table 1:") == 1
    starts = [sum(e["event"] == "start" for e in run.events()[0]) for run in find_runs(Path("two"))]
    assert sorted(starts) == [1, 1, 2]


def test_bars_share_a_scale_and_a_zero_line():
    console = Console(width=36, record=True)
    console.print(Bars(Chart("", {"a": [3, -1, None, 1.5]}, "")))
    assert [line.rstrip() for line in console.export_text().splitlines()] == [
        "order a",
        "    1  3.00000      │███████████████",
        "    2 -1.00000 █████│",
        "    3        –      │",
        "    4  1.50000      │███████▌",
        "scale -1 to 3, │ is 0; mean per",
        "subset",
    ]


def test_help_and_the_ui_import_no_torch():
    code = "import sys, cilref.cli, cilref.tui.app; cilref.cli.main([])"
    code += "; sys.exit('torch' in sys.modules)"
    assert (
        b"reproduce"
        in subprocess.run(
            [sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True
        ).stdout
    )


@pytest.mark.slow
def test_bench_runs_a_named_row(cli):
    assert "no row 'nope'" in cli("bench", "--only", "nope", code=2)
    cli("bench", "--only", "resnet8-n8", "--out", ".")
    assert blocks("bench", ".")[0]["rows"][0][0] == "resnet8, n = 8"


def test_time_left_keeps_a_pace_for_each_backbone(monkeypatch):
    plans = [
        SimpleNamespace(run=i, config=SimpleNamespace(backbone=name, steps=[2, 2]))
        for i, name in enumerate(["small", "large", "small"])
    ]
    shown = meter.Meter(plans, [100] * 3, console := Console(record=True))
    for i, left in enumerate([5, 50]):  # half way, so a small run takes 10 s and a large one 100
        shown.begin(plans[i], plans[i:])
        shown.listen({"event": "progress", "doing": "", "done": 0.5, "left": left})
    shown.listen({"event": "note", "text": ""})
    assert "(60 s left)" in console.export_text()


def test_time_left_leaves_out_the_runs_that_another_worker_took(monkeypatch, npz):
    options = Options(data=str(npz), device="cpu")
    source = open_source(options)
    plans = [planning.plan(replace(options, seed=s), source, Path("runs")) for s in (1, 2, 3)]

    def half_way(origin, data, listen, patience):  # a run takes 10 s
        plan = origin.plan
        if plan is plans[0] and patience > 0:
            raise Busy("taken")
        listen({"event": "progress", "doing": "", "done": 0.5, "left": 5})
        listen({"event": "note", "text": f"seed {plan.config.seed}"})

    monkeypatch.setattr(workers, "work_left", lambda plan: 100)
    monkeypatch.setattr(experiment, "complete", half_way)
    workers.run_all(plans, console := Console(record=True))
    assert "seed 2  (15 s left)\n  seed 3  (5 s left)" in console.export_text()
