"""Data as a run would load it."""

from pathlib import Path

import torch

from cilref.commands.options import Options
from cilref.data.choosing import open_source
from cilref.experiments import building
from cilref.runs import planning


def load(path, size=16, **options):
    options = Options(str(path), size=size, **options)
    return building.data(planning.plan(options, open_source(options), Path()), torch.device("cpu"))
