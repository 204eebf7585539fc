"""The claims' rules on planted effects."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import SMALL, results

from cilref.config import PENALTIES, SCALES, Config
from cilref.reproduce import rules
from cilref.reproduce.pooling import Cell
from cilref.reproduce.rules import FAILS, HOLDS, OPEN, Part
from cilref.reproduce.targets import BASELINE, Model
from cilref.runs.results import Parts

LOW, HIGH = PENALTIES["low"], PENALTIES["high"]
ORDER = np.arange(1, 13)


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
