"""A Calibrator's state for a training checkpoint: its run, and the blocks of its last steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from sparsecal._calibration.observer import Blocks
from sparsecal._errors import InputError
from sparsecal._run import state_file
from sparsecal._run.run import Run
from sparsecal.hf import files_in_old_state

_RUN, _BLOCK, _RANK = "calibration", "recent.", "rank-"
State = Mapping[str, Any]


def as_state(data: bytes, rank: int) -> dict[str, bytes]:
    """Give the state the form that `torch.distributed.checkpoint` can load.

    That loads a tensor only into one of the same size, and it keeps only one rank's value for each
    key. So the state is bytes, under a key that names the rank.
    """
    return {f"{_RANK}{rank}": data}


def encode_state(run: Run, blocks: Blocks | None) -> bytes:
    """Return a safetensors file in which each tensor holds the bytes of a run's state file."""
    runs = {_RUN: run}
    for number, records in blocks.records.items() if blocks else ():
        assert blocks is not None
        settings = run.noting(recent=blocks.steps).settings
        runs[f"{_BLOCK}{number}"] = Run(tuple(records), settings)
    files = {key: np.frombuffer(state_file.encode(part), np.uint8) for key, part in runs.items()}
    return safetensors.numpy.save(files)


def decode_state(state: State) -> tuple[Run, Blocks | None]:
    files = _files_in(state)
    if _RUN not in files:
        raise InputError("this is not a Calibrator's state_dict")
    runs = {key: state_file.decode(data, "the state_dict") for key, data in files.items()}
    run, window, blocks = runs.pop(_RUN), None, {}
    for key, block in runs.items():
        window, blocks[int(key.removeprefix(_BLOCK))] = block.settings.recent, block.records
    return run, Blocks(window, blocks) if window else None


def _files_in(state: State) -> dict[str, bytes]:
    data = next((state[key] for key in state if str(key).startswith(_RANK)), None)
    if not isinstance(data, bytes):
        return files_in_old_state(state, (_RUN, _BLOCK))
    try:
        return {key: array.tobytes() for key, array in safetensors.numpy.load(data).items()}
    except safetensors.SafetensorError as error:
        raise InputError(f"the state_dict is corrupt: {error}") from error
