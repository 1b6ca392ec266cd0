"""Runs in the script's process: waits for the import of torch, and prints a summary at exit."""

import atexit
import logging
import os
import shutil
import sys
import time
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparsecal._script.launch import ScriptLaunch

if TYPE_CHECKING:
    from sparsecal._script.discovery import ModelFinder

# The last rank to end pools the run, so the summary waits for it. Ranks end at about the same time.
_WAIT_FOR_RANKS_SECONDS = 30.0


class Session:
    """Installs a `ModelFinder` once the script has imported torch, and closes the runs at exit.

    A session imports neither torch nor numpy itself, since the script may first want to set their
    environment variables. It is on `sys.meta_path` only to hear of imports, and finds no module.
    """

    def __init__(self, launch: ScriptLaunch) -> None:
        self._launch = launch
        self._finder: ModelFinder | None = None
        # A forked child inherits this object, so the reporter is known by its process id.
        self._reporter_pid = os.getpid() if launch.become_reporter() else None

    def find_spec(self, *_: Any) -> None:
        """Install the finder if `nn.Module` exists by now. Python calls this at each import."""
        if hasattr(sys.modules.get("torch.nn.modules.module"), "Module"):
            # This makes a new list, since the import that is under way is reading the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            from sparsecal._script.discovery import ModelFinder

            self._finder = ModelFinder(self._launch)

    def end(self) -> None:
        """Close this process's runs. The first process of the first rank also prints all runs."""
        # The summary lists each run's warnings, so they are not shown here too.
        with warnings.catch_warnings(action="ignore"):
            if self._finder is not None:
                self._finder.close()
            if self._reporter_pid != os.getpid():
                return
            try:
                if os.environ.get("RANK", "0") == "0":
                    with redirect_stdout(sys.__stderr__):
                        _print_runs(self._launch)
            finally:
                shutil.rmtree(self._launch.claims, ignore_errors=True)


def _print_runs(launch: ScriptLaunch) -> None:
    """Print a summary of each model's run, once the other ranks have finished writing."""
    if not launch.claimed_folders():
        print(f"sparsecal: no model with a linear layer ran in {launch.script}: no run was written")
        return
    from sparsecal._cli.show_command import print_summary
    from sparsecal._run.files import STATE
    from sparsecal._run.store import load_run, read_state
    from sparsecal._run.writer import save_run

    deadline = time.monotonic() + _WAIT_FOR_RANKS_SECONDS
    while any(Path(launch.output).rglob(".writer-*.lock")) and time.monotonic() < deadline:
        time.sleep(0.1)
    for folder in launch.claimed_folders():
        states = [*folder.glob(STATE), *folder.glob(f"rank-*/{STATE}")]
        if not any(state.stat().st_mtime >= launch.started for state in states):
            print(f"\nsparsecal: no whole forward call was counted, so {folder} was not written")
            continue
        run = load_run(folder)
        shards_finished = (read_state(state.parent).settings.finished for state in states)
        if not run.settings.finished and all(shards_finished):
            # Only some of the ranks ran this model, so none of them has pooled the run.
            run = replace(run, settings=replace(run.settings, finished=True))
            save_run(run, folder, overwrite=True)
        print()
        print_summary(run)
        print(f"\nsparsecal wrote {folder}")


def begin() -> None:
    """Start a session, if this process belongs to a `sparsecal run SCRIPT` that has not ended."""
    if (launch := ScriptLaunch.of_this_process()) is None:
        return
    session = Session(launch)
    sys.meta_path.insert(0, session)
    # This handler is registered before the script's own handlers, so it runs after them.
    atexit.register(session.end)
    # sparsecal's notes go to stderr, wherever the script sends its own logs.
    logging.getLogger("sparsecal").propagate = False
