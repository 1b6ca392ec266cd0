"""Log records and progress bars share the terminal without overwriting each other."""

import subprocess
import sys

LOGS_UNDER_A_BAR = """
import logging
from sparsecal import _cli
from sparsecal._progress import progress

def command(_):
    for _ in progress([1], "bar"):
        logging.getLogger("sparsecal").warning("please wait")

_cli.run_cli = command
_cli.main()
"""


def test_a_logged_line_stands_clear_of_the_progress_bar():
    done = subprocess.run([sys.executable, "-c", LOGS_UNDER_A_BAR], capture_output=True, check=True)
    lines = done.stderr.decode().splitlines()
    assert any(line.startswith("bar:") for line in lines) and lines.count("please wait") == 1
