"""The content of a run's config.json, and what makes two runs the same."""

from dataclasses import asdict, dataclass
from typing import Any

from cilref.commands.options import Options, changed
from cilref.config import Config, Probing

FORMAT = 1
_RULINGS = {  # those that are not settings; docs/choices.md gives the reasons
    "eq4_gamma": "the signs of the interactions",
    "eq5_divisor": "T - 1",
    "eq7_variables": "all 64 cells, a fresh permutation for each image",
    "eq21_previous_head": "mean training features, at the old rows' mean norm and bias",
    "mask_value": "the per-pixel mean of the training images",
    "normaliser": "for each network, on each step's probes",
    "class_order_seed": 1993,
}
Identity = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class SavedSettings:
    """The content of config.json."""

    config: Config
    probing: Probing
    options: Options
    fingerprint: str
    test_images: str = ""  # of a tracked run: a digest of them all, whatever their labels
    takes_every_file: bool = False  # of its classes, with no search for copies among them

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "SavedSettings":
        return cls(
            Config(**raw["training"]),
            Probing(**raw["probing"]),
            Options(**raw["options"]),
            raw["fingerprint"],
            raw["test_images"],
            raw["takes_every_file"],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "training": asdict(self.config),
            "probing": asdict(self.probing),
            "options": changed(self.options),
            "fingerprint": self.fingerprint,
            "test_images": self.test_images,
            "takes_every_file": self.takes_every_file,
            "rulings": _RULINGS,
        }

    @property
    def scale(self) -> str:
        return self.options.scale if self.config.trained_here else "external"

    def identity(self, *ignored: str) -> Identity:
        """What makes it the run that it is: the settings that have an effect, the digest of the
        user's code or weights, and that of the data's content. The data's path is no part of it.

        Ignore "seed" to find the runs that pool, and "class order" too if seeds shuffle that.
        """
        config = self.config
        known = vars(config.in_effect()) | {"data": self.fingerprint}
        if "seed" in ignored and not config.trained_here and config.name:
            del known["source"]  # each seed has weights of its own, so the name stands for them
        if "class order" in ignored:
            known |= {"data": config.data, "classes": None, "labels": None}
            if config.tracked:
                known["steps"] = None  # one may still be under way
        return tuple((name, value) for name, value in known.items() if name not in ignored)


def differences(first: Identity | dict[str, Any], second: Identity | dict[str, Any]) -> str:
    """How two identities, or two dicts of settings, differ, in words."""
    one = dict(first)
    other = dict(second)
    words = {
        "data": "the data has changed",
        "classes": "classes or their order",
        "source": "the learner's code or the weights",
    }
    return "; ".join(
        words.get(name, f"{name.replace('_', ' ')}: {value} against {other.get(name)}")
        for name, value in one.items()
        if value != other.get(name)
    )
