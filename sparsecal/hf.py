"""The migrations: every name that an exported folder or a pickle of any release refers to.

They are not meant to be called. `from sparsecal.hf import SparsecalConfig` teaches transformers to
load an exported folder. Today's pickles name only this module. Earlier ones also name private
modules that are gone, and this one stands in for those.
"""

import sys
from typing import Any

from sparsecal._errors import InputError, forwarding

__getattr__ = forwarding(
    __name__,
    {
        "SparsecalConfig": "_hf.loading",
        "Mask": "_masking.mask",
        **dict.fromkeys(["PackedEmbedding", "PackedExperts", "PackedLinear"], "_hf.rounded"),
        **dict.fromkeys(["OwnMasks", "complete_state", "save_guarded"], "_hf.loaded"),
        **dict.fromkeys(["contiguous_state", "experts_forward", "linear_forward"], "_hf.layers"),
        **dict.fromkeys(["inert", "make_inert"], "_model.visitor"),
        **dict.fromkeys(["marked", "upload_without_scores"], "_hf.config"),
        # Of release 97df950.
        "Runtime": "_hf.loaded:OwnMasks",
        "dense_forward": "_hf.layers:linear_forward",
        **dict.fromkeys(["narrow_state", "widen_state"], "_model.visitor:inert"),
        # Of release 3060e90.
        "_Quantizer": "_hf.loading:Quantizer",
        "_QuantizationConfig": "_hf.loading:StoredOptions",
    },
)
_GONE = (
    "_decode _decode.packed _hooks _shipping.auto _shipping.export _shipping.finish _run.manifest"
)
sys.modules.update({f"sparsecal.{name}": sys.modules[__name__] for name in _GONE.split()})


class Manifest:
    """A loaded model of release 3060e90 holds one, and an `Origin`. Nothing reads them."""


Origin = Manifest


# Release 3060e90 gave a loaded model these two as methods, and its pickle no masks.
def convert(model: Any, *arguments: Any, **options: Any) -> Any:
    return type(model)._apply(model, *arguments, **options)


def save_pretrained(model: Any, _plan: Any, _origin: Any, *arguments: Any, **options: Any) -> None:
    if any(type(module).__name__ == "PackedLinear" for module in model.modules()):
        raise InputError("this model has lost its masks, as a copy does: save it with export_hf")
    type(model).save_pretrained(model, *arguments, **options)
