"""The published feature files of AVE. The rest of the audio-visual case is an extension."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cilref.config import Config, InputError, Options, Probing
from cilref.data.sources import Settings, Source

FILES = {
    "clips": "all_classId_vid_dict.npy",
    "names": "category_encode_dict.npy",
    "audio": "audio_pretrained_feature_dict.npy",
    "video": "visual_pretrained_feature_dict.npy",
}


def is_ave(path: Path) -> bool:
    return any((path / name).exists() for name in FILES.values())


class Ave(Source):
    """Classes go by their ids, and arrive in that order."""

    name, fixed_protocol = "AVE", True

    def __init__(self, root: Path, trust_pickle: bool) -> None:
        if missing := [name for name in FILES.values() if not (root / name).is_file()]:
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
            return dict(np.load(self._root / FILES[what], allow_pickle=True).item())
        except (ValueError, TypeError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(f"{self._root / FILES[what]} holds no dictionary: {error}") from error

    def clips(self, part: str, name: str) -> list[str]:
        if not len(clips := self._clips.get(part, {}).get(name, [])):
            raise InputError(f"{FILES['clips']} has no {part} clips of class {name}")
        return list(clips)

    def _list(self, name: str) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.clips("train", name), self.clips("test", name)

    def title(self, name: str) -> str:
        return str(self._titles[name])

    def bytes_held(self, classes: Sequence[str], size: int) -> int:
        return sum((self._root / name).stat().st_size for name in FILES.values())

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
