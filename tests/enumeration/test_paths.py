"""Every fast path against the definition: the model on one masked image after another."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import cilref
from cilref.enumeration import sharing, tables, winograd
from cilref.enumeration.paths import exact_mode, plain_outputs, shared_outputs
from cilref.interactions import harsanyi, harsanyi_literal, log_odds, patch_variables
from cilref.networks import Network, linear, resnet
from cilref.splits import draw_patches

PATCHES = [9, 30, 27, 54]
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]


def settled(model, size=32):
    """With BatchNorm statistics and scales that are not the identity."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.affine:
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.2)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, size, size)], model)
    return model.eval()


def classifier(name, size=32):
    backbone, width = resnet(name, size)
    return settled(Network([backbone], linear(width, 10)), size)


@torch.no_grad()
def definition(model, x, baseline, patches, label=1):
    height, width = x.shape[1:]
    values = []
    for S in range(2 ** len(patches)):
        masked = x.clone()
        for i, cell in enumerate(patches):
            row, column = divmod(cell, 8)
            rows = slice(row * height // 8, (row + 1) * height // 8)
            columns = slice(column * width // 8, (column + 1) * width // 8)
            if not S >> i & 1:
                masked[:, rows, columns] = baseline[:, rows, columns]
        values.append(log_odds(model(masked[None])[0], label))
    return harsanyi_literal(torch.stack(values))


def check(model, size=(32, 32), patches=PATCHES, batch=4):
    """Both the public call, and the sharing path with no check to fall back on."""
    model, (x, baseline) = model.double().eval(), torch.randn(2, 3, *size).double()
    expected = definition(model, x, baseline, patches)
    assert_close(
        cilref.extract_interactions(model, x, 1, patches, baseline), expected, atol=1e-9, rtol=0
    )
    if batch:
        with torch.no_grad():
            passes = sharing.outputs(
                model, x, baseline, patch_variables(patches, *size), len(patches), batch
            )
            assert_close(
                harsanyi(log_odds(torch.cat(list(passes)), 1)), expected, atol=1e-9, rtol=0
            )


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv, self.head = function, nn.Conv2d(3, 4, 3), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.function(self.conv(x)).mean((2, 3)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_planted_and_is_the_only_interaction(device):
    class Planted(nn.Module):
        def forward(self, x):
            together = 3 * x[:, 0, 4, 4] * x[:, 0, 12, 12] * x[:, 0, 24, 24]  # cells 9, 27 and 54
            return torch.stack([together, torch.zeros_like(together)], dim=1)

    effects = cilref.extract_interactions(
        Planted(), torch.ones(3, 32, 32, device=device), 0, PATCHES
    )
    assert effects.tolist() == [3 * (S == 0b1101) for S in range(16)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "size", "n"), [("resnet8", 32, 8), ("resnet18", 32, 5), ("resnet18", 96, 5)]
)
def test_sharing_has_at_most_twice_the_plain_error(name, size, n, device):
    model, (x, baseline) = (
        classifier(name, size).to(device),
        torch.randn(2, 3, size, size).to(device),
    )
    variables = patch_variables(draw_patches(n), size, size)
    with exact_mode(model):
        plain, shared = (
            path(model, x, baseline, variables, n) for path in (plain_outputs, shared_outputs)
        )
        exact = plain_outputs(model.double(), x.double(), baseline.double(), variables, n)
    error = [(harsanyi(found.T) - harsanyi(exact.T)).abs().mean() for found in (shared, plain)]
    assert error[0] <= 2 * error[1]


def test_sharing_is_the_default_and_saves_arithmetic():
    model, x = classifier("resnet8"), torch.randn(3, 32, 32)
    with FlopCounterMode(display=False) as one:
        model(x[None])
    with FlopCounterMode(display=False) as all_subsets:
        assert cilref.extract_interactions(model, x, 0).shape == (4096,)
    assert all_subsets.get_total_flops() < 4096 * one.get_total_flops() / 60


def test_tables_too_large_to_hold_are_cut_into_batches(monkeypatch):
    monkeypatch.setattr(sharing, "_TABLE", 70_000)
    monkeypatch.setattr(tables, "_PRODUCTS", 1)
    monkeypatch.setattr(tables, "_MIN_BLOCK", 6)
    check(classifier("resnet8"), patches=draw_patches(6))


@pytest.mark.parametrize(("height", "width"), [(1, 2), (4, 4), (7, 7), (8, 5), (3, 14)])
def test_winograd_equals_the_convolution(height, width):
    x, weight, bias = (torch.randn(s).double() for s in [(2, 3, height, width), (5, 3, 3, 3), 5])
    found = winograd.convolve(x.permute(2, 3, 0, 1).contiguous(), winograd.transform(weight), bias)
    assert_close(found.permute(2, 3, 0, 1), F.conv2d(x, weight, bias, padding=1))


FAMILIES = {
    "efficientnet_b0": {},
    "googlenet": {"init_weights": False, "aux_logits": False, "transform_input": True},
    "mnasnet0_5": {}, "mobilenet_v2": {"width_mult": 0.25}, "mobilenet_v3_small": {},
    "regnet_y_400mf": {}, "resnet18": {}, "shufflenet_v2_x0_5": {},
    "squeezenet1_1": {},
}  # fmt: skip
LARGE = [
    "alexnet",
    "convnext_tiny",
    "densenet121",
    "resnext50_32x4d",
    "vgg11_bn",
    "swin_t",
    "wide_resnet50_2",
    "efficientnet_v2_s",
]


@pytest.mark.parametrize(
    "name", [*FAMILIES, *(pytest.param(n, marks=pytest.mark.slow) for n in LARGE)]
)
def test_torchvision_families(name):
    model = torchvision.models.get_model(name, num_classes=4, **FAMILIES.get(name, {}))
    check(settled(model, 64), (64, 64), [18, 45], batch=2)


def test_transformers():
    vit = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3)
    nn.init.normal_(vit.heads.head.weight)
    check(vit)
    check(torchvision.models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [4, 4], num_classes=3))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))

    def forward(self, x):
        out = self.body(x)
        out += x
        return out


def random_layer(chance):
    def pair(low, high):
        return chance.randint(low, high), chance.randint(low, high)

    flag, groups = chance.random() < 0.5, chance.choice([1, 1, 2])
    layers = [
        nn.Conv2d(4, 4, pair(1, 3), pair(1, 3), pair(2, 4), pair(1, 2), groups, bias=flag),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode=chance.choice(["replicate", "circular"])),
        nn.MaxPool2d(pair(2, 3), pair(1, 2), 1, ceil_mode=flag),
        nn.AvgPool2d(2, pair(1, 2), 1),
        nn.BatchNorm2d(4, affine=flag),
        nn.ReLU(flag),
        nn.SiLU(flag),
        nn.GELU(),
        nn.Dropout(),
        nn.GroupNorm(2, 4),
        torchvision.ops.SqueezeExcitation(4, 2),
        Residual(),
    ]
    return chance.choices(layers, [6, 1, 2, 1, 3, 3, 2, 1, 1, 1, 1, 4])[0]


@pytest.mark.parametrize("seed", range(60))
def test_random_networks(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(sharing, "_TABLE", chance.choice([15_000, 30_000, 2**26]))
    layers = [random_layer(chance) for _ in range(chance.randint(1, 7))]
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    model = settled(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *layers, *ends))
    size = chance.randint(9, 20), chance.randint(9, 20)
    check(model, size, chance.sample(range(64), chance.randint(1, 4)), chance.choice([2, 4, 16]))


def test_more_subsets_than_one_pass_holds(monkeypatch):
    monkeypatch.setattr(sharing, "_POOLED_BATCH", 8)
    check(classifier("resnet8w8"), patches=draw_patches(5))
    check(classifier("resnet18"), patches=draw_patches(4))


def changed_through_a_view(x):
    x[:, :2].mul_(-2)
    return x.relu()


def changed_after_it_was_read(x):
    later = F.conv2d(x, torch.ones(4, 4, 1, 1, dtype=x.dtype))
    x.relu_()
    return (later + x).tanh()


@pytest.mark.parametrize(
    "function",
    [
        changed_through_a_view,
        changed_after_it_was_read,
        lambda x: (1 - x * x / 3).relu() * torch.arange(4).to(x).view(1, 4, 1, 1),
        lambda x: (x + torch.arange(30).to(x) / 9).relu(),
        lambda x: F.avg_pool2d(x.relu(), 3, 2).sigmoid(),
        lambda x: F.conv2d(x, torch.ones(4, 4, 3, 3).to(x) / 9, padding="same").tanh(),
        lambda x: F.relu(torch.add(x, x.tanh(), alpha=-3)),
        lambda x: x.view(len(x), 4, -1).softmax(-1).view(x.shape) * x,
    ],
)
def test_unusual_operations(function):
    check(Lambda(function))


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
