"""Calls a model on a made-up input, and leaves its weights as they were."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def example_for(model: Any) -> dict[str, Tensor] | None:
    """None for a model whose input is neither text, an image nor sound."""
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
    waves = torch.arange(torch.Size(shape).numel(), device=model.device).sin().view(1, *shape)
    example = {name: waves.to(model.dtype) if shape else ids}
    return example | {"decoder_input_ids": ids} if model.config.is_encoder_decoder else example


def undo_rescaling(model: Any) -> None:
    """RWKV divides some weights in place at its first call in eval mode, and saves them so."""
    for module in model.modules():
        if getattr(module, "layers_are_rescaled", False):
            was_training, module.training = module.training, True
            module._rescale_layers()
            module.training = was_training


@contextmanager
def keeping_weights(model: Any) -> Iterator[None]:
    """For calls of a model that shares its weights with another."""
    was_rescaled = any(getattr(each, "layers_are_rescaled", False) for each in model.modules())
    try:
        yield
    finally:
        if not was_rescaled:
            undo_rescaling(model)
