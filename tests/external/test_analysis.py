"""`analyze`, on networks trained elsewhere."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import pictures, results
from rebuilding import networks
from torch import nn

import cilref

BUILD = """
from torch import nn
from cilref.networks import Network, resnet

class Mine(Network):
    def forward(self, x):
        return {"logits": super().forward(x), "features": None}

def build(steps):
    return Mine([resnet("resnet8w8")[0] for _ in steps], nn.Linear(32 * len(steps), sum(steps)))
"""


@pytest.fixture
def analyze(cli, npz, train):
    """A DER run in `ours`, and its networks as someone else would have saved them."""
    train("ours", "--learner", "der", "--split", "4+4", "--epochs", 10, "--batch-size", 16)
    Path("mine.py").write_text(BUILD)
    first, second = (network.state_dict() for network, _ in networks("ours"))
    torch.save(first, "1.pt")
    wrapped = {f"module.{name}": tensor for name, tensor in second.items()}
    torch.save({"epoch": 3, "best": torch.tensor(0.5), "model_state_dict": wrapped}, "2.pt")
    flags = (
        "--data",
        npz,
        "--split",
        "4+4",
        "--size",
        16,
        "--probes",
        2,
        "--variables",
        4,
        "--out",
        "theirs",
    )
    return lambda *more, code=0: cli(
        "analyze",
        "--model",
        "mine.py:build",
        "--checkpoints",
        "1.pt",
        "2.pt",
        *flags,
        *more,
        code=code,
    )


def test_analysed_checkpoints_give_the_results_of_their_run(analyze, cli):
    assert "Warning" not in analyze()
    ours, theirs = results("ours"), results("theirs")
    assert theirs["accuracy"] == ours["accuracy"]
    assert theirs["forget"] == pytest.approx(ours["forget"], abs=1e-3)
    Path("mine.py").write_text("raise SystemExit('imported')")
    assert "Theorem 2" in cli("explain", "theirs") and "ΔFM" in cli("compare", "ours", "theirs")


@pytest.mark.parametrize("mistake", [("--class-order", "sorted"), ("--mean", 9, "--std", 0.01)])
def test_accuracy_near_chance_draws_a_warning(mistake, analyze):
    assert "near chance" in (printed := analyze(*mistake)) and "--class-order" in printed


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: {k: v for k, v in state.items() if k != "head.bias"}, '"head.bias"'),
        (lambda state: state | {"extra.weight": torch.ones(1)}, '"extra.weight"'),
        (lambda state: state | {"head.bias": torch.ones(9)}, "size mismatch for head.bias"),
        (
            lambda state: {"model": state, "ema": {k: v * 2 for k, v in state.items()}},
            "several sets",
        ),
        (lambda state: {"model": state, "trap": Trap()}, "weights_only"),
    ],
)
def test_weights_that_do_not_fit_are_named(change, cause, analyze):
    torch.save(change(torch.load("1.pt")), "1.pt")
    assert cause in (printed := analyze(code=2)) and "1.pt" in printed
    assert not Path("theirs").exists() and not Path("sprung").exists()


def test_the_library_call_takes_a_head_with_all_classes(npz):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 8))
    model[1].bias.data[4:] = 1000  # classes that step 1 has not seen must not count
    with pytest.warns(UserWarning, match="near chance"):
        found = cilref.analyze(
            [model, model], npz, "4+4", "run", size=16, probes=1, patches=[9, 10]
        )
    assert found == results("run") and found["accuracy"][0][1] == 0 and model.training
    assert abs(np.load(next(Path("run").glob("probes-*/step-1/0-1.npy")))).max() < 50


def test_a_head_in_the_data_sets_own_order(npz):
    x, y = pictures(8, 12)
    means = torch.tensor(np.stack([x[y == c].mean(0) for c in range(8)]) / 255).permute(0, 3, 1, 2)
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 8))  # the nearest class mean
    model[1].weight.data = means.flatten(1).float()
    model[1].bias.data = -model[1].weight.data.square().sum(1) / 2
    options = {"size": 16, "probes": 0, "mean": [0], "std": [1], "original_ids": True}
    assert cilref.analyze([model, model], npz, "4+4", "run", **options)["accuracy"] == [
        [1, 1],
        [None, 1],
    ]


def test_a_zero_normaliser_is_reported(npz, cli):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 8))
    nn.init.zeros_(model[1].weight)
    with pytest.warns(UserWarning):
        found = cilref.analyze([model, model], npz, "4+4", "run", size=16, probes=1, variables=3)
    assert found["forget"] is None and any("normaliser" in note for note in found["notes"])
    assert "nan" not in (cli("explain", "run") + cli("compare", "run", "run")).lower()
