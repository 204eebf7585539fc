"""The intervals of one run, against the value of all its test images."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cilref
from cilref.evaluation import normalised_interactions, parts_by_order
from cilref.measuring import readings
from cilref.measuring.resampling import Resampling, intervals
from cilref.runs.results import Intervals
from cilref.runs.store import Run

pytestmark = pytest.mark.filterwarnings("ignore:.*near chance")


def population(images):
    """Outputs of two related networks, on images of which a few have far stronger interactions."""
    size = (0.6 * torch.randn(images, 1)).exp().double()
    before = size * torch.randn(images, 8)
    after = 0.7 * before + size * torch.randn(images, 8)
    return cilref.interactions.subset_sums(before), cilref.interactions.subset_sums(after)


def of_each_probe(before, after):
    return parts_by_order(normalised_interactions(before), normalised_interactions(after))


def resampled(before, after):
    resampling = Resampling(before[:, [0, -1]], after[:, [0, -1]], seed=1)
    resampling.add(normalised_interactions(before), normalised_interactions(after))
    return resampling.means(of_each_probe(before, after))


def test_they_cover_the_value_of_all_images_about_19_times_in_20():
    before, after = population(150 * 40)
    forget, preserve, chance = of_each_probe(before, after).mean(dim=0)
    whole = forget + preserve
    truth = torch.stack([forget, preserve, forget / whole, (preserve - chance) / whole]).numpy()
    covered = []
    for probes in zip(before.split(40), after.split(40), strict=True):
        found = intervals(of_each_probe(*probes).mean(dim=0), resampled(*probes), 40)
        low, high = np.moveaxis(list(vars(found).values()), -1, 0)
        covered.append((low <= truth) & (truth <= high))
    for coverage in np.mean(covered, axis=(0, 2)):
        assert 0.9 < coverage < 0.98


def test_a_resample_is_eq_4_on_its_own_probes_with_its_own_normalisers():
    before, after = population(50)
    counts = np.random.RandomState(1).multinomial(50, [1 / 50] * 50, 20)
    for found, times in zip(resampled(before, after), counts, strict=False):
        drawn = np.repeat(np.arange(50), times)
        expected = of_each_probe(before[drawn], after[drawn]).mean(dim=0)
        assert found.numpy() == pytest.approx(expected.numpy(), rel=0.03)


def track(out, probes, steps=range(3), model=None):
    x = torch.randn(60, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    y = torch.arange(60) % 6
    with cilref.Tracker(out, probes, variables=3, name="mine") as tracker:
        for t in steps:
            torch.manual_seed(t)
            layers = nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 6)
            tracker.add(model or nn.Sequential(*layers), (x[y < 2 * t + 2], y[y < 2 * t + 2]))
    return cilref.load(out)


def test_a_run_has_them_however_it_came_about():
    results = track("run", 10)
    for part in (results, *results.later_pairs.values()):
        for name in ("forget", "preserve", "forget_share"):
            low, high = np.transpose(getattr(part, f"{name}_interval"))
            assert (low > 0).all() and (low < getattr(part, name)).all()
            assert (high > getattr(part, name)).all()
    track("in two goes", 10, range(2))
    assert track("in two goes", 10, [2]) == results

    stored = json.loads(Path("run/results.json").read_text())
    for part in (stored, *stored["pairs"]):
        for name in vars(Intervals()):
            part.pop(name, None)
    Path("run/results.json").write_text(json.dumps(stored))
    assert cilref.load("run").forget_interval is None
    assert readings.completed(Run(Path("run")), cilref.load("run")) == results


def test_too_few_probes_give_none():
    results = track("run", 9, range(2))
    assert results.forget and results.forget_interval is results.pairs[1].forget_interval is None


def test_a_network_that_cannot_forget_has_an_interval_at_zero():
    before, _ = population(20)
    found = intervals(of_each_probe(before, before).mean(dim=0), resampled(before, before), 20)
    assert np.max(found.forget_interval) < 1e-6 and np.max(found.forget_share_interval) < 1e-6
