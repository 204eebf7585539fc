"""`extract_interactions` picks a path that is right for the model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from enumerating import PATCHES, Lambda, check, classifier, definition
from torch import nn
from torch.testing import assert_close

import cilref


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
