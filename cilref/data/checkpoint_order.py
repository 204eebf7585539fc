"""The order of the steps, from the checkpoints' names as a shell has listed them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from pathlib import Path

from cilref.config import InputError

_SHELL_SPELLINGS: list[Callable[[str], str]] = [  # by which a shell sorts, as its locale has it
    lambda name: name,
    lambda name: re.sub(r"[\W_]", " ", name.lower()),
    lambda name: re.sub(r"[\W_]", "", name.lower()),
]
_LAST = re.compile("final|last|latest|best")


def in_order(files: Sequence[Path]) -> list[Path]:
    """Undo a shell's sorting, which puts task10 before task2. Any other order was meant.

    A pattern may give only some of the files, as in `start.pt task*.pt final.pt`.
    """
    _check_unnumbered(files)
    alike = groupby(_by_numbers(files), key=lambda file: re.sub(r"\d+", "", str(file)))
    return [file for _, group in alike for file in _by_numbers(list(group))]


def _check_unnumbered(files: Sequence[Path]) -> None:
    """A shell may sort a file with no number to the wrong end, as with `last-v1.ckpt last.ckpt`.

    Such a file is expected before the numbered ones or, if it has a name like `final`, after them.
    """
    for one, next_one in pairwise(files):
        if not any(spell(str(one)) < spell(str(next_one)) for spell in _SHELL_SPELLINGS):
            continue
        if _lacks_number(next_one, one, files) and not _is_named_last(next_one, one):
            raise _unclear_place(next_one, one, "first")
        if _lacks_number(one, next_one, files) and _is_named_last(one, next_one):
            raise _unclear_place(one, next_one, "last")


def _lacks_number(file: Path, neighbour: Path, files: Sequence[Path]) -> bool:
    """Numbers that all the files have, such as a seed, do not count."""
    numbers = {each: Counter(re.findall(r"\d+", str(each))) for each in files}
    has_only_shared = all(numbers[file] <= others for others in numbers.values())
    return has_only_shared and numbers[file] < numbers[neighbour]


def _is_named_last(file: Path, neighbour: Path) -> bool:
    own, other = (Counter(_LAST.findall(str(each).lower())) for each in (file, neighbour))
    return bool(own - other)


def _unclear_place(file: Path, neighbour: Path, expected: str) -> InputError:
    return InputError(
        f"the order of the checkpoints is unclear: {file} has no number, and may stand beside "
        f"{neighbour} only because the names were sorted. If it is the {expected} step's, list it "
        f"{expected}. Otherwise put its step's number in its name"
    )


def _by_numbers(files: Sequence[Path]) -> list[Path]:
    """Files in a shell's order are sorted again, with their numbers compared by value."""
    for spell in _SHELL_SPELLINGS:
        names = [spell(str(file)) for file in files]
        if names == sorted(names):
            return sorted(files, key=lambda f: spell(re.sub(r"\d+", _padded, str(f))))
    return list(files)


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
