"""Data as a run would load it."""

from pathlib import Path

import torch

from cilref.config import Options
from cilref.data.choosing import open_source
from cilref.runs import planning, setup


def load(path, size=16, **options):
    options = Options(str(path), size=size, **options)
    return setup.data(planning.plan(options, open_source(options), Path()), torch.device("cpu"))
