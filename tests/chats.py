"""Provides a tiny chat tokenizer, and helpers that write records and draw windows from them."""

import json

from support import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from sparsecal._data import Source, draw_windows

BOS = 0
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<turn>tools\n{{ tools|tojson }}<end>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}call {{ c.function.name }}"
    "{% for k, v in c.function.arguments|items %} {{ k }}={{ v }}{% endfor %}{% endfor %}"
    "<end>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def chat_tokenizer(template=TEMPLATE, adds_bos=False, bos="<bos>"):
    """Train a byte-level tokenizer of up to 300 tokens.

    Args:
        template: Its chat template, or None for a base model's tokenizer.
        adds_bos: Whether the tokenizer itself puts a BOS before every text.
        bos: The special token that it declares as its BOS.
    """
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<bos>", "<turn>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(["user assistant: When is high tide? At noon, at noon."] * 3, trainer)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", BOS)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, chat_template=template)


def chat_checkpoint(folder, **changes):
    """Save a tiny Llama and the chat tokenizer, and return the folder. `changes` set its config."""
    tokenizer = chat_tokenizer()
    tokenizer.eos_token = "<end>"
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 300, "max_position_embeddings": 512, "initializer_range": 0.1}
    tiny("llama", **sizes | changes).save_pretrained(folder)
    return folder


def turn(role, content, **fields):
    """Return one message of a chat."""
    return {"role": role, "content": content, **fields}


def write_jsonl(path, records):
    """Write one record per line, and return the path."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def draw(tokenizer, path, length=512, count=1000, sampling="first", **options):
    """Draw windows from a file or folder, by default all in order. `options` go to `Source`."""
    source = Source((path,), **options)
    return draw_windows(source, tokenizer, count=count, length=length, sampling=sampling)


def rows(ids):
    """Convert ids or labels [windows, tokens] to lists, without padding or ignored labels."""
    return [row[row >= 0].tolist() for row in ids]
