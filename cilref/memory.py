"""Exemplars: the few old images that some learners keep, as indices into the training set."""

import torch
import torch.nn.functional as F
from torch import Tensor


def herd(features: Tensor, count: int) -> Tensor:
    """iCaRL's herding: again and again, take the image that brings the mean of those taken nearest
    to the class mean. Features count at unit length. [N, D] -> min(count, N) row numbers.
    """
    unit = F.normalize(features.cpu().double(), dim=1)
    target = unit.mean(dim=0)
    total = torch.zeros_like(target)  # of those taken so far
    chosen: list[int] = []
    for taken in range(1, min(count, len(unit)) + 1):
        distance = ((total + unit) / taken - target).norm(dim=1)
        distance[chosen] = torch.inf
        chosen.append(int(distance.argmin()))
        total += unit[chosen[-1]]
    return torch.tensor(chosen, dtype=torch.long)
