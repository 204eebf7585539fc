"""A learner in the middle of a run, for tests to look into."""

from pathlib import Path

import torch
from conftest import needs

from cilref.commands.options import Options
from cilref.data.choosing import open_source
from cilref.experiments import building
from cilref.networks import frozen_copy
from cilref.runs import planning
from cilref.samples import sample_by_class
from cilref.training import Step, remember

CPU = torch.device("cpu")


class Bench:
    """A learner that has learned 5 classes, and has grown for 2 more."""

    def __init__(self, name, npz, **options):
        needs(name)
        options = Options(str(npz), learner=name, split="5+2+1", size=16, epochs=1, **options)
        self.plan = planning.plan(options, open_source(options), Path())
        self.data = building.data(self.plan, CPU)
        self.learner, self.step = building.learner(self.plan, self.data), None
        self.grow(5)
        self.learn()
        self.grow(2)

    def grow(self, new):
        t, old = (self.step.index + 1, self.step.seen) if self.step else (1, 0)
        kept, previous = self.learner.exemplars, frozen_copy(self.learner.network)
        images = torch.cat(
            [kept[kept >= 0], *sample_by_class(self.data.train.labels, range(old, old + new), None)]
        )
        self.step = Step(t, old, old + new, previous, images, self.plan.config, self.data)
        self.learner.grow(new)
        self.x, self.y = next(iter(self.step.batches(self.learner.augmentation)))

    def learn(self):
        self.learner.learn(self.step)
        remember(self.learner, self.step)

    def loss(self):
        return self.learner.eval().loss(self.x, self.y, self.step)


def same(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))
