"""What `hold` must know of the training around it: its ranks, optimizers and checkpoints."""

import base64
import gc
import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, Protocol
from weakref import WeakMethod, WeakSet, WeakValueDictionary, finalize

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from sparsecal._masking.controller import ControllerState
from sparsecal._model.wrappers import is_under_fsdp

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
            self._is_sharded = is_under_fsdp(self._model)
        if self._is_sharded:
            dist.all_reduce(counts)
        elif self._ddp is not None and self._went_through_ddp and not self._may_be_uneven():
            dist.all_reduce(counts, group=self._ddp.process_group)
        self._went_through_ddp = False
        return counts

    def agreed(self, course: ControllerState) -> ControllerState:
        """The course that all ranks take, given the one that this rank would."""
        if not self._may_be_uneven():
            return course
        proposed = base64.b64encode(np.stack(course).tobytes()).decode()
        return self._take(self._store().compare_set(self._key, self._agreed, proposed))

    def missed(self) -> ControllerState | None:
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

    def _take(self, encoded: bytes) -> ControllerState:
        self._agreed = encoded.decode()
        return ControllerState(
            *np.frombuffer(base64.b64decode(encoded)).reshape(len(ControllerState._fields), -1)
        )


# Carries the thresholds through a checkpoint, inside the optimizer's state.
# Every resumable checkpoint holds the optimizer's `param_groups`, whether it holds the whole model
# or only an adapter. An entry there comes back with `load_state_dict`, and leaves the weights'
# files as other tools expect them.

_KEY = "sparsecal"
_SAME_TARGET = 0.02  # a restarted script may calibrate again, and differ by this much

# The entries that this process has written or read. Any other has just been loaded.
_SEEN: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class Listener(Protocol):
    def on_step(self, optimizer: Optimizer) -> None: ...

    def on_state_loaded(self, optimizer: Optimizer) -> None: ...


def _tell(method: "WeakMethod[Any]", optimizer: Optimizer, *_: Any) -> None:
    if (call := method()) is not None:
        call(optimizer)


class Optimizers:
    """The optimizers that train one model."""

    def __init__(self, model: nn.Module, names: Iterable[str], targets: np.ndarray) -> None:
        self._model, self._targets = model, targets
        self._layers = hashlib.sha256("\n".join(names).encode()).hexdigest()[:16]
        self._found: WeakSet[Optimizer] = WeakSet()
        self._on_load: Callable[..., None] | None = None  # until the search has ended

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """The listener is held weakly: masks that are never removed must not keep a model alive."""
        self._on_load = partial(_tell, WeakMethod(listener.on_state_loaded))
        handle = register_optimizer_step_post_hook(partial(_tell, WeakMethod(listener.on_step)))
        with ExitStack() as self._hooks:
            self._hooks.callback(finalize(listener, handle.remove))
            yield
        self._on_load = None

    def find(self, is_last: bool = False) -> None:
        """Take any state that they have loaded, and hear of later ones.

        Nothing leads from a model to its optimizers, and Trainer makes its own, so they are looked
        for among Python's objects. That ends with the first training pass.
        """
        if (on_load := self._on_load) is None:
            return
        self._on_load = None if is_last else on_load
        for each in gc.get_objects():
            # A wrapper, such as accelerate's, has no hooks of its own.
            is_plain = issubclass(type(each), Optimizer) and "param_groups" in vars(each)
            # During a pass, FSDP's modules hold other weights than their optimizer does.
            if is_plain and (self.includes(each) or is_under_fsdp(self._model)):
                self._hooks.enter_context(each.register_load_state_dict_post_hook(on_load))
                on_load(each)

    def includes(self, optimizer: Optimizer) -> bool:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if optimizer not in self._found and not set(self._model.parameters()).isdisjoint(weights):
            self._found.add(optimizer)
        return optimizer in self._found

    def save(self, optimizer: Optimizer, course: ControllerState) -> None:
        values = torch.from_numpy(np.stack([self._targets, *course]))
        _SEEN[id(values)] = values
        optimizer.param_groups[0][_KEY] = {"version": 1, "layers": self._layers, "values": values}

    def loaded(self, optimizer: Optimizer) -> ControllerState | None:
        """The course in a checkpoint that has just been loaded, if it was for the same targets."""
        stored = optimizer.param_groups[0].get(_KEY)
        if stored is None or stored["version"] != 1 or id(stored["values"]) in _SEEN:
            return None
        _SEEN[id(stored["values"])] = stored["values"]
        targets, *course = stored["values"].cpu().numpy().copy()
        is_ours = stored["layers"] == self._layers
        is_ours = is_ours and np.abs(targets - self._targets).mean() < _SAME_TARGET
        return ControllerState(*course) if is_ours else None
