"""The form for a run, a table or a figure. It writes a command, and the parser checks that."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Grid, VerticalScroll
from textual.suggester import SuggestFromList
from textual.widgets import Input, Label, Select, Static

from cilref import config
from cilref.commands import shell
from cilref.commands.options import LEARNERS, SCALES
from cilref.reproduce import targets
from cilref.tui import jobs
from cilref.tui.page import BACK, Page, in_words


class Form(Page):
    ABOUT = (
        "Tab moves between the fields, and an empty one takes its default. The command below them "
        "does the same from a shell. Any other flag of train or reproduce goes in the last field."
    )
    BINDINGS: ClassVar = [
        Binding("ctrl+r", "start", "Start", tooltip="Run the command, as Enter in a field does"),
        BACK,
    ]

    def body(self) -> ComposeResult:
        named = [(f"{name.capitalize()}: {t.title}", name) for name, t in targets.TARGETS.items()]
        options, data = self.ui.options, SuggestFromList(["cifar100", "shapes"])
        fields = {
            "what": Select([("One run", "run"), *named], allow_blank=False),
            "learner": Select.from_values(LEARNERS, prompt="default"),
            "data": Input(options.data, "cifar100, shapes, a folder or an .npz", suggester=data),
            "split": Input(placeholder="b0-5, b50-10 or sizes such as 6+2+2"),
            "backbone": Select.from_values(config.BACKBONES, prompt="the scale's"),
            "penalty": Input(placeholder="none, or M1 M2 such as 0 0.3 or 0.7 1"),
            "scale": Select.from_values(SCALES, allow_blank=False, value=options.scale),
            "seed": Input(placeholder="1"),
            "more": Input(placeholder="other flags, such as --epochs 4"),
        }
        with VerticalScroll(can_focus=False):
            with Grid(id="fields"):
                for name, field in fields.items():
                    field.id, field.compact = name, True  # type: ignore[attr-defined]
                    yield Label(name.capitalize())
                    yield field
            yield Static(id="verdict")
            yield Static(id="command")

    def on_mount(self) -> None:
        self.heading("New", "a run, a table or a figure")
        if not self.ui.options.data:
            self.run_worker(self._suggest_data, thread=True)

    def _suggest_data(self) -> None:
        data, field = jobs.data_at_hand(self.ui.out), self.query_one("#data", Input)
        self.app.call_from_thread(lambda: setattr(field, "value", field.value or data))

    @on(Input.Submitted)
    def action_start(self) -> None:
        self.ui.launch(partial(_prepare, self._values(), self.ui.out), instead_of=self)

    def _values(self) -> dict[str, str]:
        fields: list[Any] = [*self.query(Input), *self.query(Select)]
        values = {str(f.id): f.value.strip() for f in fields if isinstance(f.value, str)}
        if values["what"] != "run":  # a table or figure has its own penalties
            values["penalty"] = ""
        return values | {"device": self.ui.options.device or ""}

    @on(Input.Changed)
    @on(Select.Changed)
    def _check(self) -> None:
        values = self._values()
        self.query_one("#penalty").disabled = values["what"] != "run"
        self.follow(partial(_prepare, values, self.ui.out), self._accept, None, after=0.2)

    def _accept(self, job: jobs.Job) -> None:
        runs = f"{len(job.runs)} runs" if job.report else job.title
        self.query_one("#verdict").remove_class("bad")
        self.show("#verdict", f"✓ {runs}. Ctrl+R starts.")
        self.show("#command", f"$ {shell.command(job.words)}")

    def failed(self, error: Exception) -> None:
        self.query_one("#verdict").add_class("bad")
        self.show("#verdict", f"✗ {in_words(error)}")
        self.show("#command", "")


def _prepare(values: dict[str, str], out: Path) -> jobs.Job:
    words = ["train"] if values["what"] == "run" else ["reproduce", *f"--{values['what']}".split()]
    for name in ("learner", "data", "split", "backbone", "scale", "seed", "device"):
        if value := values.get(name):
            words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
    if values["penalty"] not in ("", "none"):
        words += ["--penalty", *values["penalty"].replace(",", " ").split()]
    return jobs.prepare(words + shlex.split(values["more"].replace("\\", "\\\\")), out)
