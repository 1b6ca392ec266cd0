"""Decides which forward calls a Calibrator counts. docs/training.md states the rule for users.

A Calibrator counts each forward call that the user's loop makes on real data, once, and without
its dropout. Under a trainer's callback, the loop is the trainer's training steps.
"""

import os
import threading
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from sparsecal._calibration.dropout import dropout_attributes, repeat_in_eval_mode
from sparsecal._model.modes import (
    in_func_transform,
    internal_caller,
    internal_calls,
    is_being_traced,
)
from sparsecal._model.tokens import in_backward
from sparsecal._model.transformers_facts import is_transformers_model, parameter_names
from sparsecal._model.wrappers import is_under_fsdp, unwrap

# Repeating a call without its dropout takes time, so only a sample of such calls is counted.
# The first calls are all in the sample, so that a short loop has enough data.
_ALWAYS_SAMPLED = 32
# This fraction of the later calls is in the sample. It leaves no gap of more than eight calls.
_SAMPLED_FRACTION = 0.15
# A short `recent` window gets a larger fraction, so that it holds this many sampled calls.
_MIN_CALLS_IN_WINDOW = 16
# Multiples of this number spread evenly modulo 1, and so does every n-th of them. A sample that is
# chosen by them covers each batch of a loop that repeats its batches, and draws no random number.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass
class FilterOptions:
    """The settings that a Calibrator shares with its hooks. They hold no reference to the model.

    Attributes:
        pauses: How many `paused()` blocks are open. Calls are counted only while this is 0.
        training_only: Whether to leave out validation, as a trainer's callback does.
        recent: How many of the last calls the thresholds may come from, or None for all.
    """

    pauses: int = 0
    training_only: bool = False
    recent: int | None = None


@dataclass(eq=False)
class EntryPoint:
    """A module that the loop may call: the model, or one of its main parts.

    Attributes:
        depth: The module's depth in the tree of modules. The model's is 0.
        is_whole: Whether a call of the module is a whole step, and not only a part of one.
        dropouts: Each submodule that has dropout, with the name of the attribute that holds the
            rate. The name is None if the rate is fixed in the submodule's code.
        calls_since_dropout: The number of calls from the first one with dropout on.
    """

    depth: int
    is_whole: bool
    dropouts: Sequence[tuple[nn.Module, str | None]] = ()
    calls_since_dropout: int = 0

    def has_dropout_on(self) -> bool:
        return any(
            module.training and (attribute is None or getattr(module, attribute) > 0)
            for module, attribute in self.dropouts
        )


class ForwardCall(NamedTuple):
    """The outermost call of an entry point that a thread is in.

    Attributes:
        depth: The depth of the entry point, or -1 for a layer that is called by itself.
        is_whole: Whether the call is a whole step.
        has_gradients: Whether gradients were on as the call began. Reentrant checkpointing turns
            them off further in.
        has_dropout: Whether any dropout is on.
        is_wanted: Whether the call belongs to the loop that is being calibrated.
        is_replaced: Whether its values are left out, because a sample of calls without dropout is
            counted in its place.
    """

    depth: int
    is_whole: bool
    has_gradients: bool
    has_dropout: bool
    is_wanted: bool = True
    is_replaced: bool = False


class CallFilter:
    """Tracks the outermost forward call of each thread, and decides whether its inputs count.

    An input counts if it passes two tests. `wanted_call` depends only on state that `torch.compile`
    guards, so it can be traced. `is_counting` depends on all other state, so it is asked each time
    that the compiled graph runs.
    """

    def __init__(self, model: nn.Module, options: FilterOptions) -> None:
        self._model, self._options = model, options
        self._thread = threading.local()
        self._pid, self._takes_mask = os.getpid(), "attention_mask" in parameter_names(model)
        self._has_trained = self._was_jit_traced = self._repeat_has_failed = False

    def read_model(self, entries: Mapping[nn.Module, EntryPoint]) -> None:
        """Note the modules that have dropout, and the parts of the model that are frozen."""
        attributes = {module: dropout_attributes(module) for module in self._model.modules()}
        for part, entry in entries.items():
            entry.dropouts = [(m, name) for m in part.modules() for name in attributes.get(m, ())]
        self._root = entries[self._model]
        # A frozen backbone or a teacher may run without gradients inside a training step.
        parts = () if is_transformers_model(unwrap(self._model)) else self._model.children()
        frozen = (part for part in parts if not any(p.requires_grad for p in part.parameters()))
        self._frozen = {module for part in frozen for module in part.modules()}

    def wanted_call(self, layer: nn.Module) -> ForwardCall | None:
        """Return the call that a layer is running in, or None if that call is not wanted."""
        if is_being_traced():
            return None
        if (call := getattr(self._thread, "call", None)) is not None:
            return call if call.is_wanted else None
        # The layer is called by itself, which makes a call of its own.
        if not self._is_wanted(layer):
            return None
        return ForwardCall(-1, False, torch.is_grad_enabled(), self._root.has_dropout_on())

    def is_counting(self) -> bool:
        """Return False in a pause, in sparsecal's own calls, in a recomputation and in a fork."""
        return (
            not self._options.pauses
            and internal_caller() in (None, self)
            and not in_backward()
            and os.getpid() == self._pid
        )

    def is_in_repeat(self) -> bool:
        """Return whether this thread is repeating a call without its dropout, for this filter."""
        return internal_caller() is self

    def begin(self, entry: EntryPoint, module: nn.Module) -> ForwardCall | None:
        """Note that an entry point is being called, and return the call if it is the outermost."""
        if is_being_traced():
            if not torch.compiler.is_compiling():
                self._was_jit_traced |= torch.jit.is_tracing()
            return None
        outer = getattr(self._thread, "call", None)
        # After Ctrl-C the last call still seems open, so a call that is no deeper replaces it.
        if in_backward() or (outer is not None and outer.depth < entry.depth):
            return None
        flags = torch.is_grad_enabled(), entry.has_dropout_on(), self._is_wanted(module)
        self._thread.call = call = ForwardCall(entry.depth, entry.is_whole, *flags)
        return call

    def call_begun_at(self, entry: EntryPoint) -> ForwardCall | None:
        """Return this thread's outermost call if it is a call of this entry point, or else None."""
        call = getattr(self._thread, "call", None)
        if call is None or call.depth != entry.depth or in_backward():
            return None
        return call

    def end(self, entry: EntryPoint) -> None:
        """Note that a call of an entry point has returned or raised."""
        if self.call_begun_at(entry) is not None:
            self._thread.call = None

    def _is_wanted(self, module: nn.Module) -> bool:
        if self._was_jit_traced and not torch.compiler.is_compiling() and _is_checking_a_trace():
            return False
        if not self._options.training_only or module in self._frozen:
            return True
        # Some loops train in eval mode throughout. In any other loop, eval mode means validation.
        self._has_trained = self._has_trained or (self._model.training and torch.is_grad_enabled())
        return torch.is_grad_enabled() and (self._model.training or not self._has_trained)

    def replace_dropout_call(
        self, call: ForwardCall, entry: EntryPoint, module: nn.Module, args: Any, kwargs: Any
    ) -> None:
        """Count a repeat without dropout in place of the new call, or leave it out of the sample.

        Once a loop has had dropout, its calls in eval mode are sampled too, or each of them would
        weigh as much as several training calls. A call that cannot be repeated is counted as it is.
        """
        if not (call.is_wanted and self.is_counting()) or self._repeat_has_failed:
            return
        if call.has_dropout and not _can_repeat(module):
            return
        number, window = entry.calls_since_dropout, self._options.recent
        entry.calls_since_dropout += 1
        fraction = max(_SAMPLED_FRACTION, _MIN_CALLS_IN_WINDOW / window) if window else 1
        is_sampled = number < _ALWAYS_SAMPLED or number * _GOLDEN_RATIO % 1 < fraction
        if is_sampled and call.has_dropout:
            self._thread.call = call._replace(has_dropout=False)
            try:
                with internal_calls(self):
                    repeat_in_eval_mode(module, args, kwargs)
            except Exception:
                # The real call comes next, and raises any error that the user should see.
                self._repeat_has_failed = True
        is_replaced = (call.has_dropout or not is_sampled) and not self._repeat_has_failed
        self._thread.call = call._replace(is_replaced=is_replaced)

    def has_unseen_mask(self) -> bool:
        """Return whether the model got an attention mask through `forward`, which skips hooks."""
        if not self._takes_mask or torch.compiler.is_compiling():
            return False
        frames = (frame for frame, _ in traceback.walk_stack(None))
        forward_calls = (frame.f_locals for frame in frames if frame.f_code.co_name == "forward")
        return any(
            arguments.get("self") is self._model and arguments.get("attention_mask") is not None
            for arguments in forward_calls
        )


def _can_repeat(module: nn.Module) -> bool:
    """Return False if an extra call would disturb a transform, a graph capture or collectives."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if is_capturing or in_func_transform() or is_under_fsdp(module):
        return False
    # DeepSpeed gives an id to each weight that it shards. A lazy weight is drawn at its first call.
    return not any(hasattr(p, "ds_id") or nn.parameter.is_lazy(p) for p in module.parameters())


def _is_checking_a_trace() -> bool:
    """Return whether `torch.jit.trace` is running the model untraced, to check its trace."""
    frames = traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__") == "torch.jit._trace" for frame, _ in frames)
