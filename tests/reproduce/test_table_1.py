"""Table 1 and its sentence, from runs whose accuracies are planted."""

import csv
import re
import shlex
from pathlib import Path

import pytest
from conftest import ROOT
from rich.console import Console

from cilref.commands import grammar
from cilref.commands.options import Options
from cilref.config import PENALTIES
from cilref.data.choosing import open_source
from cilref.reports import latex
from cilref.reports.terminal import draw_report
from cilref.reproduce import summaries, targets
from cilref.runs import planning
from cilref.runs.results import Results
from cilref.runs.settings import SavedSettings
from cilref.runs.store import find_runs

SPLITS = ["b0-5", "b0-10", "b0-20", "b50-5", "b50-10"]
KINDS = {None: 0, PENALTIES["low"]: 1, PENALTIES["high"]: 2}


def planned(seeds=1, **options):
    request = targets.Request("table 1", Options(data="shapes", **options), seeds)
    return request, targets.runs_of(request, Path("runs"))[0]


def plant(plans, learned, final=0.0, entropy=0.987):
    """Each step is learned to learned(plan)[0, 1 or 2, by the model], and then falls to `final`."""
    for plan in plans:
        config, steps = plan.config, range(len(plan.config.steps))
        best = learned(plan)[KINDS[config.penalty]]
        matrix = [[None if i < k else best if i == k else final for i in steps] for k in steps]
        about = {"data": "shapes", "scale": "demo", "learner": "finetune", "finished": True}
        about |= {"classes": config.classes, "steps": config.steps, "steps_done": len(steps)}
        scores = {"accuracy": matrix, "fm": best - final}
        scores["penalty_entropy"] = entropy if config.penalty else None
        plan.run.save(SavedSettings(config, plan.probing, plan.options, ""))
        plan.run.publish(Results(config=config, probing=plan.probing, **about, **scores))
        plan.run.log("finished")


def lines(report):
    console = Console(width=80, record=True)
    console.print(draw_report(report))
    return console.export_text().splitlines()


def test_the_demo_has_all_five_columns_and_measures_nothing_unless_asked():
    _, plans = planned()
    assert [plan.options.split for plan in plans[::3]] == SPLITS
    assert [plan.config.steps[:2] for plan in plans[6::6]] == [(5, 5), (50, 5)]
    assert {plan.probing.probes for plan in plans} == {0}
    _, plans = planned(probes=2, epochs=1, classes=60)
    assert {(p.probing.probes, p.config.epochs, len(p.config.classes)) for p in plans} == {
        (2, 1, 60)
    }


def test_the_sentence_counts_the_columns_and_says_when_fm_is_only_learning():
    request, plans = planned()
    plant(plans, lambda plan: (0.5, 0.6, 0.7) if "b0" in plan.options.split else (0.5, 0.6, 0.6))
    report = summaries.report(request, plans, [])
    assert report.blocks[0].columns[2:] == SPLITS
    assert report.blocks[0].texts()[1:5] == [
        ["ours, resnet8w8", "ΔFM_high", "0.20", "0.20", "0.20", "0.10", "0.10"],
        ["ours, resnet8w8", "ceiling", *["0.50"] * 5],
        ["paper, resnet18", "ΔFM_low", "0.08", "0.08", "0.06", "0.02", "0.16"],
        ["paper, resnet18", "ΔFM_high", "0.22", "0.21", "0.24", "0.23", "0.31"],
    ]
    assert report.blocks[1].texts() == [
        ["finetune", "no penalty", "0.50", "0.00", "0.50"],
        ["finetune low-order", "yes (0.98)", "0.60", "0.00", "0.60"],
        ["finetune high-order", "yes (0.98)", "0.66", "0.00", "0.66"],
    ]
    *_, finding, _, command = report.notes
    assert "in 3 of 5 columns, but one seed cannot tell" in finding
    assert "In every column" in finding and "FM is at its limit" in finding
    assert command == "  cilref reproduce --table 2 --data shapes"
    assert len(lines(report)) < 40

    def said():
        return " ".join(summaries.report(request, plans, []).notes)

    plant(plans[:3], lambda plan: (0.5, 0.601, 0.603), entropy=0.9499)  # both print as 0.10
    assert "in 2 of 5 columns" in said()
    assert summaries.report(request, plans, []).blocks[1].rows[1][1] == "in 4 of 5 (0.94)"
    plant(plans[:3], lambda plan: (0.5, 0.6, 0.7), final=0.2)
    assert "In 4 of them" in said()
    plant(plans, lambda plan: (0.5, 0.6, 0.7), final=0.2)
    assert "limit" not in said() and "Table 2" not in said()


def test_seeds_give_intervals_that_fit_80_columns():
    request, plans = planned(seeds=2)
    high = {"b0-5": (0.8, 0.801), "b0-10": (0.3, 0.301)}  # and the others are noise
    plant(plans, lambda p: (0.5, 0.6, high.get(p.options.split, (0.3, 0.7))[p.config.seed - 1]))
    report = summaries.report(request, plans, [])
    assert "in 1 of 5 columns; the seeds' 95% interval confirms it in 1 and" in report.notes[-3]
    row = next(i for i, line in enumerate(lines(report)) if "ΔFM_high" in line)
    assert [line.split()[-5:] for line in lines(report)[row : row + 2]] == [
        ["0.30", "-0.20", "0.00", "0.00", "0.00"],
        ["±0.01", "±0.01", "±2.54", "±2.54", "±2.54"],
    ]
    plant(plans, lambda p: (0.5, 0.6, (0.6, 0.7)[p.config.seed - 1]))
    finding = summaries.report(request, plans, []).notes[-3]
    assert "in 5 of 5 columns, but in no column can the seeds tell" in finding


def test_the_table_fills_in_and_a_failed_runs_cell_stays_empty_in_every_export():
    request, plans = planned()

    def cells():
        return [row[2:] for row in summaries.so_far(request, plans).blocks[0].texts()[:2]]

    assert cells() == [["–"] * 5] * 2
    plant(plans[:4], lambda plan: (0.5, 0.6, 0.7))
    assert cells() == [["0.10", *"––––"], ["0.20", *"––––"]]
    plant(plans[4:], lambda plan: (0.5, 0.6, 0.7))
    plans[2].run.log("failed", cause="training diverged")  # its results.json is still there
    assert cells()[1] == ["–", *["0.20"] * 4]
    report = summaries.report(request, plans, [])
    assert "4 of 4 columns" in report.notes[-3] and "diverged" in report.notes[1]
    assert r"high & -- & 0.20" in latex.tabular(report.blocks[0])
    with report.save(Path())[1].open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if "b0-5" in row["block"] + row["column"]]
    failed = [r for r in rows if re.search("ours.*high|high-order", r["row"])]
    assert {row["value"] for row in failed if row["column"] != "ceiling"} == {""}


def test_other_settings_name_another_report():
    asked = [{}, {"epochs": 1}, {"seeds": 2}, {"probes": 1}, {"device": "cpu"}]
    reports = [targets.heading(*planned(**options)) for options in asked]
    assert len({report.stem for report in reports}) == 4 and reports[0].stem == reports[-1].stem
    assert "--epochs 1" in reports[1].context


def plans_of(command, out):
    arguments = grammar.parser().parse_args(shlex.split(command)[2:])
    if arguments.command == "reproduce":
        return targets.runs_of(grammar.request(arguments), out)[0]
    return [planning.plan(options := grammar.options(arguments), open_source(options), out)]


@pytest.mark.slow
def test_the_results_pages_commands_repeat_its_recorded_runs():
    page = (ROOT / "docs/results.md").read_text("utf-8")
    commands = re.findall(r"^python run\.py .*", page, re.M)
    (table_2,) = [line for line in commands if "--table 2" in line]
    commands += [f"{table_2} --batchnorm update --alpha {alpha}" for alpha in (1, 0)]
    commands += [f"{commands[8]} --epochs {epochs}" for epochs in (20, 200)]
    names = {plan.run.folder.name for line in commands for plan in plans_of(line, Path("runs"))}
    recorded = {run.folder.name for run in find_runs(ROOT / "docs/evidence")}
    assert recorded and recorded <= names


def test_the_recorded_baselines_learn_and_then_collapse():
    recorded = [run.scored() for run in find_runs(ROOT / "docs/evidence/table1")]
    baselines = [results for results in recorded if not results.config.penalty]
    assert len(baselines) == 5 * 3
    for results in baselines:
        within = [row[k] for k, row in enumerate(results.within_step_accuracy)]
        assert results.just_learned == pytest.approx(sum(within) / len(within), abs=0.1)
        assert max(row[-1] for row in results.accuracy[:-1]) < 0.1


@pytest.mark.parametrize(("table", "models"), [("table1", 3), ("table2", 6)])
def test_each_of_five_splits_or_learners_has_all_its_models_on_three_seeds(table, models):
    configs = [run.saved().config for run in find_runs(ROOT / "docs/evidence" / table)]
    kinds = {(c.learner, c.steps, c.penalty, c.batchnorm, c.alpha, c.seed) for c in configs}
    assert len(kinds) == len(configs) == 5 * models * 3


@pytest.mark.parametrize("table", ["table1", "table2"])
def test_every_recorded_clean_penalty_took_hold(table):
    recorded = [run.scored() for run in find_runs(ROOT / "docs/evidence" / table)]
    clean = [r for r in recorded if r.config.penalty and r.config.batchnorm == "clean"]
    assert clean and min(results.penalty_entropy for results in clean) >= 0.95
