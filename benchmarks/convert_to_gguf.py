"""Runs llama.cpp's converter on a checkpoint that has no tokenizer, as a random model has none.

It takes the converter's own arguments. peer.py calls it.
"""

import os
import sys

sys.path.insert(0, os.environ["LLAMA_CPP"])
import convert_hf_to_gguf as converter

stock_class = converter.get_model_class


def class_without_tokenizer(*args, **kwargs):
    """Return the converter's class for a model, changed to write only the vocabulary's size."""
    model_class = stock_class(*args, **kwargs)

    def set_vocab(self):
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    # A random model has no block for multi-token prediction either.
    model_class.set_vocab, model_class.no_mtp = set_vocab, True
    return model_class


converter.get_model_class = class_without_tokenizer
converter.main()
