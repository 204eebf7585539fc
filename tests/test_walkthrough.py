"""The one-page program stands alone, and its plain loops give the package's numbers."""

import ast
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from conftest import write_folders
from torch import nn
from torch.testing import assert_close

import cilref
from cilref import forgetting, walkthrough
from cilref.commands.options import Options
from cilref.data.choosing import open_source
from cilref.networks import linear, resnet


def network(classes):
    backbone, features = resnet("resnet8w8")
    return nn.Sequential(backbone, linear(features, classes)).double().eval().requires_grad_(False)


def test_its_interactions_are_those_of_the_fast_path():
    model, (image, baseline) = network(3), torch.randn(2, 3, 32, 32).double()
    fast = cilref.extract_interactions(model, image, 2, walkthrough.PATCHES, baseline)
    assert_close(walkthrough.interactions(model, image, 2, baseline), fast)


def test_its_eq4_and_eq5_are_those_of_a_tracked_run():
    """A tracker's probes are all the test images here, and its baseline is given."""
    images, labels = torch.randn(6, 3, 32, 32), torch.arange(6)
    baseline = torch.randn(3, 32, 32)
    steps = list(zip(images.split(2), labels.split(2), strict=True))
    networks = [
        nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(192, 9), nn.ReLU(), nn.Linear(9, c))
        for c in (2, 4, 6)
    ]
    with cilref.Tracker("run", probes=2, patches=walkthrough.PATCHES, baseline=baseline) as tracker:
        for t, model in enumerate(networks, 1):
            results = tracker.add(model, (images[: 2 * t], labels[: 2 * t]))
    with torch.no_grad():
        forget, preserve = walkthrough.forgetting_by_order(networks, steps, baseline)
        accuracy = walkthrough.accuracies(networks, steps)
    assert forget.tolist() == pytest.approx(results.forget, abs=1e-3)
    assert preserve.tolist() == pytest.approx(results.preserve, abs=1e-3)
    assert accuracy.tolist() == [[value or 0 for value in row] for row in results.accuracy]


def test_its_eq11_is_the_packages():
    accuracy = torch.rand(4, 4)
    expected = float(forgetting.forgetting_measure(accuracy))
    assert walkthrough.forgetting_measure(accuracy) == pytest.approx(expected)


def test_it_learns_forgets_and_compares_itself_with_the_paper(capsys, monkeypatch):
    write_folders(Path("d"), each=12)
    monkeypatch.setattr(walkthrough, "PROBES", 1)
    walkthrough.main(open_source(Options(data="d")))
    printed = capsys.readouterr().out
    rows = re.findall(r"^(baseline|\w+-order) +(\S+) +(\S+) +(\S+)", printed, re.M)
    fm = {name: float(fm) for name, _, _, fm in rows}
    assert len(set(fm)) == 3 and float(rows[0][1]) > 0.9 and fm["baseline"] > 0.5
    assert ("In this run it is," in printed) == (fm["high-order"] > fm["low-order"])
    forget = [float(value) for value in re.findall(r"^ +\d+  (\S+)", printed, re.M)]
    assert f"most at order {forget.index(max(forget)) + 1}." in printed


def test_it_imports_none_of_the_machinery():
    nodes = ast.walk(ast.parse(Path(walkthrough.__file__).read_text("utf-8")))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert not [name for name in imported if re.search("training|learners|enumeration|runs", name)]


def test_data_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["walkthrough", "nowhere"])
    with pytest.raises(SystemExit, match="nowhere"):
        runpy.run_path(walkthrough.__file__, run_name="__main__")
