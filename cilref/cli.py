"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import io
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console

from cilref.commands import grammar
from cilref.commands.showing import show, with_data
from cilref.config import RUNS, InputError, Options, RunError
from cilref.runs import planning


def main(argv: Sequence[str] | None = None) -> int:
    """Exits 0, 1 for a run that failed, 2 for bad input, or 130 when interrupted."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    console = Console(markup=False, highlight=False, emoji=False)
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = grammar.parser().parse_args(argv)
        if arguments.command is None:
            grammar.parser().print_help()
            return 0
        return _COMMANDS[arguments.command](arguments, console) or 0
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except (PermissionError, NotADirectoryError, FileNotFoundError, FileExistsError) as error:
        return _fail(f"error: {error}", 2)
    except RunError as error:
        return _fail(f"the run failed: {error}", 1)
    except OSError as error:
        return _fail(f"{error}. Finished steps are kept, and the same command resumes.", 1)
    except KeyboardInterrupt:
        return _fail("stopped. The same command resumes.", 130)
    finally:
        signal.signal(signal.SIGTERM, handler)


def _train(arguments: Namespace, console: Console) -> None:
    def plan(options: Options) -> planning.Plan:
        return planning.plan(options, planning.open_source(options), RUNS, arguments.out)

    options = grammar.options(arguments)
    plan(options)  # bad input is refused before any download
    planned = plan(with_data(options, console))
    from cilref.commands import workers
    from cilref.reports import views

    workers.run_all([planned], console, alone=True)
    show(views.run_report(planned.run), console)
    console.print(f"Saved in {planned.run.folder}", soft_wrap=True)


def _reproduce(arguments: Namespace, console: Console) -> int:
    from cilref.reproduce import targets

    request, out = grammar.request(arguments), arguments.out or RUNS
    plans, notes = targets.runs_of(request, planning.open_source(request.options), out)
    if (
        not arguments.dry_run
        and (options := with_data(request.options, console)) != request.options
    ):
        plans, notes = targets.runs_of(
            replace(request, options=options), planning.open_source(options), out
        )
    from cilref.commands import dry_run, workers
    from cilref.reproduce import summaries, verdicts

    if arguments.dry_run:
        show(dry_run.report(plans, request.name.capitalize(), notes), console)
        return 0
    workers.run_all(plans, console)
    if not workers.is_first_worker():
        return 0
    report = verdicts.report if request.name == "claims" else summaries.report
    show(report(request, plans, notes), console, out)
    return int(any(plan.run.status() != "finished" for plan in plans))


def _explain(arguments: Namespace, console: Console) -> None:
    from cilref.reports.explaining import Explanation
    from cilref.reports.portrait import portrait
    from cilref.runs.store import Run

    found = Explanation.of(Run(arguments.run), arguments.steps, arguments.probe)
    report = found.report(found.subset(arguments.visible))
    picture = None if found.image is None else (found.image, found.patches)
    if picture:
        console.print(portrait(*picture))
    show(report, console, arguments.out or arguments.run, picture)


def _analyze(arguments: Namespace, console: Console) -> None:
    from cilref.external import analysis
    from cilref.reports import views

    run = analysis.from_files(arguments, console)
    show(views.run_report(run), console)
    console.print(f"Saved in {run.folder}", soft_wrap=True)


def _compare(arguments: Namespace, console: Console) -> None:
    from cilref.config import digest
    from cilref.reports.comparing import comparison
    from cilref.runs.store import Run

    folders = [folder.resolve() for folder in (arguments.base, *arguments.runs)]
    report = comparison([Run(folder) for folder in folders])
    report.name += "-" + digest([folder.name for folder in folders])[:6]
    show(report, console, arguments.out or folders[0].parent)


def _factors(arguments: Namespace, console: Console) -> int:
    from cilref.commands import factors

    return factors.main(arguments, console)


def _bench(arguments: Namespace, console: Console) -> None:
    from cilref.commands import bench

    report = bench.run(arguments.quick, arguments.only, arguments.device, console)
    show(report, console)
    if arguments.out:
        report.save(arguments.out)


def _download(arguments: Namespace, console: Console) -> None:
    from cilref.data import cifar

    cifar.download()
    console.print("CIFAR-100 is ready.")


def _tui(arguments: Namespace, console: Console) -> int:
    from cilref.tui.app import CilrefApp

    app = CilrefApp(arguments.out or RUNS, grammar.options(arguments))
    app.run()
    return app.return_code or 0


def _fail(message: str, code: int) -> int:
    print(f"cilref: {message}", file=sys.stderr)
    return code


_COMMANDS = {
    command.__name__[1:]: command
    for command in (
        _train,
        _reproduce,
        _explain,
        _analyze,
        _compare,
        _factors,
        _bench,
        _download,
        _tui,
    )
}
