"""`compare`: a conclusion, one table and one figure for any runs, and the paper's own figures."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cilref.config import InputError
from cilref.reports import causes, charts, notebook, pool_charts, saving, seed_pools
from cilref.reports.bands import orders_in
from cilref.reports.blocks import ACCURACIES, SEED_CONTROL, Chart, Report, Table, listed, run_label
from cilref.reports.estimates import FAILS, HOLDS, OPEN, judge, table
from cilref.reports.likeness import run_names
from cilref.reports.one_run import penalty_sentence
from cilref.reports.pool import Pool
from cilref.runs.store import Run
from cilref.splits import split_name

_FLAGS = re.compile(r" \(--[^)]*\)")  # a stored note may name flags, and a tracker has none
_TERMS = (
    "FM is how far accuracy on old classes fell from its best. The causes split its fall since "
    "those classes were learned."
)


class Comparison(Report):
    """It shows its conclusion, its table and its figure, in a notebook and when it is printed."""

    def __repr__(self) -> str:
        return notebook.as_text(self)

    def _repr_html_(self) -> str:
        return notebook.as_html(self)


def compare(
    runs: Iterable[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    sd: bool = False,
) -> Comparison:
    """Compare the runs in these folders with the first. Given `out`, save the report there.

    `sd` shows the standard deviation over the seeds in place of the 95% interval.
    """
    folders = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if not folders:
        raise InputError("there are no runs to compare: give a list of run folders")
    report = comparison([Run(Path(folder).expanduser().resolve()) for folder in folders])
    if sd:
        report = report.with_sd()
    if out is not None:
        saving.save(report, Path(out).expanduser())
    return report


def comparison(runs: Sequence[Run]) -> Comparison:
    pools, notes = seed_pools.pooled(runs)
    base = pools[0]
    scored = [results for pool in pools for results in pool.scored]
    is_measured = all(results.later_pairs for results in scored)
    printed: list[Table | Chart] = [_summary(pools, is_measured)]
    if is_measured:
        printed.append(charts.forgotten_shares(pools))
    notes.append(_TERMS)
    if any(not each.refitted for pool in pools for each in pool.causes):
        notes.append(causes.NOT_REFITTED)
    return Comparison(
        name="compare",
        title=_title(pools),
        data=scored[0].data,
        scale=" and ".join(sorted({results.scale for results in scored})),
        finding=_conclusion(pools),
        blocks=[*printed, *_of_the_paper(pools, is_measured)],
        notes=notes + closing_notes(printed, pools),
        seeds=[results.config.seed for results in base.scored],
        settings=f"{len(base.config.classes)} classes, {split_name(base.config.steps)}",
        runs=[run_label(r.folder, r.saved().config, p.probing) for p in pools for r in p.runs],
        printed=len(printed),
    )


def _title(pools: Sequence[Pool]) -> str:
    title = f"Compared with {pools[0].name}" if len(pools) > 1 else pools[0].name
    done = pools[0].scored[0].steps_done
    has_ended = all(len(results.steps) == done for pool in pools for results in pool.scored)
    return title if has_ended else f"{title}, after step {done}"


def _summary(pools: Sequence[Pool], is_measured: bool) -> Table:
    """A row for each model. One that learns less has less to lose, so FM never stands alone."""
    columns: dict[str, list[np.ndarray | None]] = {
        "new classes when learned": [pool.number(ACCURACIES["just learned"]) for pool in pools],
        "all classes at the end": [pool.number(ACCURACIES["last"]) for pool in pools],
        "fall (FM)": [pool.number(ACCURACIES["FM"]) for pool in pools],
    }
    amounts = [causes.amounts(pool.causes) if pool.causes else {} for pool in pools]
    for cause in dict.fromkeys(cause for each in amounts for cause in each):
        columns[cause] = [each.get(cause) for each in amounts]
    title = "Accuracy, its fall, and the causes of the fall"
    if is_measured:
        low = _low_orders(pools[0])
        name = f"forgotten share, orders 1–{low}" if low > 1 else "forgotten share, order 1"
        columns[name] = [pool.parts("share")[0][:, :low].mean(axis=1) for pool in pools]
    rows = [[pool.name, *cells] for pool, *cells in zip(pools, *columns.values(), strict=True)]
    return replace(table(title, ["model", *columns], rows, "fm"), name="summary")


def _low_orders(pool: Pool) -> int:
    """The highest of the low orders that is measured. Order 1 always counts."""
    low = orders_in("low", len(pool.probing.patches))
    return min(max(low, default=1), pool.probing.orders)


def _of_the_paper(pools: Sequence[Pool], is_measured: bool) -> Iterator[Table | Chart]:
    """What is only saved. As in the paper, Figure 2 is the baseline's."""
    scored = [results for pool in pools for results in pool.scored]
    has_others = len(pools) > 1
    sections = {"accuracy-and-fm": pool_charts.accuracies(pools)}
    if has_others:
        sections["parts-of-delta-fm"] = pool_charts.parts_of_delta_fm(pools)
    if is_measured:
        sections["figure-2-forgotten-and-preserved"] = pool_charts.forgotten_and_preserved(
            pools[:1]
        )
    if is_measured and has_others:
        sections["figure-4-less-forgotten"] = pool_charts.less_forgetting(pools)
    if all(results.strength for results in scored):
        sections["figure-5-strength"] = pool_charts.strengths(pools)
    if has_others and all(results.learned for results in scored):
        sections["figure-7-more-learned"] = pool_charts.more_learning(pools)
    for name, blocks in sections.items():
        yield from (replace(block, name=name) for block in blocks)


def _conclusion(pools: Sequence[Pool]) -> str:
    """Why the first model's accuracy fell, why the others' did, and whether theirs fell less."""
    base, *others = pools
    if base.scored[0].steps_done < 2:
        return "These runs have learned only one step, so nothing can be forgotten yet."
    said = []
    if base.causes:
        happened = causes.what_happened(base.causes)
        said.append(f"With {base.name}, accuracy on the old classes {happened}.")
    said += _causes_of_others(others)
    if len(others) == 1:
        said += _widest_gap(base, others[0])
    said += _who_forgets_less(base, others)
    return " ".join(said)


def _causes_of_others(pools: Sequence[Pool]) -> Iterator[str]:
    """A single one is told in full. Several that have the same main cause share a sentence."""
    if len(pools) == 1 and pools[0].causes:
        yield f"With {pools[0].name}, it {causes.what_happened(pools[0].causes)}."
        return
    groups: dict[tuple[str, ...], list[str]] = {}
    for pool in pools:
        if pool.causes:
            main = causes.main_causes(pool.causes)
            groups.setdefault(tuple(main if len(main) < 2 else sorted(main)), []).append(pool.name)
    for shared, names in groups.items():
        yield f"With {listed(names)}, {causes.in_short(shared)}."


def _widest_gap(base: Pool, other: Pool) -> Iterator[str]:
    """Two models can have the same main cause, and differ in another."""
    if not (base.causes and other.causes):
        return
    first = causes.amounts(base.causes)
    second = causes.amounts(other.causes)
    if first.keys() != second.keys():
        return
    cause = max(first, key=lambda name: abs(first[name].mean() - second[name].mean()))
    one, two = first[cause].mean(), second[cause].mean()
    if abs(one - two) >= causes.NEGLIGIBLE:
        yield f"The widest gap in these runs is “{cause}”: {one:z.2f} against {two:z.2f}."


def _who_forgets_less(base: Pool, others: Sequence[Pool]) -> Iterator[str]:
    """Only an interval over paired seeds can say so."""
    if base.only:
        return
    groups: dict[str, list[str]] = {HOLDS: [], FAILS: [], OPEN: []}
    for pool in others:
        rise = pool_charts.fm_rise(base, pool)
        groups[judge(-rise) if rise.any() else OPEN].append(pool.name)
    if groups[HOLDS]:
        yield f"Accuracy falls less with {listed(groups[HOLDS])} than with {base.name}."
    if groups[FAILS]:
        yield f"Accuracy falls more with {listed(groups[FAILS])} than with {base.name}."
    if groups[OPEN]:
        unsure = listed(groups[OPEN], "or")
        yield f"These seeds cannot tell whether it falls less with {unsure} than with {base.name}."


def closing_notes(blocks: Sequence[Table | Chart], pools: Sequence[Pool]) -> list[str]:
    """What these blocks need to have explained, and then what the runs themselves noted."""
    notes = []
    if any(isinstance(block, Chart) and block.control for block in blocks):
        notes.append(SEED_CONTROL)
    entropies = {pool.name: pool.penalty_entropy for pool in pools if pool.config.penalty}
    if entropies:
        notes.append(penalty_sentence(entropies))
    return notes + list(_notes_of_runs(pools))


def _notes_of_runs(pools: Sequence[Pool]) -> Iterator[str]:
    """Each begins with the runs that it is about, unless it is about all that were trained here."""
    every = (each for pool in pools for each in zip(pool.runs, pool.results, strict=True))
    scored = {run: results for run, results in every if results}
    trained_here = all(results.config.trained_here for results in scored.values())
    for note in dict.fromkeys(note for results in scored.values() for note in results.notes):
        about = [run for run, results in scored.items() if note in results.notes]
        if trained_here and len(about) == len(scored):
            yield note
            continue
        if all(scored[run].config.tracked for run in about):
            note = _FLAGS.sub("", note)
        yield f"{', '.join(_names_of(about, pools))}: {note}"


def _names_of(runs: Sequence[Run], pools: Sequence[Pool]) -> Iterator[str]:
    """A model's name stands for all its seeds."""
    names = run_names([run for pool in pools for run in pool.runs])
    for pool in pools:
        own = [run for run in pool.runs if run in runs]
        if len(own) == len(pool.runs) > 1:
            yield pool.name
        else:
            yield from (names[run] for run in own)
