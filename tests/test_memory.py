"""Herding, and how the memory is shared."""

import pytest
import torch
from learner_bench import Bench

from cilref.memory import herd


def test_herding_by_hand_and_as_a_prefix():
    assert herd(torch.tensor([[5.0, 0], [0, 1], [2, 2], [3, 0.1]]), 2).tolist() == [2, 3]
    features = torch.randn(30, 8)
    assert all(torch.equal(herd(features, m), herd(features, m + 1)[:m]) for m in range(12))
    assert sorted(herd(features[:3], 20).tolist()) == [0, 1, 2]


@pytest.mark.parametrize(("memory", "before", "after"), [(22, 4, 3), (3, 0, 0), (500, 12, 12)])
def test_memory_is_shared_equally_and_old_classes_keep_their_first(memory, before, after, npz):
    b = Bench("icarl", npz, memory=memory)
    first = b.learner.exemplars[: 5 * before].clone().view(5, before)
    b.learn()
    kept = b.learner.exemplars[b.learner.exemplars >= 0]
    assert b.data.train.labels[kept].tolist() == [c for c in range(7) for _ in range(after)]
    assert torch.equal(kept.view(7, after)[:5], first[:, :after])
