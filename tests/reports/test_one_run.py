"""A run's summary: the causes of its fall, and what its intervals let it say."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import ROOT
from rich.console import Console

import cilref
from cilref.reports import causes, one_run, terminal
from cilref.runs.results import Causes
from cilref.runs.store import Run

STORED = ROOT / "tests/releases/format-1"


def shown(drawing, width=80):
    console = Console(width=width, record=True)
    console.print(drawing)
    return [line.rstrip() for line in console.export_text().splitlines()]


@pytest.mark.parametrize(
    ("among_all", "within_step", "refitted", "said"),
    [
        (0.0, 0.7, 0.8, "fell from 0.80 to 0.00, mainly because they are outvoted"),
        (0.1, 0.2, 0.8, "fell from 0.80 to 0.10, mainly because the head is stale, and"),
        (0.1, 0.2, 0.3, "mainly because the features that told them apart are lost"),
        (0.1, 0.2, None, "mainly because the head is stale or the features are lost"),
        (0.0, 0.41, 0.8, "no cause clearly leads: they are outvoted by the classes of other"),
        (0.79, 0.5, 0.8, "hardly changed, from 0.80 to 0.79, so there is no fall to explain"),
        (0.9, 0.9, 0.7, "rose from 0.80 to 0.90, so there is no fall to explain"),
    ],
)
def test_the_sentence_names_the_planted_cause(among_all, within_step, refitted, said):
    planted = Causes((0.8, among_all), (0.8, within_step), refitted and (0.8, refitted))
    assert said in causes.sentence(planted)


def test_seeds_that_disagree_name_no_single_cause():
    def seeds(*within_step):
        return [Causes((0.8, 0), (0.8, now), (0.8, 0.8)) for now in within_step]

    assert causes.main_causes(seeds(0.6, 0.61, 0.62)) == ["outvoted"]
    assert causes.main_causes(seeds(0.3, 0.75, 0.78)) == ["outvoted", "stale head"]


def test_the_bars_of_the_causes_share_a_scale_and_one_can_be_negative():
    planted = Causes((0.8, 0.3), (0.8, 0.7), (0.8, 0.9))
    assert shown(causes.draw(planted), width=36) == [
        "outvoted       0.40    │━━━━━━━━━━━━",
        "stale head     0.20    │━━━━━━",
        "lost features -0.10 ━━━│",
        "A cause below 0 won some accuracy",
        "back.",
    ]


def planted(**changes):
    shutil.copytree(STORED, "run", dirs_exist_ok=True)
    run = Run(Path("run"))
    run.publish(replace(one_run.with_chance(run, run.scored()), **changes))
    return run


def test_a_summary_opens_with_the_causes_and_says_when_it_cannot_split_them():
    accuracies = {
        "accuracy": [[0.9, 0.0], [None, 0.8]],
        "within_step_accuracy": [[0.9, 0.3], [None, 0.8]],
    }
    report = one_run.run_report(planted(learner="finetune", **accuracies))
    assert causes.NOT_REFITTED in report.notes and "the expected collapse" in report.finding
    report = one_run.run_report(planted(refitted_accuracy=[[0.9, 0.8], [None, 0.9]], **accuracies))
    lines = shown(terminal.draw_report(report), width=200)
    assert "fell from 0.90 to 0.00, mainly because the head is stale" in lines[2]
    assert [line[:19] for line in lines[5:8]] == [
        "outvoted       0.30",
        "stale head     0.50",
        "lost features  0.10",
    ]
    assert causes.NOT_REFITTED not in report.notes


@pytest.mark.parametrize("first_step", [[0.9, 0.2], [0.05, 0.0]])
def test_only_a_fall_to_near_zero_is_a_collapse(first_step):
    results = replace(cilref.load(STORED), accuracy=[first_step, [None, 0.8]])
    assert "collapse" not in one_run.outcome(results)


@pytest.mark.parametrize(
    ("interval", "said"),
    [
        ([0.05, 0.3], "which is more than the 30%"),
        ([-0.01, 0.4], "which these probes cannot tell from the 30%"),
        ([-0.2, -0.1], "which is less than the 30%"),
        (None, "cannot tell whether they differ"),
    ],
)
def test_a_difference_from_chance_is_stated_only_if_its_interval_supports_it(interval, said):
    shares = {"preserve_share": [0.5], "chance_share": [0.3], "rounding": None}
    results = replace(cilref.load(STORED), beyond_chance_interval=interval and [interval], **shares)
    assert said in one_run.kept_sentence(results)


def test_a_chart_has_the_intervals_of_the_steps_that_it_shows():
    results = cilref.load(STORED)
    orders = results.probing.orders
    pairs = [replace(pair, forget_share_interval=[[0.5, 0.75]] * orders) for pair in results.pairs]
    results = replace(results, pairs=pairs, forget_interval=[[1, 3]] * orders)
    assert one_run.forgetting_chart(results, {}, (1, 2)).span("preserved", 1) == (0.25, 0.5)
    assert one_run.forgetting_chart(results, {}, None).span("preserved", 1) is None
    amounts = one_run.forgetting_chart(results, {}, None, "mean")
    assert amounts.span("forgotten", 1) == (1, 3)
    assert results.probing.variables_name in amounts.title


@pytest.mark.parametrize("steps", [10, 20])
def test_many_steps_of_accuracy_stay_readable_in_a_narrow_pane(steps):
    matrix = [[None] * k + [0.75] + [0.05] * (steps - k - 1) for k in range(steps)]
    scores = {"accuracy": matrix, "steps_done": steps, "fm": 0.7, "fm_within_step": -0.1}
    results = replace(cilref.load(STORED), **scores)
    text = " ".join(shown(terminal.Matrix(results), width=26))
    assert all(f"{k} 0.75→0.05" in text for k in range(1, steps))
    assert "fell by 0.70 (FM), and rose by 0.10 when only" in terminal.fm_sentence(results)


def test_a_run_on_regions_says_so_and_can_be_explained(cli, npz, no_plots):
    flags = "--size", 16, "--epochs", 1, "--probes", 1, "--split", "2+2", "--device", "cpu"
    printed = cli("train", "--data", npz, *flags, "--regions", 2, "--out", "run")
    assert "on 4 regions that cover the image" in printed
    assert "ABCD visible" in cli("explain", "run")


def test_a_finished_run_is_shown_without_torch():
    planted()
    code = (
        "import sys, pathlib; from cilref.reports import one_run, notebook; "
        "from cilref.runs.store import Run; run = Run(pathlib.Path(sys.argv[1])); "
        "assert 'Figure 2' in notebook.as_text(one_run.run_report(run)); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, Path("run").resolve()], cwd=ROOT, check=True)
