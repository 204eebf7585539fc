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
    kept_orders = {pair: kept for kept, pair in PENALTIES.items()}.get(config.penalty)
    if config.alpha == 0 and kept_orders == "high":
        return f"{name} control"
    if config.alpha == 0:
        return f"{name} control {config.penalty}"
    if kept_orders:
        return f"{name} {kept_orders}-order"
    return f"{name} {config.penalty}"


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
        marks = _distinct_marks([runs[i] for i in places])
        if marks is None:
            marks = [f"number {i + 1}" for i in places]
        for i, mark in zip(places, marks, strict=True):
            found[i] += f", {mark}"
    return found


def _distinct_marks(runs: Sequence[tuple[SavedSettings, Path]]) -> list[str] | None:
    """The first of these that tells all the runs apart: settings, folder names, or whole paths."""
    settings = [_short_settings(saved) for saved, _ in runs]
    differing = [key for key in settings[0] if len({each[key] for each in settings}) > 1]
    by_settings = [", ".join(f"{key} {each[key]}" for key in differing) for each in settings]
    by_name = [f"in {folder.name}" for _, folder in runs]
    by_path = [f"in {folder}" for _, folder in runs]
    for marks in (by_settings, by_name, by_path):
        if len(set(marks)) == len(runs):
            return marks
    return None


def _short_settings(saved: SavedSettings) -> dict[str, Any]:
    """Those that are short enough to print."""
    probing: dict[str, Any] = {
        "probes": saved.probing.probes,
        "variables": len(saved.probing.patches),
        "probe_seed": saved.probing.seed,
        "probe_images": saved.probing.images,
    }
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
