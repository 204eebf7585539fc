import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cilref.cli import main
from cilref.data import cifar
from cilref.experiments import building

pytest_plugins = ["piloting", "simulated"]
# Tests and their child processes have one core each, so commands default to --jobs 1.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

ROOT = Path(__file__).parents[1]
SMALL = ["--size", "16", "--epochs", "1", "--probes", "2", "--variables", "4", "--device", "cpu"]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own cache and working directory, and nowhere to download from."""
    monkeypatch.setattr(cifar, "_URLS", ())
    monkeypatch.setenv("CILREF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(tmp_path)
    building._load.cache_clear()
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, check its exit status, and return all that it printed."""

    def run(*words, code=0):
        status = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert status == code, printed.out + printed.err
        return printed.out + printed.err

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """Reports are saved without their PNG and PDF, which take longer than a small run."""
    monkeypatch.setattr("cilref.reports.saving.can_plot", lambda: False)


def pictures(classes, each, seed=0, size=16):
    """Noisy images whose colour gives the class away."""
    colours = np.random.RandomState(7).randint(30, 226, (classes, 1, 1, 3))
    labels = np.repeat(np.arange(classes), each)
    noise = np.random.RandomState(seed).randint(-30, 30, (len(labels), size, size, 3))
    return (colours[labels] + noise).astype(np.uint8), labels


def write_npz(path, classes=8, each=12):
    (x, y), (x_test, y_test) = pictures(classes, each), pictures(classes, 5, seed=1)
    np.savez(path, x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    return path


def write_folders(root, names=("ant", "bee", "cat", "dog"), parts=("train", "test"), each=5):
    for seed, part in enumerate(parts):
        for i, (image, label) in enumerate(zip(*pictures(len(names), each, seed), strict=True)):
            (root / part / names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / part / names[label] / f"{i:03}.png")
    return root


@pytest.fixture(scope="session")
def npz(tmp_path_factory):
    return write_npz(tmp_path_factory.mktemp("data") / "colours.npz")


@pytest.fixture
def train(cli, npz):
    """A very small run, on steps of 5, 2 and 1 classes unless later flags say otherwise."""

    def run(out, *more, code=0):
        return cli(
            "train", "--data", npz, "--split", "5+2+1", *SMALL, "--out", out, *more, code=code
        )

    return run


@pytest.fixture(scope="session")
def unbroken_run(tmp_path_factory, npz):
    """The folder that `train` gives without further flags. It is shared, so only read it."""
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CILREF_CACHE", str(tmp_path_factory.mktemp("cache")))
        words = "train", "--data", str(npz), "--split", "5+2+1", *SMALL, "--out", str(folder)
        assert main(words) == 0
    return folder


@pytest.fixture
def finished_run(unbroken_run):
    """A copy of it in run/, as if the test had called `train("run")`."""
    return shutil.copytree(unbroken_run, Path("run"))


def needs(learner):
    if learner in ("dslda", "fetril"):
        pytest.importorskip("sklearn")


def results(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def snapshot(folder):
    return {f: f.read_bytes() for f in Path(folder).rglob("*") if f.is_file() and f.name != ".lock"}


def spawn(*words, prelude="", **popen):
    # A shell's background job ignores Ctrl+C, and so would its children.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += f"import sys; sys.path.insert(0, {str(ROOT)!r}); {prelude}\n"
    code += "from cilref.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **popen)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)


def blocks(name, out="runs"):
    return json.loads(next(Path(out).glob(f"{name}_*.json")).read_text())["blocks"]


@pytest.fixture
def offline(monkeypatch):
    transformers = pytest.importorskip("transformers")
    load = transformers.AutoConfig.from_pretrained

    def local(name, **options):
        return load(name, **options, local_files_only=True, cache_dir="no models")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", local)
