"""The command `sparsecal generate`, which decodes with the kernels and reports the speed.

It generates as the server does. An export runs on the engine where it can, which avoids importing
torch. Everything else runs under transformers.
"""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from sparsecal._cli import options
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.inputs import checkpoint_of_export, checkpoint_of_run, load_weights, open_run
from sparsecal._data import encode_prompt
from sparsecal._errors import InputError
from sparsecal._run.export_manifest import is_export

if TYPE_CHECKING:
    from sparsecal._serve.model import ServedModel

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


class _Task(NamedTuple):
    """The flags that say what to generate, and whether to stream its text."""

    prompt: str
    chat: bool
    template_variables: Any
    max_new_tokens: int
    temperature: float
    seed: int
    streams: bool

    def encode(self, tokenizer: Any) -> list[int]:
        return encode_prompt(
            tokenizer, self.prompt, chat=self.chat, options=self.template_variables
        )


def _run_on_engine(
    folder: Path, loading: options.LoadingFlags, task: _Task
) -> dict[str, Any] | None:
    """Generate on the engine and return the statistics. Return None if it cannot run the export.

    The engine runs on the CPU in the stored dtype, and knows only some families and some settings
    of a generation config. Unquantized weights may be better off on a GPU, so the engine takes
    them only with `--device cpu`.
    """
    from sparsecal._engine.decoder import UnsupportedModelError
    from sparsecal._serve.model import (
        open_on_engine,
        open_tokenizer,
        read_json,
        unfollowed_settings,
    )

    stored = read_json(folder / "config.json").get("quantization_config") or {}
    is_for_cpu = loading.device == "cpu" if loading.device else stored.get("weights")
    needs_transformers = unfollowed_settings(read_json(folder / "generation_config.json"))
    if loading.dtype != "auto" or not is_for_cpu or needs_transformers:
        return None
    with suppress(UnsupportedModelError):
        tokenizer = open_tokenizer(folder)
        prompt = task.encode(tokenizer.tokenizer)
        model: Any = open_on_engine(folder, tokenizer, len(prompt) + task.max_new_tokens)
        _check_length(prompt, task.max_new_tokens, model.context)
        model.backend.warm_up()
        statistics: dict[str, Any] = {}
        tokens = _stream(model, prompt, task, statistics)
        next(tokens)
        # Only the decoding steps are counted, which follow the first token.
        with model.backend.count_skipped_weights() as counts:
            has_decoded = bool(list(tokens))
        skipped_weights, all_weights = counts.sum(0).tolist()
        statistics["sparsity"] = skipped_weights / (all_weights or 1) if has_decoded else None
        return statistics | {"path": "fused step", "reason": "decoded on the engine, without torch"}
    return None


def _stream(
    model: "ServedModel", prompt: list[int], task: _Task, statistics: dict[str, Any]
) -> Iterator[int]:
    """Print the text as it is generated, yield its tokens, and then fill in the statistics."""
    from sparsecal._serve.sequence import GenerationRequest, generate_tokens

    sampling = model.sampling(temperature=task.temperature, seed=task.seed)
    request = GenerationRequest(prompt, sampling, task.max_new_tokens, model.stops, task.chat)
    if task.streams and not task.chat:
        print(task.prompt, end="", flush=True)
    text, times = "", [time.perf_counter()]
    for delta in filter(None, generate_tokens(model, request, model.backend.new_cache())):
        times.append(time.perf_counter())
        text += delta.content
        if task.streams:
            print(delta.content, end="\n" if delta.finish_reason else "", flush=True)
        yield delta.token
    # The first token comes from the prefill, and each later one from a decoding step.
    steps = len(times) - 2
    statistics |= {
        "prompt": task.prompt,
        "text": text,
        "tokens": steps + 1,
        "tokens_per_second": steps / (times[-1] - times[1]) if steps else None,
        "seconds_to_first_token": times[1] - times[0],
    }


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
    task = _Task(prompt, chat, chat_template_kwargs, max_new_tokens, temperature, seed, not json)
    if is_export(run_folder):
        changes_model = model_name or loading.revision or loading.max_memory
        if changes_model or sparsity is not None or masking != options.MaskFlags():
            raise InputError(f"{run_folder} is an export: its model and masks cannot be changed")
        if not (dense or weights) and (statistics := _run_on_engine(run_folder, loading, task)):
            _print_statistics(statistics, json)
            return
        run, checkpoint = None, checkpoint_of_export(run_folder)
    else:
        run = open_run(run_folder, sparsity)
        checkpoint = checkpoint_of_run(run, model_name, loading)

    import torch

    from sparsecal._cli.generate_stats import decoded_sparsity
    from sparsecal._hf.acceleration.switch import decoding
    from sparsecal._hf.serialization.sparse_model import make_dense, plan_in
    from sparsecal._masking.resolve import resolve_plan
    from sparsecal._model.hook_points import find_hook_points
    from sparsecal._model.transformers_facts import context_length, is_causal_language_model
    from sparsecal._serve.model import unfollowed_settings, wrap_transformers
    from sparsecal._serve.tokenizer import ServedTokenizer
    from sparsecal._shipping.load_model import load_export, quantize_and_mask

    prompt_ids = task.encode(checkpoint.tokenizer)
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

    # transformers' own logits processors follow the settings that the sampler lacks.
    processors = {"do_sample": temperature > 0, "max_new_tokens": max_new_tokens}
    if not unfollowed_settings(model.generation_config.to_diff_dict()):
        processors = {}
    served = wrap_transformers(model, ServedTokenizer(checkpoint.tokenizer), **processors)
    served.backend.warm_up()
    statistics = {}
    new_tokens = list(_stream(served, prompt_ids, task, statistics))
    statistics |= {"sparsity": None, "path": "dense", "reason": "--dense was given"}
    if not dense:
        only_prefill = {"path": "layer by layer", "reason": "no token followed the first"}
        statistics |= vars(decoding(model)) if len(new_tokens) > 1 else only_prefill
        # An offloaded model says that it is on the meta device.
        device = "cpu" if model.device.type == "meta" else model.device
        ids = torch.tensor([prompt_ids + new_tokens], device=device)
        statistics["sparsity"] = decoded_sparsity(model, plan_in(model), ids, len(prompt_ids))
    _print_statistics(statistics, json)
