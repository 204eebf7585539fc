"""The model's outputs on the masked copies of one input, by the fastest path that is exact.

`plain_outputs` runs the definition, `interactions.masked_outputs`. `shared_outputs` gives the same
values from far less arithmetic (docs/performance.md). `all_outputs` chooses between them for
anyone's model.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from cilref.config import MAX_SIZE, MAX_VARIABLES, InputError, RunError
from cilref.enumeration import sharing
from cilref.enumeration.calling import (
    as_tensor,
    baseline_like,
    cpu_by_default,
    logits_of,
    measurable,
    say_once,
)
from cilref.enumeration.failures import is_out_of_memory
from cilref.interactions import harsanyi, log_odds, mask, masked_outputs, orders, patch_variables
from cilref.splits import draw_patches

_Model = Callable[[Tensor], Tensor]
_TABLE = 2**26  # elements in the largest table that covers all subsets
_halvings: Counter[torch.device] = Counter()  # how often each device has run out of memory
_ROUNDING = 32  # how many times the error of one image's pass a batch may differ from it
_INTO_PYTHON = "item tolist numpy equal allclose __bool__ __int__ __float__ __index__".split()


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
    image, patches = as_tensor(image), draw_patches() if patches is None else list(patches)
    if not 1 <= (n := len(patches)) <= MAX_VARIABLES:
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
    try:
        variables = patch_variables(patches, image.shape[1], image.shape[2])
    except ValueError as error:
        raise InputError(str(error)) from None
    baseline = baseline_like(baseline, image)
    with measurable(model) as f:
        alone = _alone(f, image)
        _log_odds(alone, int(label))  # a wrong label fails before the long part
        x, baseline = f.placed(image), f.placed(baseline)
        logits = all_outputs(f, x, baseline, variables, n, max_order=max_order, alone=alone)
    effects = harsanyi(_log_odds(logits, int(label)))
    if max_order is not None:
        effects.masked_fill_(orders(effects) > max_order, torch.nan)
    return effects.to("cpu" if image.is_mps else image.device)


def all_outputs(
    model: Callable[..., Any],
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    ours: bool = False,
    max_order: int | None = None,
    alone: Tensor | None = None,
) -> Tensor:
    """model(x_S) for every S, under `measurable` or `exact_mode`. -> [2**n, C].

    f(x_S) means the model on x_S alone. So unless the model is `ours`, it is batched only if it
    keeps the images of a batch apart, and the result must agree with passes of one image. `alone`
    is that pass for x, if the caller has made it. `variables` is on the CPU. The rows of more than
    `max_order` variables are NaN, except for that of x itself.
    """

    def f(batch: Tensor) -> Tensor:
        return logits_of(model(batch), len(batch))

    def tested(batch: Tensor) -> Tensor:
        logits = f(batch)
        if len(expected) == 1 and not sharing.kept_apart(logits):
            expected.update(_test_batching(f, x, baseline, variables, n))
        return logits

    is_image = x.dim() == 3 and variables.shape == x.shape[1:]
    batched = [shared_outputs, plain_outputs] if is_image else [plain_outputs]
    if ours:
        return batched[0](f, x, baseline, variables, n, max_order)
    alone = _checked(_alone(f, x) if alone is None else alone)
    expected, cause = {2**n - 1: alone}, "its outputs change with the size of the batch"
    for path in batched:
        try:
            found = path(tested, x, baseline, variables, n, max_order)
        except _ImagesMix:
            cause = "the images of a batch affect each other"
            break
        except Exception as error:  # the last resort raises it again if it is not about the batch
            cause = f"a batch raises {type(error).__name__}"
        else:
            if _confirmed(f, found, expected, x, baseline, variables):
                return _checked(found, _subsets(n, max_order))
    _check_repeats(f, x, alone)
    say_once(f"the result is exact, but the model runs one image at a time, which is slow: {cause}")
    found = plain_outputs(f, x, baseline, variables, n, max_order, batch=1)
    _check_repeats(f, x, alone)
    return _checked(found, _subsets(n, max_order))


def plain_outputs(
    model: _Model,
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    max_order: int | None = None,
    batch: int = 0,
) -> Tensor:
    """model(x_S) for every S, by sending the masked inputs through in batches. -> [2**n, C]."""
    variables = variables.to(x.device)
    subsets = _subsets(n, max_order).to(x.device)

    def passes() -> Iterator[Tensor]:
        size = batch or max(_batch_size(baseline) // 2, 1)
        yield masked_outputs(model, x, baseline, variables, subsets, size)

    return _by_subset(_within_memory(passes, x.device), subsets, 2**n)


def shared_outputs(
    model: _Model,
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    max_order: int | None = None,
) -> Tensor:
    """The same, computing each distinct activation once."""
    subsets = _subsets(n, max_order)

    def passes() -> Iterator[Tensor]:
        size, limit = min(_batch_size(baseline), 2**n), _TABLE >> _halvings[x.device]
        return sharing.outputs(model, x, baseline, variables, n, subsets, size, limit)

    return _by_subset(_within_memory(passes, x.device), subsets, 2**n)


class _ImagesMix(Exception):
    """The outputs for an image depend on the other images in its batch."""


class _Watched(Tensor):
    """A batch, and all that is computed from it. It notes when its values steer the model.

    A branch or a choice of rows applies to the whole batch, whichever image decided it.
    """

    has_steered = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__getitem__":
            rows = args[1][0] if isinstance(args[1], tuple) else args[1]
            cls.has_steered |= isinstance(args[0], cls) and isinstance(rows, cls)
        cls.has_steered |= name in _INTO_PYTHON
        return super().__torch_function__(func, types, args, kwargs)


def _test_batching(
    f: _Model, x: Tensor, baseline: Tensor, variables: Tensor, n: int
) -> dict[int, Tensor]:
    """Raises `_ImagesMix` unless very unlike images get the same outputs together as alone.

    Masked copies of x are too alike to show a vote over the batch, such as L2P's for its prompts.
    Two of them take part all the same, and their outputs are returned by subset.
    """
    subsets = [0, 2 ** (n // 2)]
    masked = mask(x, baseline, variables.to(x.device), torch.tensor(subsets, device=x.device))
    # A flat colour, a colour under noise and pure noise, and their negatives, in the range of x.
    random, channels = torch.Generator().manual_seed(0), [len(x), *[1] * (x.dim() - 1)]
    shades = [
        torch.rand(channels, generator=random)
        .round()
        .lerp(torch.rand(x.shape, generator=random), share)
        for share in (0.1, 0.4, 1)
    ]
    shade, (low, high) = torch.stack(shades).to(x), torch.stack([x, baseline]).aminmax()
    images = torch.cat([masked, low.lerp(high, shade), high.lerp(low, shade)])
    # Two images far outside that range magnify any leak. Their own outputs are not compared.
    glaring = 1000 * (images[2:3] - images[5:6])
    batch = torch.cat([glaring, images, -glaring])
    _Watched.has_steered = False
    together = _together(f, batch.as_subclass(_Watched)).as_subclass(Tensor)
    alone = [_alone(f, image) for image in images]
    if _Watched.has_steered:
        raise _ImagesMix
    if not _agree(together[1:-1], torch.cat(alone), x, slack=4) and _mixes_in_float64(f, batch):
        raise _ImagesMix
    return dict(zip(subsets, alone, strict=False))


def _mixes_in_float64(f: _Model, batch: Tensor) -> bool:
    """Some networks, such as an untrained EfficientNet, magnify rounding until it looks like
    mixing. In float64 the rounding goes, and mixing stays.
    """
    try:
        with measurable(f, float64=True) as wide:
            alone = torch.cat([_alone(wide, image) for image in batch[1:-1]])
            return not _agree(_together(wide, batch)[1:-1], alone, batch)
    except Exception:  # it cannot run in float64, so the doubt stands
        return True


def _confirmed(
    f: _Model,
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
    _check_repeats(f, x, alone[:1])  # or what is random would pass for rounding
    images = mask(x, baseline, variables.to(x.device), torch.tensor([*expected], device=x.device))
    try:
        with measurable(f, float64=True) as wide:
            exact = torch.cat([_alone(wide, image) for image in images])
    except Exception:  # it cannot run in float64, so the doubt stands
        return False
    # A class that the model rules out with a constant, such as −1e30, has no rounding to go by.
    rounding = (alone - exact).where(batched != alone, 0).abs().max()
    return bool((batched - alone).where(batched != alone, 0).abs().max() <= _ROUNDING * rounding)


def _together(f: _Model, batch: Tensor) -> Tensor:
    return _within_memory(lambda: map(f, batch.split(_batch_size(batch[0]))), batch.device)


def _alone(f: _Model, x: Tensor) -> Tensor:
    return _within_memory(lambda: [f(x[None].clone()).clone()], x.device)


def _check_repeats(f: _Model, x: Tensor, earlier: Tensor) -> None:
    if not _agree(_alone(f, x), earlier, x):
        raise InputError(
            "the model gives different outputs for one input, even in eval mode: it is random, "
            "keeps a state, or is being trained"
        )


def _agree(found: Tensor, expected: Tensor, x: Tensor, slack: int = 1) -> bool:
    """Up to rounding, both as they are and as log-probabilities, which fix all the log-odds.

    Each class has its own tolerance, so one that is masked with −1000 loosens no other's.
    """
    if found.shape != expected.shape:
        return False
    # A head in float64, such as DS-AL's, still has the rounding of the layers before it.
    eps = slack * max(torch.finfo(x.dtype).eps, torch.finfo(expected.dtype).eps)
    found, expected = found.cpu().double(), expected.cpu().double()
    finite = expected.nan_to_num(0, 0, 0)
    largest, top = finite.abs().max(), expected.amax(dim=1).nan_to_num(0, 0, 0).abs().max()
    largest += torch.finfo(x.dtype).tiny / eps  # numbers that underflow have no digits to compare
    log_p = found.log_softmax(dim=1), expected.log_softmax(dim=1)
    return torch.allclose(found, expected, 0, 400 * eps * float(largest), True) and torch.allclose(
        *log_p, rtol=400 * eps, atol=eps * (400 + 64 * float(top)), equal_nan=True
    )


def _checked(outputs: Tensor, rows: Any = 0) -> Tensor:
    """−inf is how a model rules a class out."""
    if not outputs.amax(dim=1).cpu()[rows].isfinite().all():
        raise InputError("the model's outputs are not all finite")
    return outputs


def _log_odds(logits: Tensor, label: int) -> Tensor:
    if (values := log_odds(logits, label)).isinf().any():
        raise InputError(
            f"the log-odds of label {label} are not all finite: the model gives −inf to that "
            "class, or to all the others"
        )
    return values


@cache
def _subsets(n: int, max_order: int | None) -> Tensor:
    """Those of up to `max_order` variables, and the whole input, which the normaliser needs."""
    order = orders(torch.empty(2**n, device="cpu"))
    return ((order <= (max_order or n)) | (order == n)).nonzero()[:, 0]


def _by_subset(rows: Tensor, subsets: Tensor, total: int) -> Tensor:
    """Each row in its subset's place among `total`, and NaN in the other places."""
    if len(rows) == total:
        return rows
    every = rows.new_full((total, *rows.shape[1:]), torch.nan)
    return every.index_copy_(0, subsets.to(rows.device), rows)


def _batch_size(x: Tensor) -> int:
    """Subsets in a pass, a power of two. It moves the rounding, so free memory has no say in it."""
    size = min(2**24 // x.numel(), 128 if x.is_cpu else 1024) >> _halvings[x.device]
    return 2 ** max(size.bit_length() - 1, 0)


def _within_memory(passes: Callable[[], Iterable[Tensor]], device: torch.device) -> Tensor:
    """When memory runs out, batches and tables are halved, for this input and for later ones."""
    before = _halvings[device]
    while _halvings[device] <= 10:
        try:
            parts = list(passes())
            return parts[0] if len(parts) == 1 else torch.cat(parts)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        _halvings[device] += 1
        say_once(f"{device} ran out of memory while enumerating, so batches are halved")
    _halvings[device] = before
    raise RunError(f"{device} is out of memory even for one masked input: free some, and repeat")
