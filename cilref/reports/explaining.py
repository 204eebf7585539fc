"""One probe image under two networks, from what its run folder holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from string import ascii_uppercase
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilref import interactions
from cilref.config import InputError, defined
from cilref.forgetting import forgotten_and_preserved
from cilref.reports.report import Report, Table
from cilref.reports.views import forgetting_chart
from cilref.runs.probes import Probes, as_parts, parts_by_order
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
    label: int
    predictions: list[dict[str, np.ndarray] | None]  # of the two networks

    @classmethod
    def of(cls, run: Run, steps: Sequence[int] | None, probe: int | None) -> "Explanation":
        """With no probe named, it takes the one that went furthest from right to wrong."""
        results = run.results()
        if not results or not (pairs := results.later_pairs):
            raise InputError(f"{run.folder} has no interactions yet: it needs two steps and probes")
        last = max(t for _, t in pairs)
        k, t = steps or (1, last)
        if (k, t) not in pairs:
            raise InputError(f"steps {k} and {t} are not measured: they need 1 ≤ K < T ≤ {last}")
        store, count = Probes.of(run, results.probing), pairs[k, t].probes
        if probe is None:
            probe = 1 + max(range(count), key=lambda i: _fall(store, k, i, t))
        if not 1 <= probe <= count:
            raise InputError(f"there is no probe {probe}: step {k} has 1 to {count}")
        saved = store.probe(k, probe - 1)
        patches = dict(zip(ascii_uppercase, results.probing.patches, strict=False))
        values = torch.stack([store.values(k, probe - 1, step) for step in (k, t)])
        scales = torch.stack([store.normaliser(k, step, count) for step in (k, t)])[:, None]
        label, said = (
            int(saved["label"]),
            [store.predictions(k, probe - 1, step) for step in (k, t)],
        )
        shown = results.classes[label], saved.get("image"), patches
        return cls(results, k, t, probe, count, *shown, values, scales, label, said)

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
        """∅, then the strongest first: patches, where salient, I_k, I_t, forgotten, preserved."""
        effects = self._normalised()
        salient = interactions.salient(interactions.harsanyi(self.values))
        numbers = torch.cat([effects, torch.stack(forgotten_and_preserved(*effects))]).T
        order = effects.nan_to_num().abs().amax(dim=0).argsort(descending=True, stable=True)
        rows = [["∅", "", *map(defined, effects[:, 0]), None, None]]
        for S in order[salient.any(dim=0)[order]].tolist():
            steps = ", ".join(map(str, compress((self.k, self.t), salient[:, S])))
            rows.append([self.letters(S), steps, *map(defined, numbers[S])])
        return rows

    def theorem_2(self, subset: int) -> list[list[Any]]:
        """For each network: f(x_S), the sum of I(U) over U ⊆ S, and that of ∅ and the salient U."""
        effects, values = self._normalised(), self.values / self.normalisers
        kept = interactions.salient(effects)
        kept[:, 0] = True
        sums = [interactions.subset_sums(part)[:, subset] for part in (effects, effects * kept)]
        numbers = torch.stack([values[:, subset], *sums], dim=1)
        rows = zip((self.k, self.t), numbers, strict=True)
        return [[f"step {step}", *map(defined, row)] for step, row in rows]

    def verdicts(self, subset: int) -> list[str]:
        """What each network says of x_S. Older runs know only the true class's probability."""
        said = []
        for f, predictions in zip(self.values[:, subset], self.predictions, strict=True):
            text = f"{self.name} {f.sigmoid():.0%}"
            if predictions and (top := predictions["top"][subset]) != self.label:
                text = f"✗ {self.results.classes[top]} {predictions['percent'][subset]}%, {text}"
            elif predictions or f > 0:
                text = f"✓ {text}"
            said.append(text)
        return said

    @property
    def unit(self) -> str:
        first, second = self.normalisers.flatten().tolist()
        return f"f and I: log-odds ÷ {first:.3f} at step {self.k}, ÷ {second:.3f} at step {self.t}"

    def report(self, subset: int) -> Report:
        salient = self.salient()
        effects = [f"I at {self.k}", f"I at {self.t}"]
        columns = ["patches", "salient at", *effects, "forgotten", "preserved"]
        heading = f"I(∅), and the strongest of {len(salient) - 1} salient interactions"
        strongest = Table(heading, columns, salient[:_PRINTED], "interactions", ".3f")

        columns = ["network", "f(x_S)", "Σ I(U), U ⊆ S", "salient U only", "it says"]
        heading = f"Theorem 2, with {self.letters(subset) or 'no patch'} visible"
        rows = [[*a, b] for a, b in zip(self.theorem_2(subset), self.verdicts(subset), strict=True)]
        theorem = Table(heading, columns, rows, "interactions", ".4f")

        parts = replace(self.results, **vars(as_parts(parts_by_order(*self._normalised()))))
        bars = replace(forgetting_chart(parts, {}), title="Eq. 4 on this image")
        notes = [f"{self.unit}. Those are the normalisers of Appendix H."]
        if self.image is None:
            notes.append("A to H are the video's time slices, and I to L the audio's slices.")
        name, blocks = f"explain-{self.k}-{self.t}-{self.probe}", (strongest, theorem, bars)
        return Report(name, self.title, self.results.data, self.results.scale, [*blocks], notes)

    def _normalised(self) -> Tensor:
        return interactions.harsanyi(self.values) / self.normalisers


def _fall(store: Probes, k: int, i: int, t: int) -> tuple[bool, bool, float]:
    """Was it right, is it wrong now, and how much probability has its class lost?"""
    before, after = (float(store.values(k, i, step)[-1].sigmoid()) for step in (k, t))
    return store.is_correct(k, i, k), not store.is_correct(k, i, t), before - after
