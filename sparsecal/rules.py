"""Rules that choose a layer's inputs without a threshold, and so need no calibration.

A rule is any function `rule(layer, x)` that returns a boolean tensor, True at the inputs to keep.
`x` is [tokens, in_features], without padding and the dense prefix. `sparsify`, `evaluate` and
`firing_rates` take a rule in place of a result.
"""

import math
from decimal import Decimal
from functools import partial

import torch
from torch import Tensor, nn

from sparsecal._errors import InputError
from sparsecal._masking.mask import KeepRule
from sparsecal._utils import check_sparsity

__all__ = ["n_of_m", "top_k"]


def __dir__() -> list[str]:
    return __all__


def top_k(sparsity: float) -> KeepRule:
    """Make a rule that keeps the largest magnitudes of each token.

    Args:
        sparsity: The fraction of each token's inputs to zero, from 0 to below 1.

    Returns:
        The rule. It keeps at least one input of each token.

    Example:
        >>> sparsecal.evaluate(model, sparsecal.rules.top_k(0.5), batches).sparsity
        0.5
    """
    # Decimal keeps 1 - 0.9 exact, where a float would make a whole count come out one too low.
    return partial(_largest_share, 1 - Decimal(str(check_sparsity(sparsity))))


def n_of_m(n: int, m: int) -> KeepRule:
    """Make an N:M rule, which keeps the `n` largest magnitudes of every `m` consecutive inputs.

    Args:
        n: How many to keep, from 1 to `m`.
        m: The size of a group, which must divide each layer's `in_features`.

    Returns:
        The rule.

    Example:
        >>> sparsecal.evaluate(model, sparsecal.rules.n_of_m(1, 4), batches).sparsity
        0.75
    """
    if not (isinstance(n, int) and isinstance(m, int) and 1 <= n <= m):
        raise InputError(f"n_of_m takes whole numbers with 1 <= n <= m, not {n!r} and {m!r}")
    return partial(_largest_in_groups, n, m)


def _largest(x: Tensor, count: int) -> Tensor:
    """Return True at the `count` largest magnitudes along the last axis, and no more in a tie."""
    indices = x.abs().topk(count, sorted=False).indices
    return torch.zeros_like(x, dtype=torch.bool).scatter_(-1, indices, True)


# A pickled rule refers to one of the two functions below by name.


def _largest_share(kept: Decimal, _: nn.Module, x: Tensor) -> Tensor:
    """Return True at the largest magnitudes of each token, which make up the fraction `kept`."""
    return _largest(x, max(1, math.floor(x.shape[-1] * kept)))


def _largest_in_groups(n: int, m: int, _: nn.Module, x: Tensor) -> Tensor:
    """Return True at the `n` largest magnitudes of every `m` consecutive inputs."""
    if x.shape[-1] % m:
        raise InputError(f"its {x.shape[-1]} inputs do not split into groups of {m}: exclude it")
    return _largest(x.unflatten(-1, (-1, m)), n).flatten(-2)
