"""A claim's statistics and verdicts, in words. Nothing is decided here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from cilref.commands.options import LEARNERS
from cilref.reports.blocks import cell_text, listed
from cilref.reports.estimates import FAILS, HOLDS, OPEN, interval
from cilref.reports.one_run import penalty_sentence
from cilref.reproduce.verdicts import (
    Choices,
    Statistic,
    by_reading,
    by_subject,
    changes,
    dissent,
    verdict,
)
from cilref.runs.naming import model_name
from cilref.runs.results import for_json

VERBS = {HOLDS: "holds", OPEN: "is inconclusive", FAILS: "does not hold"}
_TITLES = LEARNERS | {"finetune": "finetuning", "dsal": "DS-AL", "icarl": "iCaRL"}
_CONDITIONS = {  # each choice of a ruling, to follow "if"
    ("normaliser", "seen"): "the normaliser is taken over the images of all steps so far",
    ("normaliser", "newest"): "the normaliser is taken over the newest step's images",
    ("probes", "correct"): "only correctly classified images count",
    ("interactions", "salient"): "only salient interactions count",
    ("measure", "share"): "forgetting is taken as a share of each order's strength",
    ("cross-entropy", "all"): "the baseline's loss covers all classes",
    ("cross-entropy", "new"): "the baseline's loss covers only the new classes",
    ("other cells", "masked"): "the image outside the patches is masked",
    ("accuracy", "within step"): "only a step's own classes compete",
    ("batchnorm", "update"): "masked images update BatchNorm's statistics",
    ("batchnorm", "clean"): "masked images leave BatchNorm's statistics alone",
}
_MEASURED = {  # a sentence, with a place for each statistic of one reading
    1: "{0:.1%} of the interactions are salient, and their matching error is {1:.1%}, where we "
    "required both to be under 10%.",
    2: "Summing each order's mean per subset, {0:.1f} times as much is forgotten as is preserved, "
    "where we required 4 to 9.",
    3: "On average, a low-order interaction loses {0:.3f} more than one of middle or high order, "
    "in normalised log-odds.",
    4: "With {0.about}, ΔI_forget is {0:.4f} per subset, and the low orders' lead in it is "
    "{1:.4f}.",
    5: "At high orders, MEMO differs from the baseline by {0:.4f} per subset in what it forgets, "
    "and by {1:.4f} in what it learns.",
    6: "A penalty on high orders leaves them {1.rest:.0%} of their strength, and the low ones "
    "{0.rest:.0%}. A penalty on low orders leaves them {2.rest:.0%}, and the high ones "
    "{3.rest:.0%}.",
    7: "With {0.about}, the high-order model's FM minus the low-order model's is {0:.3f}, which "
    "the paper has above 0.",
}
_OF_LEARNERS = {  # how a learner forgets if it bears a claim out, and if it shows the opposite
    4: ("less than finetuning, most at low orders", "more"),
    7: ("more when held to high orders", "less"),
}


@dataclass
class Estimate:
    """A statistic that a format string writes as its mean and its interval."""

    statistic: Statistic

    @property
    def about(self) -> str:
        return self.statistic.about

    @property
    def rest(self) -> "Estimate":
        """What a fall leaves."""
        return Estimate(replace(self.statistic, values=1 - self.statistic.values))

    def __format__(self, style: str) -> str:
        mean, half = map(for_json, interval(self.statistic.values))
        return cell_text(mean, style) + (f" ±{half:{style}}" if half is not None else "")


def finding(claim: int, statistics: Sequence[Statistic]) -> str:
    """What our reading gives, and then what would change the verdict."""
    ours = _under(statistics[0].reading, statistics)
    said = [_measured(claim, ours), _took_hold(ours)]
    said += _other_readings(statistics)
    said += _other_batchnorm(claim, statistics)
    return " ".join(filter(None, said))


def overview(verdicts: Mapping[int, str]) -> str:
    """Such as "Claims 1 and 4 hold. Claim 2 does not hold."."""
    plurals = {HOLDS: "hold", FAILS: "do not hold", OPEN: "are inconclusive"}
    said = []
    for kind, plural in plurals.items():
        claims = [str(claim) for claim, found in verdicts.items() if found == kind]
        if len(claims) == 1:
            said.append(f"Claim {claims[0]} {VERBS[kind]}.")
        elif claims:
            said.append(f"Claims {listed(claims)} {plural}.")
    return " ".join(said)


def _under(reading: Choices, statistics: Sequence[Statistic]) -> list[Statistic]:
    return [statistic for statistic in statistics if statistic.reading == reading]


def _measured(claim: int, statistics: Sequence[Statistic]) -> str:
    learners = by_subject(statistics)
    if claim in _OF_LEARNERS and len(learners) > 1:
        return _by_learner(learners, *_OF_LEARNERS[claim])
    return _MEASURED[claim].format(*map(Estimate, statistics))


def _took_hold(statistics: Sequence[Statistic]) -> str:
    pools = [pool for statistic in statistics for pool in statistic.penalised]
    return penalty_sentence({model_name(pool.config): pool.penalty_entropy for pool in pools})


def _by_learner(learners: Mapping[str, Sequence[Statistic]], claimed: str, opposite: str) -> str:
    titled = {_TITLES.get(name, name): own for name, own in learners.items()}

    def those_where_it(found: str) -> list[str]:
        return [name for name, own in titled.items() if verdict(own) == found]

    against = those_where_it(FAILS)
    contrary = [name for name in against if titled[name][0].verdict() == FAILS]
    said = f"Of the {len(titled)} learners, {_who_forgets(those_where_it(HOLDS))} {claimed}"
    said += f", and {_who_forgets(contrary)} {opposite}." if contrary else "."
    if others := [name for name in against if name not in contrary]:
        said += f" This is not so for {listed(others)}."
    if unknown := those_where_it(OPEN):
        said += f" We cannot tell for {listed(unknown, 'or')}."
    return said


def _who_forgets(names: Sequence[str]) -> str:
    verb = "forget" if len(names) > 1 else "forgets"
    return f"{listed(names or ['none'])} {verb}"


def _other_readings(statistics: Sequence[Statistic]) -> Iterator[str]:
    """A sentence for each other verdict. A change of `batchnorm` alone gets its own, later."""
    others = dissent(statistics)
    if not others and len(by_reading(statistics)) > 1:
        yield "The other readings that we ran agree."
    conditions: dict[str, list[str]] = {}
    for changed, found in others:
        is_another_example = len(changed) > 1 and found in conditions
        if list(changed) != ["batchnorm"] and not is_another_example:
            condition = listed([_CONDITIONS[choice] for choice in changed.items()])
            conditions.setdefault(found, []).append(condition)
    for found, each in conditions.items():
        yield f"The claim {VERBS[found]} if {'; or if '.join(each)}."


def _other_batchnorm(claim: int, statistics: Sequence[Statistic]) -> Iterator[str]:
    """What the runs under the other `--batchnorm` give, whether or not they agree."""
    for reading, found in by_reading(statistics):
        if list(changes(statistics[0].reading, reading)) == ["batchnorm"]:
            yield f"Under --batchnorm {reading['batchnorm']}, the claim {VERBS[found]}."
            yield _measured(claim, _under(reading, statistics))
            yield _took_hold(_under(reading, statistics))
