"""Eq. 4–6, 11, 21 and 22 on hand-worked cases."""

import math

import pytest
import torch
from torch.testing import assert_close

from cilref import forgetting


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def test_eq4_by_hand():
    before, after = double([3, 3, 3, -3, 0, 2, 1e-200]), double([1, 5, -1, -2, 4, 0, 1e-200])
    forget, preserve = forgetting.forgotten_and_preserved(before, after)
    assert forget.tolist() == [2, 0, 3, 1, 0, 2, 0]
    assert preserve.tolist() == [1, 3, 0, 2, 0, 0, 1e-200]


def test_eq5_by_hand():
    assert forgetting.mean_by_order(double([99, 1, 2, 10, 6, 20, 30, 7])).tolist() == [3, 20, 7]
    pairs = {(1, 2): double([4]), (1, 3): double([1]), (2, 3): double([3])}
    assert forgetting.mean_over_steps(pairs).tolist() == [3]  # (4 + (1 + 3) / 2) / 2
    assert forgetting.mean_over_steps({(1, 2): double([4])}).tolist() == [4]


def test_eq6_strength_totals_and_shares_by_hand():
    assert forgetting.delta_forget(double([3, 1]), double([1, 2])).tolist() == [2, -1]
    assert forgetting.strength(double([9, -1, 3, -5])).tolist() == [2, 5]
    assert forgetting.totals(double([1, 2, 3])).tolist() == [3, 6, 3]
    assert forgetting.shares(double(3), double(1)) == (0.75, 0.25)


def test_orders_that_were_not_measured_leave_the_others_alone():
    means = forgetting.mean_by_order(double([99, 1, 2, 10, 6, 20, 30, math.nan]))
    assert means[:2].tolist() == [3, 20] and means[2].isnan()
    assert forgetting.totals(means[:2], n=3).tolist() == [9, 60]


def test_eq11_by_hand():
    accuracy = double([[0.8, 0.9, 0.3], [math.nan, 0.5, 0.7], [9, 9, 0.6]])
    assert_close(forgetting.forgetting_measure(accuracy), double((0.6 - 0.2) / 2))
    assert forgetting.forgetting_measure(double([[0.9]])).isnan()


def test_eq21_and_22_by_hand():
    assert forgetting.newly_learned(double([1, 5, -1]), double([3, 3, 3])).tolist() == [2, 0, 3]
    assert forgetting.mean_learned(double([[1, 2], [3, 6]])).tolist() == [2, 4]
    assert forgetting.delta_learn(double([1]), double([3])).tolist() == [2]


def test_delta_fm_and_its_ceiling_by_hand():
    assert forgetting.delta_fm(double([0.25, 0.5]), double([0.75, 0.25])).tolist() == [0.5, -0.25]
    assert forgetting.delta_fm_ceiling(double(0.875)) == 0.125


def test_eq21s_extended_head_by_hand():
    old = double([[3, 4], [0, 15]]), double([1, 2])
    weight, bias = forgetting.extended_head(*old, means=double([[0.6, -0.8], [7, 0]]))
    assert_close(weight, double([[3, 4], [0, 15], [6, -8], [10, 0]]))
    assert bias.tolist() == [1, 2, 1.5, 1.5]


@pytest.mark.parametrize(
    ("later", "preserved", "chance"),
    [
        (lambda x: x, 1, 0.5),
        (lambda x: -x, 0, 0.5),
        (lambda x: 0.3 * x, 0.3, 0.15),
        (lambda x: 4 * x, 1, 0.5),
        # Unrelated Gaussians, the later s times as strong: both are (1 + s − √(1 + s²)) / 2.
        (torch.randn_like, 0.2929, 0.2929),
        (lambda x: torch.randn_like(x) / 3, 0.1396, 0.1396),
    ],
    ids=["identical", "negated", "weaker", "stronger", "unrelated", "unrelated and weaker"],
)
def test_the_chance_level_on_planted_networks(later, preserved, chance):
    before = torch.randn(400_000)
    after, strength = later(before), before.abs().sum()
    kept = forgetting.forgotten_and_preserved(before, after)[1].sum() / strength
    level = forgetting.preserved_by_chance(before, after).sum() / strength
    assert (kept, level) == pytest.approx((preserved, chance), abs=0.004)
