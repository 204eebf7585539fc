"""`--init`: pretrained weights, and the initial training."""

import json
from pathlib import Path

import pytest
import torch
from conftest import results
from torch.testing import assert_close

from cilref.backbones import pretrained
from cilref.config import Config
from cilref.factors import initial
from cilref.networks import Network
from cilref.runs import checkpoints
from cilref.runs.store import Run
from cilref.samples import CIFAR_STATISTICS, IMAGENET_STATISTICS

transformers = pytest.importorskip("transformers")
pytest.importorskip("sklearn")
VIT = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 1, "patch_size": 8}
TINY = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]},
    "vit": VIT | {"image_size": 32, "intermediate_size": 256, "layer_norm_eps": 1e-6},
    "deit": VIT | {"image_size": 32, "intermediate_size": 32},
    "dinov2": VIT | {"image_size": 32},
}


def saved(kind):
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **TINY[kind])
    )
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(kind)
    return model.eval()


def features(source, pixels):
    """Of images in 0..1, which cilref normalises as CIFAR's."""
    return pretrained.backbone(str(Path(source).absolute()), pixels.shape[2])(
        normalised(pixels, CIFAR_STATISTICS)
    )


def normalised(pixels, statistics=IMAGENET_STATISTICS):
    mean, std = torch.tensor(statistics).view(2, 3, 1, 1)
    return (pixels - mean) / std


def backbones(folder):
    states = checkpoints.read(Run(Path(folder)))
    return [{k: v for k, v in s.items() if k.startswith("network.branches.0.")} for s in states]


@pytest.mark.parametrize("kind", TINY)
def test_a_backbone_gives_its_models_own_features(kind):
    model, x = saved(kind), torch.rand(3, 3, 16, 16)
    options = {"interpolate_pos_encoding": True} if kind in ("vit", "deit") else {}
    Path(kind, "preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3})
    )
    out = model((x - 0.5) / 0.25, **options)
    expected = out.pooler_output.flatten(1) if kind == "resnet" else out.last_hidden_state[:, 0]
    assert_close(features(kind, x), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(features(f"{kind}/model.safetensors", x), features(kind, x))


def saved_by_timm(name, **settings):
    """In the hub's format, with a normalisation that is neither CIFAR's nor ImageNet's."""
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, num_classes=0, **settings).eval()
    model.pretrained_cfg |= {"mean": [0.5] * 3, "std": [0.25] * 3}
    timm.models._hub.save_for_hf(model, name, model_args=settings, safe_serialization=True)
    return model


@pytest.mark.parametrize(
    ("name", "settings"),
    [("resnet10t", {}), ("vit_small_patch16_224", {"depth": 4, "num_heads": 12, "embed_dim": 48})],
)
def test_a_timm_folder_gives_timms_own_features(name, settings):
    """The ViT has 12 heads, as MoCo v3's has, which its weights alone do not show."""
    model, x = saved_by_timm(name, **settings), torch.rand(2, 3, 224, 224)
    expected = model((x - 0.5) / 0.25)
    found = pretrained.backbone(str(Path(name).absolute()), 224)(normalised(x))
    assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_bare_transformer_is_refused(train):
    torch.save(saved("vit").state_dict(), "vit.pth")
    assert "config.json" in train("run", "--init", "vit.pth", code=2)


@pytest.mark.parametrize("learner", ["finetune", "replay", "lwf", "icarl", "der"])
def test_any_learner_tunes_only_the_last_part_of_a_partial_backbone(learner, train):
    saved("dinov2")
    start = pretrained.backbone(str(Path("dinov2").absolute()), 16).state_dict()
    train("run", "--learner", learner, "--init", "dinov2:partial", "--probes", 0, "--split", "2+2")
    last = backbones("run")[-1]
    assert {k[19] for k in last if not torch.equal(last[k], start[k[19:]])} == {"2"}


@pytest.mark.parametrize(
    ("learner", "init", "cause"),
    [("der", "dinov2:frozen", "a frozen copy"), ("tagfex", "dinov2", "is a transformer")],
)
def test_a_learner_that_cannot_use_a_backbone_says_why(learner, init, cause, train):
    saved("dinov2")
    assert cause in train("run", "--learner", learner, "--init", init, code=2)


@pytest.mark.slow
def test_a_resnet_as_trainers_save_it(train):
    from safetensors.torch import save_file
    from torchvision.models import resnet18

    model, x = resnet18().eval(), torch.rand(2, 3, 16, 16)
    state, model.fc = model.state_dict(), torch.nn.Identity()
    renamed = torch.nn.Sequential(*model.children()).state_dict()
    other = {k: v + 1 for k, v in renamed.items()}
    torch.save({"epoch": 3, "online_backbone": renamed, "target_backbone": other}, "byol.pth.tar")
    save_file({f"module.{k}": v for k, v in state.items()}, "sorted.safetensors")
    Path("config.json").write_text("{}")  # a trainer's own, which is no model's
    for file, method in (("byol.pth.tar", "byol"), ("sorted.safetensors", "supervised")):
        assert_close(features(file, x), model(normalised(x)), atol=1e-4, rtol=1e-4)
        assert pretrained.backbone(str(Path(file).absolute()), 16).pretraining == method
    torch.save({k: v for k, v in state.items() if k != "layer2.0.bn1.bias"}, "short.pth")
    torch.save(state | {"layer1.0.se.weight": torch.ones(3)}, "more.pth")
    save_file({k.replace("layer", "stage"): v for k, v in state.items()}, "renamed.safetensors")
    for file, cause in (
        ("short.pth", "no plain ResNet"),
        ("more.pth", "no plain ResNet"),
        ("renamed.safetensors", "no plain ResNet"),  # sorted by name, so their order says nothing
    ):
        assert cause in train("run", "--learner", "bsil", "--init", file, code=2)


@pytest.mark.parametrize("kind", ["resnet", "dinov2"])
@pytest.mark.parametrize(("tuning", "parts"), [("frozen", ""), ("partial", "2"), ("full", "12")])
def test_what_each_tuning_changes(kind, tuning, parts, train):
    saved(kind)
    start = pretrained.backbone(str(Path(kind).absolute()), 16).state_dict()
    for learner in ("dslda", "bsil"):
        train(
            learner,
            "--learner",
            learner,
            "--init",
            f"{kind}:{tuning}",
            "--split",
            "2+2",
            "--probes",
            int(tuning == "full"),
        )
        first, last = backbones(learner)
        moved = {k[19] for k in first if not torch.equal(first[k], start[k[19:]])}
        assert moved - {"3"} == set(parts) and ("3" not in moved or tuning == "full")
        assert all(map(torch.equal, first.values(), last.values())) == (learner == "dslda")
        assert bool(results(learner)["forget"]) == (tuning == "full")


@pytest.mark.parametrize(
    ("method", "batch", "rate"),
    [("supervised", 32, 0.01), ("byol", 256, 0.03), ("deit", 512, 5e-5), ("dinov2", 512, 2e-4)],
)
def test_fine_tuning_takes_a_tenth_of_the_base_rate(method, batch, rate):
    network = Network([pretrained.Backbone()], torch.nn.Identity())
    network.branches[0].pretraining = method
    config = Config("", (), (), "bsil", "pretrained", batch, init="model:partial")
    assert initial.schedule(network, config).lr == pytest.approx(rate)


def test_frozen_features_are_computed_once_for_all_learners_and_scenarios(train, monkeypatch):
    saved("dinov2")
    counted, compute = [], Network.features
    monkeypatch.setattr(Network, "features", lambda n, x: counted.append(len(x)) or compute(n, x))
    flags = "--init", "dinov2", "--probes", 0
    train("a", "--learner", "dslda", *flags)
    train("b", "--learner", "fetril", *flags, "--split", "2+2+2+2")
    assert sum(counted) == 8 * (12 + 5)
    monkeypatch.setenv("CILREF_CACHE", "another cache")
    train("c", "--learner", "fetril", *flags, "--split", "2+2+2+2")
    assert results("b") == results("c")


def test_initial_training_is_shared_and_changes_no_result(train, monkeypatch):
    def epochs(folder):
        return [
            e["phase"]
            for e in Run(Path(folder)).events()[0]
            if e["event"] == "epoch" and e["step"] == 1
        ]

    flags = "--init", "moco:partial", "--init-epochs", 2, "--probes", 0, "--split", "2+2"
    for learner in ("dslda", "fetril", "bsil"):
        train(learner, "--learner", learner, *flags)
    assert [epochs(f) for f in ("dslda", "fetril", "bsil")] == [[1, 1, 2], [], [2]]
    monkeypatch.setenv("CILREF_CACHE", "another cache")
    train("alone", "--learner", "bsil", *flags)
    assert_close(backbones("alone"), backbones("bsil"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--init", "missing/byol.pth"], "file or folder that exists"),
        (["--init", "scratch:frozen"], "whole backbone"),
        (["--init", "moco", "--learner", "lwf"], "--init moco is for bsil"),
        (["--init", "text.pth"], "text.pth is damaged"),
        (["--init", "."], "cannot be loaded"),
        (["--init", "nobody/nothing"], "nobody/nothing could not be downloaded"),
    ],
)
def test_a_bad_init_is_named(flags, cause, train, offline):
    Path("text.pth").write_text("<html>Sign in to download</html>")
    assert cause in train("run", "--learner", "bsil", *flags, code=2) and not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "facebook/dinov2-small"])
def test_real_weights(name, train):
    train("run", "--learner", "fetril", "--init", f"{name}:partial", "--size", 28)
    assert results("run")["last_accuracy"] > 0.5 and results("run")["forget"]
