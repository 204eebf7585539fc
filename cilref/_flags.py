"""The command line's grammar. The terminal UI checks its form with the same parser."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from cilref import __version__
from cilref.config import BACKBONES, InputError, Options, flag
from cilref.paper import _TARGETS, _Request

ANALYZE = (
    "data device split classes size class_list class_order batch_size probes probe_seed "
    "probe_images variables patches other_cells precision"
).split()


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
            added.add_argument(
                "--out", type=lambda p: Path(p).expanduser(), metavar="DIR", help=out
            )
        return added

    tui = command("tui", "launch, follow and browse runs", "where the runs are (default runs/)")
    _add_options(tui, ["data", "scale", "device"])

    reproduce = command(
        "reproduce", "a table or figure of the paper", "holds a folder for each run (default runs/)"
    )
    target = reproduce.add_mutually_exclusive_group(required=True)
    for kind in ("table", "figure"):
        numbers = [int(name.split()[1]) for name in _TARGETS if name.startswith(kind)]
        target.add_argument(flag(kind), type=int, choices=numbers)
    reproduce.add_argument(
        "--imagenet", action="store_true", help="the ImageNet panels of Figure 2 or 8"
    )
    reproduce.add_argument(
        "--seeds", type=int, default=1, metavar="N", help="average N seeds, from --seed up"
    )
    reproduce.add_argument(
        "--dry-run", action="store_true", help="list the runs, with time and disk"
    )
    for name in ("learner", "split", "backbone"):
        choices = tuple(BACKBONES) if name == "backbone" else None
        reproduce.add_argument(
            flag(name), dest=f"{name}s", nargs="+", action="extend", default=[], choices=choices,
            metavar=name.upper(), help="use these in place of the target's own",
        )  # fmt: skip
    narrowed = ("learner", "split", "backbone", "penalty")
    _add_options(reproduce, [f.name for f in fields(Options) if f.name not in narrowed])

    train = command("train", "one run", "the run's folder (default: one under runs/)")
    _add_options(train, [f.name for f in fields(Options)])

    explain = command(
        "explain",
        "one image: what was forgotten of it",
        "where to save (default: in the run's folder)",
    )
    explain.add_argument("run", type=Path, metavar="RUN")
    explain.add_argument(
        "--steps", type=int, nargs=2, metavar=("K", "T"), help="default: first and last"
    )
    explain.add_argument(
        "--probe", type=int, default=1, metavar="N", help="which of step K's probes, from 1"
    )
    explain.add_argument(
        "--visible", metavar="LETTERS", help="patches for Theorem 2, such as ACD (default: all)"
    )

    analyze = command(
        "analyze",
        "measure checkpoints trained elsewhere",
        "the run's folder (default: one under runs/)",
    )
    analyze.add_argument(
        "--model", required=True, metavar="FILE.py:build", help="build(steps) returns the module"
    )
    analyze.add_argument(
        "--checkpoints",
        required=True,
        nargs="+",
        type=Path,
        metavar="FILE",
        help="one for each step, in order",
    )
    for name in ("mean", "std"):
        analyze.add_argument(
            flag(name), type=float, nargs="+", metavar="X", help="normalisation of pixels in 0..1"
        )
    analyze.add_argument(
        "--original-ids",
        action="store_true",
        help="output i is the class of id i, not the i-th learned",
    )
    _add_options(analyze, ANALYZE)

    compare = command(
        "compare", "Eq. 6 and ΔFM between runs", "where to save (default: beside BASE)"
    )
    compare.add_argument("base", type=Path, metavar="BASE")
    compare.add_argument("runs", type=Path, nargs="+", metavar="RUN")

    factors = command("factors", "which factors explain a table of runs", "default: runs/")
    factors.add_argument("--csv", required=True, type=Path, metavar="FILE", help="a row a run")
    factors.add_argument("--response", required=True, metavar="COLUMN", help="what to explain")
    columns: dict[str, Any] = {"nargs": "+", "metavar": "COLUMN"}
    factors.add_argument("--factors", required=True, help="taken as categorical", **columns)
    factors.add_argument("--within", default=[], help="refit in each level of these", **columns)

    bench = command("bench", "speed, side by side with the baselines", "also save the table here")
    bench.add_argument("--quick", action="store_true", help="the rows that fit in two minutes")
    bench.add_argument("--only", nargs="+", metavar="ROW", default=[], help="rows to run, by name")
    _add_options(bench, ["device"])

    command("download", "fetch CIFAR-100 into the cache")
    return top


def options(arguments: argparse.Namespace) -> Options:
    names = {setting.name for setting in fields(Options)}
    return Options(**{name: value for name, value in vars(arguments).items() if name in names})


def request(arguments: argparse.Namespace) -> _Request:
    name = f"table {arguments.table}" if arguments.table else f"figure {arguments.figure}"
    narrowed = {key: tuple(getattr(arguments, key)) for key in ("learners", "splits", "backbones")}
    return _Request(
        name, options(arguments), arguments.seeds, imagenet=arguments.imagenet, **narrowed
    )


def _add_options(command: argparse.ArgumentParser, names: list[str]) -> None:
    for setting in fields(Options):
        if setting.name in names:
            rules = {key: value for key, value in setting.metadata.items() if key != "within"}
            if setting.default is not None and setting.default is not False:
                rules["help"] += f" (default {setting.default})"
            command.add_argument(flag(setting.name), default=setting.default, **rules)
