"""How fast a backbone is on a device, timed on noise, for the estimates of a dry run."""

import math
import timeit
from collections.abc import Callable
from functools import cache, partial

import torch

from cilref.config import BACKBONES
from cilref.enumeration.extracting import extract_interactions
from cilref.experiments import building
from cilref.networks import move, resnet
from cilref.splits import draw_patches

_CLIP = 1 + 8 * 196, 768  # the shape of one of AVE's inputs


@cache
def seconds_an_image(backbone: str, size: int, batch: int, device: torch.device) -> float:
    """To train on one image, in a batch of this size."""
    shape = _CLIP if backbone == "audiovisual" else (3, size, size)
    if device.type == "cpu":  # it is as fast on a small batch, which is sooner timed
        batch = min(batch, max(2**17 // math.prod(shape), 2))
    module, _ = resnet(backbone, size) if backbone in BACKBONES else building.stand_in(backbone)
    move(module, device)
    x = torch.randn(batch, *shape, device=device)
    return _timed(lambda: module(x).sum().backward(), device) / batch


@cache
def seconds_a_probe(backbone: str, size: int, n: int, device: torch.device) -> float:
    """To enumerate one image. Where that takes long, fewer patches stand for all n."""
    module, _ = resnet(backbone, size)
    move(module, device)
    x = torch.randn(3, size, size, device=device)
    for few in reversed(range(n, 0, -2)):
        seconds = _timed(partial(extract_interactions, module, x, 0, draw_patches(few)), device)
        if seconds > 0.5:
            break
    return seconds * 2 ** (n - few)


def _timed(work: Callable[[], object], device: torch.device) -> float:
    """The quicker of two calls, since the first one warms up."""
    return min(timeit.repeat(work, number=1, repeat=2, timer=partial(_clock, device)))


def _clock(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return timeit.default_timer()
