"""Sending masked inputs through a model, in batches that fit in memory. Nothing is checked here.

`plain_outputs` runs the definition, `interactions.masked_outputs`. `shared_outputs` gives the same
values from far less arithmetic (docs/performance.md).
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

from cilref.config import RunError
from cilref.enumeration import sharing
from cilref.enumeration.failures import is_out_of_memory
from cilref.enumeration.notices import say_once
from cilref.interactions import masked_outputs, orders

Model = Callable[[Tensor], Tensor]
_LARGEST_TABLE = 2**26  # elements, of a table that covers all subsets
_LARGEST_BATCH = 2**24  # elements
_MOST_HALVINGS = 10
_halvings: Counter[torch.device] = Counter()  # how often each device has run out of memory


def plain_outputs(
    model: Model,
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    max_order: int | None = None,
    batch: int = 0,
) -> Tensor:
    """model(x_S) for every S, by sending the masked inputs through in batches. -> [2**n, C]."""
    variables = variables.to(x.device)
    subsets = subsets_up_to(n, max_order).to(x.device)

    def passes() -> Iterator[Tensor]:
        size = batch or max(_batch_size(baseline) // 2, 1)
        yield masked_outputs(model, x, baseline, variables, subsets, size)

    return _by_subset(_within_memory(passes, x.device), subsets, 2**n)


def shared_outputs(
    model: Model,
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    max_order: int | None = None,
) -> Tensor:
    """The same, computing each distinct activation once."""
    subsets = subsets_up_to(n, max_order)

    def passes() -> Iterator[Tensor]:
        size = min(_batch_size(baseline), 2**n)
        limit = _LARGEST_TABLE >> _halvings[x.device]
        return sharing.outputs(model, x, baseline, variables, n, subsets, size, limit)

    return _by_subset(_within_memory(passes, x.device), subsets, 2**n)


def output_alone(model: Model, x: Tensor) -> Tensor:
    """From a batch that holds only x. The model may overwrite its input and reuse its output."""
    return _within_memory(lambda: [model(x[None].clone()).clone()], x.device)


def outputs_together(model: Model, images: Tensor) -> Tensor:
    """From batches of the size that enumeration uses."""
    return _within_memory(lambda: map(model, images.split(_batch_size(images[0]))), images.device)


@cache
def subsets_up_to(n: int, max_order: int | None) -> Tensor:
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
    most = 128 if x.is_cpu else 1024
    size = min(_LARGEST_BATCH // x.numel(), most) >> _halvings[x.device]
    return 2 ** max(size.bit_length() - 1, 0)


def _within_memory(passes: Callable[[], Iterable[Tensor]], device: torch.device) -> Tensor:
    """When memory runs out, batches and tables are halved, for this input and for later ones."""
    before = _halvings[device]
    while _halvings[device] <= _MOST_HALVINGS:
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
