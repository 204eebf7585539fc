"""From options to a plan: the settings of one run, checked against the data, and its folder.

Nothing here needs torch, so the terminal UI checks its form with the code that commands use.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from cilref import splits
from cilref.config import (
    LEARNERS,
    PENALTIES,
    SCALES,
    Config,
    InputError,
    Options,
    Probing,
    changed,
    digest,
)
from cilref.data.arrays import Arrays
from cilref.data.ave_files import Ave, is_ave
from cilref.data.cifar import Cifar100
from cilref.data.folders import Folder
from cilref.data.shapes import Shapes
from cilref.data.sources import Source, normal
from cilref.extensions import settings
from cilref.files import python_file, slug
from cilref.runs.store import Run


@dataclass(frozen=True)
class Plan:
    options: Options
    source: Source
    config: Config
    probing: Probing
    run: Run
    both_ways: bool = False  # also measure the strength under the other `other_cells` ruling


def open_source(options: Options) -> Source:
    if options.data in (None, "cifar100"):
        return Cifar100()
    if options.data == "shapes":
        return Shapes()
    path = Path(options.data).expanduser()
    if not options.data or not path.exists():
        raise InputError(f"--data {options.data}: no such folder or file, nor cifar100 or shapes")
    if is_ave(path):
        return Ave(path, options.trust_pickle)
    return Folder(path) if path.is_dir() else Arrays(path)


def plan(options: Options, source: Source, under: Path, folder: Path | None = None) -> Plan:
    """The run goes into `folder`, or else into one under `under` that is named by its settings."""
    scale, classes = SCALES[options.scale], chosen_classes(options, source)
    try:
        steps = splits.step_sizes(options.split or default_split(len(classes)), len(classes))
    except ValueError as error:
        raise InputError(str(error)) from error
    if options.classes and sum(steps) != options.classes:
        raise InputError(f"split {options.split} does not add up to --classes {options.classes}")
    config = Config(
        data=source.name,
        classes=tuple(classes[: sum(steps)]),
        steps=steps,
        learner=options.learner,
        backbone=options.backbone or scale.backbones[0],
        batch_size=options.batch_size or scale.batch_size,
        epochs=options.epochs or scale.epochs,
        lr=options.lr,
        per_class=options.per_class or scale.per_class,
        memory=scale.exemplars * sum(steps) if options.memory is None else options.memory,
        test_per_class=options.test_per_class,
        size=options.size,
        seed=options.seed,
        mixed_precision=options.mixed_precision,
    )
    # Settings that can have no effect stay at their defaults, so that they name no second run.
    if options.penalty and options.alpha:
        penalty = float(options.penalty[0]), float(options.penalty[1])
        config = replace(config, penalty=penalty, alpha=options.alpha, batchnorm=options.batchnorm)
    if options.learner == "finetune" or options.learner not in LEARNERS:
        config = replace(config, cross_entropy=options.cross_entropy)
    if options.learner not in LEARNERS:
        file, name = python_file(options.learner)
        text = file.read_bytes().splitlines()
        config = replace(config, learner=f"{file.name}:{name}", source=digest(repr(text)))
    options, config = settings.apply(options, config)
    probing = Probing(
        probes=scale.probes if options.probes is None else options.probes,
        patches=options.patches or splits.draw_patches(options.variables, options.probe_seed),
        seed=options.probe_seed,
        images=options.probe_images,
        other_cells=options.other_cells,
        precision=options.precision,
    )
    if isinstance(source, Ave):
        config, probing = source.settings(options, config, probing)
    run = Run(folder or under / folder_name(config))
    return Plan(_from_anywhere(options), source, config, probing, run)


def chosen_classes(options: Options, source: Source) -> list[str]:
    """The classes in learning order, as many as the options or the scale ask for."""
    names = listed_classes(options, source)
    if options.class_order in (None, ("sorted",)):
        keep = options.class_order or isinstance(source, Ave)
        names = names if keep else [names[i] for i in splits.class_order(len(names))]
    else:
        names = _ordered(options.class_order or (), names)
    if options.classes and options.classes > len(names):
        raise InputError(f"--classes {options.classes}: {source.name} has only {len(names)} to use")
    explicit = (options.split or "b")[0].isdigit() or isinstance(source, Ave)
    return names[: options.classes or (None if explicit else SCALES[options.scale].classes)]


def listed_classes(options: Options, source: Source) -> list[str]:
    """The classes to choose from, sorted, so that a place in the list is an id."""
    return _listed(options.class_list, source) if options.class_list else source.classes


def default_split(classes: int) -> str:
    return f"b0-{max(min(5, classes // 2), 1)}"


def model_name(config: Config) -> str:
    """Such as "lwf", "finetune high-order", "der (0.2, 0.5)" or "dslda moco:full"."""
    name = config.learner + f" {config.init.rpartition('/')[2]}" * (config.init != "scratch")
    if not config.penalty:
        return name
    kept = next((kept for kept, pair in PENALTIES.items() if pair == config.penalty), None)
    return f"{name} {f'{kept}-order' if kept else config.penalty}"


def other_rulings(config: Config) -> str:
    """What tells a run from the same model under the default rulings: ", batchnorm update"."""
    keys = [key for key in ("cross_entropy", "batchnorm") if key in changed(config)]
    return "".join(f", {key.replace('_', '-')} {getattr(config, key)}" for key in keys)


def title(config: Config) -> str:
    split, rulings = splits.split_name(config.steps), other_rulings(config)
    return f"{model_name(config)}, {config.backbone}, {split}, seed {config.seed}{rulings}"


def folder_name(config: Config) -> str:
    words = [config.data, model_name(config), splits.split_name(config.steps), config.backbone]
    return "_".join([*map(slug, words), f"seed{config.seed}", digest(changed(config))[:6]])


def _from_anywhere(options: Options) -> Options:
    """The same options with absolute paths, so that the saved ones resume from any directory."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().resolve())

    if options.data not in (None, "cifar100", "shapes"):
        options = replace(options, data=absolute(options.data))
    if options.class_list:
        options = replace(options, class_list=absolute(options.class_list))
    return replace(options, data=options.data or "cifar100")


def _listed(file: str, source: Source) -> list[str]:
    """A line is a class's name, or holds one, as `train/n01440764/1.JPEG 0` does."""
    try:
        lines = normal(Path(file).expanduser().read_text(encoding="utf-8-sig")).splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"--class-list {file} is not a readable UTF-8 file: {error}") from error
    known, chosen = set(source.classes), set()
    for number, line in enumerate(lines, 1):
        words = [line.strip(), line.strip(' \t",;'), *re.split(r'[\s/\\,;"]+', line)]
        if name := next((word for word in words if word in known), None):
            chosen.add(name)
        elif words[1] and not words[1].startswith("#"):
            raise InputError(f"{file}, line {number}: {line!r} names no class of {source.name}")
    if len(chosen) < 2:
        raise InputError(f"{file} names fewer than two classes")
    return [name for name in source.classes if name in chosen]


def _ordered(order: tuple[str, ...], names: list[str]) -> list[str]:
    """Names or, failing that, ids in the sorted classes. A pasted list such as [3, 1, 2] works."""
    words = [normal(word) for word in order]
    if not set(words) <= set(names):
        words = re.findall(r"[^\s,\[\]'\"]+", " ".join(words))
    if not set(words) <= set(names):
        ids = {str(i): name for i, name in enumerate(names)}
        if unknown := [word for word in words if word not in ids]:
            word = next((word for word in unknown if word not in names), unknown[0])
            raise InputError(f"--class-order: {word!r} is no class's name or id, or mixes the two")
        words = [ids[word] for word in words]
    if len(set(words)) < len(words):
        raise InputError("--class-order names a class twice")
    return words
