"""All 2**n forward passes of one input, exactly.

`plain_outputs` is the definition. `shared_outputs` gives the same values from far less arithmetic
(docs/performance.md).
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from cilref.config import MAX_SIZE, MAX_VARIABLES, InputError, RunError
from cilref.enumeration import mixing, sharing
from cilref.enumeration.calling import logits_of, measurable
from cilref.interactions import harsanyi, log_odds, mask, orders, patch_variables
from cilref.splits import draw_patches

_Model = Callable[[Tensor], Tensor]
_TABLE = 2**26  # elements in the largest table that covers all subsets
_halvings: Counter[torch.device] = Counter()  # how often each device has run out of memory


def extract_interactions(
    model: Callable[..., Any],
    image: Tensor,
    label: int,
    patches: Sequence[int | Sequence[int]] | None = None,
    baseline: Tensor | float | None = None,
    max_order: int | None = None,
) -> Tensor:
    """The interactions I(S) of Eq. 2 in one prediction, unnormalised. -> float64 [2**n].

    model: a module or a function, [B, C, H, W] -> logits. It runs in eval mode, on its own device,
    and is left as it was. image, baseline: [C, H, W], as the model takes them; the baseline
    defaults to zeros. patches: each a row-major cell of the 8×8 grid or a group of cells, by
    default the 12 cells that runs use; bit i of S is patches[i].
    """
    patches = draw_patches() if patches is None else list(patches)
    if not isinstance(baseline, Tensor):
        baseline = torch.full_like(image, baseline or 0)
    if not 1 <= len(patches) <= MAX_VARIABLES:
        raise InputError(
            f"{len(patches)} patches: n is at least 1, and its limit is {MAX_VARIABLES}"
        )
    if image.dim() != 3 or baseline.shape != image.shape or not image.is_floating_point():
        raise InputError(
            "the image and the baseline must be float tensors of one shape [C, H, W], not "
            f"{image.dtype} {list(image.shape)} and {list(baseline.shape)}"
        )
    if max(image.shape[1:]) > MAX_SIZE:
        raise InputError(f"an image of {[*image.shape[1:]]} is over the limit, {MAX_SIZE} pixels")
    try:
        variables = patch_variables(patches, image.shape[1], image.shape[2])
    except ValueError as error:
        raise InputError(str(error)) from None
    with measurable(model) as f:
        alone = f(image[None])
        _log_odds(alone, int(label))  # a wrong label fails before the long part
        x, baseline = f.placed(image), f.placed(baseline)
        logits = _all_outputs(f, x, baseline, variables, len(patches), f.is_ours, alone)
    effects = harsanyi(_log_odds(logits, int(label)))
    if max_order is not None:
        effects[orders(effects) > max_order] = torch.nan
    return effects.to("cpu" if image.device.type == "mps" else image.device)


def all_outputs(
    model: Callable[..., Any],
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    ours: bool = False,
    max_order: int | None = None,
) -> Tensor:
    """model(x_S) for every S. Rows of more than `max_order` variables are NaN, but for the last."""
    return _blanked(_all_outputs(model, x, baseline, variables, n, ours), n, max_order)


def _blanked(outputs: Tensor, n: int, max_order: int | None) -> Tensor:
    if max_order is None:
        return outputs
    order = orders(outputs.new_empty(2**n)).repeat(len(outputs) >> n)
    return outputs.masked_fill(((order > max_order) & (order < n))[:, None], torch.nan)


def _all_outputs(
    model: Callable[..., Any],
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    ours: bool = False,
    alone: Tensor | None = None,
) -> Tensor:
    """model(x_S) for every S, under `measurable` or `exact_mode`. `variables` is on the CPU.

    f(x_S) means the model on x_S alone. So unless the model is `ours`, it is batched only if
    `mixing` finds that it keeps images apart, and the result must agree with `alone`, the outputs
    for x in a batch of one. They are computed here unless they are given.
    """

    def f(batch: Tensor) -> Tensor:
        return logits_of(model(batch), len(batch))

    is_image = x.dim() == 3 and variables.shape == x.shape[1:]
    batched = [shared_outputs, plain_outputs] if is_image else [plain_outputs]
    if ours:
        return batched[0](f, x, baseline, variables, n)
    alone = _checked(f(x[None].clone()) if alone is None else alone).clone()
    subsets = [2**n - 1, 2**n // 3, 0]  # three, as halves of an even batch could be whole images
    few = mask(x, baseline, variables.to(x.device), torch.tensor(subsets, device=x.device))
    try:
        together, cause = mixing.follow(f, few)
    except Exception as error:  # the last resort raises it again if it is not about the batch
        cause = f"a batch raises {type(error).__name__}"
    if not cause and _agree(together[:1], alone):
        expected = torch.cat([alone, together[1:]])
        for path in batched:
            try:
                found = path(f, x, baseline, variables, n)
            except Exception as error:
                cause = f"a large batch raises {type(error).__name__}"
            else:
                if _agree(found[subsets], expected):
                    return _checked(found)
    _repeats(f, x, alone)
    cause = cause or "its outputs change with the size of the batch"
    sharing.say_once(f"the model runs one image at a time, which is slow: {cause}")
    found = _checked(plain_outputs(f, x, baseline, variables, n, batch=1))
    _repeats(f, x, alone)
    return found


def _repeats(f: Callable[[Tensor], Tensor], x: Tensor, earlier: Tensor) -> None:
    if not _agree(f(x[None].clone()), earlier):
        raise InputError(
            "the model gives different outputs for one input, even in eval mode: it is random, "
            "keeps a state, or is being trained"
        )


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Up to rounding, both as they are and as log-probabilities, which fix all the log-odds.

    Each class has its own tolerance, so one that is masked with −1000 loosens no other's.
    """
    if found.shape != expected.shape:
        return False
    eps = torch.finfo(expected.dtype).eps
    found, expected = found.cpu().double(), expected.cpu().double()
    largest, top = expected.nan_to_num(neginf=0).abs().max(), expected.amax(dim=1).abs().max()
    log_p = found.log_softmax(dim=1), expected.log_softmax(dim=1)
    return torch.allclose(found, expected, 0, 400 * eps * float(largest)) and torch.allclose(
        *log_p, rtol=400 * eps, atol=eps * (400 + 64 * float(top))
    )


def _checked(outputs: Tensor) -> Tensor:
    """−inf is how a model rules a class out."""
    if not outputs.amax(dim=1).isfinite().all():
        raise InputError("the model's outputs are not all finite")
    return outputs


def _log_odds(logits: Tensor, label: int) -> Tensor:
    if logits.device.type == "mps":  # it has no float64
        logits = logits.cpu()
    if not (values := log_odds(_checked(logits), label)).isfinite().all():
        raise InputError(
            f"the log-odds of label {label} are not all finite: the model gives −inf to that "
            "class, or to all the others"
        )
    return values


def plain_outputs(
    model: _Model, x: Tensor, baseline: Tensor, variables: Tensor, n: int, batch: int = 0
) -> Tensor:
    """model(x_S) for every S, by sending the masked inputs through in batches. -> [2**n, ...]."""
    variables, subsets = variables.to(x.device), torch.arange(2**n, device=x.device)

    def passes() -> Iterator[Tensor]:
        for S in subsets.split(batch or max(_batch_size(baseline) // 2, 1)):
            yield model(mask(x, baseline, variables, S))

    return _within_memory(passes, x.device)


def shared_outputs(
    model: _Model,
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    max_order: int | None = None,
) -> Tensor:
    """The same, computing each distinct activation once. x may be a stack of 2, 4, 8… images."""
    found = _within_memory(lambda: shared_passes(model, x, baseline, variables, n), x.device)
    return _blanked(found, n, max_order)


def shared_passes(
    model: _Model, x: Tensor, baseline: Tensor, variables: Tensor, n: int
) -> Iterator[Tensor]:
    images, limit = x.reshape(-1, *baseline.shape), _TABLE >> _halvings[x.device]
    size = min(_batch_size(baseline), 2**n)
    return sharing.outputs(model, images, baseline, variables, n, size, limit)


def _batch_size(x: Tensor) -> int:
    """Subsets in a pass, a power of two. It moves the rounding, so free memory has no say in it."""
    size = min(2**24 // x.numel(), 128 if x.is_cpu else 1024) >> _halvings[x.device]
    return 2 ** max(size.bit_length() - 1, 0)


def _within_memory(passes: Callable[[], Iterator[Tensor]], device: torch.device) -> Tensor:
    """When memory runs out, batches and tables are halved, for this input and for later ones."""
    before = _halvings[device]
    while _halvings[device] <= 10:
        with suppress(torch.OutOfMemoryError):
            return torch.cat(list(passes()))
        _halvings[device] += 1
        sharing.say_once(f"{device} ran out of memory while enumerating, so batches are halved")
    _halvings[device] = before
    raise RunError(f"{device} is out of memory even for one masked input: free some, and repeat")
