"""Someone else's test data, read whole and the same way each time, and left as it was."""

import copy
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, compress, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from cilref.config import MAX_SIZE, InputError, Probing, digest
from cilref.interactions import GRID, patch_variables
from cilref.measuring.images import Probe
from cilref.measuring.probes import Probes
from cilref.own_models import batches as batching
from cilref.samples import draw_probes

_BATCH = 64  # for data that comes without a batch size
_ROUNDS = 20  # a sampler may never end, so it draws this many times the data at most
_LABEL_KEYS = {"label", "labels", "target", "targets", "y"}
_OF_EVERYTHING = (
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)


@dataclass(frozen=True)
class TrackedStep:
    labels: Sequence[int]  # of its classes, sorted
    names: Sequence[str]
    fingerprint: str  # of their test images


def labels_of(steps: Sequence[TrackedStep]) -> list[int]:
    """In learning order."""
    return [label for step in steps for label in step.labels]


@dataclass
class Scored:
    """A model's logits on some data. An image is known by its content, not by its place."""

    data: Any
    names: list[str]  # a digest of each image
    labels: Tensor  # [N]
    logits: Tensor  # [N, outputs]
    ranges: Tensor  # each image's least and greatest value, [N, 2, channels]
    mean: Tensor  # of the images

    @classmethod
    def of(cls, data: Any, f: Callable[[Tensor], Tensor]) -> "Scored":
        names: list[str] = []
        sample: dict[str, Tensor] = {}
        parts, total, shape = [], torch.zeros((), dtype=torch.float64), None
        for x, y in _batches(data):
            if x.shape[1:] != (shape := shape or x.shape[1:]):
                raise InputError(f"the images differ in shape: {[*shape]} and {[*x.shape[1:]]}")
            names += map(_name, x)
            sample = _few(sample | dict(zip(names[-len(x) :], x, strict=True)))
            total = total + x.sum(dim=0, dtype=torch.float64)
            ranges = torch.stack(x.reshape(len(x), -1, shape[-2:].numel()).aminmax(dim=2), dim=1)
            parts.append((y.clone(), f(x.clone()).to("cpu", copy=True), ranges))
        if not names:
            raise InputError("the test data is empty")
        _check_batching(data, f, torch.stack([*sample.values()]))
        labels, logits, ranges = map(torch.cat, zip(*parts, strict=True))
        return cls(data, names, labels, logits, ranges, (total / len(names)).to(x.dtype))

    def rows(self, labels: Sequence[int]) -> Tensor:
        """Which images are of these classes. -> bool [N]."""
        return torch.isin(self.labels, torch.tensor(labels))

    def fingerprint(self, labels: Sequence[int]) -> str:
        """Of the images of these classes, whatever their order and whatever lies between them."""
        return digest([[label, self._of_class(label)] for label in labels])

    def probes(self, labels: Sequence[int], probing: Probing) -> list[tuple[Tensor, int]]:
        """The (image, label) pairs of these classes, for which the data is read again."""
        members = [(name, label) for label in labels for name in self._of_class(label)]
        by_class = torch.arange(len(members)).split([int(self.rows([c]).sum()) for c in labels])
        drawn = draw_probes(by_class, probing.probes, probing.seed, probing.classes_drawn_from)
        chosen = [members[i] for i in drawn.tolist()]
        wanted, images = dict(chosen), chain.from_iterable(x for x, _ in _batches(self.data))
        found = {name: x.clone() for x in images if (name := _name(x)) in wanted}
        if len(found) < len(wanted):
            raise InputError("the test data gives other images each time: is its transform random?")
        return [(found[name], label) for name, label in chosen]

    def picture(self, x: Tensor, labels: Sequence[int]) -> np.ndarray:
        """An input as people see it, uint8 [H, W, 3]: in colour if it has three channels.

        Each channel's range over these classes becomes 0..255, which undoes a normalisation.
        """
        ranges = self.ranges[self.rows(labels)].flatten(0, 1)
        low, high = ranges[..., None, None].aminmax(dim=0)
        pixels = (255 * (x - low) / (high - low)).nan_to_num()
        if len(pixels) != 3:
            pixels = pixels.mean(dim=0).expand(3, -1, -1)
        return pixels.permute(1, 2, 0).round().byte().numpy()

    def _of_class(self, label: int) -> list[str]:
        return sorted(self.names[i] for i in torch.where(self.labels == label)[0].tolist())


@dataclass
class LoaderImages:
    """The `Images` of a tracked run, once its newest model has passed over each step's data."""

    steps: list[TrackedStep]
    passes: list[Scored]  # one for each step
    baseline: Tensor
    store: Probes

    @property
    def class_names(self) -> list[str]:
        return [name for step in self.steps for name in step.names]

    def digest_until(self, t: int) -> str:
        """Of the test images of steps 1 to t, whatever their labels."""
        names: list[str] = []
        for step, found in zip(self.steps[:t], self.passes, strict=False):
            names += compress(found.names, found.rows(step.labels).tolist())
        return digest(sorted(names))

    def variables(self, probing: Probing) -> Tensor:
        return patch_variables(probing.patches, *self.baseline.shape[-2:])

    def labels(self, k: int) -> Tensor:
        found, seen = self.passes[k - 1], labels_of(self.steps)
        own = found.labels[found.rows(self.steps[k - 1].labels)]
        return torch.tensor([seen.index(label) for label in own.tolist()])

    def logits(self, f: Callable[[Tensor], Tensor], t: int) -> Iterator[Tensor]:
        for step, found in zip(self.steps, self.passes, strict=True):
            yield found.logits[found.rows(step.labels)][:, labels_of(self.steps)]

    def probes(self, k: int, probing: Probing) -> Iterator[Probe]:
        """From the run's folder if it has them, which spares reading the data again."""
        found, own = self.passes[k - 1], self.steps[k - 1].labels
        count = min(probing.probes, int(found.rows(own).sum()))
        try:
            stored = [self.store.probe(k, i) for i in range(count)]
        except InputError:
            for x, label in found.probes(own, probing):
                saved = {"image": found.picture(x, own), "input": x}
                yield Probe(x, labels_of(self.steps).index(label), saved)
        else:
            yield from (Probe(torch.from_numpy(p["input"]), int(p["label"]), {}) for p in stored)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Whatever is drawn within, torch, NumPy and Python go on afterwards as if nothing had been."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _few(images: dict[str, Tensor]) -> dict[str, Tensor]:
    """The names are digests, so the first few are a fair sample."""
    return {name: images[name].clone() for name in sorted(images)[: batching.SAMPLE]}


def _check_batching(data: Any, f: Callable[[Tensor], Tensor], sample: Tensor) -> None:
    """A model that depends on its batch has the loop's accuracy only on the loop's batches."""
    if not _keeps_its_batches(data) and batching.depends_on_batch(f, sample):
        raise InputError(
            f"the model {batching.CAUSE}. Give the very batches on which you evaluate, as "
            "list(test_loader), or as a DataLoader that does not shuffle"
        )


def _keeps_its_batches(data: Any) -> bool:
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


def _batches(data: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """(inputs, labels) on the CPU. It seeds the generators, so call it under `own_randomness`."""
    torch.default_generator.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    return map(_inputs_and_labels, _loader(data))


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
    own, dataset = copy.copy(loader), loader.dataset
    vars(own).update(generator=None, persistent_workers=False, drop_last=False)
    if isinstance(dataset, torch_data.IterableDataset):
        return own
    sampler, batches = copy.deepcopy((loader.sampler, loader.batch_sampler), {id(dataset): dataset})
    if batches is None:  # the data set makes its own batches
        vars(own).update(sampler=sampler)
        return own
    sampler = (
        batches.sampler
        if type(batches) is torch_data.BatchSampler
        else chain.from_iterable(batches)
    )
    items = len(dataset)  # type: ignore[arg-type]
    drawn = range(items) if type(sampler) in _OF_EVERYTHING else islice(sampler, _ROUNDS * items)
    indices, size = sorted(set(map(int, drawn))), getattr(batches, "batch_size", None) or _BATCH
    vars(own).update(batch_sampler=torch_data.BatchSampler(indices, size, drop_last=False))
    return own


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
    if (wrong := y[(y < 0) | (y != y.long())]).numel():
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


def _name(x: Tensor) -> str:
    return hashlib.sha256(x.contiguous().numpy().data).hexdigest()[:16]
