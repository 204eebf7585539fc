"""`compare`, on trained, analysed and tracked runs, and a run's own summary."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, results, write_npz
from torch import nn

import cilref
from cilref.config import InputError
from cilref.forgetting import forgotten_and_preserved
from cilref.measuring.probes import Probes
from cilref.reports.one_run import outcome, run_report
from cilref.reports.pool_charts import comparison
from cilref.runs.store import Run

T_OF_TWO_SEEDS = 12.706


pytestmark = pytest.mark.usefixtures("no_plots")


def compared(*folders):
    return comparison([Run(Path(folder)) for folder in folders])


def block(report, start):
    return next(block for block in report.blocks if block.title.startswith(start))


def track(name, seed, order=0, steps=2, data=0, side=8, folder=None, **options):
    """As in PyCIL, labels count the classes in learning order, so only images tell the order."""
    x = torch.randn(6, 2, 1, side, side, generator=torch.Generator().manual_seed(data))
    x = torch.cat([x[:4].roll(order, dims=0), x[4:]]).flatten(0, 1)
    y, folder = torch.arange(12) // 2, folder or f"{name}{seed}"
    options = {"probes": 2, "patches": [0, 1, 2, 3]} | options
    with cilref.Tracker(folder, name=name, seed=seed, **options) as tracker:
        for t in range(1, steps + 1):
            torch.manual_seed(ord(name[0]) + 10 * seed + t)
            layers = nn.Linear(side**2, 8), nn.Tanh(), nn.Linear(8, 2 * t)
            model = nn.Sequential(nn.Flatten(), *layers)
            tracker.add(model, (x[: 4 * t], y[: 4 * t]))
    return results(folder)


def test_trained_seeds_with_their_own_class_orders_are_pooled_and_paired(train, cli):
    orders = {1: "0123", 2: "3120", 3: "0213"}
    runs = {"a1": (1, 0.1), "b2": (2, 0.02), "a2": (2, 0.1), "b1": (1, 0.02), "b3": (3, 0.02)}
    for name, (seed, lr) in runs.items():
        train(name, "--seed", seed, "--lr", lr, "--split", "2+2", "--class-order", *orders[seed])
    assert "lacks their seed: b3" in cli("compare", *runs, "--sd", "--out", "out")
    with next(Path("out").glob("*.csv")).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    rows = [r for r in rows if r["block"].startswith("ΔI_forget") and r["row"] == "1"]
    less = [results(f"a{s}")["forget"][0] - results(f"b{s}")["forget"][0] for s in (1, 2)]
    assert {row["column"] for row in rows} == {"finetune, lr 0.02"}
    found, sd = {row["seed"]: float(row["value"]) for row in rows}, np.std(less, ddof=1)
    assert found == pytest.approx({"mean": np.mean(less), "1": less[0], "2": less[1]})
    assert float(rows[0]["sd"]) == pytest.approx(sd)
    assert float(rows[0]["ci95"]) == pytest.approx(T_OF_TWO_SEEDS * sd / 2**0.5, 1e-3)
    fm = [results(f"a{seed}")["fm"] for seed in (1, 2)]
    latex = next(Path("out").glob("*/1-table.tex")).read_text("utf-8")
    assert f"{np.mean(fm):z.2f} $\\pm${np.std(fm, ddof=1):.2f}" in latex.replace("$-$", "-")
    assert "differ in class order" in cli("compare", "a1", "b2", code=2)

    cli("compare", "a1", "b1", "--out", "out")
    assert len(list(Path("out").glob("*.csv"))) == 2  # it replaced nothing
    Run(Path("b1")).log("failed", cause="training diverged")
    assert "diverged" in cli("compare", "a1", "b1", code=2)


@pytest.mark.filterwarnings("ignore:.*chance")
def test_analysed_seeds_with_their_own_class_orders_are_pooled(npz):
    for seed, order in (1, [0, 1, 2, 3]), (2, [3, 1, 2, 0]):
        models = [nn.Sequential(nn.Flatten(), nn.Linear(192, classes)) for classes in (2, 4)]
        options = {"seed": seed, "class_order": order, "size": 8, "variables": 4, "probes": 1}
        cilref.analyze(models, npz, "2+2", f"run{seed}", name="mine", **options)
    chart = block(compared("run1", "run2"), "Figure 2:")
    mean = np.mean([results(f"run{seed}")["forget"] for seed in (1, 2)], axis=0)
    assert chart.series["forgotten"] == pytest.approx(mean, abs=1e-12)


def test_each_tracked_model_gets_figure_2_and_the_test_of_low_orders():
    own = {name: [track(name, seed, order=seed) for seed in (1, 2)] for name in "ab"}
    report = compared("a1", "b2", "a2", "b1")
    for name, seeds in own.items():
        chart = block(report, f"Figure 2: what {name} ")
        forget = np.array([run["forget"] for run in seeds])
        assert chart.series["forgotten"] == pytest.approx(forget.mean(axis=0))
        assert chart.chance == pytest.approx(np.mean([run["chance"] for run in seeds], axis=0))
        assert chart.control is None  # the seeds have other probes
        lead = forget[:, 0] - np.maximum(forget[:, 1], forget[:, 2:].mean(axis=1))
        row = next(r for r in block(report, "Are low").rows if r[:2] == [name, "amount"])
        assert row[-2] == pytest.approx(lead.mean())
    rises = [b["fm"] - a["fm"] for a, b in zip(*own.values(), strict=True)]
    assert report.blocks[0].samples[1][-1] == pytest.approx(rises)
    track("a", 3, order=1)
    assert block(compared("a1", "a3"), "Figure 2:").control
    assert "not paired" in compared("b1", "a3").notes[0]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"order": 1}, "data: other images"),
        ({"baseline": 0}, "another baseline"),
        ({"patches": [4, 5, 6, 7]}, "patches"),
        ({"probes": 1}, "probes: 2 against 1"),
    ],
)
def test_runs_of_one_seed_must_be_measured_alike(other, reason):
    track("a", 1), track("b", 1, **other)
    with pytest.raises(InputError, match=reason):
        compared("a1", "b1")


def numbers(report):
    return [getattr(each, "rows", None) or each.series for each in report.blocks]


def test_an_unfinished_model_is_set_against_the_baseline_as_that_was_at_the_same_step():
    track("base", 1, steps=3), track("base", 1, folder="early"), track("mine", 1)
    report = compared("base1", "mine1")
    assert numbers(report) == numbers(compared("early", "mine1"))[:-2]  # all but Figure 8
    assert report.title.endswith("after step 2") and "Unfinished: mine1." in report.notes[1]


def test_a_stopped_run_is_compared_on_the_steps_it_has(train, cli):
    train("base", "--split", "4+2+2", "--probes", 0)
    train("mine", "--split", "4+2+2", "--probes", 0, "--learner", "lwf")
    Path("mine/step-3.pt").unlink()
    mine = Run(Path("mine"))
    mine.publish(replace(mine.scored(), finished=False, steps_done=2, fm=0.25))
    accuracy = results("base")["accuracy"]
    base, other = compared("base", "mine").blocks[0].rows
    assert base[4] == pytest.approx(accuracy[0][0] - accuracy[0][1])
    assert base[2] == results("base")["seen_accuracy"][1]
    assert other[-1] == pytest.approx(0.25 - base[4])


def test_a_seed_that_lags_behind_is_left_out_for_every_model():
    track("a", 1, steps=3), track("b", 1, steps=3), track("a", 2, steps=3), track("b", 2)
    report = compared("a1", "a2", "b1", "b2")
    assert numbers(report) == numbers(compared("a1", "b1")) and report.seeds == [1]
    assert "has not come as far: a2, b2." in report.notes[1]


def test_trained_seeds_on_other_data_of_the_same_name_are_refused(train, cli):
    for seed, each, order in (1, 12, "0123"), (2, 13, "3210"), (3, 12, "4567"):
        Path(f"data{seed}").mkdir()
        data = write_npz(Path(f"data{seed}/d.npz"), each=each)
        flags = "--data", data, "--seed", seed, "--split", "2+2", "--class-order", *order
        train(f"{seed}/run", *flags)
    for other in "2/run", "3/run":
        said = cli("compare", "1/run", other, code=2)
        assert f"{Path('1/run').resolve()} and {Path(other).resolve()} differ in data" in said


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"side": 16}),
        ({"classes": [*"abcd"]}, {"classes": [*"wxyz"], "data": 1}),
        ({"classes": [*"abcd"]}, {"classes": [*"abcd"], "data": 1}),
    ],
)
def test_tracked_seeds_on_other_data_are_refused(first, second):
    track("a", 1, **first), track("a", 2, **second)
    with pytest.raises(InputError, match="a1 and a2 differ in data"):
        compared("a1", "a2")


def test_tracked_seeds_with_another_digest_of_all_their_test_images_are_refused():
    for seed, images in (1, "these"), (2, "these"), (3, "those"):
        track("a", seed, order=seed)
        run = Run(Path(f"a{seed}"))
        run.save(replace(run.saved(), test_images=images))
    assert compared("a1", "a2").seeds == [1, 2]
    with pytest.raises(InputError, match="a1 and a3 differ in data"):
        compared("a1", "a2", "a3")


def test_probes_of_the_first_classes_are_not_set_against_drawn_ones(train, cli):
    train("new")
    shutil.copytree("new", "old")
    old = Run(Path("old"))
    probing = replace(old.scored().probing, classes_drawn_from=None)
    old.publish(replace(old.scored(), probing=probing))
    assert "the seed draws: none against [1]" in cli("compare", "old", "new", code=2)


def test_a_warning_names_its_run_and_no_flag_that_a_tracker_lacks():
    track("a", 1), track("b", 1)
    for folder, notes in ("a1", []), ("b1", ["Check the images (--size, --mean)."]):
        run = Run(Path(folder))
        run.publish(replace(run.scored(), notes=notes))
    assert compared("a1", "b1").notes[-1] == "b1: Check the images."


def test_the_forgotten_share_counts_every_interaction_once(train):
    said = train("run", "--split", "2+2")
    store = Probes.of(Run(Path("run")), cilref.load("run").probing)
    before, after = (next(store.effects(1, t, 2))[:, 1:] for t in (1, 2))
    share = forgotten_and_preserved(before, after)[0].sum() / before.abs().sum()
    assert f"{share:.0%} of the strength of all interactions is forgotten" in said
    assert block(compared("run"), "What was lost").rows[0][1] == pytest.approx(float(share))


def recorded(folder, pattern, **changes):
    """A recorded run, with some of its results planted."""
    shutil.copytree(next((ROOT / "docs/evidence").glob(pattern)), folder)
    run = Run(Path(folder))
    run.publish(replace(run.scored(), **changes))
    return run


def test_other_splits_are_refused():
    recorded("a", "long/*finetune_*seed1*"), recorded("b", "recipe/*")
    with pytest.raises(InputError, match=r"split: 4\+4\+4\+4\+4 against 10\+10"):
        compared("a", "b")


def test_what_was_lost_stands_beside_the_papers_measure():
    parts = {"forget": [3.0] * 12, "preserve": [1.0] * 12, "forget_share": [0.75] * 12}
    among_old = {"forget_among_old": [1.0] * 12, "preserve_among_old": [3.0] * 12}
    run = recorded(
        "new", "learners/*_der_*seed1*", fall=2.0, fall_of_empty=-0.5, **parts, **among_old
    )
    notes = " ".join(run_report(run).notes)
    assert "75% of the strength of all interactions is forgotten, and 25% when" in notes
    assert "The log-odds fell by 2.00. I(∅), which Eq. 5 leaves out, rose by 0.50." in notes
    old = recorded("old", "learners/*_finetune_*seed1*")
    assert "log-odds" not in " ".join(run_report(old).notes)
    report = compared("old", "new")
    assert [row[2:] for row in block(report, "What was lost").rows] == [[None] * 3, [0.25, 2, -0.5]]
    assert [*block(report, "The share that der").series.values()] == [[0.75] * 12, [0.25] * 12]


def test_the_collapse_is_named_only_when_every_old_step_has_collapsed():
    run = recorded("run", "recipe/*")
    assert "0.91 to 0.00: the expected collapse" in outcome(results := run.scored())
    for accuracy in [[0.9, 0.2], [None, 0.8]], [[0.05, 0.0], [None, 0.8]]:
        assert "collapse" not in outcome(replace(results, accuracy=accuracy))


def test_orders_left_out_are_shown_as_not_measured(train, cli):
    train("all", "--split", "2+2")
    assert "orders 3 to 4: not measured" in train("low", "--split", "2+2", "--max-order", 2)
    assert "orders 3 to 4: not measured" in cli("compare", "all", "low")
    saved = json.loads(next(Path().glob("compare*.json")).read_text())["blocks"]
    less = next(b for b in saved if b["title"].startswith("ΔI_forget"))
    assert [*less["series"].values()] == [pytest.approx([0, 0], abs=1e-4)]
    lost = next(b for b in saved if b["title"].endswith("interactions up to order 2"))
    assert lost["rows"][0][1:] == pytest.approx(lost["rows"][1][1:], abs=1e-3)
    assert {row[-1] for b in saved if "low orders" in b["title"] for row in b["rows"]} == {
        "not measured"
    }
    with next(Path().glob("compare*.csv")).open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["block"] == less["title"]]
    assert [(row["value"], row["note"]) for row in rows[2:]] == [("", "not measured")] * 2
