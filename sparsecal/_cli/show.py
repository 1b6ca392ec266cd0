"""sparsecal show"""

from typing import TYPE_CHECKING

from . import options as o
from .console import print_json, print_table
from .inputs import open_run

if TYPE_CHECKING:
    from .._result import Result


def print_summary(result: "Result") -> None:
    summary = result._summary()
    print_table(((key, str(value)) for key, value in summary.items()), left=2)


def show(run: o.Run, sparsity: o.OtherSparsity = None, json: o.Json = False) -> None:
    """Sum up a run."""
    result = open_run(run, sparsity)
    if json:
        print_json(result._summary())
    else:
        print_summary(result)
