"""Python imports this module as it starts, since `sparsecal run SCRIPT` puts it on PYTHONPATH.

It leaves `sys.path` as it would have been, and runs any `sitecustomize` that it has hidden.
"""

import importlib.util
import os
import sys


def _start() -> None:
    # This avoids pathlib, which plain Python would not have imported before the script.
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [path for path in sys.path if path != here]
    # With this folder off the path, an import of the same name finds the hidden module, if any.
    this_module = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this_module)
    # The script may start the Python of another environment, which may not have sparsecal.
    if os.environ.get("SPARSECAL_SCRIPT_PYTHON") == sys.prefix:
        importlib.import_module("sparsecal._script.session").begin()


_start()
