"""Charts as files."""

from pathlib import Path

import pytest

from cilref.reports.report import Chart


def test_shares_of_no_strength_are_drawn_empty():
    figures = pytest.importorskip("cilref.reports.figures")
    chart = Chart("", {"forgotten": None, "preserved": None}, "forgetting", whole=[0.0] * 4)
    figures.save_alone(chart, Path("chart.pdf"))
    assert Path("chart.pdf").read_bytes().startswith(b"%PDF")
