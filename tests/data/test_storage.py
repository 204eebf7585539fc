"""Whether a file of tensors is damaged rests on the file, and never on an error's words."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from cilref.data.storage import (
    Damaged,
    read_array,
    read_arrays,
    read_checked,
    read_tensors,
    write_array,
    write_arrays,
    write_tensors,
)


def test_a_missing_and_a_cut_file_are_damaged():
    write_tensors(file := Path("out of memory.pt"), {"a": torch.ones(99)})
    file.write_bytes(file.read_bytes()[:-30])
    for path in (Path("no memory.pt"), file):
        with pytest.raises(Damaged):
            read_tensors(path)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_no_changed_byte_gives_other_numbers(name):
    file, array = Path(name), np.random.RandomState(0).randn(8)
    write_array(file, array) if name == "a.npy" else write_arrays(file, {"a": array})
    assert np.array_equal(np.load(file) if name == "a.npy" else np.load(file)["a"], array)
    whole = file.read_bytes()
    for i in range(len(whole)):
        file.write_bytes(whole[:i] + bytes([whole[i] ^ 0x41]) + whole[i + 1 :])
        with suppress(Damaged):
            found = np.load(read_checked(file))
            assert np.array_equal(found if name == "a.npy" else found["a"], array)
        with suppress(Damaged):
            found = read_array(file) if name == "a.npy" else read_arrays(file, ["a"])["a"]
            assert np.array_equal(found, array)


def test_a_checkpoint_with_a_changed_byte_is_damaged_or_the_same():
    write_tensors(file := Path("a.pt"), weights := torch.arange(6.0))
    whole = file.read_bytes()
    directory = whole.index(b"PK\x01\x02")  # no checksum covers it, so it gets more changes
    for i in range(len(whole)):
        for bits in (0x01, 0x10, 0xFF) if i >= directory else (0x10,):
            with file.open("r+b") as stream:
                stream.write(whole[:i] + bytes([whole[i] ^ bits]) + whole[i + 1 :])
            with suppress(Damaged):
                assert torch.equal(read_tensors(file), weights)


def test_a_sound_file_that_cannot_be_loaded_is_not(monkeypatch):
    def load(*_, **__):
        raise RuntimeError("in any words")

    write_tensors(Path("sound.pt"), {"a": torch.ones(99)})
    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(RuntimeError, match="any words"):
        read_tensors(Path("sound.pt"))
