"""The images that a run's networks are scored and measured on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from cilref import evaluation
from cilref.config import Config, Probing
from cilref.data import copies
from cilref.data.arrays import Arrays
from cilref.data.sources import Source
from cilref.measuring.features import features_by_class
from cilref.networks import Network, is_frozen
from cilref.penalty import entropy_share
from cilref.samples import Data, draw_probes, sample_by_class
from cilref.splits import step_classes
from cilref.training import features_of

# The logits of one step's test images, and the accuracy of a head refitted on their features.
TestOutputs = tuple[Tensor, float | None]


@dataclass
class Probe:
    """An image whose interactions are measured."""

    x: Tensor  # as the network takes it
    label: int  # its class's place in the learning order
    details: Callable[[], dict[str, Any]]  # gives what the run folder keeps, such as its picture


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

    def test_outputs(self, f: Callable[[Tensor], Tensor], t: int) -> Iterator[TestOutputs]:
        """Of network t, on the test images of each step up to t."""

    def probes(self, k: int, probing: Probing) -> Iterator[Probe]:
        """Those of step k, always in the same order."""


@dataclass
class DataImages:
    config: Config
    data: Data
    source: Source | None = None  # it tells where each probe is in the user's data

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

    def test_outputs(self, f: Callable[[Tensor], Tensor], t: int) -> Iterator[TestOutputs]:
        for k in range(1, t + 1):
            if type(f) is not Network:  # its features are not known
                yield torch.cat([f(x) for x in self._test_inputs(k)]).cpu(), None
                continue
            batches = self._test_features(f, k)
            logits = torch.cat([f.head(features) for features in batches]).cpu()
            features = torch.cat(batches).flatten(1).cpu()
            if features.isfinite().all():
                yield logits, evaluation.refitted_accuracy(features, self.labels(k))
            else:
                yield logits, None

    def probes(self, k: int, probing: Probing) -> Iterator[Probe]:
        samples = getattr(self.data, probing.images)
        each = self.config.per_class if probing.images == "train" else None
        by_class = sample_by_class(samples.labels, self._classes[k - 1], each)
        indices = draw_probes(by_class, probing.probes, probing.seed, probing.classes_drawn_from)
        for index, (x,) in zip(indices, samples.load(indices.split(1), "none"), strict=True):
            details = partial(self._details, x, probing.images, int(index))
            yield Probe(self.data.normalise(x), int(samples.labels[index]), details)

    def penalty_entropy(self, network: nn.Module, t: int) -> float:
        """How far network t meets the run's penalty, on the test images of its own step."""
        assert self.config.penalty
        torch.manual_seed(t)  # the masks; training seeds itself anew at every step
        total = 0.0
        for x in self._test_inputs(t):
            total += len(x) * entropy_share(network, x, self.baseline, *self.config.penalty)
        return total / len(self.labels(t))

    def training_features(self, network: nn.Module, k: int) -> list[Tensor]:
        """What the head reads for the training images of each class of step k. -> [N, D] each."""
        config = self.config
        by_class = sample_by_class(self.data.train.labels, self._classes[k - 1], config.per_class)
        return [features_of(network, self.data, each, config.batch_size) for each in by_class]

    def _test_inputs(self, k: int) -> Iterator[Tensor]:
        batches = torch.cat(self._test[k - 1]).split(self.config.batch_size)
        return (x for x, _ in self.data.batches(self.data.test, batches))

    def _test_features(self, network: Network, k: int) -> list[Tensor]:
        """What the head reads for step k's test images, in batches."""
        if is_frozen(nn.Sequential(network.trunk, network.branches)):
            return features_by_class(network, self.data, "test", self._test[k - 1], self.config)
        return [network.features(x) for x in self._test_inputs(k)]

    def _details(self, x: Tensor, part: str, index: int) -> dict[str, Any]:
        """Of a sample of the "train" or "test" part: its picture, and where the user finds it."""
        details: dict[str, Any] = {"image": self.data.picture(x)}
        if self.source is None:
            return details
        labels = getattr(self.data, part).labels
        label = int(labels[index])
        train, test = self._items[label]
        items = train if part == "train" else test
        # The data may hold only the first of a class's items in their seeded order.
        (held,) = sample_by_class(labels, range(label, label + 1))
        (listed,) = sample_by_class(torch.zeros(len(items)), range(1))
        place = int(listed[held.tolist().index(index)])
        details["source"] = self.source.where(items[place])
        if isinstance(self.source, Arrays):
            _, place = items[place]  # its row
        return details | {"index": place}

    @cached_property
    def _items(self) -> list[Any]:
        """The source's training items and test items of each class."""
        assert self.source
        return copies.items_of(self.source, self.config.classes)

    @cached_property
    def _classes(self) -> list[range]:
        return step_classes(self.config.steps)

    @cached_property
    def _test(self) -> list[list[Tensor]]:
        """For each step, the indices of each class's test images."""
        labels = self.data.test.labels
        each = self.config.test_per_class
        return [sample_by_class(labels, classes, each) for classes in self._classes]
