"""A model is batched only if it keeps the images apart, and then it is."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from enumerating import PATCHES, Lambda, check, classifier, definition
from torch import nn
from torch.testing import assert_close

import cilref
from cilref.enumeration.notices import say_once
from cilref.learners import RidgeHead


@pytest.fixture
def runs_alone(caplog):
    """Whether a model is measured one image at a time."""

    def ask(model, size=8):
        say_once.cache_clear()
        caplog.clear()
        cilref.extract_interactions(model, torch.randn(3, size, size), 1, [9, 27])
        return "one image at a time" in caplog.text

    return ask


def rows(x):
    return torch.arange(len(x))


def written(x, place, values):
    y = torch.zeros(x.shape, dtype=x.dtype)
    y[place] = values
    return y


def attention(x):
    return F.scaled_dot_product_attention(x, x, x)


# Each maps [B, 4, 6, 6] to the same shape.
APART = {
    "windows": lambda x: x.reshape(-1, 9).softmax(-1).view(x.shape),
    "batch last": lambda x: x.permute(1, 2, 3, 0).contiguous().cumsum(1).permute(3, 0, 1, 2),
    "batch inside": lambda x: (
        F.linear(x.transpose(0, 1).reshape(-1, 6), torch.ones(6, 6).to(x).tril() / 3)
        .view(4, -1, 6, 6)
        .transpose(0, 1)
    ),
    "two views": lambda x: sum(torch.cat([x, x.flip(3)]).tanh().chunk(2)),
    "there and back": lambda x: x.roll(1, 0).sin().roll(-1, 0),
    "attention": attention,
    "product": lambda x: torch.einsum("bcij,bckj->bcik", x, x) / 6,
    "instance norm": F.instance_norm,
    "group norm": lambda x: F.group_norm(x, 2),
    "layer norm": lambda x: F.rms_norm(F.layer_norm(x, [6, 6]), [6]),
    "resized": lambda x: F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode="bilinear"),
    "padded": lambda x: F.pad(F.pad(x, [1, 1, 1, 1], "reflect"), [-2, 0, -3, 1], value=2),
    "best channel": lambda x: x + x[rows(x), x.mean((2, 3)).argmax(1)][:, None],
    "gathered": lambda x: x.gather(1, x.argsort(1)),
    "scattered": lambda x: x.scatter(1, x.topk(2, 1).indices, 0.5),
    "looked up": lambda x: x + F.embedding(x.argmax(3), torch.eye(6).to(x)),
    "selected": lambda x: x.index_select(-1, torch.tensor([5, 0, 0, 1, 2, 3])),
    "one hot": lambda x: x + F.one_hot(x.argmax(3), 6),
    "written": lambda x: written(x, (slice(None), [0, 2]), x[:, :2]),
    "clipped": lambda x: x.clone().index_put_([x > 0.5], x.new_tensor(0.5)),
    "unused loss": lambda x: (x.tanh(), x.mean())[0],
}
MIXING = {
    "mean": lambda x: x - x.mean(0),
    "first": lambda x: x + x[:1],
    "neighbour": lambda x: x + x.roll(1, 0),
    "reversed": lambda x: x.flip(0),
    "reshaped": lambda x: x.transpose(0, 1).reshape(x.shape),
    "wide windows": lambda x: x.reshape(16, -1).softmax(1).view(x.shape),
    "gram": lambda x: x * (x.flatten(1) @ x.flatten(1).T).mean(1).view(-1, 1, 1, 1),
    "attention": lambda x: attention(x.transpose(0, 2)).transpose(0, 2),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "layer norm": lambda x: F.layer_norm(x, x.shape),
    "pooled": lambda x: F.avg_pool2d(x.transpose(0, 3), 3, 1, 1).transpose(0, 3),
    "sorted": lambda x: x.sort(0).values,
    "by value": lambda x: x[x.mean((1, 2, 3)).gt(9).long().sum(0, True) + rows(x)],
    "own row by luck": lambda x: x[x.mean((1, 2, 3)).gt(9).long() + rows(x)],
    "written": lambda x: written(x, slice(None), x[-1]),
    "through a view": lambda x: (y := x.clone(), y[0].add_(y[-1]))[0],
    "rarely": lambda x: torch.where(x.max() > 99, -x, x),
    "item": lambda x: -x if x[0, 0, 0, 0] > 99 else x,
    "tolist": lambda x: x * max(1, *x.amax((1, 2, 3)).div(99).tolist()),
    "numpy": lambda x: x * max(1, x.numpy().max().item() / 99),
    "new tensor": lambda x: x * torch.tensor([x.max() / 99]).clamp(min=1).to(x),
    "old tensor": lambda x: x * torch.Tensor([x.max() / 99]).clamp(min=1).to(x),
    "equal": lambda x: -x if torch.equal(x, x.relu()) else x,
    "classes": lambda x: x * F.one_hot(x.gt(99).long()).shape[-1],
    "count": lambda x: x * (1 + len(x[x > 99])),
    "unknown": lambda x: torch.renorm(x, 2, 1, 99),
}


@pytest.mark.parametrize("name", APART)
def test_what_keeps_images_apart_is_batched(name, runs_alone):
    assert not runs_alone(Lambda(APART[name]))


@pytest.mark.parametrize("name", MIXING)
def test_what_mixes_is_found_even_if_the_masked_images_do_not_show_it(name, runs_alone):
    assert runs_alone(Lambda(MIXING[name]))
    check(Lambda(MIXING[name]), (8, 8), [9, 27], batch=0)


def test_a_vote_in_the_head_is_found(runs_alone):
    net = Lambda(F.relu)

    def model(x):
        logits = net(x)
        return logits + logits.mean(0).tanh()

    assert runs_alone(model)


def centred(module, inputs, output):
    return output - output.mean(dim=0) / 2


@pytest.mark.parametrize(
    "alter",
    [
        lambda net: net.branches[0].stage1.register_forward_hook(centred),
        lambda net: net.branches[0].stem.append(nn.BatchNorm2d(8, track_running_stats=False)),
        lambda net: net.branches[0].stem.append(nn.Softmax(dim=0)),
    ],
)
def test_a_cilref_network_gets_no_special_trust(alter, runs_alone):
    model = classifier("resnet8w8")
    assert not runs_alone(model, 16)
    alter(model)
    assert runs_alone(model, 16)


def test_a_float64_head_on_float32_features_is_batched(runs_alone):
    """As in DS-AL."""
    model = classifier("resnet8w8")
    model.head = RidgeHead(model.head.in_features, 64)
    model.head.W = torch.randn(2, 64, 5).double()
    assert not runs_alone(model, 32)


class Prompted(nn.Module):
    """L2P: a query picks prompts from a pool, and the head reads them after attention."""

    def __init__(self, vote):
        super().__init__()
        self.vote, self.embed, self.head = vote, nn.Conv2d(3, 8, 4, 4), nn.Linear(8, 3)
        self.pool = nn.Parameter(torch.randn(5, 2, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        tokens = self.embed(x).flatten(2).transpose(1, 2)
        similarity = F.normalize(tokens.mean(1), dim=1) @ self.pool[:, 0].T
        prompts = self.pool[self.vote(similarity).expand(len(x), -1)].flatten(1, 2)
        logits = self.head(self.block(torch.cat([prompts, tokens], dim=1))[:, 0])
        return logits, similarity.sum() / len(x)


VOTES = {
    None: lambda s: s.topk(2).indices,
    "mode": lambda s: s.topk(2).indices.mode(0).values,
    "bincount": lambda s: s.argmax(1).bincount(minlength=5).topk(1).indices,
    "mean": lambda s: s.mean(0).topk(2).indices,
    "unique": lambda s: s.argmax(1).unique()[:1],
}


@pytest.mark.parametrize("name", VOTES)
def test_a_prompt_voted_over_the_batch_is_voted_by_each_image(name, caplog):
    for seed in range(4):
        say_once.cache_clear()
        torch.manual_seed(seed)
        model, x = Prompted(VOTES[name]).double().eval(), torch.randn(3, 8, 8).double()
        expected = definition(lambda x, model=model: model(x)[0], x, x * 0, PATCHES)
        assert_close(cilref.extract_interactions(model, x, 1, PATCHES), expected, atol=1e-9, rtol=0)
        assert ("one image at a time" in caplog.text) == bool(name)
        caplog.clear()


def transformer(name, **settings):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(num_labels=3, image_size=32, **settings)
    return getattr(transformers, f"{name}ForImageClassification")(config)


VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
ORDINARY = {
    "vit": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3),
    "swin": lambda: torchvision.models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [3, 3]),
    "script": lambda: torch.jit.script(nn.Sequential(nn.Conv2d(3, 3, 32), nn.Flatten())),
}
LARGE = {
    "ViT": lambda: transformer("ViT", **VIT),
    "Dinov2": lambda: transformer("Dinov2", **VIT),
    "Beit": lambda: transformer("Beit", use_relative_position_bias=True, **VIT),
    "Swin": lambda: transformer("Swin", embed_dim=8, depths=[2], num_heads=[2], window_size=4),
    "ConvNextV2": lambda: transformer("ConvNextV2", hidden_sizes=[8] * 4, depths=[1] * 4),
    "Bit": lambda: transformer("Bit", hidden_sizes=[256] * 4, depths=[1] * 4),
    "MobileViT": lambda: transformer("MobileViT"),
}


@pytest.mark.parametrize(
    "name", [*ORDINARY, *(pytest.param(name, marks=pytest.mark.slow) for name in LARGE)]
)
def test_ordinary_networks_are_batched(name, runs_alone):
    assert not runs_alone((ORDINARY | LARGE)[name](), 32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["efficientnet_b0", "mobilenet_v3_large"])
def test_an_untrained_network_that_magnifies_rounding_is_batched(name, runs_alone):
    model = torchvision.models.get_model(name, num_classes=10)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 32, 32)], model)
    assert not runs_alone(model, 32)
    model.features[1].register_forward_hook(centred)
    assert runs_alone(model, 32)
