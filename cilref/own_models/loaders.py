"""Someone else's test data, read whole and the same way each time, and left as it was."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from cilref.config import MAX_SIZE, InputError
from cilref.interactions import GRID

_BATCH = 64  # for data that comes without a batch size
_ROUNDS = 20  # a sampler may never end, so it draws this many times the data at most
_LABEL_KEYS = {"label", "labels", "target", "targets", "y"}
_OF_EVERYTHING = (
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Whatever is drawn within, torch, NumPy and Python go on afterwards as if nothing had been."""
    python = random.getstate()
    numpy = np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def keeps_its_batches(data: Any) -> bool:
    """Does `_loader` give the batches that a loop over the data gets?"""
    loader = _loader(data)
    if loader is data:
        return True
    if not isinstance(data, torch_data.DataLoader):
        return False
    if isinstance(data.dataset, torch_data.IterableDataset) or data.batch_size == 1:
        return True
    batches = data.batch_sampler
    if type(batches) is torch_data.BatchSampler:
        return type(batches.sampler) is torch_data.SequentialSampler
    return batches is None


def labelled_batches(data: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """(inputs, labels) on the CPU. It seeds the generators, so call it under `own_randomness`."""
    torch.default_generator.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    return map(_inputs_and_labels, _loader(data))


def places(data: Any, count: int) -> Sequence[int]:
    """Where the `count` images of `labelled_batches` are in the data, or in a loader's data set."""
    loader = _loader(data)
    if loader is not data and isinstance(loader, torch_data.DataLoader):
        indices = getattr(loader.batch_sampler, "sampler", None)
        if isinstance(indices, list) and len(indices) == count:  # as `_in_order` leaves them
            return indices
    return range(count)


def _loader(data: Any) -> Iterable[Any]:
    if isinstance(data, torch_data.DataLoader):
        return _in_order(data)
    parts = data if isinstance(data, tuple | list) else ()
    if any(isinstance(part, torch_data.DataLoader | torch_data.Dataset) for part in parts):
        raise InputError(
            "the test data is one DataLoader or Dataset: join several by ConcatDataset"
        )
    if len(parts) == 2 and hasattr(parts[0], "shape"):
        x, y = map(_tensor, data)
        if len(x) != len(y):
            raise InputError(f"the test data has {len(x)} inputs and {len(y)} labels")
        return zip(x.split(_BATCH), y.split(_BATCH), strict=True)
    if parts and any(len(getattr(part, "shape", ())) == 4 for part in _parts(parts[0])):
        return parts  # batches, as list(loader) gives them
    if isinstance(data, torch_data.Dataset | list) or hasattr(data, "__getitem__"):
        return torch_data.DataLoader(data, _BATCH)
    if isinstance(data, Iterator) or not isinstance(data, Iterable):
        raise InputError(
            "the test data is read again at later steps, so it must be a DataLoader, a Dataset or "
            f"a pair of tensors, not {type(data).__name__}"
        )
    return data


def _in_order(loader: torch_data.DataLoader[Any]) -> Iterable[Any]:
    """A copy that gives each item once, and has its own sampler, generator and workers."""
    if type(loader).__iter__ is not torch_data.DataLoader.__iter__:
        return loader  # only it knows what its batches are, and where they end
    own = copy.copy(loader)
    dataset = loader.dataset
    vars(own).update(generator=None, persistent_workers=False, drop_last=False)
    if isinstance(dataset, torch_data.IterableDataset):
        return own
    sampler, batches = copy.deepcopy((loader.sampler, loader.batch_sampler), {id(dataset): dataset})
    if batches is None:  # the data set makes its own batches
        vars(own).update(sampler=sampler)
        return own
    indices = _drawn(batches, len(dataset))  # type: ignore[arg-type]
    size = getattr(batches, "batch_size", None) or _BATCH
    vars(own).update(batch_sampler=torch_data.BatchSampler(indices, size, drop_last=False))
    return own


def _drawn(batches: Any, items: int) -> list[int]:
    """The indices that a batch sampler can draw from a data set of so many items, sorted."""
    if type(batches) is torch_data.BatchSampler:
        sampler = batches.sampler
    else:
        sampler = chain.from_iterable(batches)
    if type(sampler) in _OF_EVERYTHING:
        return list(range(items))
    return sorted({int(index) for index in islice(sampler, _ROUNDS * items)})


def _inputs_and_labels(batch: Any) -> tuple[Tensor, Tensor]:
    """From (x, y), (index, x, y) or (x, y, task): the first images, and what follows them."""
    parts = _parts(batch)
    shapes = [list(part.shape) if hasattr(part, "shape") else [] for part in parts]
    at = next((i for i, shape in enumerate(shapes[:-1]) if len(shape) in (3, 4)), None)
    if at is None or shapes[at + 1] not in (shapes[at][:1], [shapes[at][0], 1]):
        found = ", ".join(str(s or type(p).__name__) for s, p in zip(shapes, parts, strict=True))
        raise InputError(
            "an item of the test data is (x, y), (index, x, y), (x, y, task) or a dict with a "
            f"'label', and has an image [C, H, W] and one label. A batch of these holds: {found}"
        )
    x, y = map(_tensor, parts[at : at + 2])
    if not x.is_floating_point():
        raise InputError(f"the images must be floats, as the model takes them, not {x.dtype}")
    if not all(GRID <= side <= MAX_SIZE for side in x.shape[-2:]):
        raise InputError(
            f"an image is [C, H, W], with sides of {GRID} to {MAX_SIZE}, not {[*x.shape[1:]]}"
        )
    wrong = y[(y < 0) | (y != y.long())]
    if wrong.numel():
        raise InputError(f"a label is a column of the logits, so it cannot be {wrong[0]:g}")
    return x.to(torch.promote_types(x.dtype, torch.float32)), y.long().flatten()


def _parts(batch: Any) -> list[Any]:
    """Of a dict: its one entry that can be images, and then its one entry that is named a label."""
    if not isinstance(batch, Mapping):
        return list(batch) if isinstance(batch, tuple | list) else [batch]
    images = [value for value in batch.values() if len(getattr(value, "shape", ())) in (3, 4)]
    labels = [value for key, value in batch.items() if key in _LABEL_KEYS]
    if len(images) != 1 or len(labels) != 1:
        raise InputError(
            f"an item of the test data has the keys {list(batch)}. It needs one entry of images, "
            f"and one of {', '.join(sorted(_LABEL_KEYS))}. Or give (x, y) pairs"
        )
    return images + labels


def _tensor(array: Any) -> Tensor:
    return array.detach().cpu() if isinstance(array, Tensor) else torch.tensor(np.array(array))
