"""How the folders beside this file were made. They must never be made again by later code.

Run it in this folder, with one release's code on the path:

    git archive COMMIT cilref | tar -x -C FOLDER
    PYTHONPATH=FOLDER OMP_NUM_THREADS=1 python make.py

The commits are d64078f^ for 0.1, a10f0c5^ for 0.2, and 71db060 for 0.3. Two folders are older.
Commit 0c3b45e wrote `format-1`. Commit d58c432^ wrote `0.2-tracked`, through `track`, at a time
when a tracker called its results finished after every step.

Each stopped run has a file NAME.json, with what its release gave when it was not stopped.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

import cilref
from cilref.cli import main
from cilref.runs.store import Run

SMALL = (
    "train --data shapes --size 16 --per-class 24 --test-per-class 20 --batch-size 12 --epochs 3 "
    "--variables 3 --probes 2 --device cpu"
)
STOPPED = {  # in their second step. The first has more classes than probes.
    "0.1-stopped": f"{SMALL} --split 3+2 --learner mine.py:Mine",
    "0.2-stopped": f"{SMALL} --split 3+2 --learner mine.py:Mine --penalty 0.7 1",
    "0.3-stopped": f"{SMALL} --split 3+1+2 --penalty 0 0.3",
}
FINISHED = f"{SMALL} --split 2+2 --learner icarl"  # their checkpoints are left out, for size


def track(folder, steps, interrupted=False):
    """A loop whose head has two more classes at each step. It draws no random numbers."""
    labels = torch.arange(24) % 6
    images = ((labels[:, None] + 1) * torch.arange(768) % 7).view(24, 3, 16, 16) / 4
    images += (torch.arange(24) % 5).view(24, 1, 1, 1) / 8
    with cilref.Tracker(folder, probes=1, name="mine", variables=3) as tracker:
        for step in range(1, steps + 1):
            head = nn.utils.skip_init(nn.Linear, 768, 2 * step, bias=False)
            head.weight.data = (images[: 2 * step].flatten(1) - 0.75) / 64
            is_new = labels // 2 == step - 1
            tracker.add(nn.Sequential(nn.Flatten(), head), (images[is_new], labels[is_new]))
        if interrupted:
            raise KeyboardInterrupt


def outcome(folder):
    """The accuracies, the loss of each epoch after the first step, and what step 2 forgets.

    What a third step forgets is left out: under one release, it differs fivefold between CPUs.
    """
    found = json.loads(Path(folder, "results.json").read_text("utf-8"))
    epochs = [event for event in Run(Path(folder)).events()[0] if event["event"] == "epoch"]
    losses = {f"{e['step']}-{e['epoch']}": e["loss"] for e in epochs if e["step"] > 1}
    (pair,) = [pair for pair in found["pairs"] if (pair["k"], pair["t"]) == (1, 2)]
    return {"accuracy": found["accuracy"], "forget": pair["forget"], "losses": losses}


def log_until_step_2(run, event, log=Run.log, **fields):
    if event == "epoch" and fields["step"] == 2:
        raise KeyboardInterrupt
    return log(run, event, **fields)


def make(release):
    name = f"{release}-stopped"
    with tempfile.TemporaryDirectory() as unbroken:
        assert main([*STOPPED[name].split(), "--out", unbroken]) == 0
        Path(f"{name}.json").write_text(json.dumps(outcome(unbroken)) + "\n", "utf-8")
    with patch.object(Run, "log", log_until_step_2):
        assert main([*STOPPED[name].split(), "--out", name]) == 130
    assert main([*FINISHED.split(), "--out", f"{release}-finished"]) == 0
    if release == "0.3":
        with suppress(KeyboardInterrupt):
            track(f"{release}-tracked", steps=2, interrupted=True)
    for file in [*Path().glob("*-finished/*.pt"), *Path().glob("*/.lock")]:
        file.unlink()
    shutil.rmtree("__pycache__", ignore_errors=True)


if __name__ == "__main__":
    make(cilref.__version__[:3])
