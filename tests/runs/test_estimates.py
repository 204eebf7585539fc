"""Estimates against what real runs do."""

from pathlib import Path

import pytest
from conftest import needs

from cilref.config import LEARNERS
from cilref.data.choosing import open_source
from cilref.runs import estimates, planning
from cilref.runs.journal import RunJournal
from cilref.runs.store import Run


@pytest.mark.parametrize("learner", LEARNERS)
def test_images_and_disk(learner, train, monkeypatch):
    needs(learner)
    seen = []
    monkeypatch.setattr(
        RunJournal, "batch", lambda self, epoch, epochs, images: seen.append(images)
    )
    train("run", "--learner", learner, "--backbone", "resnet8", "--memory", 35, "--probes", 0)
    options = Run(Path("run")).saved().options
    plan = planning.plan(options, open_source(options), Path())
    assert sum(estimates.costs(plan).images) == sum(seen)
    stored = sum(file.stat().st_size for file in Path("run").glob("*.pt"))
    assert estimates.disk(plan) == pytest.approx(stored, rel=0.25)
