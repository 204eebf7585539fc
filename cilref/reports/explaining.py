"""One image's interactions: under two networks of a run, or as a picture of the strongest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cilref.config import InputError
from cilref.data.storage import replacing
from cilref.evaluation import parts_by_order
from cilref.forgetting import forgotten_and_preserved
from cilref.interactions import harsanyi, orders, patch_cells, patch_variables
from cilref.measuring.means import as_parts
from cilref.reports.blocks import Report, Table, cell_text, printable
from cilref.reports.one_run import forgetting_chart
from cilref.reports.portrait import Term
from cilref.runs.outputs import SavedOutputs
from cilref.runs.results import Intervals, for_json
from cilref.runs.store import Run
from cilref.splits import draw_patches


class Explanation:
    """A probe of step k under networks k and t, from what its run folder holds.

    By default, it is the probe of step 1 that the last network took furthest from right to wrong.
    """

    def __init__(self, run: Run, steps: Sequence[int] | None, probe: int | None) -> None:
        results = run.results()
        if not results or not (pairs := results.later_pairs):
            raise InputError(f"{run.folder} has no interactions yet: it needs two steps and probes")
        last = max(t for _, t in pairs)
        k, t = self.steps = tuple(steps or (1, last))
        if (k, t) not in pairs:
            raise InputError(f"steps {k} and {t} are not measured: they need 1 ≤ K < T ≤ {last}")
        store, count = SavedOutputs.of(run, results.probing), pairs[k, t].probes
        if probe is not None and not 1 <= probe <= count:
            raise InputError(f"there is no probe {probe}: step {k} has 1 to {count}")
        i = probe - 1 if probe else max(range(count), key=lambda i: _fall(store, k, i, t))
        saved = store.probe(k, i)
        self.results, self.probe, self.probes = results, i + 1, count
        self.image, self.label = saved.get("image"), int(saved["label"])
        self.name = printable(results.classes[self.label])
        self.title = f"{self.name}: probe {i + 1}/{count}, step {k} → {t}"
        self.patches = dict(zip(ascii_uppercase, results.probing.patches, strict=False))
        self._predictions = [store.predictions(k, i, step) for step in (k, t)]
        self._outputs = torch.stack([store.values(k, i, step) for step in (k, t)])  # [2, 2**n]
        self._effects = harsanyi(self._outputs)
        scales = torch.stack([store.normaliser(k, step, count) for step in (k, t)])
        self._normalised = self._effects / scales[:, None]
        self.unit = (
            f"The numbers are log-odds of {self.name}. Eq. 4 first divides them by each "
            f"network's normaliser, {scales[0]:.2f} and {scales[1]:.2f}."
        )

    def subset(self, letters: str | None) -> int:
        """From "ACD" to its bits. None is all the patches."""
        chosen = set(self.patches if letters is None else letters.upper()) - set(" ,")
        if unknown := chosen - set(self.patches):
            raise InputError(f"{min(unknown)!r} is not one of the patches {''.join(self.patches)}")
        return sum(2**i for i, letter in enumerate(self.patches) if letter in chosen)

    def terms(self, visible: int, count: int) -> list[Term]:
        """Theorem 2 on x_S: I(∅), the `count` strongest interactions, the rest, and the output."""
        subsets, effects = torch.arange(self._outputs.shape[1]), self._effects
        inside = subsets[(subsets & visible) == subsets][1:]
        measured = inside[effects[0, inside].isfinite()]
        ranked = measured[effects[:, measured].abs().amax(dim=0).argsort(descending=True)]
        output, rest = self._outputs[:, visible], ranked[count:]

        def term(name: str, values: Tensor, meaning: str) -> Term:
            return Term(name, [*map(for_json, values)], meaning)

        empty = "I(∅) is the output with every patch masked. It has no order, so Eq. 5 omits it."
        terms = [term("I(∅)", effects[:, 0], empty), *map(self._interaction, ranked[:count])]
        if len(rest):
            weaker = f"This is the sum of the other {len(rest)} interactions."
            terms.append(term("the rest", effects[:, rest].sum(dim=1), weaker))
        if len(measured) < len(inside):
            gap = output - effects[:, 0] - effects[:, measured].sum(dim=1)
            lowest = self.results.probing.orders + 1
            unknown = (
                f"Orders {lowest} and up were not measured, except as a sum on the whole image."
            )
            terms.append(term("unmeasured", gap, unknown))
        whole = "f(x)" if visible == subsets[-1] else "f(x_S)"
        theorem = f"{whole} is the network's output. By Theorem 2, the lines above add up to it."
        return [*terms, term(f"= {whole}", output, theorem)]

    def _interaction(self, S: Tensor) -> Term:
        letters = "".join(letter for i, letter in enumerate(self.patches) if S >> i & 1)
        before, after = self._normalised[:, S]
        forgotten, preserved = forgotten_and_preserved(before, after)
        share = cell_text(for_json(forgotten / (forgotten + preserved)), ".0%")
        first, last = (cell_text(for_json(value), ".2f") for value in (before, after))
        meaning = (
            f"I({letters}) has order {len(letters)}. Normalised, it goes {first} → {last}, "
            f"so {share} is forgotten."
        )
        return Term(f"I({letters})", self._effects[:, S].tolist(), meaning, letters)

    def verdicts(self, visible: int) -> list[str]:
        """What each network says of x_S. Older runs know only the true class's probability."""
        said = []
        both = zip(self.steps, self._outputs[:, visible], self._predictions, strict=True)
        for step, f, predictions in both:
            text = f"{self.name} {f.sigmoid():.0%}"
            if f.isnan():
                text = "this masked image was not measured"
            elif predictions and (top := predictions["top"][visible]) != self.label:
                other = printable(self.results.classes[top])
                text = f"✗ {other} {predictions['percent'][visible]}%, {text}"
            elif predictions or f > 0:
                text = f"✓ {text}"
            said.append(f"After step {step}: {text}")
        return said

    def report(self, visible: int) -> Report:
        results, (k, t) = self.results, self.steps
        rows = [[term.name, *term.values] for term in self.terms(visible, 12)]
        columns = ["term", f"after step {k}", f"after step {t}"]
        seen = "".join(letter for i, letter in enumerate(self.patches) if visible >> i & 1)
        heading = f"Theorem 2, with {seen or 'no patch'} visible"
        theorem = Table(heading, columns, rows, "interactions", ".3f")
        means = parts_by_order(*self._normalised)[:, : results.probing.orders]
        own = replace(results, **vars(as_parts(means)), **vars(Intervals()))
        bars = replace(forgetting_chart(own, {}), title="Eq. 4 on this image")
        notes = [*self.verdicts(visible), self.unit]
        if self.image is None and results.config.backbone == "audiovisual":
            notes.append("A to H are the video's time slices, and I to L the audio's slices.")
        name = f"explain-{k}-{t}-{self.probe}"
        return Report(name, self.title, results.data, results.scale, [theorem, bars], notes)


def _fall(store: SavedOutputs, k: int, i: int, t: int) -> tuple[bool, bool, float]:
    """Was it right, is it wrong now, and how much probability has its class lost?"""
    before, after = (float(store.values(k, i, step)[-1].sigmoid()) for step in (k, t))
    return store.is_correct(k, i, k), not store.is_correct(k, i, t), before - after


def draw_interactions(
    photo: Image.Image,
    effects: Tensor,
    path: str | Path,
    patches: Sequence[int | Sequence[int]] | None = None,
    title: str = "",
) -> None:
    """Save a PNG of the lettered patches, and of the seven strongest interactions, without I(∅).

    `photo` is cropped as the model saw it, and not normalised. `effects` is what
    `extract_interactions` returned for these `patches`. This needs the `plots` extra.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from cilref.reports.figures import STYLE, show_patches

    groups = [patch_cells(patch) for patch in (draw_patches() if patches is None else patches)]
    if not isinstance(photo, Image.Image):
        raise InputError(f"the photo must be a PIL image, not {type(photo).__name__}")
    if effects.shape != (2 ** len(groups),):
        shape = list(effects.shape)
        raise InputError(f"{len(groups)} patches have {2 ** len(groups)} effects, not {shape}")
    measured = torch.where(effects.isfinite() & (orders(effects) > 0))[0]
    strongest = measured[effects[measured].abs().argsort(descending=True, stable=True)][:7]
    pixels = np.array(photo.convert("RGB"))
    lettered = dict(zip(ascii_uppercase, groups, strict=False))
    variables = patch_variables(groups, photo.height, photo.width).cpu().numpy()[..., None]
    with rc_context(STYLE):
        figure = Figure(figsize=(12, 6.6), layout="constrained")
        figure.suptitle(title, fontweight="bold")
        show_patches(figure.add_subplot(2, 4, 1), pixels, lettered, "The patches")
        for place, S in enumerate(strongest.tolist(), start=2):
            lit = {name: cells for i, (name, cells) in enumerate(lettered.items()) if S >> i & 1}
            shown = np.where(variables & S, pixels, pixels // 4)
            caption = f"I({''.join(lit)}) = {float(effects[S]):+.3g}"
            show_patches(figure.add_subplot(2, 4, place), shown, lit, caption)
        with replacing(Path(path)) as stream:
            figure.savefig(stream, format="png", dpi=110)
