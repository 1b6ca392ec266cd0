"""Runs one token's plain SDPA attention on a kernel, for a model that decodes layer by layer.

For a single query in 16 bits, torch's attention on a CPU can take as long as all of a block's
linear layers, once the KV cache has a few hundred tokens.

Giving a model another attention implementation would change how transformers builds its masks. So
this file wraps the "sdpa" entry of transformers' table, and passes on every other model's calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from sparsecal._engine.attention import attention_kernel
from sparsecal._hf.families import ATTENTION_WRAPPERS
from sparsecal._hf.quantization.matmul import is_plain_input
from sparsecal._hf.quantization.packing import FORMATS

# These are the modules of the models whose kernels are on.
_MODULES: WeakSet[nn.Module] = WeakSet()
# The kernel applies `scaling`, and the other options in this set cannot change one query's result.
# A call that sets an option outside this set is left to transformers.
_KNOWN_OPTIONS = {
    "scaling",
    "is_causal",
    "sliding_window",
    "position_ids",
    "use_cache",
    "output_hidden_states",
}


def use_kernel(model: nn.Module) -> Callable[[], None]:
    """Make a model's attention take the kernel, and return a function that undoes this."""
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward:
        ATTENTION_WRAPPERS[_attention] = sdpa_attention_forward
        AttentionInterface.register("sdpa", _attention)
    _MODULES.update(modules := list(model.modules()))
    return partial(_MODULES.difference_update, modules)


def _attention(module: nn.Module, *args: Any, **options: Any) -> Any:
    """Compute transformers' "sdpa" attention, with the kernel where that gives the same result."""
    if torch.compiler.is_compiling() or module not in _MODULES or not _suits(args, options):
        return sdpa_attention_forward(module, *args, **options)
    queries, keys, values = args[0].contiguous(), args[1], args[2]
    (batch, heads, _, head_size), scaling = queries.shape, options.get("scaling")
    out = queries.new_empty(batch, 1, heads, head_size)
    addresses = out.data_ptr(), queries.data_ptr(), keys.data_ptr(), values.data_ptr()
    sizes = batch * heads, heads // keys.shape[1], keys.shape[2], head_size
    scaling = head_size**-0.5 if scaling is None else float(scaling)
    attention_kernel(FORMATS[keys.dtype], *addresses, *sizes, scaling)
    return out, None


def _suits(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Say whether a call has one query for each head, hides no key, and sets no other option."""
    if len(args) != 4:
        return False
    queries, keys, values, mask = args
    if not (is_plain_input(keys) and is_plain_input(values)):
        return False
    others = (value for name, value in options.items() if name not in _KNOWN_OPTIONS)
    return (
        type(queries) is Tensor
        and queries.is_cpu
        and queries.dtype == keys.dtype == values.dtype
        and queries.dim() == keys.dim() == 4
        and keys.shape == values.shape
        and keys.numel() > 0
        and queries.shape == (len(keys), queries.shape[1], 1, keys.shape[3])
        and queries.shape[1] % keys.shape[1] == 0
        and not any(isinstance(value, Tensor) or value for value in others)
        and not torch.is_autocast_enabled("cpu")
        # A sliding window that is full comes with a mask, although that mask hides nothing.
        and (mask is None or (mask.dtype == torch.bool and bool(mask.all())))
    )
