"""Accuracies, and what results.json derives from them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from cilref.config import Config, RunError, defined
from cilref.data.tensors import Data, sample_by_class
from cilref.enumeration.classifiers import exact_mode, logits_of
from cilref.extensions.feature_cache import features_by_class
from cilref.forgetting import forgetting_measure
from cilref.networks import Network, is_frozen
from cilref.runs.results import Results
from cilref.splits import step_classes


def with_accuracy(results: Results, accuracy: Tensor, within: Tensor, counts: Tensor) -> Results:
    """accuracy, within: [T, T], as in `Scores`. counts: the test images of each step so far."""
    t = len(counts)
    done = accuracy[:t, :t]
    overall = counts.double() @ done.nan_to_num() / counts.cumsum(0)
    return replace(
        results,
        steps_done=t,
        accuracy=[[defined(a) for a in row] for row in accuracy],
        within_step_accuracy=[[defined(a) for a in row] for row in within],
        fm=defined(forgetting_measure(done)),
        fm_within_step=defined(forgetting_measure(within[:t, :t])),
        just_learned=defined(done.diagonal().mean()),
        seen_accuracy=defined(overall),
        last_accuracy=defined(overall[-1]),
        average_accuracy=defined(overall.mean()),
    )


class Scores:
    """accuracy[k, i]: step k's test images under network i, choosing among all classes seen.

    within[k, i] chooses only among step k's own classes, so it is blind to a biased head.
    """

    def __init__(self, config: Config, data: Data, earlier: Results | None) -> None:
        self._config, self._data, self._earlier = config, data, earlier
        self._classes = step_classes(config.steps)
        labels = data.test.labels
        self._images = [sample_by_class(labels, c, config.test_per_class) for c in self._classes]
        self.accuracy = torch.full((len(config.steps),) * 2, torch.nan, dtype=torch.float64)
        self._within, self._steps = self.accuracy.clone(), 0

    def add(self, t: int, network: nn.Module, scored_before: bool) -> None:
        self._steps, i = t, t - 1
        if scored_before and (earlier := self._earlier) and earlier.steps_done >= t:
            matrices = earlier.accuracy, earlier.within_step_accuracy
            pairs: list[Any] = [[matrix[k][i] for matrix in matrices] for k in range(t)]
        else:
            with exact_mode(network):
                pairs = [self._score(z, k, t) for k, z in enumerate(self._logits(network, t))]
        for k, pair in enumerate(pairs):
            self.accuracy[k, i], self._within[k, i] = pair

    def fill(self, results: Results) -> Results:
        counts = torch.tensor([sum(map(len, images)) for images in self._images[: self._steps]])
        return with_accuracy(results, self.accuracy, self._within, counts)

    def _logits(self, network: nn.Module, t: int) -> Iterator[Tensor]:
        """On the test images of each step up to t."""
        data, config = self._data, self._config
        if type(network) is Network and is_frozen(nn.Sequential(network.trunk, network.branches)):
            features = features_by_class(network, data, "test", [*chain(*self._images[:t])], config)
            for classes in self._classes[:t]:
                yield torch.cat([network.head(features[label]) for label in classes])
        else:
            for images in self._images[:t]:
                batches = data.batches(data.test, torch.cat(images).split(config.batch_size))
                yield torch.cat([logits_of(network(x)) for x, _ in batches])

    def _score(self, z: Tensor, k: int, t: int) -> list[float]:
        if self._config.trained_here and not z.isfinite().all():
            raise RunError(f"training diverged: step {t}'s logits are not finite. Try a lower --lr")
        if z.shape[1] != self._classes[t - 1].stop or not z.isfinite().all():
            raise RunError(
                f"after step {t}, the network must give a finite logit for each class seen"
            )
        own, y = self._classes[k], self._data.test.labels[torch.cat(self._images[k])]
        guesses = z.argmax(dim=1), own.start + z[:, own.start : own.stop].argmax(dim=1)
        return [int((guess.cpu() == y).sum()) / len(y) for guess in guesses]
