"""Charts, character by character."""

import pytest
from rich.console import Console

from cilref.reports.blocks import Chart
from cilref.reports.terminal import Bars


def test_the_level_and_the_marks_in_a_terminal():
    console = Console(width=44, record=True)
    chart = Chart("", {"a": [4, 1]}, "", errors={"a": [0.5, 0.25]}, control=[2, 3], rounded=[2])
    console.print(Bars(chart))
    assert [line.rstrip() for line in console.export_text().splitlines()[1:3]] == [
        "    1 4.00000 ±0.50000 │██████████◆█████████",
        "   ~2 1.00000 ±0.25000 │█████          ◆",
    ]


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


def test_shares_read_alike_at_any_strength():
    console, series = Console(width=57, record=True), {"preserved": [0.5, 0.2]}
    levels = {"control": [0.25, None], "chance": [0.35, 0.2]}
    console.print(Bars(Chart("", series, "", whole=[1, 0.001], **levels)))
    assert console.export_text().splitlines()[1:3] == [
        "    1 1.00000   50%    35% " + "█" * 10 + "○████" + "░" * 7 + "◆" + "░" * 7,
        "    2 0.00100   20%    20% " + "█" * 6 + "○" + "░" * 23,
    ]


def test_strength_is_on_a_log_scale():
    console = Console(width=46, record=True)
    console.print(Bars(Chart("", {"a": [1, 0.1, 0.01]}, "strength")))
    lengths = [line.count("█") for line in console.export_text().splitlines()[1:4]]
    assert lengths == pytest.approx([31, 20.7, 10.3], abs=1)
