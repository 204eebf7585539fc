"""Charts, character by character."""

from rich.console import Console

from cilref.reports.report import Chart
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
