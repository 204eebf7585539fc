"""Published ResNets and vision transformers, by hub name, from a folder or from a file.

A model's config.json names its architecture, and timm or transformers builds it. No code is ever
downloaded or run.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilref.config import InputError
from cilref.data import weight_files
from cilref.data.importing import require
from cilref.data.model_files import HUB_FILES, model_files
from cilref.samples import IMAGENET_STATISTICS

TRANSFORMERS = {"vit": "deit", "deit": "deit", "dinov2": "dinov2"}  # model type: its pretraining
_RESNETS = ("resnet152", "resnet101", "resnet50", "resnet34", "resnet18")
_STEM = (64, 3, 7, 7)  # the shape of every ResNet's first weight


class Unavailable(InputError):
    """A model could not be downloaded."""


class Model(NamedTuple):
    parts: list[nn.Module]  # its early layers, its last ones, and pooling
    pretraining: str
    statistics: Any  # the mean and the std by which its images were normalised


def load(source: str, size: int) -> Model:
    path = Path(source)
    if path.name in HUB_FILES and path.with_name("config.json").exists():
        return _from_config(str(path.parent), size)
    return _from_file(path) if path.is_file() else _from_config(source, size)


def _from_config(name: str, size: int) -> Model:
    require("pretrained", "transformers")
    from transformers import AutoConfig, logging

    logging.set_verbosity_error()  # or it reports the classifier that we leave behind
    logging.disable_progress_bar()
    for file in model_files(Path(name)):
        weight_files.refuse_if_damaged(file)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type == "timm_wrapper":
            return _from_timm(name, config.pretrained_cfg, size)
        return _from_transformers(name, config)
    except Exception as error:  # timm, transformers and the hub's client each have their own
        cause = " ".join(str(error).split())[:300].rstrip(".")
        if Path(name).exists() or not isinstance(error, OSError):
            raise InputError(f"--init {name} cannot be loaded: {cause}") from error
        raise Unavailable(
            f"--init {name} could not be downloaded ({cause}). Pass a folder that holds its "
            "config.json and its weights, as --init DIR"
        ) from error


def _from_timm(name: str, described: dict[str, Any], size: int) -> Model:
    require("pretrained", "timm")
    import timm

    if not described.keys() >= {"mean", "std"}:
        raise ValueError("its config.json needs a mean and a std, under pretrained_cfg")
    place = "local-dir" if Path(name).exists() else "hf-hub"
    model: Any = timm.create_model(f"{place}:{name}", pretrained=True, num_classes=0)
    statistics = described["mean"], described["std"]
    if type(model) is timm.models.ResNet:
        return Model(_convolutional(list(model.children())[:-2]), "supervised", statistics)
    if type(model) is not timm.models.VisionTransformer or model.global_pool != "token":
        raise ValueError("it is neither a ResNet nor a ViT that is read at its class token")
    patch = model.patch_embed.patch_size[0]
    model.set_input_size(img_size=_whole_patches(size, patch))
    parts = _transformer(_Tokens(model, patch), model.blocks, model.norm)
    # Without these three, the model itself only makes the tokens.
    model.blocks = nn.Sequential()
    model.norm = nn.Identity()
    model.global_pool = ""
    method = "dinov2" if "dinov2" in model.pretrained_cfg["architecture"] else "deit"
    return Model(parts, method, statistics)


def _from_transformers(name: str, config: Any) -> Model:
    from transformers import AutoModel

    kind = config.model_type
    if kind not in ("resnet", *TRANSFORMERS):
        raise ValueError(f"it is a {kind}, and no ResNet, ViT, DeiT or DINOv2")
    model, loading = AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    missing = [key for key in loading["missing_keys"] if "pooler" not in key and "mask_" not in key]
    if missing:
        raise ValueError(f"its weights lack {min(missing)}")
    statistics = _processor_statistics(name, kind)
    if kind == "resnet":
        stages = [model.embedder, *model.encoder.stages]
        return Model(_convolutional(stages), "supervised", statistics)
    options = {} if kind == "dinov2" else {"interpolate_pos_encoding": True}
    tokens = _Tokens(model.embeddings, config.patch_size, **options)
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    parts = _transformer(tokens, list(blocks), model.layernorm)
    return Model(parts, TRANSFORMERS[kind], statistics)


def _processor_statistics(name: str, kind: str) -> Any:
    from transformers import ImageProcessingMixin

    with suppress(OSError, KeyError):
        processor = ImageProcessingMixin.get_image_processor_dict(name)[0]
        return processor["image_mean"], processor["image_std"]
    if kind == "vit":  # only ViTs differ in theirs
        raise ValueError("it needs a preprocessor_config.json, with its image_mean and image_std")
    return IMAGENET_STATISTICS


def _from_file(path: Path) -> Model:
    """The first network in the file, which must be exactly one of the five standard ResNets."""
    from torchvision.models import get_model

    saved = _without_counters(weight_files.read(path))
    for architecture in _RESNETS:
        with torch.device("meta"):
            state = _without_counters(get_model(architecture).state_dict())
        wanted = {name: tensor for name, tensor in state.items() if not name.startswith("fc.")}
        matched = _matched(saved, wanted)
        if matched:
            model = get_model(architecture)
            model.load_state_dict(matched, strict=False)
            parts = _convolutional(list(model.children())[:-2])
            return Model(parts, _pretraining(saved), IMAGENET_STATISTICS)
    raise InputError(
        f"--init {path} holds no plain ResNet-18, 34, 50, 101 or 152. Weights alone do not tell "
        "another model's attention heads or normalisation: put the file in a folder with a "
        "config.json that does, and pass the folder. See docs/learners.md"
    )


def _matched(saved: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """The saved tensors under the wanted names, if they are exactly that network.

    They are matched by name or else, as BYOL's renamed ones must be, by their order.
    """
    from_stem = list(dropwhile(lambda key: saved[key].shape != _STEM, saved))
    prefix = from_stem[0].removesuffix("conv1.weight") if from_stem else ""
    named = {key for key in saved if key.startswith(f"{prefix}layer")}
    keys = [prefix + name for name in wanted] if named else from_stem[: len(wanted)]
    found = {key: saved[key] for key in keys if key in saved}
    if _layout(found) != _layout(wanted) or not named <= found.keys():
        return None
    return dict(zip(wanted, found.values(), strict=True))


def _pretraining(saved: dict[str, Tensor]) -> str:
    if any("online" in key for key in saved):
        return "byol"
    if any("base_encoder" in key for key in saved):
        return "moco"
    return "supervised"


def _without_counters(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """BatchNorm's counters, which have no dimensions, are not in every file."""
    return {name: tensor for name, tensor in tensors.items() if tensor.dim() > 0}


def _layout(tensors: dict[str, Tensor]) -> list[tuple[str, torch.Size]]:
    return [(name.rpartition(".")[2], tensor.shape) for name, tensor in tensors.items()]


def _convolutional(stages: Sequence[nn.Module]) -> list[nn.Module]:
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return [nn.Sequential(*stages[:-1]), stages[-1], pool]


def _transformer(
    tokens: nn.Module, blocks: Sequence[nn.Module], norm: nn.Module
) -> list[nn.Module]:
    early = len(blocks) * 3 // 4  # of ViT-S's 12 blocks, 9 to 11 are the last ones
    pool = nn.Sequential(_ClassToken(), norm)
    return [nn.Sequential(tokens, *blocks[:early]), nn.Sequential(*blocks[early:]), pool]


def _whole_patches(side: int, patch: int) -> int:
    return max(round(side / patch), 1) * patch


class _Tokens(nn.Module):
    """Images are resized to a whole number of patches, so that no pixel is left out."""

    def __init__(self, embeddings: nn.Module, patch: int, **options: bool) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.patch = patch
        self.options = options

    def forward(self, x: Tensor) -> Tensor:
        side = _whole_patches(x.shape[-1], self.patch)
        if side != x.shape[-1]:
            x = F.interpolate(x, (side, side), mode="bilinear")
        return self.embeddings(x, **self.options)


class _ClassToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]
