"""sparsecal report"""

from pathlib import Path
from typing import Annotated

from typer import Option

from .._errors import InputError, require
from .._folder import write_bytes
from . import options as o
from .console import print_json
from .inputs import check_output, open_run


def report(
    run: o.Run,
    output: Annotated[Path, Option("--output", "-o", help="The page to write or replace.")] = Path(
        "report.html"
    ),
    sparsity: o.OtherSparsity = None,
    json: o.Json = False,
) -> None:
    """Write one HTML page about a run, which works offline."""
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"-o takes the name of an .html file, not {output}")
    check_output(output.parent, overwrite=True)
    require("matplotlib", "plots")
    result = open_run(run, sparsity)

    from .._report import page

    write_bytes(output, page(result).encode())
    if json:
        print_json({"file": str(output)})
    else:
        print(f"Wrote {output}")
