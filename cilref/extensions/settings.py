"""What `--init` names, and the settings of the exemplar-free learners. No torch here."""

import hashlib
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from cilref.config import EXEMPLAR_FREE, Config, InputError, Options, digest

_TUNINGS = ("frozen", "partial", "full")
HUB_FILES = ("model.safetensors", "pytorch_model.bin")  # their config.json lies beside them
_WEIGHTS = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")


@dataclass(frozen=True)
class Init:
    kind: str  # scratch, moco, hub or path
    source: str  # a path is absolute
    tuning: str

    @classmethod
    def parse(cls, text: str, default_tuning: str = "frozen") -> "Init":
        """SOURCE or SOURCE:TUNING. A path that exists goes before a hub name."""
        source, _, tuning = text.rpartition(":")
        if not source or tuning not in _TUNINGS:
            source, tuning = text, "full" if text == "scratch" else default_tuning
        if source == "scratch" and tuning != "full":
            raise InputError(f"--init {text}: from scratch, the whole backbone is trained")
        if source in ("scratch", "moco"):
            return cls(source, source, tuning)
        if source and (path := Path(source).expanduser()).exists():
            return cls("path", str(path.absolute()), tuning)
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(_WEIGHTS):
            return cls("hub", source, tuning)
        raise InputError(
            f"--init {text} is not scratch, moco, a hub name such as facebook/dinov2-small, or a "
            f"file or folder that exists. It may end in :{', :'.join(_TUNINGS)}"
        )

    def __str__(self) -> str:
        return "scratch" if self.kind == "scratch" else f"{self.source}:{self.tuning}"


def apply(options: Options, config: Config) -> tuple[Options, Config]:
    """As everywhere, a setting that can have no effect stays at its default."""
    exemplar_free = options.learner in EXEMPLAR_FREE
    init = Init.parse(options.init, "frozen" if exemplar_free else "full")
    if init.kind == "moco" and not exemplar_free:
        raise InputError(f"--init moco is for {', '.join(EXEMPLAR_FREE)}, not {options.learner}")
    config = replace(config, init=str(init), memory=0 if exemplar_free else config.memory)
    if options.learner == "bsil":
        config = replace(config, pseudo_count=options.pseudo_count)
    if options.learner == "fetril":
        config = replace(config, donor=options.donor)
    if init.kind in ("hub", "path"):
        config = replace(config, backbone="pretrained")
    elif exemplar_free:
        config = replace(config, init_epochs=options.init_epochs)
    if init.kind == "path":
        path = Path(init.source)
        name = f"./{path.resolve().name if path.is_dir() else path.name}"  # never taken for "moco"
        content = digest([_content(file, file.stat().st_mtime_ns) for file in model_files(path)])
        source = f"{config.source}+{content}" if config.source else content  # after a user's code
        config = replace(config, init=f"{name}:{init.tuning}", source=source)
    return replace(options, init=str(init)), config


def model_files(path: Path) -> list[Path]:
    """The weights that this file or folder stands for, and the files that describe them."""
    if path.is_file():
        return sorted([path, *(path.parent.glob("*config.json") if path.name in HUB_FILES else [])])
    return sorted(file for end in (*_WEIGHTS, "config.json") for file in path.glob(f"*{end}"))


@cache
def _content(file: Path, modified: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
