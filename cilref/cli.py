"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import io
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console

from cilref import _flags, _plans
from cilref._showing import show, with_data
from cilref.config import RUNS, InputError, Options, RunError


def main(argv: Sequence[str] | None = None) -> int:
    """Exits 0, 1 for a run that failed, 2 for bad input, or 130 when interrupted."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    console = Console(markup=False, highlight=False, emoji=False)
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = _flags.parser().parse_args(argv)
        if arguments.command is None:
            _flags.parser().print_help()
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
    def plan(options: Options) -> _plans.Plan:
        return _plans.plan(options, _plans.open_source(options), RUNS, arguments.out)

    options = _flags.options(arguments)
    plan(options)  # bad input is refused before any download
    planned = plan(with_data(options, console))
    from cilref import _grid, _views

    _grid.run_all([planned], console, alone=True)
    show(_views.run_report(planned.run), console)
    console.print(f"Saved in {planned.run.folder}", soft_wrap=True)


def _reproduce(arguments: Namespace, console: Console) -> int:
    from cilref import paper

    request, out = _flags.request(arguments), arguments.out or RUNS
    plans, notes = paper._runs(request, _plans.open_source(request.options), out)
    if (
        not arguments.dry_run
        and (options := with_data(request.options, console)) != request.options
    ):
        plans, notes = paper._runs(
            replace(request, options=options), _plans.open_source(options), out
        )
    from cilref import _dry_run, _grid, _summaries, _verdicts

    if arguments.dry_run:
        show(_dry_run.report(plans, request.name.capitalize(), notes), console)
        return 0
    _grid.run_all(plans, console)
    if not _grid.is_first_worker():
        return 0
    report = _verdicts.report if request.name == "claims" else _summaries.report
    show(report(request, plans, notes), console, out)
    return int(any(plan.run.status() != "finished" for plan in plans))


def _explain(arguments: Namespace, console: Console) -> None:
    from cilref._explaining import Explanation
    from cilref._portrait import portrait
    from cilref.store import _Run

    found = Explanation.of(_Run(arguments.run), arguments.steps, arguments.probe)
    report = found.report(found.subset(arguments.visible))
    picture = None if found.image is None else (found.image, found.patches)
    if picture:
        console.print(portrait(*picture))
    show(report, console, arguments.out or arguments.run, picture)


def _analyze(arguments: Namespace, console: Console) -> None:
    from cilref import _external, _views

    run = _external.from_files(arguments, console)
    show(_views.run_report(run), console)
    console.print(f"Saved in {run.folder}", soft_wrap=True)


def _compare(arguments: Namespace, console: Console) -> None:
    from cilref._comparing import comparison
    from cilref.config import digest
    from cilref.store import _Run

    folders = [folder.resolve() for folder in (arguments.base, *arguments.runs)]
    report = comparison([_Run(folder) for folder in folders])
    report.name += "-" + digest([folder.name for folder in folders])[:6]
    show(report, console, arguments.out or folders[0].parent)


def _factors(arguments: Namespace, console: Console) -> int:
    from cilref._factors import command

    return command.main(arguments, console)


def _bench(arguments: Namespace, console: Console) -> None:
    from cilref import _bench

    report = _bench.run(arguments.quick, arguments.only, arguments.device, console)
    show(report, console)
    if arguments.out:
        report.save(arguments.out)


def _download(arguments: Namespace, console: Console) -> None:
    from cilref import _cifar

    _cifar.download()
    console.print("CIFAR-100 is ready.")


def _tui(arguments: Namespace, console: Console) -> int:
    from cilref.tui.app import _App

    app = _App(arguments.out or RUNS, _flags.options(arguments))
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
