"""Simulates 16-bit activations, by rounding the input of every linear layer."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.layer_hook import HookPriority, LayerHook
from sparsecal._model.tokens import RowInfo, TokenTracker

Precision = Literal["fp16", "bf16", "bf16-truncate"]


def check_precision(precision: str | None) -> None:
    if precision not in (None, *get_args(Precision)):
        choices = ", ".join(get_args(Precision))
        raise InputError(f"simulate must be one of {choices}, not {precision!r}")


def downcast(x: Tensor, precision: str) -> Tensor:
    """x in the 16-bit dtype."""
    if precision == "bf16-truncate":
        # A NaN whose payload lies in the low bits alone would otherwise turn infinite.
        truncated = (x.detach().float().view(torch.int32) & -0x10000).view(torch.float32)
        return torch.where(x.isnan(), x, truncated).bfloat16()
    return x.half() if precision == "fp16" else x.bfloat16()


class _Narrowing(LayerHook):
    order = HookPriority.ROUND

    def __init__(self, precision: str) -> None:
        self.precision = precision

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        rounded = downcast(x.detach(), self.precision).to(x.dtype)
        # Gradients pass at full precision; x - x is 0 wherever a gradient means anything.
        return rounded + (x - x.detach()).nan_to_num(0.0) if x.requires_grad else rounded


@contextmanager
def simulating(
    model: nn.Module, hook_points: Iterable[HookPoint], precision: str | None
) -> Iterator[None]:
    """Round the input of every site inside this block. None rounds nothing."""
    with ExitStack() as stack:
        if precision is not None:
            layer_hooks = {
                hook_point: _Narrowing(precision)
                for hook_point in hook_points
                if not hook_point.unsupported_reason
            }
            stack.enter_context(AttachedHooks(TokenTracker(model), layer_hooks))
        yield
