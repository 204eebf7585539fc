"""`analyze`, on networks trained elsewhere."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import SMALL, pictures, results, snapshot, write_folders
from rebuilding import networks
from torch import nn

import cilref
from cilref.cli import main
from cilref.config import InputError

pytestmark = pytest.mark.usefixtures("no_plots")
BUILD = """
from torch import nn
from cilref.networks import Network, resnet

class Mine(Network):
    def forward(self, x):
        return {"logits": super().forward(x), "features": None}

def build(steps):
    return Mine([resnet("resnet8w8")[0] for _ in steps], nn.Linear(32 * len(steps), sum(steps)))
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory, npz):
    """A DER run in `ours`, and its networks as someone else would have saved them."""
    folder = tmp_path_factory.mktemp("trained")
    flags = f"--learner der --split 4+4 --epochs 10 --batch-size 16 --out {folder / 'ours'}"
    assert main(["train", "--data", str(npz), *SMALL, *flags.split()]) == 0
    (folder / "mine.py").write_text(BUILD)
    first, second = (network.state_dict() for network, _ in networks(folder / "ours"))
    torch.save(first, folder / "1.pt")
    wrapped = {f"module.{name}": tensor for name, tensor in second.items()}
    torch.save({"epoch": 3, "best": torch.ones(()), "model_state_dict": wrapped}, folder / "2.pt")
    return folder


@pytest.fixture
def analyze(cli, npz, trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    words = "analyze --model mine.py:build --checkpoints 1.pt 2.pt --split 4+4 --size 16"
    words += " --probes 2 --variables 4 --out theirs"
    return lambda *more, code=0: cli(*words.split(), "--data", npz, *more, code=code)


def test_analysed_checkpoints_give_the_results_of_their_run(analyze, cli):
    assert "Warning" not in analyze()
    ours, theirs = results("ours"), results("theirs")
    assert theirs["accuracy"] == ours["accuracy"]
    for name in ("forget", "forget_among_old", "fall", "fall_of_empty"):
        assert theirs[name] == pytest.approx(ours[name], abs=1e-3)
    assert 0 < max(theirs["rounding"]) < 0.1
    Path("mine.py").write_text("raise SystemExit('imported')")
    assert "Theorem 2" in cli("explain", "theirs") and "outvoted" in cli(
        "compare", "ours", "theirs"
    )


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


def twice(model):
    """The second has other weights, and gives the same probabilities."""
    later = copy.deepcopy(model)
    later[1].bias.data += 1
    return [model, later]


def test_the_library_call_takes_a_head_with_all_classes(npz):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 8))
    model[1].bias.data[4:] = 1000  # classes that step 1 has not seen must not count
    with pytest.warns(UserWarning, match="near chance"):
        found = cilref.analyze(twice(model), npz, "4+4", "run", size=16, probes=1, patches=[9, 10])
    assert found == results("run") and found["accuracy"][0][1] == 0 and model.training
    assert abs(np.load(next(Path("run").glob("probes-*/step-1/0-1.npy")))).max() < 50


def test_a_head_in_the_data_sets_own_order(npz):
    x, y = pictures(8, 12)
    means = torch.tensor(np.stack([x[y == c].mean(0) for c in range(8)]) / 255).permute(0, 3, 1, 2)
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 8))  # the nearest class mean
    model[1].weight.data = means.flatten(1).float()
    model[1].bias.data = -model[1].weight.data.square().sum(1) / 2
    options = {"size": 16, "probes": 0, "mean": [0], "std": [1], "original_ids": True}
    assert cilref.analyze(twice(model), npz, "4+4", "run", **options)["accuracy"] == [
        [1, 1],
        [None, 1],
    ]


def test_data_without_test_images_is_refused():
    write_folders(Path("all"), parts=[""])
    with pytest.raises(InputError, match="no test images"):
        cilref.analyze([Shifted(0), Shifted(1)], "all", "2+2", "run", size=16)


def test_a_tensor_as_class_order(measure):
    found = measure([Shifted(0), Shifted(1)], class_order=torch.arange(8).flip(0), probes=0)
    assert found["classes"] == list("76543210")


def test_a_zero_normaliser_is_reported(npz, cli):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 8))
    nn.init.zeros_(model[1].weight)
    with pytest.warns(UserWarning):
        found = cilref.analyze(twice(model), npz, "4+4", "run", size=16, probes=1, variables=3)
    assert found["forget"] is None and any("normaliser" in note for note in found["notes"])
    assert "nan" not in (cli("explain", "run") + cli("compare", "run", "run")).lower()


class Shifted(nn.Module):
    """`shift` is no part of its state_dict."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.head = nn.Conv2d(3, 4, 4, 4), nn.Linear(64, 8)
        self.shift = torch.zeros(8)

    def forward(self, x):
        return self.head(self.conv(x).relu().flatten(1)) + self.shift


@pytest.fixture
def measure(npz):
    def call(models, out="run", split="4+4", **options):
        options = {"size": 16, "probes": 1, "variables": 3, **options}
        with pytest.warns(UserWarning, match="near chance"):
            return cilref.analyze(models, npz, split, out, **options)

    return call


@pytest.mark.parametrize("options", [{}, {"probes": 0}, {"other_cells": "masked"}])
def test_a_change_outside_the_weights_is_noticed(options, measure, npz):
    models = [Shifted(0), Shifted(1)]
    assert measure(models, **options) == measure(models, **options)
    before = snapshot("run")
    models[1].shift = torch.arange(8.0) * 10
    with pytest.raises(InputError, match="network 2 gives other outputs"):
        cilref.analyze(models, npz, "4+4", "run", size=16, variables=2)
    assert snapshot("run") == before


def test_one_module_for_every_step_is_refused(npz):
    model = Shifted(0)
    for models in ([model, model], model, [model, model.forward]):
        with pytest.raises(InputError, match=r"cilref\.Tracker"):
            cilref.analyze(models, npz, "4+4", "run", size=16)
    assert not Path("run").exists()


def test_steps_that_share_their_weights_are_refused(npz, measure):
    backbone = Shifted(0)
    models = [nn.Sequential(backbone, nn.Linear(8, 8)) for _ in range(2)]
    with pytest.raises(InputError, match=r"1 and 2 share the weight 0\.conv\.weight"):
        cilref.analyze(models, npz, "4+4", "run", size=16)
    with pytest.raises(InputError, match="1 and 2 have the same weights"):
        cilref.analyze([Shifted(0), Shifted(0)], npz, "4+4", "run", size=16)
    assert not Path("run").exists()
    backbone.requires_grad_(False)
    assert measure(models) == measure([copy.deepcopy(model) for model in models], "copies")


def test_a_model_that_depends_on_its_batch_is_refused(npz):
    norm = nn.BatchNorm1d(8, affine=False, track_running_stats=False)
    models = [nn.Sequential(Shifted(t), norm) for t in range(2)]
    with pytest.raises(InputError, match=r"depends on the batches.*cilref\.Tracker"):
        cilref.analyze(models, npz, "4+4", "run", size=16)


def test_a_network_for_grey_images_gives_what_its_colour_form_gives(npz, measure):
    grey, coloured = [Shifted(0), Shifted(1)], [Shifted(0), Shifted(1)]
    for one, three in zip(grey, coloured, strict=True):
        one.conv.weight.data = one.conv.weight.data[:, :1]
        three.conv.weight.data = one.conv.weight * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
    with pytest.raises(InputError, match="take grey images, so give --mean and --std"):
        cilref.analyze(grey, npz, "4+4", "run", size=16)
    found = measure(grey, "grey", mean=[0.4], std=[0.2])
    expected = measure(coloured, "coloured", mean=[0.4], std=[0.2])
    assert found["accuracy"] == expected["accuracy"]
    assert found["forget"] == pytest.approx(expected["forget"], rel=1e-2, abs=1e-5)


def test_patterns_that_the_shell_left_are_expanded(analyze, cli):
    Path("[a]").mkdir()
    shutil.move("1.pt", "[a]/task9.pt")
    shutil.move("2.pt", "[a]/task10.pt")
    analyze("--checkpoints", "[a]/task*.pt")
    assert results("theirs")["accuracy"] == results("ours")["accuracy"]
    expected = cli("compare", "ours", "theirs")
    assert cli("compare", "*rs") == cli("compare", "o*s", "the?rs") == expected
    assert "no checkpoint none*.pt" in analyze("--checkpoints", "none*.pt", code=2)


def test_a_split_as_a_list_and_a_name_and_seed(measure, cli):
    found = measure([Shifted(t) for t in range(3)], "one", [2, 2, 2], name="[b]mine", seed=4)
    assert found == measure([Shifted(t) for t in range(3)], "two", "2+2+2")
    printed = cli("compare", "one", "two")
    assert "Compared with [b]mine" in printed and "analysed" in printed
    assert cilref.load("one").config.seed == 4


class Masked(Shifted):
    def forward(self, x):
        return super().forward(x).masked_fill(torch.arange(8) >= self.seen, -torch.inf)


class Casting(Shifted):
    def forward(self, x):
        return self.head(self.conv(x.half()).relu().flatten(1).float()) + self.shift


def rounded(t, kind=Shifted):
    return kind(t).half().float()


def masked(t):
    model = rounded(t, Masked)
    model.seen = 4 * (t + 1)
    return model


def casting(t):
    model = rounded(t, Casting)
    model.conv.half()
    return model


def normed(t, dtype=torch.float16):
    model = Shifted(t)
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model.head)
    return model.half().to(dtype)


@pytest.mark.parametrize(
    ("build", "plain"),
    [
        (masked, rounded),
        (casting, rounded),
        (normed, lambda t: normed(t, torch.float32)),
        pytest.param(lambda t: torch.compile(rounded(t)), rounded, marks=pytest.mark.slow),
    ],
)
def test_a_model_as_it_was_trained_equals_its_plain_form(build, plain, measure):
    found, expected = (measure([f(0), f(1)], str(i)) for i, f in enumerate((build, plain)))
    assert found["accuracy"] == expected["accuracy"]
    assert found["forget"] == pytest.approx(expected["forget"], rel=1e-4, abs=1e-6)


def test_wrappers_of_one_module_and_groups_of_cells_are_refused(npz):
    net, other = (torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 4)) for _ in "ab")
    with pytest.raises(ValueError, match="share the weight"):
        cilref.analyze([torch.nn.DataParallel(net), torch.nn.Sequential(net)], npz, [2, 2], "run")
    with pytest.raises(ValueError, match="single cells"):
        cilref.analyze([net, other], npz, [2, 2], "run", patches=[[0, 1], [2, 3]])
