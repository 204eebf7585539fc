"""Recognise the network in a file of weights, whatever prefix its trainer gave the names."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from cilref.weights import prefixes, under

_RESNETS = ("resnet152", "resnet101", "resnet50", "resnet34", "resnet18")
_EMBEDDINGS = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
}
_BLOCK = {  # from the names of timm, DeiT and DINOv2 to those of the hub's files
    "vit": {
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    },
    "dinov2": {"ls1.gamma": "layer_scale1.lambda1", "ls2.gamma": "layer_scale2.lambda1"},
}


def as_resnet(tensors: dict[str, Tensor]) -> nn.Module:
    """torchvision's ResNet, with the file's first such network in it.

    Tensors are matched by name or else, as BYOL's renamed ones must be, by their order and shapes.
    """
    from torchvision.models import get_model

    tensors = {name: t for name, t in tensors.items() if t.dim()}  # no BatchNorm counters
    stems = [name for name, tensor in tensors.items() if tensor.shape == (64, 3, 7, 7)]
    for stem, architecture in ((stem, name) for stem in stems[:1] for name in _RESNETS):
        with torch.device("meta"):
            state = get_model(architecture).state_dict()
        shapes = {k: t.shape for k, t in state.items() if t.dim() and not k.startswith("fc.")}
        prefix, in_order = stem.removesuffix("conv1.weight"), list(tensors)
        names = [prefix + name for name in shapes]
        if prefix not in prefixes(tensors, lambda name: name == "layer1.0.conv1.weight"):
            names = in_order[in_order.index(stem) :][: len(shapes)]
        found = [
            (name.rpartition(".")[2], tensors[name].shape) for name in names if name in tensors
        ]
        if found == [(name.rpartition(".")[2], shape) for name, shape in shapes.items()]:
            if unused := {k for k in tensors if k.startswith(prefix + "layer")} - set(names):
                raise ValueError(f"it is no plain {architecture}: it has {min(unused)}")
            model: nn.Module = get_model(architecture)
            model.load_state_dict(dict(zip(shapes, map(tensors.get, names), strict=True)), False)
            return model
    raise ValueError(
        "it holds no whole ResNet-18, 34, 50, 101 or 152, and no vision transformer. A hub model's "
        "file needs its config.json beside it"
    )


def as_transformer(tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]] | None:
    """The configuration and the weights for `transformers`, if the file holds a ViT."""
    from transformers import AutoConfig

    if not (found := list(prefixes(tensors, lambda name: name == "patch_embed.proj.weight"))):
        return None
    own = {name: tensor.float() for name, tensor in under(tensors, found[0]).items()}
    if extra := own.keys() & {"dist_token", "register_tokens", "reg_token"}:
        raise ValueError(f"a ViT with a {min(extra)} is not supported as a file")
    kind, weights = "dinov2" if "blocks.0.ls1.gamma" in own else "vit", {}
    for name, tensor in own.items():
        if not (block := re.fullmatch(r"blocks\.(\d+)\.(.+)", name)):
            weights[_renamed(name, _EMBEDDINGS)] = tensor
        elif (part := block[2]).startswith("attn.qkv."):
            for role, third in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                weights[f"encoder.layer.{block[1]}.attention.attention.{role}.{part[9:]}"] = third
        else:
            table = _BLOCK[kind] | {"attn.proj": "attention.output.dense"}
            weights[f"encoder.layer.{block[1]}.{_renamed(part, table)}"] = tensor
    width, _, patch, _ = own["patch_embed.proj.weight"].shape
    config = AutoConfig.for_model(
        kind,
        hidden_size=width,
        num_hidden_layers=sum(name.endswith("attn.qkv.weight") for name in own),
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
        patch_size=patch,
        image_size=patch * round((own["pos_embed"].shape[1] - 1) ** 0.5),
        layer_norm_eps=1e-6,
    )
    return config, weights


def _renamed(name: str, table: dict[str, str]) -> str:
    module, _, tensor = name.rpartition(".")
    return f"{table[module]}.{tensor}" if module in table else table.get(name, name)
