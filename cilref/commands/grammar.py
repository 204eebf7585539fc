"""The command line's grammar. The terminal UI checks its form with the same parser."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NoReturn

from cilref import __version__
from cilref.commands import paths
from cilref.commands.options import ANALYZE_OPTIONS, EXEMPLAR_FREE, LEARNERS, Options, flag
from cilref.config import BACKBONES, InputError
from cilref.reproduce.targets import TARGETS, Request

_SECOND_STUDY = ("init_epochs", "pseudo_count", "donor")
_SD = "show the standard deviation over the seeds, in place of the 95%% interval"
_RUN_FOLDER = "the run's folder (default: one under runs/, named after its settings)"
_RUNS_FOLDER = "the folder that holds the runs and their reports (default runs/)"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parser() -> argparse.ArgumentParser:
    about = "Measure what a network forgets in class-incremental learning, as interactions."
    top = _Parser(prog="cilref", description=about)
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=help, description=help, allow_abbrev=False)

    _tui(command("tui", "Start, follow and browse runs in the terminal."))
    _reproduce(command("reproduce", "Make a table or figure of the paper."))
    _train(command("train", "Train one model, and measure what it forgets."))
    _explain(command("explain", "Show what a run forgot about one image."))
    _analyze(command("analyze", "Measure checkpoints that were trained elsewhere."))
    _compare(command("compare", "Compare what several runs forget."))
    _factors(command("factors", "Find which choices explain accuracy."))
    _bench(command("bench", "Time the fast paths beside the plain ones."))
    command("download", "Download CIFAR-100 into the cache.")
    return top


def options(arguments: argparse.Namespace) -> Options:
    names = {setting.name for setting in fields(Options)}
    return Options(**{name: value for name, value in vars(arguments).items() if name in names})


def request(arguments: argparse.Namespace) -> Request:
    """What `reproduce` is asked for."""
    if arguments.claims is not None:
        name = "claims"
    elif arguments.table:
        name = f"table {arguments.table}"
    else:
        name = f"figure {arguments.figure}"
    usual_seeds = 3 if name == "claims" else 1
    asked = Request(
        name,
        options(arguments),
        arguments.seeds or usual_seeds,
        learners=tuple(arguments.learners),
        splits=tuple(arguments.splits),
        backbones=tuple(arguments.backbones),
        imagenet=arguments.imagenet,
        claims=tuple(sorted(set(arguments.claims or ()))),
    )
    if asked.target.data == "imagenet" and "size" not in arguments:
        return replace(asked, options=replace(asked.options, size=224))
    return asked


def _tui(command: argparse.ArgumentParser) -> None:
    _out(command, _RUNS_FOLDER)
    _add_options(command, ["data", "scale", "device"])


def _reproduce(command: argparse.ArgumentParser) -> None:
    _out(command, _RUNS_FOLDER)
    target = command.add_mutually_exclusive_group(required=True)
    for kind in ("table", "figure"):
        numbers = [int(name.split()[1]) for name in TARGETS if name.startswith(kind)]
        target.add_argument(flag(kind), type=int, choices=numbers, help=f"the paper's {kind}")
    target.add_argument(
        "--claims", type=int, nargs="*", choices=range(1, 8), metavar="N",
        help="test all seven of the paper's claims, or only these (on 3 seeds by default)",
    )  # fmt: skip
    add = command.add_argument
    add("--imagenet", action="store_true", help="make the ImageNet panel of Figure 2 or 8")
    add("--sd", action="store_true", help=_SD)
    _grid_flags(command)
    _several(command, "learner", f"the learners to compare, among {', '.join(LEARNERS)}")
    _several(command, "split", "how to divide the classes into steps, such as b0-5 or 6+2+2")
    _several(command, "backbone", f"the networks: {', '.join(BACKBONES)}", tuple(BACKBONES))
    _add_training(command, without=("learner", "split", "backbone", "penalty"))


def _train(command: argparse.ArgumentParser) -> None:
    _out(command, _RUN_FOLDER)
    _add_training(command)


def _explain(command: argparse.ArgumentParser) -> None:
    _out(command, "where to save the report (default: in the run's folder)")
    add = command.add_argument
    add("run", type=paths.one_path, metavar="RUN", help="the run's folder")
    steps = "compare the networks after steps K and T (default: the first and the last)"
    add("--steps", type=int, nargs=2, metavar=("K", "T"), help=steps)
    add("--probe", type=int, default=1, metavar="N", help="use step K's N-th image (default 1)")
    add("--visible", metavar="LETTERS", help="mask all but these patches, such as ACD")


def _analyze(command: argparse.ArgumentParser) -> None:
    _out(command, _RUN_FOLDER)
    add = command.add_argument
    builds = "a function that takes the class counts of the steps so far, and returns the model"
    add("--model", required=True, metavar="FILE.py:build", help=builds)
    in_order = "one checkpoint for each step, in order"
    add(
        "--checkpoints", required=True, nargs="+", action=paths.Paths, metavar="FILE", help=in_order
    )
    add("--weights", metavar="NAME", help="which weights to read, if a checkpoint has several sets")
    for name in ("mean", "std"):
        normalises = f"the {name} by which the model's training normalised pixels in 0..1"
        add(flag(name), type=float, nargs="+", metavar="X", help=normalises)
    by_id = "the model's output i is the class with id i, and not the i-th class learned"
    add("--original-ids", action="store_true", help=by_id)
    add("--name", help="what to call the run in lists and legends")
    _add_options(command, ANALYZE_OPTIONS)


def _compare(command: argparse.ArgumentParser) -> None:
    _out(command, "where to save the report (default: beside BASE)")
    add = command.add_argument
    add(
        "base",
        action=paths.BaseAndRuns,
        metavar="BASE",
        help="the run that the others are compared with",
    )
    pooled = "more runs; those that differ only in seed and class order are pooled"
    add("runs", type=Path, nargs="*", action=paths.MorePaths, metavar="RUN", help=pooled)
    add("--sd", action="store_true", help=_SD)


def _bench(command: argparse.ArgumentParser) -> None:
    _out(command, "save the table here")
    add = command.add_argument
    add("--quick", action="store_true", help="time only what fits in two minutes")
    add("--only", nargs="+", metavar="ROW", default=[], help="time only these rows")
    _add_options(command, ["device"])


def _factors(command: argparse.ArgumentParser) -> None:
    _out(command, _RUNS_FOLDER)
    study = command.add_argument_group("to run the study of initial training (docs/factors.md)")
    _several(study, "data", "the data sets, each given as for train")
    _several(study, "init", "where backbones start: scratch, moco, a hub name or a file")
    _several(study, "learner", "bsil, dslda or fetril (default: all three)", tuple(EXEMPLAR_FREE))
    study.add_argument("--byol", metavar="FILE", help="also start from these BYOL weights")
    study.add_argument("--subsets", type=_count, metavar="N", help="cut each data set into N parts")
    study.add_argument("--size", type=int, metavar="N", help="the side of the images, in pixels")
    _grid_flags(study)
    shared = (
        "scale device backbone seed epochs init_epochs classes per_class test_per_class batch_size "
        "class_list mixed_precision pseudo_count donor probes"
    )
    _add_options(study, shared.split())

    table = command.add_argument_group("to analyse your own table of runs")
    table.add_argument(
        "--csv", type=paths.one_path, metavar="FILE", help="a table with one row for each run"
    )
    table.add_argument("--response", metavar="COLUMN", help="the column of numbers to explain")
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN", "default": []}
    table.add_argument(
        "--factors", help="the columns that may explain it, as categories", **columns
    )
    table.add_argument("--within", help="fit again for each value of these columns", **columns)


def _out(command: Any, help: str) -> None:
    command.add_argument("--out", type=paths.output_path, metavar="DIR", help=help)


def _grid_flags(command: Any) -> None:
    command.add_argument("--seeds", type=_count, metavar="N", help="run N seeds, from --seed up")
    at_once = "how many runs to do at once (default: as many as the machine has room for)"
    command.add_argument("--jobs", type=_count, metavar="N", help=at_once)
    command.add_argument("--dry-run", action="store_true", help="only estimate time and disk space")


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 1000):
        raise argparse.ArgumentTypeError(f"{text} is outside its limits, 1 to 1000")
    return int(text)


def _several(command: Any, name: str, help: str, choices: tuple[str, ...] | None = None) -> None:
    """A flag that takes several values, and may be repeated."""
    action = paths.MorePaths if name in ("data", "init") else "extend"
    rules: dict[str, Any] = {"nargs": "+", "action": action, "default": [], "metavar": name.upper()}
    command.add_argument(flag(name), dest=f"{name}s", choices=choices, help=help, **rules)


def _add_training(command: Any, without: tuple[str, ...] = ()) -> None:
    names = [setting.name for setting in fields(Options) if setting.name not in without]
    _add_options(command, [name for name in names if name not in _SECOND_STUDY])
    study = command.add_argument_group("for bsil, dslda and fetril (docs/factors.md)")
    _add_options(study, [name for name in names if name in _SECOND_STUDY])


def _add_options(command: Any, names: list[str]) -> None:
    """A flag that is not given stays out of the arguments, so it differs from any that is."""
    for setting in fields(Options):
        if setting.name in names:
            rules = {key: value for key, value in setting.metadata.items() if key != "within"}
            if setting.default is not None and setting.default is not False:
                rules["help"] += f" (default {setting.default})"
            command.add_argument(flag(setting.name), default=argparse.SUPPRESS, **rules)
