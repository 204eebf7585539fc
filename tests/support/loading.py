"""Data as a run would load it."""

import json
from pathlib import Path

import torch

from cilref.commands.options import Options
from cilref.data.choosing import open_source
from cilref.experiments import building
from cilref.runs import planning


def load(path, size=16, **options):
    options = Options(str(path), size=size, **options)
    return building.data(planning.plan(options, open_source(options), Path()), torch.device("cpu"))


def as_of_release_0_3(run, **changes):
    """Its config.json did not say whether the run takes every file, since all runs did."""
    file = Path(run, "config.json")
    settings = json.loads(file.read_text())
    del settings["takes_every_file"]
    file.write_text(json.dumps(settings | changes))
