"""Turns the kernels on and off for a masked model, and reports the path that it decodes by."""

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
from sparsecal._hf.acceleration import float_layers, norm_layers
from sparsecal._hf.acceleration.to_decoder import check_family, family_fallback_reason
from sparsecal._hf.families import family_of
from sparsecal._hf.quantization.packed_layers import packed_rows_in, row_names
from sparsecal._hf.quantization.packing import FORMATS
from sparsecal._masking.mask_hooks import AttachedMasks, masks_in
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.transformers_facts import is_conv1d, is_transformers_model
from sparsecal._model.wrappers import is_under_fsdp, unwrap
from sparsecal._run.plan import Plan
from sparsecal._schemes import Weights


@dataclass(frozen=True)
class Decoding:
    """How a model decoded a token.

    Attributes:
        path: "fused step" is one compiled call from the token to its logits. "layer by layer" is
            one kernel call for each layer. "dense" is torch's own matmul, which gains no speed.
        reason: Why the token took that path.
    """

    path: Literal["fused step", "layer by layer", "dense"]
    reason: str


_FUSED = Decoding("fused step", "its family has one, and it decodes one sequence")
_TOO_MANY_TOKENS = Decoding(
    "dense",
    f"its layers got over {MAX_TOKENS} tokens at once, as with a large batch or no KV cache, and "
    "so many have too few masked inputs in common",
)
_KERNELS_ARE_OFF = "the kernels have not been turned on"
_IS_TRAINING = "the model is in training mode, or gradients are on"


class KernelSwitch:
    """Switches weights between the kernels' layout and torch's, as the model decodes or trains.

    It listens to the model's masks, which call `on_call` and `on_train`. Every layer gives the
    correct result in either layout, so a switch at the wrong time costs only speed.
    """

    def __init__(self, masks: AttachedMasks) -> None:
        """Install the fused step if the model's family has one. No weight moves until `turn_on`.

        Args:
            masks: The masks that are attached to the model. They keep this switch alive.
        """
        self._masks, self._model = masks, (model := unwrap(masks.model))
        # This is the path of the last token. While the token is pending, it may still be revised.
        self._last: Decoding | None = None
        self._is_token_pending = self._has_decoded = self._has_trained = False
        self._is_quantized = bool(packed_rows_in(model))
        self._warned_of = {_FUSED}
        self._undo = ExitStack()
        self._gradient_hooks: dict[torch.Tensor, RemovableHandle] = {}
        # `_layers` was chosen from this list of the model's modules.
        self._modules: object = None
        # This says why no kernel runs at all. It is None while the kernels are on.
        self._dense_reason: str | None = _KERNELS_ARE_OFF
        self._fused: Any = None
        if (state_hook := float_layers.contiguous_state) not in model._state_dict_hooks.values():
            self._undo.enter_context(model.register_state_dict_post_hook(state_hook))
        if family_of(model) and float_layers.custom_forward(model) is None:
            # This import is late because it imports transformers.
            from sparsecal._hf.acceleration.fused import FusedForward, NextInputs

            self._fused = FusedForward(model, masks, self._prepare_step, self._report_step)
            self._patch(model, "forward", self._fused)
            earlier = vars(model).get("prepare_inputs_for_generation")
            # A copy of a patched model holds the class's own method as a `partial`.
            if earlier is None or type(earlier) is partial:
                self._patch(model, "prepare_inputs_for_generation", NextInputs(model, self._fused))
        masks.follower = self

    def last_path(self) -> Decoding | None:
        """Return the path of the last decoded token, or None if there has been none.

        How many tokens the layers got is known only after a call, so the path is revised here.
        """
        is_by_layer = self._last is None or self._last.path == "layer by layer"
        if self._is_token_pending and is_by_layer and not self._is_quantized:
            self._is_token_pending = False
            if self._masks.tokens_at_last_layer > MAX_TOKENS:
                self._last = _TOO_MANY_TOKENS
        return self._last

    def on_call(self, is_decoding: bool) -> None:
        """Put the weights in the layout that a call of the model needs, and record the call's path.

        Args:
            is_decoding: Whether the call adds one token to each sequence in a KV cache.
        """
        self._has_decoded |= is_decoding
        # A model with no cache, such as nanoGPT, decodes each token by a call on the whole text.
        is_token = is_decoding or not (self._has_decoded or is_transformers_model(self._model))
        if self.last_path() is _TOO_MANY_TOKENS and is_token:
            self._last = None
        self._is_token_pending = is_token
        # Scripts that score often leave gradients on. That alone must not move the weights, which
        # another thread may be decoding with.
        may_train = torch.is_grad_enabled() and (self._model.training or self._has_trained)
        if may_train and any(weight.requires_grad for weight in self._model.parameters()):
            self.on_train()
        elif self._dense_reason or not is_decoding:
            self.turn_on()
        if is_decoding and self._dense_reason:
            self._report(Decoding("dense", self._dense_reason))
        elif is_decoding and self._fused is None:
            # Finding the reason walks the whole model, so the last token's reason is reused.
            reason = self._last.reason if self._last else family_fallback_reason(self._model)
            self._report(Decoding("layer by layer", reason or "the model has a forward of its own"))

    def on_train(self) -> None:
        """Give the weights torch's layout back, for training.

        A fused optimizer pairs each value of a weight with its moments by their order in memory.
        """
        self._has_trained = True
        if self._dense_reason != _IS_TRAINING:
            while self._gradient_hooks:
                self._gradient_hooks.popitem()[1].remove()
            if self._fused:
                self._fused.drop_engine()
            float_layers.restore_layouts(self._model)
            self._dense_reason = _IS_TRAINING

    def turn_on(self) -> None:
        """Give each suitable layer the kernels' layout and `forward`. Warn if none gets faster."""
        modules_changed = self._modules is not self._masks.modules
        is_new = modules_changed or self._dense_reason is not None
        # This is set first, so that after Ctrl-C in here the next call starts again.
        self._dense_reason = _KERNELS_ARE_OFF
        model, on_gpu = self._model, self._wants_gpu_step()
        if modules_changed:
            self._layers, self._modules = _kernel_layers(model), self._masks.modules
            if any(map(is_transformers_model, model.modules())):
                # This import is late because it imports transformers.
                from sparsecal._hf.acceleration import attention_layers

                self._undo.callback(attention_layers.use_kernel(model))
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        if (is_new and is_under_fsdp(model)) or any(w.grad is not None for w in trainable):
            self._dense_reason = "the weights are sharded, or hold gradients"
            return
        accelerated = {module for module in self._layers if _kernels_can_read(module, on_gpu)}
        for module in accelerated:
            if not row_names(module):
                float_layers.lay_out_for_kernels(module)
                if "forward" not in vars(module):
                    self._patch(module, "forward", float_layers.kernel_forward(module))
        # The fused step has its own norms, and would take a patched one for a change to the model.
        for module in model.modules() if is_new and not family_of(model) else ():
            if "forward" not in vars(module) and (forward := norm_layers.kernel_forward(module)):
                self._patch(module, "forward", forward)
        # A gradient announces an optimizer's step, which needs torch's layout.
        for weight in trainable:
            if not (weight in self._gradient_hooks or weight.is_inference()):
                hook = weight.register_post_accumulate_grad_hook(lambda _: self._masks.on_train())
                self._gradient_hooks[weight] = hook
        masks = self._masks.by_hook_point
        masked = (point.module for point, mask in masks.items() if any(mask.is_masked))
        self._dense_reason = _why_no_kernel(model) if accelerated.isdisjoint(masked) else None
        if self._dense_reason:
            self._report(Decoding("dense", self._dense_reason))

    def remove(self) -> None:
        """Restore the model's layouts and methods, and stop listening to the masks."""
        self._masks.follower = None
        self.on_train()
        self._undo.close()

    def _wants_gpu_step(self) -> bool:
        """Say whether the model is on a GPU and can use the fused step there.

        Layer by layer, a GPU is faster without the kernels, so only the fused step is of use.
        """
        model = self._model
        is_on_gpu = all(weight.is_cuda for weight in model.parameters())
        return is_on_gpu and not family_fallback_reason(model) and check_family(model).on_gpu

    def _prepare_step(self) -> bool:
        """Lay the weights out for a new engine, and say whether that engine is the GPU's."""
        self._masks.catch_up(self._masks.model, is_decoding=False)
        return self._wants_gpu_step()

    def _patch(self, module: nn.Module, method: str, replacement: Any) -> None:
        """Replace a method of one module until `remove`, which keeps any wrapper added since."""
        attributes = vars(module)
        attributes[method] = replacement

        def undo() -> None:
            if attributes.get(method) is replacement:
                del attributes[method]

        self._undo.callback(undo)

    def _report_step(self, fallback_reason: str | None) -> None:
        if not self._dense_reason:
            self._report(Decoding("layer by layer", fallback_reason) if fallback_reason else _FUSED)

    def _report(self, decoding: Decoding) -> None:
        """Record a token's path, and warn once for each reason to miss the fused step."""
        self._last = decoding
        if decoding not in self._warned_of:
            self._warned_of.add(decoding)
            if decoding.path == "dense":
                warn(f"nothing gets faster: {decoding.reason}")
            else:
                warn(f"decoding layer by layer, slower than the fused step: {decoding.reason}")


def _kernel_layers(model: nn.Module) -> list[nn.Module]:
    """List the layers and experts that may use the kernels, which are fast without a mask too."""
    layers = {point.module for point in find_hook_points(model) if not point.unsupported_reason}
    owners: dict[torch.Tensor, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            # This module's fast path calls none of its layers, unless one of them has a hook.
            layers -= set(module.modules())
        for weight in module.parameters(recurse=False):
            owners[weight].append(module)
    addresses = Counter(weight.data_ptr() for weight in owners if type(weight) is nn.Parameter)

    def can_move(weight: torch.Tensor) -> bool:
        # All layers that share a weight must want the same layout. An embedding reads either.
        sharers = [module for module in owners[weight] if not isinstance(module, nn.Embedding)]
        agree = layers.issuperset(sharers) and len(set(map(is_conv1d, sharers))) == 1
        # Two parameters on the same memory would no longer share it.
        return agree and addresses[weight.data_ptr()] == 1

    return [layer for layer in layers if all(map(can_move, float_layers.float_weights_in(layer)))]


def _kernels_can_read(module: nn.Module, on_gpu: bool) -> bool:
    """Say whether the kernels support the dtype, strides and device of a module's weights."""
    if names := row_names(module):
        return all(getattr(module, name).is_cpu for name in names)
    weights = float_layers.float_weights_in(module)
    return bool(weights) and all(
        weight.dtype in FORMATS
        and weight.numel() > 0
        and (weight.is_contiguous() or weight.mT.is_contiguous())
        and (weight.is_cuda if on_gpu else weight.is_cpu)
        for weight in weights
    )


def _why_no_kernel(model: Any) -> str:
    """Explain why none of a model's masked layers can use a kernel."""
    if device := next((rows.device for rows in packed_rows_in(model) if not rows.is_cpu), None):
        return f"quantized weights gain no speed on {device}, since their kernels need the CPU"
    if not any(weight.is_cuda for weight in model.parameters()):
        return "no masked layer suits the kernels, which take plain layers of floats on a CPU"
    if reason := family_fallback_reason(model):
        return f"a GPU gains only by the fused step, and {reason}"
    if not check_family(model).on_gpu:
        return f"the fused step of {type(model).__name__} needs the CPU"
    return "the GPU's fused step needs plain weights, all on one GPU"


def decoding(model: nn.Module) -> Decoding:
    """Report which path decoded the model's last token, and why.

    Args:
        model: Any model. For a pipeline, give its `model`.

    Returns:
        An object whose `path` is "fused step", "layer by layer" or "dense", and whose `reason` is a
        sentence.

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
    # In a copy of a loaded model, the masks get their owner and their kernels at the first call.
    if mask.owner and mask.owner.follower is None:
        return Decoding("dense", "the masks were applied without kernels=True")
    if mask.owner and (last := mask.owner.follower.last_path()):
        return last
    reason = family_fallback_reason(unwrap(model)) or "no token has been decoded yet"
    return Decoding("layer by layer", reason)


def expected_decoding(model: Any, plan: Plan, weights: Weights | None) -> str:
    """Predict from a model's modules how its export will decode one sequence.

    Args:
        model: The transformers model.
        plan: The plan that the export applies.
        weights: The export's quantization scheme, or None.

    Returns:
        A phrase that completes "one sequence decodes ...".
    """
    reason = family_fallback_reason(model)
    if reason or any(rule.layer.role == "router" for rule in plan.rules):
        return f"layer by layer, with no fused step: {reason or 'its routers are masked'}"
    on_gpu = check_family(model).on_gpu and not weights
    return "by the fused step, on a CPU or a CUDA GPU" if on_gpu else "by the fused step, on a CPU"
