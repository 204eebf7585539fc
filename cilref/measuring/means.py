"""From a run's saved outputs to what results.json says of interactions: Eq. 4, 5, 21 and 22.

A pair (k, t) is step k's probes under network t, and both count from 1. Eq. 4 applies where t > k.
Where t = k − 1, the network is the extended one of Eq. 21.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilref import forgetting
from cilref.config import InputError
from cilref.evaluation import parts_by_order
from cilref.measuring.resampling import Resampling, intervals
from cilref.runs.outputs import SavedOutputs, StepOutputs
from cilref.runs.results import FEWEST_PROBES, Fall, Intervals, Pair, PartsByOrder, for_json


@dataclass(frozen=True)
class _Forgetting:
    """Means over the probes of one pair k < t, or over all such pairs."""

    parts: Tensor  # `parts_by_order`, [3, orders]
    among_old: Tensor  # what is forgotten and preserved among the old classes, [2, orders]
    fall: Tensor  # of f(x_∅) and of f(x), [2]
    resampled: Tensor | None  # `parts` on each resample of the probes, [resamples, 3, orders]
    probes: int  # of the step that has fewest

    def fields(self, n: int) -> dict[str, Any]:
        """As a `Pair` or `Results` holds it."""
        fall = Fall(
            forget_among_old=for_json(self.among_old[0]),
            preserve_among_old=for_json(self.among_old[1]),
            fall=for_json(self.fall[1]),
            fall_of_empty=for_json(self.fall[0]),
        )
        certainty = Intervals()
        if self.resampled is not None:
            certainty = intervals(self.parts, self.resampled, self.probes)
        return vars(as_parts(self.parts, n)) | vars(fall) | vars(certainty)


class PairMeans:
    """The means of each pair (step of the probes, network), kept up to date as probes come in."""

    def __init__(self, store: SavedOutputs) -> None:
        self._store = store
        self._unread: dict[tuple[int, int], int] = {}  # how many probes each has by now
        self._pairs: dict[tuple[int, int], Pair] = {}
        self._by_order: dict[tuple[int, int], Tensor] = {}  # t = k: strength; t < k: newly learned
        self._forgetting: dict[tuple[int, int], _Forgetting] = {}  # t > k

    def count(self, k: int, t: int, probes: int) -> None:
        """This many probes of step k are now measured under network t."""
        self._unread[k, t] = probes

    def take(self, pairs: Iterable[Pair]) -> None:
        """Hold these pairs of stored results, and no others."""
        held = {at: pair for at, pair in self._pairs.items() if at not in self._unread}
        self._pairs = {}
        self._unread = {}
        for pair in pairs:
            self._pairs[pair.k, pair.t] = pair
            if held.get((pair.k, pair.t)) == pair:
                continue
            if pair.t <= pair.k:
                self.count(pair.k, pair.t, pair.probes)
                continue
            try:
                self._read(pair.k, pair.t, pair.probes)
            except InputError:  # without its outputs, only the interval of Eq. 5 is lost
                self._forgetting[pair.k, pair.t] = _as_stored(pair, self._store.orders)

    def by_order(self) -> dict[str, Any]:
        """The fields of `Results` that come from interactions."""
        for (k, t), count in self._unread.items():
            self._read(k, t, count)
        self._unread = {}
        pairs = sorted(self._pairs)
        own = [self._by_order[k, t] for k, t in pairs if t == k]
        earlier = [self._by_order[k, t] for k, t in pairs if t < k]
        later = {(k, t): self._forgetting[k, t] for k, t in pairs if t > k}

        found: dict[str, Any] = {"pairs": [self._pairs[pair] for pair in pairs]}
        if own:
            found["strength"] = for_json(torch.stack(own).mean(dim=0))
        if earlier:
            found["learned"] = for_json(forgetting.mean_learned(torch.stack(earlier)))
        if later:
            found |= _over_steps(later).fields(self._store.n)
        else:
            found |= vars(Intervals())
        return found

    def _read(self, k: int, t: int, count: int) -> None:
        store = self._store
        own = store.step(k, k, count)
        other = own if t == k else store.step(k, t, count)
        fields = {}
        if t == k:
            self._by_order[k, t] = mean_strength(own)[: store.orders]
        elif t < k:
            self._by_order[k, t] = _mean_learned(other, own)[: store.orders]
        else:
            among_old = store.step(k, t, count, among_old=True)
            self._forgetting[k, t] = _mean_forgetting(own, other, among_old, k, store.orders)
            fields = self._forgetting[k, t].fields(store.n)
        normaliser = for_json(other.normaliser)
        self._pairs[k, t] = Pair(k=k, t=t, probes=count, normaliser=normaliser, **fields)


def mean_strength(own: StepOutputs) -> Tensor:
    """Figure 5, on a step's probes under its own network. -> [n]."""
    return torch.cat([forgetting.strength(effects) for effects in own.effects()]).mean(dim=0)


def _mean_learned(previous: StepOutputs, own: StepOutputs) -> Tensor:
    """Eq. 21, on a step's probes. -> [n]."""
    both = zip(previous.effects(), own.effects(), strict=True)
    each = [forgetting.mean_by_order(forgetting.newly_learned(*effects)) for effects in both]
    return torch.cat(each).mean(dim=0)


def _mean_forgetting(
    own: StepOutputs, later: StepOutputs, later_among_old: StepOutputs, k: int, orders: int
) -> _Forgetting:
    """Eq. 4, on step k's probes under a later network."""
    count = own.count
    resampling = Resampling(own.ends, later.ends, seed=k) if count >= FEWEST_PROBES else None
    parts = []
    among_old = torch.zeros((), dtype=torch.float64)
    batches = zip(own.effects(), later.effects(), later_among_old.effects(), strict=True)
    for before, after, after_among_old in batches:
        parts.append(parts_by_order(before, after))
        among_old = among_old + summed_parts(before, after_among_old, torch.ones(len(before)))
        if resampling:
            resampling.add(before, after)
    of_each_probe = torch.cat(parts)
    return _Forgetting(
        parts=of_each_probe.mean(dim=0)[:, :orders],
        among_old=forgetting.mean_by_order(among_old)[:2, :orders] / count,
        fall=(own.ends - later.ends).mean(dim=0),
        resampled=resampling.means(of_each_probe)[..., :orders] if resampling else None,
        probes=count,
    )


def summed_parts(before: Tensor, after: Tensor, weights: Tensor) -> Tensor:
    """What is forgotten, preserved and preserved by chance, as weighted sums over the probes.

    The mean by order comes later, since it is far cheaper on a sum than on each probe.
    [probes, 2**n] twice and [..., probes] -> [..., 3, 2**n].
    """
    forget, preserve = forgetting.forgotten_and_preserved(before, after)
    chance = forgetting.preserved_by_chance(before, after)
    return torch.stack([weights.double() @ part for part in (forget, preserve, chance)], dim=-2)


def _as_stored(pair: Pair, orders: int) -> _Forgetting:
    def stacked(*rows: Any) -> Tensor:
        return tensor([row or [None] * orders for row in rows])

    return _Forgetting(
        parts=stacked(pair.forget, pair.preserve, pair.chance),
        among_old=stacked(pair.forget_among_old, pair.preserve_among_old),
        fall=tensor([pair.fall_of_empty, pair.fall]),
        resampled=None,
        probes=pair.probes,
    )


def _over_steps(pairs: dict[tuple[int, int], _Forgetting]) -> _Forgetting:
    """Eq. 5. The pairs of one step share their resamples, as they share their probes."""

    def mean(name: str) -> Tensor:
        return forgetting.mean_over_steps({at: getattr(pair, name) for at, pair in pairs.items()})

    all_resampled = all(pair.resampled is not None for pair in pairs.values())
    return _Forgetting(
        parts=mean("parts"),
        among_old=mean("among_old"),
        fall=mean("fall"),
        resampled=mean("resampled") if all_resampled else None,
        probes=min(pair.probes for pair in pairs.values()),
    )


def as_parts(means: Tensor, n: int | None = None) -> PartsByOrder:
    """From `parts_by_order`, [3, orders], to all three views. Give n if it has fewer orders."""
    forget, preserve, chance = means
    forget_total, preserve_total, chance_total = forgetting.totals(means, n)
    forget_share, preserve_share = forgetting.shares(forget, preserve)
    return PartsByOrder(
        forget=for_json(forget),
        preserve=for_json(preserve),
        chance=for_json(chance),
        forget_total=for_json(forget_total),
        preserve_total=for_json(preserve_total),
        chance_total=for_json(chance_total),
        forget_share=for_json(forget_share),
        preserve_share=for_json(preserve_share),
        chance_share=for_json(chance / (forget + preserve)),
    )


def tensor(values: Any) -> Tensor:
    """Numbers from results.json, with NaN for None: the inverse of `for_json`."""
    return torch.from_numpy(np.array(values, dtype=np.float64))
