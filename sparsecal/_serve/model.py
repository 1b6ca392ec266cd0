"""An exported folder as the server needs it: its engine, its text, and its defaults."""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from sparsecal._engine.decoder import UnsupportedModelError
from sparsecal._engine.engine import Engine
from sparsecal._engine.folder import open_engine
from sparsecal._errors import InputError
from sparsecal._hub import hub_file, may_be_id
from sparsecal._machine import free_memory
from sparsecal._run.export_manifest import CODE_FILE, is_export
from sparsecal._serve.sampling import Sampling
from sparsecal._serve.text import Text, json_in

# What a generation config may ask for that the server lacks, and the value that asks for nothing.
_LACKING = dict.fromkeys(["bad_words_ids", "sequence_bias", "begin_suppress_tokens", "top_h"])
_LACKING |= dict.fromkeys(["forced_bos_token_id", "exponential_decay_length_penalty"])
_LACKING |= dict.fromkeys(["forced_eos_token_id", "watermarking_config", "suppress_tokens"])
_LACKING_NUMBERS = {"typical_p": 1, "num_beams": 1, "no_repeat_ngram_size": 0, "epsilon_cutoff": 0}
_LACKING_NUMBERS |= {"eta_cutoff": 0, "min_length": 0, "min_new_tokens": 0}


class Model(NamedTuple):
    engine: Engine
    text: Text
    ends: list[int]  # the tokens that end an answer
    generation: dict[str, Any]  # the folder's generation config

    def sampling(self, **given: Any) -> Sampling:
        """None takes the folder's default. That is greedy, unless it or a filter says to sample."""
        given = {name: value for name, value in given.items() if value is not None}
        names = {each.name for each in fields(Sampling)}
        stated = {name: value for name, value in self.generation.items() if name in names}
        if not (self.generation.get("do_sample") or given.keys() & {"top_p", "top_k", "min_p"}):
            stated["temperature"] = 0.0
        return Sampling(**stated | given)

    @property
    def stops(self) -> list[str]:
        stated = self.generation.get("stop_strings") or []
        return [stated] if isinstance(stated, str) else stated

    @property
    def ignored(self) -> list[str]:
        """The settings of its generation config that are not followed."""
        idle = _LACKING | _LACKING_NUMBERS
        return [
            name for name in idle if self.generation.get(name, idle[name]) not in (idle[name], [])
        ]


def locate(name: str) -> Path:
    """The folder of that name, or the files of that Hub id, which are fetched if need be."""
    if is_export(folder := Path(name).expanduser()):
        return folder
    if not (may_be_id(name) and (found := hub_file(name, CODE_FILE))):
        problem = (
            "is no exported folder" if folder.exists() else "does not exist, here or on the Hub"
        )
        raise InputError(f"{name} {problem}: give what `ship` or `export --format hf` wrote")
    from huggingface_hub import snapshot_download  # slow to import

    return Path(snapshot_download(name, revision=found.parent.name))


def open_model(folder: Path) -> Model:
    """It raises an UnsupportedModelError if the engine cannot run the folder."""
    config, generation = json_in(folder / "config.json"), json_in(folder / "generation_config.json")
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    is_quantized = (config.get("quantization_config") or {}).get(
        "weights"
    )  # floats are copied anyway
    engine, text = (
        open_engine(folder, bool(is_quantized) and 2 * size < free_memory()),
        Text(folder),
    )
    generation = {name: value for name, value in generation.items() if value is not None}
    stated = generation.get("eos_token_id", config.get("eos_token_id"))
    ends = [stated] if isinstance(stated, int) else stated or text.own_ends
    return Model(engine, text, ends, generation)


def why_not_served(name: str, error: UnsupportedModelError) -> InputError:
    return InputError(
        f"sparsecal's server cannot run this model, since {error}. Either its family has no fused "
        "step, or it must be exported again: sparsecal.export_hf(sparsecal.load_model(OLD), OLD, "
        f"NEW). Any export runs with: {other_server(name)}"
    )


def other_server(name: str) -> str:
    return f"transformers serve {shlex.quote(name)} --trust-remote-code"
