"""sparsecal report"""

from pathlib import Path
from typing import Annotated

from typer import Option

from sparsecal._cli import options as o
from sparsecal._cli.console import print_json
from sparsecal._cli.inputs import check_output, open_run_or_export
from sparsecal._errors import InputError, require
from sparsecal._run.files import write_bytes


def check_page(output: Path) -> None:
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"-o takes the name of an .html file, not {output}")
    check_output(output.parent, overwrite=True)
    require("matplotlib", "plots")


def report(
    run: o.RunOrExport,
    output: Annotated[Path, Option("--output", "-o", help="The page to write or replace.")] = Path(
        "report.html"
    ),
    sparsity: o.OtherSparsity = None,
    json: o.Json = False,
) -> None:
    """Write one HTML page about a run, which works offline."""
    check_page(output)
    result = open_run_or_export(run, sparsity)

    from sparsecal._report import page

    write_bytes(output, page(result).encode())
    if json:
        print_json({"file": str(output)})
    else:
        print(f"Wrote {output}")
