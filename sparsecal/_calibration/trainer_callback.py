"""Defines the callback that calibrates a model inside transformers' Trainer."""

from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sparsecal._calibration.callback import Callback
from sparsecal._calibration.state import as_state
from sparsecal._errors import InputError, warn
from sparsecal._model.transformers_facts import CHECKPOINT_PREFIX
from sparsecal._run.files import PathLike, write_bytes
from sparsecal._run.layers import Patterns, Sparsity
from sparsecal._run.record import Recent


class CalibrationCallback(Callback, TrainerCallback):
    """Calibrates on the training steps of transformers' Trainer, and not on its evaluations.

    The counts go into each checkpoint, and come back when training resumes from one.

    Args:
        trainer: The trainer, which is needed because a callback has no other way to its loggers.
        sparsity, output, overwrite, include, exclude, recent, channels: As for `Calibrator`.
        per_layer: Log each layer's metrics too, as `Calibrator.metrics` gives them.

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
        recent: Recent = "auto",
        channels: bool = False,
        per_layer: bool = False,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise InputError("pass the trainer: trainer.add_callback(CalibrationCallback(trainer))")
        super().__init__(
            sparsity,
            output,
            overwrite=overwrite,
            include=include,
            exclude=exclude,
            recent=recent,
            channels=channels,
            per_layer=per_layer,
        )
        self._trainer = trainer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._choose_prefix(self._trainer.callback_handler.callbacks)
        path, saved = self._state_file(args, state), None
        if state.global_step > 0 and path.exists():
            saved = as_state(path.read_bytes(), args.process_index)
        elif state.global_step > 0:
            warn(f"{path} does not exist, so the counts start afresh")
        self._begin(kwargs["model"], state.global_step, saved)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started.begin_step()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        # Other callbacks hear of the step's end before this one does, and may call the model then.
        self._started.pause()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._started.end_step(self._trainer.state.global_step)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Only the logs of a training step have a "loss". An evaluation's have none, and neither do
        # the metrics that are logged here, which come back to this method.
        is_training_log = "loss" in kwargs["logs"] and self._calibrator is not None
        if is_training_log and (metrics := self._metrics()):
            self._trainer.log(metrics)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        path = self._state_file(args, state)
        (data,) = self._started.state_dict().values()
        try:
            write_bytes(path, data)
        except OSError as error:
            warn(f"cannot write {path} ({error})")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._end()

    def _state_file(self, args: TrainingArguments, state: TrainerState) -> Path:
        """Return the path of this rank's state in the checkpoint of the current step."""
        checkpoint = Path(str(args.output_dir), f"{CHECKPOINT_PREFIX}-{state.global_step}")
        return checkpoint / f"{self._prefix}_state_{args.process_index}.safetensors"
