"""Getting CIFAR-100: from servers on this machine, and from a copy of the user's."""

import gzip
import hashlib
import itertools
import pickle
import re
import shutil
import socket
import tarfile
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
from conftest import SMALL, pictures, results, snapshot, write_folders
from loading import load

from cilref.config import InputError
from cilref.data import cifar, fetching
from cilref.data.sources import cache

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
    monkeypatch.setattr(fetching, "_PAUSE", 0)


class Host(BaseHTTPRequestHandler):
    """The path lists its faults. `server.starts` has the host and first byte of each transfer."""

    def do_GET(self):
        _, number, *faults = self.path.split("/")
        body, asked, over = self.server.body, self.headers["Range"], self.server.over
        if "silent" in faults:
            return over.wait()
        if "404" in faults:
            return self.send_error(404)
        start = int(asked[6:-1]) if asked and "no-ranges" not in faults else 0
        if start >= len(body):
            return self.send_error(416)
        first = all(host != int(number) for host, _ in self.server.starts)
        if asked:
            self.server.starts.append((int(number), start))
        self.send_response(206 if start else 200)
        if "no-length" not in faults:
            self.send_header("Content-Length", len(body) - start)
        self.end_headers()
        body = (body[::-1] if "wrong" in faults else body)[start:]
        with suppress(ConnectionError):
            if asked:
                self.send(body, faults, first)

    def send(self, body, faults, first):
        if "cut" in faults or (first and {"cut-once", "stall"} & {*faults}):
            self.wfile.write(body[:100_001])
            return "stall" in faults and self.server.over.wait()
        while "trickle" in faults and not self.server.over.wait(0.02):
            self.wfile.write(b"x")
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts(monkeypatch):
    """Make these the sources, each given by its faults. Returns the transfers, as they begin."""
    with ExitStack() as stack:
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Host))
        server.body, server.starts, server.over = ARCHIVE.read_bytes(), [], threading.Event()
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
            return server.starts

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


def test_the_first_command_downloads_once_and_shows_progress(hosts, cli):
    starts = hosts("sound", "sound")
    printed = cli(*TRAIN, "--out", "run")
    assert "--data shapes needs no download" in printed and "0.9 of 0.9 MB" in printed
    assert results("run")["classes"] == ["kind 68", "kind 56", "kind 78", "kind 8"]
    (cache() / FOLDER.name / "test").write_bytes(b"damaged")
    assert load("cifar100").fingerprint == load(FOLDER).fingerprint and starts == [(0, 0)]


@pytest.mark.parametrize(
    ("kinds", "starts"),
    [
        (["refused", "404", "sound"], [(2, 0)]),
        (["wrong", "no-length"], [(0, 0), (1, 0)]),
        (["cut-once", "sound"], [(0, 0), (0, 100_000)]),
        (["cut-once/no-ranges", "sound"], [(0, 0), (0, 0)]),
        (["cut", "sound"], [(0, start) for start in range(0, 900_000, 100_000)]),
        (["cut/no-ranges", "sound"], [(0, 0)] * 4 + [(1, 0)]),
    ],
)
def test_hosts_that_fail(kinds, starts, hosts):
    made = hosts(*kinds)
    assert downloads() and made == starts


def test_a_stall_is_survived_and_a_silent_host_skipped(hosts, monkeypatch):
    monkeypatch.setattr(fetching, "_STALL", 1)
    monkeypatch.setattr(fetching, "_ANSWER", 2)
    starts = hosts("silent", "stall")
    assert downloads() and starts[:2] == [(1, 0), (1, 100_000)]


def test_a_host_that_would_never_finish_is_left(hosts, monkeypatch):
    monkeypatch.setattr(fetching, "_TRIAL", 0.1)
    starts = hosts("trickle", "sound")
    assert downloads() and starts == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("kinds", "order"),
    [
        (["crawl", "sound"], [0, 1]),
        (["crawl"], [0]),
        (["creep", "crawl", "creep"], [0, 1, 2, 1]),
        (["creep", "crawl/wrong"], [0, 1, 1, 0]),
        (["crawl/no-ranges", "wrong"], [0, 1, 0]),
    ],
)
def test_a_host_that_crawls_is_the_last_resort(kinds, order, hosts, monkeypatch):
    """The clock moves a second for each block, so speed is the size of the blocks."""

    def slowed(request, timeout):
        response = urlopen(request, timeout=timeout)
        if kind := re.search("crawl|creep", response.url):
            response.read1 = lambda _: response.read(1000 if kind[0] == "crawl" else 100)
        return response

    clock = SimpleNamespace(monotonic=itertools.count().__next__, sleep=lambda _: None)
    monkeypatch.setattr(fetching, "time", clock)
    monkeypatch.setattr(fetching, "urlopen", slowed)
    monkeypatch.setattr(fetching, "_TRIAL", 3)
    monkeypatch.setattr(fetching, "_CRAWL", 100)
    starts = hosts(*kinds)
    assert downloads() and [host for host, _ in starts] == order


@pytest.mark.parametrize("have", [5001, None], ids=["some", "all"])
def test_a_stopped_download_resumes(have, hosts, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    starts = hosts("sound")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fetching, "has_sum", stop)
        cifar.download()
    (part,) = cache().glob("*.part")
    part.write_bytes(held := part.read_bytes()[:have])
    assert not cifar.on_disk() and downloads() and starts == [(0, 0), (0, len(held) - 1)]


def test_without_cifar_only_a_default_demo_falls_back(hosts, cli):
    hosts("404", "wrong", "refused")
    flags = *TRAIN, "--per-class", 4, "--out", "run"
    printed = cli(*flags, "--data", "cifar100", code=2)
    assert "404" in printed and "wrong checksum" in printed and ARCHIVE.name in printed
    assert {file.name for file in cache().iterdir()} <= {"download.lock"}
    assert ARCHIVE.name in cli(*flags, "--scale", "small", code=2)
    assert "Running on shapes" in cli(*flags) and results("run")["data"] == "shapes"


def test_a_copy_is_the_same_data(hosts, cli):
    Path("packed").mkdir()
    shutil.copy(ARCHIVE, "packed")
    shutil.copytree(FOLDER, "renamed")
    Path("unzipped.tar").write_bytes(gzip.decompress(ARCHIVE.read_bytes()))
    before, starts = snapshot("mine"), hosts("sound")
    cli(*TRAIN, "--data", ARCHIVE)
    (run,) = Path("runs").iterdir()
    first = (run / "step-1.pt").stat().st_mtime_ns
    for data in FOLDER, "mine", "packed", "renamed", "unzipped.tar":
        cli(*TRAIN, "--data", data)
    assert not starts and not cifar.on_disk() and snapshot("mine") == before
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
    starts, before = hosts("sound"), sorted(Path().rglob("*"))
    cli("reproduce", "--table", 1, "--dry-run", "--data", data)
    assert not starts and sorted(Path().rglob("*")) == before
