"""Attaches visitors to a model's linear products, and removes them again."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparsecal._errors import InputError, is_a
from sparsecal._model import experts
from sparsecal._model.experts import Handle
from sparsecal._model.sites import Site, refuse_tensor_parallel
from sparsecal._model.tokens import Rows, Tokens
from sparsecal._model.visitor import Hook, Order, Visitor, visitor_of


def _is_sharded(weight: Tensor | None) -> bool:
    return not torch.compiler.is_compiling() and is_a(weight, "torch.distributed.tensor.DTensor")


def forget_compiled_graphs() -> None:
    """A graph that `torch.compile` has already made would go on with the hooks it was made with."""
    if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
        torch.compiler.reset()


class Hooks:
    """The hooks of some visitors, until `remove` or the end of a `with` block."""

    def __init__(
        self, tokens: Tokens, visitors: Mapping[Site, Visitor], follows_calls: bool = True
    ) -> None:
        """Without `follows_calls`, the caller tells `tokens` of each call that begins and ends."""
        self.handles: list[RemovableHandle] = []
        self._links: list[RemovableHandle | Handle] = []
        self._link(tokens, visitors)
        for module, owner in tokens.owners.items() if follows_calls else ():
            self._hook_entry(module, is_first=owner.reads_values)
        for site, visitor in visitors.items():
            if not site.product:
                self._hook_layer(site.module, visitor)

    def _link(self, tokens: Tokens, visitors: Mapping[Site, Visitor]) -> None:
        """Tell the visitors where to ask about their rows. Fused experts take no hooks."""
        self._unlink()
        self.tokens = tokens
        for site, visitor in visitors.items():
            visitor.rows_of = partial(_rows_at, tokens, site)
            if site.product:
                self._links.append(experts.attach(site, visitor))

    def _unlink(self) -> None:
        while self._links:
            self._links.pop().remove()

    def _as_hook(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return Hook(method)

    def _hook_entry(self, module: nn.Module, is_first: bool = False) -> None:
        enter, leave = self._as_hook(self.enter), self._as_hook(self.leave)
        self.handles += [
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=is_first),
            module.register_forward_hook(leave, always_call=True),
        ]

    def _hook_layer(self, layer: nn.Module, visitor: Visitor) -> None:
        before, after = self._as_hook(visitor.before_layer), self._as_hook(visitor.after_layer)
        self.handles.append(layer.register_forward_pre_hook(before, with_kwargs=True))
        for key, hook in list(layer._forward_pre_hooks.items()):
            if (other := visitor_of(hook)) is not None and other.order > visitor.order:
                layer._forward_pre_hooks.move_to_end(key)  # type: ignore[attr-defined]
        if visitor.changes_output:
            self.handles.append(layer.register_forward_hook(after, with_kwargs=True, prepend=True))

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.tokens.enter(module, args, kwargs)

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        self.tokens.leave(module, output)

    def remove(self) -> None:
        self._unlink()
        while self.handles:
            self.handles.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _rows_at(tokens: Tokens, site: Site, x: Tensor) -> Rows:
    # FSDP2 has gathered its weight by now; tensor parallelism never does.
    weight = site.module._parameters.get("weight")
    if weight is not None and type(weight) is not nn.Parameter and _is_sharded(weight):
        refuse_tensor_parallel(site.layers[0].name)
    return tokens.rows(site, x)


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


class _Narrowing(Visitor):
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
            visitors = {site: _Narrowing(precision) for site in sites if not site.obstacle}
            stack.enter_context(Hooks(Tokens(model), visitors))
        yield
