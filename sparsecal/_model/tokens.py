"""Tells, for each row of a layer's input, whether it is padding and whether it opens a sequence.

A linear layer sees a bare tensor. The facts are in the arguments of the model, encoder or
decoder around it, so hooks on those keep a stack of scopes for the layers to consult.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.module_tracker import ModuleTracker

from sparsecal._errors import InputError
from sparsecal._model.expert_routing import routing_owners
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.scopes import NO_SCOPE, Owner, Scope, first_dense, opens_scope
from sparsecal._model.wrappers import unwrap
from sparsecal._run.plan import PROMPT, DensePrefix

_TRACKER = ModuleTracker()


def in_backward() -> bool:
    """Whether this call is gradient checkpointing's second one."""
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def on_backward(output: Any, hook: Callable[[Tensor], None]) -> None:
    """Call the hook when a backward pass reaches any tensor of a forward call's output."""
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(hook)


class RowInfo(NamedTuple):
    """Facts about the rows of an input x. Each tensor has the shape `x.shape[:-1]`."""

    real: Tensor | None = None  # False at padding; None if there is none
    dense: Tensor | None = None  # True in a sequence's dense prefix; None if there is none
    expert: Tensor | None = None  # the expert that each row goes to
    unmatched: bool = False  # there is padding, but its mask does not fit this input
    is_prompt: bool = False  # every row is dense, so that a mask has nothing to do

    @property
    def maskable(self) -> Tensor | None:
        """The rows that are neither padding nor prefix; None for all of them."""
        if self.dense is None:
            return self.real
        return ~self.dense if self.real is None else self.real & ~self.dense


_EVERY_ROW = RowInfo()
_UNMATCHED = RowInfo(unmatched=True)


def row_groups(rows: RowInfo) -> Tensor | None:
    """[rows]: the layer of the site that each row counts for, or -1 for none. None for all 0."""
    kept = rows.maskable
    if kept is None:
        return rows.expert
    return torch.where(kept, 0 if rows.expert is None else rows.expert, -1).flatten()


def _fit(per_token: Tensor | None, x: Tensor, sequence_first: bool) -> Tensor | None:
    """[batch, tokens] laid over the rows of x, or None if x has no such axes."""
    if per_token is None:
        return None
    per_token, shape = per_token.to(x.device), x.shape[:-1]
    if len(shape) == 1:
        return per_token.flatten() if shape[0] == per_token.numel() else None
    if sequence_first and shape == per_token.T.shape:
        return per_token.T
    if len(shape) >= 2 and shape[:2] == per_token.shape:
        return per_token.reshape(*per_token.shape, *[1] * (len(shape) - 2)).expand(shape)
    if len(shape) == 3 and shape[::2] == per_token.shape:  # [batch, heads, tokens]
        return per_token[:, None].expand(shape)
    return per_token.T if shape == per_token.T.shape else None


class TokenTracker:
    """The context of a call's tokens: it follows `enter` and `leave`, and answers `rows`."""

    def __init__(self, model: nn.Module, dense_prefix: DensePrefix = 0) -> None:
        self.first_dense, self._keeps_prompt = first_dense(dense_prefix), dense_prefix == PROMPT
        self.only: Tensor | None = None  # [batch, tokens] of the output: the rest counts as padding
        self.removed = False
        self.owners: dict[nn.Module, Owner] = {}
        self._enclosing: dict[nn.Module, Owner] = {}
        self._parents: dict[Owner, Owner | None] = {}
        self._local = threading.local()
        root = unwrap(model, peft=False)
        routing = routing_owners(root, dense_prefix)
        for module in root.modules():  # outer before inner, so the innermost wins
            if module in routing or module is root or opens_scope(module):
                owner = routing.get(module) or Owner(module, module is root, dense_prefix)
                self.owners[module] = owner
                self._parents[owner] = self._enclosing.get(module)
                self._enclosing |= dict.fromkeys(module.modules(), owner)

    @property
    def given_mask(self) -> Tensor | None:
        """[batch, tokens]: stands in for a missing attention mask, in the thread that set it."""
        return getattr(self._local, "given_mask", None)

    @given_mask.setter
    def given_mask(self, mask: Tensor | None) -> None:
        self._local.given_mask = mask

    @property
    def _stack(self) -> tuple[tuple[Owner, Scope], ...]:
        return getattr(self._local, "stack", ())

    @property
    def depth(self) -> int:
        """How many calls of the model and of its parts this thread is inside."""
        return len(self._stack)

    @contextmanager
    def all_dense(self) -> Iterator[None]:
        """Inside this block, this thread's rows all count as a dense prompt's."""
        self._local.is_all_dense = True
        try:
            yield
        finally:
            self._local.is_all_dense = False

    def _outside(self, owner: Owner) -> tuple[tuple[Owner, Scope], ...]:
        # Cutting at the owner also drops what a KeyboardInterrupt left behind.
        stack = self._stack
        for depth, (open_owner, _) in enumerate(stack):
            if open_owner is owner:
                return stack[:depth]
        return stack

    def _owner_of(self, module: nn.Module) -> Owner | None:
        if module in self.owners or not getattr(module, "_is_replica", False):
            return self.owners.get(module)
        # DataParallel's copy of a module shares the original's table of hooks.
        hooks = module._forward_pre_hooks
        return next((o for m, o in self.owners.items() if m._forward_pre_hooks is hooks), None)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (owner := self._owner_of(module)) is None:
            return
        stack = self._outside(owner)
        arguments = owner.bind(args, kwargs)
        if in_backward():
            # Gradient checkpointing is calling this module again: work its scope out afresh.
            parent = self._parents.get(owner)
            owner.replay = owner.read(arguments, parent.replay if parent else None, self.given_mask)
            return
        scope = owner.read(arguments, stack[-1][1] if len(stack) > 0 else None, self.given_mask)
        if self.only is not None and not owner.reads_values:
            scope = _narrowed(scope, self.only, in_seq2seq=any(each.seq2seq for _, each in stack))
        if self.first_dense and torch.is_grad_enabled():
            owner.replay = scope
        self._local.stack = (*stack, (owner, scope))

    def leave(self, module: nn.Module, output: Any) -> None:
        if in_backward() or len(self._stack) == 0 or (owner := self._owner_of(module)) is None:
            return
        scope = self._stack[-1][1]
        self._local.stack = self._outside(owner)
        if self.first_dense and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # Several forward passes may precede one backward. Each puts its own scope back
            # as the gradient reaches it.
            on_backward(output, partial(self._restore, owner, scope))

    def rows(self, hook_point: HookPoint, x: Tensor) -> RowInfo:
        """What is known about the rows of x, which is about to enter the site."""
        if in_backward():
            scope = self._enclosing[hook_point.module].replay
        elif len(stack := self._stack) > 0:
            scope = stack[-1][1]
        else:
            scope = NO_SCOPE if self.given_mask is None else Scope(self.given_mask > 0)
        found = self._rows_in(scope, hook_point, x)
        is_prompt = self._keeps_prompt and not x.is_nested and _is_prompt(x, scope, found)
        if is_prompt or getattr(self._local, "is_all_dense", False):
            dense = x.new_ones((), dtype=torch.bool).expand(x.shape[:-1])
            return found._replace(dense=dense, is_prompt=True)
        return found

    def _rows_in(self, scope: Scope, hook_point: HookPoint, x: Tensor) -> RowInfo:
        real, dense = scope.real, scope.dense
        if scope.lost:
            return _UNMATCHED
        if scope.memory is not None and _is_memory(x, scope):
            real, dense = scope.memory_real, None
        elif scope.memory_real is not None and _may_be_projected_memory(x, scope):
            if not scope.memory_is_alike:
                real, dense = scope.memory_real, None
            elif torch.compiler.is_compiling() or not scope.memory_real.all():
                return RowInfo(_fit(real, x, False), _fit(dense, x, False), unmatched=True)
        elif x.dim() == 4 and _is_whole_cache(x, scope.with_cached):
            real = scope.with_cached
            dense = real & (real.cumsum(1) <= self.first_dense)  # type: ignore[union-attr, operator]
        if (real is None and dense is None) or x.is_nested:
            return _EVERY_ROW
        if scope.head_tokens is not None and hook_point.layers[0].role == "head":
            real = None if real is None else real[:, scope.head_tokens]
            dense = None if dense is None else dense[:, scope.head_tokens]
        fitted = _fit(real, x, scope.sequence_first)
        # An input with one row for each sequence, such as a pooler's, has no padding.
        unmatched = real is not None and fitted is None and x.shape[:-1] != real.shape[:1]
        return RowInfo(fitted, _fit(dense, x, scope.sequence_first), None, unmatched)

    def _restore(self, owner: Owner, scope: Scope, _: Tensor) -> None:
        if self.removed and getattr(owner.module, "gradient_checkpointing", False):
            raise InputError(
                "the masks were removed before backward, so gradient checkpointing would recompute "
                "the layers without them: call backward while they are on"
            )
        owner.replay = scope

    def tokens(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
        """A tensor whose first two axes are [batch, tokens] of the output, if they are known."""
        root = next(iter(self.owners.values()))
        return root.tokens(root.bind(args, kwargs))

    def real_tokens(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
        """[batch, tokens] of the model's output for these arguments: False at padding."""
        root = next(iter(self.owners.values()))
        return root.read(root.bind(args, kwargs), None, None).real


def _is_prompt(x: Tensor, scope: Scope, rows: RowInfo) -> bool:
    """Whether no row of x is a decoded token's. An encoder's and an image's rows never are."""
    if not scope.may_decode or (scope.memory is not None and _is_memory(x, scope)):
        return True
    # Latent attention's cache mixes the prompt with the later tokens, and does not say which.
    whole = scope.dense if scope.with_cached is None else scope.with_cached
    if x.dim() == 4 and _is_whole_cache(x, whole):
        return True
    if scope.dense is None:
        return False
    if rows.dense is None:
        return True
    return rows.dense.is_cpu and not torch.compiler.is_compiling() and bool(rows.dense.all())


def _narrowed(scope: Scope, only: Tensor, in_seq2seq: bool) -> Scope:
    """The scope with only these tokens of the output as real. An encoder has other tokens."""
    is_encoder = in_seq2seq and not scope.seq2seq and scope.memory is None
    if is_encoder or (scope.real is not None and scope.real.shape != only.shape):
        return scope
    return scope._replace(real=only if scope.real is None else scope.real & only.to(scope.real))


def _is_whole_cache(x: Tensor, with_cached: Tensor | None) -> bool:
    """Latent attention expands its cache, [batch, 1, every token so far, rank], at each step."""
    return with_cached is not None and not x.is_nested and x.shape[:3] == with_cached[:, None].shape


def _may_be_projected_memory(x: Tensor, scope: Scope) -> bool:
    """A diffusion transformer passes its caption through layers before cross-attention reads it."""
    if not scope.memory_may_change or x.is_nested or torch.compiler.is_exporting():
        return False
    return x.dim() >= 3 and x.shape[:2] == scope.memory_real.shape  # type: ignore[union-attr]


def _is_memory(x: Tensor, scope: Scope) -> bool:
    assert scope.memory is not None
    # In an export, comparing the shapes would tie the decoder's length to the encoder's.
    if x is scope.memory or torch.compiler.is_exporting() or x.shape != scope.memory.shape:
        return x is scope.memory
    own = scope.dense if scope.real is None else scope.real
    if own is not None and own.shape != x.shape[:2]:
        return True  # a copy, on another device or in another dtype
    # Reentrant checkpointing hands the layer a detached alias.
    return not torch.compiler.is_compiling() and x.data_ptr() == scope.memory.data_ptr()
