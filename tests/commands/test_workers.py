"""Several workers, and the time left."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ROOT, SMALL, blocks, spawn, wait_for
from rich.console import Console

from cilref.commands import meter, workers
from cilref.config import Options
from cilref.data.choosing import open_source
from cilref.runs import experiment, planning
from cilref.runs.store import Busy, find_runs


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
