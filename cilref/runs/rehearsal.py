"""Seconds that a run will take, from timing a miniature of it: two steps of a few images."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from cilref.config import LEARNERS, Config
from cilref.data.cifar import Cifar100
from cilref.data.shapes import Shapes
from cilref.data.tensors import Data
from cilref.enumeration import paths
from cilref.enumeration.classifiers import exact_mode
from cilref.networks import Network, frozen_copy
from cilref.runs import estimates, setup
from cilref.runs.planning import Plan
from cilref.splits import step_classes
from cilref.training import Journal, learn_steps

_FILE = 0.003  # seconds to write a probe's outputs under one network, and to read them
_DISK = 1e8  # bytes a second, with their digests


@dataclass(frozen=True)
class _Prices:
    """In seconds."""

    first: float  # to train on an image at step 1, augmentation included
    later: float  # for a unit of `estimates`' work at a later step
    new: float  # what else a step does with a new image: herding, features, a closed form
    forward: float  # a backbone on an image
    enumeration: float  # a backbone on a probe
    tables: float  # to build the enumeration's index tables, once
    head: float  # on a probe's features


_known: dict[tuple[Config, int, int, str], _Prices] = {}


def seconds(plan: Plan, device: torch.device) -> float:
    """Without the training of steps that have their checkpoint."""
    small, config, costs = _miniature(plan, device), plan.config, estimates.costs(plan)
    key = small.config, len(plan.probing.patches), plan.probing.probes, plan.probing.precision
    if key not in _known:
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, CILREF_CACHE=cache):
            _known[key] = _rehearse(small, device)
    price, total = _known[key], estimates.disk(plan) / _DISK
    for i, classes in enumerate(step_classes(config.steps)):
        if not plan.run.checkpoint(i + 1).exists():
            total += costs.training[i] * price.later if i else costs.images[0] * price.first
            new = (plan.source.items(config.classes[c])[0][: config.per_class] for c in classes)
            total += sum(map(len, new)) * price.new
    total += estimates.scoring(plan) * price.forward + price.tables
    total += estimates.enumerations(plan) * price.enumeration
    return total + estimates.pairs(plan) * (price.head + _FILE)


def _miniature(plan: Plan, device: torch.device) -> Plan:
    """A user's learner is run only for real, and no data is downloaded: like ones stand in."""
    config, name = plan.config, plan.config.learner
    source = Shapes() if isinstance(plan.source, Cifar100) else plan.source
    if name not in LEARNERS:
        name = "icarl" if setup.learner_class(plan).keeps_exemplars else "lwf"
    light = device.type != "cpu" or config.backbone.startswith("resnet8")
    batch = min(config.batch_size, max((2**17 if light else 2**14) // config.size**2, 2))
    classes = tuple(source.classes[:4])
    steps = (2, len(classes) - 2) if len(classes) > 2 else (2,)
    config = replace(config, classes=classes, steps=steps, learner=name, seed=1, source=None)
    config = replace(config, batch_size=batch, per_class=batch if light else batch // 2)
    config = replace(config, epochs=2, init_epochs=None, lr=1e-6, alpha=1.0, memory=4)
    if config.backbone == "pretrained":
        config = replace(config, init=f"weights:{config.init.rpartition(':')[2]}")
    return replace(plan, source=source, config=config, options=replace(plan.options, learner=name))


class _Stopwatch(Journal):
    """Times the second epoch of each phase, since the first warms up."""

    def resume(self, learner: torch.nn.Module, step: int) -> bool:
        self.seconds, self.images, self.since = 0.0, 0, time.perf_counter()
        return False

    def batch(self, epoch: int, epochs: int, images: int) -> None:
        if epoch == epochs:
            self.images += images

    def epoch(self, phase: int, loss: float, state: dict[str, Any], last: bool) -> None:
        began, self.since = self.since, time.perf_counter()
        if last:
            self.seconds += self.since - began


def _rehearse(plan: Plan, device: torch.device) -> _Prices:
    config, data, watch = plan.config, setup.data(plan, device), _Stopwatch()
    learner, costs = setup.learner(plan, data, download=False), estimates.costs(plan)
    networks, paces, new = [], [], 0.0
    for network in learn_steps(learner, config, data, watch):
        new = (time.perf_counter() - watch.since) / (config.steps[-1] * (config.per_class or 1))
        paces.append(watch.seconds / max(watch.images, 1))
        networks.append(frozen_copy(network))
    later = paces[-1] * costs.images[-1] / (costs.training[-1] or 1)
    x, _ = next(data.batches(data.train, [torch.arange(2).repeat(config.batch_size // 2)]))
    with exact_mode(network := networks[0]):
        forward = min(_timed(lambda: network.features(x)) for _ in range(2)) / len(x)
        measuring = _measuring(plan, data, network, x[0]) if plan.probing.probes else (0, 0, 0)
    if config.backbone == "pretrained":  # on so few images, hashing its weights hides all else
        new = forward
    return _Prices(paces[0], later, new, forward, *measuring)


def _measuring(plan: Plan, data: Data, network: Network, x: Tensor) -> tuple[float, float, float]:
    """Passes after the first cost alike, so a few stand for all."""
    dtype, n = getattr(torch, plan.probing.precision), len(plan.probing.patches)
    network = network.double() if dtype == torch.float64 else network
    game = (
        network.features,
        x.to(dtype),
        data.baseline.to(dtype),
        data.variables(plan.probing.patches),
    )
    if x.dim() < 3 or plan.config.backbone == "pretrained":  # little or nothing is shared
        few = min(n, 3)
        cold = first = _timed(lambda: paths.plain_outputs(*game, few))
        features, later = network.features(game[1][None]), first * (2 ** (n - few) - 1)
    else:
        cold, passes = (
            _timed(lambda: next(paths.shared_passes(*game, n))),
            paths.shared_passes(*game, n),
        )
        done: list[Tensor] = []
        first, later = (_timed(lambda: done.extend(islice(passes, 1))) for _ in range(2))
        features, later = done[0][:1], later * (2**n / len(done[0]) - 1)
    rows = features.expand(min(2**n, 512), -1).contiguous()
    return (
        first + later,
        max(cold - first, 0),
        _timed(lambda: network.head(rows)) * 2**n / len(rows),
    )


def _timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start
