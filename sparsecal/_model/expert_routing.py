"""Traces which token each input row of an expert module came from."""

import torch
from torch import Tensor, nn

from sparsecal._errors import warn
from sparsecal._model.hook_points import gates, listed_experts
from sparsecal._model.scopes import NO_SCOPE, Arguments, Owner, Scope, opens_scope
from sparsecal._run.plan import DensePrefix

# Follows tokens into experts that are modules of their own, as in a ModuleList.
# Such an expert gets some of its block's tokens, in any order, with no word of which they are. Each
# row is a copy of a token's row, so its token is found by matching values with the block's input.

_COLUMNS = 32  # of a row, which are enough to tell it from the others


def _input(arguments: Arguments) -> Tensor | None:
    tensors = (each for each in arguments.values() if isinstance(each, Tensor))
    return next((x for x in tensors if x.is_floating_point() and x.dim() > 1), None)


def _marks(x: Tensor) -> Tensor:
    """[rows]: a hash of each row, the same in any dtype that holds its values."""
    sample = x.detach()[..., :: -(-x.shape[-1] // _COLUMNS)].flatten(0, -2)
    bits = sample.float().contiguous().view(torch.int32).long()
    factors = torch.arange(1, bits.shape[1] + 1, device=x.device) ** 3 * 2654435761 % (2**26 - 5)
    return (bits * factors).sum(1)


def _find(marks: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
    """The index of each mark, and whether all were found. Equal marks keep their order."""
    (among, index), (marks, order) = among.sort(stable=True), marks.sort(stable=True)
    repeat = torch.arange(len(marks), device=marks.device) - torch.searchsorted(marks, marks)
    last = (torch.searchsorted(among, marks, right=True) - 1).clamp(min=0)
    place = torch.minimum(torch.searchsorted(among, marks) + repeat, last)
    return index[place][order.argsort()], (among[place] == marks).all()


def _per_token(scope: Scope) -> Tensor | None:
    """A [batch, tokens] tensor of the scope, or None if all its tokens are treated alike."""
    if torch.compiler.is_exporting():
        return None
    return scope.dense if scope.real is None else scope.real


def _note_tokens(scope: Scope, x: Tensor | None) -> None:
    known = _per_token(scope)
    if x is None or known is None or scope.routed is None or x.shape[:-1].numel() != known.numel():
        return
    marks = _marks(x)
    scope.routed.insert(0, marks.view(known.T.shape).T.flatten() if scope.sequence_first else marks)


class _Block(Owner):
    """The module that holds the experts and deals the tokens out."""

    def __init__(self, module: nn.Module, is_root: bool, dense_prefix: DensePrefix) -> None:
        super().__init__(module, is_root, dense_prefix)
        self.has_own_scope = is_root or opens_scope(module)

    def read(self, arguments: Arguments, outer: Scope | None, given_mask: Tensor | None) -> Scope:
        if outer is None or self.has_own_scope:
            outer = super().read(arguments, outer, given_mask)
        scope = outer._replace(routed=[])
        _note_tokens(scope, _input(arguments))
        return scope


class _Gate(Owner):
    """It sees the tokens as the experts get them, also where the block first normalises them."""

    reads_values = True

    def read(self, arguments: Arguments, outer: Scope | None, given_mask: Tensor | None) -> Scope:
        _note_tokens(outer or NO_SCOPE, _input(arguments))
        return outer or NO_SCOPE


class _Expert(Owner):
    reads_values = True

    def read(self, arguments: Arguments, outer: Scope | None, given_mask: Tensor | None) -> Scope:
        scope, x = outer or NO_SCOPE, _input(arguments)
        known = _per_token(scope)
        if x is None or known is None or not x.numel():
            return scope
        marks = _marks(x)
        for among in scope.routed or ():
            token, is_found = _find(marks, among.to(x.device))
            if torch.compiler.is_compiling() or is_found:
                shape = x.shape[:-1] if x.dim() == 3 else (1, -1)
                real, dense = (
                    None if each is None else each.to(x.device).flatten()[token].view(shape)
                    for each in (scope.real, scope.dense)
                )
                return Scope(real, dense, may_decode=scope.may_decode)
        if x.shape[:-1] == known.shape:
            return scope  # every expert gets every token
        if scope.dense is not None and not torch.compiler.is_compiling():
            warn(
                "the rows that the experts get are no copies of their block's tokens, so the "
                "dense prefix cannot be found there, and is masked too"
            )
        return Scope(lost=scope.real is not None, may_decode=scope.may_decode)


def routing_owners(root: nn.Module, dense_prefix: DensePrefix) -> dict[nn.Module, Owner]:
    owners: dict[nn.Module, Owner] = {}
    for block in root.modules():
        if experts := [each for _, each in listed_experts(block)]:
            owners[block] = _Block(block, block is root, dense_prefix)
            owners |= {gate: _Gate(gate, False, dense_prefix) for gate in gates(block)}
            owners |= {expert: _Expert(expert, False, dense_prefix) for expert in experts}
    return owners
