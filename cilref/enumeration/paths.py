"""All 2**n forward passes of one input, exactly.

`plain_outputs` is the definition. `shared_outputs` gives the same values from far less arithmetic
(docs/performance.md).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cilref.enumeration import sharing
from cilref.interactions import mask

_Model = Callable[[Tensor], Tensor]


def plain_outputs(
    model: _Model, x: Tensor, baseline: Tensor, variables: Tensor, n: int, batch: int = 0
) -> Tensor:
    """model(x_S) for every S, by sending the masked inputs through in batches. -> [2**n, ...]."""
    variables, subsets = variables.to(x.device), torch.arange(2**n, device=x.device)
    batches = subsets.split(batch or max(_batch_size(x) // 2, 1))
    return torch.cat([model(mask(x, baseline, variables, S)) for S in batches])


def shared_outputs(model: _Model, x: Tensor, baseline: Tensor, variables: Tensor, n: int) -> Tensor:
    """The same, computing each distinct activation once."""
    return torch.cat(list(sharing.outputs(model, x, baseline, variables, n, _batch_size(x))))


def _batch_size(x: Tensor) -> int:
    """Subsets in a pass, a power of two: sized for the cache on a CPU, for free memory on a GPU."""
    if x.is_cuda:
        free = torch.cuda.mem_get_info(x.device)[0] + torch.cuda.memory_reserved(x.device)
        room = (free - torch.cuda.memory_allocated(x.device)) // (512 * x.element_size())
        size = min(room // x.numel(), 4096)
    else:
        size = min(2**24 // x.numel(), 128)
    return 2 ** max(size.bit_length() - 1, 1)
