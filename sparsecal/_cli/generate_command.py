"""The command `sparsecal generate`, which decodes with the kernels and reports the speed.

An export runs on the engine alone where it can, which avoids importing torch and transformers.
Everything else goes through transformers' `generate`.
"""

import io
import math
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparsecal._cli import options
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.inputs import checkpoint_of_export, checkpoint_of_run, load_weights, open_run
from sparsecal._data import encode_prompt
from sparsecal._data.template import check_prompt
from sparsecal._errors import InputError
from sparsecal._run.export_manifest import is_export

if TYPE_CHECKING:
    from torch import Tensor

    from sparsecal._serve.model import Model

# The warm-up prefills this many tokens, which is enough to use the kernels of a long prompt.
_WARM_UP_TOKENS = 9
# These are the statistics that are printed after the text, each with its format.
_FORMATS = {
    "tokens": "d",
    "tokens_per_second": ".1f",
    "seconds_to_first_token": ".3f",
    "sparsity": ".4f",
    "path": "",
    "reason": "",
}


def _check_length(ids: list[int], new_tokens: int, context: int) -> None:
    """Check that the prompt has tokens, and fits in the context together with the new ones."""
    if not ids:
        raise InputError("the prompt has no tokens")
    if context < len(ids) + new_tokens:
        raise InputError(
            f"{len(ids)} tokens of prompt and {new_tokens} new ones are more than the model "
            f"allows ({context})"
        )


def _open_for_engine(folder: Path, loading: options.LoadingFlags) -> "Model | None":
    """Open an export for the engine alone, or return None if transformers must run it.

    The engine runs on the CPU in the stored dtype, and knows only some families and some settings
    of a generation config. Unquantized weights may be better off on a GPU, so the engine takes
    them only with `--device cpu`.
    """
    if loading.dtype != "auto" or (loading.device and loading.device != "cpu"):
        return None
    from sparsecal._engine.decoder import UnsupportedModelError
    from sparsecal._serve.model import open_model
    from sparsecal._serve.text import json_in

    stored = json_in(folder / "config.json").get("quantization_config") or {}
    if stored.get("weights") or loading.device:
        with suppress(UnsupportedModelError):
            model = open_model(folder)
            return None if model.ignored else model
    return None


def _encode_for_engine(model: "Model", prompt: str, chat: bool, template_kwargs: Any) -> list[int]:
    """Tokenize a prompt as the server would, as a user's turn if `chat` is set."""
    check_prompt(prompt)
    if not chat:
        return model.text.encode_opening(prompt)
    messages = [{"role": "user", "content": prompt}]
    return model.text.encode(model.text.render(messages, None, template_kwargs))


def _generate_with_engine(
    model: "Model", ids: list[int], sampling: Any, limit: int, prompt: str, chat: bool, quiet: bool
) -> dict[str, Any]:
    """Decode up to `limit` tokens, stream the text unless `quiet`, and return the statistics."""
    from sparsecal._serve.answer import Answer, Question

    engine, cache, text = model.engine, model.engine.new_cache(), ""
    answer = Answer(model, Question(ids, sampling, limit, model.stops, continues_text=not chat))
    engine.warm_up()
    stream = partial(print, end="", flush=True, file=io.StringIO() if quiet else None)
    stream("" if chat else prompt)
    start_time, logits = time.perf_counter(), engine.prefill(ids, cache)
    first_token_time = time.perf_counter()
    with engine.count_skipped_weights() as counts:
        while not (piece := answer.add(logits)).finish:
            text += piece.text
            stream(piece.text)
            logits = engine.step(answer.tokens[-1], cache)
    stream(piece.text + "\n")
    skipped_weights, all_weights = counts.sum(0).tolist()
    # The first token comes from the prefill, and each later one from a decoding step.
    steps = len(answer.tokens) - 1
    return {
        "prompt": prompt,
        "text": text + piece.text,
        "tokens": steps + 1,
        "tokens_per_second": steps / (time.perf_counter() - first_token_time) if steps else None,
        "seconds_to_first_token": first_token_time - start_time,
        "sparsity": skipped_weights / (all_weights or 1) if steps else None,
        "path": "fused step",
        "reason": "decoded without transformers",
    }


def _sample(model: Any, ids: "Tensor", temperature: float, seed: int, **kwargs: Any) -> "Tensor":
    """Return the prompt `ids` [1, tokens], continued by transformers' `generate`."""
    import torch

    torch.manual_seed(seed)
    if temperature > 0:
        kwargs["temperature"] = temperature
    kwargs |= {"do_sample": temperature > 0, "num_beams": 1}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **kwargs)


def _print_statistics(statistics: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(statistics)
        return
    keys = [key for key in _FORMATS if statistics[key] is not None]
    rows = [(key.replace("_", " "), format(statistics[key], _FORMATS[key])) for key in keys]
    print()
    print_table(rows, left=2)


def generate(
    run_folder: options.RunOrExport,
    *,
    prompt: Annotated[str, Option("--prompt", "-p", help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    quantization: options.QuantizationFlags,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 64,
    temperature: Annotated[float, Option(min=0, help="The temperature. 0 is greedy.")] = 0,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="The seed for sampling.")] = 0,
    dense: Annotated[bool, Option("--dense", help="Use no masks or kernels, to compare.")] = False,
    sparsity: options.OtherSparsity = None,
    masking: options.MaskFlags,
    model_name: options.Model = None,
    loading: options.LoadingFlags,
    json: options.Json = False,
) -> None:
    """Generate text with a sparse model, and report its speed.

    Masks zero each layer's inputs below its threshold, and sparsecal's kernels then skip the
    weights that those inputs would multiply. After the text, this prints the speed, the sparsity
    (the fraction of those weights that was skipped), and which path decoded the tokens and why.
    The fastest path is the "fused step", which is one compiled call per token.
    """
    if not (temperature == 0 or 1e-6 <= temperature < math.inf):
        raise InputError(f"--temperature must be 0, or finite and from 1e-6, not {temperature}")
    if chat_template_kwargs and not chat:
        raise InputError("--chat-template-kwargs needs --chat")
    weights, unrounded = quantization.weights, quantization.unrounded
    if is_export(run_folder):
        changes_model = model_name or loading.revision or loading.max_memory
        if changes_model or sparsity is not None or masking != options.MaskFlags():
            raise InputError(f"{run_folder} is an export: its model and masks cannot be changed")
        engine_model = None if dense or weights else _open_for_engine(run_folder, loading)
        if engine_model is not None:
            prompt_ids = _encode_for_engine(engine_model, prompt, chat, chat_template_kwargs)
            _check_length(prompt_ids, max_new_tokens, engine_model.engine.decoder.context)
            sampling = engine_model.sampling(temperature=temperature, seed=seed)
            request = prompt_ids, sampling, max_new_tokens, prompt, chat
            _print_statistics(_generate_with_engine(engine_model, *request, quiet=json), json)
            return
        run, checkpoint = None, checkpoint_of_export(run_folder)
    else:
        run = open_run(run_folder, sparsity)
        checkpoint = checkpoint_of_run(run, model_name, loading)

    import torch
    from transformers import TextStreamer

    from sparsecal._cli.generate_stats import decoded_sparsity
    from sparsecal._hf.acceleration.switch import decoding
    from sparsecal._hf.serialization.sparse_model import make_dense, plan_in
    from sparsecal._masking.resolve import resolve_plan
    from sparsecal._model.hook_points import find_hook_points
    from sparsecal._model.transformers_facts import context_length, is_causal_language_model
    from sparsecal._shipping.generation import Stopwatch
    from sparsecal._shipping.load_model import load_export, quantize_and_mask

    tokenizer = checkpoint.tokenizer
    prompt_ids = encode_prompt(tokenizer, prompt, chat=chat, options=chat_template_kwargs)
    _check_length(prompt_ids, max_new_tokens, context_length(checkpoint.config))
    loading.prefer_cpu_for(weights)
    if run is None:
        model = load_export(run_folder, weights, unrounded, loading.dtype, loading.device)
    else:
        # Decoding is bound by memory bandwidth, so 16-bit weights are not upcast, on any CPU.
        if loading.dtype == "auto":
            loading.dtype = checkpoint.stored_dtype
        model = load_weights(checkpoint, loading)
    if not is_causal_language_model(model):
        raise InputError(f"{checkpoint.name} is not a causal language model")
    if run is not None:
        plan = resolve_plan(run, find_hook_points(model), **vars(masking))
        quantize_and_mask(model, plan, weights, unrounded)
    if dense:
        make_dense(model)

    # An offloaded model says that it is on the meta device.
    ids = torch.tensor([prompt_ids], device="cpu" if model.device.type == "meta" else model.device)
    # transformers needs the tokenizer to follow a checkpoint's stop strings.
    sample = partial(_sample, model, temperature=temperature, seed=seed, tokenizer=tokenizer)
    # A prefill and one decoding step compile every kernel before the timing starts.
    sample(ids[:, :_WARM_UP_TOKENS], min_new_tokens=2, max_new_tokens=2, stop_strings=None)
    streamer = TextStreamer(tokenizer, skip_prompt=chat, skip_special_tokens=True)
    stopwatch = Stopwatch(None if json else streamer)
    output = sample(ids, max_new_tokens=max_new_tokens, streamer=stopwatch)

    statistics = {
        "prompt": prompt,
        "text": tokenizer.decode(output[0, ids.numel() :], skip_special_tokens=True),
        "tokens": stopwatch.tokens,
        "tokens_per_second": stopwatch.tokens_per_second,
        "seconds_to_first_token": stopwatch.seconds_to_first_token,
        "sparsity": None,
        "path": "dense",
        "reason": "--dense was given",
    }
    if not dense:
        only_prefill = {"path": "layer by layer", "reason": "no token followed the first"}
        statistics |= vars(decoding(model)) if stopwatch.tokens > 1 else only_prefill
        statistics["sparsity"] = decoded_sparsity(model, plan_in(model), output, ids.numel())
    _print_statistics(statistics, json)
