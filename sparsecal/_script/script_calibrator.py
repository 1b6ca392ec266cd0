"""The Calibrator that one of a script's models gets."""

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
    def __init__(self, model: nn.Module, job: ScriptLaunch) -> None:
        # The ranks' copies of one model have the same layers, and start with the same weights.
        hook_points = find_hook_points(model)
        identity = repr(
            ([hook_point.layers for hook_point in hook_points], fingerprint(hook_points))
        )
        digest, rank = hashlib.sha256(identity.encode()).hexdigest(), self._rank_and_size()[0]
        folder = job.claim_folder(type(unwrap(model)).__name__, digest, rank)
        options = dict(job.options)
        options["sparsity"] = target_from_json(options["sparsity"])
        super().__init__(model, output=folder, **options)
        self._stream.note_data(Path(job.script).name)

    def _rank_and_size(self) -> tuple[int, int]:
        """Under torchrun, a script may call its model before it joins the ranks, or never join."""
        rank, size = super()._rank_and_size()
        if size == 1 and "RANK" in os.environ:
            return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", "1"))
        return rank, size

    def follow_if_watching(self, model: nn.Module) -> bool:
        """If this is its model, perhaps in a new wrapper, hook the layers that it has gained."""
        if is_watching := self._attachment.model() is unwrap(model):
            self._attachment.look_at_model()
        return is_watching

    def finish(self) -> None:
        self._attachment.end_step()
        self._attachment.close()
