"""Pretrained ResNets and vision transformers, by hub name, from a folder or from a file.

A model's config.json names its architecture, and timm or transformers builds it. No code is ever
downloaded or run.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilref.commands.options import Init
from cilref.config import InputError
from cilref.data import weights
from cilref.data.importing import require
from cilref.data.model_files import HUB_FILES, model_files
from cilref.learners import DER, FOSTER, Learner, TagFex
from cilref.networks import is_frozen
from cilref.samples import IMAGENET_STATISTICS, pixel_statistics

_RESNETS = ("resnet152", "resnet101", "resnet50", "resnet34", "resnet18")
_TRANSFORMERS = {"vit": "deit", "deit": "deit", "dinov2": "dinov2"}  # model type: its pretraining
_Model = tuple[list[nn.Module], str, Any]  # its three parts, its pretraining, its mean and std


class Unavailable(InputError):
    """A model could not be downloaded."""


class Backbone(nn.Sequential):
    """Four parts: the model's own normalisation, its early layers, its last ones, and pooling."""

    pretraining: str  # the method, which sets the rate of fine-tuning
    width: int

    @property
    def is_transformer(self) -> bool:
        return self.pretraining in _TRANSFORMERS.values()

    def tune(self, tuning: str) -> None:
        """Set each part's `lr_factor`, by which its learning rate is multiplied at every step.

        A transformer takes a hundredth: at a rate that suits a new head, it loses what it knew.
        """
        factor = 0.01 if self.is_transformer else 1
        learning = {"frozen": [], "partial": [self[2]], "full": list(self)}[tuning]
        for part in self:
            part.requires_grad_(part in learning)
            vars(part)["lr_factor"] = factor if part in learning else 0

    def train(self, mode: bool = True) -> Self:
        """Frozen parts keep their BatchNorm statistics, whoever calls this."""
        self.training = mode
        for part in self:
            part.train(mode and not is_frozen(part))
        return self


def for_learner(kind: type[Learner], text: str, size: int) -> tuple[Backbone, int]:
    """The backbone that `--init TEXT` names, and its width, if this kind of learner can use it."""
    init = Init.parse(text)
    if init.tuning == "frozen" and issubclass(kind, DER | FOSTER):
        raise InputError(
            f"{kind.__name__} trains a copy of the backbone at each step, and a frozen copy would "
            "add nothing: end --init in :partial or :full"
        )
    made = backbone(init.source, size)
    if made.is_transformer and issubclass(kind, TagFex):
        raise InputError(
            f"{kind.__name__} merges the feature maps of two convolutional networks, and "
            f"{init.source} is a transformer: use a ResNet, such as timm/resnet18.a1_in1k"
        )
    if not kind.tunes_backbone_itself:
        made.tune(init.tuning)
    return made, made.width


def backbone(source: str, size: int) -> Backbone:
    """It takes images of this size, normalised as cilref's data are."""
    return copy.deepcopy(_load(source, size))


@lru_cache(8)
def _load(source: str, size: int) -> Backbone:
    path = Path(source)
    with torch.random.fork_rng(devices=[]):
        if path.name in HUB_FILES and path.with_name("config.json").exists():
            source = str(path.parent)
        is_bare = Path(source).is_file()
        parts, method, statistics = _from_file(path) if is_bare else _from_config(source, size)
    made = Backbone(_Renormalise(pixel_statistics(size), statistics), *parts).eval()
    with torch.no_grad():
        made.pretraining, made.width = method, made(torch.zeros(1, 3, size, size)).shape[1]
    return made


def _from_config(name: str, size: int) -> _Model:
    require("pretrained", "transformers")
    from transformers import AutoConfig, logging

    logging.set_verbosity_error()  # or it reports the classifier that we leave behind
    logging.disable_progress_bar()
    for file in model_files(Path(name)):
        weights.refuse_if_damaged(file)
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


def _from_timm(name: str, described: dict[str, Any], size: int) -> _Model:
    require("pretrained", "timm")
    import timm

    if not described.keys() >= {"mean", "std"}:
        raise ValueError("its config.json needs a mean and a std, under pretrained_cfg")
    place = "local-dir" if Path(name).exists() else "hf-hub"
    model: Any = timm.create_model(f"{place}:{name}", pretrained=True, num_classes=0)
    statistics = described["mean"], described["std"]
    if type(model) is timm.models.ResNet:
        return _convolutional(list(model.children())[:-2]), "supervised", statistics
    if type(model) is not timm.models.VisionTransformer or model.global_pool != "token":
        raise ValueError("it is neither a ResNet nor a ViT that is read at its class token")
    blocks, norm, patch = model.blocks, model.norm, model.patch_embed.patch_size[0]
    model.set_input_size(img_size=_whole_patches(size, patch))
    model.blocks, model.norm, model.global_pool = nn.Sequential(), nn.Identity(), ""
    method = "dinov2" if "dinov2" in model.pretrained_cfg["architecture"] else "deit"
    return _transformer(_Tokens(model, patch), blocks, norm), method, statistics


def _from_transformers(name: str, config: Any) -> _Model:
    from transformers import AutoModel, ImageProcessingMixin

    if (kind := config.model_type) not in ("resnet", *_TRANSFORMERS):
        raise ValueError(f"it is a {kind}, and no ResNet, ViT, DeiT or DINOv2")
    model, loading = AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if missing := [k for k in loading["missing_keys"] if "pooler" not in k and "mask_" not in k]:
        raise ValueError(f"its weights lack {min(missing)}")
    statistics = None if kind == "vit" else IMAGENET_STATISTICS  # only ViTs differ in theirs
    with suppress(OSError, KeyError):
        processor = ImageProcessingMixin.get_image_processor_dict(name)[0]
        statistics = processor["image_mean"], processor["image_std"]
    if not statistics:
        raise ValueError("it needs a preprocessor_config.json, with its image_mean and image_std")
    if kind == "resnet":
        return _convolutional([model.embedder, *model.encoder.stages]), "supervised", statistics
    options = {} if kind == "dinov2" else {"interpolate_pos_encoding": True}
    tokens = _Tokens(model.embeddings, config.patch_size, **options)
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    return _transformer(tokens, list(blocks), model.layernorm), _TRANSFORMERS[kind], statistics


def _from_file(path: Path) -> _Model:
    """The first network in the file, which must be exactly one of the five standard ResNets.

    Its tensors are matched by name or else, as BYOL's renamed ones must be, by their order.
    """
    from torchvision.models import get_model

    saved = {key: t for key, t in weights.read(path).items() if t.dim()}  # no BatchNorm counters
    keys = list(dropwhile(lambda key: saved[key].shape != (64, 3, 7, 7), saved))
    prefix, text = keys[0].removesuffix("conv1.weight") if keys else "", " ".join(saved)
    named = {key for key in saved if key.startswith(f"{prefix}layer")}
    method = "byol" if "online" in text else "moco" if "base_encoder" in text else "supervised"
    for architecture in _RESNETS:
        with torch.device("meta"):
            state = get_model(architecture).state_dict()
        wanted = {k: t for k, t in state.items() if t.dim() and not k.startswith("fc.")}
        own = [prefix + name for name in wanted] if named else keys[: len(wanted)]
        if _layout({k: saved[k] for k in own if k in saved}) == _layout(wanted) and named <= {*own}:
            model = get_model(architecture)
            model.load_state_dict(dict(zip(wanted, map(saved.get, own), strict=True)), strict=False)
            return _convolutional(list(model.children())[:-2]), method, IMAGENET_STATISTICS
    raise InputError(
        f"--init {path} holds no plain ResNet-18, 34, 50, 101 or 152. Weights alone do not tell "
        "another model's attention heads or normalisation: put the file in a folder with a "
        "config.json that does, and pass the folder. See docs/learners.md"
    )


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

    def __init__(self, embeddings: nn.Module, patch: int, **options: bool) -> None:
        super().__init__()
        self.embeddings, self.patch, self.options = embeddings, patch, options

    def forward(self, x: Tensor) -> Tensor:
        if (side := _whole_patches(x.shape[-1], self.patch)) != x.shape[-1]:
            x = F.interpolate(x, (side, side), mode="bilinear")
        return self.embeddings(x, **self.options)


class _ClassToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]
