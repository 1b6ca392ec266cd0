"""Runs llama.cpp's converter on a checkpoint that has no tokenizer, as a random model has none.

It takes the converter's own arguments, with the checkpoint's folder first. peer.py calls it.
"""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, os.environ["LLAMA_CPP"])
import convert_hf_to_gguf as converter

stock_class = converter.get_model_class


def class_without_tokenizer(*args, **kwargs):
    """Return the converter's class for a model, changed to write only the vocabulary's size."""
    model_class = stock_class(*args, **kwargs)

    def set_vocab(self):
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    # Gemma's converter cuts the embedding to the size of the tokenizer's vocabulary.
    checkpoint = Path(sys.argv[1])
    size = json.loads((checkpoint / "config.json").read_bytes())["vocab_size"]
    stub = {"model": {"vocab": [0] * size}, "added_tokens": []}
    (checkpoint / "tokenizer.json").write_text(json.dumps(stub))
    # A random model has no block for multi-token prediction either.
    model_class.set_vocab, model_class.no_mtp = set_vocab, True
    return model_class


converter.get_model_class = class_without_tokenizer
converter.main()
