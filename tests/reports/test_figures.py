"""Charts as files, read back from what matplotlib is given to draw."""

import re
from pathlib import Path

import numpy as np
import pytest

from cilref.reports.blocks import Chart, Report, Table

figures = pytest.importorskip("cilref.reports.figures", exc_type=ImportError)


@pytest.fixture
def drawn(monkeypatch):
    """From a chart to the axes of its PDF."""
    saved = []
    monkeypatch.setattr(figures.Figure, "savefig", lambda figure, *_, **__: saved.append(figure))

    def draw(chart):
        figures.save_alone(chart, Path("chart.pdf"))
        return saved[-1].axes[0]

    return draw


def test_bars_intervals_and_the_chance_level_are_at_their_values(drawn):
    series, errors = {"forgotten": [3, -1], "preserved": [2, 0.5]}, {"forgotten": [0.5, 0.25]}
    axes = drawn(Chart("", series, "", errors=errors, chance=[1.5, 0.4], unmeasured=[3, 4]))
    bars = [(bar.get_center()[0], bar.get_height()) for bar in axes.patches]
    assert np.allclose(bars, [(0.8, 3), (1.8, -1), (1.2, 2), (2.2, 0.5)])
    intervals, _, chance = axes.collections
    assert np.allclose(np.array(intervals.get_segments())[..., 1], [(2.5, 3.5), (-1.25, -0.75)])
    assert np.allclose(chance.get_offsets(), [(1.2, 1.5), (2.2, 0.4)])
    assert "orders 3 to 4: not measured" in axes.get_xlabel()


def test_shares_are_stacked_and_those_of_no_strength_are_empty(drawn):
    axes = drawn(Chart("", {"preserved": [0.25, 0.5]}, "forgetting", whole=[1, 0.1]))
    spans = [(bar.get_y(), bar.get_height()) for bar in axes.patches]
    assert spans == [(0, 0.25), (0, 0.5), (0.25, 0.75), (0.5, 0.5)]
    axes = drawn(Chart("", {"preserved": None}, "forgetting", whole=[0.0] * 4))
    assert np.isnan([bar.get_height() for bar in axes.patches]).all()


def test_a_report_is_a_png_and_each_chart_a_vector_as_wide_as_a_column():
    charts = [Chart(title, {"$a\udce9": [1.0, 0.1]}, "strength") for title in ("One", "Two")]
    report = Report("report", "", "data", "", [Table("", ["a", "b"], [["$", 1.0]]), *charts])
    figures.save_all(report, Path())
    one, two = (Path(f"report_data/{number}-chart.pdf").read_bytes() for number in (2, 3))
    assert one == two and b"/Subtype /Image" not in one  # so it has no title
    assert re.search(rb"/MediaBox \[ 0 0 237.6 ", one)
    assert Path("report_data.png").read_bytes().startswith(b"\x89PNG")
