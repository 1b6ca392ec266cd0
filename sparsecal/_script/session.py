"""Runs inside the script's process: waits for it to import torch, and sums up when it exits."""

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

_WAIT_FOR_RANKS = 30.0  # seconds. Ranks end at nearly the same time, and the last one pools the run


class Session:
    """Imports neither torch nor numpy before the script does, which may first set their variables.

    It is on `sys.meta_path` only to hear of imports, and finds no module itself.
    """

    def __init__(self, job: ScriptLaunch) -> None:
        self._job = job
        self._finder: ModelFinder | None = None
        self._reporter = os.getpid() if job.become_reporter() else None

    def find_spec(self, *_: Any) -> None:
        if hasattr(sys.modules.get("torch.nn.modules.module"), "Module"):
            # A new list, since the import that is under way is reading the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            from sparsecal._script.discovery import ModelFinder

            self._finder = ModelFinder(self._job)

    def end(self) -> None:
        """Close this process's runs, and in the first process of the first rank print them all."""
        with warnings.catch_warnings(action="ignore"):  # The summary lists each run's warnings.
            if self._finder is not None:
                self._finder.close()
            if self._reporter != os.getpid():
                return
            try:
                if os.environ.get("RANK", "0") == "0":
                    with redirect_stdout(sys.__stderr__):
                        _print_runs(self._job)
            finally:
                shutil.rmtree(self._job.claims, ignore_errors=True)


def _print_runs(job: ScriptLaunch) -> None:
    if not job.claimed_folders():
        print(f"sparsecal: no model with a linear layer ran in {job.script}, so no run was written")
        return
    from sparsecal._cli.show_command import print_summary
    from sparsecal._run.files import STATE
    from sparsecal._run.store import load_run, read_state
    from sparsecal._run.writer import save_run

    deadline = time.monotonic() + _WAIT_FOR_RANKS
    while any(Path(job.output).rglob(".writer-*.lock")) and time.monotonic() < deadline:
        time.sleep(0.1)
    for folder in job.claimed_folders():
        states = [*folder.glob(STATE), *folder.glob(f"rank-*/{STATE}")]
        if any(state.stat().st_mtime >= job.started for state in states):
            run = load_run(folder)
            if not run.settings.finished and all(
                read_state(s.parent).settings.finished for s in states
            ):
                # Only some of the ranks ran this model, so none of them has pooled the run.
                run = replace(run, settings=replace(run.settings, finished=True))
                save_run(run, folder, overwrite=True)
            print()
            print_summary(run)
            print(f"\nsparsecal wrote {folder}")
        else:
            print(f"\nsparsecal: no whole forward call was counted, so {folder} was not written")


def begin() -> None:
    if (job := ScriptLaunch.of_this_process()) is None:
        return
    session = Session(job)
    sys.meta_path.insert(0, session)
    atexit.register(session.end)  # It is registered first, so it runs after the script's handlers.
    # Our notes go to stderr, wherever the script sends its own logs.
    logging.getLogger("sparsecal").propagate = False
