"""A Calibrator's hooks, which follow the model through the user's loop.

The model holds these hooks, and they hold the model. Nothing else does either, so a model is freed
as usual when its user drops it, even if its Calibrator is never closed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet, finalize, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from sparsecal._calibration.call_filter import CallFilter, EntryPoint, Switches
from sparsecal._calibration.observer import Slot
from sparsecal._calibration.operators import TensorCallback, TraceTimeCallback
from sparsecal._calibration.stream import LoopStream
from sparsecal._model.experts import layer_hooks_at
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.hook_points import HookPoint, find_hook_points
from sparsecal._model.hooks import AttachedHooks, forget_compiled_graphs
from sparsecal._model.layer_hook import (
    HookCallable,
    HookPriority,
    LayerHook,
    input_of,
    layer_hook_of,
)
from sparsecal._model.modes import is_being_traced
from sparsecal._model.tokens import RowInfo, TokenTracker, row_groups
from sparsecal._model.wrappers import unwrap, wrapped_child
from sparsecal._run.record import AUTO_RECENT


class _LoopCounter(LayerHook):
    """Hands one site's inputs on, if they belong to a call that counts."""

    def __init__(self, layer: nn.Module, calls: CallFilter, count: TensorCallback) -> None:
        self._layer, self._calls, self._count = layer, calls, count

    def before_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if self._calls.wants_input(self._layer):
            x = input_of(args, kwargs)
            self.before(x, self.rows(x))

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        # The inputs of fused experts do not come through `before_layer`.
        if rows.expert is None or self._calls.wants_input(self._layer):
            call, unmatched = self._calls.call_around(), rows.unmatched
            if call.depth and rows.real is None:
                unmatched |= self._calls.has_unseen_mask()
            flags = call.is_whole, call.has_gradients, call.has_dropout, call.is_replaced
            self._count(x, row_groups(rows), unmatched, *flags)
        return x


class LoopHooks:
    """Counts the inputs of a model's layers, and tells the stream where each step ends.

    A step is one call of the model, or of an encoder or decoder in it. Some loops call only smaller
    parts, as a LightningModule does. There a step ends when its first layer is called again.
    """

    def __init__(
        self, model: nn.Module, hook_points: list[HookPoint], stream: LoopStream, switches: Switches
    ) -> None:
        self._wrapped, self._model = model, unwrap(model, peft=False)
        self._stream, self._switches = stream, switches
        self._calls = CallFilter(self._model, switches)
        self._entries: dict[nn.Module, EntryPoint] = {}
        self._entry_handles: list[RemovableHandle] = []
        self._end_whole_call = TensorCallback(self._on_whole_call)
        self._follow = TraceTimeCallback(self._follow_if_on)
        self._optimizers: WeakSet[Optimizer] = WeakSet()  # those that train another model
        self._stop_listening: Callable[[], object] | None = None
        self._attach(hook_points)
        self.forget_steps()

    def forget_steps(self) -> None:
        self._first_layer: Slot | None = None  # of an open step, in a loop that calls only parts
        self._step_has_gradients = False
        self._values_in_step = self._values_in_training_step = 0
        self._modes: set[bool] = set()  # whether the model was in training mode
        self._gradient_modes: set[bool] = set()  # whether gradients were on in training mode
        for entry in self._entries.values():
            entry.calls_with_dropout = 0

    def _attach(self, hook_points: list[HookPoint]) -> None:
        self._hook_points, self.tokens = hook_points, TokenTracker(self._model)
        self._children = [module._modules.values() for module in self._model.modules()]
        self._known_children = list(chain(*self._children))
        counters = {
            hook_point: _LoopCounter(
                hook_point.module, self._calls, TensorCallback(partial(self._count, slot))
            )
            for hook_point, slot in self._stream.observer.slots(hook_points).items()
        }
        self._layer_hooks = AttachedHooks(self.tokens, counters, follows_calls=False)
        parts = set(_main_parts(self._model, {hook_point.module for hook_point in hook_points}))
        for name, module in self._model.named_modules():
            owner = self.tokens.owners.get(module)
            if (owner or module in parts) and module not in self._entries:
                self._entries[module] = EntryPoint(len(name and name.split(".")), owner is not None)
                self._hook_entry(module, is_first=owner is not None and owner.reads_values)
        self._calls.read_model(self._entries)
        forget_compiled_graphs()

    def _hook_entry(self, module: nn.Module, is_first: bool) -> None:
        entry = self._entries[module]
        before = HookCallable(self._before_call, entry)
        self._entry_handles += [
            module.register_forward_pre_hook(before, with_kwargs=True, prepend=is_first),
            # If the call raises, torch calls only the second of these two.
            module.register_forward_hook(HookCallable(self._after_success, entry)),
            module.register_forward_hook(HookCallable(self._after_call, entry), always_call=True),
        ]

    def _follow_if_on(self) -> None:
        if self._calls.is_on():
            self.follow_model()

    def follow_model(self) -> None:
        """Move the hooks to any layers that have been added or replaced."""
        if list(chain(*self._children)) == self._known_children:
            return
        if hook_points := find_hook_points(self._wrapped):
            given_mask = self.tokens.given_mask
            self._layer_hooks.remove()
            self._stream.change_layers(hook_points)
            self._attach(hook_points)
            self.tokens.given_mask, self._first_layer = given_mask, None
            self.note_weights()

    def remove(self) -> None:
        if self._stop_listening:
            self._stop_listening()
        self._layer_hooks.remove()
        for handle in self._entry_handles:
            handle.remove()
        del self._end_whole_call, self._follow  # They refer back to this object, and so the model.

    def _before_call(self, entry: EntryPoint, module: nn.Module, args: Any, kwargs: Any) -> None:
        is_outermost = self._calls.begin(entry, module)
        if is_outermost:
            self._follow()  # The compiler traces again whenever a layer has been replaced.
        if not is_being_traced():
            self.tokens.enter(module, args, kwargs)
        # `hold` would take the repeat's zeros for those of training.
        may_repeat = is_outermost and not torch.compiler.is_compiling()
        has_dropout = may_repeat and (
            entry.calls_with_dropout or self._calls.call_around().has_dropout
        )
        if has_dropout and not self._has_masks():
            self._calls.repeat_without_dropout(entry, module, args, kwargs)

    def _after_success(self, entry: EntryPoint, *_: Any) -> None:
        call = self._calls.call
        if (
            call is not None
            and call.is_whole
            and call.is_wanted
            and self._calls.is_outermost(entry)
        ):
            self._end_whole_call(None, None, call.has_gradients)

    def _after_call(self, entry: EntryPoint, module: nn.Module, _: Any, output: Any) -> None:
        if not is_being_traced():
            self.tokens.leave(module, output)
            self._calls.end(entry)

    # The methods below run on plain tensors and in plain Python, also under `torch.compile`.

    def _count(
        self,
        slot: Slot,
        x: Tensor,
        group: Tensor | None,
        unmatched: bool,
        is_in_whole_call: bool,
        has_gradients: bool,
        has_dropout: bool,
        is_replaced: bool,
    ) -> None:
        if not self._calls.is_on():
            return
        if not self._calls.is_in_repeat():
            self._follow_step(slot, x.numel(), is_in_whole_call, has_gradients)
        if not is_replaced:
            self._stream.observer.update(slot, x, group, unmatched)
            if has_dropout:
                self._stream.note_in_recipe("dropout")

    def _follow_step(self, slot: Slot, values: int, is_whole: bool, has_gradients: bool) -> None:
        if not is_whole:
            if slot is self._first_layer:
                self.end_open_step()
            self._first_layer = self._first_layer or slot
            self._step_has_gradients |= has_gradients
            self._note_mode(self._modes, self._model.training)
        self._values_in_step += values
        if has_gradients and not self._stop_listening and self._stream.observer.could_use_recent:
            # Nothing leads from a model to its optimizer, and a fused one leaves no mark on the
            # weights that can be read without waiting for the device. So all optimizers are heard.
            handle = register_optimizer_step_post_hook(partial(_after_optimizer_step, ref(self)))
            self._stop_listening = finalize(self, handle.remove)

    def _on_whole_call(self, _: None, __: None, has_gradients: bool) -> None:
        if self._calls.is_on():
            self._note_mode(self._modes, self._model.training)
            self._end_step(has_gradients)

    def end_open_step(self) -> None:
        """End the step of a loop that calls only parts of the model."""
        if self._first_layer is not None:
            self._end_step(self._step_has_gradients)

    def _end_step(self, has_gradients: bool) -> None:
        self._first_layer, self._step_has_gradients = None, False
        if self._model.training:
            self._note_mode(self._gradient_modes, has_gradients)
        if self._model.training and has_gradients:
            self._values_in_training_step = self._values_in_step
        elif 2 * self._values_in_step < self._values_in_training_step:
            return  # Sampled tokens are joined, or they would push all training out of `recent`.
        self._values_in_step = 0
        observer = self._stream.observer
        observer.end_step()
        if self._has_masks():
            self._stream.note_masks()
        # An update by hand shows only in the weights. Reading a GPU's would make the loop wait.
        if observer.steps % AUTO_RECENT == 0 and observer.could_use_recent and observer.on_cpu:
            self.note_weights()

    def _note_mode(self, modes: set[bool], mode: bool) -> None:
        modes.add(mode)
        if len(modes) > 1 and not self._switches.training_only:
            self._stream.note_in_recipe("mixed_passes")

    def _has_masks(self) -> bool:
        layer_hooks = chain.from_iterable(
            layer_hooks_at(hook_point.module)
            if hook_point.projection
            else map(layer_hook_of, hooks.values())
            for hook_point in self._hook_points
            if len(hooks := hook_point.module._forward_pre_hooks) > 1 or hook_point.projection
        )
        return any(
            layer_hook is not None and layer_hook.order == HookPriority.MASK
            for layer_hook in layer_hooks
        )

    def note_weights(self) -> None:
        self._stream.note_weights(fingerprint(self._hook_points))

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._stream.observer.could_use_recent and optimizer not in self._optimizers:
            trained = (weight for group in optimizer.param_groups for weight in group["params"])
            if set(self._model.parameters()).isdisjoint(trained):
                self._optimizers.add(optimizer)
            elif self._stream.observer.in_own_process():
                self._stream.observer.use_recent()


def _main_parts(module: nn.Module, layers: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the children that hold linear layers, looking through lists and wrappers."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or wrapped_child(child):
            yield from _main_parts(child, layers)
        elif child not in layers and not layers.isdisjoint(child.modules()):
            yield child


def _after_optimizer_step(hooks: "ref[LoopHooks]", optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and (alive := hooks()):
        alive.on_optimizer_step(optimizer)
