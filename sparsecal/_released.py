"""The private names that folders and pickles of earlier releases refer to.

These are still where those files expect them, and must stay there: `PackedLinear` and
`PackedEmbedding` in `_decode.packed`, and `Manifest` and `Origin` in `_run.manifest`.
"""

import sys
from typing import Any

from sparsecal._errors import InputError, forwarding

# It is also the `__getattr__` of the packages `_hooks` and `_decode`.
__getattr__ = forwarding(
    __name__,
    {
        **dict.fromkeys(["inert", "make_inert", "contiguous_state", "dense_forward"], "hf"),
        "SparsecalConfig": "hf",
        "_Quantizer": "_loaded.quantizer:Quantizer",
        "_QuantizationConfig": "_transformers.loading:StoredOptions",
    },
)


def stand_in_for(*modules: str) -> None:
    sys.modules.update(dict.fromkeys(modules, sys.modules[__name__]))


# Release 3060e90 gave a loaded model these two as methods, and its pickle no masks.
def convert(model: Any, *arguments: Any, **options: Any) -> Any:
    return type(model)._apply(model, *arguments, **options)


def save_pretrained(model: Any, _plan: Any, _origin: Any, *arguments: Any, **options: Any) -> None:
    if any(type(module).__name__ == "PackedLinear" for module in model.modules()):
        raise InputError("this model has lost its masks, as a copy does: save it with export_hf")
    type(model).save_pretrained(model, *arguments, **options)
