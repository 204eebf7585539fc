"""Whether a model's answer for an image depends on the other images in its batch.

BatchNorm without running statistics does that, and so does L2P's vote for its prompts. Such a model
has an accuracy only on given batches.
"""

from collections.abc import Callable

import torch
from torch import Tensor

SAMPLE = 16  # images that are enough to tell
CAUSE = (
    "gives an image other outputs in another batch, as BatchNorm without running statistics does, "
    "so its accuracy depends on the batches"
)


def depends_on_batch(f: Callable[[Tensor], Tensor], images: Tensor) -> bool:
    """Do these images get other logits together than apart?"""
    together = _logits(f, images)
    # Each image goes with a copy of itself, since BatchNorm may refuse a batch of one.
    apart = [_logits(f, torch.stack([image, image]))[0] for image in images]
    if _close(torch.stack(apart), together):
        return False
    return _close(_logits(f, images), together)  # if not, the model is random: another fault


def _logits(f: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """The model may change its input, and may reuse the memory of its output."""
    return f(batch.clone(memory_format=torch.contiguous_format)).to("cpu", copy=True)


def _close(found: Tensor, expected: Tensor) -> bool:
    """Do they give the same log-probabilities, up to rounding?"""
    top = expected.amax(dim=1).nan_to_num(0, 0, 0).abs().max()
    log_p = found.log_softmax(dim=1), expected.log_softmax(dim=1)
    return torch.allclose(*log_p, rtol=1e-3, atol=1e-3 * float(1 + top), equal_nan=True)
