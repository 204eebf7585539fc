"""The accuracy of a head that is fitted anew on the features of someone else's model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref import evaluation
from cilref.config import InputError
from cilref.enumeration.calling import measurable
from cilref.own_models.loaders import labelled_batches
from cilref.own_models.tracked_images import DataPass, TrackedStep

_WANTED = "features must be a module or a function from a batch of inputs to floats [B, D]"


def refitted_accuracies(
    features: Callable[..., Any],
    steps: Sequence[TrackedStep],
    passes: Sequence[DataPass],
    device: torch.device,
) -> list[float]:
    """On each step's test images, which are in the data of its pass. `device` is the model's."""
    if not callable(features):
        raise InputError(f"{_WANTED}, not {type(features).__name__}")

    def padded(batch: Tensor) -> Tensor:
        """The last column keeps a sigmoid's features from being refused as probabilities."""
        return F.pad(_as_rows(features(batch), len(batch)), (0, 1), value=-1)

    accuracies = []
    read = None
    with measurable(padded) as f:
        for step, found in zip(steps, passes, strict=True):
            if found is not read:
                read = found
                rows, labels = _of_data(f, found.data, device)
            own = torch.isin(labels, torch.tensor(step.labels))
            accuracies.append(evaluation.refitted_accuracy(rows[own, :-1], labels[own]))
    return accuracies


def _of_data(f: Callable[..., Tensor], data: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The features of every image, and its label."""
    rows = []
    labels = []
    for x, y in labelled_batches(data):
        rows.append(f(x.to(device, copy=True)).to("cpu", copy=True))
        labels.append(y.clone())
        if not rows[-1].isfinite().all():
            raise InputError("the features of the test data are not all finite")
    return torch.cat(rows), torch.cat(labels)


def _as_rows(output: Any, images: int) -> Tensor:
    """A pooled map, [B, D, 1, 1], is as good as [B, D]. So is [D], after `.squeeze()` on one."""
    if not isinstance(output, Tensor):
        raise InputError(
            f"{_WANTED}, but it returns a {type(output).__name__}. Pick them with a wrapper such "
            "as `lambda x: backbone(x)['features']`"
        )
    if images == 1 and output.dim() == 1:
        output = output[None]
    is_rows = output.dim() >= 2 and len(output) == images and output.shape[2:].numel() == 1
    if not (is_rows and output.is_floating_point()):
        raise InputError(
            f"{_WANTED}, but for {images} images it returns {output.dtype} {list(output.shape)}. "
            "Pool or flatten them with a wrapper such as `lambda x: backbone(x).mean(dim=(2, 3))`"
        )
    return output.flatten(1)
