"""Connects `hold` to the training around it: the ranks, the optimizers and their checkpoints."""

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

# This numbers the keys in the process group's store, so that each `Hold` has its own.
_STORE_KEY_NUMBERS = count()
# The controller's state is saved under this key of the optimizer's first parameter group.
_GROUP_KEY = "sparsecal"
# A restarted script may calibrate again, so its targets may differ by this much on average from
# those in a checkpoint.
_TARGET_TOLERANCE = 0.02
# These are the saved states that this process has written or read, by `id`. Any other state in an
# optimizer has just been loaded from a checkpoint.
_KNOWN_STATES: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class Ranks:
    """The ranks that average this model's gradients. A process that trains alone has no others.

    The ranks sum their counts. Under DDP's `join`, a rank that has run out of batches would leave
    that sum hanging. There they all adopt the state of whichever rank steps first, through the
    process group's store.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ddp: DistributedDataParallel | None = None
        self._is_sharded: bool | None = None
        self._used_ddp_since_sum = False
        # `_agreed` is the encoded state that this rank last took from the store.
        self._key, self._agreed = f"sparsecal/hold/{next(_STORE_KEY_NUMBERS)}", ""

    def note_call(self) -> bool:
        """Note that a training call begins, and say whether every other rank makes it too."""
        # Trainer wraps the model after `sparsify`, and torch has no public way to find the wrapper.
        ddp = DistributedDataParallel._active_ddp_module
        if ddp is None:
            return self._ddp is None
        self._ddp, self._used_ddp_since_sum = ddp, True
        return ddp.require_backward_grad_sync

    def sum_counts(self, counts: Tensor) -> Tensor:
        """Sum the counts over the ranks, in place, and return them. This is a collective."""
        if self._is_sharded is None:
            self._is_sharded = is_under_fsdp(self._model)
        if self._is_sharded:
            dist.all_reduce(counts)
        elif self._ddp is not None and self._used_ddp_since_sum and not self._is_under_join():
            dist.all_reduce(counts, group=self._ddp.process_group)
        self._used_ddp_since_sum = False
        return counts

    def agree_on(self, proposed: ControllerState) -> ControllerState:
        """Return the state that all ranks adopt, given the state that this rank proposes."""
        if not self._is_under_join():
            return proposed
        encoded = base64.b64encode(np.stack(proposed).tobytes()).decode()
        return self._adopt(self._store().compare_set(self._key, self._agreed, encoded))

    def missed_state(self) -> ControllerState | None:
        """Return the state that the others adopted after this rank ran out of batches, if any."""
        if not (self._is_under_join() and dist.is_initialized()):
            return None
        latest = self._store().get(self._key) if self._store().check([self._key]) else b""
        return None if latest.decode() == self._agreed else self._adopt(latest)

    def _is_under_join(self) -> bool:
        return self._ddp is not None and self._ddp._join_config.enable

    def _store(self) -> "torch.distributed.Store":
        assert self._ddp is not None
        return self._ddp.process_group.get_group_store()

    def _adopt(self, encoded: bytes) -> ControllerState:
        """Decode a state from the store, and remember it as the agreed one."""
        self._agreed = encoded.decode()
        values = np.frombuffer(base64.b64decode(encoded))
        return ControllerState(*values.reshape(len(ControllerState._fields), -1))


class OptimizerListener(Protocol):
    """An object that is told when an optimizer has stepped, or has loaded a state dict."""

    def on_step(self, optimizer: Optimizer) -> None: ...

    def on_state_loaded(self, optimizer: Optimizer) -> None: ...


def _call_if_alive(reference: "WeakMethod[Any]", optimizer: Optimizer, *_: Any) -> None:
    if (method := reference()) is not None:
        method(optimizer)


class Optimizers:
    """The optimizers that train one model. They carry the thresholds through checkpoints.

    Every resumable checkpoint holds the optimizer's `param_groups`, whether it holds the whole
    model or only an adapter. An entry there comes back with `load_state_dict`, and leaves the files
    of weights as other tools expect them.
    """

    def __init__(self, model: nn.Module, names: Iterable[str], targets: np.ndarray) -> None:
        """Remember the masked layers' names and targets, which a checkpoint must match."""
        self._model, self._targets = model, targets
        self._names_digest = hashlib.sha256("\n".join(names).encode()).hexdigest()[:16]
        self._known: WeakSet[Optimizer] = WeakSet()
        # This callback is set only for as long as `find` should search.
        self._on_load: Callable[..., None] | None = None

    @contextmanager
    def listening(self, listener: OptimizerListener) -> Iterator[None]:
        """Tell the listener of every optimizer step inside the block, and of loaded states.

        The listener is held weakly, so that masks that are never removed keep no model alive.
        """
        self._on_load = partial(_call_if_alive, WeakMethod(listener.on_state_loaded))
        on_step = partial(_call_if_alive, WeakMethod(listener.on_step))
        handle = register_optimizer_step_post_hook(on_step)
        with ExitStack() as self._hooks:
            self._hooks.callback(finalize(listener, handle.remove))
            yield
        self._on_load = None

    def find(self, is_last: bool = False) -> None:
        """Find the model's optimizers, and report the states that they have loaded or will load.

        Nothing leads from a model to its optimizers, and Trainer creates its own, so they are
        searched for among all of Python's objects.

        Args:
            is_last: Whether later calls should do nothing. The first training call ends the search.
        """
        if (on_load := self._on_load) is None:
            return
        self._on_load = None if is_last else on_load
        for candidate in gc.get_objects():
            # A wrapper around an optimizer, such as accelerate's, has no hooks of its own.
            is_plain = issubclass(type(candidate), Optimizer) and "param_groups" in vars(candidate)
            # During a forward call, FSDP's modules hold other weights than their optimizer does.
            if is_plain and (self.includes(candidate) or is_under_fsdp(self._model)):
                self._hooks.enter_context(candidate.register_load_state_dict_post_hook(on_load))
                on_load(candidate)

    def includes(self, optimizer: Optimizer) -> bool:
        """Say whether an optimizer trains any of the model's parameters."""
        trained = (weight for group in optimizer.param_groups for weight in group["params"])
        if optimizer not in self._known and not set(self._model.parameters()).isdisjoint(trained):
            self._known.add(optimizer)
        return optimizer in self._known

    def save(self, optimizer: Optimizer, state: ControllerState) -> None:
        """Put the controller's state where the optimizer's next checkpoint will include it."""
        values = torch.from_numpy(np.stack([self._targets, *state]))
        _KNOWN_STATES[id(values)] = values
        entry = {"version": 1, "layers": self._names_digest, "values": values}
        optimizer.param_groups[0][_GROUP_KEY] = entry

    def loaded_state(self, optimizer: Optimizer) -> ControllerState | None:
        """Return the state in a newly loaded checkpoint, if it has the same layers and targets."""
        entry = optimizer.param_groups[0].get(_GROUP_KEY)
        if entry is None or entry["version"] != 1 or id(entry["values"]) in _KNOWN_STATES:
            return None
        _KNOWN_STATES[id(entry["values"])] = entry["values"]
        targets, *state = entry["values"].cpu().numpy().copy()
        has_same_layers = entry["layers"] == self._names_digest
        fits = has_same_layers and np.abs(targets - self._targets).mean() < _TARGET_TOLERANCE
        return ControllerState(*state) if fits else None
