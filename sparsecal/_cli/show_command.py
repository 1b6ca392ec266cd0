"""sparsecal show, compare and report"""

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

_POLL_SECONDS = 0.5
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms


def _layer_table(result: Run) -> list[list[str]]:
    from sparsecal._report.tables import LAYER_COLUMNS, cell

    return [["name", "status", *LAYER_COLUMNS]] + [
        [printable(str(name)), row["status"], *(cell(row[c], f) for c, f in LAYER_COLUMNS.items())]
        for name, row in to_frame(result).iterrows()
    ]


def print_summary(result: Run, layers: bool = False) -> None:
    """The headline, a row for each kind of layer or for each layer, and the warnings."""
    from sparsecal._report.tables import facts, kind_table, layer_frame

    print_table(facts(result).items(), left=2)
    print()
    if layers:
        print_table(_layer_table(result), left=2)
    else:
        print_table(kind_table(layer_frame(result)))
    if warnings := [concern.text for concern in concerns(result)]:
        print("", *(f"warning: {printable(text)}" for text in warnings), sep="\n")


def _as_text(field: str) -> str:
    """Spreadsheets take a field behind an apostrophe for text."""
    field = printable(field)
    return f"'{field}" if field.lstrip().startswith(_FORMULA_STARTS) else field


def _print_csv(result: Run) -> None:
    frame = to_frame(result).rename(index=_as_text)
    frame["reason"] = frame["reason"].map(_as_text)
    # Quoted, since a spreadsheet that splits at semicolons would find new fields in a name.
    frame.to_csv(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _print_json(result: Run, layers: bool) -> None:
    values = {"thresholds": result.thresholds, "max_values": result.max_values}
    details = {"by_layer": to_frame(result).to_dict("index")} if layers else {}
    print_json(summary(result) | values | details)


def _saved_at(run: Path) -> list[int]:
    folder = run.parent if run.name == STATE else run
    paths = (each / STATE for each in (folder, *rank_folders(folder).values()))
    return [path.stat().st_mtime_ns for path in paths if path.exists()]


def _watch(run: Path, sparsity: float | None, layers: bool) -> None:
    while True:
        saved_at, result = _saved_at(run), open_run_or_export(run, sparsity)
        if sys.stdout.isatty():
            print(_CLEAR_SCREEN, end="")
        print_summary(result, layers)
        if result.settings.finished:
            return
        print(f"\nRead at {strftime('%X')}. Waiting for more; Ctrl-C stops.\n", flush=True)
        while _saved_at(run) == saved_at:
            sleep(_POLL_SECONDS)


def show(
    run: options.RunOrExport,
    sparsity: options.OtherSparsity = None,
    layers: Annotated[bool, Option("--layers", help="List every layer.")] = False,
    json: options.Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print every layer as CSV.")] = False,
    watch: Annotated[
        bool, Option("--watch", help="Redraw as a live run saves its counts, until it ends.")
    ] = False,
) -> None:
    """Sum up a run or an exported model."""
    if json + as_csv + watch > 1:
        raise InputError("give only one of --json, --csv and --watch")
    if watch:
        _watch(run, sparsity, layers)
    elif json:
        _print_json(open_run_or_export(run, sparsity), layers)
    elif as_csv:
        _print_csv(open_run_or_export(run, sparsity))
    else:
        print_summary(open_run_or_export(run, sparsity), layers)


def compare(
    first: Annotated[
        Path, Argument(metavar="A", help="A run's folder, or an exported one.", show_default=False)
    ],
    second: Annotated[Path, Argument(metavar="B", help="Another one.", show_default=False)],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A page to write or replace.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many layers to list.")] = 10,
    json: options.Json = False,
) -> None:
    """Put two runs side by side: their settings, scores, and the layers that differ most."""
    if output is not None:
        check_page(output)
    runs, names = (open_run_or_export(first), open_run_or_export(second)), (str(first), str(second))

    from sparsecal._report import tables

    found = tables.compare(*runs)
    if output is not None:
        from sparsecal._report.pages import comparison_page

        write_bytes(output, comparison_page(runs, names, found, top).encode())
    if json:
        sides = {"a": summary(runs[0]), "b": summary(runs[1]), "notes": found.notes}
        layers = found.layers.head(top).to_dict("index")
        print_json(sides | found.crossed | {"layers": layers, "file": output and str(output)})
        return
    rows = []
    for label, (a, b) in ({"run": tuple(map(printable, names))} | found.facts).items():
        rows += [(label, "both", a)] if a == b else [(label, "A", a), ("", "B", b)]
    print_table(rows, left=3)
    if table := found.layer_table(top):
        print()
        print_table(table)
    if lines := found.notes + ([f"Wrote {output}"] if output else []):
        print("", *lines, sep="\n")


def check_page(output: Path) -> None:
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"-o takes the name of an .html file, not {output}")
    check_output(output.parent, overwrite=True)
    require("matplotlib", "plots")


def report(
    run: options.RunOrExport,
    output: Annotated[Path, Option("--output", "-o", help="The page to write or replace.")] = Path(
        "report.html"
    ),
    sparsity: options.OtherSparsity = None,
    json: options.Json = False,
) -> None:
    """Write one HTML page about a run, which works offline."""
    check_page(output)
    result = open_run_or_export(run, sparsity)

    from sparsecal._report.pages import page

    write_bytes(output, page(result).encode())
    if json:
        print_json({"file": str(output)})
    else:
        print(f"Wrote {output}")
