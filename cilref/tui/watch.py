"""One run, live or finished."""

import asyncio
from contextlib import suppress
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import ProgressBar, Sparkline, Static

from cilref.reports import views
from cilref.reports.report import Chart, duration, past_rounding_floor
from cilref.reports.terminal import Bars, Matrix, cell_text
from cilref.runs.results import VIEWS, Results
from cilref.runs.store import Run
from cilref.tui import jobs
from cilref.tui.dialogs import Sheet
from cilref.tui.follower import Follower, State
from cilref.tui.inspector import Inspect
from cilref.tui.page import BACK, EQUATION, STATUS_STYLES, Page, Panel
from cilref.tui.reading import compared

_STORY = {
    "first": "Step 1: a new network learns the first classes. Watch the loss fall.",
    "learning": "Step {step}: the same network learns new classes. Watch row 1 of the accuracy, "
    "which is how well it still knows the first ones.",
    "measuring": "Masking old images, to see which interactions step {step}'s network has kept. "
    "Watch how far each bar passes ○, the chance level.",
    "remedy": "DER keeps its old backbones and a few old images. Watch row 1 of the accuracy hold "
    "up better. The comparison opens at the end.",
}


class _Loss(Sparkline, can_focus=True):
    topic = "loss"


class Watch(Page):
    ABOUT = "One run. Tab moves between its charts. Leaving this screen does not stop it."
    BINDINGS: ClassVar = [
        Binding("v", "view", "View", tooltip="Shares, the paper's mean per subset, or totals"),
        Binding("p", "pair(1)", "Pair", tooltip="All step pairs, then each pair (k, t) in turn"),
        Binding("P", "pair(-1)", "Previous pair", show=False),
        Binding("i", "inspect", "Inspect", tooltip="One probe image and its interactions"),
        Binding(
            "m", "remedy", "Method", tooltip="Run DER, which forgets less, and compare the two"
        ),
        EQUATION,
        Binding("s", "stop", "Stop", tooltip="Stop the run; it can resume"),
        Binding("r", "resume", "Resume", tooltip="Go on from the last saved point"),
        Binding("a", "swap", "Accuracy", show=False, tooltip="When narrow, swap the panes"),
        Binding("l", "log", "Log", show=False, tooltip="The command, its output and its errors"),
        BACK,
    ]

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.state = run, State()
        self._view, self._pair = "share", (0, 0)  # (0, 0) is all pairs
        self._controls: views.Controls = {}

    def body(self) -> ComposeResult:
        with Horizontal(id="state"):
            yield Static(id="status")
            yield ProgressBar(1, show_eta=False)
        yield Static(id="message")
        yield Static(id="story")
        with Horizontal(id="panes"):
            with Vertical(id="left"):
                yield Panel("forgetting", "Forgotten and preserved", id="bars")
                yield Panel("strength", "Strength of each order", id="strength")
            with VerticalScroll(id="right", can_focus=False):
                yield Panel("fm", "Accuracy on step k", id="accuracy")
                yield Panel("fm", "Classes", id="classes")
                yield _Loss([], id="loss")
        yield Static(id="scores")
        yield Static(id="remark")

    def on_mount(self) -> None:
        self.query_one("#loss").border_title = "Loss"
        self._follower = Follower(self.run, self.ui.jobs)
        self.follow(self._follower.read, self._draw, 0.25)

    def _draw(self, state: State) -> None:
        before, self.state = self.state, state
        results = state.results
        if (results and results.probing) != (before.results and before.results.probing):
            self._controls = {}
        if state.pairs != before.pairs:
            self._find_controls()
        self.heading(state.title, state.context)
        self._draw_status(state)
        self._draw_bars()
        self.show("#story", _story(state, self._can_remedy, self._base))
        if results:
            self._draw_scores(results)
        if losses := [loss for _, loss in sorted(state.losses.items())]:
            curve = self.query_one(_Loss)
            curve.data = losses
            curve.border_subtitle = f"{max(losses):.2f} at most, {losses[-1]:.2f} now"
        notes = views.seed_note(results, self._controls) + results.notes if results else []
        self.show("#remark", "\n".join([*notes, f"$ {state.command}"] if state.command else notes))
        self.refresh_bindings()
        if (base := self._base) and state.status == "finished" and self._follower.job:
            self._follower.job.base = None
            self.app.switch_screen(compared([base, self.run]))

    @property
    def _base(self) -> Run | None:
        return job.base if (job := self._follower.job) else None

    @property
    def _can_remedy(self) -> bool:
        results = self.state.results
        is_baseline = results and results.learner == "finetune" and results.later_pairs
        return bool(is_baseline) and self.state.status == "finished"

    @work(exclusive=True, group="controls")
    async def _find_controls(self) -> None:
        """Apart from the other reading, since it may import torch. It can be done without."""
        controls: views.Controls = {}
        if results := self.state.results:
            with suppress(Exception):
                controls = await asyncio.to_thread(views.seed_controls, self.run, results)
        if controls != self._controls:
            self._controls = controls
            self._present(self.state, self._draw)

    def on_screen_resume(self) -> None:
        self._find_controls()  # a second seed may have finished meanwhile

    def _draw_status(self, state: State) -> None:
        status = Text.assemble((state.status, STATUS_STYLES.get(state.status, "bold")))
        if state.status == "running" and (now := state.progress):
            if state.tracked:
                status.append(f" step {now['step']}, {now['doing']}")
            else:
                left = duration(now["left"])
                status.append(f" step {now['step']}/{state.steps}, {now['doing']}, {left} left")
        self.show("#status", status)
        done = 1 if state.status == "finished" else state.progress.get("done", 0)
        self.query_one(ProgressBar).progress = done or 0
        self.query_one(ProgressBar).display = self.query_one(_Loss).display = not state.tracked
        self.query_one("#message").display = state.status == "failed"
        again = "" if state.tracked else ", or r to try again"
        self.show("#message", f"{state.cause}\nPress l for the log{again}.")

    def _draw_scores(self, results: Results) -> None:
        self.show("#accuracy", Matrix(results))
        self.show("#classes", _classes(results))
        fm, new, last = map(cell_text, (results.fm, results.just_learned, results.last_accuracy))
        self.show("#scores", f"FM {fm}, just learned {new}, last {last}; a shows more")
        if strength := results.strength:
            chart = Chart(
                "", {"strength": strength}, "strength", rounded=past_rounding_floor([results])
            )
            self.show("#strength", Bars(chart))

    def _draw_bars(self) -> None:
        pairs, panel = self.state.pairs, self.query_one("#bars", Panel)
        if not (pairs and self.state.results):
            text = "Nothing is measured: forgetting needs two steps, and probes."
            if self.state.status in ("starting", "running"):
                text = "Bars appear after the second step or, with frozen backbones, the last."
            return self.show("#bars", text)
        pair = self._pair if self._pair in pairs else None
        chart = views.forgetting_chart(self.state.results, self._controls, pair, self._view)
        panel.border_title = Text(chart.title)
        self.show(panel, Bars(chart))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "remedy":
            return self._can_remedy
        if action in ("view", "pair", "inspect"):
            return bool(self.state.pairs)
        usable = {"stop": ("starting", "running"), "resume": ("stopped", "failed")}
        if self.state.tracked and action in usable:
            return False
        return self.state.status in usable.get(action, [self.state.status])

    def action_view(self) -> None:
        names = list(VIEWS)
        self._view = names[(names.index(self._view) + 1) % len(names)]
        self._draw_bars()

    def action_pair(self, by: int) -> None:
        pairs = [(0, 0), *self.state.pairs]
        place = pairs.index(self._pair) + by if self._pair in pairs else 0
        self._pair = pairs[place % len(pairs)]
        self._draw_bars()

    def action_swap(self) -> None:
        self.toggle_class("swapped")
        self.query_one("#accuracy" if self.has_class("swapped") else "#bars").focus()

    def action_inspect(self) -> None:
        pairs = list(self.state.pairs)
        first = self._pair if self._pair in pairs else max(pair for pair in pairs if pair[0] == 1)
        self.app.push_screen(Inspect(self.run, pairs, first))

    def action_remedy(self) -> None:
        self.ui.launch(lambda: jobs.remedy(self.run, self.ui.out))

    def action_stop(self) -> None:
        if (job := self._follower.job) and job.status == "running":
            self.app.run_worker(job.stop, thread=True)
        elif self.state.status == "running":
            try:
                self.run.request_stop()
            except OSError as error:
                self.notify(str(error), severity="error", markup=False)

    def action_resume(self) -> None:
        def job() -> jobs.Job:
            if self._follower.job:  # the user's own command
                return self._follower.job
            jobs.check_resumable(self.run)
            return jobs.resumption(self.run)

        self.ui.launch(job, instead_of=self)

    def action_log(self) -> None:
        log = jobs.tail(self.run.folder / "log.txt") or f"$ {self.state.command}"
        self.app.push_screen(Sheet("Log", Text("\n\n".join([log, self.state.trace]).strip())))


def _story(state: State, can_remedy: bool, base: Run | None) -> str:
    """What is happening and what to watch, and at the end what the run showed."""
    if state.status == "finished" and state.results:
        return views.outcome(state.results) + (" Press m for a method that helps." * can_remedy)
    if state.tracked or state.status not in ("starting", "running"):
        return ""
    step = state.progress.get("step", 1)
    doing = "measuring" if state.progress.get("doing") == "measuring" else "learning"
    return _STORY["remedy" if base else "first" if step == 1 else doing].format(step=step)


def _classes(results: Results) -> Text:
    text = Text()
    for k, names in enumerate(views.classes_by_step(results), 1):
        text.append(f"{k:>2} ", "dim").append(", ".join(names) + "\n")
    return text
