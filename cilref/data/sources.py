"""What `--data` can name. A source lists its classes without torch, and reads images on demand."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cilref.commands.options import Options
from cilref.config import MAX_RESIDENT, Config, InputError, Probing

TRAIN = ("train", "training")
TEST = ("test", "testing", "val", "valid", "validation")
Settings = tuple[Config, Probing]
Items = tuple[Sequence[Any], Sequence[Any]]  # of one class: for training, and for testing


class Source:
    """Named classes, each with training items and test items. An item tells `read` one image."""

    name: str  # as tables and folders show it
    classes: list[str]  # sorted, so that a class's place is its id
    notes: tuple[str, ...] = ()
    has_test_images = True  # False: the test part is held out of the training images here
    fixed_protocol = False  # True: by default all its classes are used, in the order of their ids
    minds_copies = True  # False: the same pixels may be in both parts

    def items(self, name: str) -> Items:
        """The training items and the test items of a class, listed once."""
        key = name, self.minds_copies
        if key not in self._listed:
            train, test = self._list(name)
            if not self.has_test_images:
                train, test = self._hold_out(train, name)
            self._listed[key] = train, test
        return self._listed[key]

    def read(self, items: Sequence[Any], size: int) -> np.ndarray:
        """-> uint8 [items, size, size, 3]."""
        raise NotImplementedError

    def marks(self, items: Sequence[Any]) -> list[int]:
        """The `images.mark` of each image as it is stored."""
        raise NotImplementedError

    @property
    def mixes_formats(self) -> bool:
        """If so, `read` may give other pixels for an image than for its copy."""
        return False

    def where(self, item: Any) -> str:
        """An image's place, for messages."""
        return f"image {item}"

    def width(self, item: Any) -> int | None:
        """An image's own width in pixels, or None if it is drawn at any size."""
        return None

    def title(self, name: str) -> str:
        """The class's name for people."""
        return name

    def settings(self, options: Options, config: Config, probing: Probing) -> Settings:
        """A run's settings, adapted to this data if it is not images."""
        return config, probing

    def bytes_held(self, classes: Sequence[str], size: int) -> int:
        """The most memory that a process needs to hold these classes."""
        images = sum(len(part) for name in classes for part in self.items(name))
        return min(images * 3 * size**2, MAX_RESIDENT)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes += (text,)

    def left_out(self, why: str, names: Sequence[str]) -> None:
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            self.note(f"Left out, {why}: {', '.join(sorted(names)[:5])}{more}.")

    def _hold_out(self, items: Sequence[Any], name: str) -> tuple[list[Any], list[Any]]:
        """Split a class of data that has no test images. An image's copies go where it goes."""
        marks = self.marks(items) if self.minds_copies else range(len(items))
        distinct = list(dict.fromkeys(marks))
        if len(distinct) < 2:
            raise InputError(
                f"the class {name!r} of {self.name} has one image, copies aside, and needs two: "
                "one to train on and one to test"
            )
        self.note("There is no test set, so 20% of each class is held out (seed 0).")
        order = np.random.RandomState(0).permutation(len(distinct))
        count = max(round(len(distinct) / 5), 1)
        held_out = {distinct[i] for i in order[:count]}
        train = [item for item, mark in zip(items, marks, strict=True) if mark not in held_out]
        test = [item for item, mark in zip(items, marks, strict=True) if mark in held_out]
        return train, test

    def _list(self, name: str) -> Items:
        """The items of each part. Data that has no test images lists none."""
        raise NotImplementedError

    @cached_property
    def _listed(self) -> dict[tuple[str, bool], Items]:
        return {}
