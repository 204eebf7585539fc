"""`extract_interactions`: Eq. 2 for one image and anyone's model."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from cilref.config import MAX_SIZE, MAX_VARIABLES, InputError
from cilref.enumeration.batches import output_alone
from cilref.enumeration.calling import measurable
from cilref.enumeration.conversions import as_tensor, baseline_like
from cilref.enumeration.modes import cpu_by_default
from cilref.enumeration.outputs import all_outputs
from cilref.interactions import harsanyi, log_odds, orders, patch_variables
from cilref.splits import draw_patches


@cpu_by_default()
def extract_interactions(
    model: Callable[..., Any],
    image: Any,
    label: int,
    patches: Sequence[int | Sequence[int]] | None = None,
    baseline: Any = None,
    max_order: int | None = None,
) -> Tensor:
    """The interactions I(S) of Eq. 2 in one prediction, unnormalised. -> float64 [2**n].

    model: a module or a function, [B, C, H, W] -> logits. It runs in eval mode, on its own device.
    image: a tensor or an array [C, H, W], as the model takes it.
    patches: each a row-major cell of the 8×8 grid or a group of cells, by default the 12 cells
        that runs use. Bit i of S is patches[i].
    baseline: what replaces a masked patch, by default zeros.
    max_order: I(S) is computed only where |S| ≤ max_order, and is NaN elsewhere.
    """
    image = as_tensor(image)
    patches = draw_patches() if patches is None else list(patches)
    n = len(patches)
    _check_arguments(image, n, max_order)
    try:
        variables = patch_variables(patches, image.shape[1], image.shape[2])
    except ValueError as error:
        raise InputError(str(error)) from None
    baseline = baseline_like(baseline, image)
    with measurable(model) as f:
        alone = output_alone(f, image)
        _finite_log_odds(alone, int(label))  # a wrong label fails before the long part
        x = f.placed(image)
        baseline = f.placed(baseline)
        logits = all_outputs(f, x, baseline, variables, n, max_order=max_order, alone=alone)
    effects = harsanyi(_finite_log_odds(logits, int(label)))
    if max_order is not None:
        effects.masked_fill_(orders(effects) > max_order, torch.nan)
    return effects.to("cpu" if image.is_mps else image.device)


def _check_arguments(image: Tensor, n: int, max_order: int | None) -> None:
    if not 1 <= n <= MAX_VARIABLES:
        raise InputError(f"{n} patches: n is at least 1, and its limit is {MAX_VARIABLES}")
    if max_order is not None and not (isinstance(max_order, Integral) and max_order >= 1):
        raise InputError(f"max_order is a whole number from 1 up, or None, not {max_order!r}")
    if image.dim() != 3 or not image.is_floating_point():
        raise InputError(
            "the image must be floats of shape [C, H, W], as the model takes them, not "
            f"{image.dtype} {list(image.shape)}"
        )
    if max(image.shape[1:]) > MAX_SIZE:
        raise InputError(f"an image of {[*image.shape[1:]]} is over the limit, {MAX_SIZE} pixels")


def _finite_log_odds(logits: Tensor, label: int) -> Tensor:
    # In parts, the float64 copies stay in the processor's cache.
    values = torch.cat([log_odds(part, label) for part in logits.split(512)])
    if values.isinf().any():
        raise InputError(
            f"the log-odds of label {label} are not all finite: the model gives −inf to that "
            "class, or to all the others"
        )
    return values
