"""The claims' rules on planted effects."""

import json
import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL, blocks, results

from cilref.commands.options import Options
from cilref.config import PENALTIES, Config, Probing
from cilref.reports.estimates import FAILS, HOLDS, OPEN
from cilref.reports.pool import Pool
from cilref.reproduce import verdicts
from cilref.reproduce.findings import finding
from cilref.reproduce.paper_claims import CLAIMS
from cilref.reproduce.targets import BASELINE, Model, Request
from cilref.reproduce.verdicts import Statistic
from cilref.runs.results import RULINGS, Reading, Results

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
    assert Statistic("", np.array(values), **rule).verdict() == expected


def test_with_no_effect_a_part_holds_one_time_in_forty():
    found = [Statistic("", values).verdict() for values in torch.randn(2000, 3).numpy()]
    assert found.count(HOLDS) / 2000 == pytest.approx(0.025, abs=0.01)


def planted(model, otherwise=None, **values):
    """Three seeds with these values, times a seed effect that all models share.

    otherwise: a reading's choice, and the values under it.
    """
    config = Config("", (), (), model.learner, "", 2, penalty=model.penalty)
    config = replace(config, cross_entropy="all" if model.other_ruling else "new")
    pool = Pool(model.learner, config, Probing(1, tuple(ORDER)), [], [])
    flat = dict.fromkeys(("forget", "preserve", "chance", "learned", "strength"), 0 * ORDER + 1.0)
    values = flat | {"fm": 0.5, "rounding": 0 * ORDER, "salient": 4000} | values
    choice, other = otherwise or (None, {})

    def noisy(values, seed):
        noise = {name: 0.003 * torch.randn(np.shape(v)).numpy() for name, v in values.items()}
        return {name: (seed * v * (1 + noise[name])).tolist() for name, v in values.items()}

    for seed in (0.9, 1, 1.1):
        own, changed, readings = noisy(values, seed), noisy(other, seed), []
        for choices in product(*RULINGS.values()):
            v = own | changed if choice in choices else own
            parts = v["forget"], v["preserve"], v["chance"], v["learned"], v["learned"]
            readings.append(Reading(dict(zip(RULINGS, choices, strict=True)), *parts))
        own = {"other_strength": own["strength"], "fm_within_step": own["fm"]} | own
        blank = dict.fromkeys(("data", "scale", "learner", "classes", "steps"))
        own |= {"other_rounding": own["rounding"], "readings": readings}
        pool.results.append(Results(config=config, probing=pool.probing, **blank, **own))
    return pool


def low(value):
    return np.where(ORDER <= 3, value, 1.0)


def high(value):
    return np.where(ORDER >= 9, value, 1.0)


ALL, MEMO, LWF = Model(other_ruling=True), Model("memo"), Model("lwf")
KEEPS_LOW, KEEPS_HIGH = Model(penalty=LOW), Model(penalty=HIGH)
PLANTED = {  # the claim: its effect, and the opposite one
    1: tuple({BASELINE: {"salient": 50, "matching_error": error}} for error in (0.03, 0.5)),
    2: (
        {model: {"forget": 0 * ORDER + 6.0} for model in (BASELINE, ALL)},
        {model: {"forget": 0 * ORDER + 1.5} for model in (BASELINE, ALL)},
    ),
    3: ({BASELINE: {"forget": low(2)}}, {BASELINE: {"forget": low(2) * high(3)}}),
    4: ({LWF: {"forget": low(0.8)}}, {LWF: {"forget": high(0.8)}}),
    5: (
        {MEMO: {"forget": high(1.2), "learned": high(1.1)}},
        {MEMO: {"forget": high(0.8), "learned": high(1.1)}},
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


def parts_of(claim, models):
    column = {
        model: planted(model, **values) for model, values in ({BASELINE: {}} | models).items()
    }
    return CLAIMS[claim].statistics(column)


def decide(claim, models):
    return verdicts.verdict(parts_of(claim, models))


@pytest.mark.parametrize("claim", PLANTED)
def test_each_claim_on_its_effect_on_the_opposite_and_on_none(claim):
    """The seeds differ by more than the planted effects, so only a paired rule finds them."""
    effect, opposite = PLANTED[claim]
    assert (decide(claim, effect), decide(claim, opposite)) == (HOLDS, FAILS)
    assert decide(claim, {model: {} for model in effect}) != HOLDS


SIX, TWO = {"forget": 0 * ORDER + 6.0}, {"forget": 0 * ORDER + 2.0}


@pytest.mark.parametrize(
    ("claim", "models", "ruling"),
    [
        (2, {BASELINE: TWO | {"otherwise": ("newest", SIX)}}, "normaliser"),
        (2, {BASELINE: TWO | {"otherwise": ("correct", SIX)}}, "probes"),
        (2, {BASELINE: SIX | {"otherwise": ("salient", TWO)}}, "interactions"),
        (2, {BASELINE: TWO, ALL: SIX}, "cross-entropy"),
        (3, {BASELINE: {"forget": low(2), "preserve": low(5)}}, "measure"),
        (4, {LWF: {"forget": low(0.8), "preserve": low(0.2)}}, "measure"),
        (
            6,
            {
                KEEPS_LOW: {"strength": high(0.9), "other_strength": high(0.2) * low(0.5)},
                KEEPS_HIGH: {"strength": low(0.9)},
            },
            "other cells",
        ),
        (
            7,
            {KEEPS_LOW: {"fm": 0.55}, KEEPS_HIGH: {"fm": 0.58, "fm_within_step": 0.5}},
            "accuracy",
        ),
    ],
)
def test_readings_that_disagree_name_the_ruling_that_decides(claim, models, ruling):
    parts = parts_of(claim, models)
    assert verdicts.verdict(parts) == verdicts.DEPENDS
    assert [list(changed) for changed, _ in verdicts.dissent(parts)] == [[ruling]]
    assert re.search("The claim .* if ", finding(claim, parts))


def test_a_reading_with_nothing_to_measure_is_left_out_but_a_failed_run_is_not():
    nothing = {"otherwise": ("salient", dict.fromkeys(("forget", "preserve", "learned"), high(0)))}
    models = {BASELINE: nothing, MEMO: PLANTED[5][0][MEMO] | nothing}
    parts = parts_of(5, models)
    assert (verdicts.verdict(parts), len(verdicts.by_reading(parts))) == (HOLDS, 12)
    column = {model: planted(model, **values) for model, values in models.items()}
    column[MEMO].results[1] = None
    assert verdicts.verdict(CLAIMS[5].statistics(column)) == OPEN


def test_an_effect_under_the_rounding_floor_decides_nothing():
    effect = PLANTED[5][0][MEMO]
    assert decide(5, {MEMO: effect | {"rounding": 0.2 * (ORDER >= 9)}}) == OPEN
    assert decide(5, {MEMO: effect | {"rounding": 0.2 * (ORDER == 12)}}) == HOLDS


def test_a_finding_gives_our_number_and_then_the_other_readings():
    parts = parts_of(2, {BASELINE: TWO | {"otherwise": ("newest", SIX)}})
    assert finding(2, parts) == (
        "Summing each order's mean per subset, "
        "2.0 ±0.0 times as much is forgotten as is preserved, where we required 4 to 9. The "
        "claim holds if the normaliser is taken over the newest step's images."
    )
    parts = parts_of(4, {LWF: {"forget": low(0.8)}, MEMO: {"forget": high(1.2)}})
    assert finding(4, parts) == (
        "Of the 2 learners, LwF forgets less than finetuning, most at low orders, and MEMO forgets "
        "more. The other readings that we ran agree."
    )
    parts = parts_of(4, {LWF: {"forget": low(0.8)}, MEMO: {"forget": high(0.8)}})
    assert "most at low orders. This is not so for MEMO. " in finding(4, parts)
    parts = parts_of(4, {LWF: {"forget": high(1.2)}, MEMO: {"forget": high(1.2)}})
    said = finding(4, parts)
    assert "none forgets less" in said and "and LwF and MEMO forget more." in said


def test_claim_7_says_what_the_other_batchnorm_gives():
    column = {BASELINE: planted(BASELINE)}
    for batchnorm, fms in ("clean", (0.58, 0.55)), ("update", (0.55, 0.75)):
        for penalty, fm in zip((LOW, HIGH), fms, strict=True):
            model = Model(penalty=penalty, other_ruling=batchnorm == "update")
            entropy = 0.72 if model.other_ruling and penalty == HIGH else 0.99
            column[model] = planted(model, fm=fm, penalty_entropy=entropy)
            column[model].config = replace(column[model].config, batchnorm=batchnorm)
    ours, other = finding(7, CLAIMS[7].statistics(column)).split("Under --batchnorm update, ")
    assert "is -0.0" in ours and "agree" not in ours
    assert re.match(r"the claim holds\. .* is 0\.(19|20)", other)
    assert "The penalties took hold" in ours
    assert re.search(r"not take hold in finetune high-order: .* only 0\.7", other)


@pytest.mark.parametrize("claim", [6, 7])
def test_a_verdict_on_the_penalty_says_whether_it_took_hold(claim):
    def said(entropy):
        models = {KEEPS_LOW: {"penalty_entropy": 0.99}, KEEPS_HIGH: {"penalty_entropy": entropy}}
        column = {model: planted(model, **v) for model, v in ({BASELINE: {}} | models).items()}
        return finding(claim, CLAIMS[claim].statistics(column))

    assert "The penalties took hold: on test images Eq. 9 reaches at least 0.97" in said(0.975)
    assert re.search(r"not take hold in finetune high-order: .* only 0.76 of", said(0.765))


def test_claims_that_read_every_order_refuse_fewer(cli):
    for target in (["--claims"], ["--claims", 3], ["--figure", 8]):
        assert "--max-order" in cli("reproduce", *target, "--max-order", 3, code=2)
    Request("claims", Options(max_order=3), claims=(7,))  # it reads only accuracies


@pytest.mark.slow
def test_the_claims_share_their_runs_with_the_tables(cli, npz, no_plots):
    flags = "--data", npz, *SMALL, "--split", "b0-2", "--seeds", 2
    cli("reproduce", "--table", 1, *flags)
    printed = cli("reproduce", "--claims", *flags, "--learner", "memo")
    assert len(list(Path("runs").glob("*_seed*"))) == 2 * 9 and "colours.npz, demo scale" in printed
    tables = {block["title"].split(",")[0]: block for block in blocks("claims")}
    assert [row[0][0] for row in tables["Verdicts"]["rows"]] == [*"1234567"]
    estimates = {(*row[:2],): row[3:] for n in (2, 6, 7) for row in tables[f"Claim {n}"]["rows"]}

    def read(model, **settings):
        found = {
            r: json.loads((r / "config.json").read_text())["training"]
            for r in Path("runs").glob(f"*_{model}_*")
        }
        return [results(r) for r in sorted(found) if settings.items() <= found[r].items()]

    for label, ruling, key in [
        ("ours", "clean", "fm"),
        ("batchnorm: update", "update", "fm"),
        ("accuracy: within step", "clean", "fm_within_step"),
    ]:
        fm = [
            [r[key] for r in read(f"finetune-{m}-order", batchnorm=ruling)] for m in ("high", "low")
        ]
        assert estimates["finetune", label][0] == pytest.approx(np.subtract(*fm).mean())
    ratios = [sum(r["forget"]) / sum(r["preserve"]) for r in read("finetune", cross_entropy="all")]
    assert estimates["more", "cross-entropy: all"][0] == pytest.approx(np.mean(ratios))

    cli("reproduce", "--figure", 5, *flags, "--other-cells", "masked")
    penalised = [r["strength"][0] for r in read("finetune-high-order", batchnorm="clean")]
    plain = [r["strength"][0] for r in read("finetune", cross_entropy="new")]
    fall = np.mean(1 - np.divide(penalised, plain))
    assert estimates["the targeted band falls", "other cells: masked"][1] == pytest.approx(fall)
    assert estimates["the targeted band falls", "ours"][1] != pytest.approx(fall)
