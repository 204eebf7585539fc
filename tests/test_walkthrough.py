"""The one-page program prints the numbers of the real command."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, blocks, write_folders

from cilref import walkthrough
from cilref.data.folders import Folder


def check(printed):
    """Against the Table 1 that is saved under runs/, to the digits that are printed."""
    table, accuracies, _, bars, _ = blocks("table-1")
    found = re.findall(r"^ +\d+  (\S+) █* +(\S+)", printed, re.M)
    expected = np.multiply([*bars["series"].values()], bars["whole"]).T  # saved as shares
    assert len(found) == 12
    for pair, numbers in zip(found, expected, strict=True):
        assert [*map(float, pair)] == pytest.approx(numbers, abs=2e-5)
    rows = re.findall(r"^(?:baseline|\w+-order) +(\S+) +(\S+) *(\S*)", printed, re.M)
    assert [row[:2] for row in rows] == [(f"{r[1]:.3f}", f"{r[4]:.3f}") for r in accuracies["rows"]]
    assert [row[2] for row in rows[1:]] == [f"{row[-1]:+.3f}" for row in table["rows"][:2]]
    assert f"cannot pass {table['rows'][2][-1]:.3f}" in printed


def test_its_numbers_are_those_of_reproduce(cli, capsys, monkeypatch):
    write_folders(Path("d"), [f"class {i}" for i in range(7)], each=12)
    for name, value in {"CLASSES": 6, "IMAGES_PER_CLASS": 10, "EPOCHS": 3, "PROBES": 3}.items():
        monkeypatch.setattr(walkthrough, name, value)
    walkthrough.main(Folder(Path("d")))
    printed = capsys.readouterr().out
    flags = "--data d --classes 6 --split b0-3 --per-class 10 --epochs 3 --probes 3 --device cpu"
    cli("reproduce", "--table", 1, *flags.split())
    check(printed)


def program(*words):
    command = [sys.executable, "-m", "cilref.walkthrough", *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")


@pytest.mark.slow
def test_as_it_is_shipped(cli):
    flags = re.search(r"`run.py (.*)`", walkthrough.__doc__)[1].split()
    cli(*flags, "--data", "shapes", "--device", "cpu")
    check(program().stdout)


def test_a_folder_that_is_not_there_is_named():
    done = program("nowhere")
    assert done.returncode == 1 and "nowhere" in done.stderr and "Traceback" not in done.stderr
