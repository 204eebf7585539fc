"""Eq. 7–10, against brute force and the literal passes."""

import copy
import math
from itertools import combinations, permutations

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from cilref import batchnorm, interactions, penalty


def game(n, seed, *batch):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*batch, 2**n, dtype=torch.float64, generator=generator)


@pytest.mark.parametrize(("m1", "m2"), [(0, 0.3), (0.7, 1), (0.2, 0.6)])
def test_theorem3_by_brute_force(m1, m2):
    n, values = 6, game(6, 1)
    f = lambda variables: values[sum(2**i for i in variables)]  # noqa: E731
    changes = [f(p[: round(m2 * n)]) - f(p[: round(m1 * n)]) for p in permutations(range(n))]
    effects = interactions.harsanyi_literal(values)
    means = [
        torch.stack([effects[sum(2**i for i in S)] for S in combinations(range(n), m)]).mean()
        for m in range(n + 1)
    ]
    assert_close(penalty.order_weights(n, m1, m2) @ torch.stack(means), torch.stack(changes).mean())


def test_eq7_masks_nested_sets_of_whole_cells_afresh_for_each_image():
    seen = []
    penalty.output_change(
        lambda x: seen.append(x) or x, torch.ones(5, 1, 16, 16), torch.zeros(1, 16, 16), 0.3, 0.7
    )
    large, small = (nn.functional.avg_pool2d(x, 2).flatten(1) for x in seen)
    assert large.sum(1).tolist() == [45] * 5 and small.sum(1).tolist() == [19] * 5
    assert (small <= large).all() and small.unique().tolist() == [0, 1]
    assert len(small.unique(dim=0)) == 5


def small_network():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)]
    return nn.Sequential(*layers).double()


def test_eq10_gradient_step_raises_the_entropy():
    model, x = small_network(), torch.randn(8, 3, 8, 8).double()

    def entropy():
        torch.manual_seed(1)
        return penalty.interaction_loss(model, x, x.mean(0), 0, 0.3)

    before = entropy()
    penalty.penalised_loss(torch.zeros(()), before, alpha=1).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert before < entropy() <= math.log(5)


def normalised_by_hand(model, x, masked):
    """The small network on `masked`, with BatchNorm written out on the statistics of x."""
    convolution, norm, *rest = model
    variance, mean = torch.var_mean(convolution(x), dim=(0, 2, 3), correction=0, keepdim=True)
    z = (convolution(masked) - mean) / (variance + norm.eps).sqrt()
    return nn.Sequential(*rest)(z * norm.weight[:, None, None] + norm.bias[:, None, None])


@pytest.mark.parametrize("given", ["module", "function", "noted statistics"])
@pytest.mark.parametrize(("m1", "m2"), [(0, 0.3), (0.7, 1), (0, 1)])
def test_eq9_normalises_masked_images_by_the_unmasked_batch(m1, m2, given):
    ours, x = small_network(), torch.randn(6, 3, 8, 8).double()
    nn.init.normal_(ours[1].weight)
    nn.init.normal_(ours[1].bias)
    literal, baseline, noted = copy.deepcopy(ours), x.mean(0), {}
    with batchnorm.noting(noted if given == "noted statistics" else {}):
        logits = ours(x)
    model = (lambda images: ours(images)) if given == "function" else ours
    torch.manual_seed(2)
    loss = penalty.interaction_loss(model, x, baseline, m1, m2, logits=logits, statistics=noted)

    torch.manual_seed(2)
    rank = torch.rand(6, 64).argsort(1).view(6, 1, 8, 8)
    masked = [torch.where(rank < round(64 * m), x, baseline) for m in (m1, m2)]
    f1, f2 = (normalised_by_hand(literal, x, each) for each in masked)
    expected = torch.distributions.Categorical(logits=f2 - f1).entropy().mean()
    assert_close(loss, expected)
    assert_close(
        torch.autograd.grad(loss, list(ours.parameters())),
        torch.autograd.grad(expected, list(literal.parameters())),
    )
    literal(x)  # the only pass that the running statistics and their counter may remember
    assert_close(ours.state_dict(), literal.state_dict())
    assert ours[1].track_running_stats


def test_a_layer_that_is_shared_or_has_no_weights_gets_the_statistics_of_each_call():
    shared, bare = nn.BatchNorm1d(4), [nn.BatchNorm1d(4, affine=False) for _ in range(2)]
    layers = [each for norm in (shared, *bare, shared) for each in (nn.Linear(4, 4), norm)]
    model, x = nn.Sequential(*layers).double(), torch.randn(9, 4).double()
    held = batchnorm.normalised_like(x, model, {})
    assert_close(held(x[:2]), model(x)[:2])
    assert_close(held(x[5:6]), model(x)[5:6])
