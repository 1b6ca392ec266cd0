"""What a loaded model derives from its state: where its tokens stand, and its kernels.

None of it is saved or copied. It is made as a call begins, and again when the model has changed.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsecal._decode.accelerate import accelerate
from sparsecal._decode.layout import is_sharded, restore_layouts
from sparsecal._decode.report import WITHOUT_KERNELS, Decoding, report_of
from sparsecal._decode.watch import Watch, held_tensors
from sparsecal._errors import warn
from sparsecal._hooks import experts
from sparsecal._hooks.adapters import AdapterMasks
from sparsecal._hooks.mask import Mask
from sparsecal._loaded.config import is_held
from sparsecal._model.positions import Positions, in_backward
from sparsecal._model.sites import Site, find_sites
from sparsecal._run.plan import DensePrefix
from sparsecal._transformers.calls import is_decoding
from sparsecal._transformers.models import is_transformers_model


def slot_of(site: Site) -> str:
    """The name of a site's mask in its module. Fused experts have two."""
    return "inner_mask" if site.product == "down_proj" else "input_mask"


def own_masks(model: nn.Module) -> dict[Site, Mask]:
    found = ((site, site.module._modules.get(slot_of(site))) for site in find_sites(model))
    return {site: mask for site, mask in found if isinstance(mask, Mask)}


def complete_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A state that has no masks, as a dense model's, changes only the weights."""
    own = {
        key: bits
        for name, mask in model.named_modules(prefix=prefix.removesuffix("."))
        if isinstance(mask, Mask)
        for key, bits in mask.named_buffers(name)
    }
    given = [state[key] for key in own if key in state]
    is_spoilt = any(each.is_floating_point() and each.frac().any() for each in given)
    if is_spoilt:
        warn("arithmetic on this state has spoilt its thresholds, so the model keeps its own")
    if is_spoilt or not given:
        state.update(own)


complete_state.__module__ = "sparsecal.hf"  # the name that pickle stores


class Runtime:
    """Its hooks are on every module through which a call may enter the model.

    Its stored state leads to no layer, so copying a part of the model does not copy the rest.
    """

    __module__ = "sparsecal.hf"  # the name that pickle stores

    def __init__(self, dense_prefix: DensePrefix, handles: list[RemovableHandle]) -> None:
        self.dense_prefix, self.handles = dense_prefix, handles
        self._prefix, self._wants_kernels = dense_prefix, True  # `sparsify` may change these
        self._lock, self._bindings, self._kernels = threading.RLock(), ExitStack(), ExitStack()
        self._model: Any = None
        self._watch: Watch | None = None  # it also watches the weights, while kernels are on
        self._has_kernels = self._has_usual_layout = False

    def __getstate__(self) -> tuple[Any, ...]:
        # Unpickling a handle keeps torch from giving its number to another hook.
        return self.dense_prefix, self.handles

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Runtime.__init__(self, *state)

    def hook_into(self, model: nn.Module) -> None:
        self._bind(model)
        for module in filter(is_transformers_model, model.modules()):
            # No handle is kept for this hook. A handle refers to its module, so copying any part
            # that has this runtime's hooks would copy the whole model.
            hooks = module._load_state_dict_pre_hooks.values()
            if complete_state not in (getattr(each, "hook", None) for each in hooks):
                module.register_load_state_dict_pre_hook(complete_state)
        holders = {site.module for site in self._masks if site.product}
        for module in model.modules():
            if module in self._owners or not holders.isdisjoint(module.children()):
                is_first = module in self._owners and self._owners[module].reads_values
                self.handles += [
                    module.register_forward_pre_hook(
                        self.enter, with_kwargs=True, prepend=is_first
                    ),
                    module.register_forward_hook(self.leave, always_call=True),
                ]

    def unhook(self) -> None:
        self._unbind()
        while self.handles:
            self.handles.pop().remove()

    def configure(self, model: nn.Module, dense_prefix: DensePrefix, kernels: bool) -> None:
        self._prefix, self._wants_kernels = dense_prefix, kernels
        self._bind(model)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            if getattr(module.forward, "is_next_token", False):
                return  # `generate` goes on with the fused step, which needs no scope
            is_inner = self._model not in (None, module) and self._positions.is_open
            if not (is_inner or in_backward()):
                self._follow(module, is_decoding(args, kwargs))
        elif self._model is None:
            torch.compiler.disable(self._bind)(module)
        if self._model is not None and module in self._owners:
            self._positions.enter(self._owners[module], args, kwargs)

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        if self._model is not None and module in self._owners:
            self._positions.leave(self._owners[module], output)

    # So a fused step may bypass them.
    enter.only_opens_scopes = leave.only_opens_scopes = True  # type: ignore[attr-defined]

    def _follow(self, entry: nn.Module, is_decoding: bool) -> None:
        with self._lock:
            if self._watch is None or not self._watch.covers(entry):
                self._bind(entry)
            elif is_decoding and self._has_kernels and not hasattr(entry.forward, "is_next_token"):
                pass  # with no fused step, each layer looks for changes itself
            elif self._watch.change() or self._limits != self._current_limits():
                self._bind(self._model)
            obstacle = None
            if self._model.training or self._needs_gradients():
                obstacle = "the model is in training mode, or gradients are on"
                self._drop_kernels()
            elif self._wants_kernels and not self._has_kernels:
                obstacle = self._start_kernels()
            if not self._wants_kernels:
                report_of(self._model).last = WITHOUT_KERNELS
            elif obstacle and is_decoding:
                report_of(self._model).note(Decoding("dense", obstacle))

    def _bind(self, model: nn.Module) -> None:
        self._unbind()
        report_of(model).last = None
        self._masks, self._positions = own_masks(model), Positions(model, self._prefix)
        self._owners = dict(self._positions.owners)
        for site, mask in self._masks.items():
            mask.rows_of, mask.on_train = partial(self._positions.rows, site), self._drop_kernels
            if site.product:
                self._bindings.callback(experts.attach(site, mask, self._positions).remove)
        if is_held(model):
            self._bindings.enter_context(AdapterMasks(self._masks, self._positions)).attach(model)
        self._model, self._watch, self._limits = model, Watch(model, []), self._current_limits()

    def _unbind(self) -> None:
        self._stop_kernels()
        self._bindings.close()

    def _current_limits(self) -> list[Any]:
        """The fused step holds copies of these."""
        return [mask.limits for mask in self._masks.values()] if self._has_kernels else []

    def _trained(self) -> Iterator[nn.Parameter]:
        return (each for each in self._model.parameters() if each.requires_grad)

    def _needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and next(self._trained(), None) is not None

    def _start_kernels(self) -> str | None:
        """Or say why not."""
        # Kernels store weights input-major. A fused optimizer pairs a weight with its moments by
        # their places in memory, and FSDP gathers into the memory that it knows.
        if is_sharded(self._model) or any(each.grad is not None for each in self._trained()):
            return "the weights are sharded, or hold gradients"
        self._has_usual_layout = False
        taken = self._kernels.enter_context(accelerate(self._model, self._masks, self._positions))
        for site, mask in self._masks.items():
            mask.is_in_kernel = site in taken
            self._kernels.callback(setattr, mask, "is_in_kernel", False)
        for weight in self._trained():  # for a pass that began before the kernels came on
            if not (weight.is_contiguous() or weight.is_inference()):
                hook = weight.register_post_accumulate_grad_hook(lambda _: self._drop_kernels())
                self._kernels.enter_context(hook)
        self._has_kernels, self._watch = True, Watch(self._model, held_tensors(self._model))
        self._limits = self._current_limits()
        return None

    def _stop_kernels(self) -> None:
        if self._has_kernels:
            self._kernels.close()
            self._positions.owners.update(self._owners)  # the fused step has taken the model's
            self._has_kernels, self._watch, self._limits = False, Watch(self._model, []), []

    def _drop_kernels(self) -> None:
        with self._lock:
            self._stop_kernels()
            if not self._has_usual_layout:  # a copy has the layout that its original had
                restore_layouts(self._model)
                self._has_usual_layout = True
