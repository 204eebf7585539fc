"""Images that are read from disk as they are needed."""

import multiprocessing
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from conftest import ROOT, wait_for, write_folders
from loading import load
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms.functional import pil_to_tensor

from cilref.config import InputError
from cilref.data import streaming
from cilref.factors import moco

BATCHES = torch.arange(20).split(3)
STANDARD = [T.RandomResizedCrop(72), T.RandomHorizontalFlip()]
STRONG = T.Compose([*STANDARD, T.ColorJitter(brightness=63 / 255), T.AutoAugment()])


@pytest.fixture
def data(monkeypatch):
    monkeypatch.setattr(streaming.os, "cpu_count", lambda: 8)
    return load(write_folders(Path("d")), 72)


def plain_loop(paths, views, seed):
    """torchvision on the global generator, seeded for each batch."""
    for number, batch in enumerate(BATCHES):
        torch.manual_seed(seed + number)
        made = [[pil_to_tensor(view(Image.open(paths[i]))) for view in views] for i in batch]
        yield torch.stack([each[v] for v in range(len(views)) for each in made])


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def loaders():
    return [thread for thread in threading.enumerate() if thread.name.startswith("loader")]


@pytest.mark.parametrize("workers", [1, 6])
@pytest.mark.parametrize(
    ("name", "views"),
    [("standard", [T.Compose(STANDARD)]), ("two views", [STRONG] * 2), (None, moco.views(72))],
)
def test_any_number_of_workers_gives_the_plain_loop(name, views, workers, data, monkeypatch):
    monkeypatch.setattr(streaming, "_THREADS", workers)
    torch.manual_seed(workers)
    found, after = list(data.train.load(BATCHES, name or views)), torch.get_rng_state()
    torch.manual_seed(workers)
    seed = int(torch.randint(2**31, ()))
    assert torch.equal(after, torch.get_rng_state())
    assert same(found, plain_loop(data.train.paths, views, seed))


def test_test_images_are_centred_and_give_the_mean(data):
    found = list(data.train.load(BATCHES, "none"))
    assert same(
        found, plain_loop(data.train.paths, [T.Compose([T.Resize(82), T.CenterCrop(72)])], 0)
    )
    assert torch.allclose(torch.cat(found).float().mean(0), data.average)


def test_two_iterations_at_once_beside_other_draws(data):
    torch.manual_seed(1)
    alone = [list(data.train.load(BATCHES, "two views")) for _ in range(2)]
    torch.manual_seed(1)
    together = []
    for pair in zip(*(data.train.load(BATCHES, "two views") for _ in range(2)), strict=True):
        together.append(pair)
        torch.rand(5)
    assert all(map(same, alone, zip(*together, strict=True)))


def test_an_abandoned_iteration_reads_little_and_leaves_nothing(data, monkeypatch):
    opened, real = [], streaming.open_image
    monkeypatch.setattr(streaming, "open_image", lambda *a: opened.append(a) or real(*a))
    batches = data.train.load(torch.arange(20).repeat(50).split(1), "standard")
    next(batches)
    assert loaders() and not multiprocessing.active_children()
    del batches
    wait_for(lambda: not loaders())
    assert len(opened) <= 7


def test_an_image_that_is_damaged_later_is_named(data):
    Path(data.train.paths[0]).write_bytes(b"x")
    with pytest.raises(InputError, match=r"cannot read the image .*000\.png"):
        list(data.train.load(BATCHES, "standard"))
    wait_for(lambda: not loaders())


@pytest.mark.slow
def test_a_script_with_no_guard_streams_under_spawn_and_exits():
    write_folders(Path("d"), each=40)
    Path("script.py").write_text(
        f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'tests/support')]}\n"
        "import multiprocessing, torch, loading\n"
        "multiprocessing.set_start_method('spawn')\n"
        "multiprocessing.current_process().daemon = True  # as a pool's worker is\n"
        "train, batches = loading.load('d', 72).train, torch.arange(160).split(8)\n"
        "next(left_open := train.load(batches, 'standard'))\n"
        "print(sum(map(len, train.load(batches, 'standard'))))\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, timeout=300)
    assert (done.stdout.split(), done.stderr, done.returncode) == ([b"160"], b"", 0)
