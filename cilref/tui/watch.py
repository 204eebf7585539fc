"""The run screen: one run, live or finished, as its folder and its job show it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import ProgressBar, Sparkline, Static

from cilref.commands import shell
from cilref.reports import one_run
from cilref.reports.blocks import Chart, printable
from cilref.reports.terminal import Bars, Matrix
from cilref.runs.naming import title
from cilref.runs.progress import duration
from cilref.runs.results import Results
from cilref.runs.store import Run
from cilref.tui import jobs
from cilref.tui.inspector import ImagePage
from cilref.tui.page import BACK, EQUATION, STATUS_STYLES, Page, Panel, Sheet, as_text
from cilref.tui.report_page import compared

_ORDER = "order = how many patches act together"
_STORY = {
    "first": "Step 1: a new network learns the first classes. Watch the loss fall.",
    "learning": "Step {step}: the same network learns new classes. Watch row 1 of the accuracy, "
    "which is how well it still knows the first ones.",
    "measuring": "Masking old images, to see which interactions step {step}'s network has kept. "
    "Watch how far each bar passes ○, the chance level.",
    "remedy": "DER keeps its old backbones and a few old images. Watch row 1 of the accuracy hold "
    "up better. The comparison opens at the end.",
}


@dataclass(frozen=True)
class _State:
    """What is known of the run at one moment."""

    status: str = "starting"
    title: str = ""
    context: str = ""
    device: str = ""
    command: str = ""
    steps: int = 0
    tracked: bool = False  # a user's own loop writes it, so the UI cannot stop or resume it
    cause: str = ""  # of a failure
    trace: str = ""
    progress: dict[str, Any] = field(default_factory=dict)  # the latest such event
    losses: dict[tuple[int, int, int], float] = field(default_factory=dict)  # by step, phase, epoch
    results: Results | None = None
    controls: one_run.Controls = field(default_factory=dict)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(self.results.later_pairs) if self.results else []

    def after(self, event: dict[str, Any]) -> "_State":
        match event["event"]:
            case "start":
                return replace(self, device=event.get("device", ""), cause="", trace="")
            case "epoch":
                moment = event["step"], event["phase"], event["epoch"]
                return replace(self, losses=self.losses | {moment: event["loss"]})
            case "progress":
                return replace(self, progress=event)
            case "failed":
                return replace(self, cause=event["cause"], trace=event.get("trace", ""))
        return self


class _Follower:
    """Reads the state again and again, in a thread. It repeats slow work only after a change."""

    def __init__(self, run: Run, started: list[jobs.Job]) -> None:
        self._run, self._jobs = run, started
        self._offset, self._state = 0, _State()
        self._stored: Results | None = None
        self._controls_are_old = False

    @property
    def job(self) -> jobs.Job | None:
        """The latest job of this UI that is for this run alone."""
        return next((j for j in self._jobs[::-1] if j.runs == [self._run] and not j.report), None)

    def read(self) -> _State:
        job = self.job
        alive = job and job.status  # asked first, so that all that an ended job wrote is read below
        if job and not self._run.has_begun():
            state = _State("stopped", job.title, command=shell.command(job.words))
        else:
            state = self._with_results(self._with_settings(self._state))
        events, self._offset = self._run.events(self._offset)
        for event in events:
            state = state.after(event)
        self._state = state
        if alive == "running" and state.status in ("stopped", "failed"):
            return replace(state, status="starting")
        if job and alive == "failed" and state.status != "running":
            return replace(state, status="failed", cause=job.cause)
        return state

    def _with_settings(self, state: _State) -> _State:
        config = (saved := self._run.saved()).config
        return replace(
            state,
            status=self._run.status(),
            title=title(config),
            context=f"{config.data}, {saved.scale} scale",
            command=shell.command(jobs.resumption(self._run).words) if config.trained_here else "",
            steps=len(config.steps),
            tracked=config.tracked,
        )

    def _with_results(self, state: _State) -> _State:
        """The seed control may import torch, so it waits until the results have been drawn."""
        if (stored := self._run.results()) != self._stored:
            self._stored, self._controls_are_old = stored, True
            results = stored and one_run.with_chance(self._run, stored)
            same_orders = results and state.results and results.probing == state.results.probing
            return replace(state, results=results, controls=state.controls if same_orders else {})
        if self._controls_are_old and state.results:
            self._controls_are_old = False
            with suppress(Exception):  # a damaged neighbour must not hide this run
                return replace(state, controls=one_run.seed_controls(self._run, state.results))
        return state


class _Loss(Sparkline, can_focus=True):
    topic = "loss"


class RunPage(Page):
    ABOUT = "This is one run. Tab moves between its charts. Leaving the screen does not stop it."
    BINDINGS: ClassVar = [
        Binding("v", "view", "View", tooltip="The next chart of the interactions"),
        Binding("p", "pair(1)", "Pair", tooltip="Each pair of steps in turn, then all of them"),
        Binding("P", "pair(-1)", "Previous pair", show=False),
        Binding("i", "inspect", "Image", tooltip="One image, and its interactions adding up"),
        Binding("m", "remedy", "Try DER", tooltip="Train DER, which forgets less, and compare"),
        EQUATION,
        Binding("s", "stop", "Stop", tooltip="Stop the run; it can resume"),
        Binding("r", "resume", "Resume", tooltip="Go on from the last saved point"),
        Binding("l", "log", "Log", show=False, tooltip="The command, its output and its errors"),
        BACK,
    ]

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run, self._state = run, _State()
        self._view = 0
        self._pair: tuple[int, int] | None = None  # None is all pairs

    def body(self) -> ComposeResult:
        with Horizontal(id="state"):
            yield Static(id="status")
            yield ProgressBar(1, show_eta=False)
        yield Static(id="message")
        yield Static(id="story")
        with Horizontal(id="panes"):
            with VerticalScroll(id="left", can_focus=False):
                yield Panel("forgetting", "Forgotten and preserved", _ORDER, id="view")
                yield Panel("forgetting", "", _ORDER, id="next-view")
            with VerticalScroll(id="right", can_focus=False):
                yield Panel("fm", "Accuracy on step k", id="accuracy")
                yield _Loss([], id="loss")
                yield Panel("fm", "Classes of each step", id="classes")
                yield Panel("forgetting", "Notes", id="remarks")
        yield Static(id="fall")

    def on_mount(self) -> None:
        self.query_one(_Loss).border_title = "Loss"
        self._follower = _Follower(self._run, self.ui.jobs)
        self.follow(self._follower.read, self._draw, 0.25)

    def _draw(self, state: _State) -> None:
        self._state, job = state, self._follower.job
        self.heading(state.title, state.context)
        self._draw_status(state)
        self._draw_charts()
        self.show("#story", self._story(state))
        notes = []
        if results := state.results:
            self.show("#accuracy", Matrix(results))
            self.show("#classes", _classes(results))
            notes = [one_run.kept_sentence(results), *results.notes]
            notes += one_run.seed_note(results, state.controls)
        self.show("#remarks", "\n".join(filter(None, [*notes, state.command])))
        if losses := [loss for _, loss in sorted(state.losses.items())]:
            curve = self.query_one(_Loss)
            curve.data = losses
            curve.border_subtitle = f"{max(losses):z.2f} at most, {losses[-1]:z.2f} now"
        self.refresh_bindings()
        if job and job.base and state.status == "finished":
            base, job.base = job.base, None
            self.app.switch_screen(compared([base, self._run]))

    def _story(self, state: _State) -> str:
        """What is happening and what to watch, and at the end what the run showed."""
        if state.status == "finished" and state.results:
            offer = " Press m to try a remedy." if self.check_action("remedy", ()) else ""
            return one_run.outcome(state.results) + offer
        if state.tracked or state.status not in ("starting", "running"):
            return ""
        if (job := self._follower.job) and job.base:
            return _STORY["remedy"]
        step = state.progress.get("step", 1)
        doing = "measuring" if state.progress.get("doing") == "measuring" else "learning"
        return _STORY["first" if step == 1 else doing].format(step=step)

    def _draw_status(self, state: _State) -> None:
        details = f" on {state.device}" if state.device else ""
        if state.status == "running" and (now := state.progress):
            if state.tracked:
                details += f": step {now['step']}, {now['doing']}"
            else:
                details += f": step {now['step']}/{state.steps}, {now['doing']}"
                details += f", {duration(now['left'])} left"
        status = state.status, STATUS_STYLES.get(state.status, "bold")
        self.show("#status", Text.assemble(status, printable(details)))
        done = 1 if state.status == "finished" else state.progress.get("done")
        self.query_one(ProgressBar).progress = done or 0
        self.query_one(ProgressBar).display = not state.tracked
        self.query_one(_Loss).display = bool(state.losses)
        self.query_one("#message").display = state.status == "failed"
        again = "" if state.tracked else ", or r to try again"
        self.show("#message", f"{state.cause}\nPress l for the log{again}.")

    def _draw_charts(self) -> None:
        """The chosen view and, on a tall screen, the next one too."""
        state = self._state
        self.query_one("#next-view").set_class(bool(state.pairs), "filled")
        if not (state.pairs and state.results):
            waiting = "An interaction is an effect that needs some patches of an image together. "
            if state.status in ("starting", "running"):
                return self.show("#view", waiting + "Bars appear once a second step is measured.")
            return self.show(
                "#view", waiting + "None is measured: that takes two steps and probes."
            )
        pair = self._pair if self._pair in state.pairs else None
        charts = _views(state.results, state.controls, pair)
        for place, panel in enumerate(self.query("#left Panel").results(Panel)):
            chart = charts[(self._view + place) % len(charts)]
            panel.topic, panel.border_title = chart.topic, Text(chart.title)
            self.show(panel, Bars(chart))
        self.show("#fall", one_run.fall_sentence(state.results, pair))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        state = self._state
        match action:
            case "view" | "pair" | "inspect":
                return bool(state.pairs)
            case "remedy":
                is_baseline = state.results is not None and state.results.learner == "finetune"
                return is_baseline and bool(state.pairs) and state.status == "finished"
            case "stop":
                return not state.tracked and state.status in ("starting", "running")
            case "resume":
                return not state.tracked and state.status in ("stopped", "failed")
        return True

    def action_view(self) -> None:
        self._view += 1
        self._draw_charts()

    def action_pair(self, by: int) -> None:
        pairs = [None, *self._state.pairs]
        place = pairs.index(self._pair) + by if self._pair in pairs else 0
        self._pair = pairs[place % len(pairs)]
        self._draw_charts()

    def action_inspect(self) -> None:
        pairs = self._state.pairs
        longest = max(pair for pair in pairs if pair[0] == 1)
        chosen = next((pair for pair in pairs if pair == self._pair), longest)
        self.app.push_screen(ImagePage(self._run, pairs, chosen))

    def action_remedy(self) -> None:
        self.ui.launch(lambda: jobs.remedy(self._run, self.ui.out))

    def action_stop(self) -> None:
        if (job := self._follower.job) and job.status == "running":
            self.app.run_worker(job.stop, thread=True)
        elif self._state.status == "running":
            try:
                self._run.request_stop()
            except OSError as error:
                self.ui.complain(error)

    def action_resume(self) -> None:
        def job() -> jobs.Job:
            if self._follower.job:  # the user's own command
                return self._follower.job
            jobs.check_resumable(self._run)
            return jobs.resumption(self._run)

        self.ui.launch(job, instead_of=self)

    def action_log(self) -> None:
        log = jobs.tail(self._run.folder / "log.txt") or f"$ {self._state.command}"
        self.app.push_screen(Sheet("Log", as_text(f"{log}\n\n{self._state.trace}".strip())))


def _views(
    results: Results, controls: one_run.Controls, pair: tuple[int, int] | None
) -> list[Chart]:
    """The charts that the key v goes through. An older run has none among the old classes."""
    charts = [
        one_run.forgetting_chart(results, controls, pair, "share"),
        one_run.forgetting_chart(results, controls, pair, "mean"),
        one_run.strength_chart(results),
        one_run.forgetting_chart(results, controls, pair, "total"),
    ]
    return [chart for chart in charts if chart]


def _classes(results: Results) -> Table:
    table = Table.grid(padding=(0, 1))
    for k, names in enumerate(one_run.classes_by_step(results), 1):
        table.add_row(Text(str(k), "bold"), Text(printable(", ".join(names)), overflow="fold"))
    return table
