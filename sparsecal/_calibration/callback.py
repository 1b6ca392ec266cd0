"""What the callbacks of all trainers share: counting the training steps, and no others."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from sparsecal._calibration.calibrator import Calibrator
from sparsecal._calibration.state import State, decode_state
from sparsecal._errors import InputError
from sparsecal._run.files import HISTORY, PathLike
from sparsecal._run.history import History
from sparsecal._run.layers import Patterns, Sparsity, check_target
from sparsecal._run.record import Recent, check_recent
from sparsecal._run.result import Result
from sparsecal._run.store import differences, load_run


class StepCalibrator(Calibrator):
    """Counts only training calls, and only between `begin_step` and `end_step`."""

    def __init__(self, model: nn.Module, step: int, saved: State | None, **options: Any) -> None:
        """Training starts at the optimizer's `step`, from a checkpoint with the `saved` state."""
        continues = saved is not None and _is_run_of(options["output"], saved)
        options["overwrite"] = options["overwrite"] or continues
        super().__init__(model, **options)
        self._switches.training_only = True
        self._stream.observer.use_recent()  # A trainer changes the weights.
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

    def pause(self) -> None:
        """Count nothing until the next step begins."""
        self._between_steps.enter_context(self.paused())

    def end_step(self, step: int) -> None:
        self._attachment.end_step()
        self._stream.optimizer_step = step
        self.pause()

    def abort(self) -> None:
        """Write the last values with no warnings, which would only bury an error."""
        self._attachment.close()

    def has_written_files(self) -> bool:
        return self._stream.writer is not None and self._stream.writer.holds_own_state()


def _is_run_of(folder: PathLike | None, saved: State) -> bool:
    """Whether the folder was written by the training that saved this state."""
    if folder is None:
        return False
    try:
        stored = load_run(folder)
    except (InputError, OSError):  # another rank may be replacing the files just now
        return False
    return not differences(stored, decode_state(saved)[0])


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
        recent: Recent = "auto",
        channels: bool = False,
        per_layer: bool = False,
    ) -> None:
        check_target(sparsity)
        self._options: dict[str, Any] = {
            "sparsity": sparsity,
            "output": output,
            "overwrite": bool(overwrite),
            "include": include,
            "exclude": exclude,
            "recent": check_recent(recent),
            "channels": channels,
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

    def _take_prefix(self, callbacks: list[Any]) -> None:
        """Keep this callback's metrics and states apart from those of the trainer's other ones."""
        number = [other for other in callbacks if isinstance(other, Callback)].index(self) + 1
        self._prefix = "sparsecal" if number == 1 else f"sparsecal_{number}"

    def _metrics(self) -> dict[str, float]:
        metrics = self._started.metrics(self._per_layer).items()
        return {self._prefix + name.removeprefix("sparsecal"): value for name, value in metrics}

    def _begin(self, model: nn.Module, step: int, saved: State | None) -> None:
        options = dict(self._options)
        if self._calibrator is not None:  # The trainer starts again, perhaps after an error.
            self._calibrator.abort()
            options["overwrite"] |= self._calibrator.has_written_files()
        self._final = None
        self._calibrator = StepCalibrator(model, step, saved, **options)

    def _end(self) -> None:
        """Every rank must call it."""
        self._started.close()
        self._final = self._started.gather()
