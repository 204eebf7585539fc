"""The command line itself: help, dry runs and `bench`."""

import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, blocks

from cilref.commands import grammar


def test_the_paper_scale_dry_run_lists_30_runs_and_writes_nothing(cli, monkeypatch):
    monkeypatch.setattr("cilref.commands.dry_run._pace", lambda *_: 0.001)
    printed = cli("reproduce", "--table", 1, "--scale", "paper", "--dry-run")
    assert "30 runs" in printed and printed.count("resnet34") == 15 and "GB of disk" in printed
    assert not list(Path().iterdir())


def test_help_and_the_ui_import_no_torch():
    code = "import sys, cilref.cli, cilref.tui.app; cilref.cli.main([])"
    code += "; sys.exit('torch' in sys.modules)"
    assert (
        b"reproduce"
        in subprocess.run(
            [sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True
        ).stdout
    )


@pytest.mark.slow
def test_bench_runs_a_named_row(cli):
    assert "no row 'nope'" in cli("bench", "--only", "nope", code=2)
    cli("bench", "--only", "resnet8-n8", "--out", ".")
    assert blocks("bench", ".")[0]["rows"][0][0] == "resnet8, n = 8"


@pytest.mark.parametrize(("flags", "size"), [([], 224), (["--size", "32"], 32), (["--size=9"], 9)])
def test_an_explicit_flag_is_not_taken_for_its_default(flags, size):
    arguments = grammar.parser().parse_args(["reproduce", "--figure", "3", "--data", "d", *flags])
    assert grammar.request(arguments).options.size == size


def test_the_second_studys_flags_have_their_own_heading(capsys):
    with pytest.raises(SystemExit):
        grammar.parser().parse_args(["train", "--help"])
    paper, study = capsys.readouterr().out.partition("options:")[2].split("the second study")
    for flag in ("--init ", "--init-epochs", "--pseudo-count", "--donor"):
        assert flag in study and flag not in paper
