"""Simulates 16-bit activations, by downcasting the input of every linear layer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.hooks import AttachedHooks
from sparsecal._model.layer_hook import HookPriority, LayerHook
from sparsecal._model.tokens import RowInfo, TokenTracker

# "fp16" and "bf16" round to the nearest value. "bf16-truncate" drops the low 16 bits of fp32.
Precision = Literal["fp16", "bf16", "bf16-truncate"]


def check_precision(precision: str | None) -> None:
    """Raise `InputError` unless the user's `simulate` argument is a `Precision` or None."""
    if precision not in (None, *get_args(Precision)):
        choices = ", ".join(get_args(Precision))
        raise InputError(f"simulate must be one of {choices}, not {precision!r}")


def _downcast(x: Tensor, precision: str) -> Tensor:
    """Convert x to the 16-bit dtype of a `Precision`."""
    if precision == "bf16-truncate":
        truncated = (x.detach().float().view(torch.int32) & -0x10000).view(torch.float32)
        # Truncation would turn a NaN whose payload lies only in the low bits into infinity.
        return torch.where(x.isnan(), x, truncated).bfloat16()
    return x.half() if precision == "fp16" else x.bfloat16()


class _DowncastHook(LayerHook):
    """A hook that downcasts an input to 16 bits, and converts it back to its own dtype."""

    order = HookPriority.DOWNCAST

    def __init__(self, precision: str) -> None:
        self.precision = precision

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        downcast = _downcast(x.detach(), self.precision).to(x.dtype)
        # Adding x - x lets gradients flow at full precision. That difference is 0 for a finite x,
        # and NaN for any other x, where a gradient means nothing.
        return downcast + (x - x.detach()).nan_to_num(0.0) if x.requires_grad else downcast


@contextmanager
def simulating(
    model: nn.Module, hook_points: Iterable[HookPoint], precision: str | None
) -> Iterator[None]:
    """Downcast the input of each hook point inside the block.

    Args:
        model: The model that the hook points belong to.
        hook_points: Where to downcast. Those that no hook can reach are skipped.
        precision: A `Precision`, or None to leave the inputs as they are.
    """
    if precision is None:
        yield
        return
    points = (point for point in hook_points if not point.unsupported_reason)
    with AttachedHooks(TokenTracker(model), {point: _DowncastHook(precision) for point in points}):
        yield
