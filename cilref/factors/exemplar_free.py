"""The study's three learners. None keeps an image of an old class."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilref.config import LARGE_IMAGES, Config
from cilref.factors import initial
from cilref.interactions import as_float64
from cilref.learners import Learner
from cilref.measuring.features import features_by_class
from cilref.training import Schedule, Step, fit


class ExemplarFree(Learner):
    """`--init` says how the first step is learned, and `initial.schedule` at which rate."""

    tunes_backbone_itself = True  # at the first step alone

    def adapt(self, schedule: Schedule) -> Schedule:
        return schedule

    @classmethod
    def epochs_in_step(cls, config: Config, first: bool) -> int:
        return initial.epochs(config) if first else super().epochs_in_step(config, first)


class BSIL(ExemplarFree):
    """LUCIR (Hou et al. 2019) without a memory, under a balanced softmax (Jodelet et al. 2021).

    At later steps the whole backbone trains.
    """

    first = later = initial.SUPERVISED

    def __init__(self, config: Config, backbone: Any, width: int) -> None:
        super().__init__(config, backbone, width)
        self.network.head = self.head = CosineHead(width)
        if config.init == "scratch":  # other weights were learned with that ReLU, and keep it
            backbone[-2][-1].rectified = False

    def grow(self, n_new: int) -> None:
        self.head.grow(n_new)

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """CE(s + log m, y) + λ (1 − cos(z, z′)), with m the class counts, and z the features."""
        z = self.network.features(x)
        s = self.head(z)
        m = step.data.send(step.counts).to(z.dtype)
        m[: step.old] = self.config.pseudo_count
        base = 10 if self.config.size >= LARGE_IMAGES else 5
        weight = base * (step.old / (step.seen - step.old)) ** 0.5
        drift = 1 - F.cosine_similarity(z, step.previous.features(x))
        return F.cross_entropy(s + m.log(), y) + weight * drift.mean(), s

    def learn(self, step: Step) -> None:
        if not step.old:
            initial.pretrain(self.network, step)
        if step.old or self.config.init != "scratch":
            self.head.imprint(_new_features(self, step, keep=not step.old))
        if step.old:
            fit(self, self.loss, step.batches(), initial.schedule(self.network, self.config))
        elif initial.is_frozen(self.config):
            initial.fit_head(self.head, _new_features(self, step), step)
        else:
            initial.tune(self.network, step)


class CosineHead(nn.Module):
    """s_c = σ cos(z, w_c). Only the newest step's w_c learn, so the old ones are a buffer."""

    old: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("old", torch.zeros(0, width))
        self.new = nn.Parameter(torch.zeros(0, width))
        self.sigma = nn.Parameter(torch.ones(()))

    @property
    def out_features(self) -> int:
        return len(self.old) + len(self.new)

    def forward(self, z: Tensor) -> Tensor:
        return self.sigma * F.normalize(z) @ F.normalize(torch.cat([self.old, self.new])).T

    def grow(self, n_new: int) -> None:
        self.old = torch.cat([self.old, self.new.detach()])
        width = self.old.shape[1]
        rows = torch.empty(n_new, width).uniform_(-1, 1) / width**0.5
        self.new = nn.Parameter(rows.to(self.old))

    @torch.no_grad()
    def imprint(self, features: list[Tensor]) -> None:
        """Point each new w_c along its class's mean unit feature, at the old weights' mean norm."""
        means = torch.stack([F.normalize(z).mean(dim=0) for z in features])
        norm = (self.old if len(self.old) else self.new).norm(dim=1).mean()
        self.new.copy_(norm * F.normalize(means))

    def anticipate(self, features: list[Tensor]) -> None:
        """For Eq. 21: outputs for new classes, without training."""
        self.grow(len(features))
        self.imprint(features)


class _OnFrozenFeatures(ExemplarFree):
    """The backbone learns at the first step at most. After that, only the head changes."""

    first = initial.SUPERVISED
    later = Schedule(0)
    unit_features = False
    means: Tensor

    def __init__(self, config: Config, backbone: nn.Module, width: int) -> None:
        super().__init__(config, backbone.requires_grad_(False), width)
        self.network.head = self.head = SolvedHead(width, self.unit_features)
        self.register_buffer("means", torch.zeros(0, width, dtype=torch.float64))

    def grow(self, n_new: int) -> None:
        self.means = F.pad(self.means, (0, 0, 0, n_new))
        self.head.weight = F.pad(self.head.weight, (0, 0, 0, n_new))
        self.head.bias = F.pad(self.head.bias, (0, n_new))

    def learn(self, step: Step) -> None:
        if not step.old:
            initial.train_backbone(self.network, self.width, step)
        self.absorb([as_float64(z) for z in _new_features(self, step)], step.old)

    def absorb(self, features: list[Tensor], old: int) -> None:
        self.means[old:] = torch.stack([z.mean(dim=0) for z in features])
        self.head.weight, self.head.bias = self.solve(features, old)

    def solve(self, features: list[Tensor], old: int) -> tuple[Tensor, Tensor]:
        """From each new class's features [N, D], the head's weight [C, D] and bias [C]."""
        raise NotImplementedError


class SolvedHead(nn.Module):
    """Linear scores in float64, which are solved for and not trained. They are not logits."""

    weight: Tensor
    bias: Tensor

    def __init__(self, width: int, unit_features: bool) -> None:
        super().__init__()
        self.unit_features = unit_features
        self.register_buffer("weight", torch.zeros(0, width, dtype=torch.float64))
        self.register_buffer("bias", torch.zeros(0, dtype=torch.float64))

    @property
    def out_features(self) -> int:
        return len(self.bias)

    def forward(self, z: Tensor) -> Tensor:
        z = as_float64(z)
        return F.linear(F.normalize(z) if self.unit_features else z, self.weight, self.bias)


class DSLDA(_OnFrozenFeatures):
    """Hayes & Kanan 2020: streaming linear discriminant analysis, with one shared covariance Σ."""

    not_logits = "DSLDA gives discriminant scores"
    shrinkage = 1e-4  # ε
    covariance: Tensor
    count: Tensor

    def __init__(self, config: Config, backbone: nn.Module, width: int) -> None:
        super().__init__(config, backbone, width)
        self.register_buffer("covariance", torch.zeros(width, width, dtype=torch.float64))
        self.register_buffer("count", torch.tensor(0))

    def solve(self, features: list[Tensor], old: int) -> tuple[Tensor, Tensor]:
        from sklearn.covariance import oas

        if old:
            for z in features:
                self._stream(z)
        else:
            residuals = torch.cat([z - z.mean(dim=0) for z in features]).cpu().numpy()
            self.covariance.copy_(torch.from_numpy(oas(residuals, assume_centered=True)[0]))
            self.count += len(residuals)
        # score_c = zᵀΛμ_c − ½ μ_cᵀΛμ_c. ε > 0 makes the pseudo-inverse Λ a plain inverse.
        shrunk = (1 - self.shrinkage) * self.covariance
        shrunk.diagonal().add_(self.shrinkage)
        weight = torch.linalg.solve(shrunk, self.means.T).T.contiguous()
        return weight, -(weight * self.means).sum(dim=1) / 2

    def _stream(self, z: Tensor) -> None:
        """Σ ← (nΣ + n/(n+1) δδᵀ) / (n+1) for each sample of a new class in turn, as one sum.

        δ is the sample minus the mean of its class's earlier samples, which starts at 0.
        """
        count = int(self.count)
        earlier = torch.arange(len(z)).to(z)[:, None]
        delta = z - (z.cumsum(dim=0) - z) / earlier.clamp(min=1)
        n = count + earlier
        scatter = count * self.covariance + (n / (n + 1) * delta).T @ delta
        self.count += len(z)
        self.covariance = scatter / (count + len(z))


class FeTrIL(_OnFrozenFeatures):
    """Petit et al. 2023: stand in for an old class with a new one's features, moved to its mean."""

    not_logits = "FeTrIL gives SVM scores"
    unit_features = True

    def solve(self, features: list[Tensor], old: int) -> tuple[Tensor, Tensor]:
        from sklearn.svm import LinearSVC

        classes = [*self.pseudo_features(features, old), *features]
        labels = torch.repeat_interleave(torch.tensor([len(z) for z in classes], device="cpu"))
        svm = LinearSVC(C=1, tol=1e-4, dual=False)
        svm.fit(F.normalize(torch.cat(classes)).cpu().numpy(), labels.numpy())
        weight = torch.tensor(svm.coef_).to(self.means)
        bias = torch.tensor(svm.intercept_).to(self.means)
        if len(classes) == 2:  # one SVM serves both
            weight = torch.cat([-weight, weight])
            bias = torch.cat([-bias, bias])
        return weight.contiguous(), bias

    def pseudo_features(self, features: list[Tensor], old: int) -> list[Tensor]:
        """For each old class p: z − μ_q + μ_p, over the z of the nearest new class q."""
        mu = self.means
        points = F.normalize(mu) if self.config.donor == "cosine" else mu
        donors = torch.cdist(points[:old], points[old:]).argmin(dim=1).tolist()
        return [features[q] - mu[old + q] + mu[p] for p, q in enumerate(donors)]


def _new_features(learner: Learner, step: Step, keep: bool = True) -> list[Tensor]:
    data = step.data
    labels = step.data.train.labels[step.images]
    classes = [step.images[labels == label] for label in range(step.old, step.seen)]
    return features_by_class(learner.network, data, "train", classes, learner.config, keep)
