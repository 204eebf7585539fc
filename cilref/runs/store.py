"""Run folders (docs/runs.md). Reading one needs no torch, and runs nothing that it names."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cilref.config import Config, InputError, Options, Probing, changed, digest
from cilref.files import write_json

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
_RESULTS = {"finished", "classes", "steps", "steps_done", "accuracy", "fm", "probing", "pairs"}
_Json = dict[str, Any]


class Busy(InputError):
    """Another process is writing the run."""


@dataclass(frozen=True)
class Saved:
    """The content of config.json."""

    config: Config
    probing: Probing
    options: Options
    fingerprint: str


@dataclass(frozen=True)
class Run:
    folder: Path

    def saved(self) -> Saved:
        raw = self._read("config.json")
        if isinstance(version := raw.get("format"), int) and version > FORMAT:
            raise InputError(
                f"{self.folder} has format {version}, which is newer than this cilref's format "
                f"{FORMAT}: upgrade cilref to open it"
            )
        try:
            settings = (
                Config(**raw["training"]),
                Probing(**raw["probing"]),
                Options(**raw["options"]),
            )
            return Saved(*settings, raw["fingerprint"])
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
        if not (self.folder / "config.json").exists():
            if any(self.folder.glob("step-*.pt")) or (self.folder / "results.json").exists():
                raise InputError(f"{self.folder} holds results without a config.json")
            return
        saved = self.saved()
        learned = self.checkpoint(1).exists() or (self.folder / "results.json").exists()
        if not learned and self.status() == "failed":
            return  # nothing was learned, so a corrected command may have the folder
        if other := differences(replace(saved.config, data=config.data), config):
            raise InputError(
                f"{self.folder} holds a run with other settings ({other}): use another --out"
            )
        if saved.fingerprint != fingerprint:
            raise InputError(
                f"the data has changed since the run in {self.folder} began on "
                f"{saved.config.data}: restore it, or use another --out"
            )

    def results(self) -> _Json:
        """results.json, or nothing if the run has not got that far."""
        if not (file := self.folder / "results.json").exists():
            return {}
        results = self._read(file.name)
        if missing := _RESULTS - results.keys():
            raise InputError(f"{file} is damaged: it lacks {min(missing)!r}")
        return results

    def checkpoint(self, step: int) -> Path:
        return self.folder / f"step-{step}.pt"

    def probes(self, probing: Probing) -> Path:
        """More probes extend fewer, so their count is no part of the name."""
        return self.folder / f"probes-{digest(changed(replace(probing, probes=0)))[:8]}"

    def log(self, event: str, **fields: Any) -> _Json:
        record = {"event": event, "time": round(time.time(), 2), **fields}
        with (self.folder / "events.jsonl").open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(record) + "\n")
        return record

    def events(self, offset: int = 0) -> tuple[list[_Json], int]:
        """The whole lines from a byte offset on, and the offset to ask for next."""
        try:
            with (self.folder / "events.jsonl").open("rb") as stream:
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
        file = self.folder / "events.jsonl"
        events, _ = self.events(max(file.stat().st_size - 16384, 0) if file.exists() else 0)
        if events and events[-1]["event"] in ("finished", "failed", "stopped"):
            return str(events[-1]["event"])
        try:
            with FileLock(self.folder / ".lock", timeout=0):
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
        lock = FileLock(self.folder / ".lock")
        try:
            lock.acquire(timeout=patience)
        except Timeout:
            raise Busy(f"another process is writing the run in {self.folder}") from None
        try:
            for leftover in [*self.folder.rglob("*.[0-9]*.partial"), self._stop]:
                leftover.unlink(missing_ok=True)
            with suppress(FileNotFoundError), (self.folder / "events.jsonl").open("r+b") as stream:
                stream.truncate(stream.read().rfind(b"\n") + 1)
            yield
        finally:
            lock.release()

    def request_stop(self) -> None:
        """A file and not a signal, so that it works on any system and from another machine."""
        self._stop.touch()

    def stop_requested(self) -> bool:
        return self._stop.exists()

    @property
    def _stop(self) -> Path:
        return self.folder / ".stop"

    def _read(self, name: str) -> _Json:
        path = self.folder / name
        if not path.is_file():
            raise InputError(f"{self.folder} is not a run folder: it has no {name}")
        try:
            if isinstance(content := json.loads(path.read_bytes()), dict):
                return content
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from error
        raise InputError(f"{path} is damaged: it holds no JSON object")


def find_runs(out: Path) -> list[Run]:
    """The runs in `out` itself and up to two levels below it."""
    marks = ("config.json", "events.jsonl")
    files = (f for depth in range(3) for mark in marks for f in out.glob("*/" * depth + mark))
    return [Run(folder) for folder in sorted({file.parent for file in files})]


def measured_pairs(results: _Json) -> dict[tuple[int, int], _Json]:
    """The records of Eq. 4 in results.json, by (k, t)."""
    return {(p["k"], p["t"]): p for p in results.get("pairs", []) if p["k"] < p["t"]}


def own_probes(results: _Json) -> dict[int, int]:
    """How many probes each step has under its own network."""
    return {p["k"]: p["probes"] for p in results.get("pairs", []) if p["k"] == p["t"]}


def differences(first: Any, second: Any) -> str:
    """How two dataclasses of one type differ, in words."""
    words = {"source": "the learner's file or the weights", "classes": "classes or their order"}
    pairs = ((name, value, getattr(second, name)) for name, value in vars(first).items())
    return "; ".join(
        words.get(name, f"{name.replace('_', ' ')}: {a} against {b}")
        for name, a, b in pairs
        if a != b
    )
