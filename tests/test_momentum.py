import copy

import pytest
import torch
from torch import nn

from cilref.training import _Momentum


def train(model, optimiser, batches):
    """The last layer is used on odd batches only, and the rate changes."""
    for i in batches:
        x = torch.randn(5, 3, generator=torch.Generator().manual_seed(i))
        optimiser.param_groups[0]["lr"] = 0.1 / (1 + i)
        optimiser.zero_grad()
        model[: 1 + i % 2](x).square().mean().backward()
        optimiser.step()


def torchs(model):
    return torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=0.01, foreach=True)


def ours(model):
    return _Momentum(list(model.parameters()), weight_decay=0.01)


@pytest.mark.parametrize("first", [ours, torchs])
def test_it_takes_torchs_steps_and_resumes_from_either_state(first):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    expected = copy.deepcopy(model)
    train(expected, torchs(expected), range(7))

    train(model, before := first(model), range(3))
    (after := ours(model)).load_state_dict(before.state_dict())
    train(model, after, range(3, 7))
    assert all(map(torch.equal, model.parameters(), expected.parameters()))


def test_nothing_to_train_is_an_error():
    with pytest.raises(ValueError, match="frozen"):
        _Momentum([], weight_decay=0)
