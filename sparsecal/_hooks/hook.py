"""The wrapper around every function that sparsecal registers on a user's own model."""

from collections.abc import Callable
from typing import Any


class Hook:
    """A hook that does not survive `deepcopy` or `torch.save`, so a copy is on its own."""

    def __init__(self, call: Callable[..., Any], order: int = 0) -> None:
        self.call, self.order = call, order

    def __call__(self, *args: Any) -> Any:
        return self.call(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return make_inert, ()


def inert(*_: Any) -> None:
    """What a hook becomes in a copy of a model: it does nothing."""


def make_inert() -> Callable[..., None]:
    return inert


inert.__module__ = make_inert.__module__ = "sparsecal.hf"  # the name that pickle stores
