"""Defines the Calibrator that each model of a script gets."""

import hashlib
import os
from pathlib import Path

from torch import nn

from sparsecal._calibration.calibrator import Calibrator
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.wrappers import unwrap
from sparsecal._run.layers import target_from_json
from sparsecal._script.launch import ScriptLaunch


class ScriptCalibrator(Calibrator):
    """A Calibrator that takes its options from the command, and claims a folder for its run."""

    def __init__(self, model: nn.Module, launch: ScriptLaunch) -> None:
        # The ranks' copies of one model have the same layers, and start with the same weights.
        points = find_hook_points(model)
        identity = repr(([point.layers for point in points], fingerprint(points)))
        digest, rank = hashlib.sha256(identity.encode()).hexdigest(), self._rank_and_size()[0]
        folder = launch.claim_folder(type(unwrap(model)).__name__, digest, rank)
        options = dict(launch.options)
        options["sparsity"] = target_from_json(options["sparsity"])
        super().__init__(model, output=folder, **options)
        self._stream.note(data=Path(launch.script).name)

    def _rank_and_size(self) -> tuple[int, int]:
        """Return the rank and the world size, from torchrun's variables if there is no group.

        A script may call its model before it joins the process group, or may never join one.
        """
        rank, size = super()._rank_and_size()
        if size == 1 and "RANK" in os.environ:
            return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1"))
        return rank, size

    def sync_if_watching(self, model: nn.Module) -> bool:
        """Return whether this Calibrator watches the model, and if so hook any new layers.

        The model may have been put in a new wrapper since this Calibrator was made.
        """
        if is_watching := self._attachment.model() is unwrap(model):
            self._attachment.sync_with_model()
        return is_watching

    def finish(self) -> None:
        """Close with no warnings about the result, since the summary lists those."""
        self._attachment.end_step()
        self._attachment.close()
