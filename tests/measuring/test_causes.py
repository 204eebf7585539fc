"""Why accuracy fell: planted cases of each cause, and the refitted head against scikit-learn."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from rebuilding import networks
from torch import nn

import cilref
from cilref.config import InputError

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*near chance"),
    pytest.mark.usefixtures("no_plots"),
]


def data_of(step):
    """Pixel c of the first row is bright in class c. All else is noise."""
    y = torch.arange(60) % 2 + 2 * step
    x = 0.1 * torch.randn(60, 1, 8, 8, generator=torch.Generator().manual_seed(step))
    x[range(60), 0, 0, y] += 1
    return x, y


def sound(x):
    return x[:, 0, 0, :4]


def blind_to_old_classes(x):
    return torch.cat([x[:, 0, 7, :2], x[:, 0, 0, 2:4]], dim=1)


def two_steps(features, head, out="run"):
    with cilref.Tracker(out, probes=0) as tracker:
        tracker.add(sound, data_of(0), features=features and sound)
        tracker.add(lambda x: head((features or sound)(x)), data_of(1), features=features)
    return cilref.load(out)


@pytest.mark.parametrize(
    ("features", "head", "expected"),
    [
        (sound, lambda z: z + torch.tensor([0, 0, 5, 5]), (1, 0, 0)),
        (sound, lambda z: z[:, [1, 0, 2, 3]] + torch.tensor([0.5, 0.5, 0, 0]), (0, 1, 0)),
        (blind_to_old_classes, lambda z: z + torch.tensor([0.5, 0.5, 0, 0]), (0, 0, 0.5)),
    ],
    ids=["outvoted", "stale head", "lost features"],
)
def test_a_planted_cause_is_found(features, head, expected):
    causes = two_steps(features, head).causes
    found = causes.outvoted, causes.stale_head, causes.lost_features
    assert found == pytest.approx(expected, abs=0.15) and sum(found) == pytest.approx(causes.fall)


def test_a_repeated_loop_fills_in_the_features_and_keeps_them():
    without = two_steps(None, lambda z: z)
    assert without.refitted_accuracy is None and without.causes.stale_head is None
    assert two_steps(sound, lambda z: z).refitted_accuracy == [[1, 1], [None, 1]]
    assert two_steps(None, lambda z: z).refitted_accuracy == [[1, 1], [None, 1]]
    assert not Path("run/earlier-1").exists()


def test_features_leave_the_model_and_the_random_state_as_they_were():
    layers = nn.Conv2d(1, 4, 8), nn.BatchNorm2d(4), nn.Dropout(), nn.Sigmoid()
    backbone = nn.Sequential(*layers)  # its features are [B, 4, 1, 1], and look like probabilities
    model = nn.Sequential(backbone, nn.Flatten(), nn.Linear(4, 2))

    def state():
        weights = [value.tolist() for value in model.state_dict().values()]
        modes = [module.training for module in model.modules()]
        return weights, modes, torch.get_rng_state().tolist(), random.getstate()

    before = state()
    found = cilref.Tracker("run", probes=0).add(model, data_of(0), lambda x: backbone(x))
    assert state() == before
    x, y = data_of(0)
    expected = cilref.evaluation.refitted_accuracy(backbone.eval()(x).flatten(1).detach(), y)
    assert found.refitted_accuracy == [[expected]]


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (torch.zeros(60, 4), "a function.*not Tensor"),
        (lambda x: x, r"returns torch.float32 \[60, 1, 8, 8\]"),
        (lambda x: sound(x).T, r"\[4, 60\]"),
        (lambda x: sound(x).long(), "int64"),
        (lambda x: {"features": sound(x)}, "returns a dict"),
        (lambda x: sound(x) / 0, "not all finite"),
    ],
)
def test_bad_features_are_named_and_the_step_can_be_added_again(features, cause):
    tracker = cilref.Tracker("run", probes=0)
    with pytest.raises(InputError, match=cause):
        tracker.add(sound, data_of(0), features=features)
    assert tracker.add(sound, data_of(0), features=sound).refitted_accuracy == [[1]]


def test_a_trained_run_has_it_and_a_stored_one_gets_it_when_measured_again(train):
    linear_model = pytest.importorskip("sklearn.linear_model")
    np.savez("noise.npz", **noise("train", 6), **noise("test", 8))
    flags = "--data", "noise.npz", "--split", "3+2", "--variables", 2
    train("run", *flags, "--probes", 0)
    found = cilref.load("run").refitted_accuracy
    *_, (network, data) = networks("run")
    x, y = data.take(data.test, torch.arange(24))
    z = network.features(x).double().numpy()
    z = (z - z.mean(0)) / np.where(z.std(0) > 0, z.std(0), 1)
    right = []
    for i in range(24):
        head = linear_model.RidgeClassifier(0.24).fit(np.delete(z, i, 0), np.delete(y.numpy(), i))
        right.append(head.predict(z[[i]]) == int(y[i]))
    assert found[0][1] == pytest.approx(np.mean(right)) and found[1][0] is None

    stored = json.loads(Path("run/results.json").read_text())
    del stored["refitted_accuracy"]
    Path("run/results.json").write_text(json.dumps(stored))
    train("run", *flags, "--probes", 1)
    assert cilref.load("run").refitted_accuracy == found


def noise(part, each):
    images = np.random.RandomState(each).randint(256, size=(5 * each, 16, 16, 3), dtype=np.uint8)
    return {f"x_{part}": images, f"y_{part}": np.arange(5 * each) % 5}
