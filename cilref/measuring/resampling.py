"""How sure one run is: 95% intervals, from drawing its probes again with replacement."""

import numpy as np
import torch
from torch import Tensor

from cilref import forgetting, interactions
from cilref.evaluation import parts_by_order
from cilref.measuring.student import student
from cilref.runs.results import Intervals, Values, for_json

_RESAMPLES = 200


class Resampling:
    """Eq. 4 for one pair of networks, on each resample of the probes, with its own normalisers.

    Other normalisers scale the two sides of Eq. 4. What they have in common scales its result. The
    rest is a tilt of one side against the other, on which Eq. 4 depends smoothly. So Eq. 4 is
    computed at two far tilts and at none, and interpolated, in place of once for each resample.
    """

    def __init__(self, ends_before: Tensor, ends_after: Tensor, seed: int) -> None:
        """Each is f(x_∅) and f(x) for every probe, [probes, 2]."""
        count = len(ends_before)
        draws = np.random.RandomState(seed).multinomial(count, [1 / count] * count, _RESAMPLES)
        self._weights = torch.from_numpy(draws / count)  # [resamples, probes]
        self._scale = self._rescaling(ends_before)
        self._tilt = (self._rescaling(ends_after) / self._scale).log()
        self._far = 2.5 * self._tilt.square().mean().sqrt().clamp(min=1e-9)
        self._tilted_down: list[Tensor] = []
        self._tilted_up: list[Tensor] = []

    def add(self, before: Tensor, after: Tensor) -> None:
        """The normalised interactions of the next few probes."""
        self._tilted_down.append(parts_by_order(before, after / self._far.exp()))
        self._tilted_up.append(parts_by_order(before, after * self._far.exp()))

    def means(self, parts: Tensor) -> Tensor:
        """From every probe's `parts_by_order`, [probes, 3, n], to their means [resamples, 3, n]."""
        level = self._mean(parts)
        down = self._mean(torch.cat(self._tilted_down))
        up = self._mean(torch.cat(self._tilted_up))
        way = (self._tilt / self._far).view(-1, 1, 1)
        tilted = level.lerp(up.where(way > 0, down), way.abs().clamp(max=1))
        return (self._scale.view(-1, 1, 1) * tilted).float()

    def _rescaling(self, ends: Tensor) -> Tensor:
        """By how much each resample's normaliser multiplies the normalised interactions."""
        of_each_probe = torch.stack([interactions.normaliser(probe) for probe in ends])
        return interactions.normaliser(ends) / self._mean(of_each_probe)

    def _mean(self, of_each_probe: Tensor) -> Tensor:
        return torch.tensordot(self._weights, of_each_probe, dims=1)


def intervals(parts: Tensor, resampled: Tensor, probes: int) -> Intervals:
    """Around `parts_by_order` [3, orders], given the same on each resample of so many probes.

    Each is Student's interval with the resamples' spread. Amounts are skewed and shares are
    bounded, so they are taken as logarithms and as log-odds. That covers the truth more often than
    the resamples' percentiles do.
    """
    forget, preserve, chance = torch.cat([parts[None], resampled]).unbind(dim=1)
    forget_share, _ = forgetting.shares(forget, preserve)
    beyond_chance = (preserve - chance) / (forget + preserve)
    return Intervals(
        forget_interval=_listed(_around(_log(forget), probes).exp()),
        preserve_interval=_listed(_around(_log(preserve), probes).exp()),
        forget_share_interval=_listed(_around(forget_share.logit(1e-12), probes).sigmoid()),
        beyond_chance_interval=_listed(_around(beyond_chance, probes)),
    )


def _around(values: Tensor, probes: int) -> Tensor:
    """Row 0 is the estimate, and the others are its resamples. -> [orders, 2]."""
    estimate = values[0]
    error = values[1:].std(dim=0) * (probes / (probes - 1)) ** 0.5
    half = student(probes - 1) * error
    return torch.stack([estimate - half, estimate + half], dim=1)


def _log(amounts: Tensor) -> Tensor:
    return amounts.clamp(min=1e-30).log()


def _listed(bounds: Tensor) -> list[Values] | None:
    if not bounds.isfinite().any():
        return None
    return [[for_json(low), for_json(high)] for low, high in bounds.tolist()]
