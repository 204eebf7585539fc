"""Each learner's invariants, and its loss against the written formula."""

import copy

import pytest
import torch
import torch.nn.functional as F
from learner_bench import Bench, same
from torch import nn
from torch.testing import assert_close

import cilref
from cilref import learners
from cilref.learners import ridge_update
from cilref.networks import frozen_copy, resnet


def kd(a, b):
    return -((b / 2).softmax(1) * (a / 2).log_softmax(1)).sum(1).mean()


def test_finetune_sends_no_gradient_to_old_rows(npz):
    b = Bench("finetune", npz)
    b.loss()[0].backward()
    head = b.learner.network.head
    assert not head.weight.grad[:5].any() and not head.bias.grad[:5].any()
    assert head.weight.grad[5:].any()
    assert torch.equal(head.weight[:5], b.step.previous.head.weight)


def test_finetune_over_all_logits(npz):
    b = Bench("finetune", npz, cross_entropy="all")
    loss, z = b.loss()
    assert_close(loss, F.cross_entropy(z, b.y))


@pytest.mark.parametrize("name", ["lwf", "icarl", "wa"])
def test_distilling_losses_and_their_teacher(name, npz):
    b = Bench(name, npz)
    teacher = copy.deepcopy(b.step.previous)
    b.learn()
    assert same(teacher, b.step.previous)
    loss, z = b.loss()
    distil = kd(z[:, :5], teacher(b.x))
    if name == "lwf":
        assert_close(loss, F.cross_entropy(z[:, 5:], b.y - 5) + 3 * distil)
    else:
        a, c = (1, 1) if name == "icarl" else (2 / 7, 5 / 7)
        assert_close(loss, a * F.cross_entropy(z, b.y) + c * distil)


def test_distillation_has_no_gradient_at_the_teacher():
    z = torch.randn(4, 6, requires_grad=True)
    learners.distillation(z, z.detach()).backward()
    assert z.grad.abs().max() < 1e-7


@pytest.mark.parametrize("name", ["wa", "der", "memo", "tagfex"])
def test_aligning_equalises_norms_and_twice_changes_nothing(name, npz):
    b = Bench(name, npz)
    b.learn()
    head = b.learner.network.head
    assert_close(head.weight[:5].norm(dim=1).mean(), head.weight[5:].norm(dim=1).mean())
    once = copy.deepcopy(head)
    learners.align(head, 5)
    assert_close(head.state_dict(), once.state_dict())


def test_der_freezes_old_backbones_and_ignores_its_auxiliary_head(npz):
    b = Bench("der", npz, penalty=(0.7, 1))
    network = b.learner.network
    assert same(*network.branches)
    b.learn()
    assert torch.equal(network.eval().features(b.x)[:, :32], b.step.previous.features(b.x))
    assert not same(*network.branches)
    loss, z = b.loss()
    auxiliary = b.learner.auxiliary(network.branches[1](b.x))
    target = torch.tensor([0, 0, 0, 0, 0, 1, 2])[b.y]
    assert_close(loss, F.cross_entropy(z, b.y) + F.cross_entropy(auxiliary, target))
    nn.init.normal_(b.learner.auxiliary.weight)
    assert torch.equal(b.loss()[1], z)


def test_memo_is_a_plain_resnet_first_and_its_trunk_keeps_learning(npz):
    b, plain = Bench("memo", npz), resnet("resnet8w8")[0].eval()
    first, network = b.step.previous, b.learner.network
    plain.load_state_dict(first.trunk.state_dict() | first.branches[0].state_dict())
    assert torch.equal(first(b.x), first.head(plain(b.x)))
    b.learn()
    assert same(network.branches[0], first.branches[0]) and not same(network.trunk, first.trunk)


def test_foster_boosts_the_last_student_and_compresses_to_one_backbone(npz):
    b = Bench("foster", npz, memory=20)
    b.learn()
    student = frozen_copy(b.learner.student)
    assert not same(student.branches[0], b.step.previous.branches[0])
    b.grow(1)
    b.learn()
    assert (len(b.learner.student.branches), len(b.learner.network.branches)) == (1, 2)
    assert same(b.learner.network.branches[0], student.branches[0])
    w = 0.04 / (1 - 0.96 ** torch.tensor([2.0] * 7 + [12]))
    loss, z = b.loss()
    auxiliary = b.learner.auxiliary(b.learner.network.branches[1](b.x))
    boosting = F.cross_entropy(z / (w / w.mean()), b.y) + F.cross_entropy(auxiliary, b.y)
    assert_close(loss, boosting + kd(z[:, :7], student(b.x)))
    q = (z / 2).softmax(1) * 0.03 / (1 - 0.97 ** torch.tensor([2.0] * 7 + [12]))
    loss, s = b.learner._compress(b.x, b.y, b.step)
    assert_close(loss, -(q / q.sum(1, True) * (s / 2).log_softmax(1)).sum(1).mean())


def test_foster_with_equal_counts_is_plain_distillation(npz):
    b = Bench("foster", npz, memory=500)
    assert_close(b.learner._weights(b.step, 0.97), torch.ones(7))
    loss, s = b.learner.eval()._compress(b.x, b.y, b.step)
    assert_close(loss, kd(s, b.learner.network(b.x)))


def test_dsal_equals_joint_ridge_in_both_streams(npz):
    b = Bench("dsal", npz)
    b.learn()
    network, (x, y) = b.learner.network, next(b.data.batches(b.data.train, [torch.arange(84)]))
    assert same(network.branches[0], b.step.previous.branches[0])
    h = network.eval().features(x).detach().double() @ network.head.B
    X, X_tilde, Y = h.relu(), h.tanh(), F.one_hot(y).double()

    def ridge(X, Y):
        return torch.linalg.solve(X.T @ X + 0.1 * torch.eye(512).double(), X.T @ Y)

    W, targets = ridge(X, Y), torch.zeros_like(Y)
    targets[:60, :5] = Y[:60, :5] - X[:60] @ ridge(X[:60], Y[:60, :5])
    targets[60:, 5:] = (Y - X @ W)[60:, 5:]
    expected = torch.stack([W, ridge(X_tilde, targets)])
    assert_close(network.head.W, expected, atol=1e-5, rtol=0)
    assert_close(network(x), X @ W + 0.6 * X_tilde @ expected[1], atol=1e-5, rtol=0)


@pytest.mark.parametrize("chunk", [1, 7, 40])
def test_the_ridge_update_is_the_same_for_any_chunking(chunk):
    X, Y = torch.randn(40, 9).double(), torch.randn(40, 3).double()
    R, W = torch.eye(9).double() / 0.1, torch.zeros(9, 3).double()
    for rows in torch.arange(40).split(chunk):
        ridge_update(R, W, X[rows], Y[rows])
    assert_close(W, torch.linalg.solve(X.T @ X + 0.1 * torch.eye(9).double(), X.T @ Y))


def test_tagfex_predicts_with_its_der_part_alone(npz):
    b = Bench("tagfex", npz)
    tagfex, half = b.learner, len(b.y) // 2
    assert torch.equal(b.y[:half], b.y[half:]) and not torch.equal(b.x[:half], b.x[half:])
    old, new, a = (m.stem[0].weight for m in (*tagfex.network.branches, tagfex.a))
    assert_close(new, 0.95 * old + 0.05 * a)
    assert not tagfex.network.branches[1].stem[1].running_mean.any()
    z = b.loss()[1]
    for part in (tagfex.a, tagfex.g, tagfex.p, tagfex.merge):
        for parameter in part.parameters():
            parameter.data += 0.1
    assert torch.equal(b.loss()[1], z) and torch.equal(tagfex(b.x), z)
    b.y = b.y.clamp(max=4)
    assert b.loss()[0].isfinite()  # a batch without new classes


@pytest.mark.parametrize("scale", [0, 30])  # the merged head is then the worse, or the better
def test_tagfexs_merged_terms_are_over_the_new_classes_images_alone(scale, npz, monkeypatch):
    b = Bench("tagfex", npz)
    tagfex, new = b.learner.eval(), b.y >= 5
    assert new.any() and not new.all()
    monkeypatch.setattr(learners, "_info_nce", lambda v, r: 0)
    tagfex.network.head.bias.data += scale * torch.eye(7)[0]
    tagfex.merge.head.weight.data *= 1 if scale else 100
    loss, z = b.loss()
    newest, x = tagfex.network.branches[1], b.x[new]
    u = tagfex.merge(newest[:-1](x), tagfex.a[:-1](x).detach())
    classify, merged = F.cross_entropy(z, b.y), F.cross_entropy(u, b.y[new] - 5)
    auxiliary = F.cross_entropy(tagfex.auxiliary(newest(b.x)), (b.y - 4).clamp(min=0))
    expected = classify + 2 * auxiliary + merged
    assert (merged < classify) == bool(scale)
    if scale:
        q = (u.detach() / 2).softmax(1)
        expected = expected + (q * (q.log() - (z[new, 5:] / 2).log_softmax(1))).sum(1).mean()
    assert_close(loss, expected)
    weights = newest.stem[0].weight, tagfex.merge.weights, tagfex.network.head.weight
    found, wanted = (torch.autograd.grad(v, weights, retain_graph=True) for v in (loss, expected))
    assert_close(found, wanted, atol=1e-4, rtol=1e-3)


def test_only_contrastive_terms_train_tagfexs_agnostic_backbone(npz, monkeypatch):
    b = Bench("tagfex", npz)
    b.loss()[0].backward()
    assert b.learner.a.stem[0].weight.grad.any() and b.learner.p.weight.grad.any()
    b.learner.zero_grad()
    monkeypatch.setattr(learners, "_info_nce", lambda v, r: 0)
    b.loss()[0].backward()
    assert all(parameter.grad is None for parameter in b.learner.a.parameters())
    assert b.learner.merge.weights.grad.any()


def test_info_nce_literally():
    v, r = torch.randn(2, 6, 4)
    e = lambda i, j: torch.exp(F.cosine_similarity(v[i], r[j], dim=0) / 0.2)  # noqa: E731
    terms = [
        -torch.log(e(i, (i + 3) % 6) / sum(e(i, j) for j in range(6) if j != i)) for i in range(6)
    ]
    assert_close(learners._info_nce(v, r), sum(terms) / 6)


def test_joint_training_keeps_the_old_classes_that_finetuning_loses(train):
    for learner in ("finetune", "joint"):
        train(learner, "--learner", learner, "--split", "4+4", "--epochs", 16, "--probes", 0)
    assert cilref.load("finetune").accuracy[0][1] < 0.3 < 0.7 < cilref.load("joint").accuracy[0][1]


@pytest.mark.parametrize("learner", ["finetune", "lwf"])
def test_a_step_of_one_class_is_learned(learner, train):
    train("run", "--learner", learner, "--split", "3+1", "--epochs", 16, "--probes", 0)
    assert cilref.load("run").accuracy[1][1] > 0.7
