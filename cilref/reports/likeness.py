"""Which runs may share a mean or a column, and how to cut their results to what they all have."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from cilref.config import InputError, Probing
from cilref.forgetting import forgetting_measure
from cilref.measuring.means import PairMeans, tensor
from cilref.runs.outputs import SavedOutputs
from cilref.runs.results import Fall, Intervals, PartsByOrder, Results, for_json
from cilref.runs.settings import SavedSettings, differences
from cilref.runs.store import Run

_DRAWN = "steps whose probes' classes the seed draws"


@dataclass(eq=False)
class Member:
    """A run that takes part in a comparison."""

    name: str
    run: Run
    saved: SavedSettings
    results: Results

    @property
    def progress(self) -> tuple[int, bool]:
        """How many steps it has learned, and whether it has measured them all."""
        return self.results.steps_done, self.results.finished or self.saved.config.tracked


def run_names(runs: Sequence[Run]) -> dict[Run, str]:
    """The name of each run's folder or, if another folder has that name too, its whole path."""
    names = [run.folder.name for run in set(runs)]
    return {
        run: run.folder.name if names.count(run.folder.name) == 1 else str(run.folder)
        for run in runs
    }


def check_alike(one: Member, other: Member, paired: bool) -> None:
    """Paired runs must be measured on the same images. Seeds may have their own class orders."""
    a, b = one.results, other.results
    shared = min(a.steps, b.steps, key=len)
    probing = differences(_probed(a.probing, shared), _probed(b.probing, shared))
    if a.config.tracked != b.config.tracked:
        reason = "how they were recorded, since only one is a tracker's. Track both, or neither"
    elif not _agree(a.steps, b.steps, a.config.tracked):
        splits = " against ".join("+".join(map(str, each.steps)) for each in (a, b))
        reason = f"split: {splits}. Compare runs that have the same steps"
    elif paired and _is_reordered(a, b):
        reason = "class order. Give each order a seed of its own, the same for every model"
    elif data := _other_data(one, other, paired):
        reason = f"data: {data}. Compare the runs of one data set at a time"
    elif probing:
        reason = f"how they are probed: {probing}. Measure both in the same way"
        if _DRAWN in probing:
            reason += ", and with a new probe seed"
    else:
        return
    raise InputError(f"{one.name} and {other.name} differ in {reason}")


def _agree(first: Sequence[object], second: Sequence[object], tracked: bool) -> bool:
    """A tracked run lists only its steps so far."""
    shared = min(len(first), len(second)) if tracked else None
    return first[:shared] == second[:shared]


def _is_reordered(a: Results, b: Results) -> bool:
    same_labels = _agree(a.config.labels or (), b.config.labels or (), a.config.tracked)
    return not same_labels if a.config.tracked else a.config.classes != b.config.classes


def _probed(probing: Probing, steps: Sequence[int]) -> dict[str, Any]:
    """The settings that decide what is measured. Precision and the highest order do not."""
    settings = vars(replace(probing, precision="float32", max_order=None, classes_drawn_from=None))
    least = probing.classes_drawn_from
    drawn = [k for k, classes in enumerate(steps, 1) if least and classes >= least]
    settings[_DRAWN] = drawn or "none"
    names = {"seed": "probe_seed", "images": "probe_images"}  # as users know them
    return {names.get(name, name): value for name, value in settings.items()}


def _other_data(one: Member, other: Member, paired: bool) -> str:
    """How their data differs, in words. It is empty if the data is the same."""
    a, b = one.saved.config, other.saved.config
    if a.test_per_class != b.test_per_class:
        counts = (each.test_per_class or "all" for each in (a, b))
        return "{} against {} test images of each class".format(*counts)
    if _agree(one.saved.fingerprint.split(), other.saved.fingerprint.split(), a.tracked):
        return ""
    if a.data != b.data:
        return f"{a.data} against {b.data}"
    if paired or not _is_another_order(one, other):
        return "other images, another size or preprocessing, or another baseline"
    return ""


def _is_another_order(one: Member, other: Member) -> bool:
    """Do two fingerprints differ only because the same classes were learned in another order?"""
    a, b = one.saved.config, other.saved.config
    if a.steps == b.steps and set(a.classes) != set(b.classes):
        return False
    if a.tracked:
        return _is_another_tracked_order(one, other)
    if a.classes == b.classes or a.size != b.size:
        return False
    baselines = _baselines(one, other)
    if baselines:  # the mean training image is the same in any order
        first, second = baselines
        return first.shape == second.shape and torch.allclose(first, second, atol=1e-4)
    return one.saved.options.data == other.saved.options.data


def _is_another_tracked_order(one: Member, other: Member) -> bool:
    """A loop may number its classes as it learns them, so that only the images show the order."""
    a, b = one.saved, other.saved
    if a.fingerprint.split()[0] != b.fingerprint.split()[0]:  # the first word is the baseline's
        return False
    if len({baseline.shape for baseline in _baselines(one, other)}) > 1:
        return False
    if a.test_images and b.test_images and a.config.steps == b.config.steps:
        return a.test_images == b.test_images
    numbered = a.config.classes == tuple(map(str, range(len(a.config.classes))))
    return numbered or not _agree(a.config.classes, b.config.classes, tracked=True)


def _baselines(*members: Member) -> list[torch.Tensor]:
    """What a masked patch takes in each run. It is empty if one of them has no probes."""
    with suppress(InputError):
        return [SavedOutputs.of(each.run, each.results.probing).baseline() for each in members]
    return []


def cut_alike(members: Sequence[Member]) -> list[Results]:
    """Each run's results, over only the steps and probes that all the runs have."""
    every = [member.results for member in members]
    if len({member.progress for member in members}) > 1 or not members[0].progress[1]:
        steps = min(results.steps_done for results in every)
        pairs = [{(p.k, p.t, p.probes) for p in results.pairs} for results in every]
        every = [_on_pairs(member, pairs) for member in members]
        every = [_after_step(results, steps) for results in every]
    return every


def _after_step(results: Results, t: int) -> Results:
    """With the accuracies and FM that the run had after step t."""
    if results.steps_done == t:
        return results
    accuracy = [row[:t] for row in results.accuracy[:t]]
    within = [row[:t] for row in results.within_step_accuracy[:t]]
    seen = (results.seen_accuracy or [None] * t)[:t]
    return replace(
        results,
        finished=False,
        steps_done=t,
        accuracy=accuracy,
        within_step_accuracy=within,
        fm=for_json(forgetting_measure(tensor(accuracy))),
        fm_within_step=for_json(forgetting_measure(tensor(within or [[None]]))),
        just_learned=for_json(tensor(accuracy).diagonal().mean()),
        seen_accuracy=seen,
        last_accuracy=seen[-1],
        average_accuracy=for_json(tensor(seen).mean()),
    )


def _on_pairs(member: Member, of_each_run: Sequence[set[tuple[int, int, int]]]) -> Results:
    """With the interactions of only those (k, t, number of probes) that every run has."""
    results = member.results
    kept = [p for p in results.pairs if all((p.k, p.t, p.probes) in own for own in of_each_run)]
    if kept == results.pairs:
        return results
    store = SavedOutputs.of(member.run, results.probing)
    tally = PairMeans(store)
    # Results hold all of Eq. 4. The other pairs need the saved outputs, which a copy may lack.
    tally.take(pair for pair in kept if pair.k < pair.t or store.has(pair.k, 0, pair.t))
    undefined: dict[str, Any] = dict.fromkeys(["strength", "learned", "salient", "matching_error"])
    undefined |= vars(PartsByOrder()) | vars(Fall()) | vars(Intervals())
    return replace(results, **undefined | tally.by_order())
