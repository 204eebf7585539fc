"""GPUs: the simulated device catches planted faults, and cilref has none of them."""

import copy
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import needs, results
from enumerating import PATCHES, classifier, definition
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import cilref
from cilref import interactions, learners
from cilref.commands import capacity, processes
from cilref.commands.options import LEARNERS, Options
from cilref.data.ave import AVE_FILES as FILES
from cilref.data.choosing import open_source
from cilref.enumeration.notices import say_once
from cilref.experiments import building, devices
from cilref.runs import checkpoints, planning
from cilref.runs.store import Run
from cilref.training import learn_steps

FAULTS = {  # x is on the device, and `host` is not
    "a sum": (lambda x, host: x + host, "two devices"),
    "a view of a result": (lambda x, host: (x * 2).T[:2] @ host, "two devices"),
    "a list": (lambda x, host: torch.cat([x, host]), "two devices"),
    "a forgotten module": (lambda x, host: nn.Linear(3, 3)(x), "two devices"),
    "a forgotten device=": (lambda x, host: x[0] * torch.arange(3), "two devices"),
    "a deep copy": (lambda x, host: copy.deepcopy(x) - host, "two devices"),
    "indices": (lambda x, host: host[x.argmax(dim=1)], "two devices"),
    "numpy": (lambda x, host: x.numpy(), "numpy"),
    "asarray": (lambda x, host: np.asarray(x), "numpy"),
    "a generator": (lambda x, host: x.normal_(generator=torch.Generator()), "CPU generator"),
    "a factory's generator": (
        lambda x, host: torch.rand(3, device=x.device, generator=torch.Generator()),
        "CPU generator",
    ),
    "an early read": (lambda x, host: x.to("cpu", non_blocking=True), "non-blocking"),
}
WAITS = {
    "item": lambda x, host: x.sum().item(),
    "if": lambda x, host: 1 if (x > 0).any() else 0,
    "tolist": lambda x, host: x.tolist(),
    "cpu": lambda x, host: x.cpu(),
    "a mask": lambda x, host: x[x > 0],
    "nonzero": lambda x, host: x.nonzero(),
    "unique": lambda x, host: x.unique(),
    "a blocking copy": lambda x, host: host.to(x),
    "a literal": lambda x, host: torch.tensor([1], device=x.device),
    "indices from the host": lambda x, host: x[host.argmax(dim=1)],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulation_catches_a_planted_fault(fault, simulated_cuda):
    (planted, message), host = FAULTS[fault], torch.rand(3, 3)
    planted(host.clone(), host)  # no CPU would notice
    with pytest.raises((RuntimeError, TypeError), match=message):
        planted(host.cuda(), host)


@pytest.mark.parametrize("wait", WAITS)
def test_the_simulation_counts_a_planted_wait(wait, simulated_cuda):
    host = torch.rand(3, 3)
    x = host.to("cuda", non_blocking=True)
    WAITS[wait](host, host)
    assert not simulated_cuda.waits
    WAITS[wait](x, host)
    assert [line.partition(":")[0] for line in simulated_cuda.waits] == [__name__]


def test_the_simulation_follows_modules_gradients_and_subclasses(simulated_cuda):
    class Careless(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args) + torch.ones(3)

    model, x = nn.Linear(3, 3).cuda(), torch.rand(2, 3, device="cuda")
    simulated_cuda.waits.clear()
    (model(x).sum() * torch.tensor(2.0)).backward()
    assert model.weight.grad.is_cuda and not simulated_cuda.waits
    assert x.cpu().is_cpu and x.device == torch.device("cuda:0") and model.cpu().bias.is_cpu
    with pytest.raises(RuntimeError, match="two devices"):
        x.as_subclass(Careless).exp()


def test_the_simulated_mps_has_no_float64(simulated_mps):
    x, host = torch.rand(3, device="mps"), torch.rand(3).double()
    for planted in (
        x.double,
        lambda: x.to(host),
        lambda: host.to("mps"),
        lambda: x.sum(dtype=torch.float64),
        lambda: torch.zeros(3, dtype=torch.float64, device="mps"),
        lambda: nn.Linear(3, 3).to("mps").double(),
    ):
        with pytest.raises(TypeError, match="no float64"):
            planted()
    with pytest.raises(RuntimeError, match="non-blocking"):
        host.float().to("mps", non_blocking=True)
    assert x.cpu().double().is_cpu


def test_the_simulated_mps_refuses_what_the_real_one_gets_wrong_or_lacks(simulated_mps):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).to("mps")
    x = torch.rand(2, 3, 8, 8, device="mps")
    net(x)
    with pytest.raises(RuntimeError, match="channels-last"):
        net(x.contiguous(memory_format=torch.channels_last))
    with pytest.raises(RuntimeError, match="bicubic"):
        F.grid_sample(x, torch.zeros(2, 1, 1, 2, device="mps"), "bicubic", align_corners=False)


def cases(names, quick):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in names]


def waits_added_by_more_batches(simulated, **options):
    """The lines at which two steps wait more often in batches of 3 than in batches of 6."""
    counts = []
    for size in (6, 3):
        settings = Options(**options, split="2+2", epochs=1, batch_size=size, trust_pickle=True)
        plan = planning.plan(settings, open_source(settings), Path())
        data = building.data(plan, devices.device("cuda"))
        simulated.waits.clear()
        *_, network = learn_steps(building.learner(plan, data), plan.config, data)
        assert next(network.parameters()).is_cuda
        counts.append(Counter(simulated.waits))
    return list(counts[1] - counts[0])


@pytest.fixture
def tiny(npz):
    return {"data": str(npz), "size": 16, "per_class": 3, "memory": 4}


@pytest.mark.parametrize("name", cases(LEARNERS, quick=["tagfex", "bsil"]))
def test_no_learner_waits_on_each_batch(name, tiny, simulated_cuda):
    needs(name)
    assert not waits_added_by_more_batches(simulated_cuda, learner=name, **tiny)


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": (0, 0.3)},
        {"learner": "bsil", "init": "moco"},
        pytest.param({"penalty": (0.7, 1), "batchnorm": "update"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_nor_do_the_penalty_and_moco(options, tiny, simulated_cuda):
    assert not waits_added_by_more_batches(simulated_cuda, **options, **tiny)


@pytest.mark.parametrize("name", ["finetune", "icarl"])
def test_nor_does_ave(name, simulated_cuda):
    clips = {label: [f"{label}-{i}" for i in range(3)] for label in range(4)}
    every, random = [clip for own in clips.values() for clip in own], np.random.RandomState(0)
    content = {
        "clips": dict.fromkeys(["train", "val", "test"], clips),
        "names": {f"class {label}": label for label in clips},
        "audio": {clip: random.randn(8) for clip in every},
        "video": {clip: random.randn(16, 8) for clip in every},
    }
    for what, file in FILES.items():
        np.save(file, content[what])
    assert not waits_added_by_more_batches(simulated_cuda, data=".", learner=name, memory=4)


def test_a_learner_that_waits_on_each_batch_is_found(tiny, simulated_cuda, monkeypatch):
    def loss(self, x, y, step):
        return learners.Learner.loss(self, x[y >= 0], y, step)

    monkeypatch.setattr(learners.Finetune, "loss", loss)
    line = f"{__name__}:{loss.__code__.co_firstlineno + 1}"
    assert waits_added_by_more_batches(simulated_cuda, **tiny) == [line]


@pytest.mark.parametrize("middle", [nn.BatchNorm2d(2), nn.GroupNorm(1, 2)], ids=["shared", "dense"])
def test_enumeration_does_not_wait_on_each_batch(middle, simulated_cuda):
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(nn.Conv2d(1, 2, 3), copy.deepcopy(middle), nn.ReLU(), *pool).cuda()
    image, passes, counts = torch.randn(1, 8, 8, device="cuda"), [], []
    model.register_forward_hook(lambda *_: passes.append(n))
    for n in (13, 15):
        simulated_cuda.waits.clear()
        assert cilref.extract_interactions(model, image, 0, range(n)).is_cuda
        counts.append(len(simulated_cuda.waits))
    assert passes.count(15) >= passes.count(13) + 4
    assert counts[1] <= counts[0]


def test_cuda_asks_for_deterministic_kernels(cuda, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    devices.device(cuda)
    assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark


def test_the_equations_take_tensors_from_mps(simulated_mps):
    z = torch.randn(8, 8)
    for name in ("harsanyi", "harsanyi_literal", "subset_sums"):
        equation = getattr(interactions, name)
        assert torch.equal(equation(z.to("mps")), equation(z))
    assert torch.equal(interactions.log_odds(z.to("mps"), 1), interactions.log_odds(z, 1))


SHORT = "--split", "2+2", "--per-class", 3, "--memory", 4, "--probes", 1, "--variables", 2


@pytest.mark.parametrize("name", cases(LEARNERS, quick=["dsal", "dslda"]))
def test_a_run_on_mps_is_the_cpus_run(name, train, simulated_mps):
    """The simulation has the CPU's kernels and generator, so only the places and layouts differ."""
    needs(name)
    for device in ("mps", "cpu"):
        train(device, *SHORT, "--learner", name, "--device", device)
    assert Run(Path("mps")).events()[0][0]["device"] == "mps:0"
    weights = [list(checkpoints.read(Run(Path(device)))) for device in ("mps", "cpu")]
    assert_close(*weights, atol=1e-3, rtol=1e-3)
    assert results("mps")["accuracy"] == results("cpu")["accuracy"]
    assert results("mps")["forget"] == pytest.approx(results("cpu")["forget"], rel=0.02, abs=1e-3)
    assert results("mps")["rounding"]


def test_a_run_on_mps_is_measured_again_in_float64(train, simulated_mps):
    train("run", *SHORT, "--learner", "icarl", "--device", "mps")
    single = results("run")
    train("run", *SHORT, "--learner", "icarl", "--device", "mps", "--precision", "float64")
    assert results("run")["probing"]["precision"] == "float64"
    for key in ("forget", "learned"):
        assert results("run")[key] == pytest.approx(single[key], abs=1e-3)


def test_a_missing_apple_gpu_is_named(train, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert "no Apple GPU" in train("run", "--device", "mps", code=2)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("half", [False, True])
def test_a_function_of_a_model_on_another_device_than_the_image(kind, half, request):
    model, x = classifier("resnet8w8").half().float(), torch.randn(3, 32, 32)
    expected = definition(model, x, x * 0, PATCHES)
    request.getfixturevalue(f"simulated_{kind}")
    net = copy.deepcopy(model).to(kind, torch.float16 if half else torch.float32).train()
    found = cilref.extract_interactions(lambda x: net(x), x, 1, PATCHES)
    assert_close(found, expected, atol=2e-5, rtol=0)


MOVING = {
    "to": lambda net, x: net(x.to("cuda")),
    "there and back": lambda net, x: net(x.cuda(non_blocking=True).float()).cpu(),
    "after work on the CPU": lambda net, x: net((x - torch.zeros(3, 1, 1)).cuda()),
}


@pytest.mark.parametrize("max_order", [None, 2])
@pytest.mark.parametrize("name", MOVING)
def test_a_function_that_moves_its_batch(name, max_order, cuda, caplog):
    net, x = classifier("resnet8w8"), torch.randn(3, 32, 32)
    expected = definition(net, x, x * 0, PATCHES)
    expected[interactions.orders(expected) > (max_order or 4)] = torch.nan
    net.cuda()
    say_once.cache_clear()
    found = cilref.extract_interactions(lambda x: MOVING[name](net, x), x, 1, PATCHES, 0, max_order)
    assert_close(found, expected, atol=2e-5, rtol=0, equal_nan=True)
    assert not caplog.messages or name == "after work on the CPU"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_traced_model_is_not_measured_in_tf32():
    net, x = small_network().eval(), torch.randn(3, 16, 16)
    expected = definition(net, x, x * 0, PATCHES)
    traced = torch.jit.trace(net, x[None])
    allowed = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._convolution.default:
                allowed.append(args[-1])
            return func(*args, **(kwargs or {}))

    with Noting():
        traced(x[None])
        assert allowed.pop()
        allowed.clear()
        for model in (traced, lambda x: traced(x)):
            found = cilref.extract_interactions(model, x, 1, PATCHES)
            assert_close(found, expected, atol=2e-5, rtol=0)
    assert allowed and not any(allowed)


class Centred(nn.Module):
    """It makes a tensor on the default device."""

    def forward(self, x):
        return x - torch.full([3, 1, 1], 0.5)


def small_network():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4)
    return nn.Sequential(Centred(), *layers)


def test_the_default_device_holds_for_the_model_and_not_for_cilref(cuda, npz):
    net, x, y = small_network(), torch.randn(8, 3, 16, 16), torch.arange(8) % 4

    def measure(out):
        found = cilref.extract_interactions(net, x[0], 1, PATCHES, max_order=2)
        models = [net, copy.deepcopy(net)]
        models[1][-1].weight.data.mul_(2)
        with cilref.Tracker(f"{out}-tracked", 1, variables=3, baseline=0.1) as tracker:
            tracker.add(models[0], (x[y < 2], y[y < 2]))
            tracked = tracker.add(models[1], (x, y))
        flags = {"split": "2+2", "size": 16, "probes": 1, "variables": 3, "device": out}
        analysed = cilref.analyze(models, npz, out=out, class_order=[0, 1, 2, 3], **flags)
        penalty = cilref.penalty.interaction_loss(net, x, x[0] * 0, 0.7, 1.0, logits=net(x))
        assert penalty.isfinite()
        return found.cpu(), tracked.forget, analysed["forget"]

    expected = measure("cpu")
    net, x, y = net.cuda(), x.cuda(), y.cuda()
    with torch.device("cuda"):
        found = measure("cuda")
        assert torch.zeros(1).is_cuda
    assert_close(found, expected, atol=1e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize("outputs", [4, 1], ids=["measured", "refused"])
def test_analyze_leaves_the_current_card_and_the_flags(outputs, npz, simulated_cuda, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    simulated_cuda.card = 1
    net = nn.Sequential(*small_network()[1:], nn.Linear(4, outputs))
    with pytest.raises(ValueError, match="1 outputs") if outputs == 1 else nullcontext():
        cilref.analyze([net], npz, "4", "run", size=16, probes=0, device="cuda:0")
    assert simulated_cuda.card == 1
    assert torch.backends.cudnn.benchmark and not torch.backends.cudnn.deterministic


@pytest.mark.parametrize(
    ("said", "advice"),
    [
        ("The NVIDIA driver on your system is too old (found version 11040)", "Update the driver"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "cuda:0 is busy"),
        ("CUDA error: out of memory", "the programs that fill it"),
        ("CUDA error: no kernel image is available for execution", "supports this card"),
        ("CUDA error: uncorrectable ECC error encountered", "ECC error"),
    ],
)
def test_a_card_that_cannot_be_opened_is_explained(said, advice, train, simulated_cuda):
    simulated_cuda.failure = RuntimeError(said)
    printed = train("run", "--device", "cuda", code=2)
    assert advice in printed and ("pytorch.org" in printed) == ("kernel" in said)
    assert not Path("run").exists()


@pytest.mark.parametrize("said", ["CUBLAS_STATUS_ALLOC_FAILED", "GET was unable to find an engine"])
@pytest.mark.parametrize(
    "where", [(learners.Finetune, "loss"), (building, "data")], ids=["fit", "data"]
)
def test_a_card_that_fills_up_is_explained(said, where, train, monkeypatch):
    def full(*_):
        raise RuntimeError(said)

    monkeypatch.setattr(*where, full)
    assert "out of memory" in train("run", code=1)


def test_a_command_leaves_the_card_to_its_workers(cli, npz, simulated_cuda, monkeypatch):
    """In exclusive-process mode, they could not open it otherwise."""
    opened = []

    def start(*_):
        opened.append(set(simulated_cuda.opened))
        raise KeyboardInterrupt

    monkeypatch.setattr(processes, "_Worker", start)
    monkeypatch.setattr(capacity, "cores", lambda: 2)
    flags = "--data", npz, "--split", "2+2", "--variables", 4, "--jobs", 2, "--device", "cuda"
    cli("reproduce", "--table", 1, *flags, code=130)
    assert opened == [set()]


@pytest.mark.slow
@pytest.mark.parametrize("taken", ["1", "01"], ids=["for one worker", "for all"])
def test_a_worker_that_finds_its_card_taken_leaves_the_runs_to_the_rest(taken, cli, monkeypatch):
    refuse = f"""
import os
from cilref.experiments import devices
def taken(on):
    raise devices.CardTaken("the card is busy")
if os.environ["LOCAL_RANK"] in {taken!r}:
    devices.opened = taken
"""
    monkeypatch.setattr(processes, "_START", refuse + processes._START)
    flags = "--data", "shapes", "--split", "2+2", "--epochs", 1, "--per-class", 3, "--jobs", 2
    printed = cli("reproduce", "--table", 1, *flags, code=0 if taken == "1" else 2)
    assert ("the card is busy" in printed) == (taken == "01")
    assert bool(list(Path().rglob("results.json"))) == (taken == "1")


@pytest.mark.parametrize("name", cases(LEARNERS, quick=["der"]))
def test_a_gpu_measures_as_the_cpu(name, train, cuda):
    needs(name)
    flags = "--split", "4+4", "--probes", 3, "--learner", name
    train("run", *flags, "--device", "cuda")
    on_gpu = results("run")
    train("run", *flags, "--precision", "float64")
    for key in ("forget", "learned"):
        assert results("run")[key] == pytest.approx(on_gpu[key], abs=1e-3)


ANY_REAL_DEVICE = "--device", "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        *(("--learner", name) for name in LEARNERS),
        ("--learner", "finetune", "--penalty", 0, 0.3),
        ("--learner", "bsil", "--init", "moco"),
    ],
    ids=str,
)
def test_mixed_precision_rounds_otherwise_and_still_learns(more, train):
    needs(more[1])
    flags = "--split", "4+4", "--epochs", 20, "--probes", 0, *ANY_REAL_DEVICE, *more
    train("full", *flags)
    train("mixed", *flags, "--mixed-precision")
    full, mixed = (list(checkpoints.read(Run(Path(name)))) for name in ("full", "mixed"))
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        assert_close(mixed, full)
    assert results("mixed")["accuracy"][0][0] > 0.7


def test_mixed_precision_is_refused_on_mps(train, simulated_mps):
    assert "not for mps" in train("run", "--device", "mps", "--mixed-precision", code=2)
