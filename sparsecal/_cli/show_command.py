"""The commands `sparsecal show`, `compare` and `report`, which describe runs and exports."""

import csv
import sys
from pathlib import Path
from time import sleep, strftime
from typing import Annotated

from typer import Argument, Option

from sparsecal._cli import options
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.inputs import check_output, open_run_or_export
from sparsecal._errors import InputError
from sparsecal._run.files import STATE, rank_folders, write_bytes
from sparsecal._run.run import Run
from sparsecal._run.summary import concerns, summary, to_frame
from sparsecal._utils import printable, require

# `--watch` checks this often for a new save, which is well within the time between two saves.
_POLL_SECONDS = 0.5
# These escape codes move a terminal's cursor to the top, and clear all that is below it.
_CLEAR_SCREEN = "\x1b[H\x1b[J"
# A spreadsheet takes a field for a formula if it starts with = + - or @, also in full-width form.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def _layer_table(run: Run) -> list[list[str]]:
    """Return a header, and a row of text for each layer."""
    from sparsecal._report.tables import LAYER_COLUMNS, cell

    table = [["name", "status", *LAYER_COLUMNS]]
    for name, row in to_frame(run).iterrows():
        cells = (cell(row[column], style) for column, style in LAYER_COLUMNS.items())
        table.append([printable(str(name)), row["status"], *cells])
    return table


def print_summary(run: Run, layers: bool = False) -> None:
    """Print a run's main facts, a table of its layers, and any warnings about it.

    Args:
        run: The run to describe.
        layers: Print a row for each layer, and not one for each kind of layer.
    """
    from sparsecal._report.tables import facts, kind_table, layer_frame

    print_table(facts(run).items(), left=2)
    print()
    if layers:
        print_table(_layer_table(run), left=2)
    else:
        print_table(kind_table(layer_frame(run)))
    if warnings := [concern.text for concern in concerns(run)]:
        print("", *(f"warning: {printable(text)}" for text in warnings), sep="\n")


def _escape_formula(field: str) -> str:
    """Put an apostrophe before a field that a spreadsheet would otherwise run as a formula."""
    field = printable(field)
    return f"'{field}" if field.lstrip().startswith(_FORMULA_STARTS) else field


def _print_csv(run: Run) -> None:
    frame = to_frame(run).rename(index=_escape_formula)
    frame["reason"] = frame["reason"].map(_escape_formula)
    # Text is quoted, since a spreadsheet that splits at semicolons would find new fields in a name.
    frame.to_csv(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _print_json(run: Run, layers: bool) -> None:
    values = {"thresholds": run.thresholds, "max_values": run.max_values}
    details = {"by_layer": to_frame(run).to_dict("index")} if layers else {}
    print_json(summary(run) | values | details)


def _save_times(run_folder: Path) -> list[int]:
    """Return when the run's state file, and that of each of its ranks, was last written."""
    # The user may have named the state file in place of its folder.
    root = run_folder.parent if run_folder.name == STATE else run_folder
    paths = (folder / STATE for folder in (root, *rank_folders(root).values()))
    return [path.stat().st_mtime_ns for path in paths if path.exists()]


def _watch(run_folder: Path, sparsity: float | None, layers: bool) -> None:
    """Print the summary again after each save of the run, until the run has finished."""
    while True:
        save_times, run = _save_times(run_folder), open_run_or_export(run_folder, sparsity)
        if sys.stdout.isatty():
            print(_CLEAR_SCREEN, end="")
        print_summary(run, layers)
        if run.settings.finished:
            return
        print(f"\nRead at {strftime('%X')}. Waiting for more; Ctrl-C stops.\n", flush=True)
        while _save_times(run_folder) == save_times:
            sleep(_POLL_SECONDS)


def show(
    run_folder: options.RunOrExport,
    sparsity: options.OtherSparsity = None,
    layers: Annotated[bool, Option("--layers", help="Print a row for every layer.")] = False,
    json: options.Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print every layer as CSV.")] = False,
    watch: Annotated[bool, Option("--watch", help="Follow a live run until it ends.")] = False,
) -> None:
    """Summarize a run or an exported model.

    This prints the settings, any stored scores, and the thresholds of each kind of layer. A
    threshold is the magnitude below which a layer's inputs are zeroed. A run stores a histogram of
    each layer's inputs, so --sparsity can show the thresholds for any other target.
    """
    if [json, as_csv, watch].count(True) > 1:
        raise InputError("give only one of --json, --csv and --watch")
    if watch:
        _watch(run_folder, sparsity, layers)
    elif json:
        _print_json(open_run_or_export(run_folder, sparsity), layers)
    elif as_csv:
        _print_csv(open_run_or_export(run_folder, sparsity))
    else:
        print_summary(open_run_or_export(run_folder, sparsity), layers)


def compare(
    first: Annotated[Path, Argument(metavar="A", help="The folder of a run, or of an export.")],
    second: Annotated[Path, Argument(metavar="B", help="The folder to compare it with.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Also write, or replace, this HTML page.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many layers to list.")] = 10,
    json: options.Json = False,
) -> None:
    """Compare two runs or exported models side by side.

    This prints their settings and stored scores, and the layers whose thresholds differ most.
    """
    if output is not None:
        _check_page(output)
    runs, names = (open_run_or_export(first), open_run_or_export(second)), (str(first), str(second))

    from sparsecal._report import tables

    comparison = tables.compare(*runs)
    if output is not None:
        from sparsecal._report.pages import comparison_page

        write_bytes(output, comparison_page(runs, names, comparison, top).encode())
    if json:
        sides = {"a": summary(runs[0]), "b": summary(runs[1]), "notes": comparison.notes}
        layers = comparison.layers.head(top).to_dict("index")
        file = str(output) if output else None
        print_json(sides | comparison.transferred_sparsity | {"layers": layers, "file": file})
        return
    rows = []
    for label, (a, b) in ({"run": tuple(map(printable, names))} | comparison.facts).items():
        rows += [(label, "both", a)] if a == b else [(label, "A", a), ("", "B", b)]
    print_table(rows, left=3)
    if table := comparison.layer_table(top):
        print()
        print_table(table)
    if lines := comparison.notes + ([f"Wrote {output}"] if output else []):
        print("", *lines, sep="\n")


def _check_page(output: Path) -> None:
    """Check that an HTML page with plots can be written at this path."""
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"-o takes the name of an .html file, not {output}")
    check_output(output.parent, overwrite=True)
    require("matplotlib", "plots")


def report(
    run_folder: options.RunOrExport,
    output: Annotated[
        Path, Option("--output", "-o", help="The HTML page to write or replace.")
    ] = Path("report.html"),
    sparsity: options.OtherSparsity = None,
    json: options.Json = False,
) -> None:
    """Write an HTML report about a run or an exported model.

    The report is one file that works offline, with plots and a table of the layers.
    """
    _check_page(output)
    run = open_run_or_export(run_folder, sparsity)

    from sparsecal._report.pages import page

    write_bytes(output, page(run).encode())
    if json:
        print_json({"file": str(output)})
    else:
        print(f"Wrote {output}")
