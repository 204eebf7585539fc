"""Copies: images with the same pixels, under any name and in any format.

A test image that is also trained on makes a network look better than it is. Copies are found by
their marks, which are numbers that only images with the same pixels share.
"""

from collections.abc import Sequence
from itertools import chain

from cilref.config import InputError
from cilref.data.sources import Items, Source

_TOLERATED = 0.01  # of the test images. Published splits have a few copies: CIFAR-100 has 0.1%


def items_of(source: Source, classes: Sequence[str]) -> list[Items]:
    """Each class's items. An image that is trained on under another label is not held out."""
    items = [source.items(name) for name in classes]
    if source.has_test_images or not source.minds_copies:
        return items
    trained = set(chain(*(source.marks(train) for train, _ in items)))
    kept: list[Items] = []
    for name, (train, held_out) in zip(classes, items, strict=True):
        marked = zip(held_out, source.marks(held_out), strict=True)
        test = [item for item, mark in marked if mark not in trained]
        if not test:
            raise InputError(
                f"the class {name!r} has no image to test on, since those held out, such as "
                f"{source.where(held_out[0])}, have copies in other classes: keep each image in "
                "one class"
            )
        kept.append((train, test))
    return kept


def check(source: Source, items: Sequence[Items], marks: Sequence[list[int]]) -> tuple[str, ...]:
    """Refuse a given split with many copies. -> a note on the few that it has, if any.

    `items` are those of each class, and `marks` has the marks of both parts as they were read.
    """
    if not source.has_test_images:
        return ()
    train_marks, test_marks = marks
    if source.mixes_formats:
        train_marks = [mark for train, _ in items for mark in source.marks(train)]
        test_marks = [mark for _, test in items for mark in source.marks(test)]
    trained = dict(zip(train_marks, chain(*(train for train, _ in items)), strict=True))
    tested = list(zip(test_marks, chain(*(test for _, test in items)), strict=True))
    copies = [(item, trained[mark]) for mark, item in tested if mark in trained]
    if not copies:
        return ()
    copy, original = map(source.where, copies[0])
    found = f"Copies of training images make up {len(copies):,} of the {len(tested):,} test images"
    if len(copies) > _TOLERATED * len(tested) and source.minds_copies:
        raise InputError(
            f"{copy} has the same pixels as {original}. {found}, so accuracy would be too high: "
            "remove the copies from one of the two parts"
        )
    return (f"{found}. For example, {copy} has the same pixels as {original}.",)
