"""Encodes and decodes the state that a Calibrator puts in a training checkpoint.

The state holds the run, and each block of the `recent` window as a small run of its own.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from sparsecal._calibration.observer import RecentBlocks
from sparsecal._errors import InputError
from sparsecal._run import state_file
from sparsecal._run.run import Run
from sparsecal.hf import files_in_old_state

# Checkpoints store these: the key of the run, and the prefixes of a block's and of a rank's key.
_RUN, _BLOCK, _RANK = "calibration", "recent.", "rank-"
State = Mapping[str, Any]


def as_state(data: bytes, rank: int) -> dict[str, bytes]:
    """Wrap an encoded state in a dict that `torch.distributed.checkpoint` can load.

    That library loads a tensor only into one of the same size, and keeps only one rank's value for
    each key. So the value is bytes, and the key names the rank.
    """
    return {f"{_RANK}{rank}": data}


def encode_state(run: Run, blocks: RecentBlocks | None) -> bytes:
    """Return a safetensors file in which each tensor holds the bytes of a run's state file."""
    runs = {_RUN: run}
    if blocks is not None:
        settings = run.with_settings(recent=blocks.steps).settings
        runs |= {f"{_BLOCK}{n}": Run(tuple(block), settings) for n, block in blocks.records.items()}
    files = {key: np.frombuffer(state_file.encode(part), np.uint8) for key, part in runs.items()}
    return safetensors.numpy.save(files)


def decode_state(state: State) -> tuple[Run, RecentBlocks | None]:
    """Return the run in a `state_dict`, and its `recent` window if it has one."""
    files = _files_in(state)
    if _RUN not in files:
        raise InputError("this is not a Calibrator's state_dict")
    runs = {key: state_file.decode(data, "the state_dict") for key, data in files.items()}
    run, window, blocks = runs.pop(_RUN), None, {}
    for key, block in runs.items():
        window, blocks[int(key.removeprefix(_BLOCK))] = block.settings.recent, block.records
    return run, RecentBlocks(window, blocks) if window else None


def _files_in(state: State) -> dict[str, bytes]:
    """Return the encoded state file of the run, and of each block, by its key."""
    data = next((state[key] for key in state if str(key).startswith(_RANK)), None)
    if not isinstance(data, bytes):
        return files_in_old_state(state, (_RUN, _BLOCK))
    try:
        return {key: array.tobytes() for key, array in safetensors.numpy.load(data).items()}
    except safetensors.SafetensorError as error:
        raise InputError(f"the state_dict is corrupt: {error}") from error
