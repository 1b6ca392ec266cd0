"""The part that the callbacks of all trainers have in common: they count only training steps."""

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
    """A Calibrator that counts only training calls, and only from `begin_step` to `end_step`."""

    def __init__(self, model: nn.Module, step: int, saved: State | None, **options: Any) -> None:
        """Attach to the model, paused until the first step begins.

        Args:
            model: The model that is being trained.
            step: The optimizer's step at which the training starts.
            saved: The Calibrator's state in the checkpoint that the training resumes from, if any.
            **options: The other arguments of `Calibrator`.
        """
        continues = saved is not None and _is_run_of(options["output"], saved)
        options["overwrite"] = options["overwrite"] or continues
        super().__init__(model, **options)
        self._filter_options.training_only = True
        # A trainer is sure to change the weights, so `recent="auto"` need not wait to see that.
        self._stream.observer.use_recent()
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
        """End the pause."""
        self._between_steps.close()

    def pause(self) -> None:
        """Count nothing until the next step begins."""
        self._between_steps.enter_context(self.paused())

    def end_step(self, step: int) -> None:
        """End the open step and pause. `step` is the optimizer's step number, for the history."""
        self._attachment.end_step()
        self._stream.optimizer_step = step
        self.pause()

    def abort(self) -> None:
        """Close with no warnings about the result, since those would only bury an error."""
        self._attachment.close()

    def has_written_files(self) -> bool:
        return self._stream.writer is not None and self._stream.writer.holds_own_state()


def _is_run_of(folder: PathLike | None, saved: State) -> bool:
    """Return whether the folder was written by the training that saved this state."""
    if folder is None:
        return False
    try:
        stored = load_run(folder)
    except (InputError, OSError):
        # There may be no run yet, or another rank may be replacing the files at this moment.
        return False
    return not differences(stored, decode_state(saved)[0])


class Callback:
    """Holds a callback's arguments and its Calibrator. A subclass handles one trainer's events."""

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
        """Return the result so far.

        Returns:
            During training, a snapshot of this process's counts. Afterwards, those of all ranks.

        Raises:
            InputError: If training has not started in this process.
        """
        return self._final or self._started.result()

    @property
    def _started(self) -> StepCalibrator:
        """The Calibrator, which exists once training has started."""
        if self._calibrator is None:
            raise InputError(
                "there is no result before training starts in this process. If it ran in other "
                "processes, give the callback an output folder, and load the run from there"
            )
        return self._calibrator

    def _choose_prefix(self, callbacks: list[Any]) -> None:
        """Choose a prefix for the metrics and states that the trainer's other callbacks lack."""
        number = [other for other in callbacks if isinstance(other, Callback)].index(self) + 1
        self._prefix = "sparsecal" if number == 1 else f"sparsecal_{number}"

    def _metrics(self) -> dict[str, float]:
        metrics = self._started.metrics(self._per_layer).items()
        return {self._prefix + name.removeprefix("sparsecal"): value for name, value in metrics}

    def _begin(self, model: nn.Module, step: int, saved: State | None) -> None:
        """Make a new Calibrator as training starts. `StepCalibrator` describes the arguments."""
        options = dict(self._options)
        if self._calibrator is not None:
            # The trainer is starting again, perhaps after an error. It may replace its own run.
            self._calibrator.abort()
            options["overwrite"] |= self._calibrator.has_written_files()
        self._final = None
        self._calibrator = StepCalibrator(model, step, saved, **options)

    def _end(self) -> None:
        """Close the Calibrator, and pool the ranks. Every rank must call this."""
        self._started.close()
        self._final = self._started.gather()
