"""One image's strongest interactions, as a PNG. This needs the `plots` extra."""

from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from cilref.config import InputError
from cilref.files import replacing
from cilref.interactions import patch_cells, patch_variables
from cilref.reports.figures import STYLE, show_patches
from cilref.splits import draw_patches

_ROWS, _COLUMNS = 2, 4


def draw_interactions(
    photo: Image.Image,
    effects: Tensor,
    path: str | Path,
    patches: Sequence[int | Sequence[int]] | None = None,
    title: str = "",
) -> None:
    """The lettered patches, and then a panel for each of the seven largest |I(S)|, S ≠ ∅.

    photo: cropped as the model saw it, and not normalised. effects, patches: as returned by, and
    given to, `extract_interactions`.
    """
    groups = [patch_cells(patch) for patch in (draw_patches() if patches is None else patches)]
    if not isinstance(photo, Image.Image):
        raise InputError(f"the photo must be a PIL image, not {type(photo).__name__}")
    if effects.shape != (2 ** len(groups),) or not effects.isfinite().all():
        raise InputError(
            f"{len(groups)} patches have {2 ** len(groups)} finite effects, "
            f"which these {list(effects.shape)} are not"
        )
    pixels = np.array(photo.convert("RGB"))
    lettered = dict(zip(ascii_uppercase, groups, strict=False))
    variables = patch_variables(groups, photo.height, photo.width).numpy()[..., None]
    strongest = 1 + effects[1:].abs().argsort(descending=True, stable=True)[: _ROWS * _COLUMNS - 1]
    with rc_context(STYLE):
        figure = Figure(figsize=(3 * _COLUMNS, 3.3 * _ROWS), layout="constrained")
        figure.suptitle(title, fontweight="bold")
        show_patches(figure.add_subplot(_ROWS, _COLUMNS, 1), pixels, lettered, "The patches")
        for place, S in enumerate(strongest.tolist(), start=2):
            lit = {name: cells for i, (name, cells) in enumerate(lettered.items()) if S >> i & 1}
            shown = np.where(variables & S, pixels, pixels // 4)
            axes = figure.add_subplot(_ROWS, _COLUMNS, place)
            show_patches(axes, shown, lit, f"I({''.join(lit)}) = {float(effects[S]):+.3g}")
        with replacing(Path(path)) as stream:
            figure.savefig(stream, format="png", dpi=110)
