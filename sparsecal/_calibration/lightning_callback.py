"""Defines the callback that calibrates a model inside Lightning's Trainer."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from sparsecal._calibration import distributed
from sparsecal._calibration.callback import Callback
from sparsecal._calibration.state import State
from sparsecal._errors import warn
from sparsecal._utils import require
from sparsecal.hf import states_in_old_lightning_checkpoint

# Lightning is distributed under two names, and the Trainer of each accepts only subclasses of its
# own Callback. So the class below inherits from each one that is installed.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_INSTALLED = [import_module(module) for name, module in _PACKAGES.items() if find_spec(name)]
_BASES: Any = [module.Callback for module in _INSTALLED or [require("lightning", "lightning")]]


class LightningCallback(Callback, *_BASES):  # type: ignore[misc]
    """Calibrates on the training batches of Lightning's Trainer, and not on its validation.

    The counts go into each checkpoint, and come back when training resumes from one.

    Args:
        sparsity, output, overwrite, include, exclude, recent, channels: As for `Calibrator`.
        per_layer: Log each layer's metrics too, as `Calibrator.metrics` gives them.

    Example:
        >>> import lightning
        >>> class Module(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = model.train()
        ...     def training_step(self, ids):
        ...         return self.net(ids, labels=ids).loss
        ...     def configure_optimizers(self):
        ...         return torch.optim.AdamW(self.parameters())
        >>> callback = sparsecal.LightningCallback(sparsity=0.5, output="runs/a")
        >>> trainer = lightning.Trainer(max_epochs=1, callbacks=[callback], barebones=True)
        >>> trainer.fit(Module(), torch.utils.data.DataLoader(batches[0]))
        >>> round(callback.result().achieved_sparsity, 2)
        0.5
    """

    # This holds each rank's state, from loading a checkpoint until training starts.
    _loaded: list[State] | None = None

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._choose_prefix(trainer.callbacks)

    # A callback's usual `state_dict` is not used. It would need a key that tells two callbacks
    # apart before either knows its trainer, whereas the next two methods are given the trainer.

    def on_save_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        """Store the states of all ranks. Each rank gets this call, but only the first one saves."""
        if self._calibrator is not None:
            checkpoint[self._prefix] = distributed.gather(self._calibrator.state_dict())
        elif self._loaded:
            checkpoint[self._prefix] = self._loaded

    def on_load_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(self._prefix, states_in_old_lightning_checkpoint(checkpoint))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, rank = None, trainer.global_rank
        if trainer.global_step > 0:
            if self._loaded and rank < len(self._loaded):
                saved = self._loaded[rank]
            elif self._calibrator is not None and trainer.ckpt_path is None:
                # `fit` has been called again on the same trainer, which continues the training.
                saved = self._calibrator.state_dict()
            else:
                warn("the checkpoint has no counts for this rank, so they start afresh")
        self._loaded = None
        self._begin(module, trainer.global_step, saved)

    def on_train_batch_start(self, *_: Any) -> None:
        self._started.begin_step()

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._started.end_step(trainer.global_step)
        # Lightning's own monitors read this property too. It has no public equivalent.
        if trainer._logger_connector.should_update_logs:
            module.log_dict(self._metrics(), batch_size=1)

    def on_train_end(self, *_: Any) -> None:
        self._end()

    def on_exception(self, *_: Any) -> None:
        if self._calibrator is not None:
            self._calibrator.abort()
