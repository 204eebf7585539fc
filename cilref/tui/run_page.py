"""The run screen: why one run forgot, live or finished, in a few named tabs."""

from typing import ClassVar

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import ProgressBar, Sparkline, Static

from cilref.reports.blocks import printable
from cilref.runs.progress import duration
from cilref.runs.store import Run
from cilref.tui import jobs, story
from cilref.tui.following import Follower, State
from cilref.tui.image_page import ImagePage
from cilref.tui.page import (
    BACK,
    EQUATION,
    STATUS_STYLES,
    TAB_KEYS,
    Panel,
    Sheet,
    TabbedPage,
    as_text,
)
from cilref.tui.report_page import compared


class RunPage(TabbedPage):
    ABOUT = "This is one run. ← and → move between its tabs. Leaving the screen does not stop it."
    TABS: ClassVar = {
        "why": "Why it forgot",
        "fading": "Step by step",
        "shares": "Fig. 2: shares",
        "amounts": "Fig. 2: amounts",
        "notes": "Notes",
    }
    BINDINGS: ClassVar = [
        *TAB_KEYS,
        Binding("down,j", "scroll(3)", "Scroll down", show=False),
        Binding("up,k", "scroll(-3)", "Scroll up", show=False),
        Binding("i", "inspect", "Image", tooltip="One image, and its interactions adding up"),
        Binding("m", "remedy", "Train DER", tooltip="Train DER, which forgets less, and compare"),
        Binding("g", "variables", "Regions", show=False, tooltip="Nine regions, or the patches"),
        EQUATION,
        Binding("s", "stop", "Stop", tooltip="Stop the run; it can resume"),
        Binding("r", "resume", "Resume", tooltip="Go on from the last saved point"),
        Binding("l", "log", "Log", show=False, tooltip="The command, its output and its errors"),
        BACK,
    ]

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._state = State()

    def body(self) -> ComposeResult:
        with Horizontal(id="state"):
            yield Static(id="status")
            yield Static(id="loss-now")
            yield Sparkline([], id="loss")
            yield ProgressBar(1, show_eta=False)
        yield Static(id="message")
        yield self.tab_bar()
        with VerticalScroll(id="story", can_focus=False), Horizontal(id="columns"):
            with Vertical(id="left"):
                yield Panel(id="causes", classes="why")
                yield Panel(id="accuracy", classes="why")
                yield Panel(id="fading", classes="fading")
            with Vertical(id="right"):
                yield Panel(id="shares", classes="shares")
                yield Panel(id="amounts", classes="amounts")
                yield Panel(id="notes", classes="notes")

    def on_mount(self) -> None:
        self._follower = Follower(self._run, self.ui.jobs)
        self.tab_changed()
        self.follow(self._follower.read, self._draw, 0.25)

    def topic(self) -> str:
        return {"why": "causes", "notes": "fm"}.get(self.tab, "forgetting")

    def tab_changed(self) -> None:
        for panel in self.query(Panel):
            panel.set_class(panel.has_class(self.tab), "chosen")
        self.query_one("#story").scroll_home(animate=False)
        self.set_class(self.tab == "amounts", "on-amounts")

    def _draw(self, state: State) -> None:
        self._state = state
        self.heading(state.title, state.context)
        self._draw_status(state)
        self._draw_loss(state)
        for name, part in story.parts(state).items():
            panel = self.query_one(f"#{name}", Panel)
            panel.border_title = Text(part.title)
            self.show(panel, Group(*part.content))
        self.refresh_bindings()
        job = self._follower.job
        if job and job.base and state.status == "finished":
            self.app.switch_screen(compared([job.base, self._run]))
            job.base = None

    def _draw_status(self, state: State) -> None:
        status = state.status, STATUS_STYLES.get(state.status, "bold")
        self.show("#status", Text.assemble(status, printable(self._details(state))))
        bar = self.query_one(ProgressBar)
        bar.progress = state.progress.get("done") or 0
        bar.display = not state.tracked and state.status != "finished"
        if state.status == "failed":
            again = "" if state.tracked else ", or r to try again"
            self.say(f"{state.cause}\nPress l for the log{again}.")

    def _details(self, state: State) -> str:
        """What it is doing, or once it has finished, what to do next."""
        now = state.progress
        if state.status == "running" and now and state.tracked:
            return f": step {now['step']}, {now['doing']}"
        if state.status == "running" and now:
            return (
                f": step {now['step']}/{state.steps}, {now['doing']}, {duration(now['left'])} left"
            )
        if self.check_action("remedy", ()):
            return ". Press i to follow one image, or m to train DER, which forgets less."
        if state.status == "finished" and state.pairs:
            return ". Press i to follow one image."
        return f" on {state.device}" if state.device else ""

    def _draw_loss(self, state: State) -> None:
        losses = [loss for _, loss in sorted(state.losses.items())]
        self.query_one("#state").set_class(bool(losses) and state.is_live, "learning")
        if losses:
            self.query_one(Sparkline).data = losses
            self.show("#loss-now", f"loss {losses[-1]:z.2f}")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        state = self._state
        is_measured = state.status == "finished" and bool(state.pairs)
        match action:
            case "inspect":
                return bool(state.pairs)
            case "remedy":
                return is_measured and bool(state.results and state.results.learner == "finetune")
            case "variables":
                return is_measured and state.can_switch
            case "stop":
                return not state.tracked and state.is_live
            case "resume":
                return not state.tracked and state.status in ("stopped", "failed")
        return True

    def action_inspect(self) -> None:
        can_switch = self.check_action("variables", ())
        self.app.push_screen(ImagePage(self._run, self._state.pairs, can_switch))

    def action_remedy(self) -> None:
        self.ui.launch(lambda: jobs.remedy(self._run, self.ui.out))

    async def action_variables(self) -> None:
        await self.ui.start(lambda: jobs.other_variables(self._run))

    def action_stop(self) -> None:
        job = self._follower.job
        if job and job.status == "running":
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
