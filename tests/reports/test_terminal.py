"""Charts, character by character."""

import pytest
from rich.console import Console

from cilref.reports import colours
from cilref.reports.blocks import Chart
from cilref.reports.terminal import Bars


def lines(chart, width):
    console = Console(width=width, record=True)
    console.print(Bars(chart))
    return [line.rstrip() for line in console.export_text().splitlines()]


def test_the_interval_is_dashed_and_the_seed_control_is_marked():
    marks = {"errors": {"forgotten": [0.4, 0.4]}, "control": [2.1, 3.1], "rounded": [2]}
    assert lines(Chart("", {"forgotten": [4, 1]}, "", **marks), 44)[1:3] == [
        "    1 4.00000 ±0.40000 │━━━━━━━━━━◆━━━━━━━╍╍",
        "   ~2 1.00000 ±0.40000 │━━━╍╍╌╌        ◆",
    ]


def test_bars_share_a_scale_and_a_zero_line():
    assert lines(Chart("", {"a": [3, -1, None, 1.5]}, ""), 36)[:5] == [
        "order a",
        "    1  3.00000      │━━━━━━━━━━━━━━━",
        "    2 -1.00000 ━━━━━│",
        "    3        –      │",
        "    4  1.50000      │━━━━━━━╸",
    ]


def test_shares_read_alike_at_any_strength_and_the_chance_mark_leaves_no_hole():
    marks = {"chance": [0.26, 0.51], "intervals": {"preserved": [[0.4, 0.6], [None, None]]}}
    chart = Chart("", {"preserved": [0.5, 0.2]}, "", "share of the strength", **marks)
    chart.whole = [1, 0.001]
    assert lines(chart, 53)[1:4] == [
        "    1  1.00000 50% 40–60    26% │━━━━━╋━━╍╍╌╌────────",
        "    2  0.00100 20%          51% │━━━━──────╂─────────",
        "┃ chance; ╍╌ 95% interval over the probes",
    ]


def test_strength_is_on_a_log_scale():
    lengths = [line.count("━") for line in lines(Chart("", {"a": [1, 0.1, 0.01]}, "strength"), 46)]
    assert lengths[1:4] == pytest.approx([31, 20.7, 10.3], abs=1)


def test_a_model_keeps_a_colour_that_means_nothing_else():
    models = ["mine", "finetune", "joint", "lwf", "wa", "memo", "der", "foster", "tagfex", "dsal"]
    every = Chart("", dict.fromkeys(models), "", models=models)
    found = {every.colour(name) for name in models}
    assert len(found - {colours.FORGOTTEN, colours.PRESERVED, colours.FALL}) == len(models)
    assert Chart("", {"mine": None}, "", models=models).colour("mine") == every.colour("mine")
    assert Chart("", {"der": None}, "").colour("der") == every.colour("der")
