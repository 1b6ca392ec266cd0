"""The command line: its entry point, the list of commands, and the handling of errors and signals.

A command imports torch only after its flags have passed the quick checks, so that `--help` and bad
usage are answered at once. A command's docstring is its help text, so it has no `Args:` section.
"""

import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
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
from sparsecal._cli.console import TRACEBACK_VARIABLE, explain_error
from sparsecal._cli.run_command import calibrate, merge
from sparsecal._errors import InputError, SparsecalWarning
from sparsecal._machine import cpu_quota
from sparsecal._progress import note
from sparsecal._run.files import as_path

# This is click's UsageError, for an unknown flag or a bad value. typer does not export it.
_UsageError: Any = typer.BadParameter.__base__
# typer names a flag or argument after its parameter, and those names are public. These parameters
# have other names in the code, where `run` is a `Run` and not its folder.
_PUBLIC_NAMES = {"run_folder": "run", "run_folders": "runs", "model_name": "model"}


class _CommandGroup(TyperGroup):
    """Raises bad usage as an `InputError`, so that it is printed as one line like any bad input."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any("\0" in argument for argument in args):
            raise InputError("an argument holds a NUL character")
        # With no arguments, typer shows the help by way of a usage error, which must get through.
        if not args:
            return super().parse_args(ctx, args)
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
    cls=_CommandGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _flags_for(parameter: Parameter) -> list[Parameter]:
    """Return the parameters that typer sees in place of one parameter of a command."""
    if isinstance(group := parameter.annotation, type) and is_dataclass(group):
        return list(signature(group).parameters.values())
    return [parameter.replace(name=_PUBLIC_NAMES.get(parameter.name, parameter.name))]


def _argument_for(parameter: Parameter, values: dict[str, Any]) -> Any:
    """Build the argument for one parameter of a command from the values that typer parsed."""
    arguments = [_expand_home(values[flag.name]) for flag in _flags_for(parameter)]
    annotation: Any = parameter.annotation
    return annotation(*arguments) if is_dataclass(parameter.annotation) else arguments[0]


def _expand_home(value: Any) -> Any:
    """Expand `~` in a path, or in each path of a list."""
    if isinstance(value, list):
        return list(map(_expand_home, value))
    return as_path(value) if isinstance(value, Path) else value


def _for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that typer makes a flag of each field of its dataclass parameters."""
    parameters = signature(command).parameters.values()

    def wrapper(**values: Any) -> None:
        command(**{parameter.name: _argument_for(parameter, values) for parameter in parameters})

    # Only keyword-only parameters may mix those with and without a default in any order.
    flags = [f.replace(kind=f.KEYWORD_ONLY) for p in parameters for f in _flags_for(p)]
    wrapper.__doc__ = command.__doc__
    wrapper.__annotations__ = {flag.name: flag.annotation for flag in flags}
    wrapper.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    return wrapper


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": calibrate,
    "show": show_command.show,
    "compare": show_command.compare,
    "merge": merge,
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


def _print_version(requested: bool) -> None:
    if requested:
        print(f"sparsecal {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Calibrate activation sparsity for PyTorch models.

    Many inputs of a linear layer are close to zero. If a mask sets them to zero, the layer can skip
    the weights that they would multiply, which makes decoding faster. Calibration finds each
    layer's threshold: the magnitude below which an input is zeroed. The fraction of the inputs that
    are zeroed is the sparsity.

    Start with `run`, which calibrates a model and writes a folder that is also called a run. `eval`
    measures the quality that the run's masks cost. `ship` goes from a model to a fast, sparse one
    in a single step.
    """


def _exit_on_signal(signal_number: int, _: Any) -> None:
    """Exit by an exception, so that the stack unwinds and the latest histograms are written."""
    raise SystemExit(128 + signal_number)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


class _NoteHandler(logging.Handler):
    """Prints log records as notes, so that they do not overwrite a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def run_cli(arguments: list[str]) -> int:
    """Run one command in this process, and print its warnings and any error as single lines.

    Args:
        arguments: The words of the command line that follow `sparsecal`.

    Returns:
        The exit status: 0 for success, 2 for bad usage or input, and 1 for any other failure.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("default", SparsecalWarning)
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="sparsecal")
        except SystemExit as system_exit:
            return int(system_exit.code or 0)
        except Exception as error:
            if os.environ.get(TRACEBACK_VARIABLE):
                raise
            status, message = explain_error(error)
            note(f"error: {' '.join(message.split())}")
            return status
    return 0


def main() -> None:
    """Set up the process, run the command in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows is cp1252, which lacks most of the characters that a model can write.
        sys.stdout.reconfigure(errors="backslashreplace")
    # In a container, torch would start a thread for each of the host's cores, whatever the quota.
    if threads := cpu_quota():
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    signal.signal(signal.SIGTERM, _exit_on_signal)
    logging.getLogger("sparsecal").addHandler(_NoteHandler())
    sys.exit(run_cli(sys.argv[1:]))
