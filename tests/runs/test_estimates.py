"""Estimates against what real runs do."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import needs

from cilref.config import LEARNERS, Options
from cilref.data.choosing import open_source
from cilref.runs import estimates, planning, rehearsal
from cilref.runs.journal import RunJournal
from cilref.runs.store import Run

CPU = torch.device("cpu")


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


@pytest.mark.parametrize(
    "learner", [n if n == "der" else pytest.param(n, marks=pytest.mark.slow) for n in LEARNERS]
)
def test_a_rehearsal_prices_the_work_and_writes_nothing(learner, npz):
    needs(learner)

    def seconds(epochs, probes=1):
        options = Options(data=str(npz), learner=learner, size=16, variables=4, batch_size=8)
        options = replace(options, epochs=epochs, probes=probes, split="2+2+2")
        return rehearsal.seconds(planning.plan(options, open_source(options), Path()), CPU)

    one, two, ten = map(seconds, (1, 2, 10))  # one rehearsal serves them all
    assert 0 < one < two and ten - one == pytest.approx(9 * (two - one))
    assert seconds(1, probes=0) > 0 and not [*Path().glob("*_seed*"), *Path().rglob("*.pt")]
