"""Turns the kernels on for a masked model, and tells which path it decodes by."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsecal._engine.gemv import MAX_TOKENS
from sparsecal._errors import InputError, warn
from sparsecal._hf.acceleration import float_layers
from sparsecal._hf.acceleration.to_decoder import check_family, family_fallback_reason
from sparsecal._hf.families import family_of
from sparsecal._hf.quantization.packed_layers import row_names
from sparsecal._hf.quantization.packing import FORMATS
from sparsecal._masking.mask_hooks import AttachedMasks, masks_in
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.transformers_facts import is_conv1d, is_transformers_model
from sparsecal._model.wrappers import is_under_fsdp, unwrap
from sparsecal._run.plan import Plan
from sparsecal._schemes import Weights


@dataclass(frozen=True)
class Decoding:
    path: Literal["fused step", "layer by layer", "dense"]
    reason: str


_FUSED = Decoding("fused step", "its family has one, and it decodes one sequence")
_TOO_MANY_TOKENS = Decoding(
    "dense",
    f"its layers got over {MAX_TOKENS} tokens at once, as with a large batch or no KV cache, and "
    "so many have too few masked inputs in common",
)
_NOT_ON = "they have not been turned on"
_NOT_YET = "no token has been decoded yet"


class KernelSwitch:
    """Switches weights between the kernels' layout and torch's, as the model decodes or trains.

    Every layer gives the right result in either layout, so nothing here can make a model wrong.
    """

    def __init__(self, masks: AttachedMasks) -> None:
        self._masks, self._model = masks, unwrap(masks.model)
        self._last: Decoding | None = None  # of the last token
        self._has_decoded = self._is_open_token = False
        self._is_quantized = any(map(row_names, self._model.modules()))
        self._warned_of = {_FUSED}
        self._undo = ExitStack()
        self._gradient_hooks: dict[torch.Tensor, RemovableHandle] = {}
        self._has_trained = False
        self._modules: object = None  # those that the layers were chosen from
        self._fallback_reason: str | None = _NOT_ON
        self._step: Any = None
        if float_layers.contiguous_state not in self._model._state_dict_hooks.values():
            self._undo.enter_context(
                self._model.register_state_dict_post_hook(float_layers.contiguous_state)
            )
        if family_of(self._model) and float_layers.own_forward(self._model) is None:
            from sparsecal._hf.acceleration.fused import (  # late: imports transformers
                FusedForward,
                NextInputs,
            )

            self._step = FusedForward(self._model, masks, self._prepare_step, self._note_step)
            self._stand_in(self._model, "forward", self._step)
            earlier = vars(self._model).get(name := "prepare_inputs_for_generation")
            if earlier is None or type(earlier) is partial:  # a copy has the class's own, as one
                self._stand_in(self._model, name, NextInputs(self._model, self._step))
        masks.follower = self

    def last_path(self) -> Decoding | None:
        """Return the path of the last token. How many tokens a layer got shows only afterwards."""
        is_layered = self._last is None or self._last.path == "layer by layer"
        if self._is_open_token and is_layered and not self._is_quantized:
            self._is_open_token = False
            if self._masks.tokens_at_last_layer > MAX_TOKENS:
                self._last = _TOO_MANY_TOKENS
        return self._last

    def on_call(self, is_decoding: bool) -> None:
        # A model with no cache, such as nanoGPT, decodes each token by a call on the whole text.
        self._has_decoded |= is_decoding
        is_token = is_decoding or not (self._has_decoded or is_transformers_model(self._model))
        if self.last_path() is _TOO_MANY_TOKENS and is_token:
            self._last = None
        self._is_open_token = is_token
        # Scripts that score often leave gradients on. That alone must not move the weights, which
        # another thread may be decoding with.
        may_train = torch.is_grad_enabled() and (self._model.training or self._has_trained)
        if may_train and any(weight.requires_grad for weight in self._model.parameters()):
            self.on_train()
        elif self._fallback_reason or not is_decoding:
            self.turn_on()
        if is_decoding and self._fallback_reason:
            self._note(Decoding("dense", self._fallback_reason))
        elif is_decoding and self._step is None:
            reason = (
                family_fallback_reason(self._model) if self._last is None else self._last.reason
            )
            self._note(Decoding("layer by layer", reason or "the model has a forward of its own"))

    def on_train(self) -> None:
        """A fused optimizer pairs a weight with its moments by their places in memory."""
        self._has_trained = True
        if self._fallback_reason != (
            reason := "the model is in training mode, or gradients are on"
        ):
            while self._gradient_hooks:
                self._gradient_hooks.popitem()[1].remove()
            if self._step:
                self._step.forget_weights()
            float_layers.restore_layouts(self._model)
            self._fallback_reason = reason

    def turn_on(self) -> None:
        has_changed = self._modules is not self._masks.modules
        is_new = has_changed or self._fallback_reason is not None
        self._fallback_reason = _NOT_ON  # so that after Ctrl-C in here, the next call starts again
        model, on_gpu = self._model, self._wants_gpu_step()
        if has_changed:
            self._layers, self._modules = _layers_of(model), self._masks.modules
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if (is_new and is_under_fsdp(model)) or any(w.grad is not None for w in trained):
            self._fallback_reason = "the weights are sharded, or hold gradients"
            return
        served = {module for module in self._layers if _is_on_device(module, on_gpu)}
        for module in served:
            if not row_names(module):
                float_layers.lay_out_for_kernels(module)
                if "forward" not in vars(module):
                    self._stand_in(module, "forward", float_layers.forward_for(module))
        for weight in trained:
            if not (weight in self._gradient_hooks or weight.is_inference()):
                hook = weight.register_post_accumulate_grad_hook(lambda _: self._masks.on_train())
                self._gradient_hooks[weight] = hook
        masked = (
            hook_point.module
            for hook_point, mask in self._masks.by_hook_point.items()
            if any(mask.chosen)
        )
        self._fallback_reason = _why_no_kernel(model) if served.isdisjoint(masked) else None
        if self._fallback_reason:
            self._note(Decoding("dense", self._fallback_reason))

    def remove(self) -> None:
        self._masks.follower = None
        self.on_train()
        self._undo.close()

    def _wants_gpu_step(self) -> bool:
        """Layer by layer, a GPU is faster with no kernels, so only a fused step is of use there."""
        is_there = all(weight.is_cuda for weight in self._model.parameters())
        return (
            is_there
            and not family_fallback_reason(self._model)
            and check_family(self._model).on_gpu
        )

    def _prepare_step(self) -> bool:
        self._masks.catch_up(self._masks.model, is_decoding=False)
        return self._wants_gpu_step()

    def _stand_in(self, module: nn.Module, method: str, stand_in: Any) -> None:
        """One that someone has wrapped since is left in place."""
        own = vars(module)
        own[method] = stand_in

        def undo() -> None:
            if own.get(method) is stand_in:
                del own[method]

        self._undo.callback(undo)

    def _note_step(self, fallback_reason: str | None) -> None:
        if not self._fallback_reason:
            self._note(Decoding("layer by layer", fallback_reason) if fallback_reason else _FUSED)

    def _note(self, decoding: Decoding) -> None:
        self._last = decoding
        if decoding not in self._warned_of:
            self._warned_of.add(decoding)
            if decoding.path == "dense":
                warn(f"nothing gets faster: {decoding.reason}")
            else:
                warn(f"decoding layer by layer, slower than the fused step: {decoding.reason}")


def _layers_of(model: nn.Module) -> list[nn.Module]:
    """The layers and experts that kernels can serve: masked or not, since they are fast anyway."""
    able = {
        hook_point.module
        for hook_point in find_hook_points(model)
        if not hook_point.unsupported_reason
    }
    holders: dict[torch.Tensor, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            able -= set(module.modules())  # its fused path calls no layer, unless one has a hook
        for weight in module.parameters(recurse=False):
            holders[weight].append(module)
    addresses = Counter(weight.data_ptr() for weight in holders if type(weight) is nn.Parameter)

    def suits_all_holders(weight: torch.Tensor) -> bool:
        others = [each for each in holders[weight] if not isinstance(each, nn.Embedding)]
        is_alike = able.issuperset(others) and len(set(map(is_conv1d, others))) == 1
        # Two parameters on the same memory would come apart.
        return is_alike and addresses[weight.data_ptr()] == 1

    return [each for each in able if all(map(suits_all_holders, float_layers.weights_in(each)))]


def _is_on_device(module: nn.Module, on_gpu: bool) -> bool:
    if names := row_names(module):
        return all(getattr(module, name).is_cpu for name in names)
    weights = float_layers.weights_in(module)
    return bool(weights) and all(
        each.dtype in FORMATS
        and each.numel() > 0
        and (each.is_contiguous() or each.mT.is_contiguous())
        and (each.is_cuda if on_gpu else each.is_cpu)
        for each in weights
    )


def _why_no_kernel(model: Any) -> str:
    rows = (getattr(module, name) for module in model.modules() for name in row_names(module))
    if away := next((each.device for each in rows if not each.is_cpu), None):
        return f"rounded weights gain no speed on {away}, since their kernels need the CPU"
    if not any(weight.is_cuda for weight in model.parameters()):
        return "no masked layer suits the kernels, which take plain layers of floats on a CPU"
    if fallback_reason := family_fallback_reason(model):
        return f"a GPU gains only by the fused step, and {fallback_reason}"
    if not check_family(model).on_gpu:
        return f"the fused step of {type(model).__name__} needs the CPU"
    return "the GPU's fused step needs plain weights, all on one GPU"


def decoding(model: nn.Module) -> Decoding:
    """Which path decoded the model's last token, and why.

    Its `path` is "fused step", "layer by layer" or "dense", and its `reason` a sentence.

    Args:
        model: Any model. For a pipeline, give its `model`.

    Example:
        >>> with sparsecal.sparsify(model, result, kernels=True):
        ...     _ = model.generate(batches[0][:1], min_new_tokens=2, max_new_tokens=2)
        ...     sparsecal.decoding(model).path
        'fused step'
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if (mask := next(masks_in(model), None)) is None:
        return Decoding("dense", "the model has no masks")
    # A copy of a loaded model gets its owner and its kernels at its first call.
    if mask.owner and mask.owner.follower is None:
        return Decoding("dense", "the masks were applied without kernels=True")
    last = mask.owner and mask.owner.follower.last_path()
    return last or Decoding("layer by layer", family_fallback_reason(unwrap(model)) or _NOT_YET)


def expected_decoding(model: Any, plan: Plan, weights: Weights | None) -> str:
    """How a model will decode one sequence once it is exported, as far as its modules show."""
    masks_routers = any(rule.layer.role == "router" for rule in plan.rules)
    if fallback_reason := family_fallback_reason(model) or (
        masks_routers and "its routers are masked"
    ):
        return f"layer by layer, with no fused step: {fallback_reason}"
    on_gpu = check_family(model).on_gpu and not weights
    return f"by the fused step, on a CPU{' or a CUDA GPU' if on_gpu else ''}"
