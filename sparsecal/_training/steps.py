"""Tells listeners of every optimizer's step, and of every state that is loaded into one.

Nothing leads from a model to its optimizers, so all of them are heard, for as long as anyone
listens. Listeners are held weakly: masks that are never removed must not keep a model alive.
"""

from contextlib import ExitStack
from functools import wraps
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook


class Listener(Protocol):
    def on_step(self, optimizer: Optimizer) -> None: ...

    def on_state_loaded(self, optimizer: Optimizer) -> None: ...


_LISTENERS: WeakKeyDictionary[Listener, None] = WeakKeyDictionary()  # in one order on every rank
_HOOKS = ExitStack()


def _tell_of_step(optimizer: Optimizer, *_: Any) -> None:
    for listener in list(_LISTENERS):
        listener.on_step(optimizer)


def _hook_all_optimizers() -> None:
    _HOOKS.enter_context(register_optimizer_step_post_hook(_tell_of_step))
    load = Optimizer.load_state_dict

    @wraps(load)
    def load_and_tell(self: Optimizer, state_dict: dict[str, Any]) -> None:
        load(self, state_dict)
        for listener in list(_LISTENERS):
            listener.on_state_loaded(self)

    # torch's own hooks for loading are those of one optimizer, and Trainer makes its own later.
    Optimizer.load_state_dict = load_and_tell  # type: ignore[method-assign]
    _HOOKS.callback(setattr, Optimizer, "load_state_dict", load)


def listen(listener: Listener) -> None:
    _HOOKS.close()
    _hook_all_optimizers()
    _LISTENERS[listener] = None


def stop_listening(listener: Listener) -> None:
    _LISTENERS.pop(listener, None)
    if not _LISTENERS:
        _HOOKS.close()
