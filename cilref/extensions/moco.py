"""MoCo v3 (Chen, Xie & He 2021): learn a backbone from images alone."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import transforms as T

from cilref.training import Batches, Schedule, Step, fit


def train(backbone: nn.Module, step: Step, epochs: int) -> None:
    config, data = step.config, step.data
    with torch.no_grad():
        width = backbone.eval()(data.baseline[None]).shape[1]
    step.seed("moco")
    updates = (config.epochs or epochs) * math.ceil(len(step.images) / config.batch_size)
    model = MoCo(backbone, width, updates).to(data.device)
    rate = 0.6 * config.batch_size / 256
    schedule = Schedule(epochs, None, weight_decay=1e-6, lr=rate, optimiser=Lars, warm_up=0.1)
    batches = Batches(step, step.images, views(config.size))
    fit(model, model.loss, batches, schedule, penalised=False)


class MoCo(nn.Module):
    """Queries come from the encoder and the predictor, and keys from the encoder's moving average.

    That average gets no gradient but is not frozen: it changes, and so do its BatchNorm statistics.
    """

    done: Tensor

    def __init__(self, backbone: nn.Module, width: int, updates: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(backbone, _mlp(width), nn.BatchNorm1d(256, affine=False))
        self.average, self.predictor = copy.deepcopy(self.encoder), _mlp(256)
        self.updates = updates
        self.register_buffer("done", torch.tensor(0))

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """ℓ(q₁, k₂) + ℓ(q₂, k₁). x holds all first views, then all second ones; y is not used."""
        with torch.no_grad():
            momentum = 1 - 0.01 * (1 + torch.cos(math.pi * self.done / self.updates)) / 2
            for mean, now in zip(self.average.parameters(), self.encoder.parameters(), strict=True):
                mean.lerp_(now, 1 - momentum)
            self.done += 1
            k1, k2 = (self.average(view) for view in x.chunk(2))
        q1, q2 = (self.predictor(self.encoder(view)) for view in x.chunk(2))
        return contrast(q1, k2) + contrast(q2, k1), q1


def contrast(q: Tensor, k: Tensor, tau: float = 1.0) -> Tensor:
    """ℓ(q, k) = 2τ · CE(q kᵀ / τ), on unit vectors: each query must find its own image's key."""
    scores = F.normalize(q) @ F.normalize(k).T / tau
    return 2 * tau * F.cross_entropy(scores, torch.arange(len(q), device=q.device))


def views(size: int) -> list[Callable[[Any], Any]]:
    """The two augmentations of a picture. The blur is sized for 224 pixels, and scaled."""
    common = [
        T.RandomResizedCrop(size, scale=(0.2, 1)),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
        T.RandomGrayscale(p=0.2),
    ]
    blur = T.GaussianBlur(size // 40 * 2 + 3, sigma=(0.1 * size / 224, 2 * size / 224))
    second = [T.RandomApply([blur], p=0.1), T.RandomSolarize(128, p=0.2)]
    return [T.Compose([*common, blur]), T.Compose([*common, *second])]


class Lars(torch.optim.SGD):
    """You et al. 2017: SGD whose step for each weight matrix is in proportion to its norm.

    Biases and BatchNorm's scales get neither that scaling nor weight decay.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, momentum=0.9)
        self.decay = weight_decay

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None and weight.dim() > 1:
                size, push = weight.norm(), weight.grad.add_(weight, alpha=self.decay).norm()
                weight.grad *= torch.where(size * push > 0, 0.001 * size / push, 1)
        return super().step(closure)


def _mlp(inputs: int) -> nn.Sequential:
    hidden = nn.Linear(inputs, 4096, bias=False), nn.BatchNorm1d(4096), nn.ReLU(inplace=True)
    return nn.Sequential(*hidden, nn.Linear(4096, 256, bias=False))
