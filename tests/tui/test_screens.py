"""The terminal UI's screens, driven by keys at three sizes, on recorded runs."""

import inspect
import json
import re
import shutil
from importlib import import_module

import torch
from conftest import SMALL, results
from piloting import every_size, in_a_loop, ui

import cilref
from cilref.cli import main
from cilref.reports.topics import TOPICS
from cilref.runs.store import Run


@every_size
@in_a_loop
async def test_watching(size, out):
    async with ui(out, size) as d:
        await d.sees("finished")
        await d.press("enter")
        found = results(out / "a")
        await d.sees("all step pairs", "○ chance", "[b]x.npz", f"FM {found['fm']:.2f}")
        assert d.orders() == list(range(1, 13)) and f"{found['preserve_share'][0]:.0%}" in d.text
        await d.press("v")
        await d.sees("mean per subset", f"{found['forget'][0]:.5f}"[:5])
        await d.press("v", "p", "p")
        await d.sees("total over subsets", "step 1 → 3")
        await d.press("e")
        await d.sees("preserve(S) = Γ")
        await d.press("escape", "question_mark")
        await d.sees("Shares, the paper's mean")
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
        await d.sees("ΔFM against", "lwf")
        await d.press("tab")
        await d.until(lambda: d.orders()[:9] == list(range(1, 10)))
        await d.press("tab", "tab", "e")
        await d.sees("The strength of each order")
        await d.press("escape", "escape", "space", "c")
        await d.sees("differ in split")
        await d.press("escape", "k", "k", "enter")
        await d.sees("all step pairs")
        await d.press("i")
        await d.sees("/2, step 1 → 3", "▀", "∅", "log-odds ÷", "forgotten", "S = ABCDEFGHIJKL")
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
        other = "probe 1/2" if "probe 2/2" in d.text else "probe 2/2"
        await d.press("n")
        await d.sees(other)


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
async def test_a_finished_run_says_what_it_showed_and_offers_a_method(out, launched):
    shutil.copytree(out / "a", out / "a2")
    first, *_, last = results(out / "a")["accuracy"][0]
    async with ui(out) as d:
        await d.sees("seed 1, in a ", "seed 1, in a2")
        await d.press("enter")
        await d.sees(f"went from {first:.2f} to {last:.2f}")
        await d.press("m")
        await d.sees("der, resnet8w8")
        assert main(launched[0]) == 0
        await d.sees("Compared with finetune", "der")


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
        for path, names in topic.functions.items():
            module = import_module("cilref." + path.removesuffix(".py").replace("/", "."))
            for name in names.split():
                assert inspect.getsource(getattr(module, name)).strip() in topic.source()


@in_a_loop
async def test_following_a_tracker():
    tracker = cilref.Tracker("out/run", probes=1, variables=2, name="[b]mine")
    x, y = torch.randn(4, 1, 8, 8), torch.arange(4)
    async with ui("out") as d:
        await d.sees("running", "[b]mine")
        await d.press("enter")
        await d.sees("running step 1, training")
        for t in (2, 4):
            tracker.add(lambda x: x.flatten(1), (x[:t], y[:t]))
        await d.sees("running step 3, training", "all step pairs")
        assert "Stop" not in d.text
        tracker.close()
        await d.sees("finished")
