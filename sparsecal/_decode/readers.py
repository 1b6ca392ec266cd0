"""Finds the layers whose `weight` a model reads for itself, as T5 and Mamba do.

A rounded layer has no `weight`, so those must keep theirs.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from sparsecal._model.batches import evaluating
from sparsecal._transformers.caches import CACHE_NAMES, cache_in
from sparsecal._transformers.example import example_for, keeping_weights
from sparsecal._transformers.families import family_of
from sparsecal._transformers.models import is_transformers_model, parameter_names


class _Parameters(dict[str, Any]):
    """Stands in for a module's parameters, and notes who asks for the weight by its name."""

    is_running = is_read_outside = False

    def __getitem__(self, name: str) -> Any:
        self.is_read_outside |= name == "weight" and not self.is_running
        return super().__getitem__(name)


def weights_read_outside(model: Any, release: Callable[[Tensor], None]) -> set[Tensor]:
    """It runs the model on a few tokens, and then on one more, which may take other code."""
    if not is_transformers_model(model) or family_of(model):  # those known read none
        return set()
    if (example := example_for(model)) is None:
        return set()
    watched: list[_Parameters] = []
    with ExitStack() as undo, keeping_weights(model), evaluating(model):
        for module in model.modules():
            if module._parameters.get("weight") is not None:
                watched.append(_watch(module, undo, release))
        # It may have no cache, or need another input. A read that is missed raises clearly later.
        with suppress(Exception):
            output = model(**example)
            ids = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
            name = next(each for each in CACHE_NAMES if each in parameter_names(model))
            model(**example | {ids: example[ids][:, -1:], name: cache_in(dict(output))})
    return {each.get("weight") for each in watched if each.is_read_outside}  # type: ignore[misc]


def _watch(module: nn.Module, undo: ExitStack, release: Callable[[Tensor], None]) -> _Parameters:
    own = _Parameters(module._parameters)

    def begin(*_: Any) -> None:
        own.is_running = True

    def end(*_: Any) -> None:
        release(own["weight"])
        own.is_running = False

    undo.callback(vars(module).update, _parameters=module._parameters)
    vars(module)["_parameters"] = own
    undo.enter_context(module.register_forward_pre_hook(begin))
    undo.enter_context(module.register_forward_hook(end))
    return own
