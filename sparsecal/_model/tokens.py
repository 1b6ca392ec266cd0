"""Tells, for each row of a layer's input, whether it is padding and whether it stays dense.

A linear layer sees only a tensor. The facts about its tokens are in the arguments of the model,
encoder or decoder around it. Hooks on those modules therefore keep a stack of scopes, which the
layers' hooks consult.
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
from sparsecal._model.expert_routing import routing_readers
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.scopes import (
    NO_SCOPE,
    Scope,
    ScopeReader,
    first_dense,
    opens_scope,
    token_flags,
)
from sparsecal._model.wrappers import unwrap
from sparsecal._run.plan import PROMPT, DensePrefix

# Its `is_bw` is PyTorch's public way to ask whether a backward pass is running.
_MODULE_TRACKER = ModuleTracker()

# The forward calls that a thread is inside, from the outermost to the innermost.
_CallStack = tuple[tuple[ScopeReader, Scope], ...]


def in_backward() -> bool:
    """Say whether a backward pass is running, so that a forward call is a recomputed one."""
    return not torch.compiler.is_compiling() and _MODULE_TRACKER.is_bw


def on_backward(output: Any, hook: Callable[[Tensor], None]) -> None:
    """Call a hook whenever a backward pass reaches a tensor of a forward call's output.

    Args:
        output: What the forward call returned.
        hook: Gets the gradient of that tensor.
    """
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(hook)


class RowInfo(NamedTuple):
    """Facts about the rows of a layer's input x. Each tensor has the shape `x.shape[:-1]`.

    Attributes:
        non_padding: True at the non-padding rows. None if there is no padding.
        dense: True at the rows of a sequence's dense prefix. None if there are none.
        expert: For fused experts, the index of the expert that each row goes to.
        has_unmatched_padding: Whether there is padding whose attention mask does not fit this
            input.
        is_prompt: Whether every row is dense, so that a mask has nothing to do.
    """

    non_padding: Tensor | None = None
    dense: Tensor | None = None
    expert: Tensor | None = None
    has_unmatched_padding: bool = False
    is_prompt: bool = False

    @property
    def maskable(self) -> Tensor | None:
        """Return True at the rows that are neither padding nor dense, or None if all rows are."""
        if self.dense is None:
            return self.non_padding
        return ~self.dense if self.non_padding is None else self.non_padding & ~self.dense


# These two are built once, since every call of a layer may return one of them.
_ALL_MASKABLE = RowInfo()
_UNMATCHED = RowInfo(has_unmatched_padding=True)


def layer_of_rows(rows: RowInfo) -> Tensor | None:
    """Assign each row of an input to the layer whose statistics it counts for.

    Args:
        rows: The facts about the input's rows.

    Returns:
        An index [rows] into `HookPoint.layers`, which is -1 at padding and at dense rows. None if
        every row counts for the hook point's only layer.
    """
    maskable = rows.maskable
    if maskable is None:
        return rows.expert
    return torch.where(maskable, 0 if rows.expert is None else rows.expert, -1).flatten()


def _per_row(per_token: Tensor | None, x: Tensor, sequence_first: bool) -> Tensor | None:
    """Reshape flags [batch, tokens] to `x.shape[:-1]`, or return None if x has no such axes."""
    if per_token is None:
        return None
    per_token, shape = per_token.to(x.device), x.shape[:-1]
    if len(shape) == 1:
        return per_token.flatten() if shape[0] == per_token.numel() else None
    if sequence_first and shape == per_token.T.shape:
        return per_token.T
    if len(shape) >= 2 and shape[:2] == per_token.shape:
        return per_token.reshape(*per_token.shape, *[1] * (len(shape) - 2)).expand(shape)
    if len(shape) == 3 and shape[::2] == per_token.shape:
        # The rows are [batch, heads, tokens].
        return per_token[:, None].expand(shape)
    return per_token.T if shape == per_token.T.shape else None


class TokenTracker:
    """Follows the forward calls of a model, and describes the rows of each layer's input.

    Hooks on the modules in `owners` call `enter` and `leave`. In between, a layer's hook calls
    `rows`. Each thread has its own stack of calls.

    Attributes:
        owners: Each module whose calls open a scope, with the reader of its arguments. The first is
            the model itself.
        first_dense: How many tokens at the start of each sequence stay dense.
        scored_tokens: If set, a bool tensor [batch, tokens] over the model's output. The tokens at
            which it is False count as padding.
        masks_removed: Whether the masks that used this tracker have been removed from the model.
    """

    def __init__(self, model: nn.Module, dense_prefix: DensePrefix = 0) -> None:
        """Find the modules that open a scope. This attaches no hooks.

        Args:
            model: Any module, which may be wrapped.
            dense_prefix: How many tokens at the start of each sequence stay dense, or "prompt".
        """
        self.first_dense, self._has_dense_prompt = first_dense(dense_prefix), dense_prefix == PROMPT
        self.scored_tokens: Tensor | None = None
        self.masks_removed = False
        self.owners: dict[nn.Module, ScopeReader] = {}
        # Gradient checkpointing recomputes a module outside the calls around it, so the stack is
        # of no use then. These two record how the readers are nested.
        self._enclosing: dict[nn.Module, ScopeReader] = {}
        self._parents: dict[ScopeReader, ScopeReader | None] = {}
        self._thread = threading.local()
        root = unwrap(model, peft=False)
        routing = routing_readers(root, dense_prefix)
        # Outer modules come first, so the innermost reader ends up in `_enclosing`.
        for module in root.modules():
            if module in routing or module is root or opens_scope(module):
                reader = routing.get(module) or ScopeReader(module, module is root, dense_prefix)
                self.owners[module] = reader
                self._parents[reader] = self._enclosing.get(module)
                self._enclosing |= dict.fromkeys(module.modules(), reader)

    @property
    def given_mask(self) -> Tensor | None:
        """Return the attention mask [batch, tokens] that this thread set for calls with none."""
        return getattr(self._thread, "given_mask", None)

    @given_mask.setter
    def given_mask(self, mask: Tensor | None) -> None:
        self._thread.given_mask = mask

    @property
    def _stack(self) -> _CallStack:
        return getattr(self._thread, "stack", ())

    @property
    def depth(self) -> int:
        """Return how many calls of the model and of its parts this thread is inside."""
        return len(self._stack)

    @contextmanager
    def all_dense(self) -> Iterator[None]:
        """Treat all of this thread's rows as those of a dense prompt, inside the block."""
        self._thread.is_all_dense = True
        try:
            yield
        finally:
            self._thread.is_all_dense = False

    def _stack_outside(self, reader: ScopeReader) -> _CallStack:
        """Return the calls that enclose the reader's module."""
        # Cutting the stack at the reader also drops the calls that a KeyboardInterrupt left open.
        stack = self._stack
        for depth, (open_reader, _) in enumerate(stack):
            if open_reader is reader:
                return stack[:depth]
        return stack

    def _reader_of(self, module: nn.Module) -> ScopeReader | None:
        if module in self.owners or not getattr(module, "_is_replica", False):
            return self.owners.get(module)
        # DataParallel's replica of a module shares the original's dict of hooks.
        hooks = module._forward_pre_hooks
        return next((r for m, r in self.owners.items() if m._forward_pre_hooks is hooks), None)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Open the scope of a forward call that begins.

        Args:
            module: The module that is called. One that opens no scope is ignored.
            args, kwargs: The arguments of the call.
        """
        if (reader := self._reader_of(module)) is None:
            return
        stack, arguments = self._stack_outside(reader), reader.bind(args, kwargs)
        if in_backward():
            # Gradient checkpointing is calling this module again, so its scope is read again.
            parent = self._parents.get(reader)
            outer = parent.backward_scope if parent else None
            reader.backward_scope = reader.read(arguments, outer, self.given_mask)
            return
        scope = reader.read(arguments, stack[-1][1] if len(stack) > 0 else None, self.given_mask)
        if self.scored_tokens is not None and not reader.reads_values:
            scope = _restrict(
                scope, self.scored_tokens, in_seq2seq=any(outer.seq2seq for _, outer in stack)
            )
        if self.first_dense and torch.is_grad_enabled():
            reader.backward_scope = scope
        self._thread.stack = (*stack, (reader, scope))

    def leave(self, module: nn.Module, output: Any) -> None:
        """Close the scope of a forward call that has ended.

        Args:
            module: The module that was called. One that opens no scope is ignored.
            output: What the call returned, or None if it raised an error.
        """
        if in_backward() or len(self._stack) == 0 or (reader := self._reader_of(module)) is None:
            return
        scope = self._stack[-1][1]
        self._thread.stack = self._stack_outside(reader)
        if self.first_dense and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # Several forward calls may precede one backward pass. Each call's scope is restored
            # when the gradient reaches that call's output.
            on_backward(output, partial(self._restore_scope, reader, scope))

    def rows(self, point: HookPoint, x: Tensor) -> RowInfo:
        """Describe the rows of a layer's input.

        Args:
            point: The hook point that x is about to enter.
            x: The input [..., in_features].

        Returns:
            Which rows are padding, and which stay dense.
        """
        if in_backward():
            scope = self._enclosing[point.module].backward_scope
        elif len(stack := self._stack) > 0:
            scope = stack[-1][1]
        else:
            scope = NO_SCOPE if self.given_mask is None else Scope(self.given_mask > 0)
        rows = self._rows_in(scope, point, x)
        is_prompt = self._has_dense_prompt and not x.is_nested and _is_prompt(x, scope, rows)
        if is_prompt or getattr(self._thread, "is_all_dense", False):
            dense = x.new_ones((), dtype=torch.bool).expand(x.shape[:-1])
            return rows._replace(dense=dense, is_prompt=True)
        return rows

    def _rows_in(self, scope: Scope, point: HookPoint, x: Tensor) -> RowInfo:
        """Describe the rows of x, which are the call's tokens, encoder states or a whole cache."""
        non_padding, dense = scope.non_padding, scope.dense
        if scope.is_untraced:
            return _UNMATCHED
        if scope.encoder_states is not None and _is_encoder_states(x, scope):
            non_padding, dense = scope.encoder_non_padding, None
        elif scope.encoder_non_padding is not None and _may_be_projected_states(x, scope):
            if not scope.encoder_is_ambiguous:
                non_padding, dense = scope.encoder_non_padding, None
            elif torch.compiler.is_compiling() or not scope.encoder_non_padding.all():
                # The rows are taken for the call's own tokens, but may be padded encoder states.
                non_padding, dense = _per_row(non_padding, x, False), _per_row(dense, x, False)
                return RowInfo(non_padding, dense, has_unmatched_padding=True)
        elif x.dim() == 4 and _is_whole_cache(x, scope.cache_non_padding):
            non_padding = scope.cache_non_padding
            dense = non_padding & (non_padding.cumsum(1) <= self.first_dense)  # type: ignore[union-attr, operator]
        if (non_padding is None and dense is None) or x.is_nested:
            return _ALL_MASKABLE
        if scope.logits_to_keep is not None and point.layers[0].role == "head":
            non_padding = None if non_padding is None else non_padding[:, scope.logits_to_keep]
            dense = None if dense is None else dense[:, scope.logits_to_keep]
        fitted, unmatched = _per_row(non_padding, x, scope.sequence_first), False
        if non_padding is not None and fitted is None:
            # An input with one row for each sequence, such as a pooler's, has no padding.
            unmatched = x.shape[:-1] != non_padding.shape[:1]
        return RowInfo(fitted, _per_row(dense, x, scope.sequence_first), None, unmatched)

    def _restore_scope(self, reader: ScopeReader, scope: Scope, _: Tensor) -> None:
        if self.masks_removed and getattr(reader.module, "gradient_checkpointing", False):
            raise InputError(
                "the masks were removed before backward, so gradient checkpointing would recompute "
                "the layers without them: call backward while they are on"
            )
        reader.backward_scope = scope

    def token_tensor(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
        """Return the model's argument whose first axes are the output's [batch, tokens], if any."""
        root = next(iter(self.owners.values()))
        return root.token_tensor(root.bind(args, kwargs))

    def non_padding(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
        """Return [batch, tokens] for the model's output, False at padding, or None without any."""
        root = next(iter(self.owners.values()))
        return root.read(root.bind(args, kwargs), None, None).non_padding


def _is_prompt(x: Tensor, scope: Scope, rows: RowInfo) -> bool:
    """Say whether no row of x is a decoded token. An encoder's or an image's rows never are."""
    if not scope.may_decode or (scope.encoder_states is not None and _is_encoder_states(x, scope)):
        return True
    # Latent attention's cache mixes the prompt with the later tokens, and does not say which rows
    # are which, so the whole cache stays dense.
    all_tokens = scope.dense if scope.cache_non_padding is None else scope.cache_non_padding
    if x.dim() == 4 and _is_whole_cache(x, all_tokens):
        return True
    if scope.dense is None:
        return False
    if rows.dense is None:
        return True
    return rows.dense.is_cpu and not torch.compiler.is_compiling() and bool(rows.dense.all())


def _restrict(scope: Scope, only: Tensor, in_seq2seq: bool) -> Scope:
    """Return a scope in which the tokens outside `only` count as padding.

    `only` is over the tokens of the output, so the scope of an encoder is left as it is.
    """
    non_padding = scope.non_padding
    is_encoder = in_seq2seq and not scope.seq2seq and scope.encoder_states is None
    if is_encoder or (non_padding is not None and non_padding.shape != only.shape):
        return scope
    kept = only if non_padding is None else non_padding & only.to(non_padding)
    return scope._replace(non_padding=kept)


def _is_whole_cache(x: Tensor, all_tokens: Tensor | None) -> bool:
    """Say whether x is [batch, 1, cached + tokens, rank], given flags [batch, cached + tokens].

    Latent attention projects its whole cache in that shape at every step.
    """
    return all_tokens is not None and not x.is_nested and x.shape[:3] == all_tokens[:, None].shape


def _may_be_projected_states(x: Tensor, scope: Scope) -> bool:
    """Say whether x may be the encoder states after some layers, going by its shape.

    A diffusion transformer projects its caption before cross-attention reads the caption.
    """
    if not scope.may_project_encoder or x.is_nested or torch.compiler.is_exporting():
        return False
    return x.dim() >= 3 and x.shape[:2] == scope.encoder_non_padding.shape  # type: ignore[union-attr]


def _is_encoder_states(x: Tensor, scope: Scope) -> bool:
    """Say whether x is the scope's encoder states, or a copy or an alias of them."""
    states = scope.encoder_states
    assert states is not None
    # In an export, comparing the shapes would tie the decoder's length to the encoder's.
    if x is states or torch.compiler.is_exporting() or x.shape != states.shape:
        return x is states
    if (flags := token_flags(scope)) is not None and flags.shape != x.shape[:2]:
        # x cannot be the decoder's tokens, so it is a copy on another device or in another dtype.
        return True
    # Reentrant checkpointing hands the layer a detached alias.
    return not torch.compiler.is_compiling() and x.data_ptr() == states.data_ptr()
