"""What runs at a linear product: counting, masking and rounding all have this shape."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from torch import Tensor

from sparsecal._model.tokens import Rows


class Order(IntEnum):
    """Visitors at one site run in this order, whichever was attached first."""

    ROUND = 0
    OBSERVE = 1
    MASK = 2
    MEASURE = 3


class Visitor:
    order = Order.OBSERVE
    changes_output = False

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        """The input that the product gets instead of x."""
        return x

    def arguments(self, x: Tensor, rows: Rows) -> dict[str, Tensor]:
        """Further keyword arguments for the layer, given what `before` returned."""
        return {}

    def after(self, y: Tensor, rows: Rows) -> Tensor:
        """The output that the model gets instead of y. Called only if `changes_output`."""
        return y


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else next(v for v in kwargs.values() if isinstance(v, Tensor))


def visit(visitor: Visitor, rows: Rows, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A layer's arguments after the visitor, as a forward pre-hook returns them."""
    x = input_of(args, kwargs)
    seen = visitor.before(x, rows)
    more = visitor.arguments(seen, rows)
    if seen is x and not more:
        return None
    if args:
        return (seen, *args[1:]), kwargs | more
    return args, {key: seen if value is x else value for key, value in kwargs.items()} | more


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
