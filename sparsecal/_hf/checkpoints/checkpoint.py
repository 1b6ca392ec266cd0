"""Opens a checkpoint as it was published, and gives the model in it that runs on text."""

import copy
import json
import os
import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from sparsecal._data.windows import PADDING, Windows
from sparsecal._errors import InputError, warn
from sparsecal._hf.checkpoints.auto import load_tokenizer, text_class
from sparsecal._hf.checkpoints.placement import DTYPES, Placement, is_emulated
from sparsecal._hub import optional_file
from sparsecal._model.transformers_facts import context_of, forget_lost_ties
from sparsecal._run.files import as_path
from sparsecal._utils import IGNORED_LABEL, name_some, one_line, require

DEFAULT_SEQ_LEN = 512
_PACKAGES = {"compressed-tensors": "compressed_tensors", "bitsandbytes": "bitsandbytes"}
_GGUF = (
    "{} is in GGUF, llama.cpp's format, which sparsecal does not read: give the Hub id or folder"
    " of the transformers checkpoint that it was converted from"
)


class Checkpoint:
    """A model's config and tokenizer. The weights, which are slow, wait for `load`."""

    def __init__(
        self, name: str, trust_remote_code: bool = False, revision: str | None = None
    ) -> None:
        self.name, self._trust, self.revision = _located(name), trust_remote_code, revision
        if revision and Path(self.name).is_dir():
            raise InputError(f"{name} is a folder, and only a model on the Hub has revisions")
        self._missing: list[str] = []  # the weights that `load` did not find
        base = base_of(self.name, revision)
        self.is_adapter = base is not None
        self._weights = self.name if base is None else _located(base)
        self.notes: list[str] = []  # what `load` did to the weights, in words
        self._whole: Any = self._fetch(transformers.AutoConfig, self._weights)
        # An omni model's thinker takes text and writes text; the other parts make speech.
        if (thinker := getattr(self._whole, "thinker_config", None)) is not None:
            thinker.dtype = thinker.dtype or self._whole.dtype
            if quantization := getattr(self._whole, "quantization_config", None):
                thinker.quantization_config = quantization
            self._whole = thinker
        self._class = text_class(self._whole)
        if self._class is None:
            raise InputError(
                f"{self.name} is no text model: call sparsecal.calibrate with its inputs"
            )
        self.config: Any = self._whole.get_text_config() if self._needs_images else self._whole
        self.tokenizer: Any = self._find_tokenizer()

    def _revision_of(self, name: str) -> dict[str, str]:
        """Return the Hub's option for the revision, which does not apply to an adapter's base."""
        return {"revision": self.revision} if self.revision and name == self.name else {}

    def _fetch(self, source: Any, name: str, **options: Any) -> Any:
        options |= self._revision_of(name)
        try:
            return source.from_pretrained(name, trust_remote_code=self._trust, **options)
        except Exception as error:  # the Hub client, JSON, safetensors: each has its own
            if source is transformers.AutoConfig and "gguf" in Path(name).name.lower():
                raise InputError(_GGUF.format(name)) from error
            if "trust_remote_code" in str(error):
                problem = "it runs its own code, which needs --trust-remote-code"
            else:
                problem = one_line(error)
            what = name if name == self.name else f"{name}, the base of the adapter {self.name}"
            revision = f" at revision {self.revision}" if "revision" in options else ""
            raise InputError(f"cannot load {what}{revision}: {problem}") from error

    @property
    def _needs_images(self) -> bool:
        """Whether, as in BLIP-2, only the model's `language_model` runs on text alone."""
        return getattr(self._class, "main_input_name", "input_ids") != "input_ids"

    def _find_tokenizer(self) -> Any:
        """An adapter's own, or else its base's, with a chat template from wherever there is one."""
        names = list(dict.fromkeys((self.name, self._weights)))
        has_own = self.is_adapter and optional_file(
            self.name, "tokenizer_config.json", revision=self.revision
        )
        tokenizer = load_tokenizer(self._fetch, self.name if has_own else self._weights)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # made up from no files
            raise InputError(f"{self.name} has no tokenizer: save one beside the model")
        # Multimodal checkpoints keep the template with their processor, in one of three files.
        for name in names if self.is_adapter or self._whole.sub_configs else ():
            if not getattr(tokenizer, "chat_template", None):
                with suppress(OSError, ValueError, KeyError):
                    stored, options = transformers.ProcessorMixin.get_processor_dict(
                        name, **self._revision_of(name)
                    )
                    tokenizer.chat_template = (options | stored).get("chat_template") or None
        return tokenizer

    @property
    def vocabulary(self) -> int:
        """How many token ids the model takes."""
        size = getattr(self.config.get_text_config(), "vocab_size", None) or len(self.tokenizer)
        return max(size, len(self.tokenizer)) if self.is_adapter else size

    @property
    def own_dtype(self) -> Any:
        """The dtype that it is stored in. Unlike "auto", a CPU that is slow at it keeps it too."""
        return next((name for name, dtype in DTYPES.items() if dtype == self._whole.dtype), "auto")

    def seq_len(self, wanted: int | None) -> int:
        """The length asked for if the model allows it; by default 512, or all that it allows."""
        limit = context_of(self.config)
        if limit - 2 == self.tokenizer.model_max_length:  # RoBERTa's positions start at 2
            limit -= 2
        if wanted is not None and wanted > limit:
            raise InputError(f"--seq-len {wanted} is longer than {self.name} allows ({limit})")
        return wanted or min(DEFAULT_SEQ_LEN, limit)

    def load(self, placement: Placement) -> Any:
        """The model, with an adapter merged and with plain weights where they can be unpacked."""
        self.notes = []
        config, method = copy.deepcopy(self._whole), self._quantization
        if method in _PACKAGES:
            require(_PACKAGES[method], "quantized")
        if method == "compressed-tensors":
            # The first forward pass would unpack them anyway, under our hooks.
            config.quantization_config["dequantize"] = True
            self.notes.append("unpacked from compressed-tensors")
        dtype = self._dtype(placement)
        options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
        if method or self._whole.model_type.endswith("_thinker"):
            options["config"] = config
        if placement.device == "auto":
            options |= placement.offloading()
        elif method not in (None, "compressed-tensors"):  # packed weights cannot be moved later
            options["device_map"] = {"": placement.first_device}
        model, loading = self._fetch(self._class, self._weights, **options)
        self._missing = sorted(loading["missing_keys"])
        if self._missing:
            warn(f"{self.name} lacks weights, which are now random: {name_some(self._missing)}")
        if method == "bitsandbytes":
            model = self._unpack_bitsandbytes(model, placement)
        if self.is_adapter:
            model = merge(model, self.name, self.revision)
            self.notes.append(f"merged into {self._weights}")
        if self._needs_images:
            model = model.language_model
        model.name_or_path = self.name  # which a run records
        return model if "device_map" in options else model.to(placement.first_device)

    def require_all_weights(self) -> None:
        """Refuse, after `load`, to hand on a model of which some weights are random."""
        if self._missing:
            raise InputError(
                f"{self.name} lacks weights, so the model would have random ones in their place: "
                f"{name_some(self._missing)}. Get the whole checkpoint"
            )

    @property
    def _quantization(self) -> str | None:
        stated = getattr(self._whole, "quantization_config", None)
        if not isinstance(stated, dict):
            return None
        is_bitsandbytes = stated.get("load_in_4bit") or stated.get("load_in_8bit")
        return "bitsandbytes" if is_bitsandbytes else stated.get("quant_method")

    def _unpack_bitsandbytes(self, model: Any, placement: Placement) -> Any:
        """On a CPU, plain weights are faster. A merge into packed ones would round the adapter."""
        on_cpu = placement.first_device.type == "cpu"
        if self.is_adapter or (on_cpu and placement.fits(self._parameter_count, model.dtype)):
            self.notes.append("unpacked from bitsandbytes")
            return model.dequantize(model.dtype)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False  # that kernel passes no gradient
        return model

    def _dtype(self, placement: Placement) -> torch.dtype | str:
        if placement.dtype != "auto":
            return DTYPES[placement.dtype]
        own, on_cpu = self._whole.dtype, placement.first_device.type == "cpu"
        is_slow = on_cpu and is_emulated(own)
        widen = is_slow and placement.fits(self._parameter_count, torch.float32)
        return torch.float32 if widen else "auto"

    @cached_property
    def _parameter_count(self) -> int:
        config = copy.deepcopy(self._whole)
        with torch.device("meta"):
            if hasattr(self._class, "from_config"):
                skeleton = self._class.from_config(config, trust_remote_code=self._trust)
            else:
                skeleton = self._class(config)
        return sum(parameter.numel() for parameter in skeleton.parameters())

    def batches(self, windows: Windows, size: int) -> list[dict[str, Any]]:
        """The model's keyword arguments for each `size` windows, padded on the right."""
        if windows.labels is not None and self.config.is_encoder_decoder:
            raise InputError("--assistant-only needs a decoder-only model")
        if (highest := windows.ids.max()) >= self.vocabulary:
            raise InputError(
                f"the tokenizer of {self.name} gives the id {highest}, but the model has only"
                f" {self.vocabulary:,} tokens"
            )
        size = min(size, len(windows))
        ids = torch.from_numpy(windows.ids).split(size)
        if windows.labels is None:
            return [self._arguments(each, None) for each in ids]
        return list(map(self._arguments, ids, torch.from_numpy(windows.labels).split(size)))

    def _arguments(self, ids: Tensor, labels: Tensor | None) -> dict[str, Any]:
        width = int((ids != PADDING).sum(1).max())
        ids = ids[:, :width]
        is_real = ids != PADDING
        # Any token will do for padding, since the mask hides it.
        arguments: dict[str, Any] = {"input_ids": ids.where(is_real, 0)}
        if not is_real.all():
            arguments["attention_mask"] = is_real.long()
        if self.config.is_encoder_decoder:  # the decoder is taught to repeat the encoder's text
            return arguments | {"labels": ids.where(is_real, IGNORED_LABEL)}
        if labels is not None:
            arguments["labels"] = labels[:, :width].contiguous()
        if getattr(self.config.get_text_config(), "use_cache", False):
            arguments["use_cache"] = False
        return arguments


def _located(name: str) -> str:
    """A folder's absolute path, or else the name as a Hub id."""
    if not name or not os.path.exists(as_path(name)):  # noqa: PTH110 (it never raises)
        return name
    path = as_path(name).resolve()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                raise InputError(_GGUF.format(name))
        raise InputError(f"{name} is a file: give the folder that holds the model's config.json")
    if not any(path.glob("*config.json")) and any(path.glob("*.gguf")):
        raise InputError(_GGUF.format(name))
    return str(path)


def base_of(name: str, revision: str | None) -> str | None:
    """The checkpoint that the adapter goes on, or None if this is no adapter."""
    if not (path := optional_file(name, "adapter_config.json", revision=revision)):
        return None
    require("peft", "peft")
    if Path(name, "config.json").is_file() and any(Path(name).glob("model*.safetensors")):
        return name  # the base lies in the same folder
    try:
        base = json.loads(Path(path).read_text("utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError, RecursionError):
        base = None
    if not base or not isinstance(base, str):
        raise InputError(f"{path} must name the adapter's base in base_model_name_or_path")
    return base


def merge(model: Any, name: str, revision: str | None) -> Any:
    """The base `model` with the adapter added into its weights."""
    peft = require("peft", "peft")
    try:
        if peft.PeftConfig.from_pretrained(name, revision=revision).is_prompt_learning:
            raise ValueError("it learns a prompt, and changes no weight")
        _fit_vocabulary(model, peft.load_peft_weights(name, device="cpu", revision=revision))
        with warnings.catch_warnings(action="ignore"):
            # PEFT only warns of this, and would merge an adapter that does nothing.
            warnings.filterwarnings("error", "Found missing adapter keys")
            head, table = model.get_output_embeddings(), model.get_input_embeddings()
            is_tied = head is not None and head.weight is table.weight
            tuned = peft.PeftModel.from_pretrained(model, name, revision=revision)
            return _merge_apart(tuned, head) if is_tied else tuned.merge_and_unload()
    except Exception as error:  # PEFT, the Hub client, safetensors: each has its own
        raise InputError(f"cannot merge the adapter {name}: {one_line(error)}") from error


def _merge_apart(tuned: Any, head: Any) -> Any:
    """Merge so that an adapter on a tied head or embedding changes only the one that it is on."""
    head.weight = copy.deepcopy(head.weight)
    model = tuned.merge_and_unload()
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    is_same = head.weight.equal(table.weight)
    if is_same:
        head.weight = table.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_same
    if not is_same:
        forget_lost_ties(model)
    return model


def _fit_vocabulary(model: Any, weights: dict[str, Any]) -> None:
    """An adapter that was trained with added tokens brings a larger embedding."""
    table = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is table)
    for key, weight in weights.items():
        is_table = key.endswith((f"{path}.weight", f"{path}.base_layer.weight"))
        if is_table and len(weight) != table.num_embeddings:
            model.resize_token_embeddings(len(weight), mean_resizing=False)
