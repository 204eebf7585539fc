"""Starting, following, stopping and resuming runs from the terminal UI."""

import json
from pathlib import Path

import pytest
from conftest import results
from piloting import every_size, in_a_loop, ui
from textual.widgets import Input, Select

from cilref.commands.options import LEARNERS
from cilref.runs.store import Run
from cilref.tui import jobs
from cilref.tui.topics import LEARNER_LINES


@in_a_loop
async def test_launching(launched):
    async with ui("out") as d:
        await d.sees("Playground")
        await d.press("r")
        await d.sees("finetune, resnet8w8")
        assert launched[0][:3] == ["train", "--data", "shapes"]
        await d.press("escape", "n")
        await d.sees("✓", "Learner finetune", "Split b0-5", "Backbone resnet8w8", "Seed 1")
        form = d.app.screen
        form.query_one("#learner", Select).value = "joint"
        form.query_one("#penalty", Input).value = "high"
        await d.sees("trains on all the images so far", "--learner joint", "--penalty 0 0.3")
        form.query_one("#penalty", Input).value = "low"
        await d.sees("--penalty 0.7 1")
        form.query_one("#penalty", Input).value = "some"
        await d.sees("✗ The penalty is none, low, high")

        form.query_one("#learner", Select).clear()
        form.query_one("#what", Select).value = "table 1"
        form.query_one("#split", Input).value = "[b"
        await d.sees("✗ split '[b'")
        form.query_one("#split", Input).value = "b0-4"
        await d.sees("3 runs", "reproduce --table 1 --data shapes")
        await d.press("ctrl+r")
        await d.sees("0 of 3 runs done")
        command = "reproduce --table 1 --data shapes --split b0-4 --scale demo --out out"
        assert launched[1] == command.split()


def test_every_learner_is_described():
    assert list(LEARNER_LINES) == list(LEARNERS)


@every_size
@in_a_loop
async def test_following_stopping_resuming_and_failing(size, out, launched):
    run = Run(out / "a")
    whole = results(run.folder)
    (run.folder / "results.json").unlink()
    async with ui(out, size) as d:
        with run.writing(1):
            run.log("progress", step=2, doing="epoch 3/8", done=0.3, left=42)
            await d.sees("running")
            await d.press("enter", "right", "right")
            await d.sees("epoch 3/8, 42 s left", "An interaction of order m")
            (run.folder / "results.json").write_text(json.dumps(whole))
            await d.until(lambda: d.orders()[:6] == [1, 2, 3, 4, 5, 6])
            await d.press("q")
            await d.sees("leave it going")
            await d.press("escape", "s")
            await d.until(run.stop_requested)
        await d.sees("stopped")
        await d.press("r")
        await d.until(lambda: launched)
        assert launched[0][-2:] == ["--out", str(run.folder)]
        run.log("failed", cause="bad [/b] thing", trace="line 7 of [red]")
        await d.sees("bad [/b] thing")
        await d.press("l")
        await d.sees("line 7 of [red]")


@pytest.mark.slow
@in_a_loop
async def test_one_real_run(npz):
    async with ui("out", data=str(npz)) as d:
        await d.press("escape", "n")
        await d.sees("✓")
        d.app.screen.query_one("#more", Input).value = "--size 16 --epochs 25 --probes 2"
        await d.press("ctrl+r")
        await d.sees("Accuracy on the old classes")
        await d.press("s")
        await d.sees("stopped")
        await d.press("r")
        await d.sees("finished")
    (folder,) = Path("out").iterdir()
    kinds = [event["event"] for event in Run(folder).events()[0]]
    assert results(folder)["finished"] and kinds.count("start") == 2 and "stopped" in kinds


@pytest.mark.slow
@pytest.mark.parametrize("key", ["s", "l"])
@in_a_loop
async def test_quitting_stops_a_job_or_leaves_it(key):
    async with ui("out") as d:
        await d.press("r")
        await d.sees("starting")
        await d.press("q")
        await d.sees("leave it going")
        await d.press(key)
        await d.until(lambda: d.app.return_code == 0)
        assert d.app.jobs[0].status == {"s": "stopped", "l": "running"}[key]


@in_a_loop
async def test_a_download_can_be_cancelled(monkeypatch):
    words = ["train", "--data", "shapes"]  # a long command that needs no network stands in for it
    monkeypatch.setattr(jobs, "download", lambda: jobs.Job("Download", words, Path("log")))
    async with ui("out") as d:
        await d.press("escape", "d")
        await d.sees("Download running")
        await d.press("s")
        await d.sees("Download stopped")
