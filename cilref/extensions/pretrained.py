"""Pretrained ResNets and vision transformers, by hub name, from a folder or from a file.

Each becomes a `Backbone` of four parts: the input's normalisation, the layers that partial
fine-tuning leaves frozen, those that it trains, and the pooling. No code is ever downloaded or run.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilref.config import InputError
from cilref.data.tensors import IMAGENET_STATISTICS, pixel_statistics
from cilref.extensions import renaming
from cilref.extensions.settings import HUB_FILES
from cilref.files import require
from cilref.weights import read

_TRANSFORMERS = {"vit": "deit", "deit": "deit", "dinov2": "dinov2"}  # model type: its pretraining


class Unavailable(InputError):
    """A model could not be downloaded."""


class Backbone(nn.Sequential):
    pretraining: str  # the method, which sets the rate of fine-tuning
    width: int


def backbone(source: str, size: int) -> tuple[nn.Sequential, int]:
    """As `networks.resnet`. It takes images normalised as the data of this size are."""
    loaded = _load(source, size)
    return copy.deepcopy(loaded), loaded.width


@lru_cache(8)
def _load(source: str, size: int) -> Backbone:
    require("transformers")
    from transformers.utils import logging

    logging.set_verbosity_error()  # or it reports the classifier that we leave behind
    logging.disable_progress_bar()
    path = Path(source)
    with torch.random.fork_rng(devices=[]):
        in_folder = path.name in HUB_FILES and path.with_name("config.json").exists()
        if path.is_file() and not in_folder:
            parts, method, statistics = *_from_file(path), IMAGENET_STATISTICS
        else:
            parts, method, statistics = _from_hub(str(path.parent) if path.is_file() else source)
    made = Backbone(_Renormalise(pixel_statistics(size), statistics), *parts).eval()
    with torch.no_grad():
        made.pretraining, made.width = method, made(torch.zeros(1, 3, size, size)).shape[1]
    return made


def _from_hub(name: str) -> tuple[list[nn.Module], str, Any]:
    from transformers import AutoConfig, ImageProcessingMixin

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in ("resnet", *_TRANSFORMERS):
            raise ValueError(f"it is a {config.model_type}, and no ResNet, ViT, DeiT or DINOv2")
        parts, method = _from_transformers(name, config)
    except Exception as error:  # transformers, the hub's client and safetensors each have their own
        cause = str(error).partition("\n")[0].rstrip(".")
        if Path(name).exists() or not isinstance(error, OSError):
            raise InputError(f"--init {name} cannot be loaded: {cause}") from error
        raise Unavailable(
            f"--init {name} could not be downloaded ({cause}). Pass its weights as a file, "
            "--init FILE.pth, or as a folder with its config.json and model.safetensors, --init DIR"
        ) from error
    processor: dict[str, Any] = {}
    with suppress(OSError):  # a folder need not have one
        processor = ImageProcessingMixin.get_image_processor_dict(name)[0]
    mean = processor.get("image_mean", IMAGENET_STATISTICS[0])
    std = processor.get("image_std", IMAGENET_STATISTICS[1])
    return parts, method, (mean, std)


def _from_transformers(
    name: str | None, config: Any, weights: dict[str, Tensor] | None = None
) -> tuple[list[nn.Module], str]:
    from transformers import MODEL_MAPPING

    model, loading = MODEL_MAPPING[type(config)].from_pretrained(
        name, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    if missing := [k for k in loading["missing_keys"] if "pooler" not in k and "mask_" not in k]:
        raise ValueError(f"its weights lack {min(missing)}")
    if unused := [k for k in loading["unexpected_keys"] if weights and "layer" in k]:
        raise ValueError(f"it is no plain ViT: it has {min(unused)}")
    if config.model_type == "resnet":
        *early, last = model.encoder.stages
        return _convolutional([model.embedder, *early], last), "supervised"
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    kept = len(blocks) * 3 // 4  # of ViT-S's 12 blocks, 9 to 11 are tuned
    early = [_Tokens(model.embeddings, config), *blocks[:kept]]
    pool = nn.Sequential(_ClassToken(), model.layernorm)
    parts: list[nn.Module] = [nn.Sequential(*early), nn.Sequential(*blocks[kept:]), pool]
    return parts, _TRANSFORMERS[config.model_type]


def _from_file(path: Path) -> tuple[list[nn.Module], str]:
    tensors = read(path).tensors
    try:
        if vit := renaming.as_transformer(tensors):
            return _from_transformers(None, *vit)
        network = renaming.as_resnet(tensors)
    except (ValueError, KeyError, RuntimeError) as error:
        raise InputError(f"--init {path} cannot be loaded: {error}") from error
    *early, last, _, _ = network.children()
    names = " ".join(tensors)
    method = "byol" if "online" in names else "moco" if "base_encoder" in names else "supervised"
    return _convolutional(early, last), method


def _convolutional(early: Sequence[nn.Module], last: nn.Module) -> list[nn.Module]:
    return [nn.Sequential(*early), last, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())]


class _Renormalise(nn.Module):
    """From the data's mean and standard deviation to those that the model was trained with."""

    scale: Tensor
    shift: Tensor

    def __init__(self, given: Any, wanted: Any) -> None:
        super().__init__()
        (mean, std), (own_mean, own_std) = torch.tensor([given, wanted]).view(2, 2, 3, 1, 1)
        self.register_buffer("scale", std / own_std)
        self.register_buffer("shift", (mean - own_mean) / own_std)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class _Tokens(nn.Module):
    """Images are resized to a whole number of patches, so that no pixel is left out."""

    def __init__(self, embeddings: nn.Module, config: Any) -> None:
        super().__init__()
        self.embeddings, self.patch = embeddings, config.patch_size
        self.options = {} if config.model_type == "dinov2" else {"interpolate_pos_encoding": True}

    def forward(self, x: Tensor) -> Tensor:
        if (side := max(round(x.shape[-1] / self.patch), 1) * self.patch) != x.shape[-1]:
            x = F.interpolate(x, (side, side), mode="bilinear")
        return self.embeddings(x, **self.options)


class _ClassToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]
