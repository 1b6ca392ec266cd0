"""Keeps the ranks of a data-parallel training on the same thresholds."""

import base64
from itertools import count

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparsecal._imports import is_a
from sparsecal._training.steering import Course

_FSDP = ("torch.distributed.fsdp.FSDPModule", "torch.distributed.fsdp.FullyShardedDataParallel")
_NUMBERS = count()


class Ranks:
    """The ranks that share this model's gradients. One that trains alone has no others.

    They sum their counts. Under DDP's `join`, where a rank that has run out of batches would leave
    that sum hanging, they all take the thresholds of whichever rank moves first instead.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ddp: DistributedDataParallel | None = None
        self._is_sharded: bool | None = None
        self._went_through_ddp = False  # since the last sum
        self._key, self._agreed = f"sparsecal/hold/{next(_NUMBERS)}", ""

    def note_pass(self) -> bool:
        """A training pass begins. Says whether the other ranks are sure to make it too."""
        # Trainer wraps the model after `sparsify`, and torch has no public way to find the wrapper.
        ddp = DistributedDataParallel._active_ddp_module
        if ddp is None:
            return self._ddp is None
        self._ddp, self._went_through_ddp = ddp, True
        return ddp.require_backward_grad_sync

    def summed(self, counts: Tensor) -> Tensor:
        """The counts of all ranks. A collective."""
        if self._is_sharded is None:
            self._is_sharded = any(is_a(m, name) for m in self._model.modules() for name in _FSDP)
        if self._is_sharded:
            dist.all_reduce(counts)
        elif self._ddp is not None and self._went_through_ddp and not self._may_be_uneven():
            dist.all_reduce(counts, group=self._ddp.process_group)
        self._went_through_ddp = False
        return counts

    def agreed(self, course: Course) -> Course:
        """The course that all ranks take, given the one that this rank would."""
        if not self._may_be_uneven():
            return course
        proposed = base64.b64encode(np.stack(course).tobytes()).decode()
        return self._take(self._store().compare_set(self._key, self._agreed, proposed))

    def missed(self) -> Course | None:
        """The course that the others took after this rank had run out of batches."""
        if not (self._may_be_uneven() and dist.is_initialized()):
            return None
        latest = self._store().get(self._key) if self._store().check([self._key]) else b""
        return None if latest.decode() == self._agreed else self._take(latest)

    def _may_be_uneven(self) -> bool:
        return self._ddp is not None and self._ddp._join_config.enable

    def _store(self) -> "torch.distributed.Store":
        assert self._ddp is not None
        return self._ddp.process_group.get_group_store()

    def _take(self, encoded: bytes) -> Course:
        self._agreed = encoded.decode()
        return Course(*np.frombuffer(base64.b64decode(encoded)).reshape(len(Course._fields), -1))
