"""The controls against independent calculations, and the claims' rules on planted effects."""

import csv
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import SMALL, results
from rich.console import Console

from cilref.config import PENALTIES, SCALES, Config
from cilref.interactions import harsanyi_literal
from cilref.reports.report import Chart, Report
from cilref.reports.terminal import Bars
from cilref.reproduce import rules
from cilref.reproduce.pooling import Cell
from cilref.reproduce.rules import FAILS, HOLDS, OPEN, Part
from cilref.reproduce.targets import BASELINE, Model
from cilref.runs.noise import interval
from cilref.runs.results import Parts

LOW, HIGH = PENALTIES["low"], PENALTIES["high"]
ORDER = np.arange(1, 13)


@pytest.mark.parametrize("seeds", [2, 3, 10, 1000])
def test_the_interval_is_scipys(seeds):
    stats = pytest.importorskip("scipy.stats")
    values = torch.randn(seeds).double()
    mean, half = interval(values)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert [mean - half, mean + half] == pytest.approx([*expected], abs=3e-4 * float(half))


@pytest.mark.parametrize(
    ("values", "rule", "expected"),
    [
        ([1.0, 1.1, 1.2], {}, HOLDS),
        ([-1.0, -1.1, -1.2], {}, FAILS),
        ([0.1, 0.2, 0.3], {}, OPEN),  # 0.2 ± 0.248
        ([0.0, 0.0], {}, FAILS),
        ([5.0], {}, OPEN),
        ([5.0, 5.0, np.nan], {}, OPEN),
        ([1.0, 1.1, 1.2], {"rounded": True}, OPEN),
        ([5.0, 5.1, 5.2], {"least": 4, "most": 9}, HOLDS),
        ([8.8, 8.9, 9.0], {"least": 4, "most": 9}, OPEN),
        ([12.0, 12.1, 12.2], {"least": 4, "most": 9}, FAILS),
    ],
)
def test_the_rule_by_hand(values, rule, expected):
    assert Part("", torch.tensor(values), **rule).verdict() == expected


def test_with_no_effect_a_part_holds_one_time_in_forty():
    verdicts = [Part("", values).verdict() for values in torch.randn(4000, 3)]
    assert verdicts.count(HOLDS) / 4000 == pytest.approx(0.025, abs=0.008)


class Planted(Cell):
    """Three seeds whose readings are the given ones, times a seed effect that all models share."""

    def __init__(self, model, **readings):
        config = Config("", (), (), model.learner, "", 2, penalty=model.penalty)
        plan = SimpleNamespace(config=config, probing=SimpleNamespace(patches=ORDER))
        flat = dict.fromkeys(
            ("forget", "preserve", "forget_share", "learned", "strength"), 0 * ORDER + 1.0
        )
        readings = (
            flat | {"fm": 0.5, "rounding": 0 * ORDER, "salient": 4000, "error": 0.5} | readings
        )

        def noisy(value, seed):
            return (seed * value * (1 + 0.003 * torch.randn(np.shape(value)).numpy())).tolist()

        seeds = [Parts() for _ in range(3)]
        for each, seed in zip(seeds, (0.9, 1, 1.1), strict=True):
            vars(each).update({name: noisy(value, seed) for name, value in readings.items()})
        super().__init__([plan] * 3, seeds)

    @property
    def sparsity(self):
        return (
            torch.zeros(3, 4095),
            self.number(lambda r: r.salient),
            self.number(lambda r: r.error),
        )

    def with_other_cells(self, other_cells):
        return self


def low(value):
    return np.where(ORDER <= 3, value, 1.0)


def high(value):
    return np.where(ORDER >= 9, value, 1.0)


ALL, MEMO, LWF = Model(other_ruling=True), Model("memo"), Model("lwf")
KEEPS_LOW, KEEPS_HIGH = Model(penalty=LOW), Model(penalty=HIGH)
PLANTED = {  # the claim: its effect, and the opposite one
    1: ({BASELINE: {"salient": 50, "error": 0.03}}, {BASELINE: {"salient": 50}}),
    2: (
        {model: {"forget": 0 * ORDER + 6.0} for model in (BASELINE, ALL)},
        {model: {"forget": 0 * ORDER + 1.5} for model in (BASELINE, ALL)},
    ),
    3: (
        {BASELINE: {"forget": low(2), "forget_share": low(2)}},
        {BASELINE: {"forget": low(2), "forget_share": low(2) * high(3)}},
    ),
    4: ({LWF: {"forget": low(0.8)}}, {LWF: {"forget": high(0.8)}}),
    5: (
        {MEMO: {"forget": high(1.1), "learned": high(1.1)}},
        {MEMO: {"forget": high(0.9), "learned": high(1.1)}},
    ),
    6: (
        {KEEPS_LOW: {"strength": high(0.9)}, KEEPS_HIGH: {"strength": low(0.9)}},
        {KEEPS_LOW: {"strength": low(0.5) * high(1.1)}, KEEPS_HIGH: {"strength": low(0.9)}},
    ),
    7: (
        {KEEPS_LOW: {"fm": 0.55}, KEEPS_HIGH: {"fm": 0.58}},
        {KEEPS_LOW: {"fm": 0.58}, KEEPS_HIGH: {"fm": 0.55}},
    ),
}


def decide(claim, planted):
    models = {BASELINE: {}} | planted
    column = {model: Planted(model, **readings) for model, readings in models.items()}
    return rules.verdict(rules.CLAIMS[claim][1](column))


@pytest.mark.parametrize("claim", PLANTED)
def test_each_claim_on_its_effect_on_the_opposite_and_on_none(claim):
    """The seeds differ by more than the planted effects, so only a paired rule finds them."""
    effect, opposite = PLANTED[claim]
    assert (decide(claim, effect), decide(claim, opposite)) == (HOLDS, FAILS)
    none = [decide(claim, {model: {} for model in effect}) for _ in range(40)]
    assert none.count(HOLDS) <= 3


def test_an_effect_under_the_rounding_floor_decides_nothing():
    effect = PLANTED[5][0][MEMO]
    assert decide(5, {MEMO: effect | {"rounding": 0.2 * (ORDER >= 9)}}) == OPEN
    assert decide(5, {MEMO: effect | {"rounding": 0.2 * (ORDER == 12)}}) == HOLDS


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


def test_spread_seed_control_and_rounding_floor(cli, npz):
    words = "reproduce", "--figure", 2, "--data", npz, *SMALL, "--split", "b0-3"
    assert "one seed, so with no interval" in cli(*words)
    assert "◆ seed control; ± 95% interval" in cli(*words, "--seeds", 2)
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
    assert float(rows[0]["ci95"]) == chart.errors["forgotten"][0]
    assert (rows[2]["column"], float(rows[2]["value"])) == ("seed control", chart.control[0])

    pairs, folders = [(1, 1), (1, 3), (2, 2), (2, 3), (3, 3)], probes(runs[0])
    single, double = (
        np.concatenate([effects(f, *pair, folders[0]) for pair in pairs]) for f in folders
    )
    floor = by_order(abs(single - double)) / by_order(abs(double))
    assert results(runs[0])["rounding"] == pytest.approx(floor, rel=1e-4) and floor.min() > 0
    assert "◆" in cli("train", "--data", npz, *SMALL, "--split", "b0-3")


def test_the_level_and_the_marks_in_a_terminal():
    console = Console(width=44, record=True)
    chart = Chart("", {"a": [4, 1]}, "", errors={"a": [0.5, 0.25]}, control=[2, 3], rounded=[2])
    console.print(Bars(chart))
    assert [line.rstrip() for line in console.export_text().splitlines()[1:3]] == [
        "    1 4.00000 ±0.50000 │██████████◆█████████",
        "   ~2 1.00000 ±0.25000 │█████          ◆",
    ]


def test_the_claims_share_their_runs_with_the_tables(cli, npz, monkeypatch):
    monkeypatch.setattr("cilref.commands.showing.can_plot", lambda: False)
    flags = "--data", npz, *SMALL[:4], "--variables", 4, "--split", "b0-2", "--seeds", 2
    monkeypatch.setitem(SCALES, "demo", replace(SCALES["demo"], probes=2))
    listed = cli("reproduce", "--claims", "--data", npz, "--dry-run")
    assert "45 runs" in listed
    assert (listed.count("cross-entropy"), listed.count("batchnorm")) == (3, 6)
    cli("reproduce", "--table", 1, *flags)
    printed = cli("reproduce", "--claims", *flags, "--learner", "memo")
    assert len(list(Path("runs").glob("*_seed*"))) == 2 * 9 and "colours.npz, demo scale" in printed
    *_, parts, verdicts = json.loads(next(Path("runs").glob("claims_*.json")).read_text())["blocks"]
    assert [row[0] for row in verdicts["rows"]] == [
        *("1", "2", "2, cross-entropy all", "3", "4", "5", "6", "7", "7, batchnorm update")
    ]
    estimates = {(row[0], row[1]): row[3] for row in parts["rows"]}

    def read(model, **settings):
        found = {
            r: json.loads((r / "config.json").read_text())["training"]
            for r in Path("runs").glob(f"*_{model}_*")
        }
        return [results(r) for r in sorted(found) if settings.items() <= found[r].items()]

    for label, ruling in (("7", "keep"), ("7, batchnorm update", "update")):
        fm = [
            [r["fm"] for r in read(f"finetune-{m}-order", batchnorm=ruling)]
            for m in ("high", "low")
        ]
        assert estimates[label, "finetune: high − low"] == pytest.approx(np.subtract(*fm).mean())
    ratios = [sum(r["forget"]) / sum(r["preserve"]) for r in read("finetune", cross_entropy="all")]
    assert estimates["2, cross-entropy all", "forgotten ÷ preserved"] == pytest.approx(
        np.mean(ratios)
    )
    assert "step 1/" not in cli("reproduce", "--claims", 6, 7, *flags, "--learner", "memo")

    cli("reproduce", "--figure", 5, *flags, "--other-cells", "masked")
    penalised = [r["strength"][0] for r in read("finetune-high-order", batchnorm="keep")]
    plain = [r["strength"][0] for r in read("finetune", cross_entropy="new")]
    fall = np.mean(1 - np.divide(penalised, plain))
    assert estimates["6", "fall of low, cells masked"] == pytest.approx(fall)
    assert estimates["6", "fall of low, cells visible"] != pytest.approx(fall)
