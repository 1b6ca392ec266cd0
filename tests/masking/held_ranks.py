"""What each of two ranks does for test_held_ranks.py: torchrun held_ranks.py FOLDER."""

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

# [step, rank, part, rows, width]. The second rank's inputs are larger.
STEPS = torch.randn(8, 2, 2, 16, 16, generator=torch.Generator().manual_seed(0))
STEPS[:, 1] *= 4


def hold(steps, wrap=lambda model: model, joins=False, epochs=1):
    """The thresholds after these steps, each of several accumulated parts."""
    model = mlp()
    with sparsify(model, calibrate(model, STEPS[:, 0, 0]), hold=True) as masks:
        wrapped = wrap(model)
        optimizer = torch.optim.SGD(wrapped.parameters(), 0)
        for _ in range(epochs):
            with wrapped.join() if joins else nullcontext():
                for *first, last in steps:
                    with getattr(wrapped, "no_sync", nullcontext)():
                        for part in first:
                            wrapped(part).sum().backward()
                    wrapped(last).sum().backward()
                    optimizer.step()
                    if dist.is_initialized() and dist.get_rank() == 0:
                        masks.plan(), masks.achieved_sparsity  # no collectives
    return masks.plan().thresholds()


def main(folder):
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    own = STEPS[:, rank]
    found = {
        "ddp": hold(own, DistributedDataParallel),
        "compiled": hold(own, lambda m: torch.compile(DistributedDataParallel(m), backend="eager")),
        "fsdp": hold(own, lambda model: fully_shard(model, mesh=mesh)),
        "join": hold(own[: 8 if rank else 3, :1], DistributedDataParallel, joins=True, epochs=2),
        "alone": hold(own[: 8 if rank else 3]),
    }
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
