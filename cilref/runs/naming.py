"""What a run is called: for people, and as a folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cilref import splits
from cilref.commands.options import changed
from cilref.config import PENALTIES, Config, digest
from cilref.data.storage import slug
from cilref.runs.settings import SavedSettings


def model_name(config: Config) -> str:
    """Such as "lwf", "finetune high-order", "der (0.2, 0.5)" or "dslda moco:full"."""
    name = config.name or config.learner
    if config.init != "scratch":
        name += f" {config.init.rpartition('/')[2]}"
    if not config.penalty:
        return name
    if config.alpha == 0:
        return (
            f"{name} control"
            if config.penalty == PENALTIES["high"]
            else f"{name} control {config.penalty}"
        )
    kept = next((kept for kept, pair in PENALTIES.items() if pair == config.penalty), None)
    return f"{name} {f'{kept}-order' if kept else config.penalty}"


def other_rulings(config: Config) -> str:
    """What tells a run from the same model under the default rulings: ", batchnorm update"."""
    words = ""
    if config.cross_entropy == "all":
        words += f", cross-entropy {config.cross_entropy}"
    if config.penalty and config.batchnorm != "clean":
        words += f", batchnorm {config.batchnorm}"
    return words


def title(config: Config) -> str:
    split = splits.split_name(config.steps) if config.steps else "no steps yet"
    rulings = other_rulings(config)
    return f"{model_name(config)}, {config.backbone}, {split}, seed {config.seed}{rulings}"


def distinct_names(runs: Sequence[tuple[SavedSettings, Path]]) -> list[str]:
    """Each model's name and, where that is shared, the settings or the folder that differ."""
    files = {saved.config.learner.rpartition(".py:")[0] for saved, _ in runs} - {""}
    names = [model_name(saved.config) for saved, _ in runs]
    if len(files) == 1:  # so it tells nothing apart
        names = [name.removeprefix(f"{min(files)}.py:") for name in names]
    return told_apart(names, runs)


def told_apart(names: Sequence[str], runs: Sequence[tuple[SavedSettings, Path]]) -> list[str]:
    """Add to equal names what differs between their runs."""
    found = list(names)
    for name in {name for name in names if names.count(name) > 1}:
        places = [i for i, other in enumerate(names) if other == name]
        settings = [_settings(runs[i][0]) for i in places]
        keys = [key for key in settings[0] if len({each[key] for each in settings}) > 1]
        words = [", ".join(f"{key} {each[key]}" for key in keys) for each in settings]
        folders = [runs[i][1] for i in places]
        choices = words, [f"in {f.name}" for f in folders], [f"in {f}" for f in folders]
        numbered = [f"number {i + 1}" for i in places]
        distinct = next(c for c in (*choices, numbered) if len(set(c)) == len(places))
        for i, said in zip(places, distinct, strict=True):
            found[i] += f", {said}"
    return found


def _settings(saved: SavedSettings) -> dict[str, Any]:
    """Those that are short enough to print."""
    probing: dict[str, Any] = {
        "probes": saved.probing.probes,
        "variables": len(saved.probing.patches),
    }
    probing |= {"probe_seed": saved.probing.seed, "probe_images": saved.probing.images}
    every = vars(saved.probing) | vars(saved.config.in_effect()) | probing
    every["classes"] = len(saved.config.classes)
    long = "patches", "steps", "labels", "source", "images"
    return {key.replace("_", "-"): value for key, value in every.items() if key not in long}


def folder_name(config: Config) -> str:
    config = replace(config, name=config.in_effect().name)  # a label for legends names no folder
    words = [config.data, model_name(config), splits.split_name(config.steps), config.backbone]
    settings = changed(config)
    if config.penalty:
        settings["batchnorm"] = config.batchnorm  # a penalised run's name always says which
    return "_".join([*map(slug, words), f"seed{config.seed}", digest(settings)[:6]])
