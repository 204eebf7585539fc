"""From checkpoints to results.json."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, results
from rebuilding import networks

import cilref
from cilref.measuring import measurers
from cilref.runs import progress
from cilref.runs.store import Run

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.mark.parametrize("learner", ["der", pytest.param("memo", marks=pytest.mark.slow)])
def test_results_equal_the_equations_applied_by_hand(learner, train):
    train("run", "--learner", learner, "--split", "4+2+2", "--epochs", 3, "--precision", "float64")
    found, (nets, (data, *_)) = results("run"), zip(*networks("run"), strict=True)
    x, y = next(data.batches(data.test, [torch.arange(40)]))
    for k, (a, b) in enumerate([(0, 4), (4, 6), (6, 8)]):
        own = (y >= a) & (y < b)
        row = [(net(x[own]).argmax(1) == y[own]).double().mean().item() for net in nets[k:]]
        assert found["accuracy"][k] == pytest.approx([None] * k + row)

    def effects(k, net):
        rows = []
        for i in range(2):
            probe = np.load(next(Path("run").glob(f"probes-*/step-{k}/{i}.npz")))
            image = data.normalise(torch.from_numpy(probe["image"]).permute(2, 0, 1))
            patches, label = found["probing"]["patches"], int(probe["label"])
            assert label in [range(4), range(4, 6), range(6, 8)][k - 1]
            rows.append(
                cilref.extract_interactions(net.double(), image, label, patches, data.baseline)
            )
        rows = np.stack(rows)
        return rows / abs(rows[:, 1:].sum(1)).mean()

    def lost(a, b):
        lost = abs(a) - (a * b > 0) * np.minimum(abs(a), abs(b))
        return np.array(
            [lost[:, [S.bit_count() == m for S in range(16)]].mean() for m in (1, 2, 3, 4)]
        )

    def extended(k, classes):
        net, (x, y) = (
            cilref.networks.frozen_copy(nets[k - 2]).float(),
            next(data.batches(data.train, [torch.arange(96)])),
        )
        means = torch.stack([net.features(x[y == c]).mean(0) for c in classes])
        rows = means / means.norm(dim=1, keepdim=True) * net.head.weight.norm(dim=1).mean()
        net.head.weight.data = torch.cat([net.head.weight, rows])
        net.head.bias.data = torch.cat([net.head.bias, net.head.bias.mean().repeat(2)])
        return net

    pair = lambda k, t: lost(effects(k, nets[k - 1]), effects(k, nets[t - 1]))  # noqa: E731
    assert found["forget"] == pytest.approx(
        (pair(1, 2) + (pair(1, 3) + pair(2, 3)) / 2) / 2, abs=1e-7
    )
    new = [
        lost(effects(k, nets[k - 1]), effects(k, extended(k, c)))
        for k, c in [(2, [4, 5]), (3, [6, 7])]
    ]
    assert found["learned"] == pytest.approx(np.mean(new, axis=0), abs=1e-4)


def test_a_frozen_branch_is_enumerated_once_for_each_probe(train, monkeypatch):
    """But the demo measures each step at once, so that its bars are live."""
    calls, outputs = [], measurers.all_outputs
    monkeypatch.setattr(
        measurers, "all_outputs", lambda *a, **k: calls.append(a[1].dtype) or outputs(*a, **k)
    )
    flags = "--learner", "der", "--split", "2+2+2", "--backbone", "resnet8w8", "--memory", 12
    train("waits", *flags, "--scale", "small", "--batch-size", 32)
    assert calls.count(torch.float32) == 3 * 3 * 2  # branches, steps, probes
    train("live", *flags)
    assert calls.count(torch.float32) - 18 == (1 + 4 + 9) * 2
    assert results("live")["pairs"] == results("waits")["pairs"]


def test_low_orders_alone_equal_those_of_all_orders(train):
    train("run", "--variables", 8)
    whole = results("run")
    train("run", "--variables", 8, "--max-order", 3)
    for name in ("forget", "forget_total", "preserve_among_old", "strength", "learned"):
        assert results("run")[name] == pytest.approx(whole[name][:3], rel=1e-2, abs=1e-4)
    assert len(results("run")["rounding"]) == 3


def test_one_step_has_no_forgetting_and_two_steps_have(train):
    train("one", "--split", "b0-1")
    train("two", "--split", "b0-2")
    one, two = results("one"), results("two")
    assert one["fm"] is one["forget"] is one["preserve"] is None and len(one["strength"]) == 4
    assert np.isfinite([two["fm"], *two["forget"], *two["preserve"]]).all()


@pytest.mark.parametrize(
    "change",
    [
        ("--probes", 3),
        pytest.param(("--patches", 9, 10), marks=pytest.mark.slow),
        pytest.param(("--other-cells", "masked"), marks=pytest.mark.slow),
        pytest.param(("--probe-images", "train"), marks=pytest.mark.slow),
    ],
)
def test_other_probes_measure_again_and_never_retrain(change, train):
    train("run")
    before, stamps = (
        results("run"),
        [f.stat().st_mtime_ns for f in sorted(Path("run").glob("*.pt"))],
    )
    train("run", *change)
    train("fresh", *change)
    assert results("run") == results("fresh") and results("run")["forget"] != before["forget"]
    assert [f.stat().st_mtime_ns for f in sorted(Path("run").glob("*.pt"))] == stamps
    if "--probes" in change:
        train("run", "--probes", 0)
        assert results("run") == results("fresh")


def probed_classes(folder, k=1):
    found = cilref.load(folder)
    step = Run(Path(folder)).probes(found.probing) / f"step-{k}"
    return [int(np.load(step / f"{i}.npz")["label"]) for i in range(found.probe_counts[k])]


def test_with_fewer_probes_than_classes_the_seed_draws_the_classes(train):
    train("run", "--probes", 6)
    assert probed_classes("run") == [0, 1, 2, 3, 4, 0]
    drawn = []
    for seed in range(4):
        train("run", "--probe-seed", seed)
        drawn.append(probed_classes("run"))
        assert len(set(drawn[-1])) == 2 and probed_classes("run", k=2) == [5, 6]
    assert drawn[0] != [0, 1] and len(np.unique(drawn)) > 3
    train("run", "--probes", 3)
    assert probed_classes("run")[:2] == drawn[0]


def test_a_stored_run_keeps_its_first_classes_and_no_other_run_takes_them(cli):
    shutil.copytree(ROOT / "tests/releases/format-1", "old")
    flags = Run(Path("old")).saved().options.flags()
    for more in ([], ["--max-order", 2]):
        cli("train", *flags, *more, "--out", "old")
        assert probed_classes("old") == [0]
    Path("new").mkdir()
    shutil.copy("old/config.json", "new")
    cli("train", *flags, "--seed", 2, "--out", "new")
    assert probed_classes("new") == [1]


def test_progress_ends_whole(train, monkeypatch):
    monkeypatch.setattr(progress, "_REPORT_EVERY", 0)
    train("run")
    done = [event["done"] for event in Run(Path("run")).events()[0] if "done" in event]
    assert done == sorted(done) and done[0] < 0.9 and done[-1] == 1


def test_a_run_keeps_the_number_of_probes_that_was_its_default(cli, npz):
    flags = "--data", npz, "--split", "2+2", "--size", 8, "--epochs", 1, "--variables", 1
    cli("train", *flags, "--out", "run")
    assert cilref.load("run").probing.probes == 50
    for file in (Path("run/config.json"), Path("run/results.json")):
        content = json.loads(file.read_text())
        content["probing"]["probes"] = 10
        file.write_text(json.dumps(content))
    cli("train", *flags, "--out", "run")
    assert cilref.load("run").probing.probes == 10
