"""The recipes of docs/library.md do what the page says."""

import copy
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from torch import nn

import cilref

pytestmark = pytest.mark.filterwarnings("ignore:.*near chance")


def recipe(words):
    """The names that the page's code with these words defines."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text("utf-8"), re.S)
    names = {"cilref": cilref, "torch": torch}
    exec(next(code for code in blocks if words in code), names)
    return names


def test_the_class_the_image_and_the_region_that_were_forgotten_are_found():
    """The later network ignores the top right quadrant, which is bright in one image of class 1."""
    y = torch.arange(12) % 3
    x = 1 + 0.01 * torch.rand(12, 1, 8, 8)
    x[4, :, :4, 4:] = 3

    def network(weights):
        return lambda x: F.avg_pool2d(x, 4).flatten(1) @ torch.tensor(weights)

    with cilref.Tracker("runs/mine", regions=2, baseline=0) as tracker:
        tracker.add(network([[0.0, 1]] * 4), (x[y < 2], y[y < 2]))
        tracker.add(network([[0.0, 1, 0], [0, 0, 0], [0, 1, 0], [0, 1, 0]]), (x, y))
    found = recipe("most_forgotten")
    assert found["by_class"][1] > found["by_class"][0]
    assert found["most_forgotten"][0] == 3  # image 4 is step 1's fourth
    assert (found["where"][:4, 4:] == found["where"].max()).all()
    assert np.sum(found["where"] == found["where"].max()) == 16


def test_training_with_the_loss_keeps_interactions():
    forgotten = recipe("def forgotten")["forgotten"]
    previous = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 3))
    old, new = torch.randn(2, 1, 8, 8)
    baseline = torch.zeros_like(old)
    new = old + 0.5 * new

    def effects(model):
        return cilref.extract_interactions(model, old, 0, cilref.splits.regions(2))[1:]

    def lost_after_training(weight):
        model = copy.deepcopy(previous)
        optimiser = torch.optim.SGD(model.parameters(), 0.02)
        for _ in range(60):
            loss = F.cross_entropy(model(new[None]), torch.tensor([2]))
            optimiser.zero_grad()
            (loss + weight * forgotten(model, previous, old, 0, baseline)).backward()
            optimiser.step()
        assert model(new[None]).argmax() == 2
        lost, _ = cilref.forgetting.forgotten_and_preserved(effects(previous), effects(model))
        return lost.sum()

    assert lost_after_training(10) < lost_after_training(0) / 3
