"""Activation sharing: run an unmodified model on a tensor that stands for many masked inputs.

That tensor is a `Shared`. It looks like a batch [B, C, H, W], and holds a table with each distinct
activation once (`layouts`). An operation that has a rule acts on the table (`rules`). Any other
turns it into the ordinary batch, and the model goes on densely from there.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cilref.enumeration import layouts, rules, tables
from cilref.enumeration.passes import Pass, TooManySubsets
from cilref.enumeration.shared_tensor import Shared, dense, is_shared, wrap

_POOLED_BATCH = 4096  # subsets that the head takes at once
_FEWEST = 1024  # a few scattered subsets, run densely, cost about as much as this many


def outputs(
    model: Callable[[Tensor], Tensor],
    x: Tensor,
    baseline: Tensor,
    variables: Tensor,
    n: int,
    subsets: Tensor,
    size: int,
    limit: int,
) -> Iterator[Tensor]:
    """model(x_S) for each of `subsets`, a batch at a time. `size` and `limit` are those of `Pass`.

    x, baseline: [C, H, W]; variables: [H, W], on the CPU.
    """
    tables.keep_freed_memory()
    subsets = subsets.to(x.device)
    total = 2**n
    if total > len(subsets) > total // 2:  # consecutive subsets share more, so all cost no more
        every = outputs(model, x, baseline, variables, n, torch.arange(total), size, limit)
        yield torch.cat(list(every))[subsets]
        return
    layout = layouts.of_input(variables)
    inputs = partial(tables.tabulate, x, baseline, variables.to(x.device), layout)
    filled, size = _in_whole_batches(subsets, size)
    run = Pass(
        subsets=filled,
        needed=min(max(len(filled), _FEWEST), total),
        consecutive=len(subsets) == total,
        limit=limit,
        size=size,
        hollow=x.new_full((), torch.nan),
        apply_rule=rules.apply,
    )
    done = 0
    batch = _POOLED_BATCH
    while done < len(subsets):
        run.subsets = filled[done : done + batch]
        try:
            logits = model(wrap(run.table(layout, len(x), True, inputs), run, like=x[None]))
        except TooManySubsets:
            batch = size
        else:
            yield _values(logits)[: len(subsets) - done]
            done += batch
        run.start_again()


def kept_apart(logits: Tensor) -> bool:
    """Did these come from rules alone? Then no image of the batch has affected another."""
    return is_shared(logits) and logits.run.all_ruled and logits.dim() == 2


def _values(logits: Tensor) -> Tensor:
    if isinstance(logits, Shared) and kept_apart(logits):
        return logits.table().rows
    return dense(logits)


def _in_whole_batches(subsets: Tensor, size: int) -> tuple[Tensor, int]:
    """The subsets with the last batch filled up, and a batch size at which that wastes little."""
    while -len(subsets) % size > max(len(subsets) // 8, 8):
        size //= 2
    return F.pad(subsets, (0, -len(subsets) % size)), size
