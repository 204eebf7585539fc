"""A run's networks, from its folder."""

from pathlib import Path

import torch

import cilref
from cilref.data.choosing import open_source
from cilref.experiments import building
from cilref.runs import checkpoints, planning
from cilref.runs.store import Run


def networks(folder):
    """Each step's network, rebuilt from the folder."""
    run = Run(Path(folder))
    options = run.saved().options
    plan = planning.plan(options, open_source(options), Path())
    data = building.data(plan, torch.device("cpu"))
    learner = building.learner(plan, data)
    for size, state in zip(plan.config.steps, checkpoints.read(run), strict=True):
        learner.grow(size)
        learner.load_state_dict(state)
        yield cilref.networks.frozen_copy(learner.network), data
