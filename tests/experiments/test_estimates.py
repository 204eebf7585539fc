"""Estimates against what real runs do."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import needs
from torch.utils.flop_counter import FlopCounterMode

from cilref.commands.options import LEARNERS, Options
from cilref.data.choosing import open_source
from cilref.experiments import estimates, runner
from cilref.networks import resnet
from cilref.runs import planning, progress
from cilref.training import Batches

CPU = torch.device("cpu")


def planned(data, **more):
    options = Options(data=str(data), size=16, split="5+2+1", epochs=1, probes=0, memory=35)
    options = replace(options, **more)
    return planning.plan(options, open_source(options), Path())


def usually_slow(*quick):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in LEARNERS]


@pytest.mark.parametrize("learner", usually_slow("joint", "foster", "dsal"))
def test_images_and_disk_are_those_of_the_run(learner, npz, monkeypatch):
    needs(learner)
    seen, batches = [], Batches.__iter__

    def counted(self):
        for x, y in batches(self):
            seen.append(len(x) if self.augmentation != "none" else 0)
            yield x, y

    monkeypatch.setattr(Batches, "__iter__", counted)
    runner.train(plan := planned(npz, learner=learner, backbone="resnet8"), CPU)
    assert sum(estimates.costs(plan).images) == sum(seen)
    stored = sum(file.stat().st_size for file in plan.run.folder.glob("*.pt"))
    assert estimates.disk(plan) == pytest.approx(stored, rel=0.25)


@pytest.mark.parametrize("more", [{}, {"learner": "der"}, {"penalty": (0.7, 1.0)}], ids=str)
def test_work_is_near_the_arithmetic_of_the_run(more, npz):
    with FlopCounterMode(display=False) as unit:
        resnet("resnet8w8")[0](torch.randn(2, 3, 16, 16)).sum().backward()
    expected = estimates.costs(plan := planned(npz, epochs=1, **more))
    with FlopCounterMode(display=False) as run:
        runner.train(plan, CPU)
    images = 2 * run.get_total_flops() / unit.get_total_flops()
    assert sum(expected.training) == pytest.approx(images, rel=0.25)


def test_time_left_leaves_out_learned_steps_and_writes_nothing(npz):
    plan = planned(npz, probes=1, variables=4)
    whole = estimates.seconds_left(plan, CPU)
    assert not plan.run.folder.exists()
    runner.train(replace(plan, probing=replace(plan.probing, probes=0)), CPU)
    assert 0 < estimates.seconds_left(plan, CPU) < whole
    assert estimates.seconds_left(planned(npz), CPU) == 0


def test_a_run_that_is_only_measured_counts_its_probes_alone(npz, monkeypatch):
    runner.train(planned(npz), CPU)
    monkeypatch.setattr(progress, "_REPORT_EVERY", 0)
    events = []
    runner.train(planned(npz, probes=1, variables=4), CPU, events.append)
    shares = sorted({event["rest"] for event in events if event["event"] == "progress"})
    assert shares == [i / 8 for i in range(8)]  # 2 + 3 + 3 pairs of a network and a probe


def test_a_resumed_run_shows_the_shares_of_an_unbroken_one(npz, monkeypatch):
    monkeypatch.setattr(progress, "_REPORT_EVERY", 0)
    plan, unbroken, resumed = planned(npz, epochs=3), [], []
    runner.train(plan, CPU, unbroken.append)
    plan.run.checkpoint(3).write_bytes(b"cut short")
    runner.train(plan, CPU, resumed.append)
    shares = [[e["done"] for e in events if "done" in e] for events in (unbroken, resumed)]
    assert 0.5 < shares[1][0] < 1
    assert shares[1] == pytest.approx(shares[0][-len(shares[1]) :], abs=2e-4)


def test_the_steps_from_a_damaged_checkpoint_on_are_work_again(npz):
    whole = estimates.costs(plan := planned(npz)).training
    runner.train(plan, CPU)
    assert estimates.work(plan) == 0
    plan.run.checkpoint(2).write_bytes(b"cut short")
    assert estimates.costs(plan).training == [0, *whole[1:]]


def test_low_orders_cost_their_299_passes_where_that_is_less(npz):
    deep, shallow = (
        [estimates.costs(planned(npz, probes=1, backbone=name, max_order=m)) for m in (None, 3)]
        for name in ("resnet18", "resnet8")
    )
    pairs = 2 + 3 + 3  # network 3 has no later step to be extended for
    assert deep[1].measuring == pytest.approx(pairs * 299 / 3, rel=0.15)
    assert deep[0].measuring > 4 * deep[1].measuring
    assert shallow[0].measuring == shallow[1].measuring


@pytest.mark.parametrize(
    ("backbone", "size"), [("resnet8", 16), ("resnet32", 16), ("resnet18", 96)]
)
def test_memory_grows_with_the_batch_by_what_the_backward_pass_keeps(backbone, size, npz):
    network, _ = resnet(backbone, size)

    def kept(batch):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            network(torch.randn(batch, 3, size, size))
        return sum(storages.values())

    def estimated(batch):
        return estimates.memory(planned(npz, backbone=backbone, size=size, batch_size=batch), CPU)

    assert 0.75 < (estimated(4) - estimated(2)) / (kept(4) - kept(2)) < 1.5


def test_a_batch_that_cannot_fit_is_refused_with_the_limit(train):
    assert "the limit for resnet8w8" in train("run", "--batch-size", 10**8, code=2)
    assert not Path("run").exists()
