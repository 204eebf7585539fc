"""Run folders (docs/runs.md). Reading one needs no torch, and runs nothing that it names."""

import json
import re
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cilref.commands.options import changed
from cilref.config import Config, InputError, Probing, digest
from cilref.data.storage import Damaged, read_checked, write_json
from cilref.runs import events, upgrade
from cilref.runs.events import Event
from cilref.runs.results import Results
from cilref.runs.settings import FORMAT, SavedSettings, differences

_OWN_FILES = re.compile(  # all that a run writes, and what a kill can leave of each
    r"(config\.json|results\.json|events\.jsonl|step-\d+\.pt|progress-\d+-\d+\.pt"
    r"|probes-[0-9a-f]{8}/(setup\.npz|step-\d+/\d+(\.npz|-\d+\.np[yz])))(\.\d+\.partial)?"
)
_ENDINGS = "finished", "failed", "stopped"  # the events that end an attempt


class Busy(InputError):
    """Another process is writing the run."""


@dataclass(frozen=True)
class Run:
    folder: Path

    def saved(self) -> SavedSettings:
        raw = self.read("config.json")
        version = raw.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise InputError(
                f"{self.folder} has format {version}, which is newer than this cilref's format "
                f"{FORMAT}: upgrade cilref to open it"
            )
        try:
            return SavedSettings.from_json(upgrade.settings(raw))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.folder / 'config.json'} is not a run's: {error}") from error

    def save(self, saved: SavedSettings) -> None:
        write_json(self.folder / "config.json", saved.to_json())

    def check(self, config: Config, fingerprint: str) -> None:
        """Refuse a folder that holds something other than this run."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file, and a run needs a folder")
        if not self.has_begun():
            if self.own("step-*.pt", "results.json", "events.jsonl"):
                raise InputError(f"{self.folder} holds results or events without a config.json")
            return
        if self.saved().config.tracked:
            raise InputError(f"{self.folder} holds a tracker's run: use another --out")
        if not self._has_work():
            return
        other = self._differences(config, fingerprint)
        if other:
            raise InputError(
                f"{self.folder} holds a run with other settings ({other}): use another --out"
            )

    def _has_work(self) -> bool:
        """A run that failed before it had any result gives way to the corrected command."""
        if self.own("results.json"):
            return True
        return bool(self.own("*.pt")) and self.status() != "failed"

    def begin(self, saved: SavedSettings) -> None:
        """Make a folder that has passed `check` this run's.

        A finished run that is measured again keeps its settings for as long as its results stand.
        """
        if self.has_begun() and self._differences(saved.config, saved.fingerprint):
            self.go_back_to(0)
            self.remove("progress-*", "probes-*/**/*", "events.jsonl")
        self.tidy()
        if not self._has_finished_results():
            self.save(saved)

    def _differences(self, config: Config, fingerprint: str) -> str:
        saved = self.saved()
        fingerprint = upgrade.fingerprint_for(fingerprint, saved)
        wanted = replace(saved, config=config, fingerprint=fingerprint)
        return differences(saved.identity(), wanted.identity())

    def files_after(self, step: int) -> list[Path]:
        """The checkpoints, probes and outputs of later steps."""
        files = self.own("step-*.pt", "probes-*/step-*/*")
        return [file for file in files if _last_step_of(file) > step]

    def go_back_to(self, step: int) -> Path | None:
        """Remove the files of later steps.

        Work is never lost: the whole run is first copied to a folder `earlier-N` inside this one,
        which is returned.
        """
        later = self.files_after(step)
        has_epochs = step == 0 and self.own("progress-*.pt")
        if not (later or has_epochs or self.steps_done() > step):
            return None
        aside = self._copy_aside()
        for file in later:
            file.unlink()
        return aside

    def _copy_aside(self) -> Path:
        candidates = (self.folder / f"earlier-{n}" for n in count(1))
        aside = next(folder for folder in candidates if not folder.exists())
        for file in self.own("*", "probes-*/**/*"):
            copy = aside / file.relative_to(self.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return aside

    def has_begun(self) -> bool:
        return (self.folder / "config.json").exists()

    def results(self) -> Results | None:
        """None if the run has not got that far."""
        config = self.saved().config
        file = self.folder / "results.json"
        if not file.exists():
            return None
        try:
            raw = self.read(file.name)
            raw = upgrade.results(raw, self.read("config.json"), lambda: self.events()[0])
            results = Results.from_json(raw, config)
            return replace(results, outputs_folder=self.probes(results.probing).absolute())
        except (TypeError, KeyError) as error:
            raise InputError(f"{file} is damaged: {error}") from error

    def scored(self) -> Results:
        results = self.results()
        if results is None:
            raise InputError(f"{self.folder} has no results yet: let it learn its first step")
        return results

    def earlier_results(self) -> Results | None:
        with suppress(InputError):  # damaged results are made again from the checkpoints
            return self.results()
        return None

    def steps_done(self) -> int:
        results = self.earlier_results()
        return results.steps_done if results else 0

    def steps_learned(self) -> int:
        """How many steps need no training: those before the first missing or damaged checkpoint."""
        sound = set(self.own("step-*.pt")).difference(self.damaged("step-*.pt"))
        return next(step for step in count() if self.checkpoint(step + 1) not in sound)

    def publish(self, results: Results) -> None:
        write_json(self.folder / "results.json", {"format": FORMAT, **results.to_json()}, None)

    def own(self, *patterns: str) -> list[Path]:
        """The matching files that a run writes. The user's own, beside them, are never touched."""
        files = (file for pattern in patterns for file in self.folder.glob(pattern))
        return [f for f in files if _OWN_FILES.fullmatch(f.relative_to(self.folder).as_posix())]

    def remove(self, *patterns: str) -> None:
        for file in self.own(*patterns):
            file.unlink(missing_ok=True)

    def damaged(self, *patterns: str) -> list[Path]:
        """The matching files that fail their checksum."""
        found = []
        for file in self.own(*patterns):
            try:
                read_checked(file)
            except Damaged:
                found.append(file)
        return found

    def checkpoint(self, step: int) -> Path:
        return self.folder / f"step-{step}.pt"

    def probes(self, probing: Probing) -> Path:
        """More probes extend fewer, so their count is no part of the name."""
        if probing.classes_drawn_from and self.has_begun() and self.saved().config.tracked:
            probing = replace(probing, classes_drawn_from=None)  # a later step may change it
        return self.folder / f"probes-{digest(changed(replace(probing, probes=0)))[:8]}"

    def log(self, event: str, **fields: Any) -> Event:
        return events.append(self._events, event, **fields)

    def log_failure(self, error: BaseException) -> None:
        """An error is a failure. Ctrl+C and the like are a stop."""
        with suppress(OSError):  # the folder may be gone, or its disk full
            if isinstance(error, Exception):
                cause = (str(error) or type(error).__name__)[:1000]
                trace = "".join(traceback.format_exception(error))[-1500:]
                self.log("failed", cause=cause, trace=trace)
            else:
                self.log("stopped")

    def events(self, offset: int = 0) -> tuple[list[Event], int]:
        """The events from a byte offset on, and the offset to ask for next."""
        return events.read(self._events, offset)

    def status(self) -> str:
        """finished, failed, running, or stopped, which covers a run that was killed.

        A finished run stays so if measuring it again fails or is stopped.
        """
        status = self._latest_attempt()
        if status in ("failed", "stopped") and self._was_measured_again():
            return "finished"
        return status

    def has_finished(self) -> bool:
        """Does it hold finished results? They stand even while it is measured again."""
        if self._latest_attempt() == "finished":
            return self._has_finished_results()
        return self._was_measured_again()

    def _has_finished_results(self) -> bool:
        results = self.earlier_results()
        return results is not None and results.finished

    def _was_measured_again(self) -> bool:
        """A tracker's run is never measured again: a later attempt adds steps to it."""
        if not self._has_finished_results() or self.saved().config.tracked:
            return False
        kinds = [event["event"] for event in self.events()[0]]
        return "finished" in kinds and "start" in kinds[kinds.index("finished") :]

    def _latest_attempt(self) -> str:
        last = events.last_kind(self._events)
        if last in _ENDINGS:
            return str(last)
        return "running" if self._is_locked() else "stopped"

    def _is_locked(self) -> bool:
        lock = self.folder / ".lock"
        if not lock.exists():  # asking for it would create it
            return False
        try:
            with FileLock(lock, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # a read-only copy
            return False

    def failure(self, name: str = "") -> str:
        causes = [event["cause"] for event in self.events()[0] if event["event"] == "failed"]
        cause = causes[-1] if causes else "it was stopped"
        if self._was_measured_again():
            return f"{name or self.folder.name} could not be measured again: {cause}."
        return f"{name or self.folder.name} failed, so it has no results: {cause}."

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
        """Clear what a killed writer left, and damaged probes, which are then measured again."""
        self.remove("*.partial", "probes-*/**/*.partial")
        for file in self.damaged("probes-*/**/*"):
            for suffix in (".npy", ".npz"):
                file.with_suffix(suffix).unlink(missing_ok=True)
        self._stop.unlink(missing_ok=True)
        events.drop_unfinished_line(self._events)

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

    def read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        if not path.is_file():
            raise InputError(f"{self.folder} is not a run folder: it has no {name}")
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} is damaged: it holds no JSON object")
        return content


def load(folder: str | Path) -> Results:
    """The results and settings of the run in `folder`, so far. Nothing that it names is run."""
    return Run(Path(folder).expanduser()).scored()


def find_runs(out: Path) -> list[Run]:
    """The runs in `out` itself and up to two levels below it."""
    folders: set[Path] = set()
    for below in ("", "*/", "*/*/"):
        for mark in ("config.json", "events.jsonl"):
            folders.update(file.parent for file in out.glob(below + mark))
    return [Run(folder) for folder in sorted(folders)]


def _last_step_of(file: Path) -> int:
    """The latest step in a name such as step-2.pt, or step-1/0-3.npy: probe 0 under network 3."""
    name = file.name if file.suffix == ".pt" else f"{file.parent.name}/{file.name}"
    return max(int(step) for step in re.findall(r"-(\d+)", name))
