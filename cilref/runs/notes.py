"""What the reader of a run's results should be told."""

from collections.abc import Iterator
from typing import Any

from cilref.config import ANALYSED
from cilref.splits import step_classes

_NOT_LOGITS = {
    "dsal": "DS-AL gives regression scores",
    "dslda": "DSLDA gives discriminant scores",
    "fetril": "FeTrIL gives SVM scores",
}


def notes(results: dict[str, Any]) -> Iterator[str]:
    t = results["steps_done"]
    if results["learner"] == "finetune" and t > 1 and results["accuracy"][0][t - 1] < 0.1:
        yield "Old steps' accuracy falls toward 0 under finetune: this is the expected collapse."
    if results["learner"] == ANALYSED and (steps := _near_chance(results)):
        yield (
            f"Warning: accuracy is near chance on the classes just learned at step {steps}. Likely "
            "causes: the class order (--class-order), the normalisation (--mean, --std), the input "
            "size (--size), a head in the data's own order (--original-ids), the --split, or "
            "checkpoints out of order."
        )
    if results["pairs"] and (scores := _NOT_LOGITS.get(results["learner"])):
        yield f"{scores} and not logits. Eq. 1 takes them as they are."
    measured = results["finished"] and results["pairs"]
    if measured and results["probing"]["precision"] == "float32" and not results["rounding"]:
        yield "There is no rounding floor: the network failed in float64."
    if zero := next((pair for pair in results["pairs"] if pair["normaliser"] == 0), None):
        yield (
            f"The normaliser of network {zero['t']} on step {zero['k']}'s probes is zero: masking "
            "changes nothing, so the normalised interactions are undefined."
        )


def _near_chance(results: dict[str, Any]) -> str:
    """The steps whose own classes are told apart, among all or among themselves, like a guess."""

    def guessing(accuracy: float, classes: int) -> bool:
        return classes > 1 and accuracy < 1 / classes + min(1 / classes, 0.15)

    return ", ".join(
        str(k + 1)
        for k, new in enumerate(step_classes(results["steps"])[: results["steps_done"]])
        if guessing(results["accuracy"][k][k], new.stop)
        or guessing(results["within_step_accuracy"][k][k], len(new))
    )
