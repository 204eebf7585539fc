"""The other readings, against plain loops over a run's saved outputs."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, snapshot

import cilref
from cilref.interactions import harsanyi_literal
from cilref.measuring import readings
from cilref.runs.outputs import SavedOutputs
from cilref.runs.store import Run

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def tracked(tmp_path):
    """Three steps of a model that is half right, and each probe's class under its own network."""
    y = torch.arange(120) % 6
    x, models = torch.randn(6, 3, 8, 8)[y] + torch.randn(120, 3, 8, 8), []
    with cilref.Tracker(tmp_path / "run", probes=18, variables=3) as tracker:
        for t in range(3):
            layers = torch.nn.Linear(192, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2 * t + 2)
            models.append(torch.nn.Sequential(torch.nn.Flatten(), *layers))
            tracker.add(models[-1], (x[y // 2 == t], y[y // 2 == t]))
    return Run(tmp_path / "run"), models


def test_every_reading_equals_its_definition(tracked):
    run, models = tracked
    results = readings.completed(run, run.scored())
    store = SavedOutputs.of(run, results.probing)

    @cache
    def scale(ruling, k, t):
        steps = {"step": [k], "seen": range(1, t + 1), "newest": [t]}[ruling]
        values = [store.values(step, i, t) for step in steps for i in range(18)]
        return np.mean([abs(f[-1] - f[0]) for f in values])

    @cache
    def correct(k, i):
        probe = store.probe(k, i)
        return models[k - 1](torch.tensor(probe["input"])[None]).argmax() == int(probe["label"])

    def pair(k, t, normaliser, probes, interactions):
        rows = []
        for i in (i for i in range(18) if probes == "all" or correct(k, i)):
            a, b = (
                harsanyi_literal(store.values(k, i, s)).numpy() / scale(normaliser, k, s)
                for s in (k, t)
            )
            if interactions == "salient":
                a = a * (abs(a) >= 0.05 * abs(a[1:]).max())
            shared = np.minimum(abs(a), abs(b))
            parts = np.array([abs(a) - shared * (a * b > 0), shared * (a * b > 0), shared / 2])
            rows.append([parts[:, S].mean(1) for S in ([1, 2, 4], [3, 5, 6], [7])])
        return np.mean(rows, 0).T

    assert 0 < sum(correct(2, i) for i in range(18)) < 18 and len(results.readings) == 12
    for reading in results.readings:
        each = {kt: pair(*kt, **reading.choices) for kt in ((1, 2), (1, 3), (2, 3))}
        expected = (each[1, 2] + (each[1, 3] + each[2, 3]) / 2) / 2
        found = np.array([reading.forget, reading.preserve, reading.chance])
        assert found == pytest.approx(expected), reading.choices
    assert results.chance == pytest.approx(results.readings[0].chance)


def test_a_run_saves_its_readings_and_ours_comes_first(train):
    train("run")
    results = cilref.load("run")
    for name in ("forget", "preserve", "chance", "learned"):
        assert getattr(results.readings[0], name) == pytest.approx(getattr(results, name))


def test_an_old_folder_gets_them_from_its_outputs_and_is_not_written():
    run = Run(shutil.copytree(ROOT / "tests/releases/format-1", Path.cwd() / "old"))
    before, old = snapshot("old"), run.scored()
    results = readings.completed(run, old)
    assert old.chance is None and len(results.readings) == 12 and snapshot("old") == before
    assert results.forget == pytest.approx(old.forget)
    assert results.chance == pytest.approx(results.readings[0].chance)
    shutil.rmtree(next(run.folder.glob("probes-*")))
    assert readings.completed(run, old) == old
