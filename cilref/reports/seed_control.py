"""The seed control of a single run, from a run beside it that differs only in seed."""

from contextlib import suppress
from dataclasses import replace

from cilref.config import InputError
from cilref.runs.results import Parts, Results
from cilref.runs.store import Run

Controls = dict[tuple[int, int] | None, Parts]  # by step pair; None is all of them


def seed_controls(run: Run, results: Results) -> Controls:
    """Nothing if there is no such run. Only then is torch needed, so it is imported late."""
    if not results.later_pairs or not (twin := _twin(run, results)):
        return {}
    from cilref.runs import noise
    from cilref.runs.probes import Probes, as_parts

    own, other = (Probes.of(each, results.probing) for each in (run, twin))
    try:
        means = noise.seed_controls(own, other, results)
    except InputError:  # a copy without its probes
        return {}
    return {pair: as_parts(mean) for pair, mean in means.items()}


def _twin(run: Run, results: Results) -> Run | None:
    """The first finished one that is measured in the same way."""
    own, seed = run.saved(), results.config.seed
    for file in sorted(run.folder.absolute().parent.glob("*/config.json")):
        with suppress(InputError, OSError):  # not a run's
            saved = (other := Run(file.parent)).saved()
            alike = own.is_same_run(replace(saved, config=replace(saved.config, seed=seed)))
            found = other.scored() if alike and saved.config.seed != seed else None
            if found and found.finished and found.probing == results.probing:
                return other
    return None
