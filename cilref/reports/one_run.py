"""The tables and charts of one run, for the command line and the terminal UI."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import comb, floor
from typing import Any

from cilref.config import TOOK_HOLD, InputError, Probing
from cilref.reports.blocks import ACCURACIES, Chart, Report, Table
from cilref.runs.naming import model_name, title
from cilref.runs.results import VIEWS, Pair, Parts, Results, Values
from cilref.runs.store import Run
from cilref.splits import step_classes

Controls = dict[tuple[int, int] | None, Parts]  # by step pair; None is all of them
ROUNDING_LIMIT = 0.1  # of an order's strength
NEAR_ZERO = 0.1  # an accuracy on old classes that counts as a collapse

FORGOTTEN_SHARES: dict[str, Callable[[Results | Pair], Values | None]] = {
    "all classes (Eq. 5)": lambda r: r.forget_share,
    "old classes only": lambda r: _shares(r.forget_among_old, r.preserve_among_old),
}
LOSSES: dict[str, Callable[[Results], float | None]] = {
    "forgotten share": lambda r: _share_of_all(r.forget, r.preserve, r.probing),
    "among old classes": lambda r: _share_of_all(
        r.forget_among_old, r.preserve_among_old, r.probing
    ),
    "fall in log-odds": lambda r: r.fall,
    "fall of I(∅)": lambda r: r.fall_of_empty,
}
LOSSES_EXPLAINED = (
    "The paper's measure lets new classes compete, so it also counts what was only outvoted. Among "
    "the old classes alone, it counts what was lost. I(∅) is the output with every patch masked, "
    "and Eq. 5 leaves its fall out."
)
_VIEW_TITLES = {
    "share": "Figure 2 as shares",
    "mean": "Figure 2: mean per subset",
    "total": "Figure 2 as totals",
}


def forgetting_chart(
    results: Results, controls: Controls, pair: tuple[int, int] | None = None, view: str = "share"
) -> Chart:
    """Of one pair of steps, or of all."""
    parts = results.later_pairs[pair] if pair else results
    forget, preserve, chance = parts.view(view)
    return Chart(
        f"{_VIEW_TITLES[view]}, {_steps(pair)}",
        {"forgotten": forget, "preserved": preserve},
        "forgetting",
        VIEWS[view],
        control=controls.get(pair, Parts()).view(view)[0],
        chance=chance,
        whole=parts.whole if view == "share" else None,
        **order_marks([results]),
    )


def among_old_chart(results: Results, pair: tuple[int, int] | None = None) -> Chart | None:
    """The forgotten share of each order, with and without the new classes competing."""
    parts = results.later_pairs[pair] if pair else results
    series = {name: read(parts) for name, read in FORGOTTEN_SHARES.items()}
    heading, marks = f"Lost or only outvoted, {_steps(pair)}", order_marks([results])
    chart = Chart(heading, series, "among_old", VIEWS["share"], **marks)
    return chart if parts.forget_among_old else None


def strength_chart(results: Results) -> Chart:
    heading, series = "Figure 5: strength of each order", {"strength": results.strength}
    return Chart(heading, series, "strength", **order_marks([results]))


def order_marks(runs: Sequence[Results]) -> dict[str, Any]:
    """A chart's `rounded` and `unmeasured` orders: those that are so in any of these runs."""
    errors = [(m, error or 0) for r in runs for m, error in enumerate(r.rounding or [], 1)]
    left_out = [range(r.probing.orders + 1, len(r.probing.patches) + 1) for r in runs]
    return {
        "rounded": sorted({m for m, error in errors if error > ROUNDING_LIMIT}),
        "unmeasured": list(max(left_out, key=len, default=[])),
    }


def with_chance(run: Run, results: Results) -> Results:
    """A folder that has no chance level gets it from its outputs. Only that case imports torch."""
    if results.chance or not results.forget:
        return results
    from cilref.measuring import readings

    return readings.with_chance(run, results)


def seed_controls(run: Run, results: Results) -> Controls:
    """From a run beside it that differs only in seed, if any. Only that case imports torch."""
    if not results.later_pairs or not (sibling := _other_seed(run, results)):
        return {}
    from cilref.measuring import seeds
    from cilref.measuring.probes import Probes, as_parts

    own, other = (Probes.of(each, results.probing) for each in (run, sibling))
    try:
        means = seeds.seed_controls(own, other, results)
    except InputError:  # a copy without its probes
        return {}
    return {pair: as_parts(mean, own.n) for pair, mean in means.items()}


def _other_seed(run: Run, results: Results) -> Run | None:
    """The first finished one that is measured in the same way."""
    identity = run.saved().identity("seed")
    for file in sorted(run.folder.absolute().parent.glob("*/config.json")):
        with suppress(InputError, OSError):  # not a run's
            saved = (other := Run(file.parent)).saved()
            alike = saved.identity("seed") == identity and saved.config.seed != results.config.seed
            if alike and (found := other.scored()).finished and found.probing == results.probing:
                return other
    return None


def run_report(run: Run) -> Report:
    results = with_chance(run, run.scored())
    config, controls = results.config, seed_controls(run, results)
    blocks: list[Table | Chart] = []
    if len(config.steps) <= 12:  # or else it is too wide for a terminal
        rows = [[f"step {k}", *row] for k, row in enumerate(results.accuracy, 1)]
        names = ["classes", *(f"f{t}" for t in range(1, len(rows) + 1))]
        blocks.append(Table("Accuracy on each step's classes, by network", names, rows, "fm"))
    scores = [model_name(config), *(read(results) for read in ACCURACIES.values())]
    blocks.append(Table("Accuracy and FM", ["model", *ACCURACIES], [scores], "fm"))
    if results.pairs:
        blocks.append(forgetting_chart(results, controls))
    notes = []
    for t, names in enumerate(classes_by_step(results), 1):
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        notes.append(f"Step {t}: {', '.join(names[:10])}{more}")
    notes += filter(None, [outcome(results), among_old_sentence(results), fall_sentence(results)])
    if config.penalty:
        notes.append(penalty_sentence({model_name(config): results.penalty_entropy}))
    notes += [*results.notes, *seed_note(results, controls)]
    return Report("run", title(config), results.data, results.scale, blocks, notes)


def outcome(results: Results) -> str:
    """What a finished run showed, in a line."""
    if results.steps_done < 2:
        return ""
    first, last = (results.accuracy[0][t] or 0 for t in (0, results.steps_done - 1))
    said = f"Accuracy on step 1's classes went from {first:.2f} to {last:.2f}"
    old = [row[results.steps_done - 1] or 0 for row in results.accuracy[: results.steps_done - 1]]
    collapsed = results.learner == "finetune" and max(old) < NEAR_ZERO <= first
    said += ": the expected collapse." if collapsed else "."
    kept, chance = (values and values[0] for values in results.view("share")[1:])
    if kept and chance:
        said += f" Order 1 kept {kept:.0%} of its strength; chance keeps {chance:.0%}."
    return said


def penalty_sentence(entropies: Mapping[str, float | None]) -> str:
    """Whether the penalties of these models took hold, given the `penalty_entropy` of each."""
    if not entropies:
        return ""
    known = {name: share for name, share in entropies.items() if share is not None}
    if len(known) < len(entropies):
        unknown = ", ".join(name for name in entropies if name not in known)
        return f"Whether the penalty took hold was not measured for {unknown}."
    weakest = min(known, key=known.__getitem__)
    share = f"{share_of_maximum(known[weakest])} of its maximum"
    missed = [name for name in known if known[name] < TOOK_HOLD]
    if missed:
        said = f"The penalty did not take hold in {', '.join(missed)}"
        return f"{said}: on test images Eq. 9 reaches only {share}, and we require {TOOK_HOLD}."
    if len(known) == 1:
        return f"The penalty took hold: on test images Eq. 9 reaches {share}."
    return f"The penalties took hold: on test images Eq. 9 reaches at least {share}."


def share_of_maximum(entropy: float) -> str:
    """Rounded down, so that a penalty that missed the limit never seems to have reached it."""
    return f"{floor(round(100 * entropy, 6)) / 100:.2f}"


def among_old_sentence(results: Results, pair: tuple[int, int] | None = None) -> str:
    parts = results.later_pairs[pair] if pair else results
    probing = results.probing
    overall = _share_of_all(parts.forget, parts.preserve, probing)
    among_old = _share_of_all(parts.forget_among_old, parts.preserve_among_old, probing)
    if overall is None or among_old is None:
        return ""
    return (
        f"{overall:.0%} of the strength of {measured_interactions(probing)} is forgotten, and "
        f"{among_old:.0%} when the new classes may not compete with the old."
    )


def measured_interactions(probing: Probing) -> str:
    if probing.max_order:
        return f"the interactions up to order {probing.max_order}"
    return "all interactions"


def fall_sentence(results: Results, pair: tuple[int, int] | None = None) -> str:
    parts = results.later_pairs[pair] if pair else results
    if parts.fall is None or parts.fall_of_empty is None:
        return ""
    whole, empty = (
        f"{'rose' if fall < 0 else 'fell'} by {abs(fall):.2f}"
        for fall in (parts.fall, parts.fall_of_empty)
    )
    return f"The log-odds {whole}. I(∅), which Eq. 5 leaves out, {empty}."


def seed_note(results: Results, controls: Controls) -> list[str]:
    """One line, for the terminal UI's sake."""
    if controls:
        return ["One seed. ◆ shows what an independently trained network shares."]
    if not results.later_pairs or not results.config.trained_here:
        return []
    return ["One seed. A run of another --seed, in a folder beside it, adds a seed control."]


def classes_by_step(results: Results) -> list[list[str]]:
    return [results.classes[new.start : new.stop] for new in step_classes(results.steps)]


def _steps(pair: tuple[int, int] | None) -> str:
    return f"step {pair[0]} → {pair[1]}" if pair else "all steps"


def _shares(forget: Values | None, preserve: Values | None) -> Values | None:
    pairs = zip(forget or (), preserve or (), strict=True)
    return [_share(lost or 0, kept or 0) for lost, kept in pairs] or None


def _share_of_all(forget: Values | None, preserve: Values | None, probing: Probing) -> float | None:
    """The forgotten share of the summed strength, in which every subset counts once."""

    def total(means: Values | None) -> float:
        n = len(probing.patches)
        return sum(comb(n, m) * (mean or 0) for m, mean in enumerate(means or (), 1))

    return _share(total(forget), total(preserve))


def _share(lost: float, kept: float) -> float | None:
    return lost / (lost + kept) if lost + kept else None
