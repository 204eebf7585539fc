"""What a user passes and what a model returns, as the tensors that enumeration needs."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilref.config import InputError
from cilref.enumeration.notices import say_once


def as_tensor(x: Any) -> Tensor:
    """A tensor as it is, or a copy of an array, a list or a number."""
    return x if isinstance(x, Tensor) else torch.from_numpy(np.array(x))


def baseline_like(baseline: Any, image: Tensor) -> Tensor:
    """In the image's shape: zeros for None, a value for each channel, or whatever broadcasts."""
    given = as_tensor(0 if baseline is None else baseline)
    values = given.reshape(-1, 1, 1) if given.shape == image.shape[:1] else given
    try:
        return values.to(image.dtype).expand(1, *image.shape)[0].contiguous()
    except RuntimeError:
        raise InputError(
            f"a baseline of shape {list(given.shape)} does not fit images of {list(image.shape)}: "
            "give a number, one for each channel, or an image"
        ) from None


def logits_of(output: Any, images: int | None = None) -> Tensor:
    """The logits [B, C] in a model's output for B `images`. A list of heads is joined."""
    found = _candidates(output, images)
    if len(found) != 1:
        picking = ".flatten(1)" if isinstance(output, Tensor) else "[0]"
        raise InputError(
            "the model must return logits [B, C], a dict with 'logits', a list of heads, or a "
            f"tuple in which only one part can be the logits, not {_described(output)}. Pick them "
            f"with a wrapper such as `lambda x: model(x){picking}`"
        )
    return found[0]


def _candidates(output: Any, images: int | None) -> list[Tensor]:
    """The parts of an output that could be the logits."""
    if isinstance(output, Tensor):
        if output.dim() == 1 and len(output) > 1:  # one image, after `.squeeze()`
            output = output[None]
        fits = output.dim() == 2 and images in (None, len(output))
        return [output] if fits and output.is_floating_point() else []
    if isinstance(output, Mapping):
        return _candidates(output.get("logits"), images)
    if hasattr(output, "logits"):
        return _candidates(output.logits, images)
    if isinstance(output, list):
        return _joined_heads([_candidates(part, images) for part in output])
    if isinstance(output, tuple):
        return [found for part in output for found in _candidates(part, images)]
    return []


def _joined_heads(parts: list[list[Tensor]]) -> list[Tensor]:
    """The one candidate of a list, if each of its parts is a head for the same images."""
    heads = list(chain(*parts))
    if not heads or not all(len(part) == 1 and len(part[0]) == len(heads[0]) for part in parts):
        return []
    if len(heads) > 1:
        widths = " + ".join(str(head.shape[1]) for head in heads)
        say_once(f"the model returns a list, which is joined as heads of {widths} classes")
    return [torch.cat(heads, dim=1)]


def _described(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"{output.dtype} {list(output.shape)}"
    if isinstance(output, list | tuple):
        return f"a {type(output).__name__} of ({', '.join(map(_described, output))})"
    if isinstance(output, Mapping):
        return f"a dict of {list(output)}"
    return type(output).__name__
