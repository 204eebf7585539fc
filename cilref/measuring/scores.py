"""A run's three accuracy matrices, and all that results.json derives from them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cilref import evaluation
from cilref.config import Config, InputError, RunError
from cilref.enumeration.modes import exact_mode
from cilref.forgetting import forgetting_measure
from cilref.measuring.images import Images
from cilref.measuring.means import tensor
from cilref.measuring.measurers import Foreign
from cilref.runs.results import Results, Values, for_json
from cilref.splits import step_classes


class Scores:
    """In each matrix, row k and column i hold network i's accuracy on step k's test images."""

    def __init__(self, config: Config, images: Images) -> None:
        self._config = config
        self._images = images
        self._classes = step_classes(config.steps)
        steps = len(config.steps)
        self._matrices = torch.full((3, steps, steps), torch.nan, dtype=torch.float64)
        self.among_all, self.within_step, self.refitted = self._matrices

    def score(self, t: int, network: Any) -> None:
        """Fill in network t, which is a learner's or a `Foreign` one."""
        self._matrices[:, :t, t - 1] = self._of_network(t, network)

    def take(self, t: int, results: Results) -> None:
        """Fill in network t as stored results have it."""
        self._matrices[:, :t, t - 1] = _stored(t, results)

    def agree(self, t: int, network: Any, results: Results) -> bool:
        """Does the network have the accuracies that these results hold for step t?"""
        return torch.equal(self._of_network(t, network)[:2], _stored(t, results)[:2])

    def fields(self, t: int) -> dict[str, Any]:
        """Those of `Results`, after step t."""
        accuracy = self.among_all[:t, :t]
        counts = torch.tensor([len(self._images.labels(k)) for k in range(1, t + 1)])
        seen = counts.double() @ accuracy.nan_to_num() / counts.cumsum(0)
        return {
            "accuracy": _listed(self.among_all),
            "within_step_accuracy": _listed(self.within_step),
            "refitted_accuracy": None if self.refitted.isnan().all() else _listed(self.refitted),
            "fm": for_json(forgetting_measure(accuracy)),
            "fm_within_step": for_json(forgetting_measure(self.within_step[:t, :t])),
            "just_learned": for_json(accuracy.diagonal().mean()),
            "seen_accuracy": for_json(seen),
            "last_accuracy": for_json(seen[-1]),
            "average_accuracy": for_json(seen.mean()),
        }

    def steps_near_chance(self, t: int) -> Iterator[int]:
        """Those up to t whose own network only guesses their classes."""
        for k, new in enumerate(self._classes[:t]):
            among_all = _is_guessing(self.among_all[k, k], new.stop)
            if among_all or _is_guessing(self.within_step[k, k], len(new)):
                yield k + 1

    def _of_network(self, t: int, network: Any) -> Tensor:
        """Its column of each matrix. -> [3, t]."""
        if isinstance(network, Foreign):
            with network.called(self._images.baseline) as (f, _):
                outputs = list(self._images.test_outputs(f, t))
        else:
            with exact_mode(network):
                outputs = list(self._images.test_outputs(network, t))
        rows = []
        for k, (logits, refitted) in enumerate(outputs, 1):
            self._check(logits, t)
            labels = self._images.labels(k)
            within_step = evaluation.within_step_accuracy(logits, labels, self._classes[k - 1])
            rows.append([evaluation.accuracy(logits, labels), within_step, refitted])
        return tensor(rows).T

    def _check(self, logits: Tensor, t: int) -> None:
        if not logits.amax(dim=1).isfinite().all():
            if not self._config.trained_here:
                raise InputError(f"the logits of network {t} on the test data are not finite")
            raise RunError(f"training diverged: step {t}'s logits are not finite. Lower --lr")
        if logits.shape[1] != self._classes[t - 1].stop:
            raise RunError(f"after step {t}, the network must give a logit for each class seen")


def with_refitted(results: Results, column: Sequence[float]) -> list[Values]:
    """Their `refitted_accuracy`, with that of one more network, which knows len(column) steps."""
    steps = len(results.steps)
    matrix = tensor(results.refitted_accuracy or [[None] * steps] * steps)
    t = len(column)
    matrix[:t, t - 1] = tensor(column)
    return _listed(matrix)


def _stored(t: int, results: Results) -> Tensor:
    """Network t's column of each matrix. -> [3, t]."""
    refitted = results.refitted_accuracy or [[None] * t] * t
    matrices = results.accuracy, results.within_step_accuracy, refitted
    return tensor([[row[t - 1] for row in matrix[:t]] for matrix in matrices])


def _listed(matrix: Tensor) -> list[Values]:
    return [[for_json(value) for value in row] for row in matrix.tolist()]


def _is_guessing(accuracy: Tensor, classes: int) -> bool:
    chance = 1 / classes
    return classes > 1 and bool(accuracy < chance + min(chance, 0.15))
