"""Defines `LayerHook`, the base class of all that counts, masks or downcasts a layer's input."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

from torch import Tensor, nn

from sparsecal._model.tokens import RowInfo


class HookPriority(IntEnum):
    """The order in which the hooks at one hook point run, whichever was attached first.

    An observer sees the input after any simulated downcast and before the mask. A hook that
    measures the sparsity sees the masked input.
    """

    DOWNCAST = 0
    OBSERVE = 1
    MASK = 2
    MEASURE = 3


class LayerHook:
    """A hook that sees the input of a matmul, and may change that input or the output.

    A subclass overrides `before`, `arguments` or `after`. These work alike at a linear layer and at
    a projection of fused experts. Pickled models refer to `before_layer` and `after_layer` by name.

    Attributes:
        order: When the hook runs, among the hooks of its hook point.
        changes_output: Whether `after` must be called.
        rows_of: Describes the rows of an input. `AttachedHooks` sets it.
    """

    order = HookPriority.OBSERVE
    changes_output = False
    rows_of: Callable[[Tensor], RowInfo] | None = None

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        """See the input of the matmul, and possibly replace it.

        Args:
            x: The input [..., in_features].
            rows: Which rows of x are padding, which stay dense, and which expert each goes to.

        Returns:
            The input that the matmul gets: x itself, or a tensor of the same shape.
        """
        return x

    def arguments(self, x: Tensor, rows: RowInfo) -> dict[str, Tensor]:
        """Return further keyword arguments for the matmul, given the x that `before` returned."""
        return {}

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        """See the output of the matmul, and possibly replace it. This needs `changes_output`.

        Args:
            y: The output [..., out_features].
            rows: As for `before`.

        Returns:
            The output that the model gets: y itself, or a tensor of the same shape.
        """
        return y

    def rows(self, x: Tensor) -> RowInfo:
        """Return what is known about the rows of an input x [..., in_features]."""
        return RowInfo() if self.rows_of is None else self.rows_of(x)

    def before_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run `at_layer` as a PyTorch forward pre-hook, and return any changed arguments."""
        x = input_of(args, kwargs)
        if (new_x := self.at_layer(layer, x, self.rows(x))) is x:
            return None
        if args:
            return (new_x, *args[1:]), kwargs
        return args, {key: new_x if value is x else value for key, value in kwargs.items()}

    def at_layer(self, layer: nn.Module, x: Tensor, rows: RowInfo) -> Tensor:
        """Run `before` at a linear layer. A hook that needs the layer's module overrides this."""
        return self.before(x, rows)

    def after_layer(self, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        """Run `after` as a PyTorch forward hook."""
        return self.after(y, self.rows(input_of(args, kwargs)))


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return the input of a linear layer's call.

    Args:
        args, kwargs: The arguments of the call.

    Returns:
        The first positional argument, or else the first keyword argument that is a tensor.
    """
    return args[0] if args else next(v for v in kwargs.values() if isinstance(v, Tensor))


class HookCallable(partial[Any]):
    """A PyTorch hook that becomes `inert` under `deepcopy` or `torch.save`.

    A copy of a hooked model is therefore neither counted nor masked.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return make_inert, ()


def inert(*_: Any) -> None:
    """Do nothing. This function takes the place of a `HookCallable` in a copy of a model."""


def make_inert() -> Callable[..., None]:
    """Return `inert`. Unpickling a `HookCallable` calls this function."""
    return inert


def layer_hook_of(hook: Any) -> LayerHook | None:
    """Return the layer hook behind a PyTorch hook.

    Args:
        hook: A value from a module's `_forward_pre_hooks` or `_forward_hooks`.

    Returns:
        The `LayerHook` whose method it calls, or None for any other hook.
    """
    instance = getattr(hook.func if isinstance(hook, HookCallable) else hook, "__self__", None)
    return instance if isinstance(instance, LayerHook) else None


# Pickles store this module name, which stays valid when private modules move.
inert.__module__ = make_inert.__module__ = "sparsecal.hf"
