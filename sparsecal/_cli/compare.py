"""sparsecal compare"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sparsecal._cli import options as o
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.inputs import open_run_or_export
from sparsecal._cli.report import check_page
from sparsecal._display.names import printable
from sparsecal._run.files import write_bytes
from sparsecal._run.summary import summary


def compare(
    first: Annotated[
        Path, Argument(metavar="A", help="A run's folder, or an exported one.", show_default=False)
    ],
    second: Annotated[Path, Argument(metavar="B", help="Another one.", show_default=False)],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A page to write or replace.")
    ] = None,
    top: Annotated[int, Option(min=1, help="How many layers to list.")] = 10,
    json: o.Json = False,
) -> None:
    """Put two runs side by side: their settings, scores, and the layers that differ most."""
    if output is not None:
        check_page(output)
    runs, names = (open_run_or_export(first), open_run_or_export(second)), (str(first), str(second))

    from sparsecal._display import comparison

    found = comparison.compare(*runs)
    if output is not None:
        from sparsecal._report import comparison_page

        write_bytes(output, comparison_page(runs, names, found, top).encode())
    if json:
        sides = {"a": summary(runs[0]), "b": summary(runs[1]), "notes": found.notes}
        layers = found.layers.head(top).to_dict("index")
        print_json(sides | {"layers": layers, "file": output and str(output)})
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
