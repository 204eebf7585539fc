"""What each command does. Each imports what it needs when it runs, so that `--help` is instant.

A handler takes the parsed arguments and a console. It may return the command's exit status.
"""

import atexit
import gc
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from rich.console import Console

from cilref.commands import grammar
from cilref.commands.meter import Meter
from cilref.commands.options import RUNS
from cilref.commands.showing import needs_download, say, show, with_data
from cilref.config import InputError
from cilref.data import cifar
from cilref.data.choosing import open_source
from cilref.reports.one_run import run_report
from cilref.reproduce import targets
from cilref.runs import planning
from cilref.runs.store import Run


def _train(arguments: Namespace, console: Console) -> None:
    options = grammar.options(arguments)
    planned = planning.plan(options, open_source(options), RUNS, arguments.out)
    if needs_download(options):  # bad input has been refused by now
        options = with_data(options, console)
        planned = planning.plan(options, open_source(options), RUNS, arguments.out)
    from cilref.commands import workers

    workers.run_one(planned, console)
    _show_run(planned.run, console)


def _reproduce(arguments: Namespace, console: Console) -> int:
    request = grammar.request(arguments)
    out = arguments.out or RUNS
    plans, notes = targets.runs_of(request, out)  # bad input is refused before any download
    if needs_download(request.options) and not arguments.dry_run:
        request = replace(request, options=with_data(request.options, console))
        plans, notes = targets.runs_of(request, out)
    from cilref.commands import capacity, dry_run, workers
    from cilref.reproduce import summaries

    jobs = capacity.jobs(plans, arguments.jobs)
    if arguments.dry_run:
        show(dry_run.report(plans, request.name.capitalize(), notes, jobs), console)
        return 0
    workers.run_all(plans, console, jobs, partial(summaries.so_far, request, plans))
    if not workers.is_first_worker():
        return 0
    report = summaries.report(request, plans, notes)
    show(report.with_sd() if arguments.sd else report, console, out)
    return 0 if all(plan.is_done for plan in plans) else 1


def _explain(arguments: Namespace, console: Console) -> None:
    from cilref.reports.explaining import Explanation
    from cilref.reports.portrait import portrait

    found = Explanation(Run(arguments.run), arguments.steps, arguments.probe)
    report = found.report(found.subset(arguments.visible))
    picture = None if found.image is None else (found.image, found.patches)
    if picture:
        console.print(portrait(*picture))
    show(report, console, arguments.out or arguments.run, picture)


def _analyze(arguments: Namespace, console: Console) -> None:
    from cilref.data import weights
    from cilref.own_models import analysis

    options = grammar.options(arguments)
    files = arguments.checkpoints
    for file in files:
        if not file.is_file():
            raise InputError(f"there is no checkpoint {file}")
    if not (options.data and options.split):
        raise InputError("analyze needs the --data and the --split that the networks learned")
    plan = analysis.plan_for(options, len(files), arguments.name)
    build, code = weights.from_files(
        arguments.model, files, arguments.weights, partial(say, console)
    )
    prepared = analysis.prepare(
        plan, build, code, arguments.mean, arguments.std, arguments.original_ids, arguments.out
    )
    with Meter([prepared.plan], console) as meter:
        prepared.measure(meter.look)
    _show_run(prepared.plan.run, console)


@contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """For a short command. Searching torch's and matplotlib's objects takes a fifth of its time."""
    gc.disable()
    atexit.register(gc.freeze)  # or Python searches them once more as it exits
    try:
        yield
    finally:
        gc.enable()


@_without_collecting_garbage()
def _compare(arguments: Namespace, console: Console) -> None:
    from cilref.reports.comparison import compare

    report = compare([arguments.base, *arguments.runs], sd=arguments.sd)
    show(report, console, arguments.out or arguments.base.resolve().parent)


def _bench(arguments: Namespace, console: Console) -> None:
    from cilref.commands import bench

    report = bench.run(arguments.quick, arguments.only, grammar.options(arguments).device, console)
    show(report, console)
    if arguments.out:
        report.save(arguments.out)


def _download(arguments: Namespace, console: Console) -> None:
    cifar.download()
    console.print("CIFAR-100 is ready.")


def _show_run(run: Run, console: Console) -> None:
    show(run_report(run), console)
    say(console, f"Saved in {run.folder}")


HANDLERS: dict[str, Callable[[Namespace, Console], int | None]] = {
    "train": _train,
    "reproduce": _reproduce,
    "explain": _explain,
    "analyze": _analyze,
    "compare": _compare,
    "bench": _bench,
    "download": _download,
}
