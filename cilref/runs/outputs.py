"""A run's raw measurements on disk: its probes, and each network's outputs on their masked copies.

Probe i of step k has its image in step-k/i.npz, and f_t(x_S) for every S in step-k/i-t.npy, with
the predictions in step-k/i-t.npz. t runs from k − 1, which is the extended network of Eq. 21, to
the last step. A folder that serves only as a control has the outputs of a few probes alone.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from cilref import interactions
from cilref.config import InputError, Probing, RunError
from cilref.data.storage import Damaged, flush, read_array, read_arrays, write_array, write_arrays
from cilref.evaluation import normalised_interactions

_BATCH = 2**15  # numbers that are worked on at once, which stay in the processor's cache
_KEPT = 2**21  # numbers of one step and network that stay in memory; the rest are read again


class _Run(Protocol):
    def probes(self, probing: Probing) -> Path: ...


@dataclass(frozen=True)
class SavedOutputs:
    folder: Path
    n: int
    orders: int  # orders 1 to this one are measured, and the others' subsets are NaN

    @classmethod
    def of(cls, run: _Run, probing: Probing) -> "SavedOutputs":
        return cls(run.probes(probing), len(probing.patches), probing.orders)

    def save_setup(self, **arrays: Any) -> None:
        file = self.folder / "setup.npz"
        if not file.exists():
            write_arrays(file, arrays)

    def baseline(self) -> Tensor:
        with _checked():
            return torch.from_numpy(read_arrays(self.folder / "setup.npz")["baseline"])

    def has_probe(self, k: int, i: int) -> bool:
        return self._probe_file(k, i).exists()

    def save_probe(self, k: int, i: int, **arrays: Any) -> None:
        known = {name: array for name, array in arrays.items() if array is not None}
        write_arrays(self._probe_file(k, i), known)

    def probe(self, k: int, i: int, *names: str) -> dict[str, np.ndarray]:
        """Its `label`, `index`, `source`, `image` and `input`, or only these `names`, if saved."""
        with _checked():
            return read_arrays(self._probe_file(k, i), names)

    def has(self, k: int, i: int, t: int) -> bool:
        return self._file(k, i, t).exists()

    def write(self, k: int, i: int, t: int, logits: Tensor, label: int, old: int | None) -> None:
        """logits: on every x_S, [2**n, C]. `old` is how many classes an earlier network k knew."""
        values = interactions.log_odds(logits, label).numpy()
        if not np.isfinite(values[self._measured]).all():
            raise RunError(f"the log-odds of network {t} on masked images are not all finite")
        rest = _predictions(logits)
        if old:
            rest["among_old"] = interactions.log_odds(logits[:, :old], label).numpy()
        write_arrays(self._file(k, i, t, ".npz"), rest)
        write_array(self._file(k, i, t), values)  # last, since `has` looks for it

    def flush(self, t: int) -> None:
        """Wait until what step t has added is on the disk, for a network that will be gone."""
        patterns = "setup.npz", f"step-{t}/*.npz", f"step-*/*-{t}.np[yz]"
        flush({file for pattern in patterns for file in self.folder.glob(pattern)})

    def values(self, k: int, i: int, t: int, among_old: bool = False) -> Tensor:
        """f_t(x_S) for every S, or that among the classes of network k. -> float64 [2**n].

        The second is NaN if it was not saved.
        """
        if among_old:
            saved = self.predictions(k, i, t, "among_old")
            return torch.from_numpy(saved["among_old"] if saved else np.full(2**self.n, np.nan))
        with _checked():
            return torch.from_numpy(read_array(self._file(k, i, t)))

    def predictions(self, k: int, i: int, t: int, *names: str) -> dict[str, np.ndarray] | None:
        """For every S, the `top` class and its probability in `percent`, if they were saved."""
        file = self._file(k, i, t, ".npz")
        if not file.exists():
            return None
        with _checked():
            return read_arrays(file, names)

    def is_correct(self, k: int, i: int, t: int) -> bool:
        """Without saved predictions, only p > ½ shows that it is."""
        if self.values(k, i, t)[-1] > 0:
            return True
        predictions = self.predictions(k, i, t, "top")
        if not predictions:
            return False
        return bool(predictions["top"][-1] == self.probe(k, i, "label")["label"])

    def step(self, k: int, t: int, count: int, among_old: bool = False) -> "StepOutputs":
        return StepOutputs(self, k, t, count, among_old)

    def normaliser(self, k: int, t: int, count: int) -> Tensor:
        return self.step(k, t, count).normaliser

    def effects(self, k: int, t: int, count: int) -> Iterator[Tensor]:
        return self.step(k, t, count).effects()

    def unnormalised(self, k: int, t: int, probes: Iterable[int]) -> Tensor:
        return interactions.harsanyi(torch.stack([self.values(k, i, t) for i in probes]))

    def rows(self, k: int, t: int, count: int) -> dict[str, np.ndarray]:
        """What `Results.interactions` gives."""
        probes = [self.probe(k, i, "index", "source", "label") for i in range(count)]
        return {
            "index": np.array([int(probe.get("index", -1)) for probe in probes]),
            "source": np.array([str(probe.get("source", "")) for probe in probes]),
            "label": np.array([int(probe["label"]) for probe in probes]),
            "right_before": np.array([self.is_correct(k, i, k) for i in range(count)]),
            "right_after": np.array([self.is_correct(k, i, t) for i in range(count)]),
            "before": torch.cat([*self.effects(k, k, count)]).numpy(),
            "after": torch.cat([*self.effects(k, t, count)]).numpy(),
        }

    @cached_property
    def _measured(self) -> np.ndarray:
        """Which subsets are. -> bool [2**n]."""
        return np.array([S.bit_count() <= self.orders for S in range(2**self.n)])

    def _probe_file(self, k: int, i: int) -> Path:
        return self.folder / f"step-{k}/{i}.npz"

    def _file(self, k: int, i: int, t: int, suffix: str = ".npy") -> Path:
        return self.folder / f"step-{k}/{i}-{t}{suffix}"


class StepOutputs:
    """f_t(x_S) of the first `count` probes of step k, a few probes at a time."""

    def __init__(self, store: SavedOutputs, k: int, t: int, count: int, among_old: bool) -> None:
        self.count = count
        self._read = lambda i: store.values(k, i, t, among_old)
        size = max(_BATCH // 2**store.n, 1)
        self._batches = [range(i, min(i + size, count)) for i in range(0, count, size)]
        self._kept: dict[range, Tensor] = {}

    def values(self) -> Iterator[Tensor]:
        """-> [probes, 2**n] for each batch."""
        for probes in self._batches:
            values = self._kept.get(probes)
            if values is None:
                values = torch.stack([self._read(i) for i in probes])
            if probes.stop * values.shape[1] <= _KEPT:
                self._kept[probes] = values
            yield values

    @cached_property
    def ends(self) -> Tensor:
        """f_t(x_∅) and f_t(x). -> [count, 2]."""
        return torch.cat([values[:, [0, -1]] for values in self.values()])

    @cached_property
    def normaliser(self) -> Tensor:
        return interactions.normaliser(self.ends)

    def effects(self) -> Iterator[Tensor]:
        """Normalised interactions, for each batch. They are NaN if the normaliser is 0."""
        for values in self.values():
            yield normalised_interactions(values, self.normaliser)


def _predictions(logits: Tensor) -> dict[str, np.ndarray]:
    """The top class and its softmax probability. Sums over few classes are fastest as rows."""
    z = logits.float().numpy()
    by_class = np.ascontiguousarray(z.T)
    with np.errstate(all="ignore"):  # whatever the user has set, an underflow is no error here
        p = 1 / np.exp(by_class - by_class.max(axis=0)).sum(axis=0)
    return {
        "top": z.argmax(axis=1).astype(np.min_scalar_type(z.shape[1])),
        "percent": np.nan_to_num(100 * p).round().astype(np.uint8),
    }


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise InputError(f"{error} is damaged or missing: run its command again") from error
