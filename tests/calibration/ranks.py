"""What each of two ranks does for test_distributed.py: torchrun ranks.py FOLDER."""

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
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    share = BATCHES[rank::2]  # three batches and two

    model = DistributedDataParallel(tiny("llama"))
    with Calibrator(model, output=folder / "ddp") as calibrator, model.join():
        for ids in share:
            model(ids, labels=ids).loss.backward()
            if rank == 0:
                calibrator.result()  # no collective, or this would hang
    calibrator.gather().save(folder / f"gathered-{rank}")
    calibrate(model, share, exact=True, distributed=True, output=folder / "exact")

    with Calibrator(model := mlp(), output=folder / "recent", recent=3) as calibrator:
        for x in ROWS[rank::2]:
            model(x)
    calibrator.gather().save(folder / f"recent-{rank}")

    dcp.save({"sparsecal": calibrator}, checkpoint_id=folder / "checkpoint")
    with Calibrator(model, output=folder / "recent-resumed", recent=3) as resumed:
        dcp.load({"sparsecal": resumed}, checkpoint_id=folder / "checkpoint")

    checkpoint = None
    for epochs in (1, 2):
        where = folder / "lightning"
        trainer, module, _ = lightning_parts("lightning.pytorch", where, epochs, devices=2)
        trainer.fit(module, loader(ROWS[rank::2]), ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path

    model = tiny("llama")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Calibrator(model, output=folder / "fsdp"):
        for ids in share[:2]:
            model(ids, labels=ids).loss.backward()
            optimizer.step()

    experts = SINGLE_TOKENS[rank::2]
    calibrate(tiny("mixtral"), experts, exact=True, distributed=True, output=folder / "experts")
    alone = [] if rank else BATCHES
    calibrate(tiny("llama"), alone, exact=True, distributed=True, output=folder / "idle-rank")
    options = {"allocate": "sensitivity", "distributed": True}
    calibrate(tiny("llama"), share, **options, output=folder / "sensitivity")
    rows = [] if rank else [torch.rand(99, 16)]
    calibrate(mlp(), rows, correct=True, distributed=True).save(folder / f"corrected-{rank}")

    with pytest.raises(InputError, match="tensor-parallel"):
        Calibrator(parallelize_module(mlp(), mesh, {"0": ColwiseParallel()}))

    model = tiny("llama")
    calibrator = Calibrator(model, output=folder / "died")
    model(share[0])
    calibrator.flush()
    dist.barrier()
    dist.destroy_process_group()
    model(share[1])
    if rank == 1:
        os._exit(0)  # no last flush


if __name__ == "__main__":
    main(Path(sys.argv[1]))
