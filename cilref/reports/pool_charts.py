"""The tables and charts of pooled runs, and `compare`, which gives them for any runs.

A section takes some models' pools. Where it sets one against the others, the first is the baseline.
"""

import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from cilref import forgetting
from cilref.measuring import readings
from cilref.measuring.probes import as_parts, tensor
from cilref.reports import seed_pools
from cilref.reports.blocks import ACCURACIES, SEED_CONTROL, Chart, Report, Table, run_label
from cilref.reports.likeness import run_names
from cilref.reports.one_run import (
    FORGOTTEN_SHARES,
    LOSSES,
    LOSSES_EXPLAINED,
    measured_interactions,
    penalty_sentence,
)
from cilref.reports.seed_pools import BANDS, Pool, chart, table
from cilref.runs.results import VIEWS, for_json
from cilref.runs.store import Run
from cilref.splits import split_name

Blocks = Iterator[Table | Chart]
Section = Callable[[Sequence[Pool]], Blocks]
_FLAGS = re.compile(r" \(--[^)]*\)")  # a stored note may name flags, and a tracker has none


def comparison(runs: Sequence[Run]) -> Report:
    """Every section that these runs allow, against the first run's model."""
    pools, notes = seed_pools.pooled(runs)
    scored = [results for pool in pools for results in pool.results if results]
    base, several, measured = pools[0], len(pools) > 1, all(results.pairs for results in scored)
    done = scored[0].steps_done
    ended = all(len(results.steps) == done for results in scored)
    title = f"Compared with {base.name}" if several else base.name

    def blocks_of(sections: dict[Section, bool]) -> list[Table | Chart]:
        return [block for section in sections if sections[section] for block in section(pools)]

    printed = blocks_of(
        {
            accuracies: True,
            smaller_share_forgotten: several and measured,
            less_forgetting: several and measured,
            strengths: measured,
            forgotten_and_preserved: measured,
            really_lost: measured,
            low_against_others: measured,
        }
    )
    blocks = printed + blocks_of(
        {
            shares: measured,
            beyond_chance: measured,
            ratios: measured,
            parts_of_delta_fm: several,
            more_learning: several and all(results.learned for results in scored),
            sparsity: all(results.salient is not None for results in scored),
        }
    )
    if several and (room := ceiling(base).mean()).isfinite():
        notes.append(f"ΔFM cannot pass its ceiling, 1 − FM = {room:.2f}.")
        notes.append("A model that learns less has less to lose: read FM beside just learned.")
    return Report(
        name="compare",
        title=title if ended else f"{title}, after step {done}",
        data=scored[0].data,
        scale=" and ".join(sorted({results.scale for results in scored})),
        blocks=blocks,
        notes=notes + closing_notes(blocks, pools),
        seeds=[results.config.seed for results in base.results if results],
        settings=f"{len(base.config.classes)} classes, {split_name(base.config.steps)}",
        runs=[run_label(r.folder, r.saved().config, p.probing) for p in pools for r in p.runs],
        printed=len(printed),
    )


def closing_notes(blocks: Sequence[Table | Chart], pools: Sequence[Pool]) -> list[str]:
    """What these blocks need to have explained, and then what the runs themselves noted."""
    notes = []
    if any(isinstance(block, Chart) and block.control for block in blocks):
        notes.append(SEED_CONTROL)
    if any(block.topic == "among_old" for block in blocks):
        notes.append(LOSSES_EXPLAINED)
    entropies = {pool.name: pool.penalty_entropy for pool in pools if pool.config.penalty}
    if entropies:
        notes.append(penalty_sentence(entropies))
    return notes + list(_notes_of_runs(pools))


def _notes_of_runs(pools: Sequence[Pool]) -> Iterator[str]:
    """Each begins with the runs that it is about, unless it is about all that were trained here."""
    every = (each for pool in pools for each in zip(pool.runs, pool.results, strict=True))
    scored = {run: results for run, results in every if results}
    names = run_names([*scored])
    trained_here = all(results.config.trained_here for results in scored.values())
    for note in dict.fromkeys(note for results in scored.values() for note in results.notes):
        about = [run for run, results in scored.items() if note in results.notes]
        if trained_here and len(about) == len(scored):
            yield note
            continue
        if all(scored[run].config.tracked for run in about):
            note = _FLAGS.sub("", note)
        yield f"{', '.join(names[run] for run in about)}: {note}"


def accuracies(pools: Sequence[Pool]) -> Blocks:
    rows = []
    for pool in pools:
        name = pool.name if all(pool.results) else f"{pool.name} (failed)"
        rows.append([name, *map(pool.number, ACCURACIES.values()), fm_rise(pools[0], pool)])
    title = f"Accuracy, and ΔFM against {pools[0].name}"
    yield table(title, ["model", *ACCURACIES, "ΔFM"], rows, "fm")


def parts_of_delta_fm(pools: Sequence[Pool]) -> Blocks:
    """A model can seem to forget more only because it had learned more."""
    base, rows = pools[0], []
    for pool in pools[1:]:
        best, final = best_and_final(pool) - best_and_final(base)
        within = forgetting.delta_fm(*(p.number(lambda r: r.fm_within_step) for p in (base, pool)))
        rows.append([pool.name, fm_rise(base, pool), best, final, ceiling(base), within])
    names = ["model", "ΔFM", "Δ best", "Δ final", "ceiling", "ΔFM within step"]
    yield table("ΔFM = Δ best − Δ final accuracy", names, rows, "fm")


def forgotten_and_preserved(pools: Sequence[Pool], view: str = "mean") -> Blocks:
    """Figure 2, with the chance level and the seed control."""
    for pool in pools:
        forget, preserve, chance = pool.parts(view)
        levels = {"chance": for_json(chance.mean(dim=0))}
        if (seeds := pool.seed_control) is not None:
            n = len(pool.probing.patches)
            each = [as_parts(means, n).view(view)[0] or [None] * means.shape[1] for means in seeds]
            levels["control"] = for_json(tensor(each).mean(dim=0))
        if view == "share":
            levels["whole"] = for_json(pool.parts()[:2].sum(dim=0).mean(dim=0))
        title = f"Figure 2{' as shares' if view == 'share' else ''}: what {pool.name} forgets"
        series = {"forgotten": forget, "preserved": preserve}
        yield chart(title, series, "forgetting", [pool], unit=VIEWS[view], **levels)


def shares(pools: Sequence[Pool]) -> Blocks:
    return forgotten_and_preserved(pools, "share")


def beyond_chance(pools: Sequence[Pool]) -> Blocks:
    each = {pool.name: pool.parts("share") for pool in [*pools[1:], pools[0]]}
    series = {name: preserve - chance for name, (_, preserve, chance) in each.items()}
    yield chart("Preserved beyond chance", series, "forgetting", pools, unit=VIEWS["share"])


def ratios(pools: Sequence[Pool]) -> Blocks:
    rows = [[pool.name, ratio(pool), ratio(pool, "total")] for pool in pools]
    title = f"Forgotten ÷ preserved, summed over orders 1 to {pools[0].probing.orders}"
    yield table(title, ["model", "means per subset", "totals"], rows, "forgetting")


def low_against_others(pools: Sequence[Pool]) -> Blocks:
    """The paper's claim that low orders are forgotten most, by the rule of docs/rules.md."""
    rows: list[list[object]] = []
    for pool in pools:
        for measure, view, bands in ("amount", "mean", ["all"]), ("share", "share", BANDS):
            if pool.probing.max_order:
                rows.append([pool.name, measure, None, None, None, None, "not measured"])
                continue
            forget = pool.parts(view)[0]
            lead = seed_pools.lead_of_low_orders(forget)
            verdict = (
                seed_pools.OPEN
                if seed_pools.is_unreliable([pool], bands)
                else seed_pools.judge(lead)
            )
            means = [seed_pools.band(forget, name) for name in BANDS]
            rows.append([pool.name, measure, *means, lead, verdict])
    names = ["model", "forgotten", *BANDS, "low orders' lead", "verdict"]
    yield table("Are low orders forgotten most?", names, rows, "claims", ".3f")


def really_lost(pools: Sequence[Pool]) -> Blocks:
    """The paper's measure beside what it leaves out, for runs that have it."""
    known = [pool for pool in pools if pool.number(lambda r: r.fall).isfinite().any()]
    for pool in known:
        series = {name: pool.orders(read) for name, read in FORGOTTEN_SHARES.items()}
        title = f"The share that {pool.name} forgets, with and without new classes competing"
        yield chart(title, series, "among_old", [pool], unit=VIEWS["share"])
    if known:
        rows = [[pool.name, *map(pool.number, LOSSES.values())] for pool in pools]
        measured = measured_interactions(pools[0].probing)
        title = f"What was lost, and what was outvoted, of {measured}"
        yield table(title, ["model", *LOSSES], rows, "among_old")


def less_forgetting(pools: Sequence[Pool], view: str = "mean") -> Blocks:
    """Figures 3, 4 and 6."""
    base, *others = pools
    series = {pool.name: less_forgotten(base, pool, view) for pool in others}
    quantity = "Eq. 6 as shares" if view == "share" else "ΔI_forget (Eq. 6)"
    title = f"{quantity}; above 0 forgets less than {base.name}"
    yield chart(title, series, "delta_forget", pools, unit=VIEWS[view])


def smaller_share_forgotten(pools: Sequence[Pool]) -> Blocks:
    """Models start from different strengths, which the shares allow for."""
    return less_forgetting(pools, "share")


def more_learning(pools: Sequence[Pool]) -> Blocks:
    """Figure 7."""
    base, *others = pools
    series = {pool.name: more_learned(base, pool) for pool in others}
    title = f"ΔI_learn (Eq. 22); above 0 learns more than {base.name}"
    yield chart(title, series, "delta_learn", pools)


def strengths(pools: Sequence[Pool]) -> Blocks:
    """Figure 5. The baseline comes last, so that the others keep the colours of Eq. 6's charts."""
    if pools[0].probing.probes:
        series = {pool.name: pool.strength for pool in [*pools[1:], pools[0]]}
        yield chart("Strength of each order", series, "strength", pools)


def sparsity(pools: Sequence[Pool]) -> Blocks:
    """Figure 8."""
    curves = {
        pool.name: torch.stack([readings.sparsity(s, r.probe_counts)[0] for s, r in pool.probes])
        for pool in pools
        if pool.probes
    }
    if curves:
        yield chart("|I(S)| by rank", curves, "sparsity", [], unit="mean over probes", axis="rank")
    count = 2 ** len(pools[0].probing.patches) - 1
    rows = [
        [p.name, p.number(lambda r: r.salient), count, p.number(lambda r: r.matching_error)]
        for p in pools
    ]
    names = ["model", "salient", "of", "matching error"]
    yield table("Salient interactions, at 5% of an image's strongest", names, rows, "sparsity")


def fm_rise(base: Pool, pool: Pool) -> Tensor:
    """ΔFM. -> [seeds]."""
    return forgetting.delta_fm(base.number(lambda r: r.fm), pool.number(lambda r: r.fm))


def ceiling(base: Pool) -> Tensor:
    return forgetting.delta_fm_ceiling(base.number(lambda r: r.fm))


def best_and_final(pool: Pool) -> Tensor:
    """The two terms of FM. -> [2, seeds]."""
    matrices = [tensor(r.accuracy if r else [[None]]) for r in pool.results]
    return torch.stack([forgetting.best_and_final(matrix) for matrix in matrices], dim=1)


def ratio(pool: Pool, view: str = "mean") -> Tensor:
    """Forgotten ÷ preserved. Summing the means per subset, as claim 2 does, favours low orders."""
    forget, preserve, _ = pool.parts(view)
    return forget.sum(dim=1) / preserve.sum(dim=1)


def less_forgotten(base: Pool, pool: Pool, view: str = "mean") -> Tensor:
    """Eq. 6. -> [seeds, orders]."""
    return forgetting.delta_forget(base.parts(view)[0], pool.parts(view)[0])


def more_learned(base: Pool, pool: Pool) -> Tensor:
    """Eq. 22. -> [seeds, orders]."""
    return forgetting.delta_learn(*(each.orders(lambda r: r.learned) for each in (base, pool)))
