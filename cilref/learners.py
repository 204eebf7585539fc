"""The learners. Each states only its idea, in three hooks: `grow`, `loss` and `learn`.

At a step there are K old classes and C in all, and λ = K / C. z is the logits, and z′ those of the
previous network. Schedules are those of PyCIL, with which the paper was trained.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilref.config import Config
from cilref.interactions import as_float64
from cilref.networks import Network, frozen_copy, is_frozen, linear, resnet, trainable_copy
from cilref.training import Loss, Schedule, Step, fit


class Learner(nn.Module):
    """One backbone under a growing head, trained by cross-entropy. Subclass it for your own.

    `network` is the predictor that is scored and measured. Keep everything that must outlive a step
    in the `state_dict()`, and make it in `__init__` or `grow`: a resumed run replays those two, and
    then loads the step.
    """

    first = Schedule(200, (60, 120, 170), weight_decay=5e-4)
    later = Schedule(170, (80, 120, 150))
    augmentation = "standard"
    keeps_exemplars = False  # if True, each step's batches include herded images of old classes
    keeps_everything = False  # if True, they include all the images of old classes
    tunes_backbone_itself = False  # if True, `--init` freezes no part of a pretrained backbone
    not_logits = ""  # what the network gives in their place, as a note for the results
    exemplars: Tensor

    def __init__(self, config: Config, backbone: nn.Module, width: int) -> None:
        super().__init__()
        self.config = config
        self.width = width  # the number of features of a branch
        self.network = Network([backbone], nn.Identity())
        slots = config.memory if self.keeps_exemplars else 0
        self.register_buffer("exemplars", torch.full((slots,), -1))  # −1 is an empty slot

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def grow(self, n_new: int) -> None:
        """Before each step: change shapes, and freeze what must not learn."""
        network = self.network
        features = self.width * len(network.branches)
        network.head = linear(features, network.classes + n_new, old=network.head)

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """The loss of a batch, and its logits."""
        z = self.network(x)
        return F.cross_entropy(z, y), z

    def learn(self, step: Step) -> None:
        """Learn the step. A resumed run calls this again, and each `fit` picks up where it was."""
        schedule = self.later if step.old else self.first
        fit(self, self.loss, step.batches(self.augmentation), schedule)

    def adapt(self, schedule: Schedule) -> Schedule:
        """What `fit` makes of any schedule. A pretrained backbone takes a tenth of the rate."""
        pretrained = self.config.backbone == "pretrained"
        return replace(schedule, lr=schedule.lr / 10) if pretrained else schedule

    @classmethod
    def epochs_in_step(cls, config: Config, first: bool) -> int:
        """Over all its phases. It serves only to estimate time."""
        published = (cls.first if first else cls.later).epochs
        if published == 0:
            return 0
        return config.epochs or published


def cross_entropy_of(model: nn.Module) -> Loss:
    """The plain loss, for a model that is trained beside the learner's network."""

    def loss(x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        z = model(x)
        return F.cross_entropy(z, y), z

    return loss


def new_class_loss(z: Tensor, y: Tensor, step: Step) -> Tensor:
    """Cross-entropy over the new classes' logits only, as in PyCIL.

    Over a single class that is always 0, so a step of one class takes all the classes seen.
    """
    if step.seen - step.old == 1 and step.config.cross_entropy != "strictly new":
        return F.cross_entropy(z, y)
    return F.cross_entropy(z[:, step.old :], y - step.old)


def distillation(student: Tensor, teacher: Tensor, weights: Tensor | None = None) -> Tensor:
    """KD = −Σ_c q_c log σ(student / 2)_c, with q ∝ weights · σ(teacher / 2), and no T² factor."""
    softened = teacher / 2
    if weights is not None:
        softened = softened + weights.log()
    return F.cross_entropy(student / 2, softened.softmax(dim=1))


@torch.no_grad()
def align(head: nn.Module, old: int) -> None:
    """Scale the new classes' weights to the mean norm of the old classes'. Biases stay."""
    assert isinstance(head, nn.Linear)
    if old:
        norms = head.weight.norm(dim=1)
        head.weight[old:] *= norms[:old].mean() / norms[old:].mean()


class Finetune(Learner):
    """The paper's baseline: new data, cross-entropy over the new classes, and nothing else."""

    later = Schedule(80, (40, 70))

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        z = self.network(x)
        if self.keeps_exemplars or self.config.cross_entropy == "all":
            return F.cross_entropy(z, y), z
        return new_class_loss(z, y, step), z


class Joint(Learner):
    """The reference that does not forget: it trains on every image so far. It is not CIL."""

    later = Schedule(170, (80, 120))
    keeps_everything = True


class Replay(Learner):
    """The baseline with a memory: cross-entropy over all classes, on new images and exemplars."""

    later = Schedule(70, (30, 50))
    keeps_exemplars = True


class LwF(Learner):
    """Li & Hoiem 2017: on new images, keep the old classes' outputs as they were."""

    first = Schedule(200, (60, 120, 160), weight_decay=5e-4)
    later = Schedule(250, (60, 120, 180, 220))

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        z = self.network(x)
        loss = F.cross_entropy(z, y) if self.keeps_exemplars else new_class_loss(z, y, step)
        if step.old:
            loss = loss + 3 * distillation(z[:, : step.old], step.previous(x))
        return loss, z


class ICaRL(Learner):
    """Rebuffi et al. 2017: replay exemplars, and distil."""

    later = Schedule(170, (80, 120))
    keeps_exemplars = True

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        loss, z = super().loss(x, y, step)
        if step.old:
            loss = loss + distillation(z[:, : step.old], step.previous(x))
        return loss, z


class WA(Learner):
    """Zhao et al. 2020: replay and distil, then undo the head's bias toward new classes."""

    later = Schedule(170, (60, 100, 140))
    keeps_exemplars = True

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        loss, z = super().loss(x, y, step)
        if step.old:
            share = step.old / step.seen
            loss = (1 - share) * loss + share * distillation(z[:, : step.old], step.previous(x))
        return loss, z

    def learn(self, step: Step) -> None:
        super().learn(step)
        align(self.network.head, step.old)


class DER(Learner):
    """Yan et al. 2021: freeze the old backbones, and add one that tells the new classes apart."""

    keeps_exemplars = True

    def grow(self, n_new: int) -> None:
        if self.network.classes:
            branches = self.network.branches.requires_grad_(False)
            branches.append(trainable_copy(branches[-1]))
            self.auxiliary = linear(self.width, n_new + 1)
        super().grow(n_new)

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        features = self.network.features(x)
        z = self.network.head(features)
        return F.cross_entropy(z, y) + self._auxiliary_loss(features, y, step), z

    def learn(self, step: Step) -> None:
        super().learn(step)
        align(self.network.head, step.old)

    def _auxiliary_loss(self, features: Tensor, y: Tensor, step: Step) -> Tensor | int:
        """From the newest branch alone: which new class is it, or is it any old one (target 0)?"""
        if not step.old:
            return 0
        target = (y - step.old + 1).clamp(min=0)
        return F.cross_entropy(self.auxiliary(features[:, -self.width :]), target)


class MEMO(DER):
    """Zhou et al. 2023: DER that copies only the last stage. The shared trunk keeps learning."""

    def __init__(self, config: Config, backbone: nn.Sequential, width: int) -> None:
        super().__init__(config, backbone[-2:], width)  # the last stage, and the pooling
        self.network.trunk = backbone[:-2]


class FOSTER(Learner):
    """Wang et al. 2022: boost a frozen base with a second backbone, then compress the two into one.

    The boosted teacher is the predictor. The student is the next step's base.
    """

    first = Schedule(200, weight_decay=5e-4)
    later = Schedule(170, weight_decay=5e-4)
    compression = Schedule(130, weight_decay=0)
    keeps_exemplars = True

    def grow(self, n_new: int) -> None:
        if self.network.classes:
            base = self.student
            self.base_head = frozen_copy(base.head)
            branches = frozen_copy(base.branches[0]), trainable_copy(base.branches[0])
            self.network = Network(branches, base.head)
            self.auxiliary = linear(self.width, base.classes + n_new)
            base.head = linear(self.width, base.classes + n_new, old=base.head)
        super().grow(n_new)
        if len(self.network.branches) == 1:
            self.student: Network = self.network

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        if not step.old:
            return super().loss(x, y, step)
        features = self.network.features(x)
        z = self.network.head(features)
        base, new = features.split(self.width, dim=1)
        loss = F.cross_entropy(z / self._weights(step, 0.96), y)
        loss = loss + F.cross_entropy(self.auxiliary(new), y)
        return loss + distillation(z[:, : step.old], self.base_head(base)), z

    def learn(self, step: Step) -> None:
        super().learn(step)
        if step.old:
            fit(self.student, self._compress, step.batches(), self.compression, penalised=False)

    @classmethod
    def epochs_in_step(cls, config: Config, first: bool) -> int:
        compressing = 0 if first else config.epochs or cls.compression.epochs
        return super().epochs_in_step(config, first) + compressing

    def _compress(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            teacher = self.network(x)
        z = self.student(x)
        return distillation(z, teacher, self._weights(step, 0.97)), z

    def _weights(self, step: Step, beta: float) -> Tensor:
        """w_c ∝ (1 − β) / (1 − β^n_c), with mean 1: larger for a class of few images."""
        weights = (1 - beta) / (1 - beta ** step.counts.clamp(min=1))
        return step.data.send(weights / weights.mean())


class TagFex(DER):
    """Zheng et al. 2025: DER, taught by a self-supervised backbone that no task has biased.

    That backbone a, its projector g and predictor p, and the attention serve only in training.
    """

    augmentation = "two views"

    def __init__(self, config: Config, backbone: nn.Sequential, width: int) -> None:
        super().__init__(config, backbone, width)
        if config.backbone == "pretrained":
            self.a = trainable_copy(backbone)
        else:
            self.a, _ = resnet(config.backbone, config.size)
        self.g = nn.Sequential(linear(width, 4 * width), nn.ReLU(), linear(4 * width, 2 * width))
        self.p = linear(width, width)

    def grow(self, n_new: int) -> None:
        super().grow(n_new)
        if len(self.network.branches) > 1:
            self.old_a = frozen_copy(self.a)
            self.old_g = frozen_copy(self.g)
            self.merge = MergeAttention(self.width, linear(self.width, n_new))
            newest = self.network.branches[-1]
            for mine, agnostic in zip(newest.parameters(), self.a.parameters(), strict=True):
                mine.data.lerp_(agnostic.data, 0.05)
            for module in newest.modules():
                if isinstance(module, nn.BatchNorm2d) and not is_frozen(module):
                    module.reset_running_stats()

    def loss(self, x: Tensor, y: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        *old, newest = self.network.branches
        assert isinstance(newest, nn.Sequential)
        pool = newest[-1]
        task_map = newest[:-1](x)
        agnostic_map = self.a[:-1](x)
        features = torch.cat([*(branch(x) for branch in old), pool(task_map)], dim=1)
        z = self.network.head(features)
        a = pool(agnostic_map)
        projected = self.g(a)
        classify = F.cross_entropy(z, y)
        contrast = _info_nce(projected, projected)
        if not step.old:
            return classify + contrast, z

        share = step.old / step.seen
        retain = _info_nce(self.old_g(self.p(a)), self.old_g(self.old_a(x)))
        loss = classify + 2 * self._auxiliary_loss(features, y, step)
        loss = loss + (1 - share) * contrast + 2 * share * retain
        u = self.merge(task_map, agnostic_map.detach())
        merged, transfer = _merge_losses(u, z[:, step.old :], y - step.old)
        transfer = torch.where(merged < classify, transfer, 0)  # only a better model may teach
        return loss + merged + transfer, z


def _merge_losses(u: Tensor, z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The cross-entropy of TagFex's merged logits u, and how far the network's z are from them.

    All three count over the new classes alone, so the images of old classes have y < 0. They get
    the weight 0, since selecting the others would wait for a GPU.
    """
    is_new = y >= 0
    weights = is_new / is_new.sum().clamp(min=1)
    errors = F.cross_entropy(u, y.clamp(min=0), reduction="none")
    student = (z / 2).log_softmax(dim=1)
    teacher = (u.detach() / 2).softmax(dim=1)
    divergences = F.kl_div(student, teacher, reduction="none").sum(dim=1)
    return (weights * errors).sum(), (weights * divergences).sum()


class MergeAttention(nn.Module):
    """The task backbone's positions attend to their own and to the task-agnostic backbone's."""

    def __init__(self, width: int, head: nn.Module) -> None:
        super().__init__()
        self.task_norm = nn.LayerNorm(width)
        self.agnostic_norm = nn.LayerNorm(width)
        # the queries, then the keys and values of each backbone
        self.weights = nn.Parameter(torch.randn(5, width, width) / width**0.5)  # Xavier-normal
        self.head = head

    def forward(self, task_map: Tensor, agnostic_map: Tensor) -> Tensor:
        """[B, width, H, W] twice -> the logits of the new classes."""
        task = self.task_norm(task_map.flatten(2).mT)
        agnostic = self.agnostic_norm(agnostic_map.flatten(2).mT)

        def heads(tokens: Tensor, i: int) -> Tensor:
            return (tokens @ self.weights[i]).unflatten(2, (8, -1)).transpose(1, 2)  # 8 of them

        queries = heads(task, 0)
        task_keys = heads(task, 1)
        task_values = heads(task, 2)
        keys = torch.cat([task_keys, heads(agnostic, 3)], dim=2)
        values = torch.cat([task_values, heads(agnostic, 4)], dim=2)
        attended = F.scaled_dot_product_attention(queries, keys, values)
        return self.head(attended.mean(dim=2).flatten(1))


def _info_nce(v: Tensor, r: Tensor) -> Tensor:
    """Among all r_j with j ≠ i, v_i must pick out the other view of its own image."""
    cosines = F.normalize(v, dim=1) @ F.normalize(r, dim=1).T
    other_view = torch.arange(len(v), device=v.device).roll(len(v) // 2)
    return F.cross_entropy((cosines / 0.2).fill_diagonal_(-torch.inf), other_view)


class RidgeHead(nn.Module):
    """scores = ReLU(h) W₀ + 0.6 · tanh(h) W₁, where h is a fixed random projection. In float64.

    These are regression scores near 0..1, not logits.
    """

    B: Tensor
    W: Tensor

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        uniform = torch.empty(features, hidden, dtype=torch.float64).uniform_(-1, 1)
        self.register_buffer("B", uniform / features**0.5)
        self.register_buffer("W", torch.zeros(2, hidden, 0, dtype=torch.float64))

    @property
    def out_features(self) -> int:
        return self.W.shape[2]

    def streams(self, features: Tensor) -> tuple[Tensor, Tensor]:
        h = as_float64(features) @ self.B
        return h.relu(), h.tanh_()

    def forward(self, features: Tensor) -> Tensor:
        main, compensation = self.streams(features)
        return main @ self.W[0] + 0.6 * (compensation @ self.W[1])


class DSAL(Learner):
    """Zhuang et al. 2024: freeze the first backbone, and solve for the head in closed form.

    A main stream is ridge regression on all data so far. A second one fits what it leaves over.
    """

    first = Schedule(160, (120, 140), weight_decay=5e-4)
    later = Schedule(0)
    not_logits = "DS-AL gives regression scores"
    R: Tensor

    def __init__(self, config: Config, backbone: nn.Module, width: int) -> None:
        super().__init__(config, backbone, width)
        hidden = min(16 * width, 8192)
        gamma = 0.1  # the ridge penalty
        self.network.head = RidgeHead(width, hidden)
        self.register_buffer("R", torch.eye(hidden, dtype=torch.float64).repeat(2, 1, 1) / gamma)

    def grow(self, n_new: int) -> None:
        if self.network.classes:
            self.network.branches.requires_grad_(False)
        self._head.W = F.pad(self._head.W, (0, n_new))

    def learn(self, step: Step) -> None:
        if not (step.old or is_frozen(self.network.branches)):
            head = nn.Linear(self.width, step.seen, bias=False, device=step.data.device)
            network = Network(self.network.branches, head)
            fit(network, cross_entropy_of(network), step.batches(), self.first)
        with torch.no_grad():
            encoded = [(self.network.eval().features(x), y) for x, y in step.batches("none")]
        features = torch.cat([each for each, _ in encoded])
        labels = torch.cat([y for _, y in encoded])
        W = self._head.W
        for chunk, y in zip(features.split(4096), labels.split(4096), strict=True):
            X, X_tilde = self._head.streams(chunk)
            Y = as_float64(F.one_hot(y, step.seen))
            ridge_update(self.R[0], W[0], X, Y)
            residual = Y - X @ W[0]
            residual[:, : step.old] = 0  # these images say nothing of the old classes
            ridge_update(self.R[1], W[1], X_tilde, residual)

    @property
    def _head(self) -> RidgeHead:
        assert isinstance(self.network.head, RidgeHead)
        return self.network.head


def ridge_update(R: Tensor, W: Tensor, X: Tensor, Y: Tensor) -> None:
    """Recursive least squares, in place: R stays (XᵀX + γI)⁻¹ and W stays R XᵀY over all rows."""
    XR = X @ R
    R -= XR.T @ torch.linalg.solve(XR @ X.T + torch.eye(len(X), device=X.device), XR)
    W += R @ (X.T @ (Y - X @ W))
