"""Accuracies, and what results.json derives from them."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from cilref.config import Config, RunError, defined
from cilref.data import _Data
from cilref.enumeration import _exact, _logits
from cilref.forgetting import forgetting_measure


class Scores:
    """accuracy[k, i]: step k's test images under network i, choosing among all classes seen.

    within[k, i] chooses only among step k's own classes, so it is blind to a biased head.
    """

    def __init__(self, config: Config, data: _Data, earlier: dict[str, Any]) -> None:
        self._config, self._data, self._earlier = config, data, earlier
        self._bounds = list(pairwise([0, *accumulate(config.steps)]))
        self._images = [
            torch.where((data.test.labels >= a) & (data.test.labels < b))[0]
            for a, b in self._bounds
        ]
        self.accuracy = torch.full((len(config.steps),) * 2, torch.nan, dtype=torch.float64)
        self._within, self._steps = self.accuracy.clone(), 0

    def add(self, t: int, network: nn.Module, scored_before: bool) -> None:
        self._steps, i = t, t - 1
        for k in range(t):
            if scored_before and self._earlier.get("steps_done", 0) >= t:
                pair = [self._earlier[key][k][i] for key in ("accuracy", "within_step_accuracy")]
            else:
                pair = self._score(network, k, t)
            self.accuracy[k, i], self._within[k, i] = pair

    def results(self) -> dict[str, Any]:
        t = self._steps
        accuracy, counts = self.accuracy[:t, :t], torch.tensor([len(x) for x in self._images[:t]])
        overall = counts.double() @ accuracy.nan_to_num() / counts.cumsum(0)
        return {
            "steps_done": t,
            "accuracy": [[defined(a) for a in row] for row in self.accuracy],
            "within_step_accuracy": [[defined(a) for a in row] for row in self._within],
            "fm": defined(forgetting_measure(accuracy)),
            "fm_within_step": defined(forgetting_measure(self._within[:t, :t])),
            "just_learned": defined(accuracy.diagonal().mean()),
            "last_accuracy": defined(overall[-1]),
            "average_accuracy": defined(overall.mean()),
        }

    def _score(self, network: nn.Module, k: int, t: int) -> list[float]:
        (first, stop), images, right = self._bounds[k], self._images[k], torch.zeros(2)
        with _exact(network):
            for x, y in self._data.batches(self._data.test, images.split(self._config.batch_size)):
                z = _logits(network(x))
                if z.shape[1] != self._bounds[t - 1][1] or not z.isfinite().all():
                    raise RunError(
                        f"after step {t}, the network must give a finite logit for each class seen"
                    )
                guesses = torch.stack([z.argmax(dim=1), first + z[:, first:stop].argmax(dim=1)])
                right += (guesses == y).sum(dim=1).cpu()
        return [count / len(images) for count in right.tolist()]
