"""Getting CIFAR-100: from servers on this machine, and from a copy of the user's."""

import gzip
import hashlib
import pickle
import shutil
import socket
import tarfile
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from conftest import SMALL, pictures, results, snapshot, write_folders
from loading import load

from cilref.config import InputError
from cilref.data import cifar
from cilref.data.caching import cache

PUBLISHED = cifar._ARCHIVE_SUM, dict(cifar._SUMS)
ARCHIVE, FOLDER = Path("mine/cifar-100-python.tar.gz"), Path("mine/cifar-100-python")
TRAIN = "train", "--split", "2+2", *SMALL


def md5(file):
    return hashlib.md5(Path(file).read_bytes()).hexdigest()


def pack():
    with tarfile.open(ARCHIVE, "w:gz", compresslevel=1) as tar:
        tar.add(FOLDER, FOLDER.name)


@pytest.fixture(autouse=True)
def small_cifar(isolated, monkeypatch):
    """An archive and a folder in CIFAR-100's layout, with their sums, and no real address."""
    FOLDER.mkdir(parents=True)
    files = {"meta": {"fine_label_names": [f"kind {i}" for i in range(100)]}}
    for seed, (name, each) in enumerate(sizes := [("train", 2), ("test", 1)]):
        x, y = pictures(100, each, seed, size=32)
        order = np.random.RandomState(seed).permutation(len(y))
        rows = x[order].transpose(0, 3, 1, 2).reshape(len(y), -1)
        files[name] = {"data": rows, "fine_labels": y[order].tolist()}
    for name, content in files.items():
        (FOLDER / name).write_bytes(pickle.dumps(content))
    pack()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(cifar, "_URLS", ())
    monkeypatch.setattr(cifar, "_EACH", dict(sizes))
    monkeypatch.setattr(cifar, "_SUMS", {name: md5(FOLDER / name) for name in files})
    monkeypatch.setattr(cifar, "_ARCHIVE_SUM", md5(ARCHIVE))


class Host(BaseHTTPRequestHandler):
    """The path gives the host's number and its fault. `server.asked` collects the numbers."""

    def do_GET(self):
        _, number, fault = self.path.split("/")
        self.server.asked.add(int(number))
        body = self.server.body
        if fault == "silent":
            return self.server.over.wait()
        if fault == "404":
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write({"wrong": body[::-1], "sound": body}.get(fault, body[:1000]))
        if fault == "stall":
            self.server.over.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts(monkeypatch):
    """Make these the sources, each given by its fault. Returns the set of those that are asked."""
    with ExitStack() as stack:
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Host))
        server.body, server.asked, server.over = ARCHIVE.read_bytes(), set(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        stack.callback(server.over.set)
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))

        def use(*kinds):
            ports = [
                closed.getsockname()[1] if k == "refused" else server.server_port for k in kinds
            ]
            urls = [f"http://127.0.0.1:{ports[i]}/{i}/{kind}" for i, kind in enumerate(kinds)]
            monkeypatch.setattr(cifar, "_URLS", urls)
            return server.asked

        yield use


def downloads():
    cifar.download()
    kept = {file.name for file in cache().iterdir()} - {"download.lock"}
    same = all(md5(cache() / FOLDER.name / file.name) == md5(file) for file in FOLDER.iterdir())
    return cifar.on_disk() and same and kept == {ARCHIVE.name, FOLDER.name}


def test_sums_and_pixels_are_torchvisions(monkeypatch):
    from torchvision.datasets import CIFAR100 as peer

    sums = dict([*peer.train_list, *peer.test_list], meta=peer.meta["md5"])
    assert (peer.tgz_md5, sums) == PUBLISHED
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    data = load(FOLDER, 32, class_order=("7", "3"))
    for ours, theirs in (data.train, peer("mine")), (data.test, peer("mine", train=False)):
        wanted = [theirs.data[np.equal(theirs.targets, label)] for label in (7, 3)]
        assert np.array_equal(ours.pixels, np.concatenate(wanted))
    assert data.classes == [theirs.classes[7], theirs.classes[3]]


def test_the_first_command_downloads_once(hosts, cli):
    asked = hosts("sound", "sound")
    assert "--data shapes needs no download" in cli(*TRAIN, "--out", "run") and asked == {0}
    assert results("run")["classes"] == ["kind 68", "kind 56", "kind 78", "kind 8"]
    asked.clear()
    (cache() / FOLDER.name / "test").write_bytes(b"damaged")
    assert load("cifar100").fingerprint == load(FOLDER).fingerprint and not asked


def test_hosts_that_fail_are_passed_over(hosts, monkeypatch):
    monkeypatch.setattr(cifar, "_PATIENCE", 1)
    asked = hosts("refused", "404", "wrong", "cut", "silent", "stall", *["sound"] * 3)
    assert downloads() and asked >= {1, 2, 3, 4, 5, 6} and 8 not in asked
    assert socket.getdefaulttimeout() is None


def test_without_cifar_only_a_default_demo_falls_back(hosts, cli):
    hosts("404", "wrong", "refused")
    flags = *TRAIN, "--per-class", 4, "--out", "run"
    printed = cli(*flags, "--data", "cifar100", code=2)
    assert "404" in printed and "corrupted" in printed and ARCHIVE.name in printed
    assert not cifar.on_disk()
    assert ARCHIVE.name in cli(*flags, "--scale", "small", code=2)
    assert "Running on shapes" in cli(*flags) and results("run")["data"] == "shapes"


def test_a_copy_is_the_same_data(hosts, cli):
    Path("packed").mkdir()
    shutil.copy(ARCHIVE, "packed")
    shutil.copytree(FOLDER, "renamed")
    Path("unzipped.tar").write_bytes(gzip.decompress(ARCHIVE.read_bytes()))
    before, asked = snapshot("mine"), hosts("sound")
    cli(*TRAIN, "--data", ARCHIVE)
    (run,) = Path("runs").iterdir()
    first = (run / "step-1.pt").stat().st_mtime_ns
    copies = ARCHIVE, FOLDER, "mine", "packed", "renamed", "unzipped.tar"
    assert len({load(copy, classes=4).fingerprint for copy in copies}) == 1
    assert not asked and not cifar.on_disk() and snapshot("mine") == before
    finished = results(run)["accuracy"]
    for name in "step-2.pt", "results.json":
        (run / name).unlink()
    cli(*TRAIN, "--data", "cifar100")
    assert list(Path("runs").iterdir()) == [run] and results(run)["accuracy"] == finished
    assert (run / "step-1.pt").stat().st_mtime_ns == first


def test_class_folders_beside_a_copy_stay_class_folders():
    assert "ant" in load(write_folders(Path("mine"))).classes
    shutil.copy(ARCHIVE, write_folders(Path("flat"), parts=[""]))
    assert "ant" in load("flat").classes


@pytest.mark.parametrize("data", [ARCHIVE, FOLDER, "mine"])
def test_nothing_is_unpickled_until_every_sum_is_right(data, monkeypatch):
    (FOLDER / "test").write_bytes(pickle.dumps({"data": "other"}))
    pack()
    monkeypatch.setattr(cifar, "pickle", None)
    with pytest.raises(InputError, match=r"'test' in .* MD5"):
        load(data)
    (FOLDER / "meta").unlink()
    pack()
    with pytest.raises(InputError, match="lacks CIFAR-100's file 'meta'"):
        load(data)


@pytest.mark.parametrize("kept", [0, 10, 500_000])
def test_an_archive_cut_short_is_named(kept):
    ARCHIVE.write_bytes(ARCHIVE.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut short"):
        load(ARCHIVE)


@pytest.mark.parametrize("data", ["cifar100", ARCHIVE])
def test_a_dry_run_downloads_and_writes_nothing(data, hosts, cli):
    shutil.copytree(FOLDER, cache() / FOLDER.name)
    (cache() / FOLDER.name / "train").write_bytes(b"damaged")
    asked, before = hosts("sound"), sorted(Path().rglob("*"))
    cli("reproduce", "--table", 1, "--dry-run", "--data", data)
    assert not asked and sorted(Path().rglob("*")) == before
