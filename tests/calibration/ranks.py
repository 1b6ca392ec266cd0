"""The program of the two ranks of test_distributed.py, which runs `torchrun ranks.py FOLDER`."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import mlp, tiny, tokens
from test_callbacks import ROWS, lightning_parts, loader
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from sparsecal import Calibrator, InputError, calibrate

BATCHES = tokens(5)
SINGLE_TOKENS = [torch.tensor([[token]]) for token in (5, 9, 60)]


def main(folder):
    """Calibrate in each distributed setting, and leave each run in a subfolder for the tests."""
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    shard = BATCHES[rank::2]  # Rank 0 gets three batches, and rank 1 gets two.

    model = DistributedDataParallel(tiny("llama"))
    with Calibrator(model, output=folder / "ddp") as calibrator, model.join():
        for ids in shard:
            model(ids, labels=ids).loss.backward()
            if rank == 0:
                calibrator.result()  # This would hang if it were a collective.
    calibrator.gather().save(folder / f"gathered-{rank}")
    calibrate(model, shard, exact=True, distributed=True, output=folder / "exact")

    with Calibrator(model := mlp(), output=folder / "recent", recent=3) as calibrator:
        for x in ROWS[rank::2]:
            model(x)
    calibrator.gather().save(folder / f"recent-{rank}")

    dcp.save({"sparsecal": calibrator}, checkpoint_id=folder / "checkpoint")
    with Calibrator(model, output=folder / "recent-resumed", recent=3) as resumed:
        dcp.load({"sparsecal": resumed}, checkpoint_id=folder / "checkpoint")

    checkpoint = None
    for epochs in (1, 2):
        logs = folder / "lightning"
        trainer, module, _ = lightning_parts("lightning.pytorch", logs, epochs, devices=2)
        trainer.fit(module, loader(ROWS[rank::2]), ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path

    model = tiny("llama")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Calibrator(model, output=folder / "fsdp"):
        for ids in shard[:2]:
            model(ids, labels=ids).loss.backward()
            optimizer.step()

    experts = SINGLE_TOKENS[rank::2]
    calibrate(tiny("mixtral"), experts, exact=True, distributed=True, output=folder / "experts")
    batches_or_none = [] if rank else BATCHES
    calibrate(
        tiny("llama"), batches_or_none, exact=True, distributed=True, output=folder / "idle-rank"
    )
    options = {"allocate": "sensitivity", "distributed": True}
    calibrate(tiny("llama"), shard, **options, output=folder / "sensitivity")
    rows = [] if rank else [torch.rand(99, 16)]
    calibrate(mlp(), rows, correct=True, distributed=True).save(folder / f"corrected-{rank}")

    with pytest.raises(InputError, match="tensor-parallel"):
        Calibrator(parallelize_module(mlp(), mesh, {"0": ColwiseParallel()}))

    model = tiny("llama")
    calibrator = Calibrator(model, output=folder / "died")
    model(shard[0])
    calibrator.flush()
    dist.barrier()
    dist.destroy_process_group()
    model(shard[1])
    if rank == 1:
        os._exit(0)  # This rank dies without writing its last values.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
