"""Whether a file of tensors is damaged rests on the file, and never on an error's words."""

from pathlib import Path

import numpy as np
import pytest
import torch

from cilref.files import Damaged, read_tensors, write_tensors


def test_a_folder_may_be_called_memory(train):
    train("runs/memory-200")
    assert Path("runs/memory-200/step-3.pt").exists()


def test_a_missing_a_cut_and_a_foreign_file_are_damaged():
    write_tensors(file := Path("out of memory.pt"), {"a": torch.ones(99)})
    file.write_bytes(file.read_bytes()[:-30])
    np.savez("arrays.npz", a=[1])
    for path in (Path("no memory.pt"), file, Path("arrays.npz")):
        with pytest.raises(Damaged):
            read_tensors(path)


def test_a_sound_file_that_cannot_be_loaded_is_not(monkeypatch):
    def load(*_, **__):
        raise RuntimeError("in any words")

    write_tensors(Path("sound.pt"), {"a": torch.ones(99)})
    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(RuntimeError, match="any words"):
        read_tensors(Path("sound.pt"))
