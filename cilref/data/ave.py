"""AVE, the audio-visual data of Appendix D, from the features that AV-CIL published."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cilref.commands.options import Options
from cilref.config import Config, InputError, Probing
from cilref.data.sources import Items, Settings, Source

AVE_FILES = {
    "clips": "all_classId_vid_dict.npy",
    "names": "category_encode_dict.npy",
    "audio": "audio_pretrained_feature_dict.npy",
    "video": "visual_pretrained_feature_dict.npy",
}


class Ave(Source):
    """The clips that `backbones.audiovisual` learns. Classes go by their ids, in that order."""

    name = "AVE"
    fixed_protocol = True

    def __init__(self, root: Path, trust_pickle: bool) -> None:
        missing = [name for name in AVE_FILES.values() if not (root / name).is_file()]
        if missing:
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
            (part, str(label)): clips
            for part, by_label in self.load("clips").items()
            for label, clips in by_label.items()
        }

    def load(self, what: str) -> dict[Any, Any]:
        try:
            return dict(np.load(self._root / AVE_FILES[what], allow_pickle=True).item())
        except (ValueError, TypeError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(
                f"{self._root / AVE_FILES[what]} holds no dictionary: {error}"
            ) from error

    def clips(self, part: str, name: str) -> list[str]:
        clips = self._clips.get((part, name), [])
        if len(clips) == 0:
            raise InputError(f"{AVE_FILES['clips']} has no {part} clips of class {name}")
        return list(clips)

    def _list(self, name: str) -> Items:
        return self.clips("train", name), self.clips("test", name)

    def title(self, name: str) -> str:
        return str(self._titles[name])

    def bytes_held(self, classes: Sequence[str], size: int) -> int:
        return sum((self._root / name).stat().st_size for name in AVE_FILES.values())

    def settings(self, options: Options, config: Config, probing: Probing) -> Settings:
        """AV-CIL's settings in place of those for images."""
        if config.learner not in ("finetune", "icarl") or config.penalty:
            raise InputError("AVE has two learners, finetune and icarl, and no penalty")
        if options.regions:
            raise InputError("AVE's variables are slices of video and audio: leave out --regions")
        config = replace(
            config,
            backbone="audiovisual",
            batch_size=options.batch_size or (256 if options.scale == "paper" else 32),
            memory=340 * len(config.classes) // 28 if options.memory is None else options.memory,
        )
        probes = 2 if options.scale == "demo" and options.probes is None else probing.probes
        return config, replace(probing, probes=probes, patches=tuple(range(12)))
