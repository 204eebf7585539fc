"""BSIL, DSLDA, FeTrIL and MoCo v3, against their written formulas and against scikit-learn."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from learner_bench import Bench, same
from torch import nn
from torch.testing import assert_close

from cilref.config import Config
from cilref.factors import moco
from cilref.factors.exemplar_free import DSLDA, FeTrIL
from cilref.networks import resnet
from cilref.training import Schedule

CONFIG = Config("data", (), (), "dslda", "resnet8", 8)


def taught(kind, steps, **settings):
    """A learner that is given each step's features directly."""
    pytest.importorskip("sklearn")
    learner = kind(replace(CONFIG, **settings), nn.Identity(), steps[0][0].shape[1])
    for features in steps:
        old = len(learner.means)
        learner.grow(len(features))
        learner.absorb(features, old)
    return learner


def clouds(*sizes, width=5):
    return [
        torch.randn(n, width).double() * (1 + i) + 3 * torch.randn(width)
        for i, n in enumerate(sizes)
    ]


def test_dslda_by_hand():
    base, new = torch.tensor([[0.0], [2]]).double(), torch.tensor([[4.0]]).double()
    assert taught(DSLDA, [[base]]).covariance.item() == pytest.approx(1)
    assert taught(DSLDA, [[base], [new]]).covariance.item() == pytest.approx(38 / 9)


@pytest.mark.parametrize("seed", range(4))
def test_dslda_is_the_update_of_one_sample_at_a_time(seed):
    torch.manual_seed(seed)
    z = clouds(6, 4, 7, 1, 3)
    learner = taught(DSLDA, [z[:2], z[2:4], z[4:]])
    sigma, n, means = taught(DSLDA, [z[:2]]).covariance, 10, [z[0].mean(0), z[1].mean(0)]
    for samples in z[2:]:
        mu = torch.zeros(5).double()
        for count, sample in enumerate(samples):
            delta = sample - mu
            sigma = (n * sigma + n / (n + 1) * delta.outer(delta)) / (n + 1)
            mu, n = mu + delta / (count + 1), n + 1
        means.append(mu)
    assert_close(learner.means, torch.stack(means))
    assert_close(learner.covariance, sigma)
    precision = torch.linalg.pinv((1 - 1e-4) * sigma + 1e-4 * torch.eye(5).double())
    scores = [z[0] @ precision @ mu - mu @ precision @ mu / 2 for mu in means]
    assert_close(learner(z[0]), torch.stack(scores, dim=1))


def test_dslda_with_full_shrinkage_picks_the_nearest_mean(monkeypatch):
    monkeypatch.setattr(DSLDA, "shrinkage", 1)
    z, x = clouds(6, 4, 7), 4 * torch.randn(200, 5).double()
    nearest = torch.cdist(x, torch.stack([c.mean(0) for c in z])).argmin(1)
    assert torch.equal(taught(DSLDA, [z[:2], z[2:]])(x).argmax(1), nearest)


@pytest.mark.parametrize(("rule", "donor"), [("euclidean", 0), ("cosine", 1)])
def test_pseudo_features_have_the_old_mean_and_the_donors_spread(rule, donor):
    centres = torch.tensor([[1.0, 0], [0, -9], [1, 1], [9, 0]])
    z = [
        c - c.mean(0) + centre
        for c, centre in zip(clouds(5, 5, 6, 9, width=2), centres, strict=True)
    ]
    pseudo = taught(FeTrIL, [z[:2], z[2:]], donor=rule).pseudo_features(z[2:], 2)[0]
    assert len(pseudo) == len(z[2 + donor])
    assert_close(pseudo.mean(0), z[0].mean(0))
    assert_close(pseudo.T.cov(), z[2 + donor].T.cov())


def test_fetril_predicts_as_an_svm_on_unit_features():
    svm = pytest.importorskip("sklearn.svm").LinearSVC(dual=False)
    z, x = clouds(8, 8, 8), 4 * torch.randn(50, 5).double()
    svm.fit(F.normalize(torch.cat(z[:2])), torch.arange(16) // 8)
    assert taught(FeTrIL, [z[:2]])(x).argmax(1).tolist() == svm.predict(F.normalize(x)).tolist()
    moved = [z[2] - z[2].mean(0) + c.mean(0) for c in z]
    svm.fit(F.normalize(torch.cat(moved)), torch.arange(24) // 8)
    expected = torch.tensor(svm.decision_function(F.normalize(x)))
    assert_close(taught(FeTrIL, [z[:2], z[2:]])(x), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["dslda", "fetril"])
def test_the_backbone_learns_at_the_first_step_and_never_again(name, npz):
    b = Bench(name, npz)
    b.learn()
    assert b.learner.network.branches[0].stem[1].num_batches_tracked > 0
    assert same(b.learner.network.branches, b.step.previous.branches)
    assert not len(b.learner.exemplars)


def test_bsils_loss(npz):
    b = Bench("bsil", npz, pseudo_count=12)  # equal counts, and an unmoved backbone: plain CE
    loss, s = b.loss()
    assert_close(loss, F.cross_entropy(s, b.y))
    b.learner.config = replace(b.learner.config, pseudo_count=1e-30)
    assert_close(b.loss()[0], F.cross_entropy(s[:, 5:], b.y - 5))
    b.learn()
    (loss, s), z, head = b.loss(), b.learner.network.features(b.x), b.learner.head
    drift = (1 - F.cosine_similarity(z, b.step.previous.features(b.x))).mean()
    assert drift > 1e-4 and (z < 0).any() and head.sigma != 1
    assert_close(loss, F.cross_entropy(s[:, 5:], b.y - 5) + 5 * (5 / 2) ** 0.5 * drift)
    assert_close(s[:, 6], head.sigma * F.cosine_similarity(z, head.new[1:]))


def test_bsil_keeps_old_weights_and_imprints_new_ones(npz):
    b = Bench("bsil", npz, lr=1e-12)
    old = b.step.previous.head.new
    x, _ = next(b.data.batches(b.data.train, [torch.arange(60, 72)]))
    direction = F.normalize(F.normalize(b.step.previous.features(x)).mean(0), dim=0)
    b.learn()
    assert_close(b.learner.head.new[0], direction * old.norm(dim=1).mean())
    b = Bench("bsil", npz)
    b.learn()
    assert torch.equal(b.learner.head.old, b.step.previous.head.new)


def test_mocos_loss_and_its_moving_average():
    model, x = moco.MoCo(*resnet("resnet8w8"), updates=4), torch.randn(6, 3, 16, 16)
    weight, average = model.encoder[1][0].weight, model.average[1][0].weight
    for momentum in (0.99, 1 - 0.01 * (1 + 0.5**0.5) / 2, 0.995):
        weight.data += 1
        expected = momentum * average + (1 - momentum) * weight
        loss = model.loss(x, None, None)[0]
        assert_close(average, expected)
    q, k = (
        [F.normalize(f(v)) for v in (x[:3], x[3:])]
        for f in (nn.Sequential(model.encoder, model.predictor), model.average)
    )
    terms = [-(q[a][i] @ k[1 - a].T).log_softmax(0)[i] for a in (0, 1) for i in range(3)]
    assert_close(loss, 2 * sum(terms) / 3)
    loss.backward()
    assert weight.grad.any() and average.grad is None


def test_lars_and_the_warm_up_by_hand():
    layer = nn.Linear(3, 2)
    before, optimiser = copy.deepcopy(layer), moco.Lars([{"params": layer.parameters()}], 0)
    optimiser.param_groups[0]["lr"] = 2
    layer(torch.ones(3)).sum().mul(50).backward()
    optimiser.step()
    assert_close(
        before.weight - layer.weight, torch.ones(2, 3) * 0.002 * before.weight.norm() / 6**0.5
    )
    assert_close(before.bias - layer.bias, torch.full((2,), 100.0))
    rates = [Schedule(100, lr=1, warm_up=0.1).rates()[e] for e in (0, 9, 10, 55)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5])


def test_resnet50_has_torchvisions_shapes():
    from torchvision.models import resnet50

    with torch.device("meta"):
        (ours, width), theirs = resnet("resnet50", 224), resnet50()
    shapes = [[p.shape for p in model.parameters()] for model in (ours, theirs)]
    assert shapes[0] == shapes[1][:-2] and width == 2048
