"""How many workers the default gives, on machines worked by hand."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cilref.commands import capacity
from cilref.commands.capacity import cores
from cilref.experiments import devices, estimates


@pytest.fixture
def machine(monkeypatch):
    """A worker takes 1 GB."""

    def jobs(runs, cores, memory=100, gpus=(), device=None, asked=None):
        found = torch.device(device or ("cuda" if gpus else "cpu"))
        sizes = [SimpleNamespace(total_memory=size * 1e9) for size in gpus]
        monkeypatch.setattr(devices, "device", lambda name: found)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", sizes.__getitem__)
        monkeypatch.setattr(estimates, "memory", lambda plan, device: 1e9)
        monkeypatch.setattr(capacity, "cores", lambda: cores)
        monkeypatch.setattr(capacity, "memory", lambda: memory * 1e9)
        plans = [SimpleNamespace(options=SimpleNamespace(device=device))] * runs
        return (count := capacity.jobs(plans, asked)), capacity.threads(count)

    return jobs


@pytest.mark.parametrize(
    ("given", "jobs", "threads"),
    [
        ({"runs": 1, "cores": 8}, 1, 8),
        ({"runs": 3, "cores": 1}, 1, 1),
        ({"runs": 3, "cores": 2}, 3, 1),
        ({"runs": 12, "cores": 2}, 2, 1),
        ({"runs": 3, "cores": 16}, 3, 5),
        ({"runs": 99, "cores": 16, "memory": 7}, 4, 4),
        ({"runs": 99, "cores": 16, "memory": 1}, 1, 16),
        ({"runs": 99, "cores": 16, "memory": 1, "asked": 8}, 8, 2),
        ({"runs": 2, "cores": 16, "asked": 8}, 2, 8),
        ({"runs": 99, "cores": 16, "gpus": [80, 80]}, 6, 2),
        ({"runs": 99, "cores": 4, "gpus": [80, 80]}, 4, 1),
        ({"runs": 99, "cores": 16, "gpus": [80, 1]}, 2, 8),
        ({"runs": 99, "cores": 16, "gpus": [80, 3], "device": "cuda:1"}, 2, 8),
        ({"runs": 99, "cores": 16, "device": "mps"}, 1, 16),
    ],
    ids=str,
)
def test_the_default_fills_the_machine(given, jobs, threads, machine):
    assert machine(**given) == (jobs, threads)


def test_torchruns_workers_start_no_more(machine, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert machine(runs=9, cores=8) == (1, 8)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the affinity")
@pytest.mark.parametrize(("threads", "allowed"), [(3, 8), (8, 3)])
def test_cores_are_within_the_threads_and_the_affinity(threads, allowed, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)))
    assert cores() == 3


@pytest.mark.skipif(sys.platform == "win32", reason="it has no control groups")
def test_memory_is_within_a_containers_limit():
    assert capacity.memory(Path()) > 2**28
    files = {
        "proc/self/cgroup": "4:memory:/docker/unseen\n1:cpu:/\n0::/job/step\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "700\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "500\n",
        "sys/fs/cgroup/other/memory.max": "1\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert capacity.memory(Path()) == 500
    Path("sys/fs/cgroup/job/memory.max").unlink()
    assert capacity.memory(Path()) == 700
