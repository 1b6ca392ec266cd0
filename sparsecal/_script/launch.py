"""Starts the script, and lets the script's processes agree on a folder for each model's run."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

# This environment variable holds the `ScriptLaunch`, as JSON.
_LAUNCH_VARIABLE = "SPARSECAL_SCRIPT_JOB"
# This one holds `sys.prefix`, by which startup/sitecustomize.py recognizes this Python.
_PYTHON_VARIABLE = "SPARSECAL_SCRIPT_PYTHON"
_STARTUP = Path(__file__).with_name("startup")


class ScriptLaunch(NamedTuple):
    """One run of `sparsecal run SCRIPT`. The script's child processes inherit it.

    Attributes:
        script: The path of the script.
        output: The absolute path of the first model's folder.
        options: The keyword arguments of each Calibrator.
        claims: A temporary folder, where the processes list the folders that their models have
            taken. It is removed when the script ends.
        started: The time of the launch by the file system's clock. An older file is not this run's.
    """

    script: str
    output: str
    options: dict[str, Any]
    claims: str
    started: float

    @classmethod
    def of_this_process(cls) -> "ScriptLaunch | None":
        """Return the launch that this process belongs to, or None if there is none or it ended."""
        if not (stored := os.environ.get(_LAUNCH_VARIABLE)):
            return None
        launch = cls(*json.loads(stored))
        return launch if Path(launch.claims).is_dir() else None

    def claim_folder(self, class_name: str, identity: str, rank: int) -> Path:
        """Return `output` for the launch's first model, and a folder inside it for each later one.

        Models of different ranks get the same folder if they have the same `identity`.
        """
        from filelock import FileLock

        with FileLock(Path(self.claims, "models.lock")):
            models = self._models()
            same_model = (name for name in models if models[name][0] == identity)
            joinable = (name for name in same_model if rank not in models[name][1])
            # The empty name stands for `output` itself.
            names = chain(["", class_name], (f"{class_name}-{number}" for number in count(2)))
            unused = (name for name in names if name not in models)
            name = next(chain(joinable, unused))
            models.setdefault(name, [identity, []])[1].append(rank)
            Path(self.claims, "models.tmp").write_text(json.dumps(models))
            Path(self.claims, "models.tmp").replace(Path(self.claims, "models.json"))
        return Path(self.output, name)

    def _models(self) -> dict[str, Any]:
        """Return `[identity, ranks]` for the model of each claimed folder, by the folder's name."""
        path = Path(self.claims, "models.json")
        return json.loads(path.read_text()) if path.exists() else {}

    def claimed_folders(self) -> list[Path]:
        """List the folders of all processes' models, in the order of their first calls."""
        return [Path(self.output, name) for name in self._models()]

    def become_reporter(self) -> bool:
        """Try to become the process that prints the summary, and return whether this one did.

        That is the first process to ask among those of the node's first rank.
        """
        with suppress(FileExistsError):
            if os.environ.get("LOCAL_RANK", "0") == "0":
                Path(self.claims, "reporter").touch(exist_ok=False)
                return True
        return False


def _new_claims() -> Path:
    """Make the launch's temporary folder. All ranks of one torchrun get the same folder."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Path(tempfile.mkdtemp(prefix="sparsecal-"))
    import psutil

    launcher, restarts = psutil.Process().parent(), os.environ.get("TORCHELASTIC_RESTART_COUNT")
    name = f"sparsecal-{launcher.pid}-{launcher.create_time()}-{restarts}"
    claims = Path(tempfile.gettempdir(), name)
    claims.mkdir(0o700, exist_ok=True)
    return claims


def start_script(
    command: list[str], output: Path, options: dict[str, Any], environment: dict[str, str]
) -> NoReturn:
    """Replace this process with a Python that runs the script and calibrates its models.

    Args:
        command: The script's path, followed by its arguments.
        output: The folder for the first model's run.
        options: The keyword arguments of each Calibrator. They must be serializable as JSON.
        environment: The script's environment variables, to which this adds its own.
    """
    claims = _new_claims()
    started = claims.stat().st_mtime
    launch = ScriptLaunch(command[0], str(output.absolute()), options, str(claims), started)
    paths = filter(None, [str(_STARTUP), environment.get("PYTHONPATH")])
    environment = environment | {
        _LAUNCH_VARIABLE: json.dumps(launch),
        _PYTHON_VARIABLE: sys.prefix,
        "PYTHONPATH": os.pathsep.join(paths),
    }
    # Python's own flags carry over, except those that would hide PYTHONPATH or the script's folder.
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags = [flag for flag in flags if flag not in ("-E", "-I", "-P", "-S")]
    # That list lacks -u, which torchrun gives.
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    python = [sys.executable, *flags, *command]
    # Windows cannot replace a process.
    if sys.platform == "win32":
        sys.exit(subprocess.call(python, env=environment))
    os.execve(sys.executable, python, environment)
