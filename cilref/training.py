"""Training: the loop over steps (§3.1), the `Step` that a learner gets, and `fit` (Algorithm 1)."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cilref import batchnorm
from cilref.augment import AUGMENTATIONS, Augmentation
from cilref.config import Config, digest
from cilref.memory import herd
from cilref.networks import Network, frozen_copy, is_frozen, move
from cilref.penalty import entropy, interaction_loss, output_change, penalised_loss
from cilref.samples import Data, sample_by_class
from cilref.splits import step_classes

RECIPE_BATCHES = 79  # in an epoch of the paper's first column: 10,000 images, 128 at a time


@dataclass(frozen=True)
class Schedule:
    """A recipe at paper scale. A run that sets its epochs trains for those, on a cosine."""

    epochs: int
    milestones: tuple[int, ...] | None = None  # where the rate falls tenfold; None: a cosine to 0
    weight_decay: float = 2e-4
    lr: float = 0.1
    optimiser: Callable[..., torch.optim.Optimizer] | None = None  # None: SGD with momentum 0.9
    warm_up: float = 0  # the share of the epochs over which the rate first rises

    def rates(self, epochs: int | None = None, lr: float | None = None) -> list[float]:
        """The learning rate of each epoch: the recipe's, or with a run's own epochs and rate."""
        start = lr or self.lr
        count = epochs or self.epochs
        rising = int(self.warm_up * count)

        def rate(done: int) -> float:
            if done < rising:
                return start * (done + 1) / rising
            if epochs or self.milestones is None:
                return start * (1 + math.cos(math.pi * (done - rising) / (count - rising))) / 2
            passed = [milestone for milestone in self.milestones if done >= milestone]
            return start * 0.1 ** len(passed)

        return [rate(done) for done in range(count)]


class Journal:
    """What training tells of its progress. This one keeps nothing; a run's resumes from files."""

    def resume(self, learner: nn.Module, step: int) -> bool:
        """Load the step into the learner, if an earlier attempt has learned it."""
        return False

    def epochs(
        self,
        phase: int,
        count: int,
        module: nn.Module,
        optimiser: torch.optim.Optimizer,
        best: dict[str, Any],
    ) -> Iterator[int]:
        """The epochs that are still to run, from 1. The other arguments are what resuming saves."""
        return iter(range(1, count + 1))

    def batch(self, loss: Tensor, images: int) -> None:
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
    phases: int = 0  # the calls of `fit` so far
    adapt: Callable[[Schedule], Schedule] = field(default=lambda schedule: schedule)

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


Loss = Callable[[Tensor, Tensor, Step], tuple[Tensor, Tensor]]  # x, y -> the loss, and the logits


@dataclass
class Batches:
    step: Step
    images: Tensor
    augmentation: Augmentation

    def __len__(self) -> int:
        whole, rest = divmod(len(self.images), self.step.config.batch_size)
        if rest > 1:  # a single image joins the batch before it
            whole += 1
        return max(whole, 1)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        data = self.step.data
        images = self.images
        if self.augmentation != "none":
            images = images[torch.randperm(len(images), device="cpu")]
            if len(images) == 1:
                images = images.repeat(2)
        batches = list(images.split(self.step.config.batch_size))
        if len(batches[-1]) == 1:  # BatchNorm cannot train on one image
            batches[-2:] = [torch.cat(batches[-2:])]
        return data.batches(data.train, batches, self.augmentation, self.step.config.flip)


def learn_steps(
    learner: Any, config: Config, data: Data, journal: Journal | None = None
) -> Iterator[Network]:
    """Class-incremental learning (§3.1). Gives f_1, f_2, …: one network, changed in place."""
    journal = journal or Journal()
    for t, classes in enumerate(step_classes(config.steps), 1):
        images = _images_of_step(learner, classes, config, data)
        previous = frozen_copy(learner.network) if t > 1 else None
        step = Step(t, classes.start, classes.stop, previous, images, config, data, journal)
        step.adapt = learner.adapt

        step.seed("grow")
        learner.grow(len(classes))
        move(learner, data.device)
        if not journal.resume(learner, t):
            learner.learn(step)
            remember(learner, step)
        yield learner.network


def _images_of_step(learner: Any, new: range, config: Config, data: Data) -> Tensor:
    """What a step may train on: the exemplars, and then the new classes' images."""
    exemplars = learner.exemplars.cpu()
    classes = range(new.stop) if learner.keeps_everything else new
    by_class = sample_by_class(data.train.labels, classes, config.per_class)
    return torch.cat([exemplars[exemplars >= 0], *by_class])


def remember(learner: Any, step: Step) -> None:
    """Share the memory equally: an old class keeps its first exemplars, and a new one is herded."""
    quota = len(learner.exemplars) // step.seen
    learner.exemplars.fill_(-1)
    if quota == 0:
        return
    labels = step.data.train.labels[step.images]
    kept = [step.images[labels == label][:quota] for label in range(step.old)]
    for label in range(step.old, step.seen):
        images = step.images[labels == label]
        features = features_of(learner.network, step.data, images, step.config.batch_size)
        kept.append(images[herd(features, quota)])
    chosen = torch.cat(kept)
    learner.exemplars[: len(chosen)] = chosen


def fit(
    module: nn.Module,
    loss: Loss,
    batches: Batches,
    schedule: Schedule,
    *,
    penalised: bool = True,
    score: Callable[[], float] | None = None,
) -> None:
    """Algorithm 1: train `module` on `loss(x, y, step)`, which gives the loss and module(x).

    The run's penalty (Eq. 10) is added unless `penalised` is False. Frozen parts stay in eval mode.
    The last epoch is kept or, given a `score` to call after each, the highest-scoring one.
    """
    step = batches.step
    config = step.config
    step.phases += 1
    schedule = step.adapt(schedule)
    rates = schedule.rates(config.epochs, config.lr)
    optimiser = _optimiser(module, schedule, head_decay(schedule, config, len(batches)))
    best: dict[str, Any] = {"score": -math.inf, "best": {}}

    for epoch in step.journal.epochs(step.phases, len(rates), module, optimiser, best):
        _begin_epoch(module, optimiser, rates[epoch - 1])
        step.seed(step.phases, epoch)
        for x, y in batches:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=config.mixed_precision):
                if penalised and config.penalty:
                    L = _with_penalty(module, loss, x, y, step)
                else:
                    L, _ = loss(x, y, step)
            optimiser.zero_grad()
            L.backward()
            optimiser.step()
            step.journal.batch(L.detach(), len(x))
        module.eval()
        if score:
            _keep_if_best(best, score(), module)

    optimiser.zero_grad()
    module.eval()
    module.load_state_dict(best["best"], strict=False)
    step.seed(step.phases, "end")


def head_decay(schedule: Schedule, config: Config, batches: int) -> float:
    """The head's weight decay, raised on a short schedule to do what the full recipe's does.

    The baseline's loss never touches the old classes' rows of the head. Only weight decay shrinks
    them, by an amount that the sum of rate × decay over all updates sets. In a few hundred updates
    it would leave them strong enough to outvote the new classes. So that sum is kept the recipe's.
    """
    if config.head_decay == "plain":
        return schedule.weight_decay
    recipe = RECIPE_BATCHES * sum(schedule.rates())
    ours = batches * sum(schedule.rates(config.epochs, config.lr))
    return schedule.weight_decay * max(recipe / ours, 1)


def _optimiser(module: nn.Module, schedule: Schedule, of_head: float) -> torch.optim.Optimizer:
    """`of_head` is the weight decay of the head."""
    heads = [part.head for part in module.modules() if isinstance(part, Network)]
    in_heads = set(nn.ModuleList(heads).parameters())
    pretrained = (part for part in module.modules() if hasattr(part, "lr_factor"))
    factors = {parameter: part.lr_factor for part in pretrained for parameter in part.parameters()}
    alike: dict[tuple[float, Any], list[Tensor]] = {}
    for parameter in module.parameters():
        if parameter.requires_grad:
            decay = of_head if parameter in in_heads else schedule.weight_decay
            alike.setdefault((decay, factors.get(parameter, 1)), []).append(parameter)
    groups = [
        {"params": group, "weight_decay": decay, "lr_factor": factor}
        for (decay, factor), group in alike.items()
    ]
    kind = schedule.optimiser or partial(torch.optim.SGD, momentum=0.9, foreach=True)
    return kind(groups, weight_decay=schedule.weight_decay)


def _begin_epoch(module: nn.Module, optimiser: torch.optim.Optimizer, rate: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = rate * group.get("lr_factor", 1)
    module.train()
    for part in module.modules():
        if part.training and is_frozen(part):
            part.eval()


def _with_penalty(module: nn.Module, loss: Loss, x: Tensor, y: Tensor, step: Step) -> Tensor:
    """Eq. 10 for one batch, under the run's ruling on BatchNorm."""
    config = step.config
    assert config.penalty
    masking = x, step.baseline, *config.penalty
    if config.batchnorm == "clean":
        statistics: batchnorm.Statistics = {}
        with batchnorm.noting(statistics):
            L, logits = loss(x, y, step)
        L_inter = interaction_loss(module, *masking, logits=logits, statistics=statistics)
    elif config.batchnorm == "keep":  # masked batches have their own statistics, and leave no trace
        L, logits = loss(x, y, step)
        with batchnorm.running_statistics_kept():
            L_inter = entropy(output_change(module, *masking, logits))
    else:  # "update": both passes of Eq. 7 are ordinary ones. With α = 0, this is the control.
        L, _ = loss(x, y, step)
        with torch.set_grad_enabled(config.alpha != 0):
            L_inter = entropy(output_change(module, *masking))
    return penalised_loss(L, L_inter, config.alpha)


def _keep_if_best(best: dict[str, Any], score: float, module: nn.Module) -> None:
    if score > best["score"]:
        best.update(score=score, best=copy.deepcopy(trainable_state(module)))


def trainable_state(module: nn.Module) -> dict[str, Tensor]:
    """The state that training can change, which leaves out frozen parts."""
    frozen = tuple(f"{name}." for name, part in module.named_modules() if is_frozen(part))
    return {k: v for k, v in module.state_dict().items() if not k.startswith(frozen)}


@torch.no_grad()
def features_of(network: Any, data: Data, images: Tensor, batch_size: int) -> Tensor:
    """What the head reads for these training images: unaugmented, in eval mode. -> [N, D]."""
    batches = data.batches(data.train, images.split(batch_size))
    return torch.cat([network.eval().features(x) for x, _ in batches])
