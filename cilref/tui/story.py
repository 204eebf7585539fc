"""What the run screen tells: each of its charts, with a sentence about that very chart."""

from typing import NamedTuple

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from cilref.reports import causes, colours, one_run
from cilref.reports.blocks import Chart, at, printable
from cilref.reports.terminal import Bars, Matrix, fm_sentence
from cilref.runs.naming import model_name
from cilref.runs.results import VIEWS, Results
from cilref.tui import variables
from cilref.tui.following import State
from cilref.tui.topics import LEARNER_LINES

_ORDER = "An interaction of order m is an effect that needs m patches of an image together."
_LOW_ORDERS = [
    "order 1: what one patch adds by itself",
    "order 2: what two patches add only together",
    "order 3: what three patches add only together",
]
_FEW_STEPS = 5  # with more, the orders stand side by side, under short names
_BEFORE_STEP_2 = (
    "The network learns a few classes at each step. From step 2 on, you will see here what that "
    "costs the earlier ones."
)
_HEAD = "A step adds classes. The head is the last layer, from features to a class."
_READING = (
    "Probes are the test images measured. Chance is what random signs would keep. Any of the three "
    "causes changes interactions, so even frozen features seem to forget."
)


class Part(NamedTuple):
    title: str
    content: list[RenderableType]


def parts(state: State) -> dict[str, Part]:
    """By the id of the panel that shows each."""
    told = {"causes": _causes(state), "accuracy": _accuracy(state), "notes": _notes(state)}
    results = state.results
    if results and results.later_pairs:
        told["fading"] = _fading(results)
        told["shares"] = _shares(results, state.controls)
        told["amounts"] = _amounts(results, state.controls)
        return told
    why_not = "None is measured, since that takes two steps and probes."
    if state.is_live:
        why_not = "Bars appear once a second step is measured."
    waiting = Part("Interactions", [Text(f"{_ORDER} {why_not}")])
    return told | dict.fromkeys(["fading", "shares", "amounts"], waiting)


def _causes(state: State) -> Part:
    results = state.results
    content: list[RenderableType] = []
    if results and results.causes:
        content += [Text(causes.sentence(results.causes), "bold"), causes.draw(results.causes)]
        content.append(Text(_HEAD if results.causes.refitted else causes.NOT_REFITTED))
    elif state.is_live:
        content.append(Text(_BEFORE_STEP_2))
    else:
        content.append(causes.draw(None))
    if state.learner in LEARNER_LINES:
        content.append(Text(LEARNER_LINES[state.learner]))
    if results and results.config.penalty:
        entropies = {model_name(results.config): results.penalty_entropy}
        content.append(Text(printable(one_run.penalty_sentence(entropies))))
    return Part("How much accuracy each cause took", content)


def _accuracy(state: State) -> Part:
    title = "Accuracy on each step's classes"
    if state.results:
        return Part(title, [Matrix(state.results)])
    return Part(title, [Text("It appears once the first step is learned.")])


class _Fading(Chart):
    """Its lines are the steps from the second on, and every series is a preserved share."""

    @property
    def is_part_of_one(self) -> bool:
        return True

    def label(self, order: int) -> str:
        return str(order + 1)

    def colour(self, name: str) -> str:
        return colours.PRESERVED


def _fading(results: Results) -> Part:
    """Step 1's low orders, under each later network."""
    later = sorted(t for k, t in results.later_pairs if k == 1)
    charts = [one_run.forgetting_chart(results, {}, (1, t)) for t in later]
    chart = _Fading("", {}, "forgetting", VIEWS["share"], axis="step")
    for order, meaning in enumerate(_LOW_ORDERS[: results.probing.orders], 1):
        name = meaning if len(results.steps) <= _FEW_STEPS else f"order {order}"
        spans = [each.span("preserved", order) for each in charts]
        chart.series[name] = [at(each.series["preserved"], order) for each in charts]
        chart.chances[name] = [at(each.chance, order) for each in charts]
        if any(spans):
            chart.intervals[name] = [[*(span or ())] for span in spans]
    title = "How much of step 1's interactions each later network keeps"
    return Part(title, [Text(_fading_sentence(chart)), Bars(chart)])


def _fading_sentence(chart: Chart) -> str:
    order_1 = next(iter(chart.series))
    last = chart.length
    first_kept, last_kept = (at(chart.series[order_1], line) for line in (1, last))
    if first_kept is None or last_kept is None:
        return ""
    said = f"Order 1 kept {first_kept:.0%} of its strength after step 2"
    if last == 1:
        return f"{said}."
    said += f", and {last_kept:.0%} after step {chart.label(last)}."
    first_span, last_span = (chart.span(order_1, line) for line in (1, last))
    if not (first_span and last_span):
        return said
    if last_span[1] < first_span[0]:
        return f"{said} The intervals lie apart, so it went on fading."
    if first_span[1] < last_span[0]:
        return f"{said} The intervals lie apart, so some of it came back."
    return f"{said} The intervals overlap, so this may be no real difference."


def _shares(results: Results, controls: one_run.Controls) -> Part:
    chart = one_run.forgetting_chart(results, controls, view="share")
    said = f"{_ORDER} {one_run.kept_sentence(results)}"
    return Part(chart.title, [Text(said), Bars(chart), Text(_READING, "dim")])


def _amounts(results: Results, controls: one_run.Controls) -> Part:
    chart = one_run.forgetting_chart(results, controls, view="mean")
    return Part(chart.title, [Text(_amounts_sentence(chart)), Bars(chart)])


def _amounts_sentence(chart: Chart) -> str:
    forgotten = at(chart.series["forgotten"], 1)
    if forgotten is None:
        return ""
    said = f"On average, an interaction of order 1 lost {forgotten:.5f} of strength"
    own, *others = (chart.span("forgotten", order) for order in range(1, chart.length + 1))
    if own and others and all(other and other[1] < own[0] for other in others):
        said += ". That is more than at any other order"
    return f"{said}. A strong order has more to lose, so read the shares too."


def _notes(state: State) -> Part:
    results = state.results
    content: list[RenderableType] = []
    if results:
        notes = [fm_sentence(results), *results.notes, *one_run.seed_note(results, state.controls)]
        content += [Text(printable(note)) for note in notes if note]
        classes = Table.grid(padding=(0, 1))
        for k, names in enumerate(one_run.classes_by_step(results), 1):
            listed = Text(printable(", ".join(names)), overflow="fold")
            classes.add_row(Text(f"step {k}", "bold"), listed)
        content += ["", classes, ""]
    if state.can_switch and results and results.finished and results.later_pairs:
        other = "its patches" if variables.are_regions(results.probing) else "nine regions"
        measured = f"This run is measured on {results.probing.variables_name}."
        content.append(Text(f"{measured} Press g to measure it on {other}."))
    return Part("Notes", content)
