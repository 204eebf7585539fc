"""A run's raw measurements on disk, and the paper's equations applied to them.

Probe i of step k has its image in step-k/i.npz, and f_t(x_S) for every S in step-k/i-t.npy, with
the predictions in step-k/i-t.npz. t runs from k − 1, which is the extended network of Eq. 21, to
the last step. A folder that serves only as a control has the outputs of a few probes alone.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilref import forgetting, interactions
from cilref.config import InputError, Probing, RunError
from cilref.data.storage import Damaged, read_checked, write_array, write_arrays
from cilref.evaluation import normalised_interactions, parts_by_order
from cilref.runs.results import Fall, Pair, Parts, for_json
from cilref.runs.store import Run


@dataclass(frozen=True)
class Probes:
    folder: Path
    n: int
    orders: int  # orders 1 to this one are measured, and the others' subsets are NaN

    @classmethod
    def of(cls, run: Run, probing: Probing) -> "Probes":
        return cls(run.probes(probing), len(probing.patches), probing.orders)

    def save(self, name: str, **arrays: Any) -> None:
        if not (path := self.folder / f"{name}.npz").exists():
            write_arrays(path, {key: value for key, value in arrays.items() if value is not None})

    def probe(self, k: int, i: int) -> dict[str, np.ndarray]:
        """Its `label` and, if it is a picture, its `image`. A tracker's has its `input` too."""
        return dict(self._load(self.folder / f"step-{k}" / f"{i}.npz"))

    def baseline(self) -> Tensor:
        return torch.from_numpy(self._load(self.folder / "setup.npz")["baseline"])

    def has(self, k: int, i: int, t: int) -> bool:
        return self._file(k, i, t).exists()

    def write(self, k: int, i: int, t: int, logits: Tensor, label: int, old: int | None) -> None:
        """logits: on every x_S, [2**n, C]. `old` is how many classes an earlier network k knew."""
        values = interactions.log_odds(logits, label)
        if not values[interactions.orders(values) <= self.orders].isfinite().all():
            raise RunError(f"the log-odds of network {t} on masked images are not all finite")
        p, top = logits.float().softmax(dim=1).max(dim=1)
        rest = {"top": top.int(), "percent": (100 * p.nan_to_num()).round().byte()}
        if old:
            rest["among_old"] = interactions.log_odds(logits[:, :old], label)
        write_arrays(self._file(k, i, t).with_suffix(".npz"), rest, compressed=True)
        write_array(self._file(k, i, t), values.numpy())

    def values(self, k: int, i: int, t: int, among_old: bool = False) -> Tensor:
        """f_t(x_S) for every S, or that among the classes of network k. -> float64 [2**n].

        The second is NaN in a run that was stored without it.
        """
        if not among_old:
            return torch.from_numpy(self._load(self._file(k, i, t)))
        missing = np.full(2**self.n, np.nan)
        return torch.from_numpy((self.predictions(k, i, t) or {}).get("among_old", missing))

    def predictions(self, k: int, i: int, t: int) -> dict[str, np.ndarray] | None:
        """For every S, the `top` class and its probability in `percent`. Older runs have none."""
        file = self._file(k, i, t).with_suffix(".npz")
        return dict(self._load(file)) if file.exists() else None

    def is_correct(self, k: int, i: int, t: int) -> bool:
        """Without saved predictions, only p > ½ shows that it is."""
        if predictions := self.predictions(k, i, t):
            return bool(predictions["top"][-1] == self.probe(k, i)["label"])
        return bool(self.values(k, i, t)[-1] > 0)

    def ends(self, k: int, t: int, count: int, among_old: bool = False) -> Tensor:
        """f_t(x_∅) and f_t(x) of the first `count` probes of step k. -> [count, 2]."""
        return torch.stack([self.values(k, i, t, among_old)[[0, -1]] for i in range(count)])

    def normaliser(self, k: int, t: int, count: int) -> Tensor:
        return interactions.normaliser(self.ends(k, t, count))

    def effects(self, k: int, t: int, count: int, among_old: bool = False) -> Iterator[Tensor]:
        """Normalised interactions, a few probes at a time. NaN if the normaliser is 0."""
        scale = interactions.normaliser(self.ends(k, t, count, among_old))
        for probes in torch.arange(count).split(16):
            values = torch.stack([self.values(k, i, t, among_old) for i in probes.tolist()])
            yield normalised_interactions(values, scale)

    def unnormalised(
        self, k: int, t: int, probes: Iterable[int], among_old: bool = False
    ) -> Tensor:
        return interactions.harsanyi(torch.stack([self.values(k, i, t, among_old) for i in probes]))

    def mean(self, k: int, t: int, count: int, among_old: bool = False) -> Tensor:
        """E_x E_{|S| = m} on step k's probes of what network t is measured for, by order.

        t = k: the strength; t > k: the three `parts_by_order`; t < k: what is newly learned.
        """
        total = torch.zeros((), dtype=torch.float64)
        both = self.effects(k, k, count), self.effects(k, t, count, among_old)
        for own, other in zip(*both, strict=True):
            if t == k:
                by_order = forgetting.strength(own)
            elif t > k:
                by_order = parts_by_order(own, other)
            else:
                by_order = forgetting.mean_by_order(forgetting.newly_learned(other, own))
            total = total + by_order.sum(dim=0)
        return total[..., : self.orders] / count

    def _file(self, k: int, i: int, t: int) -> Path:
        return self.folder / f"step-{k}" / f"{i}-{t}.npy"

    def _load(self, path: Path) -> Any:
        try:
            return np.load(read_checked(path), allow_pickle=False)
        except Damaged as error:
            raise InputError(f"{path} is damaged or missing: run its command again") from error


class Tally:
    """What results.json says of interactions, kept up to date as probes come in."""

    def __init__(self, store: Probes) -> None:
        self._store, self._counts = store, dict[tuple[int, int], int]()
        self._pairs: dict[tuple[int, int], Pair] = {}
        self._means: dict[tuple[int, int], dict[str, Tensor]] = {}

    def count(self, k: int, t: int, probes: int) -> None:
        """This many probes of step k are now measured under network t."""
        self._counts[k, t] = probes

    def take(self, pairs: Iterable[Pair]) -> None:
        """Pairs from stored results. Those of Eq. 4 hold all that is needed of their outputs."""
        for pair in pairs:
            if pair.t <= pair.k:
                self.count(pair.k, pair.t, pair.probes)
                continue
            undefined = [None] * self._store.orders
            parts = pair.forget, pair.preserve, pair.chance
            among_old = pair.forget_among_old, pair.preserve_among_old
            self._pairs[pair.k, pair.t] = pair
            self._means[pair.k, pair.t] = {
                "paper": tensor([values or undefined for values in parts]),
                "among old": tensor([values or undefined for values in among_old]),
                "fall": tensor([pair.fall_of_empty, pair.fall]),
            }

    def by_order(self) -> dict[str, Any]:
        """The fields of `Results` that come from interactions."""
        for (k, t), count in self._counts.items():
            self._read(k, t, count)
        self._counts = {}
        means = dict(sorted(self._means.items()))
        found: dict[str, Any] = {"pairs": [self._pairs[pair] for pair in means]}
        if own := [mean["paper"] for (k, t), mean in means.items() if t == k]:
            found["strength"] = for_json(torch.stack(own).mean(dim=0))
        if new := [mean["paper"] for (k, t), mean in means.items() if t < k]:
            found["learned"] = for_json(forgetting.mean_learned(torch.stack(new)))
        if later := {(k, t): mean for (k, t), mean in means.items() if t > k}:
            over_steps = {
                name: forgetting.mean_over_steps({pair: later[pair][name] for pair in later})
                for name in ("paper", "among old", "fall")
            }
            found |= self._fields(over_steps)
        return found

    def _read(self, k: int, t: int, count: int) -> None:
        store, ends = self._store, self._store.ends(k, t, count)
        means = self._means[k, t] = {"paper": store.mean(k, t, count)}
        if t > k:
            means["among old"] = store.mean(k, t, count, among_old=True)[:2]
            means["fall"] = (store.ends(k, k, count) - ends).mean(dim=0)
        scale, rest = for_json(interactions.normaliser(ends)), self._fields(means) if t > k else {}
        self._pairs[k, t] = Pair(k=k, t=t, probes=count, normaliser=scale, **rest)

    def _fields(self, means: dict[str, Tensor]) -> dict[str, Any]:
        (forget, preserve), (of_empty, fall) = means["among old"], means["fall"]
        beside = Fall(*map(for_json, (forget, preserve, fall, of_empty)))
        return vars(as_parts(means["paper"], self._store.n)) | vars(beside)


def as_parts(means: Tensor, n: int | None = None) -> Parts:
    """From `parts_by_order`, [3, orders], to all three views. Give n if it has fewer orders."""
    forget, preserve, chance = means
    forget_total, preserve_total, chance_total = forgetting.totals(means, n)
    forget_share, preserve_share = forgetting.shares(forget, preserve)
    return Parts(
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
