"""All 2**n forward passes of one input, exactly.

`plain_outputs` is the definition. `shared_outputs` gives the same values from far less arithmetic
(docs/performance.md).
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from cilref.config import RunError
from cilref.enumeration import sharing
from cilref.interactions import mask

_Model = Callable[[Tensor], Tensor]
_TABLE = 2**26  # elements in the largest table that covers all subsets
_halvings: Counter[torch.device] = Counter()  # how often each device has run out of memory


def plain_outputs(
    model: _Model, x: Tensor, baseline: Tensor, variables: Tensor, n: int, batch: int = 0
) -> Tensor:
    """model(x_S) for every S, by sending the masked inputs through in batches. -> [2**n, ...]."""
    variables, subsets = variables.to(x.device), torch.arange(2**n, device=x.device)

    def passes() -> Iterator[Tensor]:
        for S in subsets.split(batch or max(_batch_size(baseline) // 2, 1)):
            yield model(mask(x, baseline, variables, S))

    return _within_memory(passes, x.device)


def shared_outputs(model: _Model, x: Tensor, baseline: Tensor, variables: Tensor, n: int) -> Tensor:
    """The same, computing each distinct activation once. x may be a stack of 2, 4, 8… images."""
    return _within_memory(lambda: shared_passes(model, x, baseline, variables, n), x.device)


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
