"""Algorithm 1: the loop over steps, the `Step` that a learner gets, and the loop over epochs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from cilref.config import Config, RunError, digest
from cilref.data.augment import AUGMENTATIONS, Augmentation
from cilref.data.tensors import Data, sample_by_class
from cilref.memory import herd
from cilref.networks import Network, frozen_copy, is_frozen, move
from cilref.penalty import interaction_loss, penalised_loss
from cilref.splits import step_classes


@dataclass(frozen=True)
class Schedule:
    """A recipe at paper scale. A run that sets its epochs trains for those, on a cosine."""

    epochs: int
    milestones: tuple[int, ...] | None = None  # where the rate falls tenfold; None: a cosine to 0
    weight_decay: float = 2e-4
    lr: float = 0.1
    optimiser: Callable[..., torch.optim.Optimizer] | None = None  # None: SGD with momentum 0.9
    warm_up: float = 0  # the share of the epochs over which the rate first rises


class Journal:
    """Where training reports, and keeps its progress. This one forgets; a run's writes files."""

    def resume(self, learner: nn.Module, step: int) -> bool:
        """Load the step into the learner, if an earlier attempt has learned it."""
        return False

    def restore(self, phase: int) -> dict[str, Any] | None:
        return None

    def batch(self, epoch: int, epochs: int, images: int) -> None:
        pass

    def epoch(self, phase: int, loss: float, state: dict[str, Any], last: bool) -> None:
        pass


@dataclass
class Step:
    """One incremental step. The old classes are 0..old−1, and the new ones old..seen−1."""

    index: int  # t, counted from 1
    old: int
    seen: int
    previous: Any  # the network f_{t−1}, frozen; None at the first step
    images: Tensor  # indices into the training set: exemplars, then the new classes in order
    config: Config
    data: Data
    journal: Journal = field(default_factory=Journal)
    phases: int = 0

    @property
    def counts(self) -> Tensor:
        """How many of this step's images, exemplars included, each class has. -> [seen]."""
        return self.data.train.labels[self.images].bincount(minlength=self.seen)

    @property
    def baseline(self) -> Tensor:
        """What a masked cell takes: the mean training image, as the network gets it. [C, H, W]."""
        return self.data.baseline

    def batches(self, augmentation: str = "standard") -> "Batches":
        """This step's images as (x, y), once for each iteration.

        "standard" and "two views" shuffle. "none" keeps them sorted by class.
        """
        if augmentation not in AUGMENTATIONS:
            raise ValueError(f"augmentation is one of {AUGMENTATIONS}, not {augmentation!r}")
        return Batches(self, self.images, augmentation)

    def seed(self, *moment: int | str) -> None:
        """Randomness depends only on the seed and the moment, so a resumed run draws the same."""
        torch.manual_seed(int(digest([self.config.seed, self.index, *moment]), 16))


@dataclass
class Batches:
    step: Step
    images: Tensor
    augmentation: Augmentation

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        images, data = self.images, self.step.data
        if self.augmentation != "none":
            images = images[torch.randperm(len(images))].repeat(2 if len(images) == 1 else 1)
        batches = list(images.split(self.step.config.batch_size))
        if len(batches[-1]) == 1:  # BatchNorm cannot train on one image
            batches[-2:] = [torch.cat(batches[-2:])]
        return data.batches(data.train, batches, self.augmentation)


def learn_steps(
    learner: Any, config: Config, data: Data, journal: Journal | None = None
) -> Iterator[Network]:
    """Class-incremental learning (§3.1). Gives f_1, f_2, …: one network, changed in place."""
    journal = journal or Journal()
    for t, classes in enumerate(step_classes(config.steps), 1):
        exemplars = learner.exemplars.cpu()
        new = sample_by_class(data.train.labels, classes, config.per_class)
        images = torch.cat([exemplars[exemplars >= 0], *new])
        previous = frozen_copy(learner.network) if t > 1 else None
        step = Step(t, classes.start, classes.stop, previous, images, config, data, journal)

        step.seed("grow")
        learner.grow(len(classes))
        move(learner, data.device)
        if not journal.resume(learner, t):
            learner.learn(step)
            remember(learner, step)
        yield learner.network


def remember(learner: Any, step: Step) -> None:
    """Share the memory equally: an old class keeps its first exemplars, and a new one is herded."""
    quota, labels = len(learner.exemplars) // step.seen, step.data.train.labels[step.images]
    kept = [step.images[labels == label][:quota] for label in range(step.old)]
    for label in range(step.old, step.seen if quota else 0):
        images = step.images[labels == label]
        features = features_of(learner.network, step.data, images, step.config.batch_size)
        kept.append(images[herd(features, quota)])
    chosen = torch.cat([step.images[:0], *kept])
    learner.exemplars.fill_(-1)[: len(chosen)] = chosen


def fit(
    module: nn.Module,
    loss: Callable[[Tensor, Tensor, Step], tuple[Tensor, Tensor]],
    batches: Batches,
    schedule: Schedule,
    *,
    penalised: bool = True,
    score: Callable[[], float] | None = None,
) -> None:
    """Train `module`, which maps inputs to logits, on `loss(x, y, step)` -> (loss, module(x)).

    The run's penalty (Eq. 10) is added unless `penalised` is False. Frozen parts stay in eval mode.
    The last epoch is kept or, given a `score` to call after each, the highest-scoring one.
    """
    step, config, journal = batches.step, batches.step.config, batches.step.journal
    step.phases += 1
    phase, epochs = step.phases, config.epochs or schedule.epochs
    optimiser = _optimiser(module, schedule)
    learning = learning_state(module)
    progress = journal.restore(phase) or {"epoch": 0, "best": {}, "score": -math.inf}
    if progress["epoch"]:
        module.load_state_dict(progress["module"], strict=False)
        optimiser.load_state_dict(progress["optimiser"])

    for epoch in range(progress["epoch"] + 1, epochs + 1):
        step.seed(phase, epoch)
        _train_mode(module)
        optimiser.param_groups[0]["lr"] = _rate(schedule, config, epoch - 1)
        losses = []
        for x, y in batches:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=config.mixed_precision):
                value, logits = loss(x, y, step)
                if penalised and config.penalty:
                    value = penalised_loss(value, _penalty(module, x, logits, step), config.alpha)
            optimiser.zero_grad()
            value.backward()
            optimiser.step()
            losses.append(value.detach())
            journal.batch(epoch, epochs, len(x))
        if not math.isfinite(mean := float(torch.stack(losses).mean())):
            raise RunError(
                f"training diverged: the loss became NaN or infinite at step {step.index}, epoch "
                f"{epoch}. Try an --lr below {config.lr or schedule.lr:g}"
            )
        module.eval()
        if score and (scored := score()) > progress["score"]:
            progress.update(score=scored, best={k: v.clone() for k, v in learning().items()})
        progress.update(epoch=epoch, module=learning(), optimiser=optimiser.state_dict())
        journal.epoch(phase, mean, progress, last=epoch == epochs)

    optimiser.zero_grad()
    module.eval().load_state_dict(progress["best"], strict=False)
    step.seed(phase, "end")


def _penalty(module: nn.Module, x: Tensor, logits: Tensor, step: Step) -> Tensor:
    """Eq. 9. Where masked passes update BatchNorm, the unmasked one is run again and does too."""
    assert step.config.penalty
    update, (m1, m2) = step.config.batchnorm == "update", step.config.penalty
    clean = None if update else logits
    return interaction_loss(module, x, step.baseline, m1, m2, logits=clean, update_batchnorm=update)


def _optimiser(module: nn.Module, schedule: Schedule) -> "torch.optim.Optimizer | _Momentum":
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return (schedule.optimiser or _Momentum)(parameters, weight_decay=schedule.weight_decay)


def _rate(schedule: Schedule, config: Config, epochs_done: int) -> float:
    start, epochs = config.lr or schedule.lr, config.epochs or schedule.epochs
    if epochs_done < (rising := int(schedule.warm_up * epochs)):
        return start * (epochs_done + 1) / rising
    if config.epochs or schedule.milestones is None:
        return start * (1 + math.cos(math.pi * (epochs_done - rising) / (epochs - rising))) / 2
    return start * 0.1 ** sum(epochs_done >= milestone for milestone in schedule.milestones)


def _train_mode(module: nn.Module) -> None:
    module.train()
    for part in module.modules():
        if part.training and is_frozen(part):
            part.eval()


def learning_state(module: nn.Module) -> Callable[[], dict[str, Tensor]]:
    """Gives the state that training can change, which leaves out frozen parts."""
    frozen = tuple(f"{name}." for name, part in module.named_modules() if is_frozen(part))
    return lambda: {k: v for k, v in module.state_dict().items() if not k.startswith(frozen)}


@torch.no_grad()
def features_of(network: Any, data: Data, images: Tensor, batch_size: int) -> Tensor:
    """What the head reads for these training images: unaugmented, in eval mode. -> [N, D]."""
    batches = data.batches(data.train, images.split(batch_size))
    return torch.cat([network.eval().features(x) for x, _ in batches])


class _Momentum:
    """`torch.optim.SGD`'s steps and saved state. That class takes a second or two to import."""

    def __init__(self, parameters: list[Any], weight_decay: float) -> None:
        if not parameters:
            raise ValueError("there is nothing to train: every parameter is frozen")
        plain = {"dampening": 0, "nesterov": False, "maximize": False}
        self.param_groups: list[Any] = [{"momentum": 0.9, "weight_decay": weight_decay, **plain}]
        self._parameters, self._velocities = parameters, dict[int, Tensor | None]()

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        used = {i: p for i, p in enumerate(self._parameters) if p.grad is not None}
        gradients, velocities = [p.grad for p in used.values()], [*map(self._velocities.get, used)]
        sgd([*used.values()], gradients, velocities, foreach=True, **self.param_groups[0])
        self._velocities.update(zip(used, velocities, strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"state": {i: {"momentum_buffer": v} for i, v in self._velocities.items()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for i, state in saved["state"].items():
            self._velocities[i] = state["momentum_buffer"].to(self._parameters[i], copy=True)
