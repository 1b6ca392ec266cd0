"""Calibration inside transformers' Trainer."""

from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import safetensors.torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sparsecal._calibration.calibrator import TrainingCalibrator, decode_state
from sparsecal._errors import InputError, warn
from sparsecal._result import Result
from sparsecal._run.files import PathLike, write_bytes
from sparsecal._run.merge import differences
from sparsecal._run.patterns import Patterns
from sparsecal._run.store import load_run
from sparsecal._run.targets import Sparsity, check_target
from sparsecal._transformers.models import CHECKPOINT_PREFIX


class CalibrationCallback(TrainerCallback):
    """Calibrates on the training steps of transformers' Trainer, and not on its evaluations.

    The counts go into each checkpoint, and come back when training resumes from one.

    Args:
        trainer: The trainer, since a callback has no other way to reach its loggers.
        sparsity: The share of inputs to zero, from 0 to below 1. Or {glob: share}, where a layer
            takes the share of the first glob that matches it.
        output: A folder to keep up to date during training.
        overwrite: Replace a run in `output`, once a call of the model has come to its end.
        include: Globs. Measure only the layers that match one.
        exclude: Globs. Do not measure these layers.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> rows = [{"input_ids": ids, "labels": ids} for ids in batches[0]]
        >>> trainer = Trainer(model, TrainingArguments("out", max_steps=1), train_dataset=rows)
        >>> callback = sparsecal.CalibrationCallback(trainer, output="runs/a")
        >>> trainer.add_callback(callback)
        >>> trainer.train().global_step
        {...}
        1
        >>> round(callback.result().achieved_sparsity, 2)
        0.5
    """

    def __init__(
        self,
        trainer: Trainer,
        sparsity: Sparsity = 0.5,
        output: PathLike | None = None,
        *,
        overwrite: bool = False,
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise InputError("pass the trainer: trainer.add_callback(CalibrationCallback(trainer))")
        check_target(sparsity)
        self._trainer, self._sparsity, self._output = trainer, sparsity, output
        self._overwrite, self._include, self._exclude = overwrite, include, exclude
        self._calibrator: TrainingCalibrator | None = None
        self._between_steps = ExitStack()
        self._final: Result | None = None

    def result(self) -> Result:
        """This process's counts so far; after training, those of all ranks."""
        return self._final or self._started().result()

    def _started(self) -> TrainingCalibrator:
        if self._calibrator is None:
            raise InputError("there is no result before training starts")
        return self._calibrator

    def _state_file(self, args: TrainingArguments, state: TrainerState) -> Path:
        checkpoint = Path(str(args.output_dir), f"{CHECKPOINT_PREFIX}-{state.global_step}")
        return checkpoint / f"sparsecal_state_{args.process_index}.safetensors"

    def _holds_this_run(self, saved: Path) -> bool:
        """Whether the output folder was written by the training that saved this state."""
        if self._output is None:
            return False
        try:
            stored = load_run(self._output)
        except (InputError, OSError):  # another rank may be replacing the files just now
            return False
        return not differences(stored, decode_state(safetensors.torch.load_file(saved)))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        saved = self._state_file(args, state)
        resuming = state.global_step > 0 and saved.exists()
        if state.global_step > 0 and not resuming:
            warn(f"{saved} does not exist, so the counts start afresh")
        continuing = resuming and self._holds_this_run(saved)
        self._final = None
        self._calibrator = TrainingCalibrator(
            kwargs["model"],
            self._sparsity,
            self._output,
            overwrite=self._overwrite or continuing,
            include=self._include,
            exclude=self._exclude,
        )
        if continuing:
            self._calibrator.continue_history()
        if resuming:
            self._calibrator.load_state_dict(safetensors.torch.load_file(saved))
        self.on_step_end(args, state, control)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._between_steps.close()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._between_steps.enter_context(self._started().paused())  # evaluation is not counted

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if "loss" not in kwargs["logs"] or self._calibrator is None:
            return
        result = self._calibrator.snapshot()
        if thresholds := result.thresholds:
            self._trainer.log(
                {
                    "sparsecal/median_threshold": median(thresholds.values()),
                    "sparsecal/max_value": max(result.max_values.values()),
                    "sparsecal/achieved_sparsity": result.achieved_sparsity or 0.0,
                    "sparsecal/nonfinite": sum(r.seen.nonfinite for r in result.records),
                }
            )

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        path = self._state_file(args, state)
        try:
            write_bytes(path, safetensors.torch.save(self._started().state_dict()))
        except OSError as error:
            warn(f"cannot write {path} ({error})")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._between_steps.close()
        self._started().close()
        self._final = self._started().gather()  # the Trainer ends on every rank together
