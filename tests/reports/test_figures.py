"""Charts as files, read back from what matplotlib is given to draw."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cilref.reports.blocks import Chart, Report, Table

figures = pytest.importorskip("cilref.reports.figures", exc_type=ImportError)


def drawn(chart):
    return figures.alone(chart).axes[0]


def ends(error_bars):
    return np.array(error_bars.get_segments())[..., 1]


def test_bars_intervals_and_the_chance_level_are_at_their_values():
    series = {"forgotten": [3, -1], "preserved": [2, 0.5]}
    errors = {"forgotten": [0.5, 0.25]}
    axes = drawn(Chart("", series, "", errors=errors, chance=[1.5, 0.4], unmeasured=[3, 4]))
    bars = [(bar.get_center()[0], bar.get_height()) for bar in axes.patches]
    assert np.allclose(bars, [(0.8, 3), (1.8, -1), (1.2, 2), (2.2, 0.5)])
    intervals, _, chance = axes.collections
    assert np.allclose(ends(intervals), [(2.5, 3.5), (-1.25, -0.75)])
    assert np.allclose(chance.get_offsets(), [(1.2, 1.5), (2.2, 0.4)])
    assert "Orders 3 to 4: not measured" in axes.get_xlabel()


def test_shares_are_stacked_and_those_of_no_strength_are_empty():
    intervals = {"preserved": [[0.2, 0.4], [0.1, 0.6]]}
    axes = drawn(Chart("", {"preserved": [0.25, 0.5]}, "", whole=[1, 0.1], intervals=intervals))
    spans = [(bar.get_y(), bar.get_height()) for bar in axes.patches]
    assert spans == [(0, 0.25), (0, 0.5), (0.25, 0.75), (0.5, 0.5)]
    assert np.allclose(ends(axes.collections[0]), intervals["preserved"])
    axes = drawn(Chart("", {"preserved": None}, "forgetting", whole=[0.0] * 4))
    assert np.isnan([bar.get_height() for bar in axes.patches]).all()


def test_each_model_has_its_chance_level_and_no_error_bar_of_a_share_passes_one():
    seeds = {"errors": {"a": [1.27]}, "samples": {"a": [[0.7, 0.9]]}}
    chart = Chart("", {"a": [0.8]}, "forgotten_share", chances={"a": [0.6]}, **seeds)
    axes = drawn(chart)
    assert [line.get_ydata()[0] for line in axes.lines] == [0.8, 0.6]
    assert len({line.get_color() for line in axes.lines}) == 1
    assert np.allclose(ends(axes.collections[0]), [(0, 1)])
    axes = drawn(replace(chart, shows_sd=True))
    assert np.allclose(ends(axes.collections[0]), [(0.8 - 0.02**0.5, 0.8 + 0.02**0.5)])
    assert "standard deviation" in axes.get_xlabel()


def test_a_report_is_a_png_and_each_chart_a_named_vector_as_wide_as_a_column():
    charts = [Chart("Strength, on ../x (b0-5)", {"$a\udce9": [1.0, 0.1]}, "strength")] * 2
    report = Report("report", "", "data", "", [Table("", ["a", "b"], [["$", 1.0]]), *charts])
    figures.save_all(report, Path())
    names = sorted(file.name for file in Path("report_data").iterdir())
    assert names == ["strength-b0-5-2.pdf", "strength-b0-5.pdf"]
    pdf = Path("report_data", names[0]).read_bytes()
    assert b"/Subtype /Image" not in pdf and re.search(rb"/MediaBox \[ 0 0 237.6 ", pdf)
    assert b"/FontFile2" in pdf  # TrueType
    assert Path("report_data.png").read_bytes().startswith(b"\x89PNG")
