"""Data in NumPy's files: images and labels in an .npz, and the published features of AVE."""

import pickle
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cilref.commands.options import Options
from cilref.config import MAX_RESIDENT, Config, InputError, Probing
from cilref.data.images import mark, squares
from cilref.data.sources import TEST, TRAIN, Settings, Source, normal, readable

AVE_FILES = {
    "clips": "all_classId_vid_dict.npy",
    "names": "category_encode_dict.npy",
    "audio": "audio_pretrained_feature_dict.npy",
    "video": "visual_pretrained_feature_dict.npy",
}
_IMAGES, _LABELS = ("x", "images", "data", "imgs"), ("y", "labels", "targets")


class Arrays(Source):
    """An .npz file. It is read without pickles, and an item is a part and a row."""

    def __init__(self, path: Path) -> None:
        self.name, self._path = readable(path.name), path
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not an .npz file, or is cut short")
        with zipfile.ZipFile(path) as archive:
            sizes = {m.filename.removesuffix(".npy"): m.file_size for m in archive.infolist()}
        self._keys = _find_keys(list(sizes), path)
        if (size := sum(sizes[images] for images, _ in self._keys)) > MAX_RESIDENT:
            raise InputError(
                f"{path} unpacks to {size / 2**30:.1f} GiB, over the limit of "
                f"{MAX_RESIDENT // 2**30} GiB for data in memory: use class folders"
            )
        self._labels = [self._read_labels(labels) for _, labels in self._keys]
        values = np.unique(self._labels[0]).tolist()
        self.classes = [normal(str(value)) for value in values]
        self._values = dict(zip(self.classes, values, strict=True))
        if len(values) < 2:
            raise InputError(f"{path} needs at least two classes, and has {len(values)}")
        if odd := sorted(set(values) ^ set(self._labels[-1].tolist()), key=str):
            has, lacks = self._keys if odd[0] in values else self._keys[::-1]
            raise InputError(f"{path}: the class {odd[0]!r} is in {has[1]} but not in {lacks[1]}")
        self.has_test_images = len(self._keys) == 2
        self.left_out("as other arrays", list(set(sizes).difference(*self._keys)))

    def _list(self, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        parts = [
            [(part, row) for row in np.flatnonzero(labels == self._values[name])]
            for part, labels in enumerate(self._labels)
        ]
        return parts[0], parts[1] if self.has_test_images else []

    def read(self, items: Sequence[Any], size: int) -> np.ndarray:
        images, scale = self._images[items[0][0]]
        chosen = images[[row for _, row in items]]
        if chosen.dtype != np.uint8 or scale != 1:
            chosen = (chosen.astype(np.float32) * scale).round().astype(np.uint8)
        return squares(chosen, size)

    def marks(self, items: Sequence[Any]) -> list[int]:
        return [mark(self._images[part][0][row]) for part, row in items]

    def where(self, item: Any) -> str:
        part, row = item
        return f"{self._keys[part][0]}[{row}]"

    def width(self, item: Any) -> int:
        return int(self._images[item[0]][0].shape[2])

    @cached_property
    def _images(self) -> list[tuple[np.ndarray, int]]:
        """Each part as [N, H, W] or [N, H, W, C], with the factor that takes it to 0..255."""
        parts = []
        for (key, labels_key), labels in zip(self._keys, self._labels, strict=True):
            images, where = self._load(key), f"{self._path}: {key}"
            if images.ndim == 4 and images.shape[3] not in (1, 3, 4):
                images = images.transpose(0, 2, 3, 1)
            if images.ndim == 4 and images.shape[3] == 1:
                images = images[..., 0]
            if images.ndim < 3 or images.shape[3:] not in ((), (3,), (4,)):
                raise InputError(
                    f"{where} has shape {self._load(key).shape}, not [N, H, W], [N, H, W, C] or "
                    "[N, C, H, W] with 1, 3 or 4 channels"
                )
            if len(images) != len(labels):
                raise InputError(f"{where} has {len(images)} images, {labels_key} {len(labels)}")
            if images.dtype.kind not in "buif":
                raise InputError(f"{where} holds {images.dtype}, not numbers")
            low, high = float(images.min()), float(images.max())
            if not 0 <= low <= high <= 255 or (1.001 < high < 16 and images.dtype.kind == "f"):
                raise InputError(
                    f"{where} has values from {low:g} to {high:g}: save pixels as 0..255 or 0..1, "
                    "without normalising and without NaN"
                )
            parts.append((images, 255 if high <= 1.001 else 1))
        return parts

    def _read_labels(self, key: str) -> np.ndarray:
        labels = self._load(key)
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            labels = labels.argmax(axis=1)
        if labels.ndim != 1:
            raise InputError(f"{self._path}: {key} has shape {labels.shape}, not a label an image")
        if labels.dtype.kind == "f":
            if not (np.isfinite(labels) & (labels == labels.round())).all():
                raise InputError(f"{self._path}: {key} has labels that are not whole numbers")
            return labels.astype(np.int64)
        return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels

    def _load(self, key: str) -> np.ndarray:
        try:
            with np.load(self._path, allow_pickle=False) as archive:
                return np.asarray(archive[key])
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{self._path}: cannot read {key} ({error}). It must be a whole array of numbers "
                "or strings, since pickles are never loaded"
            ) from error


def _find_keys(keys: list[str], path: Path) -> list[tuple[str, str]]:
    """(images, labels) for the training part, and for the test part if there is one."""
    by_words = {frozenset(key.lower().split("_")): key for key in keys}

    def find(kinds: Sequence[str], part: str | None) -> str | None:
        wanted = (frozenset([kind, part] if part else [kind]) for kind in kinds)
        return next((by_words[words] for words in wanted if words in by_words), None)

    found = []
    for parts in ((*TRAIN, None), TEST):
        images, labels = next(
            ((key, find(_LABELS, part)) for part in parts if (key := find(_IMAGES, part))),
            (None, None),
        )
        if images and labels:
            found.append((images, labels))
        elif sorted(keys) == ["arr_0", "arr_1"]:
            return [("arr_0", "arr_1")]
        elif images or not found:
            raise InputError(
                f"{path} holds {', '.join(keys) or 'nothing'}. It needs x and y, or x_train, "
                "y_train, x_test and y_test"
            )
    return found


class Ave(Source):
    """The clips that `extensions.ave` learns. Classes go by their ids, and come in that order."""

    name, fixed_protocol = "AVE", True

    def __init__(self, root: Path, trust_pickle: bool) -> None:
        if missing := [name for name in AVE_FILES.values() if not (root / name).is_file()]:
            raise InputError(f"{root} lacks AVE's {', '.join(missing)}")
        if not trust_pickle:
            raise InputError(
                f"the files in {root} are pickles, which can run code: if you trust where they "
                "came from, pass --trust-pickle"
            )
        self._root = root
        self._titles = {str(label): name for name, label in self.load("names").items()}
        self.classes = sorted(self._titles, key=int)
        self._clips = {
            p: {str(c): v for c, v in by.items()} for p, by in self.load("clips").items()
        }

    def load(self, what: str) -> dict[Any, Any]:
        try:
            return dict(np.load(self._root / AVE_FILES[what], allow_pickle=True).item())
        except (ValueError, TypeError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(
                f"{self._root / AVE_FILES[what]} holds no dictionary: {error}"
            ) from error

    def clips(self, part: str, name: str) -> list[str]:
        if not len(clips := self._clips.get(part, {}).get(name, [])):
            raise InputError(f"{AVE_FILES['clips']} has no {part} clips of class {name}")
        return list(clips)

    def _list(self, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.clips("train", name), self.clips("test", name)

    def title(self, name: str) -> str:
        return str(self._titles[name])

    def bytes_held(self, classes: Sequence[str], size: int) -> int:
        return sum((self._root / name).stat().st_size for name in AVE_FILES.values())

    def settings(self, options: Options, config: Config, probing: Probing) -> Settings:
        """AV-CIL's settings in place of those for images."""
        if config.learner not in ("finetune", "icarl") or config.penalty:
            raise InputError("AVE has two learners, finetune and icarl, and no penalty")
        config = replace(
            config,
            backbone="audiovisual",
            batch_size=options.batch_size or (256 if options.scale == "paper" else 32),
            memory=340 * len(config.classes) // 28 if options.memory is None else options.memory,
        )
        probes = 2 if options.scale == "demo" and options.probes is None else probing.probes
        return config, replace(probing, probes=probes, patches=tuple(range(12)))
