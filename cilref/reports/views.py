"""The tables and charts of one run, for the command line and the terminal UI."""

from contextlib import suppress
from dataclasses import replace

from cilref.config import InputError
from cilref.reports.report import ACCURACIES, Chart, Report, Table, past_rounding_floor
from cilref.runs.naming import model_name, title
from cilref.runs.results import VIEWS, Parts, Results
from cilref.runs.store import Run
from cilref.splits import step_classes

Controls = dict[tuple[int, int] | None, Parts]  # by step pair; None is all of them


def forgetting_chart(
    results: Results, controls: Controls, pair: tuple[int, int] | None = None, view: str = "share"
) -> Chart:
    """Of one pair of steps, or of all."""
    parts = results.later_pairs[pair] if pair else results
    forget, preserve, chance = parts.view(view)
    heading = f"Eq. 4: step {pair[0]} → {pair[1]}" if pair else "Eq. 5: all step pairs"
    return Chart(
        heading,
        {"forgotten": forget, "preserved": preserve},
        "forgetting",
        VIEWS[view],
        control=controls.get(pair, Parts()).view(view)[0],
        chance=chance,
        rounded=past_rounding_floor([results]),
        whole=parts.whole if view == "share" else None,
    )


def with_chance(run: Run, results: Results) -> Results:
    """A folder that has no chance level gets it from its outputs. Only that case imports torch."""
    if results.chance or not results.forget:
        return results
    from cilref.runs import readings

    return readings.with_chance(run, results)


def seed_controls(run: Run, results: Results) -> Controls:
    """From a run beside it that differs only in seed, if any. Only that case imports torch."""
    if not results.later_pairs or not (sibling := _other_seed(run, results)):
        return {}
    from cilref.runs import noise
    from cilref.runs.probes import Probes, as_parts

    own, other = (Probes.of(each, results.probing) for each in (run, sibling))
    try:
        means = noise.seed_controls(own, other, results)
    except InputError:  # a copy without its probes
        return {}
    return {pair: as_parts(mean) for pair, mean in means.items()}


def _other_seed(run: Run, results: Results) -> Run | None:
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


def seed_note(results: Results, controls: Controls) -> list[str]:
    """One line, for the terminal UI's sake."""
    if controls:
        return ["One seed. ◆ is Eq. 4 between two seeds: a reference, not to be subtracted."]
    if not results.later_pairs or not results.config.trained_here:
        return []
    return ["One seed. A run of another --seed, in a folder beside it, adds a seed control."]


def _accuracy_table(results: Results) -> Table:
    rows = [[f"step {k}", *row] for k, row in enumerate(results.accuracy, 1)]
    names = [f"f{t}" for t in range(1, len(rows) + 1)]
    heading = "Accuracy on each step's classes, under each network"
    return Table(heading, ["classes", *names], rows, "fm")


def run_report(run: Run) -> Report:
    results = with_chance(run, run.scored())
    config, controls = results.config, seed_controls(run, results)
    scores = [model_name(config), *(read(results) for read in ACCURACIES.values())]
    blocks: list[Table | Chart] = [Table("Accuracy and FM", ["model", *ACCURACIES], [scores], "fm")]
    if len(config.steps) <= 12:  # or else it is too wide for a terminal
        blocks.insert(0, _accuracy_table(results))
    if results.pairs:
        blocks.append(forgetting_chart(results, controls))
    notes = []
    for t, names in enumerate(classes_by_step(results), 1):
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        notes.append(f"Step {t}: {', '.join(names[:10])}{more}")
    notes += filter(None, [outcome(results), *results.notes, *seed_note(results, controls)])
    return Report("run", title(config), results.data, results.scale, blocks, notes)


def outcome(results: Results) -> str:
    """What a finished run showed, in a line."""
    if results.steps_done < 2:
        return ""
    first, last = (results.accuracy[0][t] or 0 for t in (0, results.steps_done - 1))
    said = f"Accuracy on step 1's classes went from {first:.2f} to {last:.2f}."
    kept, chance = (values and values[0] for values in results.view("share")[1:])
    if kept and chance:
        said += f" Order 1 kept {kept:.0%} of its strength, where chance keeps {chance:.0%}."
    return said


def classes_by_step(results: Results) -> list[list[str]]:
    return [results.classes[new.start : new.stop] for new in step_classes(results.steps)]
