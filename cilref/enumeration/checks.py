"""Does a model give an image the same outputs in a batch as alone, and each time that it runs?"""

from typing import Any

import torch
from torch import Tensor

from cilref.config import InputError
from cilref.enumeration.batches import Model, output_alone, outputs_together
from cilref.enumeration.calling import measurable
from cilref.interactions import mask

_ROUNDING = 32  # how many times the error of one image's pass a batch may differ from it
_INTO_PYTHON = "item tolist numpy equal allclose __bool__ __int__ __float__ __index__".split()


class ImagesMix(Exception):
    """The outputs for an image depend on the other images in its batch."""


def refuse_unless_finite(outputs: Tensor, rows: Any = 0) -> None:
    """Only a row's largest output must be finite, since −inf is how a model rules a class out."""
    if not outputs.amax(dim=1).cpu()[rows].isfinite().all():
        raise InputError("the model's outputs are not all finite")


def refuse_unless_repeated(f: Model, x: Tensor, earlier: Tensor) -> None:
    if not _agree(output_alone(f, x), earlier, x):
        raise InputError(
            "the model gives different outputs for one input, even in eval mode: it is random, "
            "keeps a state, or is being trained"
        )


def try_unlike_images(
    f: Model, x: Tensor, baseline: Tensor, variables: Tensor, n: int
) -> dict[int, Tensor]:
    """Raises `ImagesMix` unless very unlike images get the same outputs together as alone.

    Masked copies of x are too alike to show a vote over the batch, such as L2P's for its prompts.
    Two of them take part all the same, and their outputs are returned by subset.
    """
    subsets = [0, 2 ** (n // 2)]
    images = torch.cat([_masked(x, baseline, variables, subsets), *_unlike_images(x, baseline)])
    # Two images far outside the range of x magnify any leak. Their own outputs are not compared.
    glaring = 1000 * (images[2:3] - images[5:6])
    batch = torch.cat([glaring, images, -glaring])
    _Watched.has_steered = False
    together = outputs_together(f, batch.as_subclass(_Watched)).as_subclass(Tensor)
    alone = [output_alone(f, image) for image in images]
    if _Watched.has_steered:
        raise ImagesMix
    if not _agree(together[1:-1], torch.cat(alone), x, slack=4) and _mixes_in_float64(f, batch):
        raise ImagesMix
    return dict(zip(subsets, alone, strict=False))


def matches_single_passes(
    f: Model,
    found: Tensor,
    expected: dict[int, Tensor],
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
) -> bool:
    """Do these outputs of all subsets agree with the passes of one image, up to their rounding?"""
    batched = torch.stack([found[S] for S in expected])
    alone = torch.cat([*expected.values()])
    if _agree(batched, alone, x):
        return True
    if batched.shape != alone.shape or not batched.isnan().equal(alone.isnan()):
        return False
    refuse_unless_repeated(f, x, alone[:1])  # or what is random would pass for rounding
    images = _masked(x, baseline, variables, list(expected))
    try:
        with measurable(f, float64=True) as wide:
            exact = torch.cat([output_alone(wide, image) for image in images])
    except Exception:  # it cannot run in float64, so the doubt stands
        return False
    # A class that the model rules out with a constant, such as −1e30, has no rounding to go by.
    differs = batched != alone
    rounding = (alone - exact).where(differs, 0).abs().max()
    gap = (batched - alone).where(differs, 0).abs().max()
    return bool(gap <= _ROUNDING * rounding)


class _Watched(Tensor):
    """A batch, and all that is computed from it. It notes when its values steer the model.

    A branch or a choice of rows applies to the whole batch, whichever image decided it.
    """

    has_steered = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _INTO_PYTHON:
            cls.has_steered = True
        elif name == "__getitem__":
            tensor, index = args
            rows = index[0] if isinstance(index, tuple) else index
            if isinstance(tensor, cls) and isinstance(rows, cls):
                cls.has_steered = True
        return super().__torch_function__(func, types, args, kwargs)


def _masked(x: Tensor, baseline: Tensor, variables: Tensor, subsets: list[int]) -> Tensor:
    return mask(x, baseline, variables.to(x.device), torch.tensor(subsets, device=x.device))


def _unlike_images(x: Tensor, baseline: Tensor) -> tuple[Tensor, Tensor]:
    """A flat colour, a noisy colour and pure noise, in the range of x, and their negatives."""
    random = torch.Generator().manual_seed(0)
    per_channel = [len(x), *[1] * (x.dim() - 1)]
    mixtures = []
    for share in (0.1, 0.4, 1):
        colour = torch.rand(per_channel, generator=random).round()
        noise = torch.rand(x.shape, generator=random)
        mixtures.append(colour.lerp(noise, share))
    shades = torch.stack(mixtures).to(x)
    low, high = torch.stack([x, baseline]).aminmax()
    return low.lerp(high, shades), high.lerp(low, shades)


def _mixes_in_float64(f: Model, batch: Tensor) -> bool:
    """Some networks, such as an untrained EfficientNet, magnify rounding until it looks like
    mixing. In float64 the rounding goes, and mixing stays.
    """
    try:
        with measurable(f, float64=True) as wide:
            alone = torch.cat([output_alone(wide, image) for image in batch[1:-1]])
            return not _agree(outputs_together(wide, batch)[1:-1], alone, batch)
    except Exception:  # it cannot run in float64, so the doubt stands
        return True


def _agree(found: Tensor, expected: Tensor, x: Tensor, slack: int = 1) -> bool:
    """Up to rounding, both as they are and as log-probabilities, which fix all the log-odds.

    Each class has its own tolerance, so one that is masked with −1000 loosens no other's.
    """
    if found.shape != expected.shape:
        return False
    # A head in float64, such as DS-AL's, still has the rounding of the layers before it.
    eps = slack * max(torch.finfo(x.dtype).eps, torch.finfo(expected.dtype).eps)
    found = found.cpu().double()
    expected = expected.cpu().double()
    underflow = torch.finfo(x.dtype).tiny / eps  # smaller numbers have no digits to compare
    scale = _largest_finite(expected) + underflow
    if not torch.allclose(found, expected, rtol=0, atol=400 * eps * scale, equal_nan=True):
        return False
    top = _largest_finite(expected.amax(dim=1))
    log_p = found.log_softmax(dim=1), expected.log_softmax(dim=1)
    return torch.allclose(*log_p, rtol=400 * eps, atol=eps * (400 + 64 * top), equal_nan=True)


def _largest_finite(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max())
