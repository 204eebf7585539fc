"""The images that a run's networks are scored and measured on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from cilref.config import Config, Probing
from cilref.measuring.features import features_by_class
from cilref.networks import Network, is_frozen
from cilref.penalty import entropy_share
from cilref.samples import Data, draw_probes, sample_by_class
from cilref.splits import step_classes
from cilref.training import features_of


@dataclass
class Probe:
    """An image whose interactions are measured."""

    x: Tensor  # as the network takes it
    label: int  # its class's place in the learning order
    saved: dict[str, Any]  # what the run folder keeps of it, such as its picture


class Images(Protocol):
    """`DataImages` takes them from our data, and a tracker from the user's loaders."""

    @property
    def class_names(self) -> list[str]:
        """In learning order."""

    @property
    def baseline(self) -> Tensor:
        """What a masked patch takes."""

    def variables(self, probing: Probing) -> Tensor:
        """The map from input elements to variables, as `interactions.mask` takes it."""

    def labels(self, k: int) -> Tensor:
        """Of step k's test images."""

    def logits(self, f: Callable[[Tensor], Tensor], t: int) -> Iterator[Tensor]:
        """Of network t, on the test images of each step up to t."""

    def probes(self, k: int, probing: Probing) -> Iterator[Probe]:
        """Those of step k, always in the same order."""


@dataclass
class DataImages:
    config: Config
    data: Data

    @property
    def class_names(self) -> list[str]:
        return list(self.data.classes)

    @property
    def baseline(self) -> Tensor:
        return self.data.baseline

    def variables(self, probing: Probing) -> Tensor:
        return self.data.variables(probing.patches)

    def labels(self, k: int) -> Tensor:
        return self.data.test.labels[torch.cat(self._test[k - 1])]

    def logits(self, f: Callable[[Tensor], Tensor], t: int) -> Iterator[Tensor]:
        data, config = self.data, self.config
        if type(f) is Network and is_frozen(nn.Sequential(f.trunk, f.branches)):
            features = features_by_class(f, data, "test", [*chain(*self._test[:t])], config)
            for classes in step_classes(config.steps)[:t]:
                yield torch.cat([f.head(features[label]) for label in classes])
        else:
            for by_class in self._test[:t]:
                batches = data.batches(data.test, torch.cat(by_class).split(config.batch_size))
                yield torch.cat([f(x) for x, _ in batches])

    def probes(self, k: int, probing: Probing) -> Iterator[Probe]:
        data, samples = self.data, getattr(self.data, probing.images)
        each = self.config.per_class if probing.images == "train" else None
        by_class = sample_by_class(samples.labels, self._classes[k - 1], each)
        indices = draw_probes(by_class, probing.probes, probing.seed, probing.classes_drawn_from)
        for index, (x,) in zip(indices, samples.load(indices.split(1), "none"), strict=True):
            yield Probe(data.normalise(x), int(samples.labels[index]), {"image": data.picture(x)})

    def penalty_entropy(self, network: nn.Module, t: int) -> float:
        """How far network t meets the run's penalty, on the test images of its own step."""
        data, config = self.data, self.config
        assert config.penalty
        images = torch.cat(self._test[t - 1])
        torch.manual_seed(t)  # the masks; training seeds itself anew at every step
        total = 0.0
        for x, _ in data.batches(data.test, images.split(config.batch_size)):
            total += len(x) * entropy_share(network, x, data.baseline, *config.penalty)
        return total / len(images)

    def training_features(self, network: nn.Module, k: int) -> list[Tensor]:
        """What the head reads for the training images of each class of step k. -> [N, D] each."""
        config, labels = self.config, self.data.train.labels
        by_class = sample_by_class(labels, self._classes[k - 1], config.per_class)
        return [features_of(network, self.data, each, config.batch_size) for each in by_class]

    @cached_property
    def _classes(self) -> list[range]:
        return step_classes(self.config.steps)

    @cached_property
    def _test(self) -> list[list[Tensor]]:
        """For each step, the indices of each class's test images."""
        labels, each = self.data.test.labels, self.config.test_per_class
        return [sample_by_class(labels, classes, each) for classes in self._classes]
