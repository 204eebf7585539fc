"""The command line's grammar. The terminal UI checks its form with the same parser."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NoReturn

from cilref import __version__
from cilref.config import ANALYZE_OPTIONS, BACKBONES, EXEMPLAR_FREE, InputError, Options, flag
from cilref.reproduce.targets import TARGETS, Request

_SECOND_STUDY = ("init", "init_epochs", "pseudo_count", "donor")
_SD = "tables show mean ± SD over the seeds, in place of the 95%% interval"
_RUN_FOLDER = "the run's folder (default: one under runs/)"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="cilref", description="Catastrophic forgetting, order by order.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, help: str, out: str | None = None) -> Any:
        added = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        if out:
            added.add_argument("--out", type=_path, metavar="DIR", help=out)
        return added

    tui = command("tui", "launch, follow and browse runs", "where the runs are (default runs/)")
    _add_options(tui, ["data", "scale", "device"])

    holds = "holds a folder for each run (default runs/)"
    reproduce = command("reproduce", "a table or figure of the paper, or its claims", holds)
    target = reproduce.add_mutually_exclusive_group(required=True)
    for kind in ("table", "figure"):
        numbers = [int(name.split()[1]) for name in TARGETS if name.startswith(kind)]
        target.add_argument(flag(kind), type=int, choices=numbers)
    target.add_argument(
        "--claims", type=int, nargs="*", choices=range(1, 8), metavar="N",
        help="verdicts on the paper's seven claims, or on these; 3 seeds by default",
    )  # fmt: skip
    reproduce.add_argument("--imagenet", action="store_true", help="Figure 2 or 8 on ImageNet")
    _grid_flags(reproduce)
    reproduce.add_argument("--sd", action="store_true", help=_SD)
    for name in ("learner", "split", "backbone"):
        choices = tuple(BACKBONES) if name == "backbone" else None
        _several(reproduce, name, "use these in place of the target's own", choices)
    narrowed = ("learner", "split", "backbone", "penalty", "init", "init_epochs")
    _add_training(reproduce, without=narrowed)

    train = command("train", "one run", _RUN_FOLDER)
    _add_training(train)

    where = "where to save (default: in the run's folder)"
    add = command("explain", "one image: what was forgotten of it", where).add_argument
    add("run", type=Path, metavar="RUN")
    add("--steps", type=int, nargs=2, metavar=("K", "T"), help="default: first and last")
    add("--probe", type=int, default=1, metavar="N", help="which of step K's probes, from 1")
    add("--visible", metavar="LETTERS", help="patches for Theorem 2, such as ACD (default: all)")

    analyze = command("analyze", "measure checkpoints trained elsewhere", _RUN_FOLDER)
    add, files = analyze.add_argument, {"nargs": "+", "type": Path, "metavar": "FILE"}
    add("--model", required=True, metavar="FILE.py:build", help="build(steps) returns the module")
    add("--checkpoints", required=True, help="one for each step, in order", **files)
    add("--weights", metavar="NAME", help="which set to read, where a checkpoint holds several")
    for name in ("mean", "std"):
        add(flag(name), type=float, nargs="+", metavar="X", help="normalisation of pixels in 0..1")
    add("--original-ids", action="store_true", help="output i is class id i, not the i-th learned")
    add("--name", help="what lists and legends call the run")
    _add_options(analyze, ANALYZE_OPTIONS)

    where = "where to save (default: beside BASE)"
    add = command("compare", "Eq. 6 and ΔFM between runs", where).add_argument
    add("base", type=Path, metavar="BASE")
    add(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="those that differ only in seed are pooled",
    )
    add("--sd", action="store_true", help=_SD)

    _factors(command("factors", "the second study, or its analysis of any table", "default: runs/"))

    bench = command("bench", "speed, side by side with the baselines", "also save the table here")
    bench.add_argument("--quick", action="store_true", help="the rows that fit in two minutes")
    bench.add_argument("--only", nargs="+", metavar="ROW", default=[], help="rows to run, by name")
    _add_options(bench, ["device"])

    command("download", "fetch CIFAR-100 into the cache")
    return top


def options(arguments: argparse.Namespace) -> Options:
    names = {setting.name for setting in fields(Options)}
    return Options(**{name: value for name, value in vars(arguments).items() if name in names})


def request(arguments: argparse.Namespace) -> Request:
    name = f"table {arguments.table}" if arguments.table else f"figure {arguments.figure}"
    if claims := arguments.claims is not None:
        name = "claims"
    narrowed = {key: tuple(getattr(arguments, key)) for key in ("learners", "splits", "backbones")}
    seeds = arguments.seeds or (3 if claims else 1)
    numbers = tuple(sorted(set(arguments.claims or ())))
    asked = Request(
        name, options(arguments), seeds, imagenet=arguments.imagenet, claims=numbers, **narrowed
    )
    if asked.target.data == "imagenet" and "size" not in arguments:
        return replace(asked, options=replace(asked.options, size=224))
    return asked


def _factors(command: argparse.ArgumentParser) -> None:
    study = command.add_argument_group("the study; --scale sets the defaults")
    _several(study, "data", "the data sets, as for train")
    _several(study, "init", "scratch, moco, a hub name or a file; :partial or :full tunes it")
    _several(study, "learner", "default: all three", tuple(EXEMPLAR_FREE))
    study.add_argument("--byol", metavar="FILE", help="add BYOL's three strategies")
    study.add_argument("--subsets", type=_few, metavar="N", help="cut each data set into N")
    study.add_argument("--size", type=int, metavar="N", help="the side of the images, in pixels")
    _grid_flags(study)
    shared = (
        "scale device backbone seed epochs init_epochs classes per_class test_per_class batch_size "
        "class_list mixed_precision pseudo_count donor probes"
    )
    _add_options(study, shared.split())

    table = command.add_argument_group("or any table of runs")
    table.add_argument("--csv", type=Path, metavar="FILE", help="a row a run")
    table.add_argument("--response", metavar="COLUMN", help="what to explain")
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN", "default": []}
    table.add_argument("--factors", help="taken as categorical", **columns)
    table.add_argument("--within", help="refit in each level of these", **columns)


def _grid_flags(command: Any) -> None:
    command.add_argument("--seeds", type=_few, metavar="N", help="run N seeds, from --seed up")
    at_once = "runs at once (default: fill the cores or the GPUs, within memory)"
    command.add_argument("--jobs", type=_few, metavar="N", help=at_once)
    command.add_argument("--dry-run", action="store_true", help="list the runs, with time and disk")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _few(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 1000):
        raise argparse.ArgumentTypeError(f"{text} is outside its limits, 1 to 1000")
    return int(text)


def _several(command: Any, name: str, help: str, choices: tuple[str, ...] | None = None) -> None:
    """A flag that takes several values, and may be repeated."""
    rules = {"nargs": "+", "action": "extend", "default": [], "metavar": name.upper()}
    command.add_argument(flag(name), dest=f"{name}s", choices=choices, help=help, **rules)


def _add_training(command: Any, without: tuple[str, ...] = ()) -> None:
    names = [setting.name for setting in fields(Options) if setting.name not in without]
    _add_options(command, [name for name in names if name not in _SECOND_STUDY])
    study = command.add_argument_group("the second study's learners (docs/factors.md)")
    _add_options(study, [name for name in names if name in _SECOND_STUDY])


def _add_options(command: Any, names: list[str]) -> None:
    """A flag that is not given stays out of the arguments, so it differs from any that is."""
    for setting in fields(Options):
        if setting.name in names:
            rules = {key: value for key, value in setting.metadata.items() if key != "within"}
            if setting.default is not None and setting.default is not False:
                rules["help"] += f" (default {setting.default})"
            command.add_argument(flag(setting.name), default=argparse.SUPPRESS, **rules)
