"""Defines the masks, which zero a layer's small inputs, or the inputs that a user's rule drops."""

import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._masking.cast_proof import CastProof
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.layer_hook import HookPriority, LayerHook, layer_hook_of
from sparsecal._model.tokens import RowInfo
from sparsecal._run.plan import LayerPlan, Plan, mean_sparsity
from sparsecal._schemes import HEAD_MULTIPLE, RESIDUAL_MULTIPLE

# This says what an input must reach to read its residual row: a multiple of the layer's threshold,
# or in an unmasked head a multiple of the token's mean magnitude. None means no residual rows.
ResidualRows = Literal["threshold", "mean"] | None
# `rule(layer, x)` gets an input [tokens, in_features], and returns True at the values to keep.
KeepRule = Callable[[nn.Module, Tensor], Tensor]

# A masked input may have any of these dtypes.
_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FINFO = {dtype: torch.finfo(dtype) for dtype in _DTYPES}
# These attributes of a `Mask` are caches or belong to its attachment, so a copy leaves them out.
_NOT_COPIED = {"straight_through", "rows_of", "owner", "_limits", "_read_at", "_views"}
# Its attribute `last` is the `DeferredMask` that this thread's next layer will take.
_deferred = threading.local()


def neighbours(value: float, dtype: torch.dtype) -> tuple[float, float]:
    """Return the dtype's largest magnitude below the value (or 0), and its smallest not below it.

    torch rounds a Python number to the nearest value of the tensor's dtype before it compares. If
    a threshold were rounded down in that way, an input that should be masked would be kept.
    """
    finfo = _FINFO[dtype]
    if value > finfo.max:
        return finfo.max, math.inf
    _, exponent = math.frexp(max(math.nextafter(value, 0), finfo.tiny))
    spacing = math.ldexp(finfo.eps, exponent - 1)
    above = math.ceil(value / spacing) * spacing
    return max(above - spacing, 0.0), above


class Limits:
    """The numbers that a mask compares its inputs with, rounded up for each input dtype.

    Attributes:
        thresholds: The exact threshold of each layer, or NaN for a layer that has none.
        is_masked: For each layer, whether it has a threshold.
        zeroes_inputs: Whether any threshold is above 0.
        skips_residual_rows: Whether any input can be too small to read its residual row.
        mean_factor: Unless it is 0, an input reads its residual row if it reaches this multiple of
            its token's mean magnitude.
        numbers: By dtype, a tuple for each layer: its threshold, its clip value, the threshold of
            its residual rows, and `mean_factor`. The engine's `Matrix` has them in this order.
        table: By dtype, the first three of those numbers as a CPU tensor [3, layers].
    """

    def __init__(
        self,
        thresholds: Sequence[float],
        clip_values: Sequence[float],
        residual_thresholds: Sequence[float],
        mean_factor: float,
    ) -> None:
        """Round the numbers, of which each sequence has one for each layer."""
        self.thresholds, self.mean_factor = thresholds, mean_factor
        self.is_masked = [not math.isnan(value) for value in thresholds]
        thresholds = [0.0 if math.isnan(value) else value for value in thresholds]
        clip_values = [math.inf if math.isnan(value) else value for value in clip_values]
        exact = thresholds, clip_values, residual_thresholds
        self.zeroes_inputs = any(thresholds)
        self.skips_residual_rows = bool(mean_factor or any(residual_thresholds))
        self.numbers, self.table = {}, {}
        for dtype in _DTYPES:
            rows = [[neighbours(value, dtype)[1] for value in row] for row in exact]
            self.numbers[dtype] = [(*column, mean_factor) for column in zip(*rows, strict=True)]
            with torch.inference_mode(False):
                self.table[dtype] = torch.tensor(rows, dtype=dtype, device="cpu")


def _map_nested(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Apply a function to each part of a nested tensor."""
    parts = [function(part, *arguments) for part in x.unbind()]
    return torch.nested.as_nested_tensor(parts, layout=x.layout)


def _zero_below(x: Tensor, threshold: float | Tensor, dense: Tensor | None) -> Tensor:
    """Zero every magnitude below the threshold, except in the rows where `dense` is True."""
    if isinstance(threshold, Tensor) or torch.compiler.is_compiling():
        small = x.abs() < threshold
        return x.masked_fill(small if dense is None else small & ~dense[..., None], 0)
    # `hardshrink` is several times faster in eager mode, where `masked_fill` branches on each
    # value. It zeroes its bound too, so it gets the value just below the threshold.
    masked = torch.hardshrink(x, neighbours(threshold, x.dtype)[0])
    if dense is not None and x.is_cpu and not masked.requires_grad:
        # Indexing is far faster than `where`, but on a GPU it would make the host wait.
        masked[dense] = x[dense]
    elif dense is not None:
        masked = torch.where(dense[..., None], x, masked)
    return masked


class _StraightThrough(torch.autograd.Function):
    """`_zero_below` with a straight-through estimator, which backpropagates as the identity.

    The true gradient is 0 at a masked input, and ignores the jump when that input grows past the
    threshold. Averaged over the inputs, with those jumps counted, a mask's slope is close to 1.
    """

    @staticmethod
    def forward(_: Any, x: Tensor, threshold: float | Tensor, dense: Tensor | None) -> Tensor:
        return _zero_below(x, threshold, dense)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class DeferredMask(NamedTuple):
    """What a mask's pre-hook leaves for one of sparsecal's own layers, whose forward runs next.

    Attributes:
        layer: The layer that it is meant for.
        mask: The layer's mask.
        rows: The facts about the rows of the layer's input.
        is_applied: Whether the hook has masked the input already. If not, the layer must, which
            its kernel does faster than torch.
    """

    layer: nn.Module
    mask: "Mask"
    rows: RowInfo
    is_applied: bool


def take_deferred_mask(layer: nn.Module) -> DeferredMask | None:
    """Take the mask that a pre-hook has just left for a layer, in this thread.

    Args:
        layer: The layer whose forward is running.

    Returns:
        The deferred mask, which a second call no longer finds. None if there is none for the layer.
    """
    if (deferred := getattr(_deferred, "last", None)) is None or deferred.layer is not layer:
        return None
    _deferred.last = None
    return deferred


class Mask(CastProof, LayerHook):
    """The thresholds of one hook point, as a hook that zeroes the inputs below them.

    In a loaded model, the mask is also a submodule of its layer, so that it is saved and copied.
    Each tensor has an entry for each layer of the hook point, which is NaN where there is no value.
    A fused expert whose threshold is NaN stays dense. Stored models fix the attributes' names.

    Attributes:
        thresholds: The thresholds, float64 [layers].
        bounds: The max values from calibration, float64 [layers]. They are the clip values.
        sparsities: The sparsity that each threshold gave in calibration, float64 [layers].
        learned_bias: What is added to the output of masked tokens, fp32 [layers, out_features].
        residual_thresholds: Each layer's `LayerPlan.residual_threshold`, float64 [layers]. It is
            None if no layer has one.
        clips: Whether inputs are clamped to `bounds`.
        second_rows: What decides which inputs read their residual row. See `ResidualRows`.
        straight_through: Whether gradients pass through the mask, and the thresholds may move.
            It is independent of `nn.Module.training`.
        owner: The `AttachedMasks` that has attached the mask.
    """

    # Pickles store this module name, which stays valid when private modules move.
    __module__ = "sparsecal.hf"
    order = HookPriority.MASK

    thresholds: Tensor
    bounds: Tensor
    sparsities: Tensor
    learned_bias: Tensor | None
    residual_thresholds: Tensor | None
    STAYS_ON_CPU = "thresholds", "bounds", "sparsities", "residual_thresholds"
    EXACT: ClassVar = dict.fromkeys(STAYS_ON_CPU, torch.float64) | {"learned_bias": torch.float32}

    straight_through = False
    owner: Any = None

    def __init__(
        self,
        values: Sequence[tuple[float | None, float | None, float | None]],
        bias: np.ndarray | None = None,
        clips: bool = False,
        second_rows: ResidualRows = None,
        residual_thresholds: np.ndarray | None = None,
    ) -> None:
        """Create a mask on the CPU.

        Args:
            values: The threshold, the max value and the sparsity of each layer, or None for each.
            bias: The learned bias, fp32 [layers, out_features].
            clips, second_rows, residual_thresholds: As the attributes of those names.
        """
        super().__init__()
        self.clips, self.second_rows, self.changes_output = clips, second_rows, bias is not None
        with torch.inference_mode(False):
            columns = (torch.from_numpy(column.copy()) for column in np.array(values, np.float64).T)
            self.thresholds, self.bounds, self.sparsities = columns
            self.learned_bias, self.residual_thresholds = (
                None if array is None else torch.from_numpy(array)
                for array in (bias, residual_thresholds)
            )
        self._refresh_limits()

    def values(self, name: str) -> list[float]:
        """Return a tensor of `STAYS_ON_CPU` by name, as a float or NaN for each layer."""
        tensor = self.exact(name)
        return [math.nan] * len(self.exact("thresholds")) if tensor is None else tensor.tolist()

    def set_thresholds(self, values: np.ndarray) -> None:
        """Overwrite the thresholds in place with an array [layers]."""
        with torch.inference_mode(self.thresholds.is_inference()):
            self.thresholds.copy_(torch.from_numpy(values.copy()))
        self._refresh_limits()

    @property
    def bias(self) -> Tensor | None:
        """Return the learned bias, fp32 [layers, out_features], or None if there is none."""
        return self.exact("learned_bias")

    @property
    def limits(self) -> Limits:
        """Return the limits that the mask's tensors hold, however those were last written.

        The object is the same until the tensors change, so its identity shows a change.
        """
        if not torch.compiler.is_compiling() and self._read_at != self._stamp():
            self._refresh_limits()
        return self._limits

    @property
    def is_masked(self) -> list[bool]:
        """Say for each layer of the hook point whether it has a threshold."""
        return self.limits.is_masked

    def _stamp(self) -> tuple[Any, ...]:
        """Return a value that changes when a tensor behind `limits` is replaced or written to."""
        # This runs at every call of the layer, so it reads through cached numpy views.
        (thresholds, bounds), residual = self._views, self.residual_thresholds
        addresses = self.thresholds.data_ptr(), self.bounds.data_ptr()
        cutoffs = None if residual is None else residual.numpy().tobytes()
        return addresses, thresholds.tobytes(), bounds.tobytes(), cutoffs

    def _refresh_limits(self) -> None:
        thresholds = self.values("thresholds")
        clip_values = self.values("bounds") if self.clips else [math.inf] * len(thresholds)
        residual = [0.0] * len(thresholds)
        if self.second_rows == "threshold":
            # `fmax` ignores NaN.
            cutoffs = np.fmax(np.multiply(thresholds, RESIDUAL_MULTIPLE), 0)
            residual = np.fmax(cutoffs, self.values("residual_thresholds")).tolist()
        sparsity = self.values("sparsities")[0] if self.second_rows == "mean" else 0.0
        self._limits = Limits(thresholds, clip_values, residual, HEAD_MULTIPLE * sparsity)
        self._views = self.thresholds.numpy(), self.bounds.numpy()
        self._read_at = self._stamp()

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        """Zero the small inputs outside the dense rows, and clip all rows if the mask clips."""
        if x.is_nested:
            return _map_nested(self.before, x, rows)
        limits = self.limits
        threshold: Any
        clip: Any
        # Fused experts need a number for each row. Moving thresholds come from a tensor too, since
        # Python numbers would be compiled in as constants, and cause a recompile at every step.
        if rows.expert is not None or (self.straight_through and torch.compiler.is_compiling()):
            table = limits.table[x.dtype][:2].to(x.device, non_blocking=True)
            threshold, clip = table[:, :1] if rows.expert is None else table[:, rows.expert, None]
        else:
            threshold, clip, *_ = limits.numbers[x.dtype][0]
        if self.straight_through:
            x = _StraightThrough.apply(x, threshold, rows.dense)
        elif limits.zeroes_inputs and not rows.is_prompt:
            x = _zero_below(x, threshold, rows.dense)
        return x.clamp(-clip, clip) if self.clips else x

    def arguments(self, x: Tensor, rows: RowInfo) -> dict[str, Tensor]:
        """Return the input that multiplies the weights' residual rows.

        Args:
            x: The masked input [..., in_features].
            rows: The facts about the rows of x.

        Returns:
            `{"second_input": tensor}`, where the tensor is x with zeros at the inputs that are too
            small to read their residual row. The dict is empty if no input skips a residual row.
        """
        if rows.is_prompt or not self.limits.skips_residual_rows:
            return {}
        if self.second_rows == "threshold" and rows.expert is None:
            return {"second_input": _zero_below(x, self.limits.numbers[x.dtype][0][2], rows.dense)}
        size = x.detach().abs()
        if self.second_rows == "mean":
            small = size < self.limits.mean_factor * size.mean(-1, True, dtype=torch.float32)
        else:
            small = size < self.limits.table[x.dtype][2].to(x.device)[rows.expert, None]
        small = small if rows.dense is None else small & ~rows.dense[..., None]
        return {"second_input": x.masked_fill(small, 0)}

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        """Add the learned bias to the output of the masked tokens."""
        assert self.bias is not None
        return add_bias(y, self.bias, rows)

    def at_layer(self, layer: nn.Module, x: Tensor, rows: RowInfo) -> Tensor:
        """Mask x, or defer that to the layer if it is one of sparsecal's own.

        Masking is not deferred if another hook or a wrapper would then see the unmasked input.
        """
        defers = (
            not (torch.compiler.is_compiling() or layer._forward_hooks)
            and hasattr(forward := layer.forward, "takes_mask")
            and not hasattr(forward, "__wrapped__")
            and layer_hook_of(next(reversed(layer._forward_pre_hooks.values()))) is self
        )
        if self.owner is not None and not torch.compiler.is_compiling() and not x.is_nested:
            self.owner.tokens_at_last_layer = x.numel() // max(x.shape[-1], 1)
        # A layer with residual rows always needs the mask, to know which inputs read those rows.
        if defers or self.second_rows:
            _deferred.last = DeferredMask(layer, self, rows, is_applied=not defers)
        return x if defers else self.before(x, rows)

    def train(self, mode: bool = True) -> Self:
        if mode and self.owner:
            self.owner.on_train()
        return super().train(mode)

    def take_from_buffers(self) -> None:
        super().take_from_buffers()
        for name in self.STAYS_ON_CPU:
            # A mask may have no residual thresholds, and one from an earlier release never has any.
            tensor = vars(self).get(name)
            vars(self)[name] = None if tensor is None else tensor.cpu()
        self._refresh_limits()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _NOT_COPIED}

    def extra_repr(self) -> str:
        first, *others = self.values("thresholds")
        return f"{1 + len(others)} experts" if others else f"threshold={first:.4g}"


def add_bias(y: Tensor, bias: Tensor, rows: RowInfo) -> Tensor:
    """Add a learned bias to the output of the tokens that are masked.

    Args:
        y: A layer's output [..., out_features].
        bias: The bias of each layer of the hook point, [layers, out_features].
        rows: Says which rows are dense and get no bias, and which expert each row belongs to.

    Returns:
        A new tensor of y's shape and dtype.
    """
    if y.is_nested:
        return _map_nested(add_bias, y, bias, rows)
    bias = bias.to(y)[0 if rows.expert is None else rows.expert]
    return y + bias if rows.dense is None else y + bias * ~rows.dense[..., None]


def build_masks(hook_points: Sequence[HookPoint], plan: Plan) -> dict[HookPoint, Mask]:
    """Create the masks of a plan. They are not attached yet.

    Args:
        hook_points: The model's hook points.
        plan: A plan whose layer names are the model's.

    Returns:
        A mask for each hook point with a layer in the plan, on that hook point's device. An output
        head with residual rows gets a mask too, which only chooses the inputs that read those rows.

    Raises:
        InputError: If the plan has a layer that cannot be masked.
    """
    by_name, masks = {entry.layer.name: entry for entry in plan.rules}, {}
    # Exact zeros cost no quality, so they do not show how much the head may lose.
    mean = mean_sparsity(entry for entry in plan.rules if entry.residual_threshold is None)
    for point in hook_points:
        entries, first = [by_name.get(layer.name) for layer in point.layers], point.layers[0]
        if not any(entries):
            if first.role == "head" and point.has_residual_rows and mean:
                masks[point] = Mask([(None, None, mean)], second_rows="mean")
            continue
        if point.unsupported_reason:
            raise InputError(f"{first.name} cannot be masked: {point.unsupported_reason}")
        if any(weight.is_complex() for weight in point.module.parameters()):
            raise InputError(f"{first.name} cannot be masked, since its inputs are complex")
        values = [(e.threshold, e.max_value, e.sparsity) if e else (None,) * 3 for e in entries]
        bias, zeros = None, np.zeros(first.out_features, np.float32)
        if any(entry and entry.packed_bias for entry in entries):
            bias = np.stack([zeros if e is None or e.bias is None else e.bias for e in entries])
        residual_rows: ResidualRows = "threshold" if point.has_residual_rows else None
        # numpy turns each None into NaN.
        cutoffs = np.array([entry and entry.residual_threshold for entry in entries], np.float64)
        stated_cutoffs = None if np.isnan(cutoffs).all() else cutoffs
        masks[point] = Mask(values, bias, plan.clip, residual_rows, stated_cutoffs)
    with torch.inference_mode(False):
        return {point: mask.to(point.device) for point, mask in masks.items()}


def layer_plans_of(masks: Mapping[HookPoint, Mask]) -> tuple[LayerPlan, ...]:
    """Read a plan's entries back from masks. This is the inverse of `build_masks`.

    Args:
        masks: The mask of each hook point.

    Returns:
        A `LayerPlan` for each layer that has a threshold, in the order of `masks`.
    """
    entries = []
    for point, mask in masks.items():
        columns = map(mask.values, Mask.STAYS_ON_CPU)
        for i, (layer, threshold, *optional) in enumerate(zip(point.layers, *columns, strict=True)):
            if not math.isnan(threshold):
                max_value, sparsity, residual = (
                    None if math.isnan(value) else value for value in optional
                )
                bias = None if mask.bias is None else mask.bias[i].cpu().numpy().tobytes()
                entries.append(LayerPlan(layer, threshold, max_value, sparsity, bias, residual))
    return tuple(entries)


class RuleMask(LayerHook):
    """A hook that zeroes the inputs that a `KeepRule` does not keep.

    The rule sees no padding and no dense token, so even a mean over its tokens leaves those out.

    Attributes:
        is_masked: For each layer of the hook point, whether the rule applies to it.
        owner: The `AttachedMasks` that has attached the mask.
    """

    order = HookPriority.MASK
    owner: Any = None

    def __init__(self, point: HookPoint, rule: KeepRule, is_masked: list[bool]) -> None:
        self._point, self._rule, self.is_masked = point, rule, is_masked

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        if x.is_nested:
            return _map_nested(self.before, x, rows)
        maskable = rows.maskable
        if rows.expert is not None and not all(self.is_masked):
            row_is_masked = torch.tensor(self.is_masked, device=x.device)[rows.expert]
            maskable = row_is_masked if maskable is None else maskable & row_is_masked
        tokens = x.detach().reshape(-1, x.shape[-1]) if maskable is None else x.detach()[maskable]
        if not len(tokens):
            return x
        if maskable is None:
            return x.masked_fill(~self._run_rule(tokens).reshape(x.shape), 0)
        dropped = torch.zeros_like(x, dtype=torch.bool)
        dropped[maskable] = ~self._run_rule(tokens)
        return x.masked_fill(dropped, 0)

    def _run_rule(self, tokens: Tensor) -> Tensor:
        """Return True at the inputs of `tokens` [tokens, in_features] that the rule keeps."""
        name = self._point.layers[0].name
        try:
            kept = self._rule(self._point.module, tokens)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        # A rule may also give one answer for all the tokens.
        shapes = tokens.shape, tokens.shape[1:], (1, tokens.shape[1])
        if not isinstance(kept, Tensor) or kept.dtype != torch.bool or kept.shape not in shapes:
            got = f"{kept.dtype} {tuple(kept.shape)}" if isinstance(kept, Tensor) else type(kept)
            raise InputError(
                f"a rule must return a boolean tensor of its input's shape: at {name} that is "
                f"{tuple(tokens.shape)}, and it returned {got}"
            )
        return kept.expand_as(tokens)


def rule_masks(
    hook_points: Sequence[HookPoint], rule: KeepRule, names: Collection[str]
) -> dict[HookPoint, RuleMask]:
    """Create a `RuleMask` for each hook point that has a layer among `names`."""
    is_masked = {point: [layer.name in names for layer in point.layers] for point in hook_points}
    return {point: RuleMask(point, rule, flags) for point, flags in is_masked.items() if any(flags)}
