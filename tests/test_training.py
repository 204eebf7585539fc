"""The loops over steps and over epochs."""

import copy
from pathlib import Path

import pytest
import torch
from learner_bench import Bench, same

from cilref.config import Config, Options
from cilref.data.arrays import Arrays
from cilref.data.choosing import open_source
from cilref.data.tensors import in_memory
from cilref.learners import Learner
from cilref.networks import resnet
from cilref.runs import planning
from cilref.training import Schedule, _rate, fit, learn_steps


def test_schedules_and_the_best_epoch(npz):
    b = Bench("finetune", npz)
    paper = planning.plan(Options("shapes", "paper"), open_source(Options("shapes")), Path()).config
    assert [_rate(Schedule(80, (40, 70)), paper, e) for e in (39, 40, 70)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )
    assert [_rate(Schedule(10), paper, e) for e in (0, 5)] == pytest.approx([0.1, 0.05])
    states, scores = [], iter([1, 5, 2])
    b.step.config = paper
    fit(
        b.learner,
        b.learner.loss,
        b.step.batches(),
        Schedule(3),
        score=lambda: states.append(copy.deepcopy(b.learner)) or next(scores),
    )
    assert same(b.learner, states[1]) and not same(b.learner, states[2])


def test_the_loop_over_steps_grows_learns_and_remembers_with_no_file(npz):
    class Noting(Learner):
        keeps_exemplars = True

        def learn(self, step):
            seen.append((step.index, self.network.classes, step.counts.tolist()))
            assert step.previous is None or step.previous.classes == step.old

        def remember(self):
            raise AssertionError("a method of the user's own is no hook")

    config = Config("", (), (3, 1), "", "resnet8w8", 8, per_class=5, memory=6)
    data, seen = in_memory(Arrays(npz), "0123", 16, torch.device("cpu")), []
    networks = learn_steps(Noting(config, *resnet(config.backbone)), config, data)
    assert [network.classes for network in networks] == [3, 4]
    assert seen == [(1, 3, [5, 5, 5]), (2, 4, [2, 2, 2, 5])]
    assert not list(Path().iterdir())
