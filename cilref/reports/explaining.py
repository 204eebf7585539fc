"""One probe image under two networks, from what its run folder holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from string import ascii_uppercase
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilref import interactions
from cilref.config import InputError, defined
from cilref.forgetting import forgotten_and_preserved
from cilref.reports.report import Chart, Report, Table, past_rounding_floor
from cilref.runs.probes import Probes, parts_by_order
from cilref.runs.results import Results
from cilref.runs.store import Run

_PRINTED = 15


@dataclass
class Explanation:
    results: Results
    k: int
    t: int
    probe: int  # counted from 1
    probes: int
    name: str  # of its class
    image: np.ndarray | None
    patches: dict[str, int]  # the cell of each letter
    values: Tensor  # f_k(x_S) and f_t(x_S), [2, 2**n]
    normalisers: Tensor  # [2, 1]

    @classmethod
    def of(cls, run: Run, steps: Sequence[int] | None, probe: int) -> "Explanation":
        results = run.results()
        if not results or not (pairs := results.later_pairs):
            raise InputError(f"{run.folder} has no interactions yet: it needs two steps and probes")
        last = max(t for _, t in pairs)
        k, t = steps or (1, last)
        if (k, t) not in pairs:
            raise InputError(f"steps {k} and {t} are not measured: they need 1 ≤ K < T ≤ {last}")
        if not 1 <= probe <= (count := pairs[k, t].probes):
            raise InputError(f"there is no probe {probe}: step {k} has 1 to {count}")
        store = Probes.of(run, results.probing)
        saved = store.probe(k, probe - 1)
        patches = dict(zip(ascii_uppercase, results.probing.patches, strict=False))
        values = torch.stack([store.values(k, probe - 1, step) for step in (k, t)])
        scales = torch.stack([store.normaliser(k, step, count) for step in (k, t)])[:, None]
        name = results.classes[int(saved["label"])]
        return cls(results, k, t, probe, count, name, saved.get("image"), patches, values, scales)

    @property
    def title(self) -> str:
        return f"{self.name}: probe {self.probe}/{self.probes}, step {self.k} → {self.t}"

    def subset(self, letters: str | None) -> int:
        """From "ACD" to its bits. None is all patches."""
        chosen = set(self.patches if letters is None else letters.upper()) - set(" ,")
        if unknown := chosen - set(self.patches):
            raise InputError(f"{min(unknown)!r} is not one of the patches {''.join(self.patches)}")
        return sum(2**i for i, letter in enumerate(self.patches) if letter in chosen)

    def letters(self, subset: int) -> str:
        return "".join(letter for i, letter in enumerate(self.patches) if subset >> i & 1)

    def salient(self) -> list[list[Any]]:
        """Strongest first: patches, where it is salient, I_k, I_t, forgotten, preserved."""
        effects = self._normalised()
        salient = interactions.salient(interactions.harsanyi(self.values))
        numbers = torch.cat([effects, torch.stack(forgotten_and_preserved(*effects))]).T
        order = effects.nan_to_num().abs().amax(dim=0).argsort(descending=True, stable=True)
        rows = []
        for S in order[salient.any(dim=0)[order]].tolist():
            steps = ", ".join(map(str, compress((self.k, self.t), salient[:, S])))
            rows.append([self.letters(S), steps, *map(defined, numbers[S])])
        return rows

    def theorem_2(self, subset: int) -> list[list[Any]]:
        """For each network: f(x_S), the sum of I(U) over U ⊆ S, and that of ∅ and the salient U."""
        effects = interactions.harsanyi(self.values)
        kept = interactions.salient(effects)
        kept[:, 0] = True
        sums = [interactions.subset_sums(part)[:, subset] for part in (effects, effects * kept)]
        numbers = torch.stack([self.values[:, subset], *sums], dim=1).tolist()
        return [[f"step {step}", *row] for step, row in zip((self.k, self.t), numbers, strict=True)]

    def report(self, subset: int) -> Report:
        salient, rounded = self.salient(), past_rounding_floor([self.results])
        effects = [f"I at {self.k}", f"I at {self.t}"]
        columns = ["patches", "salient at", *effects, "forgotten", "preserved"]
        heading = f"The strongest of {len(salient)} salient interactions"
        strongest = Table(heading, columns, salient[:_PRINTED], "interactions", ".3f")

        columns = ["network", "f(x_S)", "Σ I(U), U ⊆ S", "salient U only"]
        heading = f"Theorem 2, with {self.letters(subset) or 'no patch'} visible"
        theorem = Table(heading, columns, self.theorem_2(subset), "interactions", ".4f")

        forget, preserve, chance = map(defined, parts_by_order(*self._normalised()))
        series = {"forgotten": forget, "preserved": preserve}
        bars = Chart("Eq. 4 on this image", series, "forgetting", chance=chance, rounded=rounded)
        notes = ["Listed interactions are normalised (Appendix H). Theorem 2 is in log-odds."]
        if self.image is None:
            notes.append("A to H are the video's time slices, and I to L the audio's slices.")
        name, blocks = f"explain-{self.k}-{self.t}-{self.probe}", (strongest, theorem, bars)
        return Report(name, self.title, self.results.data, self.results.scale, [*blocks], notes)

    def _normalised(self) -> Tensor:
        return interactions.harsanyi(self.values) / self.normalisers
