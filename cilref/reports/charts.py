"""The charts that need only stored results, of one run or of several. No torch here.

Several seeds give a chart its intervals. A single run has those from resampling its probes.
"""

from collections.abc import Sequence
from dataclasses import replace

from cilref.reports.blocks import Chart
from cilref.reports.estimates import chart
from cilref.reports.pool import Pool
from cilref.runs.results import VIEWS, Values, for_json

FIGURE_2 = {"share": "Figure 2 as shares", "mean": "Figure 2", "total": "Figure 2 as totals"}


def forgetting(pool: Pool, view: str, control: Values | None = None) -> Chart:
    """Figure 2, with the chance level, and with the seed control if it is given."""
    forget, preserve, chance = pool.parts(view)
    strength = pool.parts()[:2].sum(axis=0)
    return chart(
        f"{FIGURE_2[view]}: what {pool.name} forgets, on {pool.probing.variables_name}",
        {"forgotten": forget, "preserved": preserve},
        "forgetting",
        [pool],
        unit=VIEWS[view],
        control=control,
        chance=for_json(chance.mean(axis=0)),
        whole=for_json(strength.mean(axis=0)) if view == "share" else None,
        intervals=_over_probes(pool, view),
    )


def forgotten_shares(pools: Sequence[Pool]) -> Chart:
    """Every model on the same axes. Each has its own chance level, which follows its strengths."""
    series, chances, intervals = {}, {}, {}
    for pool in pools:
        forget, _, preserved_by_chance = pool.parts("share")
        series[pool.name] = forget
        if level := for_json(1 - preserved_by_chance.mean(axis=0)):
            chances[pool.name] = level
        if own := _over_probes(pool, "share"):
            intervals[pool.name] = own["forgotten"]
    title = f"The share of each order that is forgotten, on {pools[0].probing.variables_name}"
    drawn = chart(title, series, "forgotten_share", pools, unit=VIEWS["share"])
    return replace(drawn, chances=chances, intervals=intervals, name="forgotten-share")


def strength(pools: Sequence[Pool]) -> Chart:
    """Figure 5."""
    title = f"Strength of each order, on {pools[0].probing.variables_name}"
    return chart(title, {pool.name: pool.strength for pool in pools}, "strength", pools)


def _over_probes(pool: Pool, view: str) -> dict[str, list[Values]]:
    """A single run's intervals, for the series of Figure 2."""
    run = pool.only
    if run is None or view == "total":
        return {}
    if view == "mean":
        found = {"forgotten": run.forget_interval, "preserved": run.preserve_interval}
    else:
        forgotten = run.forget_share_interval or []
        found = {"forgotten": forgotten, "preserved": [_rest(ends) for ends in forgotten]}
    return {name: each[: pool.probing.orders] for name, each in found.items() if each}


def _rest(ends: Values | None) -> Values:
    """From the interval of a share to that of what it leaves."""
    return [None if end is None else 1 - end for end in reversed(ends or [None, None])]
