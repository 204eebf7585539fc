"""Folders that the code of every release wrote. tests/releases/make.py says how."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ROOT, results, snapshot

import cilref
from cilref.runs.store import Run

pytestmark = pytest.mark.usefixtures("no_plots")
RELEASES = ROOT / "tests/releases"
FOLDERS = sorted(file.parent.name for file in RELEASES.glob("*/config.json"))
made = SimpleNamespace(**runpy.run_path(str(RELEASES / "make.py")))


def copied(name, to="run"):
    shutil.copy(RELEASES / "mine.py", ".")
    return shutil.copytree(RELEASES / name, Path(to))


def assert_ends_as_its_release_did(name, folder):
    expected = json.loads((RELEASES / f"{name}.json").read_text())
    found = made.outcome(folder)
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-3)
    assert found["forget"] == pytest.approx(expected["forget"], rel=0.02)
    for row, expected_row in zip(found["accuracy"], expected["accuracy"], strict=True):
        assert row == pytest.approx(expected_row, abs=0.03)  # another CPU may tip one image


@pytest.mark.parametrize("name", FOLDERS)
def test_it_opens_whole_and_is_not_written_to(name, cli):
    before = snapshot(copied(name))
    found = json.loads(json.dumps(cilref.load("run").to_json()))
    stored = results("run")
    for key in stored.keys() - {"format", "finished", "probing", "pairs"}:
        assert found[key] == stored[key], key
    for pair, stored_pair in zip(found["pairs"], stored["pairs"], strict=True):
        assert stored_pair.items() <= pair.items()
    assert found["finished"] == name.endswith("finished")
    assert Run(Path("run")).status() == ("finished" if found["finished"] else "stopped")
    if found["steps_done"] > 1:
        compared = cli("compare", "run", "run", "--out", "out")
        assert f"{found['fm']:.2f}" in compared and "forgotten" in compared
        cli("explain", "run", "--out", "explained")
        (report,) = Path("explained").glob("*.json")
        assert json.loads(report.read_text("utf-8"))["blocks"]
    else:  # nothing can have been forgotten yet
        assert "step" in cli("explain", "run", "--out", "out", code=2)
    assert snapshot("run") == before


@pytest.mark.parametrize("name", made.STOPPED)
def test_a_stopped_run_resumes_to_what_its_release_gave(name, cli):
    first_step = (copied(name) / "step-1.pt").read_bytes()
    cli(*made.STOPPED[name].split(), "--out", "run")
    assert Path("run/step-1.pt").read_bytes() == first_step
    assert not Path("run/earlier-1").exists()
    assert_ends_as_its_release_did(name, "run")
    assert cilref.load("run").probing.classes_drawn_from is None  # it keeps its first classes
    assert "step 2/" not in cli(*made.STOPPED[name].split(), "--out", "run")


@pytest.mark.slow
def test_it_goes_on_as_it_began_after_a_second_stop(cli, monkeypatch):
    command = *made.STOPPED["0.3-stopped"].split(), "--out", copied("0.3-stopped")
    with monkeypatch.context() as patch:
        patch.setattr(Run, "log", made.log_until_step_2)
        cli(*command, code=130)
    cli(*command)
    assert_ends_as_its_release_did("0.3-stopped", "run")


@pytest.mark.parametrize(
    ("name", "setting", "then", "now"),
    [
        ("0.1-stopped", "head_decay", "plain", "matched"),
        ("0.2-stopped", "batchnorm", "keep", "clean"),
        ("0.3-stopped", "cross_entropy", "strictly new", "new"),
    ],
)
def test_no_other_run_inherits_its_defaults(name, setting, then, now, cli):
    old = copied(name, "runs/old")
    command = (
        *made.STOPPED[name].split(),
        "--seed",
        2,
        "--epochs",
        1,
        "--per-class",
        4,
        "--probes",
        1,
    )
    refusal = cli(*command, "--out", old, code=2)
    assert f"{setting.replace('_', ' ')}: {then} against {now}" in refusal
    cli(*command, "--out", "runs/new")
    new = cilref.load("runs/new")
    assert getattr(new.config, setting) == now and new.probing.classes_drawn_from is not None


@pytest.mark.parametrize("release", ["0.2", "0.3"])
def test_a_tracked_run_goes_on(release):
    copied(f"{release}-tracked")
    made.track("run", steps=3)
    made.track("unbroken", steps=3)
    found, unbroken = cilref.load("run"), cilref.load("unbroken")
    assert found.finished and not Path("run/earlier-1").exists()
    assert found.accuracy == unbroken.accuracy


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3"])
def test_a_finished_run_is_not_trained_again(release, cli):
    before = snapshot(copied(f"{release}-finished"))
    assert "step 1/" not in cli(*made.FINISHED.split(), "--out", "run")
    assert snapshot("run") == before


def test_the_oldest_folder_resumes(cli):
    """It is this command's folder, stopped after step 2."""
    weights = (copied("format-1") / "step-2.pt").read_bytes()
    before = results("run")
    flags = "--data shapes --learner memo --split 2+2+2 --size 16 --per-class 16 --epochs 2"
    printed = cli("train", *flags.split(), "--probes", 1, "--variables", 4, "--out", "run")
    after = cilref.load("run")
    assert "learned again" not in printed and Path("run/step-2.pt").read_bytes() == weights
    assert after.config.head_decay == "plain"
    assert after.finished and after.accuracy[0][:2] == before["accuracy"][0][:2]
