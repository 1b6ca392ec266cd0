"""sparsecal generate"""

import io
import math
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparsecal._cli import options as o
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.inputs import (
    load_weights,
    open_checkpoint,
    open_export_checkpoint,
    open_run,
)
from sparsecal._data import encode_prompt
from sparsecal._data.template import check_prompt
from sparsecal._errors import InputError
from sparsecal._run.export_manifest import is_export

if TYPE_CHECKING:
    from torch import Tensor

    from sparsecal._hf.checkpoints.checkpoint import Checkpoint
    from sparsecal._serve.model import Model

_WARMING = 9  # tokens of a prompt, which take the kernels that a longer one takes


def _encode(
    checkpoint: "Checkpoint", prompt: str, chat: bool, options: Any, new_tokens: int
) -> list[int]:
    from sparsecal._model.transformers_facts import context_of

    ids = encode_prompt(checkpoint.tokenizer, prompt, chat=chat, options=options)
    return _checked(ids, new_tokens, context_of(checkpoint.config))


def _checked(ids: list[int], new_tokens: int, context: int) -> list[int]:
    if not ids:
        raise InputError("the prompt has no tokens")
    if context < len(ids) + new_tokens:
        raise InputError(
            f"{len(ids)} tokens of prompt and {new_tokens} new ones are more than the model "
            f"allows ({context})"
        )
    return ids


def _for_the_engine(folder: Path, device: str | None) -> "Model | None":
    """None if transformers must run it: as for another family, or for floats, which a GPU takes."""
    from sparsecal._engine.decoder import NotCoveredError
    from sparsecal._serve.model import open_model
    from sparsecal._serve.text import json_in

    options = json_in(folder / "config.json").get("quantization_config") or {}
    with suppress(NotCoveredError):
        if (options.get("weights") or device) and not (model := open_model(folder)).ignored:
            return model
    return None


def _encode_for(
    model: "Model", prompt: str, chat: bool, options: Any, new_tokens: int
) -> list[int]:
    check_prompt(prompt)
    text, turn = model.text, [{"role": "user", "content": prompt}]
    ids = text.encode(text.render(turn, None, options)) if chat else text.encode_opening(prompt)
    return _checked(ids, new_tokens, model.engine.decoder.context)


def _by_the_engine(
    model: "Model", ids: list[int], sampling: Any, most: int, prompt: str, chat: bool, json: bool
) -> dict[str, Any]:
    from sparsecal._serve.answer import Answer, Question

    engine, cache, text = model.engine, model.engine.new_cache(), ""
    answer = Answer(model, Question(ids, sampling, most, model.stops, continues_text=not chat))
    engine.warm_up()
    show = partial(print, end="", flush=True, file=io.StringIO() if json else None)
    show("" if chat else prompt)
    start, logits = time.perf_counter(), engine.prefill(ids, cache)
    first = time.perf_counter()
    with engine.counting_zeros() as tallies:
        while not (piece := answer.add(logits)).finish:
            text += piece.text
            show(piece.text)
            logits = engine.step(answer.tokens[-1], cache)
    show(piece.text + "\n")
    (skipped, weights), steps = tallies.sum(0).tolist(), len(answer.tokens) - 1
    return {
        "prompt": prompt,
        "text": text + piece.text,
        "tokens": steps + 1,
        "tokens_per_second": steps / (time.perf_counter() - first) if steps else None,
        "seconds_to_first_token": first - start,
        "sparsity": skipped / (weights or 1) if steps else None,
        "path": "fused step",
        "reason": "the engine runs this folder by itself",
    }


def _require_causal(model: Any, name: str) -> None:
    from sparsecal._model.transformers_facts import is_causal_language_model

    if not is_causal_language_model(model):
        raise InputError(f"{name} is no causal language model")


def _extend(model: Any, ids: "Tensor", temperature: float, seed: int, **options: Any) -> "Tensor":
    import torch

    torch.manual_seed(seed)
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=temperature > 0,
        num_beams=1,
        **({"temperature": temperature} if temperature else {}),
        **options,
    )


def _print_figures(figures: dict[str, Any]) -> None:
    formats = {
        "tokens": "d",
        "tokens_per_second": ".1f",
        "seconds_to_first_token": ".3f",
        "sparsity": ".4f",
        "path": "",
        "reason": "",
    }
    print()
    print_table(
        (
            (key.replace("_", " "), format(figures[key], style))
            for key, style in formats.items()
            if figures[key] is not None
        ),
        left=2,
    )


def generate(
    run: o.RunOrExport,
    *,
    prompt: Annotated[str, Option("--prompt", "-p", help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the chat template.")] = False,
    chat_template_kwargs: o.ChatTemplateKwargs = None,
    rounding: o.QuantizationFlags,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 64,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds the sampling.")] = 0,
    dense: Annotated[bool, Option("--dense", help="No masks or kernels, to compare.")] = False,
    sparsity: o.OtherSparsity = None,
    masking: o.MaskFlags,
    model: o.Model = None,
    loading: o.LoadingFlags,
    json: o.Json = False,
) -> None:
    """Continue a prompt with the sparse kernels, and report the speed and sparsity."""
    if not (temperature == 0 or 1e-6 <= temperature < math.inf):
        raise InputError(f"--temperature must be 0, or finite and from 1e-6, not {temperature}")
    if chat_template_kwargs and not chat:
        raise InputError("--chat-template-kwargs needs --chat")
    if not is_export(run):
        result = open_run(run, sparsity)
        checkpoint = open_checkpoint(result, model, loading)
    elif (
        sparsity is not None
        or model
        or loading.revision
        or loading.max_memory
        or masking != o.MaskFlags()
    ):
        raise InputError(f"{run} is an export: its model and its plan cannot be changed")
    elif (
        not (dense or rounding.weights)
        and (loading.dtype, loading.device or "cpu") == ("auto", "cpu")
        and (served := _for_the_engine(run, loading.device))
    ):
        tokens = _encode_for(served, prompt, chat, chat_template_kwargs, max_new_tokens)
        sampling = served.sampling(temperature=temperature, seed=seed)
        figures = _by_the_engine(served, tokens, sampling, max_new_tokens, prompt, chat, json)
        (print_json if json else _print_figures)(figures)
        return
    else:
        result, checkpoint = None, open_export_checkpoint(run)
    prompt_ids = _encode(checkpoint, prompt, chat, chat_template_kwargs, max_new_tokens)
    weights, unrounded = rounding.weights, rounding.unrounded
    loading.suit(weights)

    import torch
    from transformers import TextStreamer

    from sparsecal._cli.generate_stats import decoded_sparsity
    from sparsecal._hf.acceleration.switch import decoding
    from sparsecal._hf.serialization.sparse_model import make_dense, plan_in
    from sparsecal._masking.resolve import resolve_plan
    from sparsecal._model.hook_points import find_hook_points
    from sparsecal._shipping.generation import Stopwatch
    from sparsecal._shipping.load_model import load_export, sparse_from

    if result is None:
        network = load_export(run, weights, unrounded, loading.dtype, loading.device)
        _require_causal(network, checkpoint.name)
    else:
        if loading.dtype == "auto":
            loading.dtype = checkpoint.own_dtype
        network = load_weights(checkpoint, loading)
        _require_causal(network, checkpoint.name)
        plan = resolve_plan(result, find_hook_points(network), **vars(masking))
        sparse_from(network, plan, weights, unrounded)
    if dense:
        make_dense(network)

    ids = torch.tensor(
        [prompt_ids], device="cpu" if network.device.type == "meta" else network.device
    )
    # Two steps compile every kernel, before the clock starts.
    tokenizer = checkpoint.tokenizer  # `generate` needs it for a checkpoint's stop strings
    extend = partial(_extend, network, temperature=temperature, seed=seed, tokenizer=tokenizer)
    extend(ids[:, :_WARMING], min_new_tokens=2, max_new_tokens=2, stop_strings=None)
    watch = Stopwatch(None if json else TextStreamer(tokenizer, chat, skip_special_tokens=True))
    out = extend(ids, max_new_tokens=max_new_tokens, streamer=watch)

    figures = {
        "prompt": prompt,
        "text": tokenizer.decode(out[0, ids.numel() :], skip_special_tokens=True),
        "tokens": watch.tokens,
        "tokens_per_second": watch.tokens_per_second,
        "seconds_to_first_token": watch.seconds_to_first_token,
        "sparsity": None,
        "path": "dense",
        "reason": "--dense was given",
    }
    if not dense:
        only_prompt = {"path": "layer by layer", "reason": "no token followed the first"}
        figures |= vars(decoding(network)) if watch.tokens > 1 else only_prompt
        figures["sparsity"] = decoded_sparsity(network, plan_in(network), out, ids.numel())
    (print_json if json else _print_figures)(figures)
