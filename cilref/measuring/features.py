"""A frozen backbone's features, computed once and shared among runs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cilref.config import Config, RunError, digest
from cilref.data.caching import cached
from cilref.data.storage import digests
from cilref.enumeration.modes import exact_mode
from cilref.networks import Network
from cilref.samples import Data


def features_by_class(
    network: Network,
    data: Data,
    part: str,
    classes: Sequence[Tensor],
    config: Config,
    keep: bool = True,
) -> list[Tensor]:
    """What the head reads for each class's images of the "train" or "test" part. -> [N, D] each.

    A frozen backbone's features are cached a class at a time, so runs share them however their
    steps divide the classes.
    """

    def compute(images: Tensor) -> np.ndarray:
        with exact_mode(network):
            batches = data.batches(getattr(data, part), images.split(config.batch_size))
            features = torch.cat([network.features(x) for x, _ in batches])
        if not features.isfinite().all():
            raise RunError("the backbone's features are not all finite")
        return features.cpu().numpy()

    if not keep:
        return [torch.from_numpy(compute(images)).to(data.device) for images in classes]
    weights = [digests(module.state_dict()) for module in (network.trunk, network.branches)]
    same = digest([weights, config.source, config.batch_size, data.fingerprint, data.device.type])
    arrays = (
        cached(f"features/{same}/{part}-{digest(images.tolist())}", partial(compute, images))
        for images in classes
    )
    return [torch.from_numpy(array).to(data.device) for array in arrays]
