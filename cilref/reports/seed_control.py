"""The seed control of a single run, from a run beside it that differs only in seed."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from cilref.config import InputError, Probing, defined
from cilref.reports.report import Values
from cilref.runs.store import Run, measured_pairs

Controls = dict[tuple[int, int] | None, dict[str, Values]]  # by step pair (None: all), then view


def seed_controls(run: Run, results: dict[str, Any]) -> Controls:
    """Nothing if there is no such run. Only then is torch needed, so it is imported late."""
    if not measured_pairs(results) or not (twin := _twin(run, results["probing"])):
        return {}
    from cilref.runs import noise
    from cilref.runs.probes import Probes, as_views

    own, other = (Probes.of(each, Probing(**results["probing"])) for each in (run, twin))
    try:
        means = noise.seed_controls(own, other, results)
    except InputError:  # a copy without its probes
        return {}
    return {
        pair: {view: defined(values) for view, values in as_views(*mean).items()}
        for pair, mean in means.items()
    }


def _twin(run: Run, probing: dict[str, Any]) -> Run | None:
    """The first finished one that is measured in the same way."""
    own = run.saved()
    for file in sorted(run.folder.absolute().parent.glob("*/config.json")):
        with suppress(InputError, OSError):  # not a run's
            saved = (other := Run(file.parent)).saved()
            alike = replace(saved.config, seed=own.config.seed) == own.config != saved.config
            if alike and saved.fingerprint == own.fingerprint:
                results = other.results()
                if results.get("finished") and results["probing"] == probing:
                    return other
    return None
