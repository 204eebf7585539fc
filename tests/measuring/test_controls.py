"""The controls against independent calculations."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL, results

from cilref.config import Probing
from cilref.interactions import harsanyi_literal
from cilref.measuring import rounding
from cilref.reports.blocks import Report
from cilref.reports.estimates import interval

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.mark.parametrize("seeds", [2, 3, 10, 1000])
def test_the_interval_is_scipys(seeds):
    stats = pytest.importorskip("scipy.stats")
    values = torch.randn(seeds).double().numpy()
    mean, half = interval(values)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert [mean - half, mean + half] == pytest.approx([*expected], abs=3e-4 * float(half))


def outputs(folder, k, t):
    return torch.tensor(np.array([np.load(f) for f in sorted(folder.glob(f"step-{k}/*-{t}.npy"))]))


def effects(folder, k, t=None, normalised_as=None):
    """Eq. 2 literally, from the stored outputs of network t on step k's probes."""
    ends = outputs(normalised_as or folder, k, t or k)
    scale = (ends[:, -1] - ends[:, 0]).abs().mean()
    return (harsanyi_literal(outputs(folder, k, t or k)) / scale).numpy()


def by_order(values):
    order = np.array([S.bit_count() for S in range(16)])
    return np.array([values[:, order == m].mean() for m in range(1, 5)])


def probes(run):
    """A run's float32 outputs and its float64 ones."""
    return sorted(run.glob("probes-*"), key=lambda folder: not (folder / "setup.npz").exists())


@pytest.mark.slow
def test_spread_seed_control_and_rounding_floor(cli, npz):
    words = "reproduce", "--figure", 2, "--data", npz, *SMALL, "--split", "b0-3"
    assert "95% interval" in cli(*words, "--seeds", 2)
    chart = Report.load(next(Path("runs").glob("figure-2*.json"))).blocks[0]
    runs = sorted(Path("runs").glob("*_seed*"))
    a, b = (np.array(results(run)["forget"]) for run in runs)
    assert chart.series["forgotten"] == pytest.approx((a + b) / 2)
    assert chart.errors["forgotten"] == pytest.approx(12.706 * abs(a - b) / 2, rel=1e-3)

    def control(one, other, k):
        x, y = effects(probes(one)[0], k), effects(probes(other)[0], k)
        return by_order(abs(x) - (x * y > 0) * np.minimum(abs(x), abs(y)))

    each = [0.75 * control(*pair, 1) + 0.25 * control(*pair, 2) for pair in (runs, runs[::-1])]
    assert chart.control == pytest.approx(np.mean(each, axis=0))
    with next(Path("runs").glob("figure-2*.csv")).open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["row"] == "1"]
    assert [(row["seed"], float(row["value"])) for row in rows[1:3]] == [("1", a[0]), ("2", b[0])]
    assert float(rows[0]["ci95"]) == chart.errors["forgotten"][0]
    assert (rows[6]["column"], float(rows[6]["value"])) == ("seed control", chart.control[0])

    pairs, folders = [(1, 1), (1, 3), (2, 2), (2, 3), (3, 3)], probes(runs[0])
    single, double = (
        np.concatenate([effects(f, *pair, folders[0]) for pair in pairs]) for f in folders
    )
    floor = by_order(abs(single - double)) / by_order(abs(double))
    assert results(runs[0])["rounding"] == pytest.approx(floor, rel=1e-4) and floor.min() > 0
    assert "◆" in cli("train", "--data", npz, *SMALL, "--split", "b0-3")


@pytest.mark.parametrize("other_cells", ["visible", pytest.param("masked", marks=pytest.mark.slow)])
def test_the_floor_from_a_few_patches_is_near_that_from_all(other_cells, train):
    flags = "--split", "4+4", "--variables", 10, "--other-cells", other_cells
    train("run", *flags)
    few, (single, double) = results("run")["rounding"], probes(Path("run"))
    assert {len(np.load(file)) for file in double.rglob("*.npy")} == {64}
    train("run", *flags, "--precision", "float64")
    (exact,) = set(probes(Path("run"))) - {single, double}
    found, true = (
        np.concatenate([effects(f, *pair, single) for pair in [(1, 1), (1, 2), (2, 2)]])
        for f in (single, exact)
    )
    order = np.array([S.bit_count() for S in range(1024)])
    for m in range(1, 9):  # above, all subsets are few too
        floor = abs(found - true)[:, order == m].mean() / abs(true)[:, order == m].mean()
        assert 0.4 < few[m - 1] / floor < 2.5


def test_the_floor_of_planted_errors():
    errors = 1e-6 * torch.randn(4000, 64).double()
    expected = 1e-6 * (2 / np.pi) ** 0.5 * 2 ** (np.arange(1, 13) / 2)  # E|N(0, 2**m σ²)|
    assert rounding._error_by_order(errors, Probing(1, range(6)), 12).mean(
        0
    ).tolist() == pytest.approx(expected, rel=0.05)
