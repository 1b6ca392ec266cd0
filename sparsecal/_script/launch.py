"""What the command tells the script's processes, and how those agree on a folder for each run."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

JOB_VARIABLE = "SPARSECAL_SCRIPT_JOB"
_PYTHON_VARIABLE = "SPARSECAL_SCRIPT_PYTHON"  # startup/sitecustomize.py reads it
_STARTUP = Path(__file__).with_name("startup")


class ScriptLaunch(NamedTuple):
    """One `sparsecal run SCRIPT`. The script's child processes inherit it."""

    script: str
    output: str
    options: dict[str, Any]  # for each Calibrator
    claims: str  # a temporary folder, where the processes list their models
    started: float  # by the file system's clock

    @classmethod
    def of_this_process(cls) -> "ScriptLaunch | None":
        stored = os.environ.get(JOB_VARIABLE)
        job = stored and cls(*json.loads(stored))
        return job if job and Path(job.claims).is_dir() else None  # or the job has ended

    def claim_folder(self, class_name: str, identity: str, rank: int) -> Path:
        """Return `output` for the job's first model, and a folder inside it for each later one.

        Models of different ranks share a folder if they have the same `identity`.
        """
        from filelock import FileLock

        with FileLock(Path(self.claims, "models.lock")):
            models = self._models()  # each folder's name, with its identity and its ranks
            shared = (
                name
                for name, (known, ranks) in models.items()
                if known == identity and rank not in ranks
            )
            names = chain(["", class_name], (f"{class_name}-{number}" for number in count(2)))
            name = next(chain(shared, (name for name in names if name not in models)))
            models.setdefault(name, [identity, []])[1].append(rank)
            Path(self.claims, "models.tmp").write_text(json.dumps(models))
            Path(self.claims, "models.tmp").replace(Path(self.claims, "models.json"))
        return Path(self.output, name)

    def _models(self) -> dict[str, Any]:
        path = Path(self.claims, "models.json")
        return json.loads(path.read_text()) if path.exists() else {}

    def claimed_folders(self) -> list[Path]:
        """List the folders of all processes' models, in the order of their first calls."""
        return [Path(self.output, name) for name in self._models()]

    def become_reporter(self) -> bool:
        """Return True in the first process of the node's first rank, which sums the runs up."""
        with suppress(FileExistsError):
            if os.environ.get("LOCAL_RANK", "0") == "0":
                Path(self.claims, "reporter").touch(exist_ok=False)
                return True
        return False


def _new_claims() -> Path:
    """Make the job's temporary folder. The ranks that one torchrun has started share it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Path(tempfile.mkdtemp(prefix="sparsecal-"))
    import psutil

    launcher, restarts = psutil.Process().parent(), os.environ.get("TORCHELASTIC_RESTART_COUNT")
    name = f"sparsecal-{launcher.pid}-{launcher.create_time()}-{restarts}"
    (claims := Path(tempfile.gettempdir(), name)).mkdir(0o700, exist_ok=True)
    return claims


def start_script(
    command: list[str], output: Path, options: dict[str, Any], environment: dict[str, str]
) -> NoReturn:
    """Replace this process with a Python that runs the script, which is `command[0]`."""
    claims = _new_claims()
    job = ScriptLaunch(
        command[0], str(output.absolute()), options, str(claims), claims.stat().st_mtime
    )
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
