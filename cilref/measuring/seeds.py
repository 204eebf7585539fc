"""What several seeds can tell: the seed control (docs/rules.md)."""

import torch
from torch import Tensor

from cilref import forgetting
from cilref.evaluation import parts_by_order
from cilref.measuring.probes import Probes
from cilref.runs.results import Results


def seed_control(one: Probes, other: Probes, k: int, count: int) -> Tensor:
    """Eq. 4 between two networks of step k that differ only in seed, on that step's probes.

    Its `parts_by_order`, although neither network came from the other. -> [3, orders].
    """
    pairs = zip(one.effects(k, k, count), other.effects(k, k, count), strict=True)
    return torch.cat([parts_by_order(a, b) for a, b in pairs]).mean(dim=0)[:, : one.orders]


def seed_controls(
    one: Probes, other: Probes, results: Results
) -> dict[tuple[int, int] | None, Tensor]:
    """For each measured pair (k, t) of a run, step k's control. Under None, their mean by Eq. 5."""
    pairs, counts = results.later_pairs, results.probe_counts
    steps = {k: seed_control(one, other, k, counts[k]) for k in {k for k, _ in pairs}}
    each = {(k, t): steps[k] for k, t in pairs}
    return dict([(None, forgetting.mean_over_steps(each)), *each.items()])
