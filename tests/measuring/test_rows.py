"""`results.interactions`: each probe's interactions, and its place in the user's data."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, write_folders
from PIL import Image
from torch import nn
from torch.utils import data as D

import cilref
from cilref.config import InputError

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*near chance"),
    pytest.mark.usefixtures("no_plots"),
]
X = torch.randn(40, 1, 8, 8, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([3, 0, 1, 2] * 10)
STEPS = [1, 3], [0, 2]
PATCHES = [9, 27, 46]


def model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 4))


def track(x=X, y=Y, seed=0, **options):
    """Each step's loader draws its own classes from the one data set."""
    options = {"probes": 6, "patches": PATCHES, "baseline": 0, **options}
    with cilref.Tracker("run", **options) as tracker:
        for t, labels in enumerate(STEPS):
            sampler = D.SubsetRandomSampler(np.flatnonzero(np.isin(y, labels)))
            loader = D.DataLoader(D.TensorDataset(x, y), 8, sampler=sampler)
            results = tracker.add(model(seed + t), loader)
    return results


def forgotten(rows, orders):
    """Eq. 4 by order."""
    before, after = rows["before"], rows["after"]
    lost = abs(before) - (before * after > 0) * np.minimum(abs(before), abs(after))
    order = np.array([S.bit_count() for S in range(lost.shape[1])])
    return pytest.approx([lost[:, order == m].mean() for m in range(1, orders + 1)])


def test_a_tracked_runs_rows_are_those_of_the_users_images():
    results = track()
    rows = results.interactions(k=1, t=2)
    x, y = X[rows["index"]], Y[rows["index"]]
    assert rows["label"].tolist() == y.tolist() and len(set(rows["index"])) == 6
    for when, network, seen in (("before", model(0), [1, 3]), ("after", model(1), [1, 3, 0, 2])):
        places = torch.tensor([seen.index(label) for label in y])
        f = lambda batch: network(batch)[:, seen]  # noqa: B023, E731
        assert rows[f"right_{when}"].tolist() == (f(x).argmax(1) == places).tolist()
        pairs = zip(x, places, strict=True)
        effects = np.stack([cilref.extract_interactions(f, *pair, PATCHES) for pair in pairs])
        assert rows[when] == pytest.approx(effects / abs(effects[:, 1:].sum(1)).mean(), abs=1e-4)
    assert results.later_pairs[1, 2].forget == forgotten(rows, 3)
    assert 3 <= len(repr(results).splitlines()) <= 6 and f"fm: {results.fm:.2f}" in repr(results)

    again = track(X.flip(0), Y.flip(0)).interactions(1, 2)
    assert again["index"].tolist() == (39 - rows["index"]).tolist()


def test_unmeasured_orders_are_nan():
    results = track(max_order=1)
    rows = results.interactions(1, 2)
    assert np.isnan(rows["before"][0]).tolist() == [S.bit_count() > 1 for S in range(8)]
    assert results.forget == forgotten(rows, 1)


def test_bad_steps_and_replaced_outputs_are_named():
    results = track()
    for k, t in [(0, 1), (2, 1), (1, 1), (1, 3), ("1", 2), ([1], 2)]:
        with pytest.raises(InputError, match="count from 1, and need k < t ≤ 2"):
            results.interactions(k, t)
    with pytest.warns(UserWarning, match="is now in"):
        track(seed=5)
    with pytest.raises(InputError, match="load it again"):
        results.interactions(1, 2)
    shutil.rmtree("run")
    with pytest.raises(InputError, match="needs probes"):
        track(probes=0).interactions(1, 2)


def saved_images(k):
    return [np.load(file)["image"] for file in sorted(Path("run").glob(f"probes-*/step-{k}/?.npz"))]


def test_the_index_is_the_row_of_an_array(train, npz):
    train("run", "--split", "4+4", "--regions", 2, "--variables", 12, "--test-per-class", 3)
    results = cilref.load("run")
    rows = results.interactions(1, 2)
    assert np.array_equal(np.load(npz)["x_test"][rows["index"]], saved_images(1))
    assert rows["source"].tolist() == [f"x_test[{row}]" for row in rows["index"]]
    assert results.forget == forgotten(rows, 4) and len(results.probing.patches[0]) == 16


@pytest.mark.parametrize("part", ["test", "train"])
def test_the_source_is_the_file(part, train):
    write_folders(Path("photos"))
    limits = "--per-class", 3, "--test-per-class", 2, "--probe-seed", 1
    train("run", "--data", "photos", "--split", "2+2", "--probe-images", part, *limits)
    results = cilref.load("run")
    rows = results.interactions(1, 2)
    for i, image in enumerate(saved_images(1)):
        file = sorted(Path("photos", part, results.classes[rows["label"][i]]).iterdir())
        assert file[rows["index"][i]] == Path("photos", rows["source"][i])
        assert np.array_equal(Image.open(file[rows["index"][i]]), image)


@pytest.mark.parametrize("name", ["format-1", "0.2-tracked", "0.3-finished"])
def test_a_folder_of_an_earlier_release_has_rows_without_indices(name):
    results = cilref.load(ROOT / "tests/releases" / name)
    rows = results.interactions(1, 2)
    assert set(rows["index"]) == {-1}
    assert results.later_pairs[1, 2].forget == forgotten(rows, results.probing.orders)


def test_loading_and_showing_results_imports_no_torch():
    folder = "tests/releases/format-1"
    code = f"import sys, cilref; repr(cilref.load('{folder}')); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
