"""What is fixed before a run: the class order and the steps (§3.1), and the patches (App. H)."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np


def class_order(classes: int, seed: int = 1993) -> list[int]:
    """The class order of iCaRL and PyCIL. For 100 classes it begins 68, 56, 78, 8, 23."""
    return [int(c) for c in np.random.RandomState(seed).permutation(classes)]


def step_sizes(split: str, classes: int) -> tuple[int, ...]:
    """The number of new classes at each step.

    `b0-T` is T equal steps. `b50-T` is half the classes, then T equal steps. If the classes do not
    divide evenly, earlier steps take one more. `6+2+2` gives the sizes, and may leave classes out.
    """
    named = re.fullmatch(r"b(0|50)-([0-9]{1,6})", split.lower())
    if named:
        sizes = [classes // 2] if named[1] == "50" else []
        rest = classes - sum(sizes)
        steps = int(named[2])
        if not 1 <= steps <= rest:
            raise ValueError(f"split {split} cannot spread {rest} classes over {steps} steps")
        sizes += spread(rest, steps)
    elif re.fullmatch(r"[0-9]{1,6}(\+[0-9]{1,6})*", split):
        sizes = [int(size) for size in split.split("+")]
        if sum(sizes) > classes:
            raise ValueError(f"split {split} needs {sum(sizes)} classes, and there are {classes}")
        if 0 in sizes:
            raise ValueError(f"split {split} has a step without classes")
    else:
        raise ValueError(f"split {split!r} is not b0-T, b50-T or sizes such as 6+2+2")
    if sizes[0] < 2:
        raise ValueError(
            f"split {split} of {classes} classes starts with one class, whose log-odds are "
            "infinite: the first step needs at least two"
        )
    return tuple(sizes)


def default_split(classes: int) -> str:
    """Five equal steps, or as many as there can be with two classes in each."""
    return f"b0-{max(min(5, classes // 2), 1)}"


def step_classes(sizes: Sequence[int]) -> list[range]:
    """The labels that each step adds: (4, 3) gives 0..3 and 4..6."""
    return [range(old, seen) for old, seen in pairwise([0, *accumulate(sizes)])]


def split_name(sizes: Sequence[int]) -> str:
    """The inverse of `step_sizes`: (4, 3, 3) is `b0-3`, and (6, 2, 2) is `6+2+2`."""
    classes = sum(sizes)
    steps = len(sizes)
    if list(sizes) == spread(classes, steps):
        return f"b0-{steps}"
    if list(sizes) == [classes // 2, *spread(classes - classes // 2, steps - 1)]:
        return f"b50-{steps - 1}"
    return "+".join(map(str, sizes))


@cache
def draw_patches(n: int = 12, seed: int = 0) -> tuple[int, ...]:
    """Appendix H: n of the central 6×6 cells of the 8×8 grid, as sorted row-major ids."""
    central = [8 * row + column for row in range(1, 7) for column in range(1, 7)]
    drawn = np.random.RandomState(seed).permutation(central)[:n]
    return tuple(sorted(drawn.tolist()))


def regions(side: int = 3) -> tuple[tuple[int, ...], ...]:
    """Patches that cover the whole image: side × side regions, each as its cells, row by row.

    They are not in the paper, whose 12 patches leave four fifths of the image always visible.
    """
    edges = [round(8 * i / side) for i in range(side + 1)]
    bands = [range(start, stop) for start, stop in pairwise(edges)]
    return tuple(
        tuple(8 * row + column for row in rows for column in columns)
        for rows in bands
        for columns in bands
    )


def spread(classes: int, steps: int) -> list[int]:
    """Steps as equal as can be, the larger ones first."""
    size, larger = divmod(classes, steps)
    return [size + 1] * larger + [size] * (steps - larger)
