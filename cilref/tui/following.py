"""What is known of one run, live or finished, from its folder and from its job."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from cilref.commands import shell
from cilref.reports import one_run
from cilref.runs.naming import title
from cilref.runs.results import Results
from cilref.runs.store import Run
from cilref.tui import jobs, variables
from cilref.tui.listing import stamp_of


@dataclass(frozen=True)
class State:
    """The run at one moment."""

    status: str = "starting"
    title: str = ""
    context: str = ""
    device: str = ""
    command: str = ""
    learner: str = ""
    steps: int = 0
    tracked: bool = False  # a user's own loop writes it, so the UI cannot stop or resume it
    can_switch: bool = False  # between its patches and nine regions
    started_at: float = 0.0  # of its latest attempt
    cause: str = ""  # of a failure
    trace: str = ""
    progress: dict[str, Any] = field(default_factory=dict)  # the latest such event
    losses: dict[tuple[int, int, int], float] = field(default_factory=dict)  # by step, phase, epoch
    results: Results | None = None
    controls: one_run.Controls = field(default_factory=dict)

    @property
    def is_live(self) -> bool:
        return self.status in ("starting", "running")

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(self.results.later_pairs) if self.results else []

    def after(self, events: list[dict[str, Any]]) -> "State":
        changes: dict[str, Any] = {"losses": dict(self.losses)}
        for event in events:
            match event["event"]:
                case "start":
                    changes |= {"device": event.get("device", ""), "started_at": event["time"]}
                    changes |= {"cause": "", "trace": "", "progress": {}}
                case "epoch":
                    changes["losses"][event["step"], event["phase"], event["epoch"]] = event["loss"]
                case "progress":
                    changes["progress"] = event
                case "failed":
                    changes |= {"cause": event["cause"], "trace": event.get("trace", "")}
        return replace(self, **changes)


class Follower:
    """Reads the state again and again, in a thread. It repeats slow work only after a change."""

    def __init__(self, run: Run, started: list[jobs.Job]) -> None:
        self._run = run
        self._jobs = started
        self._offset = 0  # in the file of events
        self._state = State()
        self._stamp: tuple[int, int] | None = None  # of the results that it has read
        self._controls_are_old = False

    @property
    def job(self) -> jobs.Job | None:
        """The latest job of this UI that is for this run alone."""
        for job in reversed(self._jobs):
            if job.runs == [self._run] and not job.report:
                return job
        return None

    def read(self) -> State:
        job = self.job
        job_status = job and job.status  # asked first, so that all that an ended job wrote is read
        if job and not self._run.has_begun():
            state = State("stopped", job.title, command=shell.command(job.words))
        else:
            state = self._with_results(self._with_settings(self._state))
        events, self._offset = self._run.events(self._offset)
        state = state.after(events)
        self._state = state

        if not job or state.status == "running":
            return state
        if job_status == "failed":
            return replace(state, status="failed", cause=job.cause)
        has_finished_it = state.status == "finished" and state.started_at > job.started_at
        if job_status == "running" and not has_finished_it:
            return replace(state, status="starting")
        return state

    def _with_settings(self, state: State) -> State:
        saved = self._run.saved()
        config = saved.config
        return replace(
            state,
            status=self._run.status(),
            title=title(config),
            context=f"{config.data}, {saved.scale} scale",
            command=shell.command(jobs.resumption(self._run).words) if config.trained_here else "",
            learner=config.learner,
            steps=len(config.steps),
            tracked=config.tracked,
            can_switch=variables.can_switch(config),
        )

    def _with_results(self, state: State) -> State:
        """The seed control may import torch, so it waits until the results have been drawn."""
        stamp = stamp_of(self._run.folder / "results.json")
        if stamp != self._stamp:
            stored = self._run.results()
            results = stored and one_run.with_chance(self._run, stored)
            self._stamp = stamp
            self._controls_are_old = True
            same_orders = results and state.results and results.probing == state.results.probing
            return replace(state, results=results, controls=state.controls if same_orders else {})
        if self._controls_are_old and state.results:
            self._controls_are_old = False
            with suppress(Exception):  # a damaged neighbour must not hide this run
                return replace(state, controls=one_run.seed_controls(self._run, state.results))
        return state
