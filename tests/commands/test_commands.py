"""The command line itself: help, dry runs and `bench`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ROOT, SMALL, blocks, results

from cilref.commands import grammar, shell
from cilref.commands.options import Options
from cilref.tui.app import CilrefApp


def test_the_paper_scale_dry_run_lists_30_runs_and_writes_nothing(cli, monkeypatch):
    monkeypatch.setattr("cilref.experiments.estimates.seconds_left", lambda *_: 600)
    monkeypatch.setattr("cilref.commands.capacity.cores", lambda: 2)
    words = "--table", 1, "--scale", "paper", "--device", "cpu", "--jobs", 3
    printed = cli("reproduce", *words, "--dry-run")
    assert printed.count("resnet34") == 15 and "GB of disk" in printed
    assert "30 runs, 3 at a time on cpu. What is missing takes about 2.5 h" in printed
    assert not list(Path().iterdir())


def test_joint_is_offered_and_costs_more_than_finetuning(cli, capsys, npz, monkeypatch):
    for command in ("train", "reproduce"):
        with pytest.raises(SystemExit):
            cli(command, "--help")
        assert "joint" in capsys.readouterr().out
    monkeypatch.setattr("cilref.experiments.timing.seconds_an_image", lambda *_: 0.1)
    flags = "--data", npz, *SMALL, "--probes", 1, "--split", "2+2+2+2", "--dry-run"
    printed = cli("reproduce", "--figure", 2, "--learner", "finetune", "joint", *flags)
    seconds = dict(re.findall(r"(finetune|joint) .* (\d+) s ", printed))
    # Joint training sees the 24 images of a step 0 + 1 + 2 + 3 more times, at 0.1 s each.
    assert int(seconds["joint"]) - int(seconds["finetune"]) == pytest.approx(14.4, abs=1)


@pytest.mark.slow
def test_only_the_second_study_loads_its_folder(npz):
    flags = f"--data {npz.name} {' '.join(SMALL)} --split 2+2 --probes 1"
    commands = [
        f"train {flags} --out run",
        f"reproduce --figure 2 {flags} --dry-run",
        f"reproduce --figure 2 {flags}",
        "explain run",
        "compare run run",
        "",  # the help
    ]
    shutil.copy(npz, ".")
    Path("script.py").write_text(f"""
import importlib, pkgutil, sys
sys.path.insert(0, {str(ROOT)!r})
sys.modules["matplotlib"] = None  # plots would take longer than all the rest
import cilref
from cilref.cli import main

for command in {commands}:
    assert main(command.split()) == 0
for folder in ("commands", "own_models", "tui"):  # those of the other commands
    for module in pkgutil.iter_modules([f"{{cilref.__path__[0]}}/{{folder}}"]):
        importlib.import_module(f"cilref.{{folder}}.{{module.name}}")
assert "cilref.factors" not in sys.modules
assert main("train {flags} --learner bsil --out study".split()) == 0
assert "cilref.factors" in sys.modules
""")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_help_and_the_ui_import_neither_torch_nor_the_second_study():
    code = "import sys, cilref.cli, cilref.tui.app; cilref.cli.main([])"
    code += "; sys.exit('torch' in sys.modules or 'cilref.factors' in sys.modules)"
    assert (
        b"reproduce"
        in subprocess.run(
            [sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True
        ).stdout
    )


@pytest.mark.slow
def test_bench_runs_a_named_row(cli):
    assert "no row 'nope'" in cli("bench", "--only", "nope", code=2)
    cli("bench", "--only", "resnet8-padded", "--out", ".")
    [(name, *_, plain_error, our_error)] = blocks("bench", ".")[0]["rows"]
    assert name == "resnet8-padded" and 0 < our_error < 4 * plain_error


@pytest.mark.parametrize(("flags", "size"), [([], 224), (["--size", "32"], 32), (["--size=9"], 9)])
def test_an_explicit_flag_is_not_taken_for_its_default(flags, size):
    arguments = grammar.parser().parse_args(["reproduce", "--figure", "3", "--data", "d", *flags])
    assert grammar.request(arguments).options.size == size


@pytest.mark.parametrize("command", [["train"], ["reproduce", "--figure", "4"]])
def test_every_run_can_have_a_start_and_a_highest_order(command):
    arguments = grammar.parser().parse_args([*command, "--init", "a/b", "--max-order", "3"])
    assert grammar.options(arguments) == Options(init="a/b", max_order=3)


def test_a_run_says_what_it_leaves_out_and_then_where_it_runs(train):
    lines = train("run", "--per-class", 4, "--probes", 0).splitlines()
    assert "32 of" in lines[1] and "96 training images" in lines[1] and "--per-class 12" in lines[1]
    assert "--no-flip" in lines[2] and lines[3].endswith("steps of 5+2+1 classes, on cpu")
    learned = [row[k] for k, row in enumerate(results("run")["accuracy"])]
    for t, (line, accuracy) in enumerate(zip(lines[4:7], learned, strict=True), 1):
        assert line.startswith(f"  step {t}/3: just-learned accuracy {accuracy:.2f}")


def test_an_error_cannot_command_the_terminal(cli):
    printed = cli("train", "--data", "a\x1b[2J", code=2)
    assert "\x1b" not in printed and r"a\x1b[2J" in printed


def test_jobs_is_a_count_of_runs(cli):
    assert "1 to 1000" in cli("reproduce", "--table", 1, "--jobs", 0, code=2)
    pytest.importorskip("statsmodels")
    words = "factors", "--csv", "a.csv", "--response", "y", "--factors", "x", "--jobs", 2
    assert "--jobs is for running the study" in cli(*words, code=2)


@pytest.mark.parametrize("place", ["terminal", "no input", "no output", "cell", "cell's shell"])
def test_the_ui_needs_a_terminal(place, cli, monkeypatch):
    opened = []
    monkeypatch.setattr(CilrefApp, "run", lambda app: opened.append(app))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: place != "no input"))
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: place != "no output")
    monkeypatch.setattr("rich.console._is_jupyter", lambda: place == "cell")
    monkeypatch.delenv("JPY_PARENT_PID", raising=False)
    if place == "cell's shell":
        monkeypatch.setenv("JPY_PARENT_PID", str(os.getpid()))
    printed = cli("tui", code=0 if place == "terminal" else 2)
    assert bool(opened) == (place == "terminal")
    if not opened:
        (line,) = printed.splitlines()
        assert ("Jupyter" if "cell" in place else "no terminal") in line and "cilref train" in line


@pytest.fixture
def windows(monkeypatch):
    pretended = SimpleNamespace(platform="win32", argv=["cilref"], executable="python.exe")
    monkeypatch.setattr(shell, "sys", pretended)


@pytest.mark.parametrize("word", [r"C:\a\b", r"C:\my data", "C:\\my data\\", "", "é's 1", "6+2"])
def test_on_windows_a_command_is_quoted_as_python_quotes_it(word, windows):
    assert shell.command(["train", word]) == subprocess.list2cmdline(["cilref", "train", word])


def test_on_windows_what_a_shell_would_act_on_is_quoted(windows):
    assert shell.command(["R&D\\", "a(1),b", 'a\\"b']) == r'cilref "R&D\\" "a(1),b" "a\\""b"'
