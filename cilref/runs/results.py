"""A run's results, typed: the content of results.json (docs/runs.md). No torch here."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from cilref.config import Config, Probing

Values = list[float | None]  # what is undefined is None
VIEWS = {"share": "share of the strength", "mean": "mean per subset", "total": "total over subsets"}
RULINGS = {  # those that saved outputs can be read again under; ours come first
    "normaliser": ("step", "seen", "newest"),
    "probes": ("all", "correct"),
    "interactions": ("all", "salient"),
}
_ALWAYS = {"k", "t", "probes", "normaliser"}  # the keys of a pair that Eq. 4 does not apply to
_REQUIRED = {"finished", "classes", "steps", "steps_done", "accuracy", "fm", "probing", "pairs"}


@dataclass(frozen=True)
class Parts:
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
class Pair(Parts, Fall, Intervals):
    """Step k's probes under network t. It has `Parts` and a `Fall` only if t > k."""

    k: int
    t: int
    probes: int
    normaliser: float | None


@dataclass(frozen=True, kw_only=True)
class Results(Parts, Fall, Intervals):
    """Its own `Parts` and `Fall` are means over all the pairs, as in Eq. 5."""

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

    @property
    def causes(self) -> Causes | None:
        """None until there is an old step."""
        among_all = _then_and_now(self.accuracy, self.steps_done)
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
        raw = {name: value for name, value in vars(self).items() if name != "config"}
        raw["probing"] = vars(self.probing)
        raw["readings"] = [vars(reading) for reading in self.readings]
        raw["pairs"] = [
            {
                name: value
                for name, value in vars(pair).items()
                if pair.k < pair.t or name in _ALWAYS
            }
            for pair in self.pairs
        ]
        return raw

    @classmethod
    def from_json(cls, raw: dict[str, Any], config: Config) -> "Results":
        """Keys that a later release has added are passed over."""
        if missing := _REQUIRED - raw.keys():
            raise TypeError(f"it lacks {min(missing)!r}")
        pairs, probing = [_known(Pair, p) for p in raw["pairs"]], _known(Probing, raw["probing"])
        readings = [_known(Reading, reading) for reading in raw.get("readings", [])]
        typed = {"config": config, "probing": probing, "pairs": pairs, "readings": readings}
        return _known(cls, raw | typed)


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
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        items = [for_json(item) for item in value]
        return items if any(item is not None for item in items) else None
    return value if value is not None and math.isfinite(value) else None
