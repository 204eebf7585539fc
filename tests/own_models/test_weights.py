"""Checkpoints as people save them give the weights that were saved, or an error that says why."""

import random
import sys
import zipfile
from argparse import Namespace
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import results
from torch import nn
from torch.testing import assert_close

from cilref.config import InputError
from cilref.data.checkpoint_order import in_order
from cilref.data.storage import Damaged, read_tensors
from cilref.data.weights import load_weights

pytestmark = pytest.mark.usefixtures("no_plots")


def net(classes=4):
    convnet = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))
    return nn.ModuleDict({"convnet": convnet, "fc": nn.Linear(2, classes)})


OURS, OTHER, SMALLER = net().state_dict(), net().state_dict(), net(2).state_dict()
ADAM = {"state": {0: {"step": torch.ones(()), "exp_avg": torch.ones(2)}}, "param_groups": [{}]}


def at(prefix, state=OURS):
    return {prefix + name: tensor for name, tensor in state.items()}


def parts(state=OURS, wrapper=""):
    return {
        part: {wrapper + k[len(part) + 1 :]: t for k, t in state.items() if k.startswith(part)}
        for part in ("convnet", "fc")
    }


def load(content=None, choice=None, expected=OURS, file="a.pt"):
    """What was said, once the weights are seen to be the expected ones."""
    if content is not None:
        torch.save(content, file)
    said = []
    model = load_weights(net(), Path(file), choice, said.append)
    assert_close(model.state_dict(), expected, atol=0, rtol=0)
    return " ".join(said)


class Buffer:
    def __init__(self):
        self.examples, self.device = torch.ones(3), torch.device("cpu")


class AttributeDict(dict):
    pass


NUMPY = [np.float64(0.5), np.int64(3), np.eye(2), np.array(["a", None]), {np.int64(1): np.bool_(1)}]
HYPER = AttributeDict(root=Path("data"), make=partial(torch.optim.SGD, lr=1), n=defaultdict(list))
HYPER["n"]["a"].append(range(3))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (OURS, ""),
        ({"tasks": 1, "model_state_dict": at("module.")}, "Read model_state_dict in a.pt:"),
        (
            {"state_dict": OURS, "args": Namespace(lr=1), "metric": NUMPY, "optimizer": ADAM},
            "Read state_dict in a.pt:",
        ),
        (
            {"model": at("net.") | at("old_net.", SMALLER), "buffer": Buffer(), "results": NUMPY},
            "Read model.net in a.pt:",
        ),
        (
            {"state_dict": at("model.") | {"loss.w": torch.ones(4)}, "hyper_parameters": HYPER},
            "Read state_dict.model in a.pt:",
        ),
        (parts(), ""),
        ({"network": parts(wrapper="module.")}, "Read network in a.pt:"),
        (parts() | {"best": torch.ones(()), "opt": ADAM}, "Read a.pt:"),
        (OURS | {"opt": ADAM}, "Read a.pt:"),
        (OURS | at("old_net.", SMALLER), "Read a.pt:"),
        ({"last": OURS, "best": OURS}, "Read last in a.pt:"),
    ],
)
def test_what_is_unambiguous_is_read_and_named(content, said):
    assert load(content).startswith(said)


@pytest.mark.parametrize(
    ("content", "ours", "other"),
    [
        ({"state": OURS, "state_ema": at("module.", OTHER)}, "state", "state_ema"),
        ({"model": at("net.") | at("old_net.", OTHER)}, "net", "old_net"),
        (OURS | at("old_net.", OTHER), ".", "old_net"),
        (OURS | {"ema": OTHER}, ".", "ema"),
        ({"state_dict": at("model."), "ema": OTHER}, "state_dict", "ema"),
        ({"teacher": at("net.", OTHER), "student": OURS}, "student", "teacher"),
        ({"a": parts(), "b": parts(OTHER)}, "a", "b"),
        ({"net": OURS, "ema": at("module.", OTHER) | {"n_averaged": torch.ones(())}}, "net", "ema"),
    ],
)
def test_two_sets_are_both_named_and_either_can_be_chosen(content, ours, other):
    with pytest.raises(InputError, match=rf"several sets (?=.*{ours})(?=.*{other}.*\)).*--weights"):
        load(content)
    load(choice=ours)
    load(choice=other, expected=OTHER)
    with pytest.raises(InputError, match=f"no weights called typo, only .*{other}"):
        load(choice="typo")


@pytest.mark.parametrize("seed", range(30))
def test_any_nesting_of_prefixes_and_parts(seed):
    rng = random.Random(seed)

    def packed(state):
        if rng.random() < 0.5:
            state = parts(state, rng.choice(["", "module."]))
        for word in rng.sample(["model", "module", "_orig_mod", "net", "fc"], rng.randrange(4)):
            state = {word: state} if rng.random() < 0.5 else at(f"{word}.", state)
        return state

    content = [("mine", packed(OURS)), ("optimizer", ADAM), ("args", Namespace())]
    load(dict(rng.sample(content, 3)))
    load(dict(rng.sample([*content, ("old", packed(SMALLER))], 4)))
    load(dict(rng.sample([*content, ("ema", packed(OTHER))], 4)), "mine")
    load(choice="ema", expected=OTHER)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (at("model.", SMALLER), "model in a.pt does not fit.*size mismatch for fc.weight"),
        (at("model.", OURS | {"convnet.2.weight": torch.ones(1)}), '"convnet.2.weight"'),
        (parts() | {"convnet.2": {"weight": torch.ones(1)}}, '"convnet.2.weight"'),
        ({"convnet": parts()["convnet"]}, '"fc.weight"'),
        ({"a": {"w": torch.ones(1)}, "b": {"w": torch.zeros(1)}}, "does not fit"),
        (net(), r"no state dict: save model.state_dict\(\)"),
    ],
)
def test_what_does_not_fit_is_named(content, cause):
    with pytest.raises(InputError, match=cause):
        load(content)


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
@pytest.mark.parametrize("zipped", [True, False])
def test_numpy_1_and_2_in_both_of_torchs_formats(core, zipped):
    def respelled(data):
        return data.replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", core)

    content = {"model": OURS, "args": Namespace(lr=1), "results": NUMPY}
    torch.save(content, "saved.pt", _use_new_zipfile_serialization=zipped)
    if zipped:
        with zipfile.ZipFile("saved.pt") as saved, zipfile.ZipFile("a.pt", "w") as copy:
            for name in saved.namelist():
                copy.writestr(name, respelled(saved.read(name)))
    else:
        Path("a.pt").write_bytes(respelled(Path("saved.pt").read_bytes()))
    assert core + b".multiarray" in Path("a.pt").read_bytes()
    load()
    with pytest.raises(Damaged):  # a run's own checkpoints are still tensors only
        read_tensors(Path("a.pt"))


def test_an_objects_code_is_neither_imported_nor_run(monkeypatch):
    Path("theirs.py").write_text("def note():\n    open('ran', 'w').close()\n")
    monkeypatch.syspath_prepend(".")

    class Noting:
        def __reduce__(self):
            return __import__("theirs").note, ()

    torch.save({"model": OURS, "object": Noting()}, "a.pt")
    del sys.modules["theirs"]
    load()
    assert "theirs" not in sys.modules and not Path("ran").exists()


def test_safetensors(monkeypatch):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(at("model."), "a.safetensors")
    assert load(file="a.safetensors") == "Read model in a.safetensors: 9 of the file's 9 tensors."
    load(OURS, file="misnamed.safetensors")
    tied, loaded = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    safetensors.save_model(tied, "tied.safetensors")
    assert torch.equal(load_weights(loaded, Path("tied.safetensors"))[1].weight, tied[1].weight)
    Path("cut.safetensors").write_bytes(Path("a.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="is damaged"):
        load(file="cut.safetensors")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(InputError, match="needs safetensors"):
        load(file="a.safetensors")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_cut_anywhere_is_damaged(zipped):
    torch.save({"model": OURS, "args": Namespace()}, "b.pt", _use_new_zipfile_serialization=zipped)
    whole = Path("b.pt").read_bytes()
    for length in range(0, len(whole), 37):
        Path("a.pt").write_bytes(whole[:length])
        with pytest.raises(InputError, match="is damaged"):
            load()


def test_a_module_still_decides_what_it_can_load():
    """A lazy layer has no shape yet, and weight_norm translates its older names."""
    model = nn.Sequential(nn.LazyLinear(2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    state = {"0.weight": torch.ones(2, 5), "0.bias": torch.ones(2), "1.bias": torch.ones(2)}
    torch.save(state | {"1.weight_g": torch.ones(2, 1), "1.weight_v": torch.eye(2)}, "a.pt")
    assert load_weights(model, Path("a.pt"))(torch.ones(5)).tolist() == [7, 7]


@pytest.mark.parametrize(
    ("pattern", "given", "taken"),
    [
        ("task{}.pt", [1, 10, 2], [1, 2, 10]),
        ("task{}.pt", [10, 1, 2], [1, 2, 10]),  # as en_US sorts
        ("der_{}.pkl", [0, 1, 10, *range(2, 10)], range(11)),
        ("run7/{}/last.ckpt", [100, 50, 75], [50, 75, 100]),
        ("epoch{}.pt", [100, 170, 50], [50, 100, 170]),
        ("task{}.pt", [1, 2, 10], [1, 2, 10]),
        ("task{}.pt", [3, 2, 1], [3, 2, 1]),
        ("task{}.pt", [2, 10, 1], [2, 10, 1]),
        ("{}.pt", ["a10", "b2"], ["a10", "b2"]),
        ("{}.pt", ["start", "task1", "task10", "task2"], ["start", "task1", "task2", "task10"]),
    ],
)
def test_only_a_shells_order_is_changed(pattern, given, taken):
    files = in_order([Path(pattern.format(n)) for n in given])
    assert files == [Path(pattern.format(n)) for n in taken]


@pytest.mark.parametrize(
    "names",
    [
        "last-v1.ckpt last-v2.ckpt last.ckpt",
        "resnet18_1.pt resnet18_2.pt resnet18.pt",
        "phase1/seed3.pt phase2/seed3.pt start/seed3.pt",
        "final.pt task1.pt task2.pt",
    ],
)
def test_a_file_with_no_number_that_may_be_sorted_to_the_wrong_end_is_refused(names):
    files = [Path(name) for name in names.split()]
    with pytest.raises(InputError, match="has no number"):
        in_order(files)
    meant = [*files[1:], files[0]] if "final" in names else [files[-1], *files[:-1]]
    assert in_order(meant) == meant


def test_the_command_says_what_it_chose_and_measures_that(cli, npz):
    Path("mine.py").write_text(
        "from torch import nn\n"
        "def build(steps):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(768, 8))\n"
    )

    def always(label):
        return {"1.weight": torch.zeros(8, 768), "1.bias": 3 * torch.eye(8)[label]}

    for task, label in ((9, 0), (10, 4)):
        torch.save(at("net.", always(label)) | at("old_net.", always(0)), f"task{task}.pt")
    words = "analyze --model mine.py:build --checkpoints task10.pt task9.pt --split 4+4 --size 16"
    words = *words.split(), "--data", npz, "--probes", 0, "--out", "run"
    assert "(net, old_net)" in cli(*words, code=2) and not Path("run").exists()
    printed = cli(*words, "--weights", "net")
    assert "task9.pt, task10.pt" in printed and printed.count("Read net in task10.pt") == 1
    assert results("run")["accuracy"] == [[0.25, 0], [None, 0.25]]
