"""Starting, following, stopping and resuming runs from the terminal UI."""

import json
import re
from pathlib import Path

import pytest
from conftest import results
from piloting import every_size, in_a_loop, ui
from textual.widgets import Input, Select

from cilref.commands.options import LEARNERS
from cilref.runs.store import Run
from cilref.tui import jobs


@in_a_loop
async def test_launching(launched):
    async with ui("out") as d:
        await d.sees("start a quick run")
        await d.press("r")
        await d.sees("finetune, resnet8w8")
        assert launched[0][:3] == ["train", "--data", "shapes"]
        await d.press("escape", "n")
        await d.sees("✓")
        form = d.app.screen
        assert [value for _, value in form.query_one("#learner", Select)._options[1:]] == list(
            LEARNERS
        )
        form.query_one("#split", Input).focus()
        await d.press(*"[b")
        await d.sees("✗ split '[b'")
        await d.press("backspace", "backspace", *"b0-4")
        form.query_one("#what", Select).value = "table 1"
        await d.sees("3 runs", "reproduce --table 1 --data shapes")
        await d.press("enter")
        await d.sees("0 of 3 runs done")
        assert (
            " ".join(launched[1])
            == "reproduce --table 1 --data shapes --split b0-4 --scale demo --out out"
        )


@every_size
@in_a_loop
async def test_following_stopping_resuming_and_failing(size, out, launched):
    run, whole = Run(out / "a"), results(out / "a")
    (run.folder / "results.json").unlink()
    async with ui(out, size) as d:
        with run.writing(1):
            run.log("progress", step=2, doing="epoch 3/8", done=0.3, left=42)
            await d.sees("running")
            await d.press("enter")
            await d.sees("epoch 3/8, 42 s left", "An interaction is an effect")
            await d.until(lambda: re.search(r"Bars(\W+|.*\n\W*)appear", d.text))  # it may wrap
            (run.folder / "results.json").write_text(json.dumps(whole))
            charts = 2 if size == (120, 40) else 1
            await d.until(lambda: d.orders() == charts * [*range(1, 13)])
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
        await d.press("n")
        await d.sees("✓")
        d.app.screen.query_one("#more", Input).value = "--size 16 --epochs 25 --probes 2"
        await d.press("ctrl+r")
        await d.until(lambda: len(d.orders()) == 12)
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
        await d.press("d")
        await d.sees("Download  running")
        await d.press("s")
        await d.sees("Download  stopped")
