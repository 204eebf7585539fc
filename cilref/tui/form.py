"""The form for a run, a table or a figure. It writes a command, and the parser checks that."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from rich.table import Table
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, VerticalScroll
from textual.suggester import SuggestFromList
from textual.widgets import Input, Label, Select, Static

from cilref.commands import shell
from cilref.commands.options import LEARNERS, SCALES, Options
from cilref.config import BACKBONES, PENALTIES, InputError
from cilref.reproduce import targets
from cilref.runs.planning import Plan
from cilref.splits import split_name
from cilref.tui import jobs
from cilref.tui.page import BACK, Page, Panel, in_words
from cilref.tui.topics import LEARNER_LINES

_HINTS = {  # a short terminal shows those of the learner and the penalty
    "what": "A table or a figure of the paper takes several runs.",
    "learner": "",
    "data": "Give cifar100, shapes, a folder of class folders or an .npz file.",
    "split": "b0-5 is five equal steps. You can also give sizes, such as 6+2+2.",
    "backbone": "This is the network that turns an image into features.",
    "penalty": "low or high trains a model that keeps to those orders (Eq. 10).",
    "scale": "This sets the defaults. The paper's scale needs a GPU.",
    "seed": "It draws the first weights and the order of the batches.",
    "more": "Any other flag goes here, such as --epochs 4 or --regions 3.",
}
_THE_PAPERS = "as in the paper"


class Form(Page):
    ABOUT = (
        "Tab moves between the fields, and a dim value is the default. The command below them "
        "does the same from a shell. The penalty is none, low, high, or two shares M1 M2. In a "
        "text field, F1 helps, F2 opens the playground and Ctrl+Q quits."
    )
    BINDINGS: ClassVar = [
        Binding("ctrl+r", "start", "Start", tooltip="Run the command, as Enter in a field does"),
        BACK,
    ]

    def body(self) -> ComposeResult:
        with Horizontal():
            with VerticalScroll(id="fields", can_focus=False):
                for name, field in self._fields().items():
                    field.id = name
                    field.compact = True
                    yield Horizontal(Label(name.capitalize()), field, classes="field")
                    yield Static(_HINTS[name], id=f"{name}-hint", classes="hint", markup=False)
                yield Static(id="verdict")
                yield Static(id="command")
            yield Panel("The learners", id="learners")

    def _fields(self) -> dict[str, Any]:
        options = self.ui.options
        papers = [(f"{name.capitalize()}: {t.title}", name) for name, t in targets.TARGETS.items()]
        return {
            "what": Select([("One run", "run"), *papers], allow_blank=False),
            "learner": Select.from_values(LEARNERS, prompt=Options.learner),
            "data": Input(options.data, suggester=SuggestFromList(["cifar100", "shapes"])),
            "split": Input(),
            "backbone": Select.from_values(BACKBONES, prompt=SCALES[options.scale].backbones[0]),
            "penalty": Input(placeholder="none", suggester=SuggestFromList(PENALTIES)),
            "scale": Select.from_values(SCALES, allow_blank=False, value=options.scale),
            "seed": Input(placeholder=str(Options.seed)),
            "more": Input(),
        }

    def on_mount(self) -> None:
        self.heading("New", "a run, a table or a figure")
        learners = Table.grid(padding=(1, 2))
        for name in LEARNERS:
            learners.add_row(Text(name, "bold"), LEARNER_LINES[name])
        self.show("#learners", learners)
        if not self.ui.options.data:
            self.run_worker(self._suggest_data, thread=True)

    def _suggest_data(self) -> None:
        data = jobs.data_at_hand(self.ui.out)
        self.app.call_from_thread(self._fill_in_data, data)

    def _fill_in_data(self, data: str) -> None:
        field = self.query_one("#data", Input)
        field.value = field.value or data

    @on(Input.Submitted)
    def action_start(self) -> None:
        self.ui.launch(partial(_prepare, self._values(), self.ui.out), instead_of=self)

    def _values(self) -> dict[str, str]:
        """An empty one takes its default."""
        values = {"device": self.ui.options.device or ""}
        for name in _HINTS:
            field: Any = self.query_one(f"#{name}")
            values[name] = field.value.strip() if isinstance(field.value, str) else ""
        if values["what"] != "run":  # a table or figure has its own penalties
            values["penalty"] = ""
        return values

    @on(Input.Changed)
    @on(Select.Changed)
    def _check(self) -> None:
        values = self._values()
        is_one_run = values["what"] == "run"
        default_learner = Options.learner if is_one_run else _THE_PAPERS
        self.query_one("#penalty").disabled = not is_one_run
        self.query_one("#learner", Select).prompt = default_learner
        self.show("#learner-hint", LEARNER_LINES.get(values["learner"] or default_learner, ""))
        self.follow(partial(_prepare, values, self.ui.out), self._accept, None, after=0.2)

    def _accept(self, job: jobs.Job) -> None:
        """The fields that are empty show what the command will take for them."""
        splits = dict.fromkeys(split_name(plan.config.steps) for plan in job.plans)
        backbones = dict.fromkeys(plan.config.backbone for plan in job.plans)
        self.query_one("#split", Input).placeholder = ", ".join(splits)
        backbone = self.query_one("#backbone", Select)
        if backbone.is_blank():
            backbone.prompt = ", ".join(backbones)
        summary = f"This takes {len(job.runs)} runs." if job.report else _summary(job.plans[0])
        self.query_one("#verdict").remove_class("bad")
        self.show("#verdict", f"✓ {summary} Ctrl+R starts.")
        self.show("#command", f"$ {shell.command(job.words)}")

    def failed(self, error: Exception) -> None:
        self.query_one("#verdict").add_class("bad")
        self.show("#verdict", f"✗ {in_words(error)}")
        self.show("#command", "")


def _summary(plan: Plan) -> str:
    config = plan.config
    schedule = f"for {config.epochs} epochs each" if config.epochs else "on the paper's schedule"
    return (
        f"It learns {len(config.classes)} classes in {len(config.steps)} steps, {schedule}, and "
        f"measures {plan.probing.probes} images a step on {plan.probing.variables_name}."
    )


def _prepare(values: dict[str, str], out: Path) -> jobs.Job:
    words = ["train"] if values["what"] == "run" else ["reproduce", *f"--{values['what']}".split()]
    for name in ("learner", "data", "split", "backbone", "scale", "seed", "device"):
        value = values[name]
        if value.startswith("-"):
            words.append(f"--{name}={value}")
        elif value:
            words += [f"--{name}", value]
    words += _penalty_flag(values["penalty"].lower())
    words += shlex.split(values["more"].replace("\\", "\\\\"))
    return jobs.prepare(words, out)


def _penalty_flag(text: str) -> list[str]:
    if text in ("", "none"):
        return []
    if text in PENALTIES:
        return ["--penalty", *(f"{share:g}" for share in PENALTIES[text])]
    shares = text.replace(",", " ").split()
    if len(shares) != 2:
        raise InputError("The penalty is none, low, high, or two shares such as 0 0.3.")
    return ["--penalty", *shares]
