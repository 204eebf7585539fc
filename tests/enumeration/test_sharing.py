"""Activation sharing against the definition."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import torchvision
from enumerating import Lambda, check, classifier, settled
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import cilref
from cilref.config import RunError
from cilref.enumeration import layouts, passes, paths, sharing, tables, winograd
from cilref.enumeration.classifiers import exact_mode
from cilref.enumeration.paths import plain_outputs, shared_outputs
from cilref.interactions import harsanyi, patch_variables
from cilref.splits import draw_patches


def errors(name, size, n, seeds, device):
    """Of the shared and the plain path against float64, summed over seeds, since one is luck."""
    total = torch.zeros(2).double()
    for seed in range(seeds):
        torch.manual_seed(seed)
        model, images = classifier(name, size).to(device), torch.randn(2, 3, size, size).to(device)
        game = patch_variables(draw_patches(n, seed), size, size), n
        with exact_mode(model):
            found = [path(model, *images, *game) for path in (shared_outputs, plain_outputs)]
            exact = plain_outputs(model.double(), *images.double(), *game)
        total += harsanyi((torch.stack(found) - exact).mT)[..., 1:].abs().mean((1, 2)).cpu()
    return total


@pytest.mark.parametrize(("name", "n"), [("resnet8", 5), ("resnet20", 4)])
def test_sharing_has_at_most_twice_the_plain_error(name, n, device):
    shared, plain = errors(name, 32, n, 6, device)
    assert shared <= 2 * plain


@pytest.mark.slow
@pytest.mark.parametrize("size", [32, 96])
def test_with_winograd_it_has_at_most_four_times_the_plain_error(size):
    """The bound of docs/performance.md. The plain loop's own error depends on the processor."""
    shared, plain = errors("resnet18", size, 4, 12, "cpu")
    assert shared <= 4 * plain


@pytest.mark.parametrize(("channels", "side"), [(128, 16), (256, 8), (512, 4)])
def test_winograds_rounding_in_one_layer(channels, side):
    """It grows with the length of the sum: we measure up to 8e-8 √channels."""
    x, weight = torch.randn(side, side, 8, channels).relu(), torch.randn(channels, channels, 3, 3)
    exact = F.conv2d(x.permute(2, 3, 0, 1).double(), weight.double(), padding=1)
    found = winograd.convolve(x, winograd.transform(weight), torch.zeros(channels))
    assert (found.permute(2, 3, 0, 1) - exact).norm() / exact.norm() < 1e-7 * channels**0.5


def test_several_images_share_a_pass():
    model, (baseline, *x) = classifier("resnet8w8").double(), torch.randn(5, 3, 32, 32).double()
    x, game = torch.stack(x), (baseline, patch_variables(draw_patches(5), 32, 32), 5)
    with torch.no_grad():
        expected = torch.cat([plain_outputs(model, image, *game) for image in x])
        for limit, count in ((2**26, 1), (70_000, 16)):
            found = list(sharing.outputs(model, x, *game, 8, limit))
            assert_close(torch.cat(found), expected)
            assert len(found) == count


def test_a_deep_network_goes_dense_where_tables_stop_paying(monkeypatch):
    """It then still folds BatchNorm, and computes channels-last."""
    forms, convolve = [], passes.Pass.convolve

    def noting(run, conv, plus=None):
        source = conv.source
        forms.append((source.by_image, source.layout.rows / len(source.layout.sees) / 256))
        assert conv.affine
        assert not source.by_image or source.images().stride(1) == 1
        return convolve(run, conv, plus)

    monkeypatch.setattr(passes.Pass, "convolve", noting)
    game = *torch.randn(2, 3, 32, 32), patch_variables(draw_patches(8), 32, 32), 8
    with torch.no_grad():
        assert len(next(paths.shared_passes(classifier("resnet32"), *game))) == 128
    dense = [by_image for by_image, _ in forms[-33:]]  # of the pass that reached the end
    assert dense == sorted(dense) and 12 <= sum(dense) <= 24
    assert max(share for by_image, share in forms if not by_image) < 0.5


def test_the_operation_that_ends_sharing_is_named_once(caplog):
    sharing.say_once.cache_clear()
    for model in (classifier("resnet8w8"), *(Lambda(lambda x: x.cumsum(2)) for _ in range(2))):
        cilref.extract_interactions(model, torch.randn(3, 32, 32), 0, [9, 10])
    assert len(caplog.messages) == 1 and "`cumsum`" in caplog.text


@pytest.mark.parametrize("path", [plain_outputs, shared_outputs])
def test_out_of_memory_halves_the_batch(path, monkeypatch):
    def model(x):
        sizes.append(len(x))
        x = x.flatten(1)
        if len(x) > room:
            raise torch.OutOfMemoryError
        return x.cumsum(1)[:, ::99]

    monkeypatch.setattr(paths, "_halvings", Counter())
    game = *torch.randn(2, 3, 16, 16), patch_variables(draw_patches(7), 16, 16), 7
    room, sizes = 1000, []
    expected = plain_outputs(model, *game)
    room = 20
    assert torch.equal(path(model, *game), expected) and sizes[-8:] == [16] * 8
    room = 0
    with pytest.raises(RunError, match="even for one masked input"):
        path(model, *game)


@pytest.mark.parametrize("seed", range(5))
def test_rows_and_subsets_by_the_bit(seed):
    chance = random.Random(seed)
    sees = [
        chance.getrandbits(19) & chance.getrandbits(19) & chance.getrandbits(19) for _ in "abcd"
    ]
    rows = [(p, S) for p, bits in enumerate(sees) for S in submasks(bits)]
    layout = layouts.Layout(2, 2, tuple(sees))
    position, subset = layouts.contents(layout)
    assert list(zip(position.tolist(), subset.tolist(), strict=True)) == rows
    unseen = chance.getrandbits(19) & ~layout.bits[position]
    assert layout.find(position, subset | unseen).tolist() == list(range(len(rows)))


def submasks(bits):
    found = [0]
    for bit in (2**i for i in range(19) if bits >> i & 1):
        found += [S + bit for S in found]
    return found


def test_sharing_is_the_default_and_saves_arithmetic():
    model, x = classifier("resnet8"), torch.randn(3, 32, 32)
    with FlopCounterMode(display=False) as one:
        model(x[None])
    with FlopCounterMode(display=False) as all_subsets:
        assert cilref.extract_interactions(model, x, 0).shape == (4096,)
    assert all_subsets.get_total_flops() < 4096 * one.get_total_flops() / 60


def test_tables_too_large_to_hold_are_cut_into_batches(monkeypatch):

    monkeypatch.setattr(tables, "_PRODUCTS", 1)

    check(classifier("resnet8"), patches=draw_patches(6), limit=70_000)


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
    limit = chance.choice([15_000, 30_000, 2**26])
    monkeypatch.setattr(tables, "_PRODUCTS", chance.choice([1, 2**21]))
    costs = chance.choice([(0, 0), (0, 1), (12, 20)])  # so that it goes dense at any layer
    monkeypatch.setattr(passes, "_WRITE", costs[0])
    monkeypatch.setattr(passes, "_GATHER", costs[1])
    layers = [random_layer(chance) for _ in range(chance.randint(1, 7))]
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    model = settled(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *layers, *ends))
    size = chance.randint(9, 20), chance.randint(9, 20)
    check(
        model,
        size,
        chance.sample(range(64), chance.randint(1, 4)),
        chance.choice([2, 4, 16]),
        limit,
    )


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
