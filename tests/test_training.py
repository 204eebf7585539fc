"""The loops over steps and over epochs."""

import copy
import math
from pathlib import Path

import pytest
import torch
from learner_bench import Bench, same

from cilref.commands.options import Options
from cilref.config import Config
from cilref.data.arrays import Arrays
from cilref.data.choosing import open_source
from cilref.data.tensors import in_memory
from cilref.learners import Learner
from cilref.networks import resnet
from cilref.runs import planning
from cilref.training import Schedule, fit, learn_steps


def test_schedules_and_the_best_epoch(npz):
    b = Bench("finetune", npz)
    paper = planning.plan(Options("shapes", "paper"), open_source(Options("shapes")), Path()).config
    assert [Schedule(80, (40, 70)).rates()[e] for e in (39, 40, 70)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )
    assert Schedule(80, (40, 70)).rates(epochs=10)[::5] == pytest.approx([0.1, 0.05])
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


def test_a_short_schedule_shrinks_the_old_rows_as_the_full_recipe_does(train):
    """No loss reaches them, so SGD with momentum and decay alone says what they become."""
    train("run", "--epochs", 4, "--batch-size", 4, "--probes", 0)
    before, after = (torch.load(f"run/step-{t}.pt")["network.head.weight"] for t in (1, 2))
    rates = [0.05 * (1 + math.cos(math.pi * epoch / 4)) for epoch in range(4) for _ in range(6)]
    recipe = 2e-4 * 79 * (40 * 0.1 + 30 * 0.01 + 10 * 0.001)  # 0.068
    weight, velocity = 1, 0
    for rate in rates:
        velocity = 0.9 * velocity + recipe / sum(rates) * weight
        weight -= rate * velocity
    assert weight < 0.75
    torch.testing.assert_close(after[:5], weight * before)

    train("plain", "--epochs", 4, "--batch-size", 4, "--probes", 0, "--head-decay", "plain")
    before, after = (torch.load(f"plain/step-{t}.pt")["network.head.weight"] for t in (1, 2))
    torch.testing.assert_close(after[:5], before, rtol=0.01, atol=0)


@pytest.mark.parametrize("learner", ["lwf", "foster"])
def test_the_learners_that_the_larger_decay_harms_get_it_only_when_asked(learner):
    def decay(**flags):
        options = Options("shapes", learner=learner, **flags)
        return planning.plan(options, open_source(options), Path()).config.head_decay

    assert (decay(), decay(head_decay="matched")) == ("plain", "matched")


def test_the_papers_own_schedules_keep_their_decay_and_their_names():
    options = Options("shapes", "paper")
    plan = planning.plan(options, open_source(options), Path())
    assert plan.config.head_decay == "plain"
    assert plan.run.folder.name == "shapes_finetune_b0-5_resnet18_seed1_79d7d9"
