"""Traces the input rows of experts that are separate modules back to their tokens.

An expert in a ModuleList gets some of its MoE block's tokens, in any order, and is not told which
they are. Each of its rows is a copy of one token's row, so the token is found by comparing a hash
of the row with the hashes of the block's input. Fused experts are handled in experts.py.
"""

import torch
from torch import Tensor, nn

from sparsecal._errors import warn
from sparsecal._model.hook_points import gates, listed_experts
from sparsecal._model.scopes import (
    NO_SCOPE,
    Arguments,
    Scope,
    ScopeReader,
    opens_scope,
    token_flags,
)
from sparsecal._run.plan import DensePrefix

# This many evenly spaced channels of a row are enough to tell the row from the others.
_HASHED_CHANNELS = 32


def _hidden_states(arguments: Arguments) -> Tensor | None:
    """Return the first argument that is a floating-point tensor with rows."""
    tensors = (value for value in arguments.values() if isinstance(value, Tensor))
    return next((x for x in tensors if x.is_floating_point() and x.dim() > 1), None)


def _hash_rows(x: Tensor) -> Tensor:
    """Return a hash [rows] of x's rows, which is the same in any dtype that holds their values."""
    stride = (x.shape[-1] + _HASHED_CHANNELS - 1) // _HASHED_CHANNELS
    bits = x.detach()[..., ::stride].flatten(0, -2).float().contiguous().view(torch.int32).long()
    # Each channel gets a scrambled factor below 2**26, so that the sum cannot overflow int64.
    factors = torch.arange(1, bits.shape[1] + 1, device=x.device) ** 3 * 2654435761 % (2**26 - 5)
    return (bits * factors).sum(1)


def _match(hashes: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each hash in `candidates`, and whether every hash is among them.

    Equal hashes are matched in order: the n-th repeat of a hash gets the n-th equal candidate.
    """
    candidates, candidate_order = candidates.sort(stable=True)
    hashes, order = hashes.sort(stable=True)
    repeat = torch.arange(len(hashes), device=hashes.device) - torch.searchsorted(hashes, hashes)
    last = (torch.searchsorted(candidates, hashes, right=True) - 1).clamp(min=0)
    index = torch.minimum(torch.searchsorted(candidates, hashes) + repeat, last)
    return candidate_order[index][order.argsort()], (candidates[index] == hashes).all()


def _flags_to_trace(scope: Scope) -> Tensor | None:
    """Return one of the scope's [batch, tokens] tensors, or None if no row needs to be traced."""
    return None if torch.compiler.is_exporting() else token_flags(scope)


def _record_hashes(scope: Scope, x: Tensor | None) -> None:
    """Add the hashes of x's rows to the scope of an MoE block, if x has one row for each token."""
    flags, recorded = _flags_to_trace(scope), scope.row_hashes
    if x is None or flags is None or recorded is None or x.shape[:-1].numel() != flags.numel():
        return
    hashes = _hash_rows(x)
    recorded.insert(0, hashes.view(flags.T.shape).T.flatten() if scope.sequence_first else hashes)


class _BlockReader(ScopeReader):
    """The reader of an MoE block, which holds the experts and routes the tokens to them."""

    def __init__(self, module: nn.Module, is_root: bool, dense_prefix: DensePrefix) -> None:
        super().__init__(module, is_root, dense_prefix)
        self.has_own_scope = is_root or opens_scope(module)

    def read(self, arguments: Arguments, outer: Scope | None, given_mask: Tensor | None) -> Scope:
        if outer is None or self.has_own_scope:
            outer = super().read(arguments, outer, given_mask)
        scope = outer._replace(row_hashes=[])
        _record_hashes(scope, _hidden_states(arguments))
        return scope


class _GateReader(ScopeReader):
    """The reader of a router, which sees the experts' rows even if the block normalizes them."""

    reads_values = True

    def read(self, arguments: Arguments, outer: Scope | None, given_mask: Tensor | None) -> Scope:
        _record_hashes(outer or NO_SCOPE, _hidden_states(arguments))
        return outer or NO_SCOPE


class _ExpertReader(ScopeReader):
    """The reader of one expert. Its scope describes only the rows that are routed to the expert."""

    reads_values = True

    def read(self, arguments: Arguments, outer: Scope | None, given_mask: Tensor | None) -> Scope:
        scope, x = outer or NO_SCOPE, _hidden_states(arguments)
        flags = _flags_to_trace(scope)
        if x is None or flags is None or not x.numel():
            return scope
        hashes = _hash_rows(x)
        for candidates in scope.row_hashes or ():
            token_index, all_match = _match(hashes, candidates.to(x.device))
            # A compiled graph cannot branch on a value, so it trusts the latest hashes.
            if torch.compiler.is_compiling() or all_match:
                shape = x.shape[:-1] if x.dim() == 3 else (1, -1)
                non_padding, dense = (
                    None if mask is None else mask.to(x.device).flatten()[token_index].view(shape)
                    for mask in (scope.non_padding, scope.dense)
                )
                return Scope(non_padding, dense, may_decode=scope.may_decode)
        if x.shape[:-1] == flags.shape:
            return scope  # Every expert gets every token.
        if scope.dense is not None and not torch.compiler.is_compiling():
            warn(
                "the experts' input rows are not copies of their block's tokens, so the dense "
                "prefix cannot be found there, and is masked too"
            )
        return Scope(is_untraced=scope.non_padding is not None, may_decode=scope.may_decode)


def routing_readers(root: nn.Module, dense_prefix: DensePrefix) -> dict[nn.Module, ScopeReader]:
    """Return a reader for each MoE block with listed experts, and for its routers and experts."""
    readers: dict[nn.Module, ScopeReader] = {}
    for block in root.modules():
        if experts := [expert for _, expert in listed_experts(block)]:
            readers[block] = _BlockReader(block, block is root, dense_prefix)
            readers |= {gate: _GateReader(gate, False, dense_prefix) for gate in gates(block)}
            readers |= {expert: _ExpertReader(expert, False, dense_prefix) for expert in experts}
    return readers
