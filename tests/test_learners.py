"""Each learner's invariants, its loss against the written formula, and the one training loop."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, needs, results
from torch import nn
from torch.testing import assert_close

from cilref import learners
from cilref.config import LEARNERS, Options
from cilref.data.choosing import open_source
from cilref.data.tensors import sample_by_class
from cilref.learners import ridge_update
from cilref.memory import herd
from cilref.networks import frozen_copy, resnet
from cilref.runs import checkpoints, journal, planning, setup
from cilref.runs.store import Run
from cilref.training import Schedule, Step, _rate, fit, remember

CPU = torch.device("cpu")


class Bench:
    """A learner that has learned 5 classes, and has grown for 2 more."""

    def __init__(self, name, npz, **options):
        needs(name)
        options = Options(str(npz), learner=name, split="5+2+1", size=16, epochs=1, **options)
        self.plan = planning.plan(options, open_source(options), Path())
        self.data = setup.data(self.plan, CPU)
        self.learner, self.step = setup.learner(self.plan, self.data), None
        self.grow(5)
        self.learn()
        self.grow(2)

    def grow(self, new):
        t, old = (self.step.index + 1, self.step.seen) if self.step else (1, 0)
        kept, previous = self.learner.exemplars, frozen_copy(self.learner.network)
        images = torch.cat(
            [kept[kept >= 0], *sample_by_class(self.data.train.labels, range(old, old + new), None)]
        )
        self.step = Step(t, old, old + new, previous, images, self.plan.config, self.data)
        self.learner.grow(new)
        self.x, self.y = next(iter(self.step.batches(self.learner.augmentation)))

    def learn(self):
        self.learner.learn(self.step)
        remember(self.learner, self.step)

    def loss(self):
        return self.learner.eval().loss(self.x, self.y, self.step)


def kd(a, b):
    return -((b / 2).softmax(1) * (a / 2).log_softmax(1)).sum(1).mean()


def same(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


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


def test_schedules_and_the_best_epoch(npz):
    b = Bench("finetune", npz)
    paper = planning.plan(Options("shapes", "paper"), open_source(Options("shapes")), Path()).config
    assert [_rate(Schedule(80, (40, 70)), paper, e) for e in (39, 40, 70)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )
    assert [_rate(Schedule(10), paper, e) for e in (0, 5)] == pytest.approx([0.1, 0.05])
    states, scores = [], iter([1, 5, 2])
    b.step.config = paper
    fit(
        b.learner,
        b.learner.loss,
        b.step.batches(),
        Schedule(3),
        score=lambda: states.append(copy.deepcopy(b.learner)) or next(scores),
    )
    assert same(b.learner, states[1]) and not same(b.learner, states[2])


ALIKE = "lwf", "icarl", "wa", "memo", "tagfex"  # they resume much as finetune or der does


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ALIKE)) for name in LEARNERS]
)
def test_every_learner_resumes_mid_step_under_the_penalty(name, train, monkeypatch):
    needs(name)
    flags = "--learner", name, "--penalty", 0, 0.3, "--epochs", 2, "--memory", 16
    train("whole", *flags)
    monkeypatch.setenv("CILREF_CACHE", "another cache")  # so that no training is shared
    epoch, epochs = journal.RunJournal.epoch, []

    def interrupted(self, *args, **kwargs):
        epoch(self, *args, **kwargs)
        epochs.append(self._step)
        raise KeyboardInterrupt

    monkeypatch.setattr(journal, "SAVE_EVERY", 0)
    monkeypatch.setattr(journal.RunJournal, "epoch", interrupted)
    stops = sum(event["event"] == "epoch" for event in Run(Path("whole")).events()[0])
    for _ in range(stops):  # stopped after every single epoch, and none is trained twice
        train("broken", *flags, code=130)
    train("broken", *flags)
    assert results("broken") == results("whole")
    assert_close(
        *(list(checkpoints.read(Run(Path(f)))) for f in ("broken", "whole")), atol=0, rtol=0
    )
    assert all(
        len(results("whole")[key]) == 4 for key in ("forget", "preserve", "strength", "learned")
    )


def test_the_penalty_changes_training_and_a_frozen_branch_is_stored_once(train):
    train("der", "--learner", "der")
    train("penalised", "--learner", "der", "--penalty", 0.7, 1)
    plain, penalised = (
        torch.load(f"{f}/step-3.pt", weights_only=True) for f in ("der", "penalised")
    )
    assert not torch.equal(plain["network.head.weight"], penalised["network.head.weight"])
    stored = {name.split(".")[2] for name, t in plain.items() if "branches" in name and t.numel()}
    assert stored == {"2"}


def test_the_learner_in_the_docs(train):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/learners.md").read_text("utf-8"), re.S)[
        1
    ]
    Path("my_file.py").write_text(code, "utf-8")
    flags = "--split", "4+4", "--epochs", 12, "--batch-size", 16
    train("mine", *flags, "--learner", "my_file.py:MyLearner")
    train("baseline", *flags)
    assert results("mine")["last_accuracy"] > results("baseline")["last_accuracy"] + 0.2
    assert np.isfinite(results("mine")["forget"]).all()
    Path("my_file.py").write_text(code + "\n# edited\n", "utf-8")
    assert "learner's file" in train("mine", *flags, "--learner", "my_file.py:MyLearner", code=2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", LEARNERS)
def test_a_gpu_run_is_measured_again_on_the_cpu(name, train):
    needs(name)
    flags = "--learner", name, "--penalty", 0.7, 1
    train("run", *flags, "--device", "cuda")
    on_gpu = results("run")
    train("run", *flags, "--precision", "float64")
    assert results("run")["forget"] == pytest.approx(on_gpu["forget"], abs=1e-2)
