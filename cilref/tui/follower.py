"""What is known of one run at this moment, from its folder and from the job that writes it."""

from dataclasses import dataclass, field, replace
from typing import Any

from cilref.reports.views import with_chance
from cilref.runs.naming import title
from cilref.runs.results import Pair, Results
from cilref.runs.store import Run
from cilref.tui import jobs


@dataclass(frozen=True)
class State:
    status: str = "starting"
    title: str = ""
    context: str = ""
    command: str = ""
    steps: int = 0
    tracked: bool = False  # its loop is someone else's, to stop and to resume
    cause: str = ""  # of a failure
    trace: str = ""
    progress: dict[str, Any] = field(default_factory=dict)  # the latest such event
    losses: dict[tuple[int, int, int], float] = field(default_factory=dict)  # by step, phase, epoch
    results: Results | None = None

    @property
    def pairs(self) -> dict[tuple[int, int], Pair]:
        return self.results.later_pairs if self.results else {}


class Follower:
    def __init__(self, run: Run, jobs: list[jobs.Job]) -> None:
        self._run, self._jobs = run, jobs
        self._offset, self._state = 0, State()
        self._as_saved: Results | None = None
        self._whole: Results | None = None

    @property
    def job(self) -> jobs.Job | None:
        """The latest job of this UI that is for this run alone."""
        return next((j for j in self._jobs[::-1] if j.runs == [self._run] and not j.report), None)

    def read(self) -> State:
        run, job, state = self._run, self.job, self._state
        alive = job and job.status  # asked first: what a job wrote before it ended is read below
        if job and not run.has_begun():
            command = jobs.command(job.words)
            state = replace(state, status="stopped", title=job.title, command=command)
        else:
            config, status = (saved := run.saved()).config, run.status()
            command = jobs.command(jobs.resumption(run).words) if config.trained_here else ""
            context = f"{config.data}, {saved.scale} scale"
            state = replace(state, status=status, title=title(config), context=context)
            state = replace(state, tracked=config.tracked)
            state = replace(
                state, command=command, steps=len(config.steps), results=self._results()
            )
        events, self._offset = run.events(self._offset)
        losses = dict(state.losses)
        for event in events:
            if event["event"] == "epoch":
                losses[event["step"], event["phase"], event["epoch"]] = event["loss"]
            elif event["event"] == "progress":
                state = replace(state, progress=event)
            elif event["event"] in ("failed", "start"):
                state = replace(state, cause=event.get("cause", ""), trace=event.get("trace", ""))
        self._state = state = replace(state, losses=losses)
        if alive == "running" and state.status in ("stopped", "failed"):
            return replace(state, status="starting")
        if job and alive == "failed" and state.status != "running":
            return replace(state, status="failed", cause=job.cause)
        return state

    def _results(self) -> Results | None:
        """Those of an older folder get their chance level, once."""
        if (found := self._run.results()) != self._as_saved:
            self._as_saved, self._whole = found, found and with_chance(self._run, found)
        return self._whole
