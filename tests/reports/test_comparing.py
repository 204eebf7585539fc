"""`compare`, on trained, analysed and tracked runs."""

import csv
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
from cilref.reports.blocks import Report
from cilref.runs.store import Run

T_OF_TWO_SEEDS = 12.706


pytestmark = pytest.mark.usefixtures("no_plots")


def compared(*folders):
    return cilref.compare(folders)


def block(report, start):
    return next(block for block in report.blocks if block.title.startswith(start))


def saved_rows(start, out="."):
    with next(Path(out).glob("compare*.csv")).open(encoding="utf-8-sig") as file:
        return [row for row in csv.DictReader(file) if row["block"].startswith(start)]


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
    rows = [row for row in saved_rows("Eq. 6", "out") if row["row"] == "1"]
    less = [results(f"a{s}")["forget"][0] - results(f"b{s}")["forget"][0] for s in (1, 2)]
    assert {row["column"] for row in rows} == {"finetune, lr 0.02"}
    found, sd = {row["seed"]: float(row["value"]) for row in rows}, np.std(less, ddof=1)
    assert found == pytest.approx({"mean": np.mean(less), "1": less[0], "2": less[1]})
    assert float(rows[0]["sd"]) == pytest.approx(sd)
    assert float(rows[0]["ci95"]) == pytest.approx(T_OF_TWO_SEEDS * sd / 2**0.5, 1e-3)
    fm = [results(f"a{seed}")["fm"] for seed in (1, 2)]
    latex = next(Path("out").glob("*/summary.tex")).read_text("utf-8")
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


def test_tracked_seeds_are_pooled_by_name_and_paired():
    own = {name: [track(name, seed, order=seed) for seed in (1, 2)] for name in "ab"}
    report = compared("a1", "b2", "a2", "b1")
    for name, seeds in own.items():
        shares = np.mean([run["forget_share"] for run in seeds], axis=0)
        assert block(report, "The share").series[name] == pytest.approx(shares)
    chart = block(report, "Figure 2: what a ")
    assert chart.chance == pytest.approx(np.mean([run["chance"] for run in own["a"]], axis=0))
    assert chart.control is None  # the seeds have other probes
    rises = [b["fm"] - a["fm"] for a, b in zip(*own.values(), strict=True)]
    assert block(report, "Accuracy, and ΔFM").samples[1][-1] == pytest.approx(rises)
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
    assert numbers(report) == numbers(compared("early", "mine1"))
    assert report.title.endswith("after step 2") and "Unfinished: mine1." in report.notes[1]


def test_a_stopped_run_is_compared_on_the_steps_it_has(train, cli):
    train("base", "--split", "4+2+2", "--probes", 0)
    train("mine", "--split", "4+2+2", "--probes", 0, "--learner", "lwf")
    Path("mine/step-3.pt").unlink()
    mine = Run(Path("mine"))
    mine.publish(replace(mine.scored(), finished=False, steps_done=2, fm=0.25))
    accuracy = results("base")["accuracy"]
    base, other = block(compared("base", "mine"), "Accuracy, and ΔFM").rows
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


def test_orders_left_out_are_shown_as_not_measured(cli):
    track("a", 1), track("a", 1, folder="low", max_order=2)
    assert "orders 3 to 4: not measured" in cli("compare", "a1", "low")
    less = saved_rows("Eq. 6")
    assert [float(row["value"]) for row in less[:2]] == pytest.approx([0, 0], abs=1e-4)
    assert [(row["value"], row["note"]) for row in less[2:]] == [("", "not measured")] * 2


def planted(name, seed, among_all, within_step, refitted):
    """A recorded run whose old steps each fall from 0.8 to these accuracies."""

    def matrix(now):
        return [[None] * k + [0.8] + [now] * (4 - k) for k in range(5)]

    scores = {"accuracy": matrix(among_all), "within_step_accuracy": matrix(within_step)}
    scores |= {"refitted_accuracy": refitted and matrix(refitted), "fm": 0.8 - among_all}
    return recorded(f"{name}{seed}", f"learners/*_{name}_*seed{seed}*", **scores).scored()


def test_the_conclusion_the_table_and_the_chart_of_four_methods(cli):
    runs = {
        "finetune": [planted("finetune", seed, seed / 100, 0.2, 0.7) for seed in (1, 2, 3)],
        "lwf": [planted("lwf", seed, 0.3, 0.7, 0.8) for seed in (1, 2, 3)],
        "der": [planted("der", seed, 0.79, 0.8, 0.8) for seed in (1, 2, 3)],
        "wa": [planted("wa", seed, 0.1 * (seed - 1), 0.1 * (seed - 1), None) for seed in (1, 2, 3)],
    }
    folders = [f"{name}{seed}" for name in runs for seed in (1, 2, 3)]
    report = cilref.compare(folders)
    assert not list(Path().glob("compare*"))
    assert report.finding == (
        "With finetune, accuracy on the old classes fell from 0.80 to 0.02, mainly because the "
        "head is stale, and no longer fits the features. With lwf, the main cause is outvoting. "
        "With der, accuracy falls little or not at all. With wa, the main cause is in the head or "
        "the features. Accuracy falls less with lwf and der than with finetune. These seeds "
        "cannot tell whether it falls less with wa than with finetune."
    )
    table, chart = report.blocks[:2]
    shares = np.array([run.forget_share for run in runs["finetune"]])
    assert table.rows[0][3:] == pytest.approx([0.78, 0.18, 0.5, 0.1, None, shares[:, :3].mean()])
    assert list(chart.series) == list(runs)
    assert chart.series["finetune"] == pytest.approx(shares.mean(axis=0))
    by_chance = 1 - np.mean([run.chance_share for run in runs["der"]], axis=0)
    assert chart.chances["der"] == pytest.approx(by_chance)
    low, high = report.with_sd().blocks[1].span("finetune", 1)
    assert (high - low) / 2 == pytest.approx(shares[:, 0].std(ddof=1))

    printed = cli("compare", *folders)
    assert len(printed.splitlines()) < 60 and "12 patches, 19% of the image" in printed
    assert (Path(report.stem) / "summary.tex").is_file()


def test_a_comparison_shows_itself_and_names_stay_text():
    track("<b>$a$", 1, folder="run")
    report = cilref.compare("run", out="out")
    assert "<b>" not in report._repr_html_() and "<td>&lt;b&gt;$a$</td>" in report._repr_html_()
    assert report.finding[:30] in repr(report) and len(repr(report).splitlines()) < 40
    assert Report.load(next(Path("out").glob("*.json"))).blocks == report.blocks
    with pytest.raises(InputError, match="no runs to compare"):
        cilref.compare([])
