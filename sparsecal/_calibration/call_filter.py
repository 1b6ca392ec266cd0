"""Decides which forward calls a Calibrator counts. docs/training.md states the rule for users.

A Calibrator counts each forward call that the user's loop makes on real data, once, and without
its dropout. Under a trainer's callback, the loop is the trainer's training steps.
"""

import os
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from sparsecal._calibration.dropout import dropout_rates, repeat_in_eval_mode
from sparsecal._model.modes import in_func_transform, is_being_traced, own_caller, own_calls
from sparsecal._model.tokens import in_backward
from sparsecal._model.transformers_facts import is_transformers_model, parameter_names
from sparsecal._model.wrappers import is_under_fsdp, unwrap

_ALWAYS_REPEATED = 32  # the first calls with dropout, so that a short loop has enough data
_SAMPLED_FRACTION = 0.15  # of the later ones. It leaves no gap of more than eight calls.
_FEWEST_IN_WINDOW = 16  # A short `recent` window gets a larger fraction, to hold this many calls.
# Multiples of this number spread evenly modulo 1, also along every n-th of them. So the sample
# covers each batch of a loop that repeats its batches, and draws no random number.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass
class Switches:
    """What the Calibrator and its user have asked for. It holds no reference to the model."""

    pauses: int = 0
    training_only: bool = False  # as under a trainer's callback
    recent: int | None = None  # how many last calls the thresholds may come from


@dataclass(eq=False)
class EntryPoint:
    """A module that the loop may call: the model, or one of its main parts."""

    depth: int  # in the tree of modules
    is_whole_call: bool  # a call of it is a step, and not a part of one
    dropouts: Sequence[tuple[nn.Module, str | None]] = ()  # its modules, and the name of each rate
    calls_with_dropout: int = 0

    def has_dropout_on(self) -> bool:
        return any(
            module.training and (rate is None or getattr(module, rate) > 0)
            for module, rate in self.dropouts
        )


class ForwardCall(NamedTuple):
    """The outermost call that a thread is in."""

    depth: int  # of its entry
    is_whole: bool
    has_gradients: bool  # as it began. Reentrant checkpointing turns them off further in
    is_wanted: bool
    has_dropout: bool
    is_replaced: bool = False  # a sample of repeats in eval mode is counted in its place


class CallFilter:
    """Follows the outermost call of each thread, and says whether its inputs count.

    `wants_input` depends only on what `torch.compile` guards, so it can be traced. `is_on` depends
    on everything else, so it is asked when the compiled graph runs.
    """

    def __init__(self, model: nn.Module, switches: Switches) -> None:
        self._model, self._switches = model, switches
        self._thread = threading.local()
        self._pid, self._takes_mask = os.getpid(), "attention_mask" in parameter_names(model)
        self._has_trained = self._was_traced = self._has_failed_to_repeat = False

    def read_model(self, entries: Mapping[nn.Module, EntryPoint]) -> None:
        """Note the modules that have dropout, and the parts that are not trained."""
        rates = {
            module: names for module in self._model.modules() if (names := dropout_rates(module))
        }
        for module, entry in entries.items() if rates else ():
            entry.dropouts = [(m, rate) for m in module.modules() for rate in rates.get(m, ())]
        self._root = entries[self._model]
        # A frozen backbone or a teacher may run without gradients inside a training step.
        parts = () if is_transformers_model(unwrap(self._model)) else self._model.children()
        frozen = (part for part in parts if not any(p.requires_grad for p in part.parameters()))
        self._frozen = {module for part in frozen for module in part.modules()}

    @property
    def call(self) -> ForwardCall | None:
        return getattr(self._thread, "call", None)

    def is_on(self) -> bool:
        """Say no to a pause, to sparsecal's own calls, to a recomputation and to a forked child."""
        return (
            not self._switches.pauses
            and own_caller() in (None, self)
            and not in_backward()
            and os.getpid() == self._pid
        )

    def wants_input(self, layer: nn.Module) -> bool:
        if is_being_traced():
            return False
        call = self.call
        return self._wants_call(layer) if call is None else call.is_wanted

    def is_in_repeat(self) -> bool:
        return own_caller() is self

    def call_around(self) -> ForwardCall:
        """Return the outermost call. A layer that is called by itself is a call of its own."""
        return self.call or ForwardCall(
            -1, False, torch.is_grad_enabled(), True, self._root.has_dropout_on()
        )

    def begin(self, entry: EntryPoint, module: nn.Module) -> bool:
        """Note that a module is being called, and return whether that is an outermost call."""
        if is_being_traced():
            if not torch.compiler.is_compiling():
                self._was_traced |= torch.jit.is_tracing()
            return False
        call = self.call
        # After Ctrl-C the last call still seems open, so a call as far out replaces it.
        if in_backward() or (call is not None and call.depth < entry.depth):
            return False
        is_wanted = self._wants_call(module)
        flags = entry.is_whole_call, torch.is_grad_enabled(), is_wanted, entry.has_dropout_on()
        self._thread.call = ForwardCall(entry.depth, *flags)
        return True

    def is_outermost(self, entry: EntryPoint) -> bool:
        call = self.call
        return call is not None and call.depth == entry.depth and not in_backward()

    def end(self, entry: EntryPoint) -> None:
        if self.is_outermost(entry):
            self._thread.call = None

    def _wants_call(self, module: nn.Module) -> bool:
        if self._was_traced and not torch.compiler.is_compiling() and _is_check_of_a_trace():
            return False
        if not self._switches.training_only or module in self._frozen:
            return True
        # Some loops train in eval mode throughout. In any other, eval mode means validation.
        self._has_trained = self._has_trained or (self._model.training and torch.is_grad_enabled())
        return torch.is_grad_enabled() and (self._model.training or not self._has_trained)

    def repeat_without_dropout(self, entry: EntryPoint, module: nn.Module, *arguments: Any) -> None:
        """Count a repeat of the new call in its place, or leave the call out of the sample.

        Once a loop has had dropout, its calls in eval mode are sampled too, or each of them would
        weigh as much as several training calls. A call that cannot be repeated is counted as it is.
        """
        call = self.call
        if not (call and call.is_wanted and self.is_on()) or self._has_failed_to_repeat:
            return
        if call.has_dropout and not _can_repeat(module):
            return
        number, entry.calls_with_dropout = entry.calls_with_dropout, entry.calls_with_dropout + 1
        window = self._switches.recent
        fraction = max(_SAMPLED_FRACTION, _FEWEST_IN_WINDOW / window) if window else 1
        is_sampled = number < _ALWAYS_REPEATED or number * _GOLDEN_RATIO % 1 < fraction
        if is_sampled and call.has_dropout:
            # The real call comes next, and raises any error that is the user's to see.
            is_done = False
            with suppress(Exception), own_calls(self):
                self._thread.call = call._replace(has_dropout=False)
                repeat_in_eval_mode(module, *arguments)
                is_done = True
            self._has_failed_to_repeat = not is_done
        is_replaced = (call.has_dropout or not is_sampled) and not self._has_failed_to_repeat
        self._thread.call = call._replace(is_replaced=is_replaced)

    def has_unseen_mask(self) -> bool:
        """Say whether the model got a mask through `model.forward(...)`, which skips hooks."""
        if not self._takes_mask or torch.compiler.is_compiling():
            return False
        frames = (frame for frame, _ in traceback.walk_stack(None))
        arguments = (frame.f_locals for frame in frames if frame.f_code.co_name == "forward")
        return any(
            names.get("self") is self._model and names.get("attention_mask") is not None
            for names in arguments
        )


def _can_repeat(module: nn.Module) -> bool:
    """Refuse where another call would disturb a transform, a capture or the ranks' exchanges."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    # DeepSpeed gives an id to each weight that it shards. A lazy weight is drawn at its first call.
    has_odd_weight = any(
        hasattr(p, "ds_id") or nn.parameter.is_lazy(p) for p in module.parameters()
    )
    return not (is_capturing or in_func_transform() or has_odd_weight or is_under_fsdp(module))


def _is_check_of_a_trace() -> bool:
    """`torch.jit.trace` also runs the model untraced, to compare the two."""
    frames = traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__") == "torch.jit._trace" for frame, _ in frames)
