"""The names that exported folders and pickled models refer to. They are not meant to be called.

`from sparsecal.hf import SparsecalConfig` teaches transformers to load an exported folder.
"""

from sparsecal._errors import forwarding

__getattr__ = forwarding(
    __name__,
    {
        "SparsecalConfig": "_loaded.quantizer",
        "Mask": "_hooks.mask",
        "PackedEmbedding": "_decode.packed",
        "PackedExperts": "_decode.experts",
        "PackedLinear": "_decode.packed",
        "Runtime": "_loaded.runtime",
        "complete_state": "_loaded.runtime",
        "contiguous_state": "_decode.layout",
        "dense_forward": "_decode.layout",
        "inert": "_hooks.hook",
        "make_inert": "_hooks.hook",
        "marked": "_loaded.config",
        "narrow_state": "_loaded.guard",
        "widen_state": "_loaded.guard",
    },
)
