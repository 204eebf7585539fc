"""`extract_interactions` picks a path that is right for the model."""

import copy
import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from enumerating import PATCHES, Lambda, check, classifier, definition
from torch import nn
from torch.testing import assert_close

import cilref
from cilref.config import InputError
from cilref.enumeration.calling import measurable
from cilref.enumeration.outputs import all_outputs
from cilref.interactions import harsanyi, log_odds, orders, patch_variables, subset_sums


def test_a_planted_and_is_the_only_interaction(device):
    class Planted(nn.Module):
        def forward(self, x):
            together = 3 * x[:, 0, 4, 4] * x[:, 0, 12, 12] * x[:, 0, 24, 24]  # cells 9, 27 and 54
            return torch.stack([together, torch.zeros_like(together)], dim=1)

    effects = cilref.extract_interactions(
        Planted(), torch.ones(3, 32, 32, device=device), 0, PATCHES
    )
    assert effects.tolist() == [3 * (S == 0b1101) for S in range(16)]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.numpy())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu() if x[:, 0, 4, 4].sum() > x[:, 0, 12, 12].sum() else x.tanh(),
        lambda x: torch.where(x[:, 0, 4, 4].mean() > x[:, 0, 24, 24].mean(), x.relu(), -x),
        lambda x: F.batch_norm(x, None, None, training=True).relu(),
        lambda x: x.relu() if len(x[x > 1.5]) % 2 else x.tanh(),
        lambda x: Doubling.apply(x).relu(),
    ],
)
def test_models_that_depend_on_their_batch_run_one_image_at_a_time(function):
    check(Lambda(function), batch=0)


def test_the_model_is_left_as_it_was_and_weights_are_never_cached():
    model, x = classifier("resnet8w8").train(), torch.randn(3, 32, 32)
    model.branches[0].stage1.eval()
    state, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    precision = torch.backends.cudnn.conv.fp32_precision
    with torch.autocast("cpu"):
        first = cilref.extract_interactions(model, x, 1, PATCHES)
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert [m.training for m in model.modules()] == modes
    assert torch.backends.cudnn.conv.fp32_precision == precision
    assert_close(first, definition(model.eval(), x, x * 0, PATCHES), atol=2e-5, rtol=0)
    model.branches[0].stem[0].weight.data.neg_()
    second = cilref.extract_interactions(model, x, 1, PATCHES)
    assert_close(second, definition(model, x, x * 0, PATCHES), atol=2e-5, rtol=0)


def test_a_constant_model_gives_all_interactions():
    effects = cilref.extract_interactions(Lambda(lambda x: x * 0), torch.randn(3, 16, 16), 0)
    assert effects.shape == (4096,) and effects.dtype == torch.float64
    assert effects[1:].abs().max() < 1e-3 < effects[0].abs()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"patches": range(40)}, "limit is 16"),
        ({"patches": [1, 1]}, "distinct"),
        ({"patches": [64]}, "distinct cells in 0..63"),
        ({"patches": [[1, 2], [2, 3]]}, "cell 2 is used twice"),
        ({"patches": [[1, -1]]}, "cell -1 is outside"),
        ({"patches": [[1], []]}, "one or more"),
        ({"patches": [[1.5]]}, "a cell's number"),
        ({"patches": [[[0, 1], [8, 9]]]}, "a cell's number"),
        ({"model": "resnet18"}, "a module or a function"),
        ({"model": lambda x: (x[:, 0, 0], x[:, 1, 0])}, r"lambda x: model\(x\)\[0\]"),
        ({"model": lambda x: (x[:, 0, 0].squeeze(), x[:, 1, 0])}, "only one part"),
        ({"model": lambda x: {"out": x[:, 0, 0]}}, r"a dict of \['out'\]"),
        ({"model": lambda x: F.pad(x[:, 0, 0], [1, 0], value=-torch.inf)}, "−inf to that class"),
        ({"max_order": 0}, "max_order is a whole number"),
        ({"max_order": 1.5}, "max_order is a whole number"),
        ({"baseline": torch.zeros(2, 5)}, r"baseline of shape \[2, 5\]"),
        ({"image": np.zeros((3, 16, 16), np.uint8)}, "must be floats"),
        ({"label": 3}, "label 3"),
        ({"image": torch.zeros(1, 3, 16, 16)}, r"\[C, H, W\]"),
        ({"model": Lambda(lambda x: F.dropout(x, training=True))}, "different outputs"),
        ({"model": Lambda(lambda x: x / 0)}, "not all finite"),
        ({"model": nn.Conv2d(3, 3, 1)}, "must return logits"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    arguments = {
        "model": Lambda(F.relu),
        "image": torch.randn(3, 16, 16),
        "label": 0,
        "patches": [9],
    }
    with pytest.raises(ValueError, match=cause):
        cilref.extract_interactions(**arguments | change)


def network():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4 * 14 * 14, 5))


def assert_measures(model, reference, dtype=torch.float32):
    """`model` gives what the one-image loop gives for `reference`."""
    x = torch.randn(3, 16, 16)
    found = cilref.extract_interactions(model, x.to(dtype), 1, PATCHES)
    assert_close(found, definition(reference, x, x * 0, PATCHES), atol=2e-5, rtol=0)


@pytest.mark.parametrize("unseen", [-1000, -1e30, -torch.inf])
@pytest.mark.parametrize("fault", [None, "batch statistics", "batch size"])
def test_masked_classes_hide_nothing(unseen, fault):
    for seed in range(2):
        torch.manual_seed(seed)
        net = network().eval()
        net[1] = nn.BatchNorm2d(4, track_running_stats=fault != "batch statistics").eval()

        def model(x, net=net):
            logits = net(x) * (1.02 if fault == "batch size" and len(x) > 3 else 1)
            return logits.index_fill(1, torch.tensor([3, 4]), unseen)

        assert_measures(model, model)


def with_flags(net, x):
    with torch.backends.cudnn.flags(enabled=False):
        return net(x)


def with_autocast(net, x):
    with torch.autocast("cpu"):
        return net(x)


def with_its_own_eval(net, x):
    mode, logits = net.training, net.eval()(x)
    net.train(mode)
    return logits


@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: {"logits": net(x), "features": x.flatten(1)}["logits"],
        lambda net, x: F.dropout(net.forward(x), training=net.training),
        lambda net, x: net(x).squeeze(),
        lambda net, x: list(net(x).split(2, dim=1)),
        lambda net, x: (x, net(x), [x, x], None, x.sum()),
        lambda net, x: SimpleNamespace(logits=net(x)),
        lambda net, x: net(x + 0 * torch.rand(())),
        lambda net, x: nn.DataParallel(net)(x),
        with_flags,
        with_autocast,
        with_its_own_eval,
    ],
)
def test_a_function_around_a_network_in_train_mode(call, caplog):
    net, x = network(), torch.randn(3, 16, 16)
    reference, state = copy.deepcopy(net).eval(), torch.get_rng_state()
    found = cilref.extract_interactions(lambda x: call(net, x), x, 1, PATCHES)
    assert torch.equal(torch.get_rng_state(), state) and "one image at a time" not in caplog.text
    assert_close(found, definition(reference, x, x * 0, PATCHES), atol=2e-5, rtol=0)
    assert_close(net.state_dict(), reference.state_dict(), atol=0, rtol=0)
    assert all(module.training for module in net.modules())


@pytest.mark.parametrize("dtypes", [(torch.float64, torch.float32), (torch.float32, torch.float64)])
def test_the_image_goes_to_where_a_hidden_network_is(device, dtypes):
    reference = network().eval()
    net = copy.deepcopy(reference).to(device, dtypes[0])
    assert_measures(lambda x: net(x), reference, dtypes[1])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_is_measured_in_float32(half):
    reference = network().to(half).float().eval()
    net = copy.deepcopy(reference).to(half)
    assert_measures(torch.jit.script(net), reference)
    net[0].float()
    assert_measures(net, reference)
    assert_measures(lambda x: net[1:](net[0](x).to(half).half()), reference)
    for model in (net, reference):
        nn.utils.weight_norm(model[5])
    reference.load_state_dict(net.state_dict())
    assert_measures(net, reference)
    assert [net[0].weight.dtype, net[5].weight_v.dtype] == [torch.float32, half]


@pytest.mark.slow
def test_compiled_models_run_eagerly():
    net, graphs = network(), []
    compiled = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)
    for model in (compiled, lambda x: compiled(x)):
        assert_measures(model, copy.deepcopy(net).eval())
    assert not graphs
    compiled(torch.randn(2, 3, 16, 16))
    assert graphs


class Merging(nn.Linear):
    """As LoRA: `eval()` adds an update to the weight, and `train()` takes it off again."""

    merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -0.1 if mode else 0.1
            self.merged = not mode
        return super().train(mode)


def test_modes_that_are_more_than_a_flag():
    net = nn.Sequential(torch.jit.script(network()), Merging(5, 3))
    state = copy.deepcopy(net.state_dict())
    assert_measures(lambda x: net(x), copy.deepcopy(net).eval())
    assert_close(net.state_dict(), state, atol=0, rtol=0)
    assert all(module.training for module in net.modules()) and not net[1].merged


class Flagged(nn.Linear):
    """Its mode is a flag of its own, and it is called by another method than `forward`."""

    shift = 5

    def train(self, mode=True):
        self.shift = 5 if mode else 0
        return super().train(mode)

    def predict(self, x):
        return F.linear(x.flatten(1) + self.shift, self.weight).tanh()


def test_a_model_that_is_reached_without_calling_it():
    merging, scripted = nn.Sequential(network(), Merging(5, 3)), torch.jit.script(network())
    holder = SimpleNamespace(net=Flagged(768, 3))
    for net, call in [
        (merging, lambda x: merging.forward(x)),
        (scripted, lambda x: scripted(x)),
        (holder.net, holder.net.predict),
        (holder.net, functools.partial(lambda h, x: h.net.predict(x), holder)),
    ]:
        state, twin = copy.deepcopy(net.state_dict()), copy.deepcopy(net).eval()
        assert_measures(call, getattr(twin, "predict", twin))
        assert_close(net.state_dict(), state, atol=0, rtol=0)
        assert net.training


class Lazy(nn.Linear):
    """It fills a buffer at its first prediction, as an LDA head does."""

    def __init__(self):
        super().__init__(768, 3)
        self.register_buffer("cached", torch.zeros(3, 768))
        self.stale = True

    def forward(self, x):
        if self.stale:
            self.cached, self.stale = 2 * self.weight, False
        return x.flatten(1) @ self.cached.T


@pytest.mark.parametrize("float64", [False, True])
def test_a_head_that_fills_a_buffer_lazily_still_works_afterwards(float64):
    net, x = Lazy(), torch.randn(2, 3, 16, 16)
    expected = copy.deepcopy(net)(x)
    with measurable(net, float64) as f:
        assert_close(f(x).float(), expected)
    assert torch.equal(net(x), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [lambda net: net, lambda net: lambda x: net(x.float()), torch.jit.script]
)
def test_any_model_can_run_in_float64(wrap):
    net, x = network(), torch.randn(3, 16, 16)
    with measurable(wrap(net), float64=True) as f:
        f(x[None].numpy())
        logits = all_outputs(f, f.placed(x), f.placed(x * 0), patch_variables(PATCHES, 16, 16), 4)
    assert net.training and net[0].weight.dtype == torch.float32
    expected = definition(net.double().eval(), x.double(), x.double() * 0, PATCHES)
    assert_close(harsanyi(log_odds(logits, 1)), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "end",
    [
        nn.Softmax(1),
        nn.Sigmoid(),
        lambda z: (500 * z).softmax(1),
        lambda z: z.softmax(1)[:, :3],
        lambda z: [part.sigmoid() for part in z.split(2, 1)],
        lambda z: z.exp() / z.exp().sum(1, keepdim=True),
    ],
)
def test_probabilities_are_refused(end):
    net = network()
    with pytest.raises(InputError, match="returns probabilities"):
        cilref.extract_interactions(lambda x: end(net(x)), torch.randn(3, 16, 16), 1, PATCHES)


def test_what_only_looks_like_probabilities_is_measured():
    net = network().eval()
    assert_measures(lambda x: net(x).softmax(1).log(), net)
    assert_measures(*[lambda x: net(x).tanh().abs()] * 2)
    effects = cilref.extract_interactions(
        lambda x: F.pad(x[:, 0, 0, :1], [0, 1]), torch.ones(1, 8, 8), 0, [0]
    )
    assert effects.tolist() == [0, 1]


@pytest.mark.parametrize(
    "baseline", [[0.1, 0.2, 0.3], np.array([0.1, 0.2, 0.3]).reshape(1, 3, 1, 1), np.float32(0.2)]
)
def test_numpy_images_and_baselines_that_broadcast(baseline):
    net, x = network().eval(), torch.randn(3, 16, 16)
    whole = torch.as_tensor(baseline).float().view(-1, 1, 1).expand_as(x)
    found = cilref.extract_interactions(net, x.double().numpy()[:, ::-1], 1, PATCHES, baseline)
    assert_close(found, definition(net, x.flip(1), whole, PATCHES), atol=2e-5, rtol=0)


@pytest.mark.parametrize("function", [F.relu, lambda x: x.cumsum(2).relu(), lambda x: x - x.mean()])
@pytest.mark.parametrize("max_order", [1, 3, 4, 9])
def test_low_orders_equal_the_definition(function, max_order):
    check(Lambda(function), (8, 8), batch=0, max_order=max_order)


def test_all_outputs_leaves_out_high_orders_but_not_the_whole_image():
    net, x = network().eval(), torch.randn(3, 16, 16)
    with measurable(net) as f:
        game = f, x, x * 0, patch_variables(PATCHES, 16, 16), 4
        every, low = all_outputs(*game), all_outputs(*game, max_order=1)
    measured = orders(every.T) % 4 <= 1
    assert_close(low, every.where(measured[:, None], torch.nan), equal_nan=True)


def test_threads_that_measure_one_model():
    net, images = network(), torch.randn(8, 3, 16, 16)
    reference = copy.deepcopy(net).eval()
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda x: cilref.extract_interactions(net, x, 1, PATCHES), images)
    expected = [definition(reference, x, x * 0, PATCHES) for x in images]
    assert_close(list(found), expected, atol=2e-5, rtol=0)
    assert_close(net.state_dict(), reference.state_dict(), atol=0, rtol=0)
    assert net.training


def test_nothing_of_torchs_is_replaced_and_another_threads_model_keeps_training():
    net, other, before, seen = network(), network(), dict(vars(nn.Module)), []

    def model(x):
        (thread := threading.Thread(target=other, args=[torch.ones(2, 3, 16, 16)])).start()
        thread.join()
        seen.append(other.training and vars(nn.Module) == before)
        return net(x)

    assert_measures(model, copy.deepcopy(net).eval())
    assert seen and all(seen)


def test_all_outputs_takes_a_function_around_a_measurable_one():
    net, x = network().bfloat16(), torch.randn(3, 16, 16)
    with measurable(net) as f:
        logits = all_outputs(lambda x: f(x)[:, :3], x, x * 0, patch_variables(PATCHES, 16, 16), 4)
    expected = definition(lambda x: net.float().eval()(x)[:, :3], x, x * 0, PATCHES)
    assert_close(harsanyi(log_odds(logits, 1)), expected, atol=2e-5, rtol=0)


def test_a_failure_leaves_everything_as_it_was():
    net, b = network(), torch.backends
    flags = lambda: (b.cudnn.allow_tf32, b.cudnn.conv.fp32_precision)  # noqa: E731
    before = flags()
    with pytest.raises(InputError):
        cilref.extract_interactions(lambda x: net(x) * torch.nan, torch.randn(3, 16, 16), 0)
    assert flags() == before and net.training and torch.is_grad_enabled()


@pytest.mark.parametrize("channels", [1, 5])
def test_a_group_of_cells_is_masked_as_one(channels):
    model = nn.Sequential(nn.Conv2d(channels, 2, 5), nn.Tanh(), nn.Flatten(), nn.Linear(288, 3))
    x, groups = torch.randn(channels, 16, 16), [torch.tensor([0, 1]), 9, {10, 2}]
    by_cell = subset_sums(definition(model, x, x * 0, [0, 1, 9, 10, 2]))
    whole = [a + b + c for c in (0, 0b11000) for b in (0, 0b100) for a in (0, 0b11)]
    found = cilref.extract_interactions(model, x, 1, groups)
    assert_close(subset_sums(found), by_cell[whole], atol=2e-5, rtol=0)


@pytest.mark.slow
def test_a_fresh_process_is_as_if_cilref_had_not_run():
    """Once cuDNN's own flags have been set, they never again follow the global one."""
    code = """
import sys, torch, cilref
b, seen = torch.backends, set()
flags = lambda: (b.cudnn.conv.fp32_precision, b.cuda.matmul.fp32_precision)
def with_each_setting():
    for b.fp32_precision in ("ieee", "tf32", "none"):
        yield flags()
def model(x):
    seen.update(flags())
    return x.relu().mean((2, 3))
before = list(with_each_setting())
cilref.extract_interactions(model, torch.randn(3, 8, 8), 0)
assert seen == {"ieee"} and list(with_each_setting()) == before and b.cudnn.allow_tf32
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
