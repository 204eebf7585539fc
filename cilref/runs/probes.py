"""A run's raw measurements on disk, and the paper's equations applied to them.

Probe i of step k has its image in step-k/i.npz, and f_t(x_S) for every S in step-k/i-t.npy, with
the predictions in step-k/i-t.npz. t runs from k − 1, which is the extended network of Eq. 21, to
the last step. A folder that serves only as a control has the outputs of a few probes alone.
"""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilref import forgetting, interactions
from cilref.config import InputError, Probing, defined
from cilref.files import replacing, uninterrupted
from cilref.runs.results import Pair, Parts, Results
from cilref.runs.store import Run


@dataclass(frozen=True)
class Probes:
    folder: Path
    n: int

    @classmethod
    def of(cls, run: Run, probing: Probing) -> "Probes":
        return cls(run.probes(probing), len(probing.patches))

    def save(self, name: str, **arrays: Any) -> None:
        if not zipfile.is_zipfile(path := self.folder / f"{name}.npz"):
            with uninterrupted(), replacing(path) as stream:
                np.savez(stream, **{k: v for k, v in arrays.items() if v is not None})

    def probe(self, k: int, i: int) -> dict[str, np.ndarray]:
        """Its `label` and, if it is a picture, its `image`. A tracker's has its `input` too."""
        return dict(self._load(self.folder / f"step-{k}" / f"{i}.npz"))

    def baseline(self) -> Tensor:
        return torch.from_numpy(self._load(self.folder / "setup.npz")["baseline"])

    def has(self, k: int, i: int, t: int) -> bool:
        return (file := self._file(k, i, t)).exists() and file.stat().st_size >= 128 + 8 * 2**self.n

    def write(self, k: int, i: int, t: int, values: Tensor, logits: Tensor) -> None:
        """values: the log-odds [2**n]; logits: what they came from [2**n, C]."""
        p, top = logits.cpu().float().softmax(dim=1).max(dim=1)
        percent = (100 * p).round().to(torch.uint8)
        with uninterrupted(), replacing(self._file(k, i, t).with_suffix(".npz")) as stream:
            np.savez_compressed(stream, top=top.int().numpy(), percent=percent.numpy())
        with replacing(self._file(k, i, t)) as stream:
            np.save(stream, values.cpu().numpy())

    def values(self, k: int, i: int, t: int) -> Tensor:
        """f_t(x_S) for every S. -> float64 [2**n]."""
        return torch.from_numpy(self._load(self._file(k, i, t)))

    def predictions(self, k: int, i: int, t: int) -> dict[str, np.ndarray] | None:
        """For every S, the `top` class and its probability in `percent`. Older runs have none."""
        file = self._file(k, i, t).with_suffix(".npz")
        return dict(self._load(file)) if file.exists() else None

    def is_correct(self, k: int, i: int, t: int) -> bool:
        """Without saved predictions, only p > ½ shows that it is."""
        if predictions := self.predictions(k, i, t):
            return bool(predictions["top"][-1] == self.probe(k, i)["label"])
        return bool(self.values(k, i, t)[-1] > 0)

    def came_from(
        self,
        k: int,
        i: int,
        t: int,
        f: Callable[[Tensor], Tensor],
        x: Tensor,
        baseline: Tensor,
        variables: Tensor,
        label: int,
    ) -> bool:
        """Does f give a few of the saved values again, up to rounding? Weights cannot tell."""
        subsets = torch.tensor([0, 2**self.n // 3, 2**self.n - 1])
        masked = interactions.mask(x, baseline, variables.to(x.device), subsets.to(x.device))
        z, saved = torch.cat([f(one) for one in masked.split(1)]).cpu(), self.values(k, i, t)
        rounding = 1e-4 * (1 + saved.abs().max() + z[:, label].abs().max()).nan_to_num(posinf=0)
        return bool((interactions.log_odds(z, label) - saved[subsets]).abs().max() <= rounding)

    def normaliser(self, k: int, t: int, count: int) -> Tensor:
        """Of network t, over the first `count` probes of step k."""
        ends = torch.stack([self.values(k, i, t)[[0, -1]] for i in range(count)])
        return interactions.normaliser(ends)

    def effects(self, k: int, t: int, count: int) -> Iterator[Tensor]:
        """Normalised interactions, a few probes at a time. NaN if the normaliser is 0."""
        scale = self.normaliser(k, t, count)
        for probes in torch.arange(count).split(16):
            yield self.unnormalised(k, t, probes.tolist()) / scale.where(scale > 0, torch.nan)

    def unnormalised(self, k: int, t: int, probes: Iterable[int]) -> Tensor:
        return interactions.harsanyi(torch.stack([self.values(k, i, t) for i in probes]))

    def mean(self, k: int, t: int, count: int) -> Tensor:
        """E_x E_{|S| = m} on step k's probes of what network t is measured for.

        t = k: strength [n]; t > k: the `parts_by_order` [3, n]; t < k: newly learned [n].
        """
        total = torch.zeros((), dtype=torch.float64)
        for own, other in zip(self.effects(k, k, count), self.effects(k, t, count), strict=True):
            if t == k:
                by_order = forgetting.strength(own)
            elif t > k:
                by_order = parts_by_order(own, other)
            else:
                by_order = forgetting.mean_by_order(forgetting.newly_learned(other, own))
            total = total + by_order.sum(dim=0)
        return total / count

    def _file(self, k: int, i: int, t: int) -> Path:
        return self.folder / f"step-{k}" / f"{i}-{t}.npy"

    def _load(self, path: Path) -> Any:
        try:
            return np.load(path, allow_pickle=False)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot read {path} ({error}): run its command again") from error


class Tally:
    """What results.json says of interactions, kept up to date as probes come in."""

    def __init__(self) -> None:
        self._means: dict[tuple[int, int], Tensor] = {}
        self._pairs: dict[tuple[int, int], Pair] = {}

    def update(self, probes: Probes, k: int, t: int, count: int) -> None:
        mean = self._means[k, t] = probes.mean(k, t, count)
        scale, parts = defined(probes.normaliser(k, t, count)), as_parts(mean) if t > k else Parts()
        self._pairs[k, t] = Pair(k=k, t=t, probes=count, normaliser=scale, **vars(parts))

    def fill(self, results: Results) -> Results:
        means = dict(sorted(self._means.items()))
        pairs = {(k, t): mean for (k, t), mean in means.items() if t > k}
        own = [mean for (k, t), mean in means.items() if t == k]
        new = [mean for (k, t), mean in means.items() if t < k]
        return replace(
            results,
            **vars(as_parts(forgetting.mean_over_steps(pairs)) if pairs else Parts()),
            strength=defined(torch.stack(own).mean(dim=0)) if own else None,
            learned=defined(forgetting.mean_learned(torch.stack(new))) if new else None,
            pairs=[self._pairs[pair] for pair in means],
        )


def zero_normaliser(results: Results) -> list[str]:
    """A note, if there is one."""
    return [
        f"Network {pair.t} gives step {pair.k}'s probes the same output with every patch masked. "
        "So its normaliser is zero, and the normalised interactions are undefined."
        for pair in results.pairs
        if pair.normaliser == 0
    ][:1]


def parts_by_order(before: Tensor, after: Tensor) -> Tensor:
    """Forgotten, preserved and preserved by chance, per subset. [..., 2**n] -> [..., 3, n]."""
    forget, preserve = forgetting.forgotten_and_preserved(before, after)
    parts = forget, preserve, forgetting.preserved_by_chance(before, after)
    return torch.stack([forgetting.mean_by_order(part) for part in parts], dim=-2)


def as_parts(means: Tensor) -> Parts:
    """From `parts_by_order`, [3, n], to all three views."""
    forget, preserve, chance = means
    shares = *forgetting.shares(forget, preserve), chance / (forget + preserve)
    return Parts(*map(defined, [*means, *forgetting.totals(means), *shares]))


def tensor(values: Any) -> Tensor:
    """Numbers from results.json: the inverse of `defined`."""
    if isinstance(values, list):
        return torch.stack([tensor(value) for value in values])
    return torch.tensor(torch.nan if values is None else values, dtype=torch.float64)
