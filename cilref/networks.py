"""Backbones, and the network that every learner uses: a list of branches under one head."""

import copy
import sys
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilref.config import BACKBONES, LARGE_IMAGES

_Module = TypeVar("_Module", bound=nn.Module)


class Network(nn.Module):
    """logits = head(the features of all branches, side by side).

    Every branch reads the output of `trunk`, which is the input itself for all learners but MEMO.
    """

    def __init__(self, branches: Iterable[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.trunk: nn.Module = nn.Identity()
        self.branches = nn.ModuleList(branches)
        self.head = head

    @property
    def classes(self) -> int:
        """The number of logits; 0 before the first step."""
        return getattr(self.head, "out_features", 0)

    def features(self, x: Tensor) -> Tensor:
        x = self.trunk(x)
        return torch.cat([branch(x) for branch in self.branches], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


def linear(features: int, classes: int, old: nn.Module | None = None) -> nn.Linear:
    """A linear head: fresh weights uniform in ±√(3 / features), with those of `old` copied in."""
    head = nn.Linear(features, classes)
    nn.init.kaiming_uniform_(head.weight, nonlinearity="linear")
    nn.init.zeros_(head.bias)
    if isinstance(old, nn.Linear):
        head.weight.data[: old.out_features, : old.in_features] = old.weight.data
        head.bias.data[: old.out_features] = old.bias.data
    return head


def frozen_copy(module: _Module) -> _Module:
    """A copy that no longer learns. `fit` keeps it in eval mode, so BatchNorm is frozen too."""
    return copy.deepcopy(module).requires_grad_(False).eval()


def trainable_copy(module: _Module) -> _Module:
    """A copy that learns, whether or not `module` does. What `--init` freezes stays frozen."""
    made = copy.deepcopy(module).requires_grad_(True)
    for part in made.modules():
        if getattr(part, "lr_factor", 1) == 0:
            part.requires_grad_(False)
    return made


def move(module: nn.Module, device: torch.device) -> None:
    """Channels-last, except on mps: it gets that layout's gradients wrong, and has no float64."""
    if device.type == "mps":
        module._apply(lambda t: t if t.dtype == torch.float64 else t.to(device))
    else:
        module.to(device).to(memory_format=torch.channels_last)


def is_frozen(module: nn.Module) -> bool:
    learns = [parameter.requires_grad for parameter in module.parameters()]
    return bool(learns) and not any(learns)


def uncompiled() -> AbstractContextManager[Any]:
    """Within this, a compiled model runs as plain Python."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and it is slow to load
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def resnet(name: str, size: int = 32) -> tuple[nn.Sequential, int]:
    """A ResNet without its head (stem, stage1, …, pool), and its feature count."""
    blocks, width = BACKBONES[name]
    bottleneck = name == "resnet50"
    inputs = min(width, 64)
    if size >= LARGE_IMAGES:
        stem = [*_conv_bn(3, inputs, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    else:
        stem = [*_conv_bn(3, inputs, 3, 1), nn.ReLU(inplace=True)]
    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=nn.Sequential(*stem))
    for stage, count in enumerate(blocks):
        outputs = width * 2**stage
        first = _Block(inputs, outputs, 2 if stage else 1, bottleneck)
        rest = (_Block(outputs, outputs, 1, bottleneck) for _ in range(count - 1))
        layers[f"stage{stage + 1}"] = nn.Sequential(first, *rest)
        inputs = outputs
    layers["pool"] = nn.Sequential(_Pool(1), nn.Flatten())
    return nn.Sequential(layers), inputs


class _Block(nn.Module):
    """He et al.'s basic block, or their bottleneck block. `rectified` is its last ReLU."""

    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        convolutions = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        if bottleneck:
            thin = outputs // 4
            convolutions = [(inputs, thin, 1, 1), (thin, thin, 3, stride), (thin, outputs, 1, 1)]
        layers: list[nn.Module] = []
        for convolution in convolutions:
            layers += [*_conv_bn(*convolution), nn.ReLU(inplace=True)]
        self.residual = nn.Sequential(*layers[:-1])
        self.rectified = True
        projection = _conv_bn(inputs, outputs, 1, stride) if inputs != outputs else ()
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        total = self.residual(x).add_(self.shortcut(x))
        return total.relu_() if self.rectified else total


class _Pointwise(nn.Conv2d):
    """A 1×1 convolution that, in training, takes its stride by subsampling first.

    oneDNN's weight gradient of a strided one writes out of bounds, when the input is channels-last
    and has fewer channels than a vector holds (uxlfoundation/oneDNN#6035).
    """

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(x)
        # Unlike a slice's, the gradient of this stays channels-last.
        return F.conv2d(F.avg_pool2d(x, 1, self.stride), self.weight)


class _Pool(nn.AdaptiveAvgPool2d):
    """The mean over positions, taken in training so that its gradient stays channels-last."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or x.is_contiguous():
            return super().forward(x)
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))[..., None, None]


def _conv_bn(inputs: int, outputs: int, kernel: int, stride: int) -> tuple[nn.Module, nn.Module]:
    kind = _Pointwise if kernel == 1 else nn.Conv2d
    conv = kind(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv, nn.BatchNorm2d(outputs)
