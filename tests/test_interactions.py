"""Eq. 1–3, against the literal sums, hand-worked cases and shapiq."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from cilref import interactions


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def game(n, seed, *batch):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*batch, 2**n, dtype=torch.float64, generator=generator)


def test_eq1_is_the_log_odds_of_the_softmax():
    z = torch.randn(3, 4, 7, dtype=torch.float64)
    p = z.softmax(-1)[..., 2]
    assert_close(interactions.log_odds(z, 2), torch.log(p / (1 - p)))


@pytest.mark.parametrize("margin", [50.0, 500.0])
def test_eq1_stays_finite_at_a_large_margin(margin):
    z = torch.randn(16, 3)
    z[:, 0] += margin
    values = interactions.log_odds(z, 0)
    assert_close(
        interactions.log_odds(torch.tensor([margin, 0, 0]), 0), double(margin - math.log(2))
    )
    assert_close(interactions.subset_sums(interactions.harsanyi(values)), values)


def test_eq2_by_hand():
    # f(∅), f({0}), f({1}), f({0, 1})
    assert interactions.harsanyi(torch.tensor([1, 3, 4, 10])).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(("n", "seed"), list(product(range(8), range(2))))
def test_eq2_fast_equals_literal(n, seed):
    values = game(n, seed, 2, 3).transpose(0, 1)
    untouched = values.clone()
    assert_close(interactions.harsanyi(values), interactions.harsanyi_literal(values))
    assert torch.equal(values, untouched)


def test_eq2_equals_shapiq():
    shapiq = pytest.importorskip("shapiq")
    values, bits = game(6, 0), 2 ** np.arange(6)
    theirs = shapiq.ExactComputer(n_players=6, game=lambda S: values.numpy()[S @ bits])(
        "Moebius", 6
    )
    expected = [theirs[tuple(i for i in range(6) if S >> i & 1)] for S in range(64)]
    assert_close(interactions.harsanyi(values), double(expected))


@pytest.mark.parametrize(("n", "seed"), list(product(range(1, 7), range(2))))
def test_eq3_subset_sums_rebuild_every_output(n, seed):
    values = game(n, seed)
    effects = interactions.harsanyi(values)
    sums = [sum(effects[U] for U in range(2**n) if U & S == U) for S in range(2**n)]
    assert_close(torch.stack(sums), values)
    assert_close(interactions.subset_sums(effects), values)


def test_salient_interactions_and_matching_error_by_hand():
    effects = double([100, 4, 0.1, -2])
    kept = interactions.salient(effects)
    assert kept.tolist() == [False, True, False, True]
    # f − f(∅) is 0, 4, 0.1, 2.1, and the two subsets with variable 1 each miss 0.1
    assert_close(interactions.matching_error(effects, kept), double(0.2 / 6.2))


def test_normaliser_by_hand():
    assert interactions.normaliser(double([[1, 9, 9, 4], [2, 9, 9, -3]])) == 4


def test_masking_uses_floor_edges_and_leaves_other_cells():
    variables = interactions.patch_variables([9, 63], 20, 12)
    masked = interactions.mask(
        torch.ones(1, 20, 12), torch.zeros(1, 20, 12), variables, torch.arange(4)
    )
    expected = torch.ones(4, 1, 20, 12)
    expected[[0, 2], :, 2:5, 1:3] = 0
    expected[[0, 1], :, 17:, 10:] = 0
    assert torch.equal(masked, expected)


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match=r"2\*\*n"):
        interactions.harsanyi(torch.zeros(6))
    with pytest.raises(ValueError, match="two classes"):
        interactions.log_odds(torch.zeros(4, 1), 0)
