"""One image's interactions: under two networks of a run, or as a picture of the strongest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cilref.config import InputError, Probing
from cilref.data.storage import replacing
from cilref.evaluation import normalised_interactions, parts_by_order
from cilref.forgetting import forgotten_and_preserved
from cilref.interactions import GRID, harsanyi, orders, patch_cells, patch_variables
from cilref.measuring.means import as_parts
from cilref.reports.blocks import Report, Table, cell_text, listed, printable
from cilref.reports.one_run import forgetting_chart
from cilref.reports.portrait import GREY, Term, pixels_of, signed
from cilref.runs.outputs import SavedOutputs
from cilref.runs.results import Intervals, Results, for_json
from cilref.runs.store import Run
from cilref.splits import draw_patches


class Verdict(NamedTuple):
    """What the network of one step says of a masked image."""

    mark: str  # ✓ if it is right, ✗ if it is wrong, and ? if the run does not tell
    text: str


class Explanation:
    """A probe of step k under networks k and t, from what its run folder holds.

    By default, it is the probe that network t took furthest from right to wrong. `probing` is
    another way in which the folder's probes were measured than that of its results.
    """

    def __init__(
        self,
        run: Run,
        steps: Sequence[int] | None,
        probe: int | None,
        probing: Probing | None = None,
    ) -> None:
        self.results = _measured_results(run)
        self.probing = probing or self.results.probing
        self.patches = dict(zip(ascii_uppercase, self.probing.patches, strict=False))
        k, t = self.steps = _checked_steps(self.results, steps)
        self.probes = self.results.later_pairs[k, t].probes
        if probe is not None and not 1 <= probe <= self.probes:
            raise InputError(f"there is no probe {probe}: step {k} has 1 to {self.probes}")

        store = SavedOutputs.of(run, self.probing)
        self.probe = probe or 1 + max(range(self.probes), key=lambda i: _fall(store, k, i, t))
        i = self.probe - 1
        saved = store.probe(k, i)
        self.image = self._as_seen(saved["image"]) if "image" in saved else None
        self.label = int(saved["label"])
        self.name = printable(self.results.classes[self.label])
        self.title = f"{self.name}: image {self.probe} of {self.probes} from step {k}"

        networks = [n for n in range(k, self.results.steps_done + 1) if store.has(k, i, n)]
        self._values = {n: store.values(k, i, n) for n in sorted({k, t, *networks})}
        self._predictions = {n: store.predictions(k, i, n) for n in self._values}

        # Each of these has a row for network k and one for network t.
        self.outputs = torch.stack([self._values[k], self._values[t]])
        self.normalisers = torch.stack([store.normaliser(k, n, self.probes) for n in (k, t)])
        self.raw = harsanyi(self.outputs)
        self.normalised = normalised_interactions(self.outputs, self.normalisers[:, None])

    def _as_seen(self, image: np.ndarray) -> np.ndarray:
        if self.probing.other_cells == "visible":
            return image
        shown = pixels_of(self._cells, *image.shape[:2])
        return np.where(shown[..., None], image, np.uint8(GREY))

    @property
    def _cells(self) -> list[int]:
        return [cell for patch in self.probing.patches for cell in patch_cells(patch)]

    def subset(self, letters: str | None) -> int:
        """From "ACD" to its bits. None is all the patches."""
        chosen = set(self.patches if letters is None else letters.upper()) - set(" ,")
        if unknown := chosen - set(self.patches):
            raise InputError(f"{min(unknown)!r} is not one of the patches {''.join(self.patches)}")
        return sum(2**i for i, letter in enumerate(self.patches) if letter in chosen)

    def letters(self, subset: int) -> str:
        return "".join(letter for i, letter in enumerate(self.patches) if subset & 2**i)

    def digits(self, normalised: bool) -> int:
        """How many decimals it takes to read the strongest interaction of both networks."""
        effects = self.normalised if normalised else self.raw
        strongest = effects[:, 1:].nan_to_num().abs().amax(dim=1)
        return 2 if strongest.min() >= 0.5 else 3

    def split(self, subset: int) -> tuple[float, float]:
        """Eq. 4 on one interaction: what is forgotten, and what is preserved."""
        forgotten, preserved = forgotten_and_preserved(*self.normalised[:, subset])
        return float(forgotten), float(preserved)

    def terms(self, visible: int, count: int, normalised: bool = False) -> list[Term]:
        """Theorem 2 on x_S: I(∅), the `count` strongest interactions, the others, and the output.

        They come in the same order whether they are normalised or not.
        """
        effects = self.normalised if normalised else self.raw
        output = self.outputs[:, visible]
        if normalised:
            output = output / self.normalisers

        subsets = torch.arange(1, effects.shape[1])
        inside = subsets[(subsets & visible) == subsets]
        measured = inside[self.raw[0, inside].isfinite()]
        ranked = measured[self.raw[0, measured].abs().argsort(descending=True, stable=True)]
        weaker = ranked[count:]

        terms = [self._empty(effects[:, 0])]
        terms += [self._interaction(S, normalised) for S in ranked[:count].tolist()]
        if len(weaker):
            meaning = f"This is the sum of the {len(weaker)} weaker interactions."
            terms.append(_term("all others", effects[:, weaker].sum(dim=1), meaning))
        if len(measured) < len(inside):
            gap = output - effects[:, 0] - effects[:, measured].sum(dim=1)
            meaning = (
                f"Orders {self.probing.orders + 1} and up were not measured, except as a sum on "
                "the whole image."
            )
            terms.append(_term("unmeasured", gap, meaning))
        whole = "f(x)" if visible == self.subset(None) else "f(x_S)"
        meaning = f"{whole} is the network's output. By Theorem 2, the lines above add up to it."
        return [*terms, _term(f"= {whole}", output, meaning)]

    def _empty(self, values: Tensor) -> Term:
        if self.image is None:
            name, seen = "I(∅)", "the input with every patch masked"
        elif self.probing.other_cells == "masked" or len(self._cells) == GRID**2:
            name, seen = "blank image", "a blank image"
        else:
            name, seen = "rest of photo", "the rest of the photo, with every patch masked"
        meaning = f"I(∅) is what the network makes of {seen}. It has no order, so Eq. 5 omits it."
        return _term(name, values, meaning)

    def _interaction(self, subset: int, normalised: bool) -> Term:
        letters = self.letters(subset)
        values = (self.normalised if normalised else self.raw)[:, subset]
        first, later = (signed(for_json(value), self.digits(normalised)) for value in values)
        if len(letters) == 1:
            meaning = f"I({letters}) is what {letters} adds by itself."
        else:
            meaning = f"I({letters}) is what {listed(letters)} add only together."
        meaning += f" It went from {first} to {later}"
        if normalised:
            forgotten, preserved = self.split(subset)
            strength = forgotten + preserved
            share = forgotten / strength if strength > 0 else None
            meaning += f", so Eq. 4 calls {cell_text(share, '.0%')} of it forgotten"
        return _term(f"I({letters})", values, meaning + ".", letters)

    def unit(self, normalised: bool = False) -> str:
        """What the numbers are, and why the raw and the normalised ones differ."""
        first, later = self.normalisers.tolist()
        scale = (
            "how far masking all patches moves that network's output on average: "
            f"{first:.2f} after step {self.steps[0]}, and {later:.2f} after step {self.steps[1]}."
        )
        if normalised:
            return f"Each column is divided by {scale} So Eq. 4 ignores a change of scale."
        return f"These are raw log-odds. Before Eq. 4 compares them, it divides each by {scale}"

    def verdicts(self, visible: int) -> dict[int, Verdict]:
        """Of the network of each step from k on."""
        return {step: self._verdict(step, visible) for step in self._values}

    def _verdict(self, step: int, visible: int) -> Verdict:
        f = self._values[step][visible]
        predictions = self._predictions[step]
        own = f"{self.name} {f.sigmoid():.0%}"
        if f.isnan():
            return Verdict("?", "this masked image was not measured")
        if not predictions:  # only a probability over one half shows that it is right
            return Verdict("✓" if f > 0 else "?", own)
        top = predictions["top"][visible]
        if top == self.label:
            return Verdict("✓", own)
        other = printable(self.results.classes[top])
        return Verdict("✗", f"{other} {predictions['percent'][visible]}%, {own}")

    def verdict_lines(self, visible: int) -> list[str]:
        """Of networks k and t."""
        verdicts = self.verdicts(visible)
        return [f"After step {step}: {' '.join(verdicts[step])}" for step in self.steps]

    def report(self, visible: int) -> Report:
        results = self.results
        k, t = self.steps
        rows = [[term.name, *term.values] for term in self.terms(visible, 12)]
        columns = ["term", f"after step {k}", f"after step {t}"]
        heading = f"Theorem 2, with {self.letters(visible) or 'no patch'} visible"
        theorem = Table(heading, columns, rows, "interactions", ".3f")

        means = parts_by_order(*self.normalised)[:, : self.probing.orders]
        own = replace(results, **vars(as_parts(means)), **vars(Intervals()))
        bars = replace(
            forgetting_chart(own, {}),
            title=f"Eq. 4 for this image, on {results.probing.variables_name}",
        )

        notes = [*self.verdict_lines(visible), self.unit()]
        if self.image is None and results.config.backbone == "audiovisual":
            notes.append("A to H are the video's time slices, and I to L the audio's slices.")
        name = f"explain-{k}-{t}-{self.probe}"
        return Report(name, self.title, results.data, results.scale, [theorem, bars], notes)


def _measured_results(run: Run) -> Results:
    results = run.results()
    if not results or not results.later_pairs:
        raise InputError(f"{run.folder} has no interactions yet: it needs two steps and probes")
    return results


def _checked_steps(results: Results, steps: Sequence[int] | None) -> tuple[int, int]:
    last = max(t for _, t in results.later_pairs)
    k, t = steps or (1, last)
    if (k, t) not in results.later_pairs:
        raise InputError(f"steps {k} and {t} are not measured: they need 1 ≤ K < T ≤ {last}")
    return k, t


def _term(name: str, values: Tensor, meaning: str, letters: str = "") -> Term:
    return Term(name, [for_json(value) for value in values], meaning, letters)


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
