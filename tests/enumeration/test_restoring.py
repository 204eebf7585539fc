"""Measuring leaves the user's model and process as they were."""

import copy
import random
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from enumerating import PATCHES, definition
from torch import nn
from torch.testing import assert_close

import cilref
from cilref.config import InputError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SHIFT = torch.zeros(3, 1, 1)


def network(first):
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    return nn.Sequential(first, *layers)


def track(model):
    """A tracker also runs the model in float64, for its rounding floor."""
    with cilref.Tracker("run", 1, variables=3) as tracker:
        tracker.add(model, (torch.randn(6, 3, 8, 8), torch.arange(6) % 2))


def extract(model):
    return cilref.extract_interactions(model, torch.randn(3, 8, 8), 1, PATCHES)


class Storing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(3, 1, 1)
        self.nested = {"means": [torch.zeros(3, 1, 1)]}
        self.helper = SimpleNamespace(mean=torch.zeros(3, 1, 1), calls=0)
        self.scale = nn.Parameter(torch.full([3, 1, 1], 2.0))
        self.recent = deque(maxlen=2)

    def forward(self, x):
        self.mean = self.mean.to(x.device)
        self.nested["means"][0] = self.nested["means"][0].to(x)
        self.helper.mean = self.helper.mean.to(x.device)
        self.helper.calls += 1
        self.scale.data = self.scale.data.clamp(max=1)
        self.features = x
        self.recent.append(x)
        return (x - self.mean - self.nested["means"][0] - self.helper.mean) * self.scale


CALLS = {
    "module": lambda net: net,
    "function": lambda net: lambda x: net(x),
    "method": lambda net: net.forward,
    "far away": lambda net: (lambda f: lambda x: f(x))(
        (lambda f: lambda x: f(x))(lambda x: net(x))
    ),
}


@pytest.mark.parametrize("measure", [extract, track])
@pytest.mark.parametrize("call", CALLS)
def test_what_forward_stores_is_put_back(call, measure):
    net = network(Storing())
    first = net[0]
    held = first.mean, first.nested["means"][0], first.helper.mean
    memory = first.scale.data_ptr()
    measure(CALLS[call](net))
    assert first.mean is held[0] and first.nested["means"][0] is held[1]
    assert first.helper.mean is held[2] and first.helper.calls == 0
    assert first.scale.data_ptr() == memory and first.scale.eq(2).all()
    assert not hasattr(first, "features") and not first.recent
    assert net(torch.randn(2, 3, 8, 8)).dtype == torch.float32


def test_what_a_function_or_a_hook_stores_is_put_back_but_its_log_is_kept():
    net = network(nn.Identity())
    mean = original = torch.zeros(3, 1, 1)
    shift, features, log = SHIFT, {}, []
    net[1].register_forward_hook(lambda _, __, output: features.update(conv=output))

    def model(x):
        global SHIFT
        nonlocal mean
        SHIFT = SHIFT.to(x.device)
        mean = mean.to(x.device)
        log.append(len(x))
        return net.to(x.device)(x - mean - SHIFT)

    track(model)
    assert mean is original and SHIFT is shift and not features and log
    assert net[1].weight.dtype == torch.float32


class Learning(nn.Module):
    def __init__(self, rate: float):
        super().__init__()
        self.rate = rate
        self.calls = 0
        self.register_buffer("mean", torch.zeros(3, 1, 1))

    def forward(self, x):
        self.calls += 1
        self.mean.add_(x.abs().mean(dim=[0, 2, 3]).view(3, 1, 1))
        return x - self.rate * self.mean


@pytest.mark.parametrize("prepare", [nn.Module.eval, torch.jit.script])
@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_buffers_learn_nothing_even_if_the_model_is_refused(rate, prepare):
    first = Learning(rate)
    net = prepare(network(first))
    state = copy.deepcopy(net.state_dict())
    with pytest.raises(InputError, match="keeps a state") if rate else nullcontext():
        extract(net)
    assert_close(net.state_dict(), state, atol=0, rtol=0)
    assert next(net.children()).calls == 0


def test_a_script_that_is_reached_by_its_method_runs_in_eval_mode():
    net = network(nn.BatchNorm2d(3))
    x = torch.randn(3, 8, 8)
    expected = definition(copy.deepcopy(net).eval(), x, x * 0, PATCHES)
    script = torch.jit.script(net)
    for model in (script.forward, lambda x: script.forward(x)):
        assert_close(cilref.extract_interactions(model, x, 1, PATCHES), expected, atol=2e-5, rtol=0)
        assert script.training


def test_a_backward_pass_that_was_pending_still_works():
    net = network(Learning(0.0))
    loss = net(torch.randn(2, 3, 8, 8)).sum()
    track(net)
    loss.backward()
    assert net[1].weight.grad.any()


def test_a_model_that_mixes_and_stores_is_measured_in_its_own_precision():
    """The search for mixing runs it in float64 for a moment."""
    net = network(nn.Identity())
    state = {"mean": torch.zeros(3, 1, 1)}

    def model(x):
        state["mean"] = state["mean"].to(x.device)
        return net(F.batch_norm(x, None, None, training=True) - state["mean"])

    x = torch.randn(3, 8, 8)
    found = cilref.extract_interactions(model, x, 1, PATCHES)
    assert_close(found, definition(model, x, x * 0, PATCHES), atol=2e-5, rtol=0)


def test_no_random_generator_moves_on():
    net = network(nn.Identity())
    draws = []
    for measure in (lambda model: None, extract):
        random.seed(0)
        np.random.seed(0)
        measure(lambda x: net(x + 0 * random.random() * np.random.rand()))
        draws.append((random.random(), np.random.rand()))
    assert draws[0] == draws[1]


@pytest.mark.parametrize("loaded", [False, True])
def test_a_lazy_layer_still_works(loaded):
    net = network(nn.LazyConv2d(3, 1))
    if loaded:
        net.load_state_dict(network(nn.Conv2d(3, 3, 1)).state_dict())
    x = torch.randn(3, 8, 8)
    found = cilref.extract_interactions(net, x, 1, PATCHES)
    assert_close(found, definition(net, x, x * 0, PATCHES), atol=2e-5, rtol=0)
