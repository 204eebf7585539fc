"""The paper's tables and figures, from pooled runs.

A section takes some models' pools. Where it sets one against the others, the first is the baseline.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cilref import forgetting
from cilref.measuring import readings, seeds
from cilref.measuring.means import as_parts
from cilref.reports import charts
from cilref.reports.bands import BANDS, band, divided, is_unreliable, lead_of_low_orders
from cilref.reports.blocks import ACCURACIES, Chart, Table
from cilref.reports.estimates import OPEN, chart, judge, table
from cilref.reports.pool import Pool, array
from cilref.runs.outputs import SavedOutputs
from cilref.runs.results import VIEWS, Results, Values, for_json

Blocks = Iterator[Table | Chart]
Section = Callable[[Sequence[Pool]], Blocks]


def accuracies(pools: Sequence[Pool]) -> Blocks:
    rows = []
    for pool in pools:
        name = pool.name if all(pool.results) else f"{pool.name} (failed)"
        rows.append([name, *map(pool.number, ACCURACIES.values()), fm_rise(pools[0], pool)])
    title = f"Accuracy, and ΔFM against {pools[0].name}"
    yield table(title, ["model", *ACCURACIES, "ΔFM"], rows, "fm")


def parts_of_delta_fm(pools: Sequence[Pool]) -> Blocks:
    """A model can seem to forget more only because it had learned more."""
    base, *others = pools
    rows = []
    for pool in others:
        best, final = best_and_final(pool) - best_and_final(base)
        within = fm_rise(base, pool, lambda results: results.fm_within_step)
        rows.append([pool.name, fm_rise(base, pool), best, final, ceiling(base), within])
    names = ["model", "ΔFM", "Δ best", "Δ final", "ceiling", "ΔFM within step"]
    yield table("ΔFM = Δ best − Δ final accuracy", names, rows, "fm")


def forgotten_and_preserved(pools: Sequence[Pool], view: str = "mean") -> Blocks:
    """Figure 2, with the chance level and the seed control."""
    for pool in pools:
        yield charts.forgetting(pool, view, _seed_control(pool, view))


def shares(pools: Sequence[Pool]) -> Blocks:
    return forgotten_and_preserved(pools, "share")


def beyond_chance(pools: Sequence[Pool]) -> Blocks:
    series, intervals = {}, {}
    for pool in pools:
        _, preserve, chance = pool.parts("share")
        series[pool.name] = preserve - chance
        if pool.only and pool.only.beyond_chance_interval:
            intervals[pool.name] = pool.only.beyond_chance_interval[: pool.probing.orders]
    title = f"Preserved beyond chance, on {pools[0].probing.variables_name}"
    yield chart(title, series, "forgetting", pools, unit=VIEWS["share"], intervals=intervals)


def ratios(pools: Sequence[Pool]) -> Blocks:
    rows = [[pool.name, ratio(pool), ratio(pool, "total")] for pool in pools]
    title = f"Forgotten ÷ preserved, summed over orders 1 to {pools[0].probing.orders}"
    yield table(title, ["model", "means per subset", "totals"], rows, "forgetting")


def low_against_others(pools: Sequence[Pool]) -> Blocks:
    """The paper's claim that low orders are forgotten most, by the rule of docs/rules.md."""
    rows = []
    for pool in pools:
        rows.append([pool.name, "amount", *_bands_and_verdict(pool, "mean", ["all"])])
        rows.append([pool.name, "share", *_bands_and_verdict(pool, "share", BANDS)])
    names = ["model", "forgotten", *BANDS, "low orders' lead", "verdict"]
    yield table("Are low orders forgotten most?", names, rows, "claims", ".3f")


def _bands_and_verdict(pool: Pool, view: str, bands_read: Sequence[str]) -> list[object]:
    if pool.probing.max_order:
        return [None, None, None, None, "not measured"]
    forget = pool.parts(view)[0]
    lead = lead_of_low_orders(forget)
    verdict = OPEN if is_unreliable([pool], bands_read) else judge(lead)
    return [*(band(forget, name) for name in BANDS), lead, verdict]


def less_forgetting(pools: Sequence[Pool], view: str = "mean") -> Blocks:
    """Figures 3, 4 and 6."""
    base, *others = pools
    series = {pool.name: less_forgotten(base, pool, view) for pool in others}
    quantity = "Eq. 6 as shares" if view == "share" else "Eq. 6"
    title = f"{quantity}: forgotten less than by {base.name}, on {base.probing.variables_name}"
    yield chart(title, series, "delta_forget", pools, unit=VIEWS[view])


def smaller_share_forgotten(pools: Sequence[Pool]) -> Blocks:
    """Models start from different strengths, which the shares allow for."""
    return less_forgetting(pools, "share")


def more_learning(pools: Sequence[Pool]) -> Blocks:
    """Figure 7."""
    base, *others = pools
    series = {pool.name: more_learned(base, pool) for pool in others}
    title = f"Eq. 22: learned more than by {base.name}, on {base.probing.variables_name}"
    yield chart(title, series, "delta_learn", pools)


def strengths(pools: Sequence[Pool]) -> Blocks:
    """Figure 5."""
    if pools[0].probing.probes:
        yield charts.strength(pools)


def sparsity(pools: Sequence[Pool]) -> Blocks:
    """Figure 8."""
    curves = {}
    for pool in pools:
        if saved := _saved_outputs(pool):
            each = [readings.sparsity(store, results.probe_counts)[0] for store, results in saved]
            curves[pool.name] = torch.stack(each).numpy()
    if curves:
        title = f"Strength by rank, on {pools[0].probing.variables_name}"
        yield chart(title, curves, "sparsity", [], unit="mean over probes", axis="rank")
    rows = []
    for pool in pools:
        salient = pool.number(lambda results: results.salient)
        error = pool.number(lambda results: results.matching_error)
        rows.append([pool.name, salient, 2 ** len(pool.probing.patches) - 1, error])
    names = ["model", "salient", "of", "matching error"]
    yield table("Salient interactions, at 5% of an image's strongest", names, rows, "sparsity")


def fm_rise(
    base: Pool, pool: Pool, read: Callable[[Results], float | None] = ACCURACIES["FM"]
) -> np.ndarray:
    """ΔFM. -> [seeds]."""
    return _by(forgetting.delta_fm, base.number(read), pool.number(read))


def ceiling(base: Pool) -> np.ndarray:
    return _by(forgetting.delta_fm_ceiling, base.number(ACCURACIES["FM"]))


def best_and_final(pool: Pool) -> np.ndarray:
    """The two terms of FM. -> [2, seeds]."""
    matrices = [array(results.accuracy if results else [[None]]) for results in pool.results]
    return np.stack([_by(forgetting.best_and_final, matrix) for matrix in matrices], axis=1)


def ratio(pool: Pool, view: str = "mean") -> np.ndarray:
    """Forgotten ÷ preserved. Summing the means per subset, as claim 2 does, favours low orders."""
    forget, preserve, _ = pool.parts(view)
    return divided(forget.sum(axis=1), preserve.sum(axis=1))


def less_forgotten(base: Pool, pool: Pool, view: str = "mean") -> np.ndarray:
    """Eq. 6. -> [seeds, orders]."""
    return _by(forgetting.delta_forget, base.parts(view)[0], pool.parts(view)[0])


def more_learned(base: Pool, pool: Pool) -> np.ndarray:
    """Eq. 22. -> [seeds, orders]."""
    learned = [each.orders(lambda results: results.learned) for each in (base, pool)]
    return _by(forgetting.delta_learn, *learned)


def _by(equation: Callable[..., Tensor], *arrays: np.ndarray) -> np.ndarray:
    """One of the root's equations, on arrays."""
    return equation(*map(torch.from_numpy, arrays)).numpy()


def _saved_outputs(pool: Pool) -> list[tuple[SavedOutputs, Results]]:
    """Each seed's. It is empty if a run failed, or was copied without them."""
    found = []
    for run, results in zip(pool.runs, pool.results, strict=True):
        if not (results and results.pairs):
            return []
        store = SavedOutputs.of(run, results.probing)
        if not store.has(1, 0, 1):
            return []
        found.append((store, results))
    return found


def _seed_control(pool: Pool, view: str) -> Values | None:
    """What Eq. 4 calls forgotten between each seed and the next, and the last and the first."""
    saved = _saved_outputs(pool)
    if len(saved) < 2 or not _has_the_same_probes(pool):
        return None
    each = []
    for (one, results), (other, _) in zip(saved, [*saved[1:], saved[0]], strict=True):
        controls = seeds.seed_controls(one, other, results)
        if not controls:
            return None
        means = controls[None][:, : pool.probing.orders]
        forgotten, _, _ = as_parts(means, len(pool.probing.patches)).view(view)
        each.append(forgotten or [None] * pool.probing.orders)
    return for_json(array(each).mean(axis=0))


def _has_the_same_probes(pool: Pool) -> bool:
    """Seeds that have their own class orders do not."""
    if not all(results.later_pairs for results in pool.scored):
        return False
    images = {run.saved().fingerprint for run in pool.runs}
    probed = {(each.probing.max_order, *each.probe_counts.items()) for each in pool.scored}
    return len(images) == len(probed) == 1
