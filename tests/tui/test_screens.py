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


def plant(folder, **fields):
    (folder / "results.json").write_text(json.dumps(results(folder) | fields))


def falling(then, now):
    return [[then, now, now], [None, then, now], [None, None, then]]


@every_size
@in_a_loop
async def test_the_run_screen_opens_with_why_it_forgot(size, out):
    plant(
        out / "a",
        accuracy=falling(0.8, 0.1),
        within_step_accuracy=falling(0.8, 0.6),
        refitted_accuracy=falling(0.8, 0.75),
    )
    found = results(out / "a")
    async with ui(out, size) as d:
        await d.sees("finished", "FM")
        await d.press("enter")
        await d.sees("fell from 0.80 to 0.10, mainly because they are outvoted")
        await d.sees("outvoted 0.50", "stale head 0.15", "lost features 0.05")
        await d.press("down")
        await d.sees("step 1's classes 0.80 0.10 0.10")
        await d.press("e")
        await d.sees("fall with a refitted head")
        await d.press("escape", "right", "right")
        await d.sees(f"Order 1 kept {found['preserve_share'][0]:.0%}", "12 patches")
        await d.until(lambda: d.orders()[:6] == [1, 2, 3, 4, 5, 6])
        await d.press("right")
        await d.sees(f"order 1 lost {found['forget'][0]:.5f}")
        await d.press("right")
        await d.sees(f"step 3 {', '.join(found['classes'][6:])}")
        await d.press("question_mark")
        await d.sees("Move between the tabs")


@in_a_loop
async def test_fading_is_claimed_only_where_the_intervals_lie_apart(out):
    def plant_kept(folder, shares, margin):
        pairs = results(folder)["pairs"]
        for pair in pairs:
            if pair["k"] == 1 < pair["t"]:
                kept = shares[pair["t"]]
                pair["preserve"][0] = pair["preserve_share"][0] = kept
                pair["forget"][0] = pair["forget_share"][0] = 1 - kept
                pair["forget_share_interval"] = [[1 - kept - margin, 1 - kept + margin]] * 12
        plant(folder, pairs=pairs)

    plant_kept(out / "a", {2: 0.5, 3: 0.25}, margin=0.1)
    async with ui(out) as d:
        await d.sees("finished")
        await d.press("enter", "right")
        await d.sees("50% of its strength after step 2, and 25% after step 3", "went on fading")
        await d.sees("2 50% 40–60", "3 25% 15–35")
        plant_kept(out / "a", {2: 0.5, 3: 0.25}, margin=0.2)
        await d.sees("may be no real difference")


@in_a_loop
async def test_a_penalised_run_says_whether_its_penalty_took_hold(out):
    config = json.loads((out / "a/config.json").read_text())
    config["training"]["penalty"] = [0, 0.3]
    (out / "a/config.json").write_text(json.dumps(config))
    plant(out / "a", penalty_entropy=0.61)
    async with ui(out) as d:
        await d.sees("finished")
        await d.press("enter")
        await d.sees("The penalty did not take hold", "only 0.61 of its maximum")


def columns_of(text):
    """Each line of the sum on the image screen, with its two numbers."""
    lines = re.findall(r"(I\(\w+[)…]|[a-z =_(S)]+?) +([+-]\d+\.\d+) [^\d]*([+-]\d+\.\d+) ", text)
    return [(name, float(a), float(b)) for name, a, b in lines if "from" not in name]


def adds_up(text):
    *parts, total = columns_of(text)
    return all(abs(sum(part[i] for part in parts) - total[i]) < 0.05 for i in (1, 2))


@every_size
@in_a_loop
async def test_the_image_screen(size, out):
    async with ui(out, size) as d:
        await d.sees("finished")
        await d.press("enter")
        await d.sees("Press i")
        await d.press("i")
        await d.sees("of 2 from step 1", "▀", "rest of photo", "= f(x)", "after step 2")
        before = columns_of(d.text)
        await d.press("right")
        await d.sees("after step 3", "[3 ")
        raw = columns_of(d.text)
        assert adds_up(d.text)
        assert [line[:2] for line in raw] == [line[:2] for line in before] and raw != before

        name, first, later = raw[1]
        assert re.search(rf"from \{first:+}\d* to \{later:+}", d.words)
        await d.press("v")
        await d.sees("of it forgotten")
        _, first, later = columns_of(d.text)[1]
        assert re.search(rf"from \{first:+}\d* to \{later:+}", d.words)
        assert columns_of(d.text) != raw and adds_up(d.text)
        await d.press("v", "e")
        lit = name[2:-1]
        await d.sees(f"{name} = f({lit}) −", f"= {raw[1][2]}".replace("-", "−"))

        await d.press("escape", "enter")
        await d.sees(f"Visible: {lit}.")
        await d.press("x", "B")
        await d.sees("Visible: ACDEFGHIJKL")
        lines = d.text.splitlines()
        y = next(y for y, line in enumerate(lines) if re.search("[┌┏]L", line))
        await d.pilot.click(offset=(lines[y].index("L"), y))
        await d.sees("Visible: ACDEFGHIJK.", "= f(x_S)")
        assert adds_up(d.text) and not re.search(r"I\(\w*[BL]", d.text)
        other = "image 1 of 2" if "image 2 of 2" in d.text else "image 2 of 2"
        await d.press("n")
        await d.sees(other)
        await d.press("s")
        await d.sees("from step 2")


@pytest.mark.slow
@in_a_loop
async def test_one_key_measures_nine_regions_and_switches_back(train):
    train("out/a")  # on four patches
    on_patches = results("out/a")
    async with ui("out") as d:
        await d.sees("finished")
        await d.press("enter")
        await d.sees("Press i")
        await d.press("i")
        await d.sees("4 patches", "rest of photo")
        await d.press("g")
        await d.sees("Measuring 9 regions")
        await d.sees("from step 1 9 regions that cover the image", "blank image")
        assert adds_up(d.text)
        await d.press("g")
        await d.sees("4 patches", "rest of photo")
        await d.press("escape")
        await d.sees("Press i")
        assert len(results("out/a")["forget"]) == 9
        await d.press("g")
        await d.until(lambda: len(results("out/a")["forget"]) == 4)
    assert results("out/a")["forget"] == on_patches["forget"]


@in_a_loop
async def test_a_comparison_opens_with_its_conclusion(out):
    async with ui(out) as d:
        await d.sees("finished")
        await d.press("space", "space", "c")
        await d.sees("LwF stores no image", "(FM)")
        assert "With finetune, accuracy on the old classes" in d.text.splitlines()[1]
        await d.press("e")
        await d.sees("forgetting measure")
        await d.press("escape", "tab", "e")
        await d.sees("preserve(S) = Γ")
        await d.press("escape", "escape", "space", "c")
        await d.sees("differ in")


@in_a_loop
async def test_many_runs_a_damaged_one_and_one_that_names_code(out, launched):
    for i in range(25):
        shutil.copytree(out / "c", out / f"z{i}", ignore=shutil.ignore_patterns("*.pt", "probes-*"))
    (out / "b/config.json").write_text("{")
    config = json.loads((out / "a/config.json").read_text())
    config["options"]["learner"] = "theirs.py:Learner"
    (out / "a/config.json").write_text(json.dumps(config))
    Run(out / "a").log("stopped")
    plant(out / "c", accuracy=7)
    (out / "zz/events.jsonl").mkdir(parents=True)
    async with ui(out) as d:
        await d.sees("damaged")
        assert d.app.screen.table.row_count == 29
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
    async with ui(out) as d:
        await d.sees("seed 1, in a ", "seed 1, in a2")
        await d.press("enter")
        await d.sees("m to train DER")
        await d.press("m")
        await d.sees("der, resnet8w8")
        assert main(launched[0]) == 0
        await d.sees("Compared with finetune", "DER freezes old features")


@pytest.mark.slow
@in_a_loop
async def test_a_saved_figure_opens(cli, npz, no_plots):
    cli("reproduce", "--figure", 7, "--data", npz, *SMALL, "--split", "4+4", "--out", "out")
    async with ui("out") as d:
        await d.sees("Figure 7")
        await d.press("enter")
        await d.sees("Eq. 22", "order memo", "the baseline. Claim 5")


@pytest.mark.slow
@in_a_loop
async def test_a_second_seed_brings_the_seed_control(train):
    train("out/a")
    async with ui("out") as d:
        await d.sees("finished")
        await d.press("enter", "right", "right")
        await d.sees("all steps")
        assert "◆" not in d.text
    train("out/b", "--seed", 2)
    async with ui("out") as d:
        await d.sees("finished")
        await d.press("enter", "right", "right")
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
    async with ui("out", (140, 45)) as d:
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
