"""Each colour means one thing, in the terminal and in figures. All show on light and on dark."""

from collections.abc import Sequence
from itertools import cycle

FORGOTTEN = "#3b8fd4"  # the paper's blue
PRESERVED = "#d9801f"  # and its orange
FALL = "#d9574e"  # accuracy that was lost

_OF_MODELS = {
    "lwf": "#9b59d0",
    "joint": "#2f9e55",
    "memo": "#e377c2",
    "der": "#17a8a8",
    "foster": "#9c6644",
    "wa": "#b0a31c",
    "tagfex": "#5a5fd8",
    "icarl": "#b0307a",
    "dsal": "#7fc41c",
    "finetune": "#808080",
    "finetune low-order": "#5f9c86",
    "finetune high-order": "#a884a0",
}


def of_series(names: Sequence[str]) -> dict[str, str]:
    """A built-in learner always has its own colour. Other models take those that are left."""
    fixed = _OF_MODELS | {"forgotten": FORGOTTEN, "preserved": PRESERVED}
    unused = [colour for name, colour in _OF_MODELS.items() if name not in names]
    spare = cycle(unused or _OF_MODELS.values())
    return {name: fixed.get(name) or next(spare) for name in names}
