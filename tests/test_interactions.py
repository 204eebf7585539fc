"""The paper's modules, against literal forms, hand-worked cases and shapiq."""

import copy
import math
from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from cilref import forgetting, interactions, penalty, splits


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


def test_eq11_by_hand():
    accuracy = double([[0.8, 0.9, 0.3], [math.nan, 0.5, 0.7], [9, 9, 0.6]])
    assert_close(forgetting.forgetting_measure(accuracy), double((0.6 - 0.2) / 2))
    assert forgetting.forgetting_measure(double([[0.9]])).isnan()


def test_eq21_and_22_by_hand():
    assert forgetting.newly_learned(double([1, 5, -1]), double([3, 3, 3])).tolist() == [2, 0, 3]
    assert forgetting.mean_learned(double([[1, 2], [3, 6]])).tolist() == [2, 4]
    assert forgetting.delta_learn(double([1]), double([3])).tolist() == [2]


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


@pytest.mark.parametrize(("m1", "m2"), [(0, 0.3), (0.7, 1), (0, 1)])
def test_eq9_shortcuts_change_neither_loss_nor_gradients(m1, m2):
    ours, x = small_network(), torch.randn(6, 3, 8, 8).double()
    literal, baseline = copy.deepcopy(ours), x.mean(0)
    torch.manual_seed(2)
    loss = penalty.interaction_loss(ours, x, baseline, m1, m2, logits=ours(x))
    torch.manual_seed(2)
    rank = torch.rand(6, 64).argsort(1).view(6, 1, 8, 8)
    f1, f2 = (literal(torch.where(rank < round(64 * m), x, baseline)) for m in (m1, m2))
    expected = torch.distributions.Categorical(logits=f2 - f1).entropy().mean()
    assert_close(loss, expected)
    assert_close(
        *(
            torch.autograd.grad(v, list(m.parameters()))
            for v, m in [(loss, ours), (expected, literal)]
        )
    )


@pytest.mark.parametrize("update", [False, True])
def test_masked_passes_update_batchnorm_only_on_request(update):
    model, x = small_network(), torch.randn(4, 3, 8, 8).double()
    penalty.interaction_loss(model, x, x.mean(0), 0.2, 0.6, update_batchnorm=update)
    assert model[1].running_mean.any() == update
    assert model[1].track_running_stats


def test_class_order_and_splits():
    assert splits.class_order(100)[:10] == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]
    assert splits.step_sizes("b0-3", 10) == (4, 3, 3)
    assert splits.step_sizes("b50-5", 100) == (50, 10, 10, 10, 10, 10)
    assert splits.step_sizes("6+2+2+2", 12) == (6, 2, 2, 2)
    assert all(1 <= cell // 8 <= 6 and 1 <= cell % 8 <= 6 for cell in splits.draw_patches(16))


def test_a_split_name_gives_back_its_sizes():
    for sizes in (sizes for steps in range(1, 5) for sizes in product(range(2, 7), repeat=steps)):
        assert splits.step_sizes(splits.split_name(sizes), sum(sizes)) == tuple(sizes)
