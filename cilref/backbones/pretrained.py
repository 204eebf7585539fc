"""A pretrained model as a learner's backbone: frozen, partly tuned or fully tuned."""

import copy
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from cilref.backbones import published
from cilref.commands.options import Init
from cilref.config import InputError
from cilref.learners import DER, FOSTER, Learner, TagFex
from cilref.networks import is_frozen
from cilref.samples import pixel_statistics


class Backbone(nn.Sequential):
    """Four parts: the model's own normalisation, its early layers, its last ones, and pooling."""

    pretraining: str  # the method, which sets the rate of fine-tuning
    width: int

    @property
    def is_transformer(self) -> bool:
        return self.pretraining in published.TRANSFORMERS.values()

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
    with torch.random.fork_rng(devices=[]):
        model = published.load(source, size)
    renormalise = _Renormalise(pixel_statistics(size), model.statistics)
    made = Backbone(renormalise, *model.parts).eval()
    made.pretraining = model.pretraining
    with torch.no_grad():
        made.width = made(torch.zeros(1, 3, size, size)).shape[1]
    return made


class _Renormalise(nn.Module):
    """From the data's mean and standard deviation to those that the model was trained with."""

    scale: Tensor
    shift: Tensor

    def __init__(self, given: Any, wanted: Any) -> None:
        super().__init__()
        mean, std = torch.tensor(given).view(2, 3, 1, 1)
        own_mean, own_std = torch.tensor(wanted).view(2, 3, 1, 1)
        self.register_buffer("scale", std / own_std)
        self.register_buffer("shift", (mean - own_mean) / own_std)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift
