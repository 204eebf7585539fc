"""step-1.pt, step-2.pt, …: a learner's `state_dict()` after each step, tensors only.

A tensor that the step before already holds is not stored again. In its place stands an empty
tensor under the key "name=its name at the step before". So a frozen branch is stored once.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from cilref.files import Damaged, digests, read_tensors, write_tensors
from cilref.runs.store import Run


def write(run: Run, step: int, state: Mapping[str, Tensor], before: dict[str, str]) -> None:
    """`before` is the `digests` of the step before."""
    known, stored = {content: name for name, content in before.items()}, {}
    for name, content in digests(state).items():
        if content in known:
            earlier = name if before.get(name) == content else known[content]
            stored[f"{name}={earlier}"] = torch.empty(0)
        else:
            stored[name] = state[name].cpu()
    write_tensors(run.checkpoint(step), stored)


def read(run: Run) -> Iterator[dict[str, Tensor]]:
    """The whole state of each step in turn, up to the first that is missing or damaged."""
    state: dict[str, Tensor] = {}
    for step in range(1, 10**6):
        try:
            saved = read_tensors(run.checkpoint(step))
            stored = {tuple(key.split("=")): tensor for key, tensor in saved.items()}
            state = {key[0]: state[key[1]] if key[1:] else t for key, t in stored.items()}
        except (Damaged, KeyError):
            return
        yield state
