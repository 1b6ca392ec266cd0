"""The mask at one site: zero the small inputs, or those that a rule chooses."""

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

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FORMATS = {dtype: torch.finfo(dtype) for dtype in _DTYPES}


def neighbours(value: float, dtype: torch.dtype) -> tuple[float, float]:
    """The dtype's largest magnitude below the value (or 0), and its least one that is not below.

    torch rounds a Python number to the nearest before comparing, and if that is below the
    threshold, a value that should be masked is kept.
    """
    form = _FORMATS[dtype]
    if value > form.max:
        return form.max, math.inf
    _, exponent = math.frexp(max(math.nextafter(value, 0), form.tiny))
    spacing = math.ldexp(form.eps, exponent - 1)
    above = math.ceil(value / spacing) * spacing
    return max(above - spacing, 0.0), above


class Limits:
    """There is a threshold and a bound for each layer of a site. NaN stands for no threshold.

    A layer's `numbers` are the last four fields of the engine's `Matrix`: its threshold, its bound,
    the threshold of its second rows, and `of_mean`. A `table` has the first three: [3, layers].
    """

    def __init__(
        self, thresholds: Sequence[float], bounds: Sequence[float], second: float, of_mean: float
    ) -> None:
        """Second rows are read from `second` times the threshold, or `of_mean` times the mean."""
        self.thresholds, self.of_mean = thresholds, of_mean
        self.chosen = [not math.isnan(each) for each in thresholds]
        thresholds = [0.0 if math.isnan(each) else each for each in thresholds]
        bounds = [math.inf if math.isnan(each) else each for each in bounds]
        exact = thresholds, bounds, [second * each for each in thresholds]
        self.masks = any(thresholds)
        self.numbers, self.table = {}, {}
        for dtype in _DTYPES:
            rows = [[neighbours(each, dtype)[1] for each in row] for row in exact]
            self.numbers[dtype] = [(*each, of_mean) for each in zip(*rows, strict=True)]
            with torch.inference_mode(False):
                self.table[dtype] = torch.tensor(rows, dtype=dtype, device="cpu")


# What decides whether an input reads its second row: a multiple of the layer's threshold, or in
# an unmasked head a multiple of the token's mean magnitude.
ResidualRows = Literal["threshold", "mean"] | None
_DERIVED = {"is_training", "rows_of", "owner", "_limits", "_read_at", "_views"}
_deferred = threading.local()


def _map_nested(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    parts = [function(part, *arguments) for part in x.unbind()]
    return torch.nested.as_nested_tensor(parts, layout=x.layout)


def _zeroed(x: Tensor, threshold: float | Tensor, dense: Tensor | None) -> Tensor:
    """Zero every magnitude below the threshold, outside the dense rows."""
    if isinstance(threshold, Tensor) or torch.compiler.is_compiling():
        small = x.abs() < threshold
        return x.masked_fill(small if dense is None else small & ~dense[..., None], 0)
    # The same, several times faster in eager mode, where masked_fill branches.
    masked = torch.hardshrink(x, neighbours(threshold, x.dtype)[0])
    if dense is not None and x.is_cpu and not masked.requires_grad:
        masked[dense] = x[dense]  # far faster than `where`, but a GPU would have to wait
    elif dense is not None:
        masked = torch.where(dense[..., None], x, masked)
    return masked


class _StraightThrough(torch.autograd.Function):
    """`_zeroed`, which passes all gradients on as if it had zeroed nothing.

    The true gradient is 0 at a masked input, and blind to its growing past the threshold.
    Averaged over the inputs, with those jumps counted, a mask's slope is close to 1.
    """

    @staticmethod
    def forward(_: Any, x: Tensor, threshold: float | Tensor, dense: Tensor | None) -> Tensor:
        return _zeroed(x, threshold, dense)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class DeferredMask(NamedTuple):
    """What a mask's hook leaves for a layer of sparsecal's own, whose forward runs next."""

    layer: nn.Module
    mask: "Mask"
    rows: RowInfo
    is_applied: bool  # or else the layer applies it, which a kernel does faster than torch


def take_deferred_mask(layer: nn.Module) -> DeferredMask | None:
    if (found := getattr(_deferred, "last", None)) is None or found.layer is not layer:
        return None
    _deferred.last = None
    return found


class Mask(CastProof, LayerHook):
    """The thresholds of one site. In a loaded model, it is a child of its layer.

    There is a number for each layer of the site, or NaN for none: such an expert stays dense.
    """

    __module__ = "sparsecal.hf"  # the name that pickle stores
    order = HookPriority.MASK

    thresholds: Tensor  # [layers]
    bounds: Tensor  # [layers]: the max values, which apply only if it clips
    sparsities: Tensor  # [layers]: what each threshold gave in calibration
    learned_bias: Tensor | None  # [layers, outputs]
    STAYS_ON_CPU = "thresholds", "bounds", "sparsities"
    EXACT: ClassVar = dict.fromkeys(STAYS_ON_CPU, torch.float64) | {"learned_bias": torch.float32}

    # These are set while a model runs, and are left out of a copy.
    is_training = False  # gradients pass straight through, and the thresholds may move
    owner: Any = None  # the `Masks` that has attached it

    def __init__(
        self,
        values: Sequence[tuple[float | None, float | None, float | None]],
        bias: np.ndarray | None = None,
        clips: bool = False,
        second_rows: ResidualRows = None,
    ) -> None:
        """`values` has the threshold, the max value and the sparsity of each layer."""
        super().__init__()
        self.clips, self.second_rows, self.changes_output = clips, second_rows, bias is not None
        with torch.inference_mode(False):
            columns = (torch.from_numpy(each.copy()) for each in np.array(values, np.float64).T)
            self.thresholds, self.bounds, self.sparsities = columns
            self.learned_bias = None if bias is None else torch.from_numpy(bias)
        self._read()

    def values(self, name: str) -> list[float]:
        return self.exact(name).tolist()

    def set_thresholds(self, values: np.ndarray) -> None:
        with torch.inference_mode(self.thresholds.is_inference()):
            self.thresholds.copy_(torch.from_numpy(values.copy()))
        self._read()

    @property
    def bias(self) -> Tensor | None:
        return self.exact("learned_bias")

    @property
    def limits(self) -> Limits:
        """It follows the tensors, however they are written. A new object shows a change."""
        if not torch.compiler.is_compiling() and self._read_at != self._stamp():
            self._read()
        return self._limits

    @property
    def chosen(self) -> list[bool]:
        """For each layer of the site, whether it has a threshold."""
        return self.limits.chosen

    def _stamp(self) -> tuple[Any, ...]:
        """It is taken at every call of the layer, so it reads through views that are kept."""
        thresholds, bounds = self._views
        places = self.thresholds.data_ptr(), self.bounds.data_ptr()
        return places, thresholds.tobytes(), bounds.tobytes()

    def _read(self) -> None:
        thresholds = self.values("thresholds")
        bounds = self.values("bounds") if self.clips else [math.inf] * len(thresholds)
        second = RESIDUAL_MULTIPLE if self.second_rows == "threshold" else 0.0
        of_mean = HEAD_MULTIPLE * self.values("sparsities")[0] if self.second_rows == "mean" else 0
        self._limits = Limits(thresholds, bounds, second, float(of_mean))
        self._views = self.thresholds.numpy(), self.bounds.numpy()
        self._read_at = self._stamp()

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        if x.is_nested:
            return _map_nested(self.before, x, rows)
        limits = self.limits
        threshold: Any
        bound: Any
        # Numbers that move would be compiled anew at every step, so those come from a tensor too.
        if rows.expert is not None or (self.is_training and torch.compiler.is_compiling()):
            table = limits.table[x.dtype][:2].to(x.device, non_blocking=True)
            threshold, bound = table[:, :1] if rows.expert is None else table[:, rows.expert, None]
        else:
            threshold, bound, *_ = limits.numbers[x.dtype][0]
        if self.is_training:
            x = _StraightThrough.apply(x, threshold, rows.dense)
        elif limits.masks and not rows.is_prompt:
            x = _zeroed(x, threshold, rows.dense)
        return x.clamp(-bound, bound) if self.clips else x

    def arguments(self, x: Tensor, rows: RowInfo) -> dict[str, Tensor]:
        reads_all = not (self.limits.masks or self.limits.of_mean)
        if rows.is_prompt or not self.second_rows or reads_all:
            return {}
        size = x.detach().abs()
        if self.second_rows == "mean":
            small = size < self.limits.of_mean * size.mean(-1, keepdim=True, dtype=torch.float32)
        elif rows.expert is None:
            small = size < self.limits.numbers[x.dtype][0][2]
        else:
            small = size < self.limits.table[x.dtype][2].to(x.device)[rows.expert, None]
        small = small if rows.dense is None else small & ~rows.dense[..., None]
        return {"second_input": x.masked_fill(small, 0)}

    def after(self, y: Tensor, rows: RowInfo) -> Tensor:
        assert self.bias is not None
        return add_bias(y, self.bias, rows)

    def at_layer(self, layer: nn.Module, x: Tensor, rows: RowInfo) -> Tensor:
        """A layer of sparsecal's own applies the mask, unless a hook or a wrapper comes between."""
        is_left = (
            not (torch.compiler.is_compiling() or layer._forward_hooks)
            and hasattr(forward := layer.forward, "takes_mask")
            and not hasattr(forward, "__wrapped__")
            and layer_hook_of(next(reversed(layer._forward_pre_hooks.values()))) is self
        )
        if self.owner is not None and not torch.compiler.is_compiling() and not x.is_nested:
            self.owner.tokens_at_last_layer = x.numel() // max(x.shape[-1], 1)
        if is_left or self.second_rows:
            _deferred.last = DeferredMask(layer, self, rows, is_applied=not is_left)
        return x if is_left else self.before(x, rows)

    def train(self, mode: bool = True) -> Self:
        if mode and self.owner:
            self.owner.on_train()
        return super().train(mode)

    def take_from_buffers(self) -> None:
        super().take_from_buffers()
        vars(self).update({name: getattr(self, name).cpu() for name in self.STAYS_ON_CPU})
        self._read()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _DERIVED}

    def extra_repr(self) -> str:
        first, *others = self.values("thresholds")
        return f"{1 + len(others)} experts" if others else f"threshold={first:.4g}"


def add_bias(y: Tensor, bias: Tensor, rows: RowInfo) -> Tensor:
    """Add each layer's row of `bias` [layers, outputs] to its masked tokens."""
    if y.is_nested:
        return _map_nested(add_bias, y, bias, rows)
    bias = bias.to(y)[0 if rows.expert is None else rows.expert]
    return y + bias if rows.dense is None else y + bias * ~rows.dense[..., None]


def no_mask(layers: int = 1) -> Mask:
    return Mask([(0.0, None, None)] * layers)


def build_masks(hook_points: Sequence[HookPoint], plan: Plan) -> dict[HookPoint, Mask]:
    """A mask for each site that the plan has a rule for, and for a head with second rows."""
    by_name, masks = {rule.layer.name: rule for rule in plan.rules}, {}
    for hook_point in hook_points:
        rules = [by_name.get(layer.name) for layer in hook_point.layers]
        if not any(rules):
            is_head = hook_point.layers[0].role == "head"
            if is_head and hook_point.has_residual_rows and (sparsity := mean_sparsity(plan)):
                masks[hook_point] = Mask([(None, None, sparsity)], second_rows="mean")
            continue
        if hook_point.unsupported_reason:
            raise InputError(
                f"{hook_point.layers[0].name} cannot be masked: {hook_point.unsupported_reason}"
            )
        if any(weight.is_complex() for weight in hook_point.module.parameters()):
            raise InputError(
                f"{hook_point.layers[0].name} cannot be masked, since its inputs are complex"
            )
        values = [(r.threshold, r.max_value, r.sparsity) if r else (None,) * 3 for r in rules]
        bias, zeros = None, np.zeros(hook_point.layers[0].out_features, np.float32)
        if any(rule and rule.packed_bias for rule in rules):
            bias = np.stack([zeros if r is None or r.bias is None else r.bias for r in rules])
        masks[hook_point] = Mask(
            values, bias, plan.clip, "threshold" if hook_point.has_residual_rows else None
        )
    with torch.inference_mode(False):
        return {hook_point: mask.to(hook_point.device) for hook_point, mask in masks.items()}


def layer_plans_of(masks: Mapping[HookPoint, Mask]) -> tuple[LayerPlan, ...]:
    """The rules that `build_masks` would make these masks from."""
    rules = []
    for hook_point, mask in masks.items():
        columns = map(mask.values, ("thresholds", "bounds", "sparsities"))
        for at, (layer, threshold, *others) in enumerate(
            zip(hook_point.layers, *columns, strict=True)
        ):
            if not math.isnan(threshold):
                bound, sparsity = (None if math.isnan(each) else each for each in others)
                bias = None if mask.bias is None else mask.bias[at].cpu().numpy().tobytes()
                rules.append(LayerPlan(layer, threshold, bound, sparsity, bias))
    return tuple(rules)


# (a layer, its input [tokens, inputs]) -> True at the inputs to keep
KeepRule = Callable[[nn.Module, Tensor], Tensor]


class RuleMask(LayerHook):
    """The rule sees no padding and no dense token, so not even a mean over tokens counts them."""

    order = HookPriority.MASK

    owner: Any = None

    def __init__(self, hook_point: HookPoint, rule: KeepRule, chosen: list[bool]) -> None:
        self._hook_point, self._rule, self.chosen = hook_point, rule, chosen

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        if x.is_nested:
            return _map_nested(self.before, x, rows)
        wanted = rows.maskable
        if rows.expert is not None and not all(self.chosen):
            is_chosen = torch.tensor(self.chosen, device=x.device)[rows.expert]
            wanted = is_chosen if wanted is None else wanted & is_chosen
        tokens = x.detach().reshape(-1, x.shape[-1]) if wanted is None else x.detach()[wanted]
        if not len(tokens):
            return x
        if wanted is None:
            return x.masked_fill(~self._kept(tokens).reshape(x.shape), 0)
        dropped = torch.zeros_like(x, dtype=torch.bool)
        dropped[wanted] = ~self._kept(tokens)
        return x.masked_fill(dropped, 0)

    def _kept(self, tokens: Tensor) -> Tensor:
        name = self._hook_point.layers[0].name
        try:
            kept = self._rule(self._hook_point.module, tokens)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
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
    chosen = {
        hook_point: [layer.name in names for layer in hook_point.layers]
        for hook_point in hook_points
    }
    return {
        hook_point: RuleMask(hook_point, rule, own)
        for hook_point, own in chosen.items()
        if any(own)
    }
