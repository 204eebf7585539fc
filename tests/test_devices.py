"""GPUs: the simulated device catches planted faults, and cilref has none of them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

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
