"""The script that two ranks run for test_held_ranks.py: torchrun held_ranks.py FOLDER."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from support import mlp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from sparsecal import calibrate, sparsify

# The inputs are [step, rank, micro-batch, rows, in_features]. The second rank's are larger.
STEPS = torch.randn(8, 2, 2, 16, 16, generator=torch.Generator().manual_seed(0))
STEPS[:, 1] *= 4


def hold(steps, wrap=lambda model: model, joins=False, epochs=1):
    """Train with `hold`, and return the thresholds. Each step accumulates its micro-batches."""
    model = mlp()
    with sparsify(model, calibrate(model, STEPS[:, 0, 0]), hold=True) as masks:
        wrapped = wrap(model)
        optimizer = torch.optim.SGD(wrapped.parameters(), 0)
        for _ in range(epochs):
            with wrapped.join() if joins else nullcontext():
                for *first, last in steps:
                    with getattr(wrapped, "no_sync", nullcontext)():
                        for micro_batch in first:
                            wrapped(micro_batch).sum().backward()
                    wrapped(last).sum().backward()
                    optimizer.step()
                    if dist.is_initialized() and dist.get_rank() == 0:
                        # Only one rank asks, so this would hang if either were a collective.
                        masks.plan(), masks.achieved_sparsity
    return masks.plan().thresholds()


def main(folder):
    """Train under each kind of parallelism, and write this rank's thresholds to the folder."""
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    steps = STEPS[:, rank]
    thresholds = {
        "ddp": hold(steps, DistributedDataParallel),
        "compiled": hold(
            steps, lambda m: torch.compile(DistributedDataParallel(m), backend="eager")
        ),
        "fsdp": hold(steps, lambda model: fully_shard(model, mesh=mesh)),
        "join": hold(steps[: 8 if rank else 3, :1], DistributedDataParallel, joins=True, epochs=2),
        "alone": hold(steps[: 8 if rank else 3]),
    }
    (folder / f"{rank}.json").write_text(json.dumps(thresholds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
