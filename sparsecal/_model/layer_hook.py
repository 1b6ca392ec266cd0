"""What runs at a linear product: counting, masking and rounding all have this shape."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

from torch import Tensor, nn

from sparsecal._model.tokens import RowInfo


class HookPriority(IntEnum):
    """Visitors at one site run in this order, whichever was attached first."""

    ROUND = 0
    OBSERVE = 1
    MASK = 2
    MEASURE = 3


class LayerHook:
    order = HookPriority.OBSERVE
    changes_output = False
    rows_of: Callable[[Tensor], RowInfo] | None = None  # `Hooks` sets it

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        """The input that the product gets instead of x."""
        return x

    def arguments(self, x: Tensor, rows: RowInfo) -> dict[str, Tensor]:
        """Further keyword arguments for the product, given what `before` returned."""
        return {}

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        """The output that the model gets instead of y. Called only if `changes_output`."""
        return y

    def rows(self, x: Tensor) -> RowInfo:
        return RowInfo() if self.rows_of is None else self.rows_of(x)

    def before_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        """`before`, as a forward pre-hook."""
        x = input_of(args, kwargs)
        if (seen := self.at_layer(layer, x, self.rows(x))) is x:
            return None
        if args:
            return (seen, *args[1:]), kwargs
        return args, {key: seen if value is x else value for key, value in kwargs.items()}

    def at_layer(self, layer: nn.Module, x: Tensor, rows: RowInfo) -> Tensor:
        return self.before(x, rows)

    def after_layer(self, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        """`after`, as a forward hook."""
        return self.after(y, self.rows(input_of(args, kwargs)))


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else next(v for v in kwargs.values() if isinstance(v, Tensor))


class HookCallable(partial[Any]):
    """A hook that does not survive `deepcopy` or `torch.save`, so a copy is on its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return make_inert, ()


def inert(*_: Any) -> None:
    """What a hook becomes in a copy of a model: it does nothing."""


def make_inert() -> Callable[..., None]:
    return inert


def layer_hook_of(hook: Any) -> LayerHook | None:
    owner = getattr(hook.func if isinstance(hook, HookCallable) else hook, "__self__", None)
    return owner if isinstance(owner, LayerHook) else None


inert.__module__ = make_inert.__module__ = "sparsecal.hf"  # the name that pickle stores
