"""What a run is called: for people, and as a folder."""

from cilref import splits
from cilref.config import PENALTIES, Config, changed, digest
from cilref.files import slug


def model_name(config: Config) -> str:
    """Such as "lwf", "finetune high-order", "der (0.2, 0.5)" or "dslda moco:full"."""
    name = config.name or config.learner
    if config.init != "scratch":
        name += f" {config.init.rpartition('/')[2]}"
    if not config.penalty:
        return name
    kept = next((kept for kept, pair in PENALTIES.items() if pair == config.penalty), None)
    return f"{name} {f'{kept}-order' if kept else config.penalty}"


def other_rulings(config: Config) -> str:
    """What tells a run from the same model under the default rulings: ", batchnorm update"."""
    keys = [key for key in ("cross_entropy", "batchnorm") if key in changed(config)]
    return "".join(f", {key.replace('_', '-')} {getattr(config, key)}" for key in keys)


def title(config: Config) -> str:
    split = splits.split_name(config.steps) if config.steps else "no steps yet"
    rulings = other_rulings(config)
    return f"{model_name(config)}, {config.backbone}, {split}, seed {config.seed}{rulings}"


def folder_name(config: Config) -> str:
    words = [config.data, model_name(config), splits.split_name(config.steps), config.backbone]
    return "_".join([*map(slug, words), f"seed{config.seed}", digest(changed(config))[:6]])
