"""Attaches visitors to a model's linear products, and removes them again."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparsecal._errors import InputError, is_a
from sparsecal._model import experts
from sparsecal._model.experts import Handle
from sparsecal._model.sites import Site, refuse_tensor_parallel
from sparsecal._model.tokens import Positions, Rows
from sparsecal._model.visitor import Hook, Order, Visitor, input_of, visit


def _is_sharded(weight: Tensor | None) -> bool:
    return not torch.compiler.is_compiling() and is_a(weight, "torch.distributed.tensor.DTensor")


def forget_compiled_graphs() -> None:
    """A graph that `torch.compile` has already made would go on with the hooks it was made with."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


class Tap:
    """The hooks of one observer or one set of masks."""

    def __init__(
        self,
        positions: Positions,
        visitors: Mapping[Site, Visitor],
        on_step: Callable[[], None] | None = None,
    ) -> None:
        self.owner: object = None
        self._positions, self._on_step = positions, on_step
        self._handles: list[RemovableHandle | Handle] = []
        for module, owner in positions.owners.items():
            enter, leave = Hook(partial(self._enter, owner)), Hook(partial(self._leave, owner))
            self._handles += [
                module.register_forward_pre_hook(
                    enter, with_kwargs=True, prepend=owner.reads_values
                ),
                module.register_forward_hook(leave, always_call=True),
            ]
        self.add(visitors)

    def add(self, visitors: Mapping[Site, Visitor]) -> None:
        for site, visitor in visitors.items():
            if site.product:
                self._handles.append(experts.attach(site, visitor, self._positions))
            else:
                self._attach(site, visitor)

    def _attach(self, site: Site, visitor: Visitor) -> None:
        module = site.module
        before = Hook(partial(self._before, site, visitor), visitor.order)
        self._handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
        for key, hook in list(module._forward_pre_hooks.items()):
            own = getattr(hook, "__self__", hook)  # a loaded model's hook is a method of its mask
            if isinstance(own, Hook | Visitor) and own.order > visitor.order:
                module._forward_pre_hooks.move_to_end(key)  # type: ignore[attr-defined]
        if visitor.changes_output:
            after = Hook(partial(self._after, site, visitor))
            self._handles.append(
                module.register_forward_hook(after, with_kwargs=True, prepend=True)
            )

    def _enter(self, owner: Any, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._positions.enter(owner, args, kwargs)

    def _leave(self, owner: Any, _: nn.Module, args: Any, output: Any) -> None:
        outermost = self._positions.leave(owner, output)
        if outermost and output is not None and self._on_step:  # None: the call raised
            self._on_step()

    def _before(self, site: Site, visitor: Visitor, module: Any, args: Any, kwargs: Any) -> Any:
        # FSDP2 has gathered its weight by now; tensor parallelism never does.
        weight = module._parameters.get("weight")
        if type(weight) is not nn.Parameter and _is_sharded(weight):
            refuse_tensor_parallel(site.layers[0].name)
        return visit(visitor, self._positions.rows(site, input_of(args, kwargs)), args, kwargs)

    def _after(self, site: Site, visitor: Visitor, _: Any, args: Any, kwargs: Any, y: Any) -> Any:
        return visitor.after(y, self._positions.rows(site, input_of(args, kwargs)))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.remove()


Precision = Literal["fp16", "bf16", "bf16-truncate"]


def check_precision(precision: str | None) -> None:
    if precision not in (None, *get_args(Precision)):
        choices = ", ".join(get_args(Precision))
        raise InputError(f"simulate must be one of {choices}, not {precision!r}")


def narrow(x: Tensor, precision: str) -> Tensor:
    """x in the 16-bit dtype."""
    if precision == "bf16-truncate":
        # A NaN whose payload lies in the low bits alone would otherwise turn infinite.
        truncated = (x.detach().float().view(torch.int32) & -0x10000).view(torch.float32)
        return torch.where(x.isnan(), x, truncated).bfloat16()
    return x.half() if precision == "fp16" else x.bfloat16()


class Rounding(Visitor):
    order = Order.ROUND

    def __init__(self, precision: str) -> None:
        self.precision = precision

    def before(self, x: Tensor, rows: Rows) -> Tensor:
        rounded = narrow(x.detach(), self.precision).to(x.dtype)
        # Gradients pass at full precision; x - x is 0 wherever a gradient means anything.
        return rounded + (x - x.detach()).nan_to_num(0.0) if x.requires_grad else rounded


@contextmanager
def rounding(model: nn.Module, sites: Iterable[Site], precision: str | None) -> Iterator[None]:
    """Round the input of every site inside this block. None rounds nothing."""
    with ExitStack() as stack:
        if precision is not None:
            visitors = {site: Rounding(precision) for site in sites if not site.obstacle}
            stack.enter_context(Tap(Positions(model), visitors))
        yield
