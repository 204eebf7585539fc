"""step-1.pt, step-2.pt, …: a learner's `state_dict()` after each step, tensors only.

A tensor that the step before already holds is not stored again. In its place stands an empty
tensor under the key "name=its name at the step before". So a frozen branch is stored once.
"""

import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cilref.config import digest
from cilref.files import replacing
from cilref.runs.store import Run


class Damaged(Exception):
    """A file is missing, cut short, or holds more than tensors. One that can't be read is not."""


def write(run: Run, step: int, state: Mapping[str, Tensor], before: dict[str, str]) -> None:
    """`before` is the `digests` of the step before."""
    known, stored = {content: name for name, content in before.items()}, {}
    for name, content in digests(state).items():
        if content in known:
            stored[f"{name}={name if before.get(name) == content else known[content]}"] = (
                torch.empty(0)
            )
        else:
            stored[name] = state[name].cpu()
    save(run.checkpoint(step), stored)


def read(run: Run) -> Iterator[dict[str, Tensor]]:
    """The whole state of each step in turn, up to the first that is missing or damaged."""
    state: dict[str, Tensor] = {}
    for step in range(1, 10**6):
        try:
            stored = {tuple(key.split("=")): t for key, t in load(run.checkpoint(step)).items()}
            state = {key[0]: state[key[1]] if key[1:] else t for key, t in stored.items()}
        except (Damaged, KeyError):
            return
        yield state


def digests(state: Mapping[str, Tensor]) -> dict[str, str]:
    def content(tensor: Tensor) -> str:
        raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return digest([str(tensor.dtype), tensor.shape, hashlib.sha256(raw.data).hexdigest()])

    return {name: content(tensor) for name, tensor in state.items()}


def save(path: Path, value: Any) -> None:
    buffer = io.BytesIO()  # torch.save would hide a full disk behind an error of its own
    torch.save(value, buffer)
    with replacing(path) as stream:
        stream.write(buffer.getbuffer())


def load(path: Path) -> Any:
    try:
        return torch.load(io.BytesIO(path.read_bytes()), map_location="cpu", weights_only=True)
    except (FileNotFoundError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError) as error:
        if "memory" in str(error):
            raise
        raise Damaged(path) from error
