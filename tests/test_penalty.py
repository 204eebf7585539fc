"""Eq. 7–10, against brute force and the literal passes."""

import copy
import json
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, permutations
from pathlib import Path

import pytest
import torch
from conftest import write_npz
from torch import nn
from torch.testing import assert_close

import cilref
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


def met_in_eval_mode(model, x, baseline):
    """Eq. 9 for (0, 0.3) ÷ log C, written out."""
    visible = torch.rand(len(x), 64).argsort(1).view(-1, 1, 8, 8) < 19
    masked = torch.where(nn.functional.interpolate(visible.float(), x.shape[2]) > 0, x, baseline)
    change = model.eval()(masked) - model(baseline[None])
    return torch.distributions.Categorical(logits=change).entropy().mean() / math.log(4)


def test_in_a_users_loop_the_penalty_binds_the_evaluated_network_and_it_still_learns():
    labels = torch.arange(512) % 4
    images = torch.randn(4, 3, 1, 1)[labels] + torch.randn(512, 3, 8, 8)
    (x, x_test), (y, y_test), baseline = images.chunk(2), labels.chunk(2), images.mean(0)
    met, accuracy = {}, {}
    for alpha in (0, 1):
        layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
        head = [nn.Flatten(), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4)]
        net = nn.Sequential(*layers, *head)
        optimiser = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        for batch in torch.randint(256, (100, 32)):
            logits = net(x[batch])
            loss = nn.functional.cross_entropy(logits, y[batch])
            if alpha:
                loss -= penalty.interaction_loss(net.forward, x[batch], baseline, 0, 0.3)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        met[alpha] = met_in_eval_mode(net, x_test, baseline)
        accuracy[alpha] = (net(x_test).argmax(1) == y_test).float().mean()
    assert met[0] < 0.9 < 0.95 <= met[1]
    assert accuracy[1] > accuracy[0] - 0.1 > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["finetune", "lwf", "wa", "der", "memo", "foster", "tagfex"])
def test_by_default_the_penalty_takes_hold_in_every_learner(learner, cli):
    flags = "--data", write_npz("d.npz", each=40), "--learner", learner, "--split", "4+4"
    flags += "--size", 16, "--epochs", 12, "--batch-size", 16, "--probes", 0
    cli("train", *flags, "--out", "plain")
    printed = cli("train", *flags, "--penalty", 0, 0.3, "--out", "penalised")
    plain, penalised = cilref.load("plain"), cilref.load("penalised")
    assert plain.penalty_entropy is None and penalised.penalty_entropy >= 0.95
    assert "The penalty took hold" in printed
    for k in (0, 1):
        assert penalised.within_step_accuracy[k][k] > plain.within_step_accuracy[k][k] - 0.1


def test_the_control_changes_only_the_running_statistics(train):
    """With one batch a run, the masks' random draws cannot change what is trained on."""
    flags = "--split", "4", "--probes", 0, "--batch-size", 64
    train("plain", *flags)
    train("control", *flags, "--penalty", 0, 0.3, "--batchnorm", "update", "--alpha", 0)
    plain, control = (torch.load(f"{name}/step-1.pt") for name in ("plain", "control"))
    differ = {name.rpartition(".")[2] for name in plain if not plain[name].equal(control[name])}
    assert differ == {"running_mean", "running_var", "num_batches_tracked"}


def test_a_run_that_began_under_keep_resumes_under_it_and_a_new_one_does_not(train):
    flags = "--probes", 0, "--penalty", 0, 0.3
    train("old", *flags, "--batchnorm", "keep")
    before = cilref.load("old")
    settings = json.loads(Path("old/config.json").read_text())
    del settings["options"]["batchnorm"]  # it was the default then
    Path("old/config.json").write_text(json.dumps(settings))
    Path("old/step-3.pt").unlink()
    Path("old/results.json").unlink()
    train("old", *flags)
    train("new", *flags)
    assert cilref.load("old") == before and before.config.batchnorm == "keep"
    assert cilref.load("new").config.batchnorm == "clean"


@pytest.mark.filterwarnings("ignore:.torch.jit.script")
def test_batchnorm_that_the_penalty_cannot_reach_is_refused():
    net, x = small_network(), torch.randn(4, 3, 8, 8).double()

    def in_another_thread(images):
        return ThreadPoolExecutor(1).submit(net, images).result()

    for model in (torch.jit.script(net), in_another_thread):
        with pytest.raises(ValueError, match="the penalty cannot reach"):
            penalty.interaction_loss(model, x, x.mean(0), 0.2, 0.6)
    assert net[1].track_running_stats and not net[1].running_mean.any()
