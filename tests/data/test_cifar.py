"""Getting CIFAR-100, from a server on this machine."""

import hashlib
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from conftest import SMALL, pictures, results
from loading import load
from torchvision.datasets import CIFAR100


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Point torchvision at a small archive in CIFAR-100's layout."""
    x, y = pictures(100, 2, size=32)
    part = {"data": x.transpose(0, 3, 1, 2).reshape(200, -1), "fine_labels": y.tolist()}
    files = {
        "train": part,
        "test": part,
        "meta": {"fine_label_names": [f"kind {i}" for i in range(100)]},
    }
    with tarfile.open(path := tmp_path / "served.tar.gz", "w:gz") as tar:
        for name, content in files.items():
            Path(name).write_bytes(pickle.dumps(content))
            tar.add(name, f"cifar-100-python/{name}")
    md5 = lambda file: hashlib.md5(Path(file).read_bytes()).hexdigest()  # noqa: E731
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(CIFAR100, "url", f"http://127.0.0.1:{server.server_port}/{path.name}")
    monkeypatch.setattr(CIFAR100, "tgz_md5", md5(path))
    monkeypatch.setattr(CIFAR100, "train_list", [["train", md5("train")]])
    monkeypatch.setattr(CIFAR100, "test_list", [["test", md5("test")]])
    monkeypatch.setattr(CIFAR100, "meta", CIFAR100.meta | {"md5": md5("meta")})
    yield path
    server.shutdown()
    server.server_close()


def test_cifar_downloads_through_torchvision(archive, cli):
    assert "--data shapes needs no download" in cli(
        "train", "--split", "2+2", *SMALL, "--out", "run"
    )
    assert results("run")["classes"] == ["kind 68", "kind 56", "kind 78", "kind 8"]
    archive.unlink()
    assert np.array_equal(
        load("cifar100", 32).train.pixels[:2], pictures(100, 2, size=32)[0][136:138]
    )


def test_without_cifar_only_a_default_demo_falls_back(archive, cli):
    archive.unlink()
    flags = "train", "--split", "2+2", *SMALL, "--per-class", 4, "--out", "run"
    assert "cifar-100-python.tar.gz" in cli(*flags, "--data", "cifar100", code=2)
    assert "cifar-100-python.tar.gz" in cli(*flags, "--scale", "small", code=2)
    assert "Running on shapes" in cli(*flags) and results("run")["data"] == "shapes"
