"""Python imports this module as it starts, since `sparsecal run SCRIPT` puts it on PYTHONPATH.

It leaves `sys.path` as it would have been, and runs any `sitecustomize` that it has hidden.
"""

import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 (the script may not want pathlib imported)
    sys.path[:] = [path for path in sys.path if path != here]
    this_module = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this_module)
    # The script may start another Python, which has other packages.
    if os.environ.get("SPARSECAL_SCRIPT_PYTHON") == sys.prefix:
        importlib.import_module("sparsecal._script.session").begin()


_start()
