"""Run folders (docs/runs.md). Reading one needs no torch, and runs nothing that it names."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cilref.config import Config, InputError, Options, Probing, changed, digest
from cilref.files import write_json
from cilref.runs.results import Results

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
_OWN_FILES = re.compile(  # all that a run writes whole, and what a kill can leave of each
    r"(config\.json|results\.json|step-\d+\.pt|progress-\d+-\d+\.pt"
    r"|probes-[0-9a-f]{8}/(setup\.npz|step-\d+/\d+(\.npz|-\d+\.np[yz])))(\.\d+\.partial)?"
)
_Json = dict[str, Any]
Identity = tuple[tuple[str, Any], ...]


class Busy(InputError):
    """Another process is writing the run."""


@dataclass(frozen=True)
class Saved:
    """The content of config.json."""

    config: Config
    probing: Probing
    options: Options
    fingerprint: str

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
        return tuple((name, value) for name, value in known.items() if name not in ignored)

    def is_same_run(self, other: "Saved") -> bool:
        """Networks trained elsewhere are known by their name if they have one, else by weights."""
        config = replace(other.config, data=self.config.data).in_effect()
        if config.name:
            config = replace(config, source=self.config.source)
        return self.config.in_effect() == config and self.fingerprint == other.fingerprint


@dataclass(frozen=True)
class Run:
    folder: Path

    def saved(self) -> Saved:
        raw = self.read("config.json")
        if isinstance(version := raw.get("format"), int) and version > FORMAT:
            raise InputError(
                f"{self.folder} has format {version}, which is newer than this cilref's format "
                f"{FORMAT}: upgrade cilref to open it"
            )
        try:
            config, probing = Config(**raw["training"]), Probing(**raw["probing"])
            return Saved(config, probing, Options(**raw["options"]), raw["fingerprint"])
        except (KeyError, TypeError, InputError) as error:
            raise InputError(f"{self.folder / 'config.json'} is not a run's: {error}") from error

    def save(self, saved: Saved) -> None:
        content = {
            "format": FORMAT,
            "training": asdict(saved.config),
            "probing": asdict(saved.probing),
            "options": changed(saved.options),
            "fingerprint": saved.fingerprint,
            "rulings": _RULINGS,
        }
        write_json(self.folder / "config.json", content)

    def check(self, config: Config, fingerprint: str) -> None:
        """Refuse a folder that holds something other than this run."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file, and a run needs a folder")
        if not self.has_begun():
            if self.own("step-*.pt") or self.own("results.json") or self._events.exists():
                raise InputError(f"{self.folder} holds results or events without a config.json")
            return
        saved = self.saved()
        if saved.config.tracked:
            raise InputError(f"{self.folder} holds a tracker's run: use another --out")
        if not self._has_work_to_lose(saved.config, config):
            return
        old = replace(saved.config, data=config.data)
        if other := differences(old.in_effect(), config.in_effect()):
            raise InputError(
                f"{self.folder} holds a run with other settings ({other}): use another --out"
            )
        if saved.fingerprint != fingerprint:
            raise InputError(
                f"the data has changed since the run in {self.folder} began on "
                f"{saved.config.data}: restore it, or use another --out"
            )

    def _has_work_to_lose(self, old: Config, new: Config) -> bool:
        """If not, a corrected command may have the folder."""
        if self.own("results.json") or self.own("probes-*/step-*/*.npy"):
            return True
        if self.status() != "failed":
            return bool(self.own("*.pt"))
        edited = old.source != new.source and replace(old, source=new.source) == new
        return self.checkpoint(1).exists() and not edited

    def has_begun(self) -> bool:
        return (self.folder / "config.json").exists()

    def results(self) -> Results | None:
        """None if the run has not got that far."""
        config, file = self.saved().config, self.folder / "results.json"
        try:
            return Results.from_json(self.read(file.name), config) if file.exists() else None
        except (TypeError, KeyError) as error:
            raise InputError(f"{file} is damaged: {error}") from error

    def scored(self) -> Results:
        if results := self.results():
            return results
        raise InputError(f"{self.folder.name} has no results yet")

    def earlier_results(self) -> Results | None:
        with suppress(InputError):  # damaged results are made again from the checkpoints
            return self.results()
        return None

    def publish(self, results: Results) -> None:
        write_json(self.folder / "results.json", {"format": FORMAT, **results.to_json()})

    def own(self, pattern: str) -> list[Path]:
        """The matching files that a run writes. The user's own, beside them, are never touched."""
        names = {f: f.relative_to(self.folder).as_posix() for f in self.folder.glob(pattern)}
        return [file for file, name in names.items() if _OWN_FILES.fullmatch(name)]

    def remove(self, *patterns: str) -> None:
        for file in [file for pattern in patterns for file in self.own(pattern)]:
            file.unlink(missing_ok=True)

    def checkpoint(self, step: int) -> Path:
        return self.folder / f"step-{step}.pt"

    def probes(self, probing: Probing) -> Path:
        """More probes extend fewer, so their count is no part of the name."""
        return self.folder / f"probes-{digest(changed(replace(probing, probes=0)))[:8]}"

    def log(self, event: str, **fields: Any) -> _Json:
        record = {"event": event, "time": round(time.time(), 2), **fields}
        with self._events.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(record) + "\n")
        return record

    def events(self, offset: int = 0) -> tuple[list[_Json], int]:
        """The whole lines from a byte offset on, and the offset to ask for next."""
        try:
            with self._events.open("rb") as stream:
                stream.seek(offset)
                whole, newline, _ = stream.read().rpartition(b"\n")
        except FileNotFoundError:
            return [], offset
        events = []
        for line in whole.splitlines():
            with suppress(ValueError):
                if isinstance(event := json.loads(line), dict) and "event" in event:
                    events.append(event)
        return events, offset + len(whole) + len(newline)

    def status(self) -> str:
        """finished, failed, running, or stopped, which covers a run that was killed."""
        size = self._events.stat().st_size if self._events.exists() else 0
        events, _ = self.events(max(size - 16384, 0))
        if events and events[-1]["event"] in ("finished", "failed", "stopped"):
            return str(events[-1]["event"])
        if not (lock := self.folder / ".lock").exists():  # asking for it would create it
            return "stopped"
        try:
            with FileLock(lock, timeout=0):
                return "stopped"
        except Timeout:
            return "running"
        except OSError:  # a read-only copy
            return "stopped"

    def failure(self) -> str:
        causes = [event["cause"] for event in self.events()[0] if event["event"] == "failed"]
        cause = causes[-1] if causes else "it was stopped"
        return f"{self.folder.name} failed, so it has no results: {cause}."

    @contextmanager
    def writing(self, patience: float) -> Iterator[None]:
        """Hold the run's lock, which the system frees however the process ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock", thread_local=False)
        try:
            lock.acquire(timeout=patience)
        except Timeout:
            raise Busy(f"another process is writing the run in {self.folder}") from None
        try:
            yield
        finally:
            lock.release()

    def tidy(self) -> None:
        """Clear what a killed writer left: files and a line half written, and a request to stop."""
        self.remove("*.partial", "probes-*/**/*.partial")
        self._stop.unlink(missing_ok=True)
        with suppress(FileNotFoundError), self._events.open("r+b") as stream:
            stream.truncate(stream.read().rfind(b"\n") + 1)

    def request_stop(self) -> None:
        """A file and not a signal, so that it works on any system and from another machine."""
        self._stop.touch()

    def stop_requested(self) -> bool:
        return self._stop.exists()

    @property
    def _stop(self) -> Path:
        return self.folder / ".stop"

    @property
    def _events(self) -> Path:
        return self.folder / "events.jsonl"

    def read(self, name: str) -> _Json:
        path = self.folder / name
        if not path.is_file():
            raise InputError(f"{self.folder} is not a run folder: it has no {name}")
        try:
            if isinstance(content := json.loads(path.read_bytes()), dict):
                return content
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from error
        raise InputError(f"{path} is damaged: it holds no JSON object")


def load(folder: str | Path) -> Results:
    """The results and settings of the run in `folder`, so far. Nothing that it names is run."""
    return Run(Path(folder).expanduser()).scored()


def find_runs(out: Path) -> list[Run]:
    """The runs in `out` itself and up to two levels below it."""
    marks = ("config.json", "events.jsonl")
    files = (f for depth in range(3) for mark in marks for f in out.glob("*/" * depth + mark))
    return [Run(folder) for folder in sorted({file.parent for file in files})]


def differences(first: Any, second: Any) -> str:
    """How two dataclasses of one type differ, in words."""
    words = {"source": "the learner's file or the weights", "classes": "classes or their order"}
    pairs = ((name, value, getattr(second, name)) for name, value in vars(first).items())
    return "; ".join(
        words.get(name, f"{name.replace('_', ' ')}: {a} against {b}")
        for name, a, b in pairs
        if a != b
    )
