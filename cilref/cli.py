"""The entry point: it runs a command, and turns the way it ended into an exit status."""

import gc
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from rich.console import Console

from cilref.commands import grammar
from cilref.commands.handlers import HANDLERS
from cilref.commands.options import RUNS
from cilref.commands.showing import BAD_INPUT
from cilref.config import InputError, RunError
from cilref.enumeration.failures import OUT_OF_MEMORY, is_out_of_memory
from cilref.reports.blocks import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Exits 0, 1 for a run that failed, 2 for bad input, or 130 when interrupted."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    console = Console(markup=False, highlight=False, emoji=False)
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    thresholds = gc.get_threshold()
    gc.set_threshold(20_000)  # by default, the collector walks torch's many objects far too often
    try:
        return _run(argv, console)
    except BAD_INPUT as error:
        return _fail(f"error: {error}", 2)
    except RunError as error:
        return _fail(f"the run failed: {error}", 1)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail(f"{OUT_OF_MEMORY}, or choose another --device.", 1)
    except OSError as error:
        return _fail(f"{error}. Finished steps are kept, and the same command resumes.", 1)
    except KeyboardInterrupt:
        return _fail("stopped. The same command resumes.", 130)
    finally:
        signal.signal(signal.SIGTERM, handler)
        gc.set_threshold(*thresholds)


def _run(argv: Sequence[str] | None, console: Console) -> int:
    parser = grammar.parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    # These two have folders of their own, which `commands/` does not import.
    handlers = {**HANDLERS, "factors": _factors, "tui": _tui}
    return handlers[arguments.command](arguments, console) or 0


def _factors(arguments: Namespace, console: Console) -> int:
    from cilref.factors import command

    return command.main(arguments, console)


def _tui(arguments: Namespace, console: Console) -> int:
    instead = "or use `cilref train` or `cilref reproduce` here"
    if console.is_jupyter or "JPY_PARENT_PID" in os.environ:  # in a cell, or under its `!`
        raise InputError(f"tui cannot draw in Jupyter: run `cilref tui` in a terminal, {instead}")
    screen = sys.stdout if sys.platform == "win32" else sys.stderr  # where Textual draws
    if not all(stream and stream.isatty() for stream in (sys.stdin, screen)):
        raise InputError(f"tui has no terminal: run `cilref tui` in one (ssh needs -t), {instead}")
    from cilref.tui.app import CilrefApp

    app = CilrefApp(arguments.out or RUNS, grammar.options(arguments))
    app.run()
    return app.return_code or 0


def _fail(message: str, code: int) -> int:
    print(*printable(f"cilref: {message}".split("\n")), sep="\n", file=sys.stderr)
    return code
