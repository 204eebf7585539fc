"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import io
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from cilref import _flags
from cilref.config import RUNS, InputError, Options, RunError

if TYPE_CHECKING:
    from cilref._report import Report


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
    from cilref import _plans

    def plan(options: Options) -> "_plans.Plan":
        return _plans.plan(options, _plans.open_source(options), RUNS, arguments.out)

    options = _flags.options(arguments)
    plan(options)  # bad input is refused before any download
    planned = plan(_with_data(options, console))
    from cilref import _grid, _views, charts

    _grid.run_all([planned], console, alone=True)
    console.print("", charts._report(_views.run_report(planned.run)))
    console.print(f"Saved in {planned.run.folder}", soft_wrap=True)


def _reproduce(arguments: Namespace, console: Console) -> int:
    from cilref import _plans, paper

    request, out = _flags.request(arguments), arguments.out or RUNS
    plans, notes = paper._grid(request, _plans.open_source(request.options), out)
    if (
        not arguments.dry_run
        and (options := _with_data(request.options, console)) != request.options
    ):
        plans, notes = paper._grid(
            replace(request, options=options), _plans.open_source(options), out
        )
    from cilref import _dry_run, _grid, _summaries, charts

    if arguments.dry_run:
        console.print(charts._report(_dry_run.report(plans, request.name.capitalize(), notes)))
        return 0
    _grid.run_all(plans, console)
    if not _grid.is_first_worker():
        return 0
    _show(_summaries.report(request, plans, notes), out, console)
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
    _show(report, arguments.out or arguments.run, console, picture)


def _analyze(arguments: Namespace, console: Console) -> None:
    from cilref import _external, _views, charts

    run = _external.from_files(arguments, console)
    console.print("", charts._report(_views.run_report(run)))
    console.print(f"Saved in {run.folder}", soft_wrap=True)


def _compare(arguments: Namespace, console: Console) -> None:
    from cilref._comparing import comparison
    from cilref.config import digest
    from cilref.store import _Run

    folders = [folder.resolve() for folder in (arguments.base, *arguments.runs)]
    report = comparison([_Run(folder) for folder in folders])
    report.name += "-" + digest([folder.name for folder in folders])[:6]
    _show(report, arguments.out or folders[0].parent, console)


def _factors(arguments: Namespace, console: Console) -> None:
    from cilref import _spreadsheet
    from cilref._files import write_json

    if not find_spec("statsmodels"):
        raise InputError('this needs the factors extra: pip install ".[factors]"')
    if unknown := set(arguments.within) - set(arguments.factors):
        raise InputError(f"--within {min(unknown)} is not one of the --factors")
    table = _spreadsheet.read(arguments.csv, arguments.response, arguments.factors)
    from cilref._factors import analysis, report
    from cilref._regression import Regression

    model, out = Regression(*table), arguments.out or RUNS
    found = analysis(model, arguments.response, arguments.within)
    _show(summary := report(found, arguments.csv.name), out, console)
    write_json(out / "factors.json", found)
    console.print(f"Saved {out / 'factors.json'}", soft_wrap=True)
    if _can_plot():
        from cilref._factor_figures import save_diagnostics

        save_diagnostics(
            model.diagnostics(), f"{summary.title} ({summary.context})", out / "diagnostics.png"
        )
        console.print(f"Saved {out / 'diagnostics.png'}", soft_wrap=True)


def _bench(arguments: Namespace, console: Console) -> None:
    from cilref import _bench, charts

    report = _bench.run(arguments.quick, arguments.only, arguments.device, console)
    console.print("", charts._report(report))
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


def _with_data(options: Options, console: Console) -> Options:
    """Fetch CIFAR-100 if it is wanted. A demo that didn't ask for it by name can do without."""
    from cilref import _cifar

    if options.data in (None, "cifar100") and not _cifar.on_disk():
        console.print("Downloading CIFAR-100 (169 MB). --data shapes needs no download.")
        try:
            _cifar.download()
        except InputError as error:
            if options.data or options.scale != "demo":
                raise
            console.print(f"{error}\nRunning on shapes instead.", style="yellow", soft_wrap=True)
            return replace(options, data="shapes")
    return options


def _show(report: "Report", out: Path, console: Console, picture: Any = None) -> None:
    from cilref import charts

    console.print("", charts._report(report))
    files = report.save(out)
    if _can_plot():
        from cilref import figures

        files.append(files[0].with_suffix(".png"))
        figures._save(report, files[-1], picture)
    else:
        console.print('For a PNG too, install the plots extra: pip install ".[plots]"')
    console.print("\n".join(f"Saved {file}" for file in files), soft_wrap=True)


def _can_plot() -> bool:
    return bool(find_spec("matplotlib"))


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
