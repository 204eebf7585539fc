"""The terminal UI's screens, driven by keys at three sizes, on recorded runs."""

import inspect
import json
import re
import shutil
from importlib import import_module

import pytest
import torch
from conftest import SMALL, results
from piloting import every_size, in_a_loop, ui

import cilref
from cilref.cli import main
from cilref.runs.store import Run
from cilref.tui.topics import TOPICS


@in_a_loop
async def test_the_list_is_whole_if_it_is_drawn_at_once(out):
    async with ui(out) as d:
        await d.sees("finished")
        table = d.app.screen.query_one("RunsTable")
        table.set_rows(table.listed)
        assert "finished" in table.render_line(1).text
        assert "[b]x.npz, demo" in table.render_line(1).text


@every_size
@in_a_loop
async def test_the_run_screen(size, out):
    found, charts = results(out / "a"), 2 if size == (120, 40) else 1
    async with ui(out, size) as d:
        await d.sees("finished", "[b]x.npz, demo", "FM")
        await d.press("enter")
        await d.sees("Figure 2 as shares, all steps", "○ chance", "order = ", "finished on cpu")
        await d.sees(f"{found['preserve_share'][0]:.0%}", "Back" if size[0] > 60 else "")
        for title in ("mean per subset", "old classes only", "log scale", "Figure 2 as totals"):
            await d.press("v")
            await d.sees(title)
            await d.until(lambda: d.orders() == charts * [*range(1, 13)])
        await d.press("p", "p")
        await d.sees("step 1 → 3")
        await d.press("e")
        await d.sees("preserve(S) = Γ")
        await d.press("escape", "question_mark")
        await d.sees("The next chart of the interactions")
        await d.press("escape", "t", *["tab"] * charts)
        await d.sees("Accuracy on step k", f"FM {found['fm']:.2f}")
        await d.pilot.resize_terminal(80, 24)
        await d.sees(f"by {abs(found['pairs'][2]['fall_of_empty']):.2f}.")


@every_size
@in_a_loop
async def test_the_image_screen(size, out):
    def adds_up():
        columns = zip(*re.findall(r"([+-]\d+\.\d\d) .*?([+-]\d+\.\d\d) ", d.text), strict=True)
        sums = [(sum(map(float, parts)), float(total)) for *parts, total in columns]
        return len(sums) == 2 and all(abs(a - b) < 0.1 for a, b in sums)

    async with ui(out, size) as d:
        await d.sees("finished")
        await d.press("enter")
        await d.sees("all steps")
        await d.press("i")
        await d.sees("/2, step 1 → 3", "▀", "I(∅)", "the rest", "= f(x)", "S = ABCDEFGHIJKL")
        assert adds_up()
        await d.press("down")
        await d.sees("has order")
        lit = re.search(r"I\(([A-L]+)\) has order", d.text)[1]
        assert "".join(a + b for a, b in re.findall(r"\[([A-L])\]|([A-L])\*", d.text)) == lit
        await d.press("enter")
        await d.sees(f"S = {lit}.")
        await d.press("x", "B")
        await d.sees("S = ACDEFGHIJKL")
        y, line = next((y, s) for y, s in enumerate(d.text.splitlines()) if re.search("▀.?L", s))
        await d.pilot.click(offset=(line.index("L"), y + (size[0] > 60)))
        await d.sees("S = ACDEFGHIJK.", "= f(x_S)")
        assert adds_up() and not re.search(r"I\(\w*[BL]", d.text)
        other = "probe 1/2" if "probe 2/2" in d.text else "probe 2/2"
        await d.press("n")
        await d.sees(other)


@in_a_loop
async def test_comparing(out):
    async with ui(out) as d:
        await d.sees("finished")
        await d.press("space", "space", "c")
        await d.sees("ΔFM", "lwf")
        await d.press("e")
        await d.sees("forgetting measure")
        topics = {panel.topic for panel in d.app.screen_stack[-2].query("Panel")}
        assert {"delta_forget", "among_old", "strength"} <= topics <= set(TOPICS)
        await d.press("escape", "escape", "space", "c")
        await d.sees("differ in")


@in_a_loop
async def test_many_runs_a_damaged_one_and_one_that_names_code(out, launched):
    for i in range(40):
        shutil.copytree(out / "c", out / f"z{i}", ignore=shutil.ignore_patterns("*.pt", "probes-*"))
    (out / "b/config.json").write_text("{")
    config = json.loads((out / "a/config.json").read_text())
    config["options"]["learner"] = "theirs.py:Learner"
    (out / "a/config.json").write_text(json.dumps(config))
    Run(out / "a").log("stopped")
    (out / "c/results.json").write_text(json.dumps(results(out / "c") | {"accuracy": 7}))
    (out / "zz/events.jsonl").mkdir(parents=True)
    async with ui(out) as d:
        await d.sees("damaged")
        assert d.app.screen.table.row_count == 44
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


@pytest.mark.slow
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


@pytest.mark.slow
@in_a_loop
async def test_a_saved_figure_opens(cli, npz, no_plots):
    cli("reproduce", "--figure", 7, "--data", npz, *SMALL, "--split", "4+4", "--out", "out")
    async with ui("out") as d:
        await d.sees("Figure 7")
        await d.press("enter")
        await d.sees("ΔI_learn", "memo")


@pytest.mark.slow
@in_a_loop
async def test_a_second_seed_brings_the_seed_control(train):
    train("out/a")
    async with ui("out") as d:
        await d.sees("finished")
        await d.press("enter")
        await d.sees("all steps")
        assert "◆" not in d.text
    train("out/b", "--seed", 2)
    async with ui("out") as d:
        await d.sees("finished")
        await d.press("enter")
        await d.sees("all steps", "◆ seed control")


def test_the_equation_key_shows_the_installed_source():
    for topic in TOPICS.values():
        for path, names in topic.functions.items():
            module = import_module("cilref." + path.removesuffix(".py").replace("/", "."))
            for name in names.split():
                assert inspect.getsource(getattr(module, name)).strip() in topic.source()


@in_a_loop
async def test_following_a_tracker_with_low_orders_and_odd_names():
    classes = ["\x1b[2Ja", "\x1b[2Jb", "c", "d"]
    settings = {"probes": 1, "variables": 3, "max_order": 1, "name": "[b]mine", "classes": classes}
    tracker = cilref.Tracker("out/run", **settings)
    x, y, weights = torch.randn(4, 1, 8, 8), torch.arange(4), torch.randn(64, 4)
    async with ui("out", (120, 40)) as d:
        await d.sees("running", "[b]mine")
        await d.press("enter")
        await d.sees("step 1, training")
        for t in (2, 4):
            tracker.add(lambda x, t=t: x.flatten(1) @ weights[:, :t], (x[:t], y[:t]))
        await d.sees("step 3, training", "not measured", r"\x1b[2Ja")
        assert "Stop" not in d.text and "\x1b" not in d.text
        tracker.close()
        await d.sees("finished")
        await d.press("i")
        await d.sees("unmeasured", r"\x1b[2J")
        assert "\x1b" not in d.text
