"""Tells a model's training passes from its others."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from sparsecal._hooks.hook import Hook
from sparsecal._model.positions import in_backward


class TrainingCalls:
    """A pass is one call of the model, or of a part of it that is called from outside.

    It is a training pass if the model is in training mode and gradients are on as it begins.
    """

    def __init__(
        self,
        model: nn.Module,
        on_begin: Callable[[bool], None],
        replay: Callable[[], Callable[[Tensor], None]],
    ) -> None:
        """`replay` is called as a pass ends. What it returns runs as backward reaches that pass."""
        self._model, self._on_begin, self._replay = model, on_begin, replay
        self._local = threading.local()

    def attach(self, entries: Iterable[nn.Module]) -> list[RemovableHandle]:
        handles = []
        for number, module in enumerate(entries):
            begin, end = Hook(partial(self._begin, number)), Hook(partial(self._end, number))
            handles.append(module.register_forward_pre_hook(begin))
            handles.append(module.register_forward_hook(end, always_call=True))
        return handles

    def is_counting(self) -> bool:
        if in_backward():
            return False
        if getattr(self._local, "outermost", None) is None:
            return self._is_training()
        return self._local.is_training  # reentrant checkpointing turns gradients off inside

    def _is_training(self) -> bool:
        return self._model.training and torch.is_grad_enabled()

    def _begin(self, number: int, *_: Any) -> None:
        outermost = getattr(self._local, "outermost", None)
        # Outer modules have lower numbers. After Ctrl-C, the last pass may still seem open.
        if not in_backward() and (outermost is None or number <= outermost):
            self._local.outermost, self._local.is_training = number, self._is_training()
            self._on_begin(self._local.is_training)

    def _end(self, number: int, _: nn.Module, __: Any, output: Any) -> None:
        if in_backward() or number != getattr(self._local, "outermost", None):
            return
        self._local.outermost = None
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            for leaf in tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(self._replay())
