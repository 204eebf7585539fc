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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import cilref
from cilref.config import RunError
from cilref.enumeration import batches, convolutions, layouts, sharing, tables, winograd
from cilref.enumeration.batches import plain_outputs, shared_outputs
from cilref.enumeration.modes import exact_mode
from cilref.enumeration.notices import say_once
from cilref.interactions import harsanyi, log_odds, patch_variables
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


@pytest.mark.parametrize(
    ("name", "n"), [("resnet8", 5), pytest.param("resnet20", 4, marks=pytest.mark.slow)]
)
def test_sharing_has_at_most_twice_the_plain_error(name, n, device):
    shared, plain = errors(name, 32, n, 3, device)
    assert shared <= 2 * plain


@pytest.mark.slow
def test_with_winograd_it_has_at_most_four_times_the_plain_error():
    """The bound of docs/performance.md. The plain loop's own error depends on the processor."""
    shared, plain = errors("resnet18", 32, 4, 8, "cpu")
    assert shared <= 4 * plain


@pytest.mark.parametrize(("channels", "side"), [(128, 16), (256, 8), (512, 4)])
def test_winograds_rounding_in_one_layer(channels, side):
    """It grows with the length of the sum: we measure up to 8e-8 √channels."""
    x, weight = torch.randn(side, side, 8, channels).relu(), torch.randn(channels, channels, 3, 3)
    exact = F.conv2d(x.permute(2, 3, 0, 1).double(), weight.double(), padding=1)
    found = winograd.convolve(x, winograd.kernel_of(weight), torch.zeros(channels))
    assert (found.permute(2, 3, 0, 1) - exact).norm() / exact.norm() < 1e-7 * channels**0.5


def test_a_deep_network_goes_dense_where_tables_stop_paying(monkeypatch):
    """It then still folds BatchNorm, and computes channels-last."""
    forms, convolve = [], convolutions.compute

    def noting(run, conv, plus=None):
        source = conv.source
        forms.append((source.by_image, source.layout.rows / len(source.layout.sees) / 256))
        assert conv.norm
        assert not source.by_image or source.images().stride(1) == 1
        return convolve(run, conv, plus)

    monkeypatch.setattr(convolutions, "compute", noting)
    x, variables = torch.randn(3, 32, 32), patch_variables(draw_patches(8), 32, 32)
    game = x, x * 0, variables, 8, torch.arange(256)
    with torch.no_grad():
        assert len(next(sharing.outputs(classifier("resnet32"), *game, 16, 2**26))) == 16
    dense = [by_image for by_image, _ in forms[-33:]]  # of the pass that reached the end
    assert dense == sorted(dense) and 12 <= sum(dense) <= 24
    assert max(share for by_image, share in forms if not by_image) < 0.5


def test_the_operation_that_ends_sharing_is_named_once(caplog):
    say_once.cache_clear()
    for model in (classifier("resnet8w8"), *(Lambda(lambda x: x.cumsum(2)) for _ in range(2))):
        cilref.extract_interactions(model, torch.randn(3, 32, 32), 0, [9, 10])
    assert len(caplog.messages) == 1 and "`cumsum`" in caplog.text


def as_on_cuda():
    raise torch.OutOfMemoryError


def as_on_mps():
    raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")


def as_in_cublas():
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def as_in_cudnn():
    raise RuntimeError("GET was unable to find an engine to execute this computation")


@pytest.mark.parametrize(
    "run_out", [as_on_cuda, as_on_mps, as_in_cublas, as_in_cudnn, lambda: torch.empty(2**60)]
)
@pytest.mark.parametrize("path", [plain_outputs, shared_outputs])
def test_out_of_memory_halves_the_batch(path, run_out, monkeypatch):
    def model(x):
        sizes.append(len(x))
        x = x.flatten(1)
        if len(x) > room:
            run_out()
        return x.cumsum(1)[:, ::99]

    monkeypatch.setattr(batches, "_halvings", Counter())
    game = *torch.randn(2, 3, 16, 16), patch_variables(draw_patches(7), 16, 16), 7
    room, sizes = 1000, []
    expected = plain_outputs(model, *game)
    room = 20
    assert torch.equal(path(model, *game), expected) and sizes[-8:] == [16] * 8
    room = 0
    with pytest.raises(RunError, match="even for one masked input"):
        path(model, *game)
    with pytest.raises(RunError, match="even for one masked input"):
        cilref.extract_interactions(model, game[0], 0)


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
    assert layout.find(position[:, None], subset | unseen)[:, 0].tolist() == [*range(len(rows))]
    assert layouts.grid(layout, subset | unseen).gather(0, position[None])[0].diff().eq(1).all()


def submasks(bits):
    found = [0]
    for bit in (2**i for i in range(19) if bits >> i & 1):
        found += [S + bit for S in found]
    return found


def passes_worth(model, size=32, **settings):
    """The arithmetic of one call, in forward passes of one image."""
    x = torch.randn(3, size, size)
    with FlopCounterMode(display=False) as one:
        model(x[None])
    with FlopCounterMode(display=False) as all_subsets:
        cilref.extract_interactions(model, x, 0, **settings)
    return all_subsets.get_total_flops() / one.get_total_flops()


class Padded(nn.Module):
    def __init__(self, shortcut):
        super().__init__()
        self.shortcut, self.conv = shortcut, nn.Conv2d(4, 8, 3, 2, 1)

    def forward(self, x):
        return F.relu(self.shortcut(x) + self.conv(x), inplace=True)


@pytest.mark.parametrize(
    "shortcut",
    [
        nn.Conv2d(4, 8, 1, 2),
        lambda x: torch.cat((y := F.avg_pool2d(x, 1, 2), y.mul(0)), 1),  # PyCIL's
        lambda x: torch.cat([y := x[:, :, ::2, ::2], torch.zeros_like(y)], dim=1),
        lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2), "constant", 0),
    ],
)
def test_every_usual_shortcut_is_shared_and_needs_no_test_of_batching(shortcut):
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    model, sizes = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), Padded(shortcut), *ends), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    cilref.extract_interactions(model, torch.randn(3, 32, 32), 0)
    assert sizes == [1, 4096]
    assert passes_worth(model) < 20
    check(model, (15, 16))
    check(model, (8, 8), [9, 10, 17, 18], limit=100)


def test_low_orders_take_less_arithmetic_and_never_more():
    vit = torchvision.models.VisionTransformer(16, 8, 1, 1, 8, 8, num_classes=3).eval()
    assert passes_worth(vit, 16, max_order=3) < 4096 / 11
    shallow = classifier("resnet8w8")
    assert passes_worth(shallow, max_order=3) <= passes_worth(shallow) < 4096 / 60


def test_tables_too_large_to_hold_are_cut_into_batches(monkeypatch):
    monkeypatch.setattr(tables, "_PRODUCTS", 1)
    for max_order in (None, 2):
        check(classifier("resnet8w8"), patches=draw_patches(6), limit=70_000, max_order=max_order)


@pytest.mark.parametrize(("height", "width"), [(1, 2), (4, 4), (7, 7), (8, 5), (3, 14)])
def test_winograd_equals_the_convolution(height, width):
    x, weight, bias = (torch.randn(s).double() for s in [(2, 3, height, width), (5, 3, 3, 3), 5])
    found = winograd.convolve(x.permute(2, 3, 0, 1).contiguous(), winograd.kernel_of(weight), bias)
    assert_close(found.permute(2, 3, 0, 1), F.conv2d(x, weight, bias, padding=1))


SMALL = {"mobilenet_v3_small": {"width_mult": 0.25}, "shufflenet_v2_x0_5": {}, "squeezenet1_1": {}}
LARGE = {
    "googlenet": {"init_weights": False, "aux_logits": False, "transform_input": True},
    "mobilenet_v2": {"width_mult": 0.25},
    **{name: {} for name in "resnet18 efficientnet_b0 densenet121".split()},
    # With the usual eps, its random weights magnify rounding until batches seem to mix.
    "regnet_y_400mf": {"norm_layer": lambda width: nn.BatchNorm2d(width, eps=1)},
    **{name: {} for name in "alexnet convnext_tiny resnext50_32x4d".split()},
}


@pytest.mark.parametrize(
    "name", [*SMALL, *(pytest.param(n, marks=pytest.mark.slow) for n in LARGE)]
)
def test_torchvision_families(name, caplog):
    say_once.cache_clear()
    model = torchvision.models.get_model(name, num_classes=4, **(SMALL | LARGE)[name])
    check(settled(model, 64), (64, 64), [18, 45], batch=2)
    assert "one image at a time" not in caplog.text


def test_transformers():
    vit = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3)
    nn.init.normal_(vit.heads.head.weight)
    check(vit)
    check(vit, patches=draw_patches(6), max_order=2)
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
        nn.Sequential(
            Padded(lambda x: torch.cat([x, x.tanh()], 1)[:, :, ::2, ::2]), nn.Conv2d(8, 4, 1)
        ),
    ]
    return chance.choices(layers, [6, 1, 2, 1, 3, 3, 2, 1, 1, 1, 1, 4, 3])[0]


@pytest.mark.parametrize("seed", range(30))
def test_random_networks(seed, monkeypatch):
    chance = random.Random(seed)
    limit = chance.choice([1000, 15_000, 30_000, 2**26])
    monkeypatch.setattr(tables, "_PRODUCTS", chance.choice([1, 2**21]))
    costs = chance.choice([(0, 0), (0, 1), (12, 20)])  # so that it goes dense at any layer
    monkeypatch.setattr(convolutions, "_WRITE", costs[0])
    monkeypatch.setattr(convolutions, "_GATHER", costs[1])
    layers = [random_layer(chance) for _ in range(chance.randint(1, 7))]
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    model = settled(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *layers, *ends))
    size = chance.randint(9, 20), chance.randint(9, 20)
    patches = chance.sample(range(64), chance.randint(1, 4))
    check(model, size, patches, chance.choice([2, 4, 16]), limit, chance.choice([None, 1]))


def test_more_subsets_than_one_pass_holds(monkeypatch):
    monkeypatch.setattr(sharing, "_POOLED_BATCH", 8)
    check(classifier("resnet8w8"), patches=draw_patches(5))


@pytest.mark.parametrize("max_order", [None, 1])
def test_wide_layers_take_winograd(max_order, monkeypatch):
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *a: calls.append(1) or convolve(*a))
    wide = [nn.Conv2d(3, 128, 7, 2, 3), *(nn.Conv2d(128, 128, 3, padding=1) for _ in range(2))]
    model = nn.Sequential(*wide[:2], nn.ReLU(), wide[2], nn.AdaptiveAvgPool2d(1), nn.Flatten())
    check(model, (8, 8), max_order=max_order)
    assert calls


def changed_through_a_view(x):
    x[:, :2].mul_(-2)
    return x.relu()


def changed_through_a_shared_view(x):
    x[:, :, ::2, ::2].mul_(-2)
    return x.relu()


def changed_under_a_view(x):
    view = x[:, :, ::2, ::2]
    x.relu_()
    return view.tanh()


def changed_after_it_was_read(x):
    later = F.conv2d(x, torch.ones(4, 4, 1, 1, dtype=x.dtype))
    x.relu_()
    return (later + x).tanh()


@pytest.mark.parametrize(
    "function",
    [
        changed_through_a_view,
        changed_through_a_shared_view,
        changed_under_a_view,
        changed_after_it_was_read,
        lambda x: x * x.mean((2, 3))[:, [3, 0, 0, 1]].sigmoid()[:, :, None, None],
        lambda x: torch.cat([x, x.relu()], dim=2),
        lambda x: x[:, :, 1::2, :-1].relu(),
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


@pytest.mark.parametrize(
    "wide",
    [nn.MaxPool2d(13, 1, 6), nn.AvgPool2d(15, 1), nn.Conv2d(4, 4, 15, padding=7)],
    ids=["max", "mean", "convolution"],
)
@pytest.mark.parametrize("max_order", [None, 1])
def test_a_wide_window_of_stride_1_takes_bounded_memory(wide, max_order):
    """Unbounded, the indices for these 12 patches take several GB."""

    class Bounded(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            is_index = isinstance(result, torch.Tensor) and result.dtype == torch.long
            if is_index and result.numel() > 2**24:
                pytest.fail(f"an index of {list(result.shape)}")
            return result

    model = Lambda(lambda x: wide(x).tanh())
    x = torch.randn(3, 24, 24)
    patches = [18, 19, 20, 21, 26, 27, 28, 29, 34, 35, 36, 37]
    with Bounded():
        found = cilref.extract_interactions(model, x, 1, patches, max_order=max_order)
    with exact_mode(model):
        logits = plain_outputs(model, x, x * 0, patch_variables(patches, 24, 24), 12, 1)
    singles = [2**i for i in range(12)]
    assert_close(found[singles], harsanyi(log_odds(logits, 1))[singles], atol=2e-5, rtol=0)
