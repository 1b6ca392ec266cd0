"""What the command tells the script's processes, and how those agree on a folder for each run."""

import json
import os
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

JOB_VARIABLE = "SPARSECAL_SCRIPT_JOB"
_PYTHON_VARIABLE = "SPARSECAL_SCRIPT_PYTHON"  # startup/sitecustomize.py reads it
_STARTUP = Path(__file__).with_name("startup")


class Job(NamedTuple):
    """One `sparsecal run SCRIPT`. The script's child processes inherit it."""

    script: str
    output: str
    options: dict[str, Any]  # for each Calibrator
    claims: str  # a temporary folder, with an empty file for each run and rank
    started: float  # by the file system's clock

    @classmethod
    def of_this_process(cls) -> "Job | None":
        stored = os.environ.get(JOB_VARIABLE)
        job = stored and cls(*json.loads(stored))
        return job if job and Path(job.claims).is_dir() else None  # or the job has ended

    def claim_folder(self, class_name: str, rank: int) -> Path:
        """Return `output` for a rank's first model, and a folder inside it for each later one."""
        numbered = (f"{class_name}-{number}" for number in count(2))
        name = ""
        while not self._create(f"{rank}.{name}"):
            name = next(numbered) if name else class_name
        return Path(self.output, name)

    def _create(self, claim: str) -> bool:
        try:
            Path(self.claims, claim).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def claimed_folders(self) -> list[Path]:
        """List the folders of all processes' models, in the order of their first calls."""
        claims = sorted(Path(self.claims).glob("[0-9]*"), key=lambda path: path.stat().st_mtime_ns)
        names = dict.fromkeys(["", *(claim.name.partition(".")[2] for claim in claims)])
        return [Path(self.output, name) for name in names] if claims else []

    def become_reporter(self) -> bool:
        """Return True in the job's first process alone, which prints the summary."""
        return self._create("reporter")


def start_script(
    command: list[str], output: Path, options: dict[str, Any], environment: dict[str, str]
) -> NoReturn:
    """Replace this process with a Python that runs the script, which is `command[0]`."""
    claims = tempfile.mkdtemp(prefix="sparsecal-")
    job = Job(command[0], str(output.absolute()), options, claims, Path(claims).stat().st_mtime)
    paths = filter(None, [str(_STARTUP), environment.get("PYTHONPATH")])
    environment = environment | {
        JOB_VARIABLE: json.dumps(job),
        _PYTHON_VARIABLE: sys.prefix,
        "PYTHONPATH": os.pathsep.join(paths),
    }
    # Python's own flags carry over, except those that would hide PYTHONPATH or the script's folder.
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in flags if flag not in ("-E", "-I", "-P", "-S")]
    if getattr(sys.stdout, "write_through", False):  # torchrun gives -u
        flags.append("-u")
    python = [sys.executable, *flags, *command]
    if sys.platform == "win32":  # There, a process cannot be replaced.
        sys.exit(subprocess.call(python, env=environment))
    os.execve(sys.executable, python, environment)
