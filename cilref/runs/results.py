"""A run's results, typed: the content of results.json (docs/runs.md). No torch here."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from cilref.config import Config, InputError, Probing

Values = list[float | None]  # what is undefined is None
VIEWS = {"share": "share of the strength", "mean": "mean per subset", "total": "total over subsets"}
RULINGS = {  # those that saved outputs can be read again under; ours come first
    "normaliser": ("step", "seen", "newest"),
    "probes": ("all", "correct"),
    "interactions": ("all", "salient"),
}
FEWEST_PROBES = 10  # of a step, for which there are intervals
_ALWAYS = {"k", "t", "probes", "normaliser"}  # the keys of a pair that Eq. 4 does not apply to
_REQUIRED = {"finished", "classes", "steps", "steps_done", "accuracy", "fm", "probing", "pairs"}


@dataclass(frozen=True)
class PartsByOrder:
    """What is forgotten, preserved (Eq. 4) and preserved by chance, by order, in each view."""

    forget: Values | None = None
    preserve: Values | None = None
    chance: Values | None = None
    forget_total: Values | None = None
    preserve_total: Values | None = None
    chance_total: Values | None = None
    forget_share: Values | None = None
    preserve_share: Values | None = None
    chance_share: Values | None = None

    @property
    def whole(self) -> Values | None:
        """The strength that Eq. 4 splits, as a mean per subset."""
        pairs = zip(self.forget or (), self.preserve or (), strict=True)
        return [None if a is None or b is None else a + b for a, b in pairs] or None

    def view(self, name: str) -> tuple[Values | None, Values | None, Values | None]:
        return {
            "mean": (self.forget, self.preserve, self.chance),
            "total": (self.forget_total, self.preserve_total, self.chance_total),
            "share": (self.forget_share, self.preserve_share, self.chance_share),
        }[name]


@dataclass(frozen=True)
class Fall:
    """What the paper's measure leaves out. Runs that were stored without it have None.

    Among the old classes, Eq. 4 takes the later network's log-odds over the classes that the
    earlier one knew, so that new classes cannot compete. The fall is the mean of f_k − f_t in
    plain log-odds, on x and on x_∅. The second is the fall of I(∅), which belongs to no order.
    """

    forget_among_old: Values | None = None
    preserve_among_old: Values | None = None
    fall: float | None = None
    fall_of_empty: float | None = None


@dataclass(frozen=True)
class Intervals:
    """How sure one run is: by order, [low, high] at 95%, from resampling its probes."""

    forget_interval: list[Values] | None = None
    preserve_interval: list[Values] | None = None
    forget_share_interval: list[Values] | None = None
    beyond_chance_interval: list[Values] | None = None  # of preserve_share − chance_share


@dataclass(frozen=True)
class Causes:
    """Why accuracy on the old steps' classes fell, from when each was learned until now.

    Each pair is an accuracy then and now, as a mean over the old steps. The three causes add up to
    the fall. Without `refitted`, a stale head cannot be told from lost features.
    """

    among_all: tuple[float, float]
    within_step: tuple[float, float]
    refitted: tuple[float, float] | None

    @property
    def fall(self) -> float:
        return _drop(self.among_all)

    @property
    def outvoted(self) -> float:
        """What comes back when the classes of other steps may not compete."""
        return self.fall - _drop(self.within_step)

    @property
    def stale_head(self) -> float | None:
        """What comes back beyond that, when the head is fitted anew."""
        return _drop(self.within_step) - _drop(self.refitted) if self.refitted else None

    @property
    def lost_features(self) -> float | None:
        """What no linear head brings back."""
        return _drop(self.refitted) if self.refitted else None


@dataclass(frozen=True)
class Reading:
    """Eq. 5 and Eq. 22 under one choice for each of `RULINGS`."""

    choices: dict[str, str]
    forget: Values | None
    preserve: Values | None
    chance: Values | None
    learned: Values | None
    learned_share: Values | None


@dataclass(frozen=True, kw_only=True)
class Pair(PartsByOrder, Fall, Intervals):
    """Step k's probes under network t. It has `PartsByOrder` and a `Fall` only if t > k."""

    k: int
    t: int
    probes: int
    normaliser: float | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Results(PartsByOrder, Fall, Intervals):
    """Its own `PartsByOrder` and `Fall` are means over all the pairs, as in Eq. 5."""

    config: Config  # from config.json
    probing: Probing
    data: str
    scale: str
    learner: str
    classes: list[str]
    steps: list[int]
    finished: bool = False
    steps_done: int = 0
    accuracy: list[Values] = field(default_factory=list)  # [k][i]: step k's images, network i
    within_step_accuracy: list[Values] = field(default_factory=list)
    refitted_accuracy: list[Values] | None = None  # of a head fitted anew, within each step
    fm: float | None = None
    fm_within_step: float | None = None
    just_learned: float | None = None
    seen_accuracy: Values | None = None
    last_accuracy: float | None = None
    average_accuracy: float | None = None
    penalty_entropy: float | None = None  # Eq. 9 in eval mode ÷ its maximum, as a mean over steps
    strength: Values | None = None
    learned: Values | None = None
    rounding: Values | None = None
    other_strength: Values | None = None  # under the other `other_cells` ruling, for claim 6
    other_rounding: Values | None = None
    salient: float | None = None  # how many interactions of an image are
    matching_error: float | None = None
    readings: list[Reading] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outputs_folder: Path | None = field(default=None, compare=False)  # where the probes are saved

    def __repr__(self) -> str:
        name = self.config.name or self.learner
        lines = [f"Results of {name} on {self.data}, after step {self.steps_done}"]
        shown = {
            "last_accuracy": self.last_accuracy,
            "fm": self.fm,
            "fm_within_step": self.fm_within_step,
            "forget_share": self.forget_share,
        }
        lines += [f"  {key}: {_brief(value)}" for key, value in shown.items() if value is not None]
        return "\n".join(lines)

    def interactions(self, k: int, t: int) -> dict[str, Any]:
        """Step k's probes under networks k and t, as NumPy arrays with a row for each probe.

        Steps count from 1. The keys are "index", "source", "label", "right_before", "right_after",
        and the normalised interactions "before" and "after" (docs/library.md). It loads torch.
        """
        from cilref.enumeration.modes import cpu_by_default
        from cilref.runs.outputs import SavedOutputs

        pair = self._later_pair(k, t)
        assert self.outputs_folder
        store = SavedOutputs(self.outputs_folder, len(self.probing.patches), self.probing.orders)
        with cpu_by_default():
            normaliser = float(store.normaliser(pair.k, pair.t, pair.probes))
            if not math.isclose(normaliser, pair.normaliser or 0):
                raise InputError(f"{store.folder.parent} now holds other outputs: load it again")
            rows = store.rows(pair.k, pair.t, pair.probes)
        if self.config.labels:  # a tracker's user knows a class by its column of the logits
            rows["label"][:] = [self.config.labels[place] for place in rows["label"]]
        return rows

    def _later_pair(self, k: int, t: int) -> Pair:
        pairs = self.later_pairs
        if not pairs:
            raise InputError("this run has no interactions to compare: it needs probes and 2 steps")
        for steps, pair in pairs.items():
            if steps == (k, t):
                return pair
        last = max(later for _, later in pairs)
        raise InputError(
            f"k={k!r} and t={t!r} are not measured: steps count from 1, and need k < t ≤ {last}"
        )

    @property
    def is_incomplete(self) -> bool:
        """Does it lack the chance level or the intervals, which its saved outputs could give?"""
        if not self.forget:
            return False
        has_enough = all(pair.probes >= FEWEST_PROBES for pair in self.later_pairs.values())
        return not self.chance or (has_enough and not self.forget_interval)

    @property
    def old_accuracy(self) -> tuple[float, float] | None:
        """The mean accuracy on the old steps' classes: when each was learned, and now."""
        return _then_and_now(self.accuracy, self.steps_done)

    @property
    def causes(self) -> Causes | None:
        """None until there is an old step."""
        among_all = self.old_accuracy
        within_step = _then_and_now(self.within_step_accuracy, self.steps_done)
        if not (among_all and within_step):
            return None
        refitted = _then_and_now(self.refitted_accuracy, self.steps_done)
        return Causes(among_all, within_step, refitted)

    @property
    def later_pairs(self) -> dict[tuple[int, int], Pair]:
        """Those that Eq. 4 applies to, by (k, t)."""
        return {(pair.k, pair.t): pair for pair in self.pairs if pair.k < pair.t}

    @property
    def probe_counts(self) -> dict[int, int]:
        """How many probes each step has under its own network."""
        return {pair.k: pair.probes for pair in self.pairs if pair.k == pair.t}

    def to_json(self) -> dict[str, Any]:
        raw = dict(vars(self))
        del raw["config"], raw["outputs_folder"]
        raw["probing"] = vars(self.probing)
        raw["readings"] = [vars(reading) for reading in self.readings]
        raw["pairs"] = [_pair_to_json(pair) for pair in self.pairs]
        return raw

    @classmethod
    def from_json(cls, raw: dict[str, Any], config: Config) -> "Results":
        """Keys that a later release has added are passed over."""
        missing = _REQUIRED - raw.keys()
        if missing:
            raise TypeError(f"it lacks {min(missing)!r}")
        typed = {
            "config": config,
            "probing": _known(Probing, raw["probing"]),
            "pairs": [_known(Pair, pair) for pair in raw["pairs"]],
            "readings": [_known(Reading, reading) for reading in raw.get("readings", [])],
            "outputs_folder": None,
        }
        return _known(cls, raw | typed)


def _pair_to_json(pair: Pair) -> dict[str, Any]:
    if pair.k < pair.t:
        return dict(vars(pair))
    return {name: value for name, value in vars(pair).items() if name in _ALWAYS}


def _brief(value: float | Values | None) -> str:
    if isinstance(value, list):
        return " ".join(map(_brief, value))
    return "None" if value is None else f"{value:.2f}"


def _then_and_now(matrix: list[Values] | None, steps: int) -> tuple[float, float] | None:
    """The mean accuracy on the old steps, just after each was learned and after the last step."""
    if not matrix or steps < 2:
        return None
    then = [matrix[k][k] for k in range(steps - 1)]
    now = [matrix[k][steps - 1] for k in range(steps - 1)]
    if None in then or None in now:
        return None
    return sum(filter(None, then)) / len(then), sum(filter(None, now)) / len(now)


def _drop(then_and_now: tuple[float, float]) -> float:
    then, now = then_and_now
    return then - now


def _known(kind: Any, raw: dict[str, Any]) -> Any:
    return kind(**{each.name: raw[each.name] for each in fields(kind) if each.name in raw})


def for_json(value: Any) -> Any:
    """Numbers, or tensors of them, as JSON should hold them: what is undefined is None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        items = [for_json(item) for item in value]
        return items if any(item is not None for item in items) else None
    return value if value is not None and math.isfinite(value) else None
