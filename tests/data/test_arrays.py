"""Images and labels in an .npz file."""

import numpy as np
import pytest
from conftest import pictures
from loading import load

from cilref.config import InputError


def test_npz_labels_keep_their_own_names():
    x, y = pictures(4, 5)
    shuffled = np.random.RandomState(0).permutation(20)
    np.savez("d.npz", x=x[shuffled], y=np.array([1, 2, 10, 50])[y][shuffled])
    data = load("d.npz")
    assert data.classes == ["1", "10", "50", "2"]
    assert np.allclose(
        data.train.pixels[data.train.labels == 1].float().mean((0, 1, 2)),
        x[y == 2].mean((0, 1, 2)),
        atol=2,
    )


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: {"X": x / 255, "Y": y.astype(float)},
        lambda x, y: {"images": x.transpose(0, 3, 1, 2), "labels": y[:, None]},
        lambda x, y: {"data": x.astype(np.float32), "targets": np.eye(4)[y]},
        lambda x, y: {"arr_0": x.astype(np.int64), "arr_1": y.astype(str)},
        lambda x, y: {
            "train_images": np.concatenate([x, x[..., :1] * 0 + 255], 3),
            "train_labels": y.astype("S"),
        },
    ],
)
def test_npz_forms(form):
    x, y = pictures(4, 5)
    np.savez("clean.npz", x=x, y=y)
    np.savez_compressed("d.npz", **form(x, y))
    assert load("d.npz").fingerprint == load("clean.npz").fingerprint


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (lambda x, y: {"x": x, "y": y.astype(object)}, "pickles are never loaded"),
        (lambda x, y: {"x": x / 128 - 1, "y": y}, "without normalising"),
        (lambda x, y: {"x": x * np.nan, "y": y}, "NaN"),
        (lambda x, y: {"x": x[1:], "y": y}, "19 images"),
        (lambda x, y: {"x": x.reshape(20, -1), "y": y}, r"shape \(20, 768\)"),
        (lambda x, y: {"x": x, "y": y + 0.5}, "whole numbers"),
        (lambda x, y: {"pics": x, "y": y}, "holds pics, y"),
        (lambda x, y: {"x_train": x, "y_train": y, "x_test": x}, "y_test"),
        (
            lambda x, y: {"x_train": x, "y_train": y, "x_test": x[5:], "y_test": y[5:]},
            "class 0 is in y_train but not in y_test",
        ),
    ],
)
def test_npz_faults(form, cause):
    np.savez("d.npz", **form(*pictures(4, 5)))
    with pytest.raises(InputError, match=cause):
        load("d.npz")
