"""The collectives that calibration needs.

Each is a single exchange that every rank makes, whatever data it has seen, so that ranks with
unequal numbers of batches cannot hang.
"""

from typing import Any

import torch.distributed as dist

from sparsecal._run import state_file
from sparsecal._run.run import Run
from sparsecal._run.store import pool


def rank_and_size() -> tuple[int, int]:
    """Find this process's place in `torch.distributed`.

    Returns:
        The rank and the world size, which are 0 and 1 if there is no process group.
    """
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(value: Any) -> list[Any]:
    """Exchange a value between all ranks. Every rank must call this.

    Args:
        value: This rank's value, which must be picklable.

    Returns:
        The value of every rank, in rank order.
    """
    values = [value] * rank_and_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def pool_ranks(run: Run) -> Run:
    """Return the sum of all ranks' runs, with this rank's history. Every rank must call this."""
    shards = gather(state_file.encode(run))
    pooled = pool([state_file.decode(shard, "a rank's counts") for shard in shards])
    return Run(pooled.records, pooled.settings, run.history)
