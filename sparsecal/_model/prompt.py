"""Which tokens are decoded, and so masked, when the dense prefix is the whole prompt."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sparsecal._errors import InputError
from sparsecal._run.plan import PROMPT, DensePrefix

_replay = threading.local()


def first_dense(prefix: DensePrefix) -> int:
    """How many tokens at the start of a sequence stay dense, even if they come one at a time."""
    return 1 if prefix == PROMPT else prefix


@contextmanager
def as_if_decoded(decoded: Tensor | None) -> Iterator[None]:
    """Let one pass over whole sequences treat these tokens [batch, tokens] as decoded ones."""
    earlier, _replay.decoded = getattr(_replay, "decoded", None), decoded
    try:
        yield
    finally:
        _replay.decoded = earlier


def decoded_among(tokens: Tensor) -> Tensor:
    """[batch, tokens]: True at the decoded ones of a call's tokens [batch, tokens, ...]."""
    shape, replayed = tokens.shape[:2], getattr(_replay, "decoded", None)
    if replayed is None:
        return tokens.new_full(shape, shape[1] == 1, dtype=torch.bool)
    if replayed.shape[0] != shape[0] or replayed.shape[1] > shape[1]:
        raise InputError(
            f"the model turns {tuple(replayed.shape)} tokens into {tuple(shape)}, so its prompt "
            "cannot be told from its reply: score it with a number as dense_prefix"
        )
    added = shape[1] - replayed.shape[1]  # as by prompt tuning, or for an image, in front
    return torch.nn.functional.pad(replayed.to(tokens.device), (added, 0))
