"""The terminal UI, driven by keys at three sizes, on recorded runs and on one real one."""

import asyncio
import inspect
import json
import re
import shutil
import time
from contextlib import asynccontextmanager
from importlib import import_module
from pathlib import Path

import pytest
from conftest import SMALL, results
from textual.widgets import Input, Select

from cilref.cli import main
from cilref.config import LEARNERS, Options
from cilref.reports.topics import TOPICS
from cilref.runs.store import Run
from cilref.tui import jobs
from cilref.tui.app import CilrefApp

every_size = pytest.mark.parametrize(
    "size", [(60, 20), pytest.param((80, 24), marks=pytest.mark.slow), (120, 40)], ids=str
)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, npz):
    out = tmp_path_factory.mktemp("recorded")
    data = shutil.copy(npz, out / "[b]x.npz")
    for name, flags in {"a": [], "b": ["--learner", "lwf"], "c": ["--split", "4+4"]}.items():
        words = ["--data", str(data), "--split", "4+2+2", *SMALL, "--variables", "12", *flags]
        assert main(["train", *words, "--out", str(out / name)]) == 0
    return out


@pytest.fixture
def out(recorded):
    return Path(shutil.copytree(recorded, "out"))


class Driver:
    def __init__(self, pilot):
        self.pilot, self.app, self.press = pilot, pilot.app, pilot.press

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text
            await self.pilot.pause(0.03)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.text for text in texts))

    def orders(self):
        return [int(m) for m in re.findall(r"^│ +(\d+) +-?\d+\.\d+ .*│", self.text, re.M)][:12]


@asynccontextmanager
async def ui(out, size=(80, 24), **options):
    app = CilrefApp(Path(out), Options(**options))
    app.animation_level = "none"
    try:
        async with app.run_test(size=size, notifications=True) as pilot:
            yield Driver(pilot)
    finally:
        for job in app.jobs:
            job.stop()


def in_a_loop(test):
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    run.__signature__ = inspect.signature(test)
    return run


@pytest.fixture
def launched(monkeypatch):
    """The commands that would have started."""
    commands = []
    monkeypatch.setattr(jobs.Job, "start", lambda job: commands.append(job.words))
    return commands


@every_size
@in_a_loop
async def test_watching(size, out):
    async with ui(out, size) as d:
        await d.sees("finished")
        await d.press("enter")
        found = results(out / "a")
        await d.sees("all step pairs", "mean per subset", "[b]x.npz", f"FM {found['fm']:.2f}")
        assert d.orders() == list(range(1, 13)) and f"{found['forget'][0]:.5f}"[:5] in d.text
        await d.press("v")
        await d.sees("total over subsets")
        await d.press("v", "p", "p")
        await d.sees("share of the strength", "step 1 → 3")
        await d.press("e")
        await d.sees("preserve(S) = Γ")
        await d.press("escape", "question_mark")
        await d.sees("Mean per subset, totals or shares")
        await d.press("escape", "a", "t")
        await d.sees("Accuracy on step k", "Loss")
        await d.pilot.resize_terminal(80, 24)
        await d.until(lambda: d.orders() == list(range(1, 13)))
        await d.press("q")
        await d.until(lambda: d.app.return_code == 0)


@every_size
@in_a_loop
async def test_comparing_and_inspecting(size, out):
    async with ui(out, size) as d:
        await d.sees("finished")
        await d.press("space", "space", "c")
        await d.sees("Eq. 6", "lwf")
        await d.until(lambda: d.orders() == list(range(1, 13)))
        await d.press("tab", "e")
        await d.sees("The strength of each order")
        await d.press("escape", "escape", "space", "c")
        await d.sees("differ in split")
        await d.press("escape", "k", "k", "enter")
        await d.sees("all step pairs")
        await d.press("i")
        await d.sees("probe 1/2, step 1 → 3", "▀", "forgotten", "S = ABCDEFGHIJKL")
        lit = re.search(r"([A-L]+): forgotten", d.text)[1]
        assert sorted(re.findall(r"\[([A-L])\]|([A-L])\*", d.text)) in (
            [(c, "") for c in lit],
            [("", c) for c in lit],
        )
        await d.press("j", "B", "D")
        await d.sees("S = ACEFGHIJKL")
        sums = re.findall(r"f\(x_S\) (\S+)  Σ I\(U\) (\S+)", d.text)
        assert len(sums) == 2 and all(f == total for f, total in sums)
        assert f" {lit}: forgotten" not in d.text
        await d.press("n")
        await d.sees("probe 2/2")


@every_size
@in_a_loop
async def test_launching(size, launched):
    async with ui("out", size) as d:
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
            await d.sees("epoch 3/8, 42 s left", "Bars appear")
            (run.folder / "results.json").write_text(json.dumps(whole))
            await d.until(lambda: len(d.orders()) == 12)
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


@in_a_loop
async def test_many_runs_a_damaged_one_and_one_that_names_code(out, launched):
    for i in range(300):
        shutil.copytree(out / "c", out / f"z{i}", ignore=shutil.ignore_patterns("*.pt", "probes-*"))
    (out / "b/config.json").write_text("{")
    config = json.loads((out / "a/config.json").read_text())
    config["options"]["learner"] = "theirs.py:Learner"
    (out / "a/config.json").write_text(json.dumps(config))
    Run(out / "a").log("stopped")
    (out / "c/results.json").write_text(json.dumps(results(out / "c") | {"accuracy": 7}))
    (out / "zz/events.jsonl").mkdir(parents=True)
    async with ui(out) as d:
        await d.sees("! damaged")
        assert d.app.screen.table.row_count == 304
        await d.press("j", "enter")
        await d.sees("config.json is damaged")
        await d.press("escape", "j", "enter")
        await d.sees("This is damaged")
        await d.press("escape", "k", "k", "enter")
        await d.sees("stopped", "Resume")
        await d.press("r")
        await d.sees("This run loads code")
        assert not launched
        await d.press("q")
        await d.until(lambda: d.app.return_code == 0)


@in_a_loop
async def test_a_saved_figure_opens(cli, npz):
    cli("reproduce", "--figure", 7, "--data", npz, *SMALL, "--split", "4+4", "--out", "out")
    async with ui("out") as d:
        await d.sees("Figure 7")
        await d.press("enter")
        await d.sees("ΔI_learn", "memo")


@in_a_loop
async def test_a_second_seed_brings_the_seed_control(train):
    train("out/a")
    async with ui("out") as d:
        await d.sees("finished")
        await d.press("enter")
        await d.sees("all step pairs")
        assert "◆" not in d.text
    train("out/b", "--seed", 2)
    async with ui("out") as d:
        await d.sees("finished")
        await d.press("enter")
        await d.sees("all step pairs", "◆ seed control")


def test_the_equation_key_shows_the_installed_source():
    for topic in TOPICS.values():
        for module, name in (function.rsplit(".", 1) for function in topic.functions):
            code = getattr(import_module(f"cilref.{module}"), name)
            assert inspect.getsource(code).strip() in topic.source()
