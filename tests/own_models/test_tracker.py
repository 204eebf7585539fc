"""`Tracker`, in loops as people write them."""

import copy
import gc
import itertools
import json
import os
import random
import subprocess
import sys
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, pictures, results, snapshot
from torch import nn
from torch.utils import data as D

import cilref
from cilref.config import InputError
from cilref.own_models import progress_bar
from cilref.runs.store import Run

STEPS = [[5, 2], [0], [6, 3]]  # of a head with 8 outputs
PATCHES = [9, 27, 46]
HALVES = range(4), range(4, 8)
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*near chance"),
    pytest.mark.usefixtures("no_plots"),
]


def data_of(labels, each=5, channels=3):
    x, y = pictures(8, each, size=8)
    x = torch.tensor(x[..., np.arange(channels) % 3]).permute(0, 3, 1, 2) / 64 - 2
    return x[np.isin(y, labels)].contiguous(), torch.tensor(y[np.isin(y, labels)])


def network(seed, channels=3):
    return copy.deepcopy(trained(seed, channels))


@cache
def trained(seed, channels):
    torch.manual_seed(seed)
    layers = nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(144, 8)).eval()
    x, y = data_of(range(8), channels=channels)
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(6):  # so that it is right on some images, and wrong on others
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.train()


def start(out="run", **options):
    return cilref.Tracker(out, **{"probes": 2, "patches": PATCHES, "name": "mine", **options})


def track(out, steps=(0, 1, 2), data=lambda t: data_of(STEPS[t]), model=network, **options):
    with start(out, **options) as tracker:
        for t in steps:
            tracker.add(model(t), data(t))
    return cilref.load(out)


def so_far(t):
    return data_of([label for labels in STEPS[: t + 1] for label in labels])


def status(out="run"):
    return Run(Path(out)).status()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return track(tmp_path_factory.mktemp("tracked"))


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    return track(tmp_path_factory.mktemp("tracked"), (0, 1))


@pytest.mark.parametrize("channels", [1, 3])
def test_it_gives_what_the_definitions_give(channels):
    tests = [data_of(labels, 3, channels) for labels in STEPS]
    models = [network(t, channels).eval() for t in range(3)]
    found = track("run", data=tests.__getitem__, model=models.__getitem__, probes=9)
    baseline, effects, among_old, ends = tests[0][0].mean(0), {}, {}, {}
    for t, model in enumerate(models):
        seen = [label for labels in STEPS[: t + 1] for label in labels]
        for k, (x, y) in enumerate(tests[: t + 1]):
            guesses = torch.tensor(seen)[model(x)[:, seen].argmax(1)]
            assert found.accuracy[k][t] == (guesses == y).sum().item() / len(y)
            known = [label for labels in STEPS[: k + 1] for label in labels]
            for classes, kept in ((known, among_old), (seen, effects)):
                f = torch.zeros(len(x), 8, dtype=torch.float64)
                for S in range(8):
                    masked = x.clone()
                    for row, column in (divmod(c, 8) for i, c in enumerate(PATCHES) if ~S >> i & 1):
                        masked[:, :, row, column] = baseline[:, row, column]
                    p = model(masked).detach().double()[:, classes].softmax(1)
                    f[:, S] = p[range(len(y)), [classes.index(label) for label in y]].logit()
                scale = (f[:, -1] - f[:, 0]).abs().mean()
                kept[k, t] = cilref.interactions.harsanyi_literal(f) / scale
            ends[k, t] = f[:, [-1, 0]].mean(0)

    def eq_5(of_pair):
        return ((of_pair(0, 1) + (of_pair(0, 2) + of_pair(1, 2)) / 2) / 2).tolist()

    def part(later, which):
        def of_pair(k, t):
            split = cilref.forgetting.forgotten_and_preserved(effects[k, k], later[k, t])[which]
            return torch.stack([split[:, S].mean() for S in ([1, 2, 4], [3, 5, 6], [7])])

        return pytest.approx(eq_5(of_pair), abs=1e-4)

    assert (found.forget, found.preserve) == (part(effects, 0), part(effects, 1))
    assert found.forget_among_old == part(among_old, 0) != found.forget
    assert found.preserve_among_old == part(among_old, 1)
    falls = eq_5(lambda k, t: ends[k, k] - ends[k, t])
    assert [found.fall, found.fall_of_empty] == pytest.approx(falls, abs=1e-4)
    assert len(found.rounding) == 3 and 0 < max(found.rounding) < 0.1 and len(found.readings) == 12
    (a, b, c), (_, d, e), _ = found.accuracy
    assert found.fm == pytest.approx((max(a, b) - c + d - e) / 2)
    assert (found.classes, found.steps) == (["2", "5", "0", "3", "6"], [2, 1, 2])
    assert found == cilref.load("run") and any(0 < (a or 0) < 1 for r in found.accuracy for a in r)


def test_a_frozen_model_that_only_gains_classes_loses_nothing_among_the_old():
    found = track("run", model=lambda t: network(0))
    assert min(found.forget) > 0 and found.fall > 0
    assert found.forget_among_old == pytest.approx([0, 0, 0], abs=1e-6)


def test_low_orders_alone_equal_those_of_all_orders():
    patches = [9, 10, 27, 28, 46]
    low, whole = (track(f"{m}", patches=patches, max_order=m) for m in (2, None))
    for name in ("forget", "preserve_total", "forget_among_old", "strength"):
        assert getattr(low, name) == pytest.approx(getattr(whole, name)[:2], abs=1e-5)
    assert low.readings[0].forget == pytest.approx(low.forget) and len(low.rounding) == 2
    assert low.fall == pytest.approx(whole.fall, abs=1e-5) and low.salient is None


def test_distances_in_place_of_scores_draw_a_warning():
    model = network(0).eval()
    with pytest.warns(UserWarning, match="near chance.*distances"):
        found = start().add(lambda x: -model(x), data_of(range(8)))
    assert "--" not in found.notes[0]


def test_a_long_step_is_announced_once(monkeypatch, capsys):
    monkeypatch.setattr("cilref.runs.progress._REPORT_EVERY", 0)
    track("quick", (0,))
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress_bar, "LONG", -1)
    track("slow", (0,))
    said = capsys.readouterr().err
    assert said.count("step 1 will take about") == 1 and "max_order" in said


def test_regions_and_float64():
    quadrants = [
        [8 * r + c for r in rows for c in columns] for rows in HALVES for columns in HALVES
    ]
    found = track("run", (0, 1), patches=None, regions=2, precision="float64")
    single = track("by hand", (0, 1), patches=quadrants)
    assert found.forget == pytest.approx(single.forget, abs=1e-4) and found.forget != single.forget
    assert found.probing.patches == single.probing.patches and found.rounding is None


class Endless:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return itertools.cycle(self.batches)


class KeepsItsWorkers(D.DataLoader):
    def __init__(self, data):
        super().__init__(data, 4)
        self.count = len(self.batch_sampler)
        vars(self)["batch_sampler"] = Endless(self.batch_sampler)
        self.stream = super().__iter__()

    def __iter__(self):
        return itertools.islice(self.stream, self.count)


class Stream(D.IterableDataset):
    def __init__(self, t):
        self.items = list(zip(*data_of(STEPS[t]), strict=True))

    def __iter__(self):
        return iter(random.sample(self.items, len(self.items)))


def dataset(t):
    return D.TensorDataset(*data_of(STEPS[t]))


def by_sampler(t):
    x, y = data_of(range(8))
    sampler = D.SubsetRandomSampler(np.flatnonzero(np.isin(y, STEPS[t])))
    return D.DataLoader(D.TensorDataset(x, y), 3, sampler=sampler)


FORMS = {
    "with older classes": so_far,
    "a data set": dataset,
    "arrays": lambda t: [part.numpy()[::-1].copy() for part in data_of(STEPS[t])],
    "PyCIL's items": lambda t: [(i, x, int(y)) for i, (x, y) in enumerate(dataset(t))],
    "Avalanche's items": lambda t: [(x, int(y), t) for x, y in dataset(t)],
    "labels in a column": lambda t: [(x, y[None]) for x, y in dataset(t)],
    "shuffled and cut": lambda t: D.DataLoader(dataset(t), 4, shuffle=True, drop_last=True),
    "a subset's sampler": by_sampler,
    "drawn with replacement": lambda t: D.DataLoader(
        d := dataset(t), 4, sampler=D.WeightedRandomSampler([1] * len(d), len(d))
    ),
    "a list of batches": lambda t: list(D.DataLoader(dataset(t), 5)),
    "dicts": lambda t: D.DataLoader([{"id": 7, "label": y, "pixels": x} for x, y in dataset(t)], 4),
    "an endless sampler": lambda t: D.DataLoader(
        d := dataset(t), batch_sampler=Endless([[i] for i in range(len(d))])
    ),
    "a loader that ends by its length": lambda t: KeepsItsWorkers(dataset(t)),
    "a stream": lambda t: D.DataLoader(Stream(t), 4, drop_last=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_data_changes_nothing(form, two_steps):
    assert track("run", (0, 1), data=FORMS[form]) == two_steps


def test_a_function_around_a_model_in_train_mode(unbroken):
    def wrapped(t):
        model = network(t)
        return lambda x: {"logits": model(x).masked_fill(torch.arange(8) == 7, -torch.inf)}

    assert track("run", model=wrapped) == unbroken


class Noisy(D.TensorDataset):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x + 0.01 * (random.random() + np.random.rand() + torch.rand(())), y


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_training_with_it_equals_training_without(workers):
    def loop(add):
        model, generator, losses = network(0), torch.Generator().manual_seed(1), []
        torch.manual_seed(4)
        random.seed(2), np.random.seed(3), model[1].eval()
        optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        rest = {"generator": generator, "num_workers": workers, "persistent_workers": workers > 0}
        loaders = [D.DataLoader(Noisy(*data_of(labels)), 4, True, **rest) for labels in STEPS]
        for t in range(3):
            for x, y in (batch for loader in loaders[: t + 1] for batch in loader):
                (loss := F.cross_entropy(model(x), y)).backward()  # gradients add up
                optimiser.step()
                losses.append(loss.item())
            add(model, loaders[t])
        draws = random.random(), np.random.rand(), torch.rand(1), torch.rand(1, generator=generator)
        state = [value.tolist() for value in model.state_dict().values()]
        return losses, draws, state, [module.training for module in model.modules()]

    assert loop(start().add) == loop(lambda model, data: None)
    assert cilref.load("run").steps_done == 3


def test_it_keeps_no_model_and_no_data_that_newer_data_holds():
    tracker, kept = start(), []
    for t in range(3):
        tracker.add(model := network(t), data := D.TensorDataset(*so_far(t)))
        kept += [weakref.ref(model), weakref.ref(data)]
    del model, data
    gc.collect()
    assert [reference() is not None for reference in kept] == [False] * 5 + [True]


def test_the_picture_undoes_the_normalisation():
    pixels = torch.randint(256, (4, 3, 8, 8))
    pixels[0, :, 0, 0], pixels[1, :, 0, 0] = 0, 255
    mean, std = torch.tensor([[90, 120, 200], [40, 60, 80]]).view(2, 3, 1, 1)
    start().add(network(0), ((pixels - mean) / std, torch.tensor([0, 1, 0, 1])))
    image = np.load(next(Path("run").glob("probes-*/step-1/0.npz")))["image"]
    assert image.tolist() in pixels[::2].permute(0, 2, 3, 1).tolist()


def test_a_group_of_cells_is_one_variable():
    track("cells", (0,))
    assert track("run", (0,), patches=[[9, 27], 46]) == track("run", (0,), patches=[(9, 27), [46]])
    cells, groups = (np.load(next(Path(f).glob("*/step-1/0-1.npy"))) for f in ("cells", "run"))
    assert groups == pytest.approx(cells[[0b000, 0b011, 0b100, 0b111]], abs=1e-5)


def test_explain_and_compare_open_it_and_names_stay_text(cli):
    name, classes = "=[b]a/b $x$", ["zero", 1, "[red]two", 3, 4, "five", "six"]
    track("one", name=name, classes=classes)
    track("two", name=None, model=lambda t: network(t + 1), data=so_far, classes=classes)
    assert "[red]two: image 1 of 2 from step 1" in cli("explain", "one")
    assert f"Compared with {name}" in cli("compare", "one", "two")
    assert f"'{name}" in next(Path().glob("compare*.csv")).read_text("utf-8")
    assert cilref.load("two").config.name == "two"
    track("masked otherwise", baseline=0, classes=classes)
    assert "differ" in cli("compare", "one", "masked otherwise", code=2)


def test_seeds_of_one_name_give_a_seed_control():
    from cilref.reports.one_run import seed_controls

    first = track("one", (0, 1))
    track("other method", (0, 1), seed=2, name="other")
    assert not seed_controls(Run(Path("one")), first)
    track("two", (0, 1), seed=2, model=lambda t: network(t + 5))
    assert min(seed_controls(Run(Path("one")), first)[None].forget) > 0
    first_probe, second_probe = sorted(Path("two").glob("probes-*/step-1/?.npz"))
    first_probe.write_bytes(second_probe.read_bytes())  # as from another draw
    assert not seed_controls(Run(Path("one")), first)


def test_the_status_from_start_to_end():
    tracker = start()
    assert status() == "running" and Run(Path("run")).results() is None
    tracker.add(network(0), so_far(0))
    assert status() == "running"
    tracker.close()
    assert status() == "finished" and cilref.load("run").finished
    for error, expected in ((KeyboardInterrupt, "stopped"), (KeyError, "failed")):
        with pytest.raises(error), start(expected) as tracker:
            tracker.add(network(0), so_far(0))
            raise error
        assert status(expected) == expected and cilref.load(expected).steps_done == 1
        assert not cilref.load(expected).finished


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ("tracker.close()", "finished"),
        ("", "stopped"),
        ("sys.exit(1)", "stopped"),
        ("1 / 0", "failed"),
        ("os._exit(9)", "stopped"),
    ],
)
def test_the_status_when_the_program_ends(end, expected):
    code = f"""import os, sys, torch; sys.path.insert(0, {str(ROOT)!r}); import cilref
tracker = cilref.Tracker("run", probes=1, variables=2)
tracker.add(lambda x: x.flatten(1), (torch.randn(2, 1, 8, 8), torch.arange(2)))
{end}"""
    subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert status() == expected and cilref.load("run").steps_done == 1
    assert cilref.load("run").finished == (expected == "finished")


def test_a_loop_that_catches_its_crash_is_not_finished(unbroken):
    def loop(out, closes):
        tracker = start(out)
        try:
            for t in range(3):
                tracker.add(network(t), data_of(STEPS[t]))
            raise KeyError
        finally:
            if closes:
                tracker.close()

    for expected in ("stopped", "failed"):
        with suppress(KeyError):
            loop(expected, closes=expected == "failed")
        gc.collect()
        assert status(expected) == expected and not cilref.load(expected).finished
    assert cilref.load("stopped").readings == unbroken.readings


def test_a_loop_that_is_tried_again_within_an_except_can_finish():
    try:
        crashed((0,))
        raise MemoryError
    except MemoryError:
        tracker = start()
        tracker.add(network(0), so_far(0))
        tracker.close()
    assert status() == "finished"


def crashed(steps=(0, 1)):
    with pytest.raises(KeyError), start() as tracker:
        for t in steps:
            tracker.add(network(t), data_of(STEPS[t]))
        raise KeyError


def test_a_loop_that_starts_again_measures_only_what_is_new(unbroken):
    crashed()
    stamps = {file: file.stat().st_mtime_ns for file in Path("run").rglob("*.np?")}
    assert track("run") == unbroken and status() == "finished"
    assert stamps == {file: file.stat().st_mtime_ns for file in stamps}


@pytest.mark.parametrize("steps", [(2,), (1, 2)])
def test_a_loop_that_goes_on_needs_the_older_data(steps, unbroken):
    crashed()
    with pytest.raises(InputError, match="needs the test data of step 1"):
        track("run", steps)
    assert track("run", steps, so_far) == unbroken


@pytest.mark.parametrize("first", [0, 1])
def test_other_weights_move_a_run_that_crashed_aside_whole(first):
    def other(t):
        return network(t + 10 * (t >= first))

    crashed((0, 1, 2))
    before, outputs = cilref.load("run"), len([*Path("run").rglob("*.np?")])
    with pytest.warns(UserWarning, match=f"another network .*for step {first + 1}"):
        found = track("run", (0, 1), model=other)
    assert found == track("fresh", (0, 1), model=other)
    assert cilref.load("run/earlier-1") == before
    assert len([*Path("run/earlier-1").rglob("*.np?")]) == outputs


def test_a_finished_run_can_go_on(unbroken):
    track("run", (0, 1))
    assert track("run", (2,), so_far) == unbroken


def test_a_repeated_loop_mends_damaged_outputs(unbroken):
    track("run")
    file = next(Path("run").glob("probes-*/setup.npz")).parent / "step-1/1-2.npy"
    whole = file.read_bytes()
    file.write_bytes(whole[:140] + bytes(16) + whole[156:])
    assert track("run") == unbroken and file.read_bytes() == whole


def hotter(t):
    model = network(t)
    return lambda x: model(x) * 1.1  # the same accuracy


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 2}, "seed: 1 against 2"),
        ({"name": "yours"}, "name: mine against yours"),
        ({"probes": 3}, "probes: 2 against 3"),
        ({"baseline": 0}, "the baseline"),
    ],
)
def test_a_finished_run_is_never_mixed_with_another(change, cause):
    before = track("run", (0, 1))
    for _ in range(2):
        with pytest.raises(InputError, match=cause):
            track("run", (0, 1), **change)
    assert cilref.load("run") == before and status() == "finished"


@pytest.mark.parametrize("left", [1, 3, 9, 14])
def test_a_crash_at_any_write_of_add_loses_no_earlier_step(left, unbroken, monkeypatch):
    def replace(*files, real=os.replace, count=iter(range(1, 99))):  # noqa: B008
        if next(count) == left:
            raise MemoryError
        real(*files)

    tracker = start()
    before = [tracker.add(network(t), data_of(STEPS[t])) for t in range(2)][-1]
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("os.replace", replace)
        tracker.add(network(7), data_of([1, 4]))
    assert status() == "failed" and cilref.load("run").to_json() == before.to_json()
    tracker = start() if left % 3 else tracker
    with tracker:
        tracker.add(network(2), so_far(2))
        assert status() == "running"
    assert cilref.load("run") == unbroken


@pytest.mark.filterwarnings("ignore:.*is now in")
@pytest.mark.parametrize(
    "change",
    [
        {"model": hotter},
        {"data": lambda t: data_of(STEPS[t], 4)},
        {"data": lambda t: data_of([[5, 2], [7]][t])},
        {"data": lambda t: data_of([[0, 2], [5]][t])},
    ],
)
def test_a_cell_that_is_run_again_starts_anew_and_keeps_the_earlier_run(change):
    before = track("run", (0, 1))
    assert track("run", (0, 1), **change) == track("fresh", (0, 1), **change)
    assert cilref.load("run/earlier-1") == before and status("run/earlier-1") == "finished"
    assert Run(Path("run")).saved() == Run(Path("fresh")).saved()


def test_a_new_tracker_does_not_finish_the_run_of_an_open_one():
    (old := start()).add(network(0), so_far(0))
    start().close()
    old.close()
    assert status() == "stopped" and not cilref.load("run").finished


def probed(out, k):
    files = sorted(Path(out).glob(f"probes-*/step-{k}/?.npz"))
    return [int(np.load(file)["label"]) for file in files]


def wide_second_step(t):
    return data_of([[0, 1], range(2, 8)][t])


def test_with_fewer_probes_than_classes_the_seed_draws_the_classes():
    for seed in range(3):
        track(f"{seed}", (0, 1), wide_second_step, probe_seed=seed)
        assert probed(f"{seed}", 1) == [0, 1] and len(set(probed(f"{seed}", 2))) == 2
    assert len({label for seed in "012" for label in probed(seed, 2)}) > 3


@pytest.mark.filterwarnings("ignore:.*is now in")
def test_a_stored_run_keeps_its_first_classes_and_the_next_run_does_not():
    track("run", (0, 1), wide_second_step)
    drawn = probed("run", 2)
    for file in (Path("run/config.json"), Path("run/results.json")):
        content = json.loads(file.read_text())
        del content["probing"]["classes_drawn_from"]
        file.write_text(json.dumps(content))
    for file in Path("run").glob("probes-*/step-2/*"):
        file.unlink()
    track("run", (0, 1), wide_second_step)
    assert probed("run", 2) == [2, 3] != drawn
    track("run", (0, 1), wide_second_step, model=hotter)
    assert probed("run", 2) == drawn


def test_a_model_that_depends_on_its_batch_has_the_accuracy_of_the_loops_batches():
    model = network(0).eval()
    model[1] = nn.BatchNorm2d(4, track_running_stats=False)
    x, y = data_of(range(8))
    shuffled = D.DataLoader(D.TensorDataset(x, y), 10, shuffle=True)
    for data in (shuffled, shuffled.dataset, (x, y)):
        with pytest.raises(InputError, match="depends on the batches"):
            start(probes=0).add(model, data)
    found = []
    for out, batches in enumerate([list(shuffled), D.DataLoader(shuffled.dataset, 5)]):
        right = sum(int((model(a).argmax(1) == b).sum()) for a, b in batches)
        found.append(start(f"{out}", probes=0).add(model, batches).last_accuracy)
        assert found[-1] == pytest.approx(right / len(y))
    assert found[0] != found[1]


def test_a_new_tracker_takes_over_from_an_open_one(unbroken):
    (old := start()).add(network(0), so_far(0))
    assert track("run") == unbroken
    with pytest.raises(InputError, match="closed"):
        old.add(network(1), so_far(1))


def test_data_that_is_changed_in_place_is_noticed():
    tracker, data = start(), dataset(0)
    tracker.add(network(0), data)
    data.tensors = data_of(STEPS[1])
    with pytest.raises(InputError, match="step 1 has changed"):
        tracker.add(network(1), data)


X, Y = data_of([0, 1])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((X, Y * 0), "two classes"),
        ((X, Y + 7), "there are 8, and a label 8"),
        ((X, Y - 1), "cannot be -1"),
        ((X, Y[1:]), "10 inputs and 9 labels"),
        ((X, F.one_hot(Y)), "one label"),
        ((X.byte(), Y), "floats"),
        ((X.permute(0, 2, 3, 1), Y), r"\[C, H, W\]"),
        ((X * torch.nan, Y), "not finite"),
        (iter([(X, Y)]), "read again"),
        ([], "empty"),
        ([{"image": X[0], "class": 0}], "keys"),
    ],
)
def test_bad_data_is_named(data, cause):
    with pytest.raises(InputError, match=cause):
        start().add(network(0), data)
    assert not Path("run/results.json").exists()


def test_a_step_needs_new_classes():
    (tracker := start()).add(network(0), (X, Y))
    with pytest.raises(InputError, match="step 2 has no new class"):
        tracker.add(network(1), (X, Y))


@pytest.mark.parametrize(
    "bad",
    [
        {"name": "a\x1b[2J"},
        {"name": " "},
        {"patches": [1, 1]},
        {"probes": -1},
        {"classes": 4},
        {"regions": 3},
        {"regions": 5, "patches": None},
        {"precision": "float16"},
    ],
)
def test_bad_settings_write_nothing(bad):
    with pytest.raises(InputError, match=r"^(?!.*--)"):
        start(**bad)
    assert not Path("run").exists()


def test_it_and_the_commands_keep_out_of_each_others_folders(train):
    train("trained", "--probes", 0)
    before = snapshot("trained")
    with pytest.raises(InputError, match="no tracker's"):
        start("trained")
    track("run", (0,))
    assert "a tracker's run" in train("run", code=2) and snapshot("trained") == before
    assert results("run")["steps"] == [2]
