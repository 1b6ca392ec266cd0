"""The command line. A command imports torch only once its flags have passed the quick checks."""

import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sparsecal import __version__
from sparsecal._cli import (
    eval_command,
    export_command,
    generate_command,
    serve_command,
    ship_command,
    show_command,
)
from sparsecal._cli import run_command as run
from sparsecal._cli.console import TRACEBACK_VARIABLE, explain
from sparsecal._errors import InputError, SparsecalWarning
from sparsecal._machine import cpu_quota
from sparsecal._progress import note
from sparsecal._run.files import as_path

# click's UsageError, which typer does not export: an unknown flag, a bad value, and the like.
_UsageError: Any = typer.BadParameter.__base__


class _Commands(TyperGroup):
    """Makes wrong usage one line, like any other bad input."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any("\0" in each for each in args):
            raise InputError("an argument holds a NUL character")
        if not args:
            return super().parse_args(ctx, args)  # which prints the help
        try:
            return super().parse_args(ctx, args)
        except _UsageError as error:
            raise InputError(error.format_message()) from error

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except _UsageError as error:
            raise InputError(error.format_message()) from error


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """The command with the fields of each dataclass as flags, and with `~` expanded in paths."""
    parameters = signature(command).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation for each in parameters if is_dataclass(each.annotation)
    }

    def expanded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(expanded, value))
        return as_path(value) if isinstance(value, Path) else value

    def flat(**given: Any) -> None:
        flags = {name: expanded(value) for name, value in given.items()}
        for name, kind in groups.items():
            flags[name] = kind(**{each.name: flags.pop(each.name) for each in fields(kind)})
        command(**flags)

    flags = [
        flag.replace(kind=flag.KEYWORD_ONLY)
        for each in parameters
        for flag in (
            signature(each.annotation).parameters.values() if each.name in groups else [each]
        )
    ]
    flat.__doc__, flat.__annotations__ = command.__doc__, {f.name: f.annotation for f in flags}
    flat.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    return flat


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "show": show_command.show,
    "compare": show_command.compare,
    "merge": run.merge,
    "eval": eval_command.evaluate,
    "sweep": eval_command.sweep,
    "report": show_command.report,
    "ship": ship_command.ship,
    "serve": serve_command.serve,
    "generate": generate_command.generate,
    "export": export_command.export,
}
for _name, _command in _COMMANDS.items():
    # Every argument after a script's name is the script's, even if it looks like one of our flags.
    _settings = {"allow_interspersed_args": _name != "run"}
    app.command(_name, context_settings=_settings)(_for_typer(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sparsecal {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find, per linear layer, how small an activation must be for its weights to be skipped."""


def _terminate(number: int, _: Any) -> None:
    raise SystemExit(128 + number)  # unwinds, so the last counts are written


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


class _Notes(logging.Handler):
    """Keeps a logged line clear of the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def run_command(arguments: list[str]) -> int:
    """Run one command and return its exit status."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", SparsecalWarning)
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="sparsecal")
        except SystemExit as leaving:
            return int(leaving.code or 0)
        except Exception as error:
            if os.environ.get(TRACEBACK_VARIABLE):
                raise
            status, message = explain(error)
            note(f"error: {' '.join(message.split())}")
            return status
    return 0


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows is cp1252, which lacks most of the characters that a model can write.
        sys.stdout.reconfigure(errors="backslashreplace")
    if threads := cpu_quota():  # torch would start one for each of the host's cores
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    signal.signal(signal.SIGTERM, _terminate)
    logging.getLogger("sparsecal").addHandler(_Notes())
    sys.exit(run_command(sys.argv[1:]))
