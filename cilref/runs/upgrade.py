"""Folders of earlier releases. Nothing else in cilref knows that there were any.

A folder is never rewritten to upgrade it. `settings` and `results` translate its two JSON files
whenever they are read, and `as_it_began` lets its command go on under the defaults of its time.
"""

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from cilref.commands.options import LEARNERS, Options
from cilref.config import Config, Probing, digest
from cilref.runs import code_digest, code_text, own_learner
from cilref.runs.settings import SavedSettings

Json = dict[str, Any]
_CHANGED_DEFAULTS = ("head_decay", "batchnorm", "cross_entropy")


def settings(raw: Json) -> Json:
    """config.json as it would be written today."""
    training = dict(raw["training"])
    if not training.get("penalty"):
        training["batchnorm"] = Config.batchnorm  # it had no effect, and had another default
    if _is_earlier(raw) and _had_a_step_with_no_loss(training):
        training["cross_entropy"] = "strictly new"
    # Up to release 0.3, a run read every file of its classes, and looked for no copies.
    return {"test_images": "", "takes_every_file": True} | raw | {"training": training}


def results(raw: Json, config: Json, events: Callable[[], list[Json]]) -> Json:
    """results.json as it would be written today. `config` is the folder's config.json.

    Release 0.2 called a tracked run finished after every step, so its events decide.
    """
    if not _is_earlier(config) or config["training"].get("labels") is None:
        return raw
    kinds = {event["event"] for event in events()}
    if kinds and "finished" not in kinds:
        return raw | {"finished": False}
    return raw


def as_it_began(config: Config, options: Options, stored: SavedSettings) -> Config:
    """The command that began a run resumes it under the defaults of that time.

    Any other command gets today's defaults, whatever its folder holds.
    """
    began = config
    for name in _CHANGED_DEFAULTS:
        default = getattr(Options, name)
        if getattr(options, name) == default and getattr(stored.options, name) == default:
            began = replace(began, **{name: getattr(stored.config, name)})
    for candidate in under_every_name(began, options):
        if candidate.in_effect() == stored.config.in_effect():
            return candidate
    return config


def under_every_name(config: Config, options: Options) -> list[Config]:
    """The run, with each digest that a release has given to the code of a user's own learner.

    Release 0.1 digested the file's lines, and 0.2 its one syntax tree. Release 0.3 added the
    modules that it imports. Both of those spelled a tree as their version of Python did.
    """
    if options.learner in LEARNERS:
        return [config]
    file = own_learner.file(options.learner)
    trees = code_digest.syntax_trees(file)
    spellings = ast.unparse, code_text.unparse, partial(code_text.unparse, reuse_quotes=True)
    digests = [digest(repr(file.read_bytes().splitlines()))]
    for spell in spellings:
        digests += [code_digest.of_trees(trees, spell), code_digest.of_trees(trees[:1], spell)]
    _, plus, weights = (config.source or "").partition("+")
    return [config, *(replace(config, source=code + plus + weights) for code in digests)]


def probing_for(
    config: Config, probing: Probing, options: Options, stored: SavedSettings
) -> Probing:
    """How `config` is measured in the stored run's folder.

    Up to release 0.3, a step with more classes than probes measured only its first classes. Such a
    run keeps its probes, until it is given another probe seed or other images. The demo then had 10
    probes, and a run that began with its scale's number keeps that too.
    """
    own = stored.probing
    is_this_run = config.in_effect() == stored.config.in_effect()
    both_default = options.probes is None and stored.options.probes is None
    if is_this_run and both_default and options.scale == stored.options.scale:
        probing = replace(probing, probes=own.probes)
    same_images = probing.seed == own.seed and probing.images == own.images
    if took_first_classes(stored) and is_this_run and same_images:
        return replace(probing, classes_drawn_from=None)
    return probing.for_steps(config.steps)


def took_first_classes(stored: SavedSettings) -> bool:
    return stored.probing != stored.probing.for_steps(stored.config.steps)


def fingerprint_for(fingerprint: str, stored: SavedSettings) -> str:
    """The data's fingerprint, to compare with a stored one. Streamed data once had one word."""
    first_word = fingerprint.partition(" ")[0]
    return first_word if stored.fingerprint == first_word else fingerprint


def _is_earlier(raw: Json) -> bool:
    return "takes_every_file" not in raw


def _had_a_step_with_no_loss(training: Json) -> bool:
    """Up to release 0.3, the loss over the new classes stayed so even in a step of one class."""
    learner = training["learner"]
    may_use_it = learner in ("finetune", "lwf") or ".py:" in learner
    return may_use_it and 1 in training["steps"] and training.get("cross_entropy", "new") == "new"
