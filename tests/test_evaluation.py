"""The root alone is the whole method, and gives the command's numbers."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT

import cilref
from cilref import evaluation, samples, splits

PROGRAM = re.search(r"```python\n(.*?)```", (ROOT / "docs/equations.md").read_text("utf-8"), re.S)[
    1
]
ONLY_TORCH_AND_NUMPY = """
import sys
sys.modules.update(dict.fromkeys(["torchvision", "PIL", "rich", "textual", "filelock", "sklearn"]))
"""


def test_the_program_runs_with_every_folder_deleted():
    Path("cilref").mkdir()
    for file in (ROOT / "cilref").glob("*.py"):
        shutil.copy(file, "cilref")
    # An editable install would otherwise still find the folders.
    alone = "sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f).lower()]\n"
    where = "assert networks.__file__.startswith(sys.argv[1]) and 0 < fm <= 1 and len(forget) == 6"
    Path("program.py").write_text(ONLY_TORCH_AND_NUMPY + alone + PROGRAM + where, "utf-8")
    subprocess.run([sys.executable, "program.py", Path.cwd()], check=True)


def test_the_roots_numbers_are_the_commands(cli):
    root = {}
    exec(PROGRAM, root)
    x, y = root["x"].numpy(), root["y"].numpy()
    np.savez("mine.npz", x_train=x[:360], y_train=y[:360], x_test=x[360:], y_test=y[360:])
    flags = "--learner lwf --split 2+2+2 --class-order sorted --epochs 2 --penalty 0.7 1 --probes 2"
    cli("train", "--data", "mine.npz", *flags.split(), "--variables", 6, "--out", "run")
    found = cilref.load("run")
    np.testing.assert_array_equal(np.array(found.accuracy, float), root["accuracy"])
    assert found.fm == root["fm"]
    for name in ("forget", "preserve", "chance"):  # float32 leaves about 1e-5 at order 6
        assert getattr(found, name) == pytest.approx(root[name].tolist(), rel=1e-3, abs=5e-5)


def test_the_two_accuracies_by_hand():
    logits = torch.tensor([[3.0, 1, 0, 9], [1, 3, 0, 2], [3, 1, 9, 0]])
    labels = torch.tensor([0, 1, 1])
    assert evaluation.accuracy(logits, labels) == 1 / 3
    assert evaluation.within_step_accuracy(logits, labels, range(2)) == 2 / 3


@pytest.mark.parametrize(("images", "width"), [(60, 8), (24, 50)])
def test_the_refitted_head_is_scikit_learns_with_each_image_left_out(images, width):
    linear_model = pytest.importorskip("sklearn.linear_model")
    from sklearn.model_selection import LeaveOneOut, cross_val_score
    from sklearn.preprocessing import scale

    labels = 4 + torch.arange(images) % 3
    features = 0.4 * torch.randn(7, width)[labels] + torch.randn(images, width)
    features = (features * torch.rand(width)).double()
    features[:, 0] = 2  # a dead feature
    head = linear_model.RidgeClassifier(alpha=0.01 * images)
    expected = cross_val_score(head, scale(features.numpy()), labels, cv=LeaveOneOut()).mean()
    assert 0.3 < expected < 1
    assert evaluation.refitted_accuracy(features, labels) == pytest.approx(expected)


@pytest.mark.parametrize("side", [2, 3, 4])
def test_regions_cover_the_image_once(side):
    found = splits.regions(side)
    assert len(found) == side**2 and sorted(sum(found, ())) == list(range(64))
    assert splits.regions(3)[4] == (27, 28, 35, 36)


def test_the_plain_form_names_images_that_it_cannot_take():
    x, y = torch.rand(4, 3, 8, 8), torch.arange(4)
    with pytest.raises(ValueError, match=r"uint8 .*not torch.float32 \[4, 3, 8, 8\]"):
        samples.from_tensors(x, y, x, y)
