"""Which of the given runs make up each model's pool, and on which seeds they are paired."""

from collections.abc import Sequence
from itertools import chain, combinations

from cilref.config import InputError
from cilref.reports.likeness import Member, check_alike, cut_alike, run_names
from cilref.reports.one_run import with_chance
from cilref.reports.pool import Pool
from cilref.runs.naming import distinct_names
from cilref.runs.settings import Identity
from cilref.runs.store import Run


def pooled(runs: Sequence[Run]) -> tuple[list[Pool], list[str]]:
    """A pool for each model, on the seeds that every model has, and notes on how they were made.

    If there is no such seed, each run stands alone.
    """
    names = run_names(runs)
    members = [_member(run, names[run]) for run in runs]
    groups = _by_model(members)
    is_paired = bool(groups[0])
    if not is_paired:
        groups = [[member] for member in members]
    _check_groups(groups)
    lacking = _outside(groups, members)
    furthest = _furthest_seeds(groups)
    behind = _outside(furthest, [*chain(*groups)])

    notes = [seeds_note([member.saved.config.seed for member in furthest[0]])]
    if not is_paired:
        notes = ["The runs are not paired, since no seed has a run of every model."]
    if lacking:
        notes.append(f"Left out, since some model lacks their seed: {lacking}.")
    if behind:
        notes.append(f"Left out, since a run of their seed has not come as far: {behind}.")
    notes += _unfinished_note([*chain(*furthest)])
    if len({tuple(member.saved.fingerprint.split()[:2]) for member in furthest[0]}) > 1:
        notes.append("The seeds have other test images at each step, as under other class orders.")
    return _pools(furthest), notes


def _member(run: Run, name: str) -> Member:
    saved = run.saved()
    if saved.config.trained_here and run.status() == "failed":
        raise InputError(f"{run.failure(name)} Run it again, or leave it out.")
    return Member(name, run, saved, with_chance(run, run.scored()))


def _by_model(members: Sequence[Member]) -> list[list[Member]]:
    """For each model, its runs of the seeds that every model has."""
    models: list[dict[int, Member]] = []  # by seed
    for member in members:
        seed = member.saved.config.seed
        same_model = [each for each in models if _model(each[min(each)]) == _model(member)]
        alike = [each for each in same_model if seed not in each]
        if alike:
            alike[0][seed] = member
        else:
            models.append({seed: member})
    seeds = sorted(set.intersection(*map(set, models)))
    return [[model[seed] for seed in seeds] for model in models]


def _model(member: Member) -> Identity:
    """What a model's seeds have in common. `check_alike` sees to the data and the steps."""
    return member.saved.identity("seed", "class order", "data", "steps")


def _check_groups(groups: Sequence[Sequence[Member]]) -> None:
    for one, other in combinations(groups[0], 2):
        check_alike(one, other, paired=False)
    for same_seed in zip(*groups, strict=True):
        for one, other in combinations(same_seed, 2):
            check_alike(one, other, paired=True)


def _furthest_seeds(groups: Sequence[Sequence[Member]]) -> list[list[Member]]:
    """A seed has come as far as its slowest model. Those that lag behind the others go."""
    seeds = zip(*groups, strict=True)
    reached = [min(member.progress for member in same_seed) for same_seed in seeds]
    kept = [i for i, progress in enumerate(reached) if progress == max(reached)]
    return [[group[i] for i in kept] for group in groups]


def _outside(groups: Sequence[Sequence[Member]], members: Sequence[Member]) -> str:
    """The names of the members that are in no group."""
    inside = set(chain(*groups))
    return ", ".join(member.name for member in members if member not in inside)


def _unfinished_note(members: Sequence[Member]) -> list[str]:
    longest = max(len(member.results.steps) for member in members)
    unfinished = [member.name for member in members if member.progress < (longest, True)]
    if not unfinished:
        return []
    steps = min(member.results.steps_done for member in members)
    return [
        f"Unfinished: {', '.join(unfinished)}. So every run is shown as it was after step {steps} "
        f"of {longest}, on the probes that all of them have measured."
    ]


def _pools(groups: Sequence[Sequence[Member]]) -> list[Pool]:
    members = [*chain(*groups)]
    results = dict(zip(members, cut_alike(members), strict=True))
    probing = min((each.probing for each in results.values()), key=lambda each: each.orders)
    names = distinct_names([(group[0].saved, group[0].run.folder) for group in groups])
    pools = []
    for name, group in zip(names, groups, strict=True):
        runs = [member.run for member in group]
        pools.append(Pool(name, group[0].saved.config, probing, runs, [results[m] for m in group]))
    return pools


def seeds_note(seeds: Sequence[int]) -> str:
    if len(seeds) == 1:
        return "This is one seed. More seeds show how much a result varies between trainings."
    return (
        f"Values are the mean of seeds {', '.join(map(str, seeds))} ± its 95% interval. "
        "A difference is between runs of the same seed."
    )
