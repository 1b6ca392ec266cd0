"""The few collectives. Each is one exchange that every rank makes, whatever it has seen."""

from typing import Any

import torch.distributed as dist

from sparsecal._run import state_file
from sparsecal._run.run import Run
from sparsecal._run.store import pool


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(value: Any) -> list[Any]:
    """Every rank's value, in rank order."""
    values = [value] * rank_and_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def pool_ranks(run: Run) -> Run:
    """The sum of every rank's run, on every rank."""
    shares = gather(state_file.encode(run))
    pooled = pool([state_file.decode(share, "a rank's counts") for share in shares])
    return Run(pooled.records, pooled.settings, run.history)
