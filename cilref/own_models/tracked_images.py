"""The test images and probes of a tracked run. An image is known by its content, not its place."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cilref.config import InputError, Probing, digest
from cilref.interactions import patch_variables
from cilref.measuring.images import Probe, TestOutputs
from cilref.own_models import batches, loaders
from cilref.runs.outputs import SavedOutputs
from cilref.samples import draw_probes


@dataclass(frozen=True)
class TrackedStep:
    labels: Sequence[int]  # of its classes, sorted
    names: Sequence[str]
    fingerprint: str  # of their test images


def labels_of(steps: Sequence[TrackedStep]) -> list[int]:
    """In learning order."""
    return [label for step in steps for label in step.labels]


@dataclass
class DataPass:
    """What one pass of a model over the user's data has found. It has a row for each image."""

    data: Any
    names: list[str]  # a digest of each image
    labels: Tensor  # [N]
    logits: Tensor  # [N, outputs]
    ranges: Tensor  # each image's least and greatest value, [N, 2, channels]
    mean: Tensor  # of the images

    @classmethod
    def of(cls, data: Any, f: Callable[[Tensor], Tensor]) -> "DataPass":
        names: list[str] = []
        sample: dict[str, Tensor] = {}
        labels = []
        logits = []
        ranges = []
        total = torch.zeros((), dtype=torch.float64)
        for x, y in loaders.labelled_batches(data):
            if names and x.shape[1:] != total.shape:
                shapes = f"{list(total.shape)} and {list(x.shape[1:])}"
                raise InputError(f"the images differ in shape: {shapes}")
            new_names = [_name(image) for image in x]
            names += new_names
            sample = _few(sample | dict(zip(new_names, x, strict=True)))
            # torch would first copy the whole batch as float64.
            total = total + torch.from_numpy(x.numpy().sum(axis=0, dtype=np.float64))
            labels.append(y.clone())
            logits.append(f(x.clone()).to("cpu", copy=True))
            ranges.append(_ranges(x))
        if not names:
            raise InputError("the test data is empty")
        _check_batching(data, f, torch.stack(list(sample.values())))
        mean = (total / len(names)).to(x.dtype)
        return cls(data, names, torch.cat(labels), torch.cat(logits), torch.cat(ranges), mean)

    def rows(self, labels: Sequence[int]) -> Tensor:
        """Which images are of these classes. -> bool [N]."""
        return torch.isin(self.labels, torch.tensor(labels))

    def fingerprint(self, labels: Sequence[int]) -> str:
        """Of the images of these classes, whatever their order and whatever lies between them."""
        return digest([[c, [self.names[row] for row in self._of_class(c)]] for c in labels])

    def probe_rows(self, labels: Sequence[int], probing: Probing) -> list[int]:
        by_class = [torch.tensor(self._of_class(label)) for label in labels]
        drawn = draw_probes(by_class, probing.probes, probing.seed, probing.classes_drawn_from)
        return drawn.tolist()

    def images(self, rows: Sequence[int]) -> list[Tensor]:
        """The data is read again for them."""
        wanted = {self.names[row] for row in rows}
        their_labels = self.labels[list(rows)]
        found = {}
        for x, y in loaders.labelled_batches(self.data):
            for image in compress(x, torch.isin(y, their_labels).tolist()):
                name = _name(image)
                if name in wanted:
                    found[name] = image.clone()
        if len(found) < len(wanted):
            raise InputError("the test data gives other images each time: is its transform random?")
        return [found[self.names[row]] for row in rows]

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

    def _of_class(self, label: int) -> list[int]:
        """Its rows, in the order of their names."""
        (rows,) = torch.where(self.labels == label)
        return sorted(rows.tolist(), key=self.names.__getitem__)


@dataclass
class TrackedImages:
    """The `Images` of a tracked run, once its newest model has passed over each step's data."""

    steps: list[TrackedStep]
    passes: list[DataPass]  # one for each step
    baseline: Tensor
    store: SavedOutputs
    refitted: list[float] | None  # the accuracy for each step, if the user gave features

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
        found = self.passes[k - 1]
        own = found.labels[found.rows(self.steps[k - 1].labels)]
        places = {label: place for place, label in enumerate(labels_of(self.steps))}
        return torch.tensor([places[label] for label in own.tolist()])

    def test_outputs(self, f: Callable[[Tensor], Tensor], t: int) -> Iterator[TestOutputs]:
        for k, (step, found) in enumerate(zip(self.steps, self.passes, strict=True)):
            logits = found.logits[found.rows(step.labels)][:, labels_of(self.steps)]
            yield logits, self.refitted[k] if self.refitted else None

    def probes(self, k: int, probing: Probing) -> Iterator[Probe]:
        """From the run's folder if it has them, which spares reading the data again."""
        found = self.passes[k - 1]
        own = self.steps[k - 1].labels
        rows = found.probe_rows(own, probing)
        if all(self.store.has_probe(k, i) for i in range(len(rows))):
            for i in range(len(rows)):
                saved = self.store.probe(k, i, "input", "label")
                yield Probe(torch.from_numpy(saved["input"]), int(saved["label"]), dict)
            return
        for x, row, index in zip(found.images(rows), rows, self._indices(k, rows), strict=True):
            label = labels_of(self.steps).index(int(found.labels[row]))
            yield Probe(x, label, partial(dict, image=found.picture(x, own), input=x, index=index))

    def renumber(self, probing: Probing) -> None:
        """Save the newest step's indices anew, since a repeated step may order its data anew."""
        k = len(self.steps)
        rows = self.passes[-1].probe_rows(self.steps[-1].labels, probing)
        for i, index in enumerate(self._indices(k, rows)):
            saved: dict[str, Any] = self.store.probe(k, i)
            if saved.get("index") != index:
                self.store.save_probe(k, i, **saved | {"index": index})

    def _indices(self, k: int, rows: list[int]) -> list[int]:
        """Where these rows are in the data given for step k. That of a past step may be gone."""
        if k < len(self.steps):
            return [-1] * len(rows)
        places = loaders.places(self.passes[k - 1].data, len(self.passes[k - 1].names))
        return [places[row] for row in rows]


def _few(images: dict[str, Tensor]) -> dict[str, Tensor]:
    """The names are digests, so the first few are a fair sample."""
    return {name: images[name].clone() for name in sorted(images)[: batches.SAMPLE]}


def _ranges(x: Tensor) -> Tensor:
    """The least and the greatest value of each channel. -> [B, 2, channels]."""
    pixels = x.reshape(len(x), -1, x.shape[-2:].numel())
    return torch.stack([pixels.amin(dim=2), pixels.amax(dim=2)], dim=1)


def _check_batching(data: Any, f: Callable[[Tensor], Tensor], sample: Tensor) -> None:
    """A model that depends on its batch has the loop's accuracy only on the loop's batches."""
    if not loaders.keeps_its_batches(data) and batches.depends_on_batch(f, sample):
        raise InputError(
            f"the model {batches.CAUSE}. Give the very batches on which you evaluate, as "
            "list(test_loader), or as a DataLoader that does not shuffle"
        )


def _name(x: Tensor) -> str:
    return hashlib.sha256(x.contiguous().numpy().data).hexdigest()[:16]
