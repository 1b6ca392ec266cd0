"""Builds a dummy input for a model, and keeps a call on that input from changing the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def example_for(model: Any) -> dict[str, Tensor] | None:
    """Build a small, deterministic input for a transformers model.

    Args:
        model: The model. Its config tells the kind and the shape of its input.

    Returns:
        The keyword arguments of one call with a batch of 1, on the model's device. None if the
        model's input is neither text, an image nor audio.
    """
    config, name = model.config, model.main_input_name
    # The ends of a vocabulary hold untrained tokens, on which a model's output is chaotic.
    middle = (getattr(config.get_text_config(), "vocab_size", None) or 8) // 2
    ids = torch.arange(middle, middle + 4, device=model.device)[None]
    if name == "input_ids":
        shape: tuple[int, ...] = ()
    elif name == "pixel_values":
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(config, "image_size", None) or 224
        sides = (size, size) if isinstance(size, int) else size
        shape = getattr(config, "num_channels", 3), *sides
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        shape = config.num_mel_bins, 2 * getattr(config, "max_source_positions", 50)
    elif name == "input_values":
        shape = (8000,)
    else:
        return None
    signal = torch.arange(torch.Size(shape).numel(), device=model.device).sin().view(1, *shape)
    example = {name: signal.to(model.dtype) if shape else ids}
    return example | {"decoder_input_ids": ids} if model.config.is_encoder_decoder else example


def undo_rescaling(model: Any) -> None:
    """Restore the weights that RWKV has rescaled.

    RWKV divides some weights in place at its first call in eval mode, and would save them divided.

    Args:
        model: Any model. One that has not rescaled its weights is left as it is.
    """
    for module in model.modules():
        if getattr(module, "layers_are_rescaled", False):
            was_training, module.training = module.training, True
            module._rescale_layers()
            module.training = was_training


@contextmanager
def keeping_weights(model: Any) -> Iterator[None]:
    """Undo, on leaving the block, any rescaling of weights that calls inside the block cause.

    Args:
        model: A model that shares its weights with another, which would not know of the rescaling.
    """
    was_rescaled = any(getattr(module, "layers_are_rescaled", False) for module in model.modules())
    try:
        yield
    finally:
        if not was_rescaled:
            undo_rescaling(model)
