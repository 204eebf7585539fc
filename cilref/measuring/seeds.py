"""What several seeds can tell: the seed control (docs/rules.md)."""

import numpy as np
import torch
from torch import Tensor

from cilref import forgetting
from cilref.evaluation import parts_by_order
from cilref.runs.outputs import SavedOutputs
from cilref.runs.results import Results


def seed_control(one: SavedOutputs, other: SavedOutputs, k: int, count: int) -> Tensor:
    """Eq. 4 between two networks of step k that differ only in seed, on that step's probes.

    Its `parts_by_order`, although neither network came from the other. -> [3, orders].
    """
    pairs = zip(one.effects(k, k, count), other.effects(k, k, count), strict=True)
    return torch.cat([parts_by_order(a, b) for a, b in pairs]).mean(dim=0)[:, : one.orders]


def seed_controls(
    one: SavedOutputs, other: SavedOutputs, results: Results
) -> dict[tuple[int, int] | None, Tensor]:
    """For each measured pair (k, t) of a run, step k's control. Under None, their mean by Eq. 5.

    It is empty unless both runs have drawn the same probes.
    """
    counts = {k: results.probe_counts[k] for k, _ in results.later_pairs}
    if not all(_same_probes(one, other, k, count) for k, count in counts.items()):
        return {}
    steps = {k: seed_control(one, other, k, count) for k, count in counts.items()}
    each = {(k, t): steps[k] for k, t in results.later_pairs}
    return dict([(None, forgetting.mean_over_steps(each)), *each.items()])


def _same_probes(one: SavedOutputs, other: SavedOutputs, k: int, count: int) -> bool:
    for i in range(count):
        ours = one.probe(k, i, "label", "image")
        theirs = other.probe(k, i, "label", "image")
        if not all(np.array_equal(ours[name], theirs[name]) for name in ours.keys() & theirs):
            return False
    return True
