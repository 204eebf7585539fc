"""The summary of one run, for the command line and the terminal UI.

Nothing here needs torch, unless saved outputs must be read: for a seed control, or a chance level.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from math import floor

from cilref.config import TOOK_HOLD, InputError
from cilref.reports import causes, charts
from cilref.reports.blocks import Chart, Report, Table, listed
from cilref.reports.pool import Pool, rounded_orders
from cilref.reports.terminal import fm_sentence
from cilref.runs.naming import model_name, title
from cilref.runs.results import Intervals, PartsByOrder, Results
from cilref.runs.store import Run
from cilref.splits import step_classes

Steps = tuple[int, int] | None  # a pair of steps, or None for all of them
Controls = dict[Steps, PartsByOrder]
NEAR_ZERO = 0.1  # an accuracy on old classes that counts as a collapse
_WIDEST_MATRIX = 10  # steps that fit in 80 columns


def run_report(run: Run) -> Report:
    results = with_chance(run, run.scored())
    config = results.config
    controls = seed_controls(run, results)
    blocks: list[Table | Chart] = [causes.table(results.causes)] if results.causes else []
    blocks.append(_accuracies(results))
    if results.later_pairs:
        blocks.append(forgetting_chart(results, controls))
    notes = [kept_sentence(results), fall_sentence(results), _fm_and_accuracy(results)]
    if results.causes and not results.causes.refitted:
        notes.append(causes.NOT_REFITTED)
    if config.penalty:
        notes.append(penalty_sentence({model_name(config): results.penalty_entropy}))
    notes += [*results.notes, *seed_note(results, controls), *_classes(results)]
    report = Report("run", title(config), results.data, results.scale, blocks)
    return replace(report, finding=outcome(results), notes=[note for note in notes if note])


def _accuracies(results: Results) -> Table:
    matrix = results.accuracy
    if len(matrix) <= _WIDEST_MATRIX:
        rows = [[f"step {k}", *row] for k, row in enumerate(matrix, 1)]
        names = ["classes", *(f"f{t}" for t in range(1, len(matrix) + 1))]
        return Table("Accuracy on each step's classes, by network", names, rows, "fm")
    last = results.steps_done - 1
    rows = [[f"step {k + 1}", row[k], row[last]] for k, row in enumerate(matrix)]
    return Table("Accuracy on each step's classes", ["classes", "when learned", "now"], rows, "fm")


def _fm_and_accuracy(results: Results) -> str:
    """A model that learns less seems to forget less, so FM never stands alone."""
    if results.just_learned is None or results.last_accuracy is None:
        return fm_sentence(results)
    levels = (
        f"Accuracy was {results.just_learned:.2f} on classes just learned, and is "
        f"{results.last_accuracy:.2f} on all classes at the end."
    )
    return f"{fm_sentence(results)} {levels}".strip()


def _classes(results: Results) -> list[str]:
    lines = []
    for t, names in enumerate(classes_by_step(results), 1):
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        lines.append(f"Step {t}: {', '.join(names[:10])}{more}")
    return lines


def classes_by_step(results: Results) -> list[list[str]]:
    return [results.classes[new.start : new.stop] for new in step_classes(results.steps)]


def forgetting_chart(
    results: Results, controls: Controls, pair: Steps = None, view: str = "share"
) -> Chart:
    """Figure 2, of one pair of steps or of all."""
    control, _, _ = controls.get(pair, PartsByOrder()).view(view)
    chart = charts.forgetting(Pool.of_one(_between(results, pair)), view, control)
    heading = f"{charts.FIGURE_2[view]}, {_name_of(pair)}, on {results.probing.variables_name}"
    return replace(chart, title=heading)


def _between(results: Results, pair: Steps) -> Results:
    """With the values of this pair of steps in place of the means over all pairs."""
    if pair is None:
        return results
    own = vars(results.later_pairs[pair])
    names = [each.name for each in fields(PartsByOrder) + fields(Intervals)]
    return replace(results, **{name: own[name] for name in names})


def _name_of(pair: Steps) -> str:
    return f"step {pair[0]} → {pair[1]}" if pair else "all steps"


def outcome(results: Results) -> str:
    """What a run showed: how far its accuracy fell, and mainly why."""
    said = causes.sentence(results.causes)
    if said and results.learner == "finetune" and _has_collapsed(results):
        said += " This is the expected collapse of finetuning."
    missed = _steps_not_learned(results)
    if said and missed:
        said += (
            f" But it did no better than guessing on the new classes of step {', '.join(missed)}, "
            "and a network that learns little has little to forget."
        )
    return said


def _steps_not_learned(results: Results) -> list[str]:
    missed = []
    for k in range(results.steps_done):
        chance = 1 / sum(results.steps[: k + 1])
        if (results.accuracy[k][k] or 0) <= chance:
            missed.append(str(k + 1))
    return missed


def _has_collapsed(results: Results) -> bool:
    last = results.steps_done - 1
    old = [row[last] or 0 for row in results.accuracy[:last]]
    return max(old) < NEAR_ZERO <= (results.accuracy[0][0] or 0)


def kept_sentence(results: Results, pair: Steps = None) -> str:
    """What order 1 kept. It is called more or less than chance only if its interval says so."""
    own = _between(results, pair)
    kept = own.preserve_share[0] if own.preserve_share else None
    chance = own.chance_share[0] if own.chance_share else None
    if kept is None or chance is None:
        return ""
    said = f"Order 1 kept {kept:.0%} of its strength"
    beyond = own.beyond_chance_interval[0] if own.beyond_chance_interval else None
    low, high = beyond or (None, None)
    if low is None or high is None or 1 in rounded_orders([Pool.of_one(own)]):
        return f"{said}. Chance keeps {chance:.0%}, and this run cannot tell whether they differ."
    if low > 0:
        return f"{said}, which is more than the {chance:.0%} that chance keeps."
    if high < 0:
        return f"{said}, which is less than the {chance:.0%} that chance keeps."
    return f"{said}, which these probes cannot tell from the {chance:.0%} that chance keeps."


def fall_sentence(results: Results, pair: Steps = None) -> str:
    parts = results.later_pairs[pair] if pair else results
    if parts.fall is None or parts.fall_of_empty is None:
        return ""
    return (
        f"The probes' log-odds {_change(parts.fall)}. I(∅), their value with every variable "
        f"masked, {_change(parts.fall_of_empty)}, and belongs to no order."
    )


def _change(fall: float) -> str:
    return f"{'rose' if fall < 0 else 'fell'} by {abs(fall):.2f}"


def penalty_sentence(entropies: Mapping[str, float | None]) -> str:
    """Whether the penalties of these models took hold, given the `penalty_entropy` of each."""
    if not entropies:
        return ""
    known = {name: share for name, share in entropies.items() if share is not None}
    if len(known) < len(entropies):
        unknown = ", ".join(name for name in entropies if name not in known)
        return f"Whether the penalty took hold was not measured for {unknown}."
    share = f"{share_of_maximum(min(known.values()))} of its maximum"
    missed = [name for name in known if known[name] < TOOK_HOLD]
    if missed:
        where = listed(missed) if len(missed) < 3 else f"{len(missed)} of the {len(known)} models"
        little = "only" if len(missed) == 1 else "as little as"
        return (
            f"The penalty did not take hold in {where}: on test images Eq. 9 reaches {little} "
            f"{share}, and we require {TOOK_HOLD}."
        )
    if len(known) == 1:
        return f"The penalty took hold: on test images Eq. 9 reaches {share}."
    return f"The penalties took hold: on test images Eq. 9 reaches at least {share}."


def share_of_maximum(entropy: float) -> str:
    """Rounded down, so that a penalty that missed the limit never seems to have reached it."""
    return f"{floor(round(100 * entropy, 6)) / 100:.2f}"


def seed_note(results: Results, controls: Controls) -> list[str]:
    """One line, for the terminal UI's sake."""
    if controls:
        return ["One seed. ◆ shows what an independently trained network shares."]
    if not results.later_pairs or not results.config.trained_here:
        return []
    return ["One seed. A run of another --seed, in a folder beside it, adds a seed control."]


def with_chance(run: Run, results: Results) -> Results:
    """A folder that lacks chance or intervals gets them from its outputs, which imports torch."""
    if not results.is_incomplete:
        return results
    from cilref.measuring import readings

    return readings.completed(run, results)


def seed_controls(run: Run, results: Results) -> Controls:
    """From a run beside it that differs only in seed, if any. Only that case imports torch."""
    if not results.later_pairs or not (sibling := _other_seed(run, results)):
        return {}
    from cilref.measuring import seeds
    from cilref.measuring.means import as_parts
    from cilref.runs.outputs import SavedOutputs

    own, other = (SavedOutputs.of(each, results.probing) for each in (run, sibling))
    try:
        means = seeds.seed_controls(own, other, results)
    except InputError:  # a copy without its probes
        return {}
    return {pair: as_parts(mean, own.n) for pair, mean in means.items()}


def _other_seed(run: Run, results: Results) -> Run | None:
    """The first finished one that is measured in the same way."""
    identity = run.saved().identity("seed")
    for file in sorted(run.folder.absolute().parent.glob("*/config.json")):
        other = Run(file.parent)
        with suppress(InputError, OSError):  # not a run's
            saved = other.saved()
            if saved.identity("seed") != identity or saved.config.seed == results.config.seed:
                continue
            found = other.scored()
            if found.finished and found.probing == results.probing:
                return other
    return None
