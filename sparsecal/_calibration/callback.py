"""What the callbacks of all trainers share: counting the training steps, and no others."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from sparsecal._calibration.calibrator import Calibrator, decode_state
from sparsecal._errors import InputError
from sparsecal._run.files import HISTORY, History, PathLike
from sparsecal._run.layers import Patterns, Sparsity, check_target
from sparsecal._run.record import check_recent
from sparsecal._run.result import Result
from sparsecal._run.store import differences, load_run

State = Mapping[str, Tensor]


class StepCalibrator(Calibrator):
    """It counts only between `begin_step` and `end_step`."""

    def __init__(self, model: nn.Module, step: int, saved: State | None, **options: Any) -> None:
        """Training starts at the optimizer's `step`, from a checkpoint with the `saved` state."""
        continues = saved is not None and _is_run_of(options["output"], saved)
        options["overwrite"] = options["overwrite"] or continues
        super().__init__(model, **options)
        if continues and (writer := self._stream.writer):
            self._stream.history = History.from_file(writer.folder / HISTORY)
        self._between_steps = ExitStack()
        self.end_step(step)
        if saved is not None:
            try:
                self.load_state_dict(saved)
            except InputError:
                self.abort()
                raise

    def begin_step(self) -> None:
        self._between_steps.close()

    def end_step(self, step: int) -> None:
        self._stream.passes.end_open_pass()
        self._stream.optimizer_step = step
        self._between_steps.enter_context(self.paused())

    def abort(self) -> None:
        """Write the last values with no warnings, which would only bury an error."""
        self._attachment.close()


def _is_run_of(folder: PathLike | None, saved: State) -> bool:
    """Whether the folder was written by the training that saved this state."""
    if folder is None:
        return False
    try:
        stored = load_run(folder)
    except (InputError, OSError):  # another rank may be replacing the files just now
        return False
    return not differences(stored, decode_state(saved))


class Callback:
    """The arguments and the result of a callback. A subclass ties them to a trainer's events."""

    def __init__(
        self,
        sparsity: Sparsity = 0.5,
        output: PathLike | None = None,
        *,
        overwrite: bool = False,
        include: Patterns = None,
        exclude: Patterns = None,
        recent: int | None = None,
        per_layer: bool = False,
    ) -> None:
        check_target(sparsity)
        self._options: dict[str, Any] = {
            "sparsity": sparsity,
            "output": output,
            "overwrite": overwrite,
            "include": include,
            "exclude": exclude,
            "recent": check_recent(recent),
        }
        self._per_layer = per_layer
        self._calibrator: StepCalibrator | None = None
        self._final: Result | None = None

    def result(self) -> Result:
        """This process's counts so far; after training, those of all ranks."""
        return self._final or self._started.result()

    @property
    def _started(self) -> StepCalibrator:
        if self._calibrator is None:
            raise InputError(
                "there is no result before training starts in this process. If it ran in others, "
                "give the callback an output folder, and load that"
            )
        return self._calibrator

    def _begin(self, model: nn.Module, step: int, saved: State | None) -> None:
        if self._calibrator is not None:
            self._calibrator.abort()  # an error may have ended the last training
        self._final = None
        self._calibrator = StepCalibrator(model, step, saved, **self._options)

    def _end(self) -> None:
        """Every rank must call it."""
        self._started.close()
        self._final = self._started.gather()
