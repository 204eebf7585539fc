"""From options to a plan: the settings of one run, checked against the data, and its folder.

Nothing here needs torch, so the terminal UI checks its form with the code that commands use.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cilref import splits
from cilref.commands.options import EXEMPLAR_FREE, LEARNERS, SCALES, Init, Options
from cilref.config import Config, InputError, Probing
from cilref.data.choosing import chosen_classes
from cilref.data.model_files import model_digest
from cilref.data.sources import Source
from cilref.data.storage import slug
from cilref.runs import own_learner, upgrade
from cilref.runs.naming import folder_name
from cilref.runs.settings import SavedSettings
from cilref.runs.store import Run


@dataclass(frozen=True)
class Plan:
    options: Options
    source: Source
    config: Config
    probing: Probing
    run: Run
    both_maskings: bool = False  # also measure the strength under the other `other_cells` ruling
    code: str | None = None  # the digest of a user's own learner, when this was planned
    takes_every_file: bool = False  # as in `SavedSettings`

    def saved(self, fingerprint: str) -> SavedSettings:
        """Its config.json, given the fingerprint of its data."""
        return SavedSettings(
            self.config,
            self.probing,
            self.options,
            fingerprint,
            takes_every_file=self.takes_every_file,
        )

    @property
    def is_done(self) -> bool:
        """Has the run finished, and is it measured as this plan asks?"""
        if not self.run.has_finished():
            return False
        return self.run.scored().probing == self.probing or not self.probing.probes

    @property
    def notes(self) -> list[str]:
        """What the run leaves out of the data, and the flag that takes it all."""
        if self.options.data == "shapes" or not self.config.trained_here:
            return []
        items = [self.source.items(name) for name in self.config.classes]
        training = [len(train) for train, _ in items]
        test = [len(test) for _, test in items]
        return [
            *self._classes_left_out(),
            *_images_left_out("training", training, self.config.per_class, "--per-class"),
            *_images_left_out("test", test, self.config.test_per_class, "--test-per-class"),
        ]

    def _classes_left_out(self) -> list[str]:
        whole = replace(self.options, classes=None, scale="paper")
        classes = len(chosen_classes(whole, self.source))
        used = len(self.config.classes)
        lists_its_steps = "+" in (self.options.split or "")
        if used >= classes or lists_its_steps:
            return []
        return [f"This uses {used} of the {classes} classes: --classes {classes} takes all."]


def _images_left_out(kind: str, counts: list[int], limit: int | None, flag: str) -> list[str]:
    """`counts` has the number of images of each class, and `flag` sets the limit on them."""
    if not limit or limit >= max(counts):
        return []
    taken = sum(min(count, limit) for count in counts)
    return [
        f"This uses {taken:,} of its classes' {sum(counts):,} {kind} images: "
        f"{flag} {max(counts)} takes all."
    ]


def plan(options: Options, source: Source, under: Path, folder: Path | None = None) -> Plan:
    """The run goes into `folder`, or else into one under `under` that is named by its settings."""
    config = _with_settings_that_apply(options, _common_config(options, source))
    code = None
    if options.learner not in LEARNERS:
        name = own_learner.name(options.learner)
        code = own_learner.code(options.learner)
        config = replace(config, learner=name, source=code, name=own_learner.label(options.learner))
    options, config = _with_init(options, config)
    config, probing = source.settings(options, config, _probing(options))
    probing = probing.for_steps(config.steps)
    run = Run(folder) if folder else _find(config, options, under)
    return in_folder(Plan(_from_anywhere(options), source, config, probing, run, code=code))


def in_folder(fresh: Plan) -> Plan:
    """The plan as its folder has it. If the run has begun there, it goes on as it began."""
    try:
        stored = fresh.run.saved()
    except InputError:  # it holds no run yet
        return fresh
    config = upgrade.as_it_began(fresh.config, fresh.options, stored)
    is_this_run = config.in_effect() == stored.config.in_effect()
    return replace(
        fresh,
        config=config,
        probing=upgrade.probing_for(config, fresh.probing, fresh.options, stored),
        takes_every_file=is_this_run and stored.takes_every_file,
    )


def _common_config(options: Options, source: Source) -> Config:
    """The settings that every run has. The scale gives those that the options leave open."""
    scale = SCALES[options.scale]
    classes = chosen_classes(options, source)
    steps = _step_sizes(options, len(classes))
    return Config(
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
        flip=not options.no_flip,
    )


def _step_sizes(options: Options, classes: int) -> tuple[int, ...]:
    try:
        steps = splits.step_sizes(options.split or splits.default_split(classes), classes)
    except ValueError as error:
        raise InputError(str(error)) from error
    if options.classes and sum(steps) != options.classes:
        raise InputError(f"split {options.split} does not add up to --classes {options.classes}")
    return steps


def _with_settings_that_apply(options: Options, config: Config) -> Config:
    """Settings that can have no effect stay at their defaults, so that they name no second run."""
    if options.penalty and (options.alpha or options.batchnorm == "update"):
        penalty = float(options.penalty[0]), float(options.penalty[1])
        batchnorm = options.batchnorm or "clean"
        config = replace(config, penalty=penalty, alpha=options.alpha, batchnorm=batchnorm)
    if options.learner == "finetune" or options.learner not in LEARNERS:
        config = replace(config, cross_entropy=options.cross_entropy)
    if config.epochs and options.learner not in ("dsal", *EXEMPLAR_FREE):  # no linear head learns
        config = replace(
            config, head_decay=options.head_decay or _usual_head_decay(options.learner)
        )
    return config


def _usual_head_decay(learner: str) -> str:
    """The matched decay harms LwF and FOSTER (docs/choices.md), and so what extends them."""
    kinds = {LEARNERS[learner]} if learner in LEARNERS else own_learner.ancestors(learner)
    return "plain" if kinds & {"LwF", "FOSTER"} else "matched"


def _probing(options: Options) -> Probing:
    scale = SCALES[options.scale]
    return Probing(
        probes=scale.probes if options.probes is None else options.probes,
        patches=options.measured_patches,
        seed=options.probe_seed,
        images=options.probe_images,
        other_cells=options.other_cells,
        precision=options.precision,
        max_order=options.max_order,
    )


def _with_init(options: Options, config: Config) -> tuple[Options, Config]:
    """Adds `--init`, and the settings of the exemplar-free learners."""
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
        content = model_digest(path)
        source = f"{config.source}+{content}" if config.source else content  # after a user's code
        config = replace(config, init=f"{name}:{init.tuning}", source=source)
    return replace(options, init=str(init)), config


def _find(config: Config, options: Options, under: Path) -> Run:
    """Its own folder, or one that exists and differs only in settings that the run ignores."""
    own = Run(under / folder_name(config))
    if own.has_begun():
        return own
    words = config.data, config.learner, splits.split_name(config.steps), config.backbone
    pattern = "*_".join(map(slug, words)) + f"_seed{config.seed}_*/config.json"
    wanted = [each.in_effect() for each in upgrade.under_every_name(config, options)]
    for file in sorted(under.glob(pattern)):
        run = Run(file.parent)
        with suppress(InputError):
            if run.saved().config.in_effect() in wanted:
                return run
    return own


def _from_anywhere(options: Options) -> Options:
    """The same options with absolute paths, so that the saved ones resume from any directory."""
    data = options.data or "cifar100"
    if data not in ("cifar100", "shapes"):
        data = str(Path(data).expanduser().resolve())
    class_list = options.class_list
    if class_list:
        class_list = str(Path(class_list).expanduser().resolve())
    return replace(options, data=data, class_list=class_list)
