"""MoCo v3 (Chen, Xie & He 2021): learn a backbone from images alone."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms as T

from cilref import augment
from cilref.factors import distortions
from cilref.factors.distortions import change
from cilref.training import Batches, Schedule, Step, fit


def train(backbone: nn.Module, step: Step, epochs: int) -> None:
    config = step.config
    data = step.data
    with torch.no_grad():
        width = backbone.eval()(data.baseline[None]).shape[1]
    step.seed("moco")
    updates = (config.epochs or epochs) * math.ceil(len(step.images) / config.batch_size)
    model = MoCo(backbone, width, updates).to(data.device)
    rate = 0.6 * config.batch_size / 256
    schedule = Schedule(epochs, None, weight_decay=1e-6, lr=rate, optimiser=Lars, warm_up=0.1)
    batches = Batches(step, step.images, views(config.size, config.flip))
    fit(model, model.loss, batches, schedule, penalised=False)


class MoCo(nn.Module):
    """Queries come from the encoder and the predictor, and keys from the encoder's moving average.

    That average gets no gradient but is not frozen: it changes, and so do its BatchNorm statistics.
    """

    done: Tensor

    def __init__(self, backbone: nn.Module, width: int, updates: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(backbone, _mlp(width), nn.BatchNorm1d(256, affine=False))
        self.average = copy.deepcopy(self.encoder)
        self.predictor = _mlp(256)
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


@dataclass(frozen=True)
class _View:
    """MoCo v3's augmentation, given the chances of its last two operations."""

    blur: float
    solarise: float
    size: int
    flip: bool

    def __call__(self, image: Image.Image) -> Image.Image:
        radius, sigma = self._blurring()
        steps = [
            T.RandomResizedCrop(self.size, scale=(0.2, 1)),
            T.RandomHorizontalFlip(augment.flip_chance(self.flip)),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            T.RandomGrayscale(p=0.2),
            T.RandomApply([T.GaussianBlur(2 * radius + 1, sigma)], p=self.blur),
            T.RandomSolarize(128, p=self.solarise),
        ]
        return T.Compose(steps)(image)

    def batch(self, images: Tensor) -> Tensor:
        count = len(images)
        radius, sigma = self._blurring()

        def chance(p: float) -> Tensor:
            return torch.rand(count, device="cpu") < p

        def between(low: float, high: float) -> Tensor:
            return torch.empty(count, device="cpu").uniform_(low, high)

        change(images, chance(1), distortions.zoom, *_boxes(count, self.size))
        change(images, chance(augment.flip_chance(self.flip)), distortions.mirror)
        jittered = chance(0.8)
        orders = torch.rand(4, count, device="cpu").argsort(dim=0)  # each image has its own
        for turn in orders:
            change(images, jittered & (turn == 0), augment.brightness, between(0.6, 1.4))
            change(images, jittered & (turn == 1), distortions.contrast, between(0.6, 1.4))
            change(images, jittered & (turn == 2), distortions.saturation, between(0.8, 1.2))
            change(images, jittered & (turn == 3), distortions.hue, between(-0.1, 0.1))
        change(images, chance(0.2), distortions.grey)
        change(images, chance(self.blur), partial(distortions.blur, radius=radius), between(*sigma))
        thresholds = torch.full((count,), 128, device="cpu")
        change(images, chance(self.solarise), distortions.solarise, thresholds)
        return images

    def _blurring(self) -> tuple[int, tuple[float, float]]:
        """The radius and the range of σ: those for 224 pixels, scaled."""
        return self.size // 40 + 1, (0.1 * self.size / 224, 2 * self.size / 224)


def views(size: int, flip: bool = True) -> list[_View]:
    return [
        _View(blur=1, solarise=0, size=size, flip=flip),
        _View(blur=0.1, solarise=0.2, size=size, flip=flip),
    ]


def _boxes(count: int, side: int) -> Tensor:
    """Top, left, height and width, of 20–100% of the area and a ratio of 3/4 to 4/3. -> [4, count].

    Each is the first of ten draws that fits, or else the whole image.
    """
    area = torch.empty(count, 11, device="cpu").uniform_(0.2, 1) * side**2
    ratio = (4 / 3) ** torch.empty(count, 11, device="cpu").uniform_(-1, 1)
    sides = torch.stack([area / ratio, area * ratio]).sqrt().round()
    sides[..., -1] = side
    first = (sides <= side).all(dim=0).byte().argmax(dim=1)
    sides = sides[:, torch.arange(count, device="cpu"), first]
    corners = (torch.rand(2, count, device="cpu") * (side - sides + 1)).floor()
    return torch.cat([corners, sides])


class Lars(torch.optim.SGD):
    """You et al. 2017: SGD whose step for each weight matrix is in proportion to its norm.

    Biases and BatchNorm's scales get neither that scaling nor weight decay.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float) -> None:
        super().__init__([weight for group in groups for weight in group["params"]], momentum=0.9)
        self.decay = weight_decay

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None and weight.dim() > 1:
                weight.grad.add_(weight, alpha=self.decay)
                size = weight.norm()
                push = weight.grad.norm()
                weight.grad *= torch.where(size * push > 0, 0.001 * size / push, 1)
        return super().step(closure)


def _mlp(inputs: int) -> nn.Sequential:
    hidden = nn.Linear(inputs, 4096, bias=False), nn.BatchNorm1d(4096), nn.ReLU(inplace=True)
    return nn.Sequential(*hidden, nn.Linear(4096, 256, bias=False))
