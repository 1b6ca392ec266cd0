"""Makes a loader that does not know sparsecal fail, where it would give a dense or random model.

Tensors that are missing or unknown only get a warning from transformers, and some converters read
nothing of a config but its sizes. A tensor of the wrong shape stops them. So in a loaded model's
state, and in every file that is written from it, one small weight has an extra last axis.
"""

from collections import Counter
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsecal._model.wrappers import join, plain_modules


def choose_guard(model: Any, masked: list[str]) -> str:
    """The name of a weight that is tied to no other: a norm's, beside the first masked layer.

    That layer is the decoder's, if there is one, since a loader may take only the text model.
    """
    names = {module: name for name, module in plain_modules(model)}
    decoder = names.get(model.get_decoder(), "")
    near = next((name for name in masked if name.startswith(decoder)), masked[0])
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    ranks = {
        join(name, key): (each.dim() == 1 and key == "weight", _shared_depth(name, near))
        for module, name in names.items()
        for key, each in module.named_parameters(recurse=False)
        if uses[id(each)] == 1
    }
    return max(ranks, key=ranks.__getitem__)


def _shared_depth(one: str, other: str) -> int:
    return sum(takewhile(bool, map(eq, one.split("."), other.split("."))))


def put_guard(model: nn.Module, name: str) -> list[RemovableHandle]:
    path, _, key = name.rpartition(".")
    module = dict(plain_modules(model))[path]
    return [
        module.register_state_dict_post_hook(partial(widen_state, key)),
        module.register_load_state_dict_pre_hook(partial(narrow_state, key)),
    ]


def widen_state(key: str, module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    # PEFT's copy of a module has this hook already, when it is given another.
    if state[prefix + key].dim() == getattr(module, key).dim():
        state[prefix + key] = state[prefix + key].unsqueeze(-1)


def narrow_state(key: str, module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + key in state and state[prefix + key].dim() > getattr(module, key).dim():
        state[prefix + key] = state[prefix + key].squeeze(-1)


widen_state.__module__ = narrow_state.__module__ = "sparsecal.hf"  # the name that pickle stores
