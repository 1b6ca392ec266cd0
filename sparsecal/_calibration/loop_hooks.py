"""The hooks with which a Calibrator follows a model through the user's loop.

There are two kinds. A hook on each linear layer sends that layer's input to the observer. Hooks on
the entry points, which are the model and its main parts, note where each forward call begins and
ends.

`torch.compile` traces the hooks along with the model. Work that must happen on every call, and not
only while tracing, therefore goes through the callbacks of operators.py.

The model holds these hooks, and the hooks hold the model. Nothing else holds either strongly, so a
model is freed as usual when its user drops it, even if its Calibrator is never closed.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet, finalize, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from sparsecal._calibration.call_filter import CallFilter, EntryPoint, FilterOptions, ForwardCall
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
from sparsecal._model.tokens import RowInfo, TokenTracker, layer_of_rows
from sparsecal._model.wrappers import unwrap, wrapped_child
from sparsecal._run.record import AUTO_RECENT


class _InputHook(LayerHook):
    """Sends the inputs of one hook point to `LoopHooks._on_input`, in the calls that are wanted."""

    def __init__(self, layer: nn.Module, calls: CallFilter, on_input: TensorCallback) -> None:
        self._layer, self._calls, self._on_input = layer, calls, on_input

    def before_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        """Send a linear layer's input. This is the layer's forward pre-hook."""
        if (call := self._calls.wanted_call(self._layer)) is not None:
            x = input_of(args, kwargs)
            # The values of a replaced call are not counted, so its padding need not be found.
            self._send(call, x, None if call.is_replaced else self.rows(x))

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        """Send the input of fused experts, whose projections are not modules and take no hooks."""
        if (call := self._calls.wanted_call(self._layer)) is not None:
            self._send(call, x, rows)
        return x

    def _send(self, call: ForwardCall, x: Tensor, rows: RowInfo | None) -> None:
        group, has_padding = None, False
        if rows is not None:
            group, has_padding = layer_of_rows(rows), rows.has_unmatched_padding
            # If the model's own hooks did not run, it may have got a mask that no hook has seen.
            if call.depth != 0 and rows.non_padding is None:
                has_padding |= self._calls.has_unseen_mask()
        flags = call.is_whole, call.has_gradients, call.has_dropout, call.is_replaced
        self._on_input(x, group, has_padding, *flags)


class LoopHooks:
    """Attaches a Calibrator's hooks, and tells the observer where each step ends.

    A step is normally a "whole" call: one call of the model, or of an encoder or decoder in it.
    Some loops call only smaller parts of the model, as a LightningModule does. In such a loop a
    step stays open until its first layer is called again.

    Attributes:
        tokens: Tells the hooks which rows of an input are padding.
    """

    def __init__(
        self, model: nn.Module, points: list[HookPoint], stream: LoopStream, options: FilterOptions
    ) -> None:
        self._wrapped_model, self._model = model, unwrap(model, peft=False)
        self._stream, self._options = stream, options
        self._calls = CallFilter(self._model, options)
        self._entries: dict[nn.Module, EntryPoint] = {}
        self._entry_handles: list[RemovableHandle] = []
        self._whole_call_ended = TensorCallback(self._on_whole_call_end)
        self._outermost_call_began = TraceTimeCallback(self._on_outermost_call)
        self._other_optimizers: WeakSet[Optimizer] = WeakSet()  # These train another model.
        self._remove_optimizer_hook: Callable[[], object] | None = None
        self._attach(points)
        self.forget_steps()

    def forget_steps(self) -> None:
        """Forget the earlier steps of the loop, since their counts have been reset or replaced."""
        # These two describe the open step of a loop that calls only parts of the model.
        self._first_slot: Slot | None = None
        self._step_has_gradients = False
        # These are the numbers of input values in this step, and in the last training step.
        self._values_in_step = self._values_in_training_step = 0
        # These collect the values of `model.training`, and of the grad mode while that is True.
        # A set with both values shows that training and validation have been pooled.
        self._training_modes: set[bool] = set()
        self._gradient_modes: set[bool] = set()
        for entry in self._entries.values():
            entry.calls_since_dropout = 0

    def _attach(self, points: list[HookPoint]) -> None:
        """Hook the layers, and any entry points that are not hooked yet."""
        self._points, self.tokens = points, TokenTracker(self._model)
        # These views of each module's children are live, which lets `update_layers` see a change.
        self._children = [module._modules.values() for module in self._model.modules()]
        self._known_children = list(chain(*self._children))
        self._slots = self._stream.observer.slots(points)
        hooks = {}
        for point, slot in self._slots.items():
            on_input = TensorCallback(partial(self._on_input, slot))
            hooks[point] = _InputHook(point.module, self._calls, on_input)
        self._attached = AttachedHooks(self.tokens, hooks, follows_calls=False)
        parts = set(_main_parts(self._model, {point.module for point in points}))
        for name, module in self._model.named_modules():
            # The modules whose arguments say which tokens are padding are those of a whole call.
            owner = self.tokens.owners.get(module)
            if (owner or module in parts) and module not in self._entries:
                depth = len(name.split(".")) if name else 0
                self._entries[module] = EntryPoint(depth, is_whole=owner is not None)
                self._hook_entry(module, prepend=owner is not None and owner.reads_values)
        self._calls.read_model(self._entries)
        forget_compiled_graphs()

    def _hook_entry(self, module: nn.Module, prepend: bool) -> None:
        entry = self._entries[module]
        before = HookCallable(self._before_call, entry)
        self._entry_handles += [
            module.register_forward_pre_hook(before, with_kwargs=True, prepend=prepend),
            # If the call raises, torch calls only the second of these two hooks.
            module.register_forward_hook(HookCallable(self._after_success, entry)),
            module.register_forward_hook(HookCallable(self._after_call, entry), always_call=True),
        ]

    def update_layers(self) -> None:
        """Move the hooks to any layers that have been added or replaced."""
        if list(chain(*self._children)) == self._known_children:
            return
        if points := find_hook_points(self._wrapped_model):
            given_mask = self.tokens.given_mask
            self._attached.remove()
            self._stream.change_layers(points)
            self._attach(points)
            self.tokens.given_mask, self._first_slot = given_mask, None
            self.note_weights()

    def remove(self) -> None:
        """Remove all hooks."""
        if self._remove_optimizer_hook:
            self._remove_optimizer_hook()
        self._attached.remove()
        for handle in self._entry_handles:
            handle.remove()
        # The callbacks refer back to this object. Without those cycles, the model can be freed at
        # once, and not only at the next garbage collection.
        del self._whole_call_ended, self._outermost_call_began

    # The next three methods are the hooks of the entry points. `torch.compile` traces them.

    def _before_call(self, entry: EntryPoint, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = self._calls.begin(entry, module)
        if call is not None:
            # A compiled model needs this only while it is traced, because the compiler traces
            # again whenever a layer has been replaced.
            self._outermost_call_began()
        if not is_being_traced():
            self.tokens.enter(module, args, kwargs)
        if call is None or torch.compiler.is_compiling():
            return
        # A masked model is not repeated, since `hold` would take the zeros of the repeat for those
        # of the training.
        if (call.has_dropout or entry.calls_since_dropout) and not self._has_masks():
            self._calls.replace_dropout_call(call, entry, module, args, kwargs)

    def _after_success(self, entry: EntryPoint, *_: Any) -> None:
        call = self._calls.call_begun_at(entry)
        if call is not None and call.is_whole and call.is_wanted:
            self._whole_call_ended(None, None, call.has_gradients)

    def _after_call(self, entry: EntryPoint, module: nn.Module, _: Any, output: Any) -> None:
        if not is_being_traced():
            self.tokens.leave(module, output)
            self._calls.end(entry)

    # The methods below run in plain Python and on plain tensors, even under `torch.compile`.

    def _on_outermost_call(self) -> None:
        if self._calls.is_counting():
            self.update_layers()

    def _on_input(
        self,
        slot: Slot,
        x: Tensor,
        group: Tensor | None,
        has_padding: bool,
        is_whole: bool,
        has_gradients: bool,
        has_dropout: bool,
        is_replaced: bool,
    ) -> None:
        """Count one input of a hook point.

        The first four arguments are those of `HistogramObserver.update`. The others are fields of
        the `ForwardCall` that the input belongs to.
        """
        if not self._calls.is_counting():
            return
        # Of a call with dropout and its repeat in eval mode, the call makes the step, and the
        # repeat gives the values.
        if not self._calls.is_in_repeat():
            self._add_to_step(slot, x.numel(), is_whole, has_gradients)
        if not is_replaced:
            self._stream.observer.update(slot, x, group, has_padding)
            if has_dropout:
                self._stream.note_in_recipe("dropout")

    def _add_to_step(self, slot: Slot, values: int, is_whole: bool, has_gradients: bool) -> None:
        """Note that a layer has run in this step, on an input with this many values."""
        if not is_whole:
            if slot is self._first_slot:
                self.end_open_step()
            if self._first_slot is None:
                self._first_slot = slot
            self._step_has_gradients |= has_gradients
            self._note_mode(self._training_modes, self._model.training)
        self._values_in_step += values
        is_listening = self._remove_optimizer_hook is not None
        if has_gradients and not is_listening and self._stream.observer.could_use_recent:
            # Nothing leads from a model to its optimizer, and a fused optimizer leaves no mark on
            # the weights that can be read without waiting for the device. So this hook listens to
            # all optimizers.
            handle = register_optimizer_step_post_hook(partial(_after_optimizer_step, ref(self)))
            self._remove_optimizer_hook = finalize(self, handle.remove)

    def _on_whole_call_end(self, _x: None, _group: None, has_gradients: bool) -> None:
        if self._calls.is_counting():
            self._note_mode(self._training_modes, self._model.training)
            self._end_step(has_gradients)

    def end_open_step(self) -> None:
        """End the open step, if the loop calls only parts of the model and so has one."""
        if self._first_slot is not None:
            self._end_step(self._step_has_gradients)

    def _end_step(self, has_gradients: bool) -> None:
        self._first_slot, self._step_has_gradients = None, False
        if self._model.training:
            self._note_mode(self._gradient_modes, has_gradients)
        if self._model.training and has_gradients:
            self._values_in_training_step = self._values_in_step
        elif 2 * self._values_in_step < self._values_in_training_step:
            # Small calls, such as those that sample one token each, are joined until they are half
            # as large as a training step. Otherwise they would push all training out of `recent`.
            return
        self._values_in_step = 0
        observer = self._stream.observer
        observer.end_step()
        if self._has_masks():
            self._stream.note(under_masks=True)
        # An update that no optimizer made shows only in the weights. A GPU's weights are not read
        # here, since that would make the loop wait.
        if observer.steps % AUTO_RECENT == 0 and observer.could_use_recent and observer.on_cpu:
            self.note_weights()

    def _note_mode(self, modes: set[bool], mode: bool) -> None:
        """Add a mode to those seen so far, and flag the run if it has pooled both."""
        modes.add(mode)
        if len(modes) > 1 and not self._options.training_only:
            self._stream.note_in_recipe("mixed_passes")

    def _has_masks(self) -> bool:
        """Return whether any layer has a mask on. This runs at every step, so it must be quick."""
        for point in self._points:
            hooks: Iterable[LayerHook | None]
            if point.projection:
                hooks = layer_hooks_at(point.module)
            elif len(point.module._forward_pre_hooks) > (1 if point in self._slots else 0):
                hooks = map(layer_hook_of, point.module._forward_pre_hooks.values())
            else:
                continue  # The layer has no hook other than this Calibrator's.
            if any(hook is not None and hook.order == HookPriority.MASK for hook in hooks):
                return True
        return False

    def note_weights(self) -> None:
        """Give the stream a fingerprint of the weights. On a GPU, this waits for the device."""
        self._stream.note_weights(fingerprint(self._points))

    def on_optimizer_step(self, optimizer: Optimizer) -> None:
        """Switch `recent="auto"` to the last steps, if this optimizer trains the model."""
        if self._stream.observer.could_use_recent and optimizer not in self._other_optimizers:
            trained = (weight for group in optimizer.param_groups for weight in group["params"])
            if set(self._model.parameters()).isdisjoint(trained):
                self._other_optimizers.add(optimizer)
            elif self._stream.observer.in_own_process():
                self._stream.observer.use_recent()


def _main_parts(module: nn.Module, layers: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the children that hold linear layers, looking through lists and wrappers."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or wrapped_child(child):
            yield from _main_parts(child, layers)
        elif child not in layers and not layers.isdisjoint(child.modules()):
            yield child


def _after_optimizer_step(reference: "ref[LoopHooks]", optimizer: Optimizer, *_: Any) -> None:
    """Pass an optimizer's step on. torch keeps this hook globally, so its reference is weak."""
    if not torch.compiler.is_compiling() and (hooks := reference()):
        hooks.on_optimizer_step(optimizer)
