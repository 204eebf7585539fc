"""`--init`: how the backbone comes out of the first step.

Its weights start random, from MoCo v3 on that step's images, or pretrained. They then stay frozen,
or are fine-tuned on the step's labels, partly or fully. Each such training is done once, and shared
among the runs that would repeat it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
from filelock import FileLock
from torch import Tensor, nn

from cilref import __version__
from cilref.config import LARGE_IMAGES, Config, digest
from cilref.data.caching import cache
from cilref.data.storage import Damaged, digests, read_tensors, write_tensors
from cilref.learners import cross_entropy_of
from cilref.networks import Network, linear
from cilref.training import Batches, Schedule, Step, fit

SUPERVISED = Schedule(160, (80, 120), weight_decay=5e-4)  # LUCIR's, on CIFAR-100
_SUPERVISED_LARGE = Schedule(90, (30, 60), weight_decay=1e-4)  # and on ImageNet
MOCO_EPOCHS = 100
# Each pretraining's rate for each image in a batch. Supervised training's is 0.1 at any batch size.
_BASE_RATES = {"byol": 0.3 / 256, "moco": 0.6 / 256, "deit": 5e-4 / 512, "dinov2": 4e-3 / 1024}


def is_frozen(config: Config) -> bool:
    return config.init.endswith(":frozen")


def schedule(network: Network, config: Config) -> Schedule:
    """For training on labels. Weights that were pretrained take a tenth of that training's rate."""
    recipe = _supervised(config)
    if config.init == "scratch":
        return recipe
    method = getattr(network.branches[0], "pretraining", "moco")
    base = _BASE_RATES[method] * config.batch_size if method in _BASE_RATES else recipe.lr
    recipe = replace(recipe, lr=base / 10)
    if method in ("deit", "dinov2"):
        return replace(recipe, optimiser=torch.optim.AdamW, weight_decay=0.05)
    return recipe


def epochs(config: Config) -> int:
    """Of all the initial training, even if it is shared. MoCo's two views count as two."""
    tuning = config.epochs or _supervised(config).epochs
    if config.init == "scratch":
        return config.init_epochs or tuning
    total = 1 if is_frozen(config) else tuning  # frozen features take one pass
    if config.init.startswith("moco:"):
        total += 2 * (config.init_epochs or config.epochs or MOCO_EPOCHS)
    return total


def train_backbone(network: Network, width: int, step: Step) -> None:
    """All of the initial training, under a linear head that is then dropped."""
    step.seed("initial head")
    classifier = Network(network.branches, linear(width, step.seen).to(step.data.device))
    pretrain(classifier.requires_grad_(True), step)
    if not is_frozen(step.config):
        tune(classifier, step)
    network.requires_grad_(False)


def pretrain(network: Network, step: Step) -> None:
    """MoCo v3, if the run asks for it. Pretrained weights are in the backbone already."""
    if step.config.init.startswith("moco:"):
        from cilref.factors import moco

        backbone = network.branches[0]
        train = partial(moco.train, backbone, epochs=MOCO_EPOCHS)
        _once(backbone, step, train, from_random=True, with_labels=False)


def tune(network: Network, step: Step) -> None:
    """Cross-entropy on the first step. Partial tuning trains the head and the last stage only."""
    config = step.config
    backbone = network.branches[0]
    assert isinstance(backbone, nn.Sequential)
    if config.init.endswith(":partial"):
        backbone.requires_grad_(False)
        backbone[-2].requires_grad_(True)

    def train(step: Step) -> None:
        fit(network, cross_entropy_of(network), step.batches(), schedule(network, config))

    _once(network, step, train, from_random=config.init == "scratch", with_labels=True)
    backbone.requires_grad_(True)


def fit_head(head: nn.Module, features: list[Tensor], step: Step) -> None:
    """Train a head alone, on each class's frozen features."""
    batches = _Features(step, step.images, "none", torch.cat(features))
    fit(head, cross_entropy_of(head), batches, _supervised(step.config), penalised=False)


@dataclass
class _Features(Batches):
    rows: Tensor  # one for each of `images`

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        data = self.step.data
        labels = data.send(data.train.labels[self.images])
        order = data.send(torch.randperm(len(labels), device="cpu"))
        for batch in order.split(self.step.config.batch_size):
            yield self.rows[batch], labels[batch]


def _supervised(config: Config) -> Schedule:
    return _SUPERVISED_LARGE if config.size >= LARGE_IMAGES else SUPERVISED


def _once(
    module: nn.Module,
    step: Step,
    train: Callable[[Step], None],
    from_random: bool,
    with_labels: bool,
) -> None:
    """One `fit` of the module, or its outcome from the cache if any run has done the same."""
    settings = _settings_that_matter(step.config, from_random, with_labels)
    start = digests(module.state_dict())
    inputs = [step.data.fingerprint, step.images.tolist(), step.data.device.type]
    file = cache() / "initial" / f"{digest([__version__, asdict(settings), start, inputs])}.pt"
    file.parent.mkdir(parents=True, exist_ok=True)
    own = replace(step, config=settings)
    step.phases += 1  # whether or not it runs, so that later phases draw the same numbers
    with FileLock(file.with_suffix(".lock")):
        with suppress(Damaged):
            module.eval().load_state_dict(read_tensors(file))
            return
        train(own)
        write_tensors(file, module.state_dict())


def _settings_that_matter(config: Config, from_random: bool, with_labels: bool) -> Config:
    """The run's settings, with those that this training does not depend on made alike."""
    if from_random and config.init_epochs:
        config = replace(config, epochs=config.init_epochs)
    config = replace(config, init_epochs=None, test_per_class=None)
    config = replace(config, learner="", steps=(), pseudo_count=1, donor="euclidean")
    if not with_labels:
        config = replace(config, init="", lr=None, penalty=None, alpha=1.0, batchnorm="clean")
    return config
