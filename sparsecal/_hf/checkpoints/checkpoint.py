"""Opens a checkpoint in the form in which it was published, and loads its text model.

The checkpoint may be a plain model, a PEFT adapter, a multimodal model, or a model that another
library has quantized.
"""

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
from sparsecal._model.transformers_facts import context_length, drop_broken_ties
from sparsecal._run.files import as_path
from sparsecal._utils import IGNORED_LABEL, name_some, one_line, require

# The number of tokens in one sample, unless the user or the model's context says otherwise.
DEFAULT_SEQ_LEN = 512
# The package that each quantization method needs, so that a missing one is reported with its cure.
_PACKAGES = {"compressed-tensors": "compressed_tensors", "bitsandbytes": "bitsandbytes"}
_GGUF_MESSAGE = (
    "{} is in GGUF, llama.cpp's format, which sparsecal does not read: give the Hub id or folder"
    " of the transformers checkpoint that it was converted from"
)


class Checkpoint:
    """A checkpoint's config and tokenizer. The weights are slow to read, so only `load` reads them.

    Attributes:
        name: The Hub id, or the absolute path of the folder.
        is_adapter: Whether the checkpoint is a PEFT adapter, which `load` merges into its base.
        config: The config of the model that `load` returns.
        notes: What the last `load` did to the weights, in words for the user.
    """

    def __init__(
        self, name: str, trust_remote_code: bool = False, revision: str | None = None
    ) -> None:
        """Read the config and the tokenizer.

        Args:
            name: A Hub id or a folder.
            trust_remote_code: Whether transformers may run code that comes with the checkpoint.
            revision: A branch, tag or commit on the Hub.

        Raises:
            InputError: If the checkpoint cannot be read, or has no text model or no tokenizer.
        """
        self.name, self._trust, self.revision = _resolve(name), trust_remote_code, revision
        if revision and Path(self.name).is_dir():
            raise InputError(f"{name} is a folder, and only a model on the Hub has revisions")
        self._missing_weights: list[str] = []
        base = _adapter_base(self.name, revision)
        self.is_adapter = base is not None
        # The base is the checkpoint that holds the full weights. Only an adapter has another one.
        self._base = self.name if base is None else _resolve(base)
        self.notes: list[str] = []
        config = self._fetch(transformers.AutoConfig, self._base)
        # An omni model's "thinker" reads and writes text. The other parts only make speech.
        if (thinker := getattr(config, "thinker_config", None)) is not None:
            thinker.dtype = thinker.dtype or config.dtype
            if quantization := getattr(config, "quantization_config", None):
                thinker.quantization_config = quantization
            config = thinker
        self._full_config, self._class = config, text_class(config)
        if self._class is None:
            raise InputError(
                f"{self.name} is not a text model: call sparsecal.calibrate with its inputs"
            )
        self.config: Any = config.get_text_config() if self._needs_images else config
        self.tokenizer: Any = self._find_tokenizer()

    def _revision_of(self, name: str) -> dict[str, str]:
        """Return the Hub's option for the revision, which does not apply to an adapter's base."""
        return {"revision": self.revision} if self.revision and name == self.name else {}

    def _fetch(self, loader: Any, name: str, **options: Any) -> Any:
        """Call `loader.from_pretrained`, and turn any failure into an `InputError`."""
        options |= self._revision_of(name)
        try:
            return loader.from_pretrained(name, trust_remote_code=self._trust, **options)
        except Exception as error:  # The Hub client, JSON and safetensors raise unrelated types.
            if loader is transformers.AutoConfig and "gguf" in Path(name).name.lower():
                raise InputError(_GGUF_MESSAGE.format(name)) from error
            problem = one_line(error)
            if "trust_remote_code" in str(error):
                problem = "it runs its own code, which needs --trust-remote-code"
            subject = name if name == self.name else f"{name}, the base of the adapter {self.name}"
            revision = f" at revision {self.revision}" if "revision" in options else ""
            raise InputError(f"cannot load {subject}{revision}: {problem}") from error

    @property
    def _needs_images(self) -> bool:
        """Say whether, as in BLIP-2, only the model's `language_model` runs on text alone."""
        return getattr(self._class, "main_input_name", "input_ids") != "input_ids"

    def _find_tokenizer(self) -> Any:
        """Load an adapter's own tokenizer or else the base's, and find a chat template for it."""
        names = list(dict.fromkeys((self.name, self._base)))
        adapter_has_tokenizer = self.is_adapter and optional_file(
            self.name, "tokenizer_config.json", revision=self.revision
        )
        tokenizer = load_tokenizer(self._fetch, self.name if adapter_has_tokenizer else self._base)
        # Where it finds no files, transformers makes up a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{self.name} has no tokenizer: save one beside the model")
        # Multimodal checkpoints keep the template with their processor, in one of three files.
        for name in names if self.is_adapter or self._full_config.sub_configs else ():
            if not getattr(tokenizer, "chat_template", None):
                with suppress(OSError, ValueError, KeyError):
                    read_processor = transformers.ProcessorMixin.get_processor_dict
                    stored, options = read_processor(name, **self._revision_of(name))
                    tokenizer.chat_template = (options | stored).get("chat_template") or None
        return tokenizer

    @property
    def vocabulary(self) -> int:
        """Return how many token ids the model accepts. An adapter may have added some."""
        size = getattr(self.config.get_text_config(), "vocab_size", None) or len(self.tokenizer)
        return max(size, len(self.tokenizer)) if self.is_adapter else size

    @property
    def stored_dtype(self) -> Any:
        """Return the name in `DTYPES` of the dtype that the weights are stored in, or "auto".

        Loading with this name keeps that dtype even on a slow CPU, where "auto" would upcast it.
        """
        stored = self._full_config.dtype
        return next((name for name, dtype in DTYPES.items() if dtype == stored), "auto")

    def seq_len(self, wanted: int | None) -> int:
        """Choose the number of tokens in one sample.

        Args:
            wanted: The length that the user asked for, or None.

        Returns:
            That length. The default is `DEFAULT_SEQ_LEN`, or the model's context if that is less.

        Raises:
            InputError: If the wanted length is longer than the model's context.
        """
        limit = context_length(self.config)
        # RoBERTa's positions start at 2, so it takes two tokens fewer than it has positions.
        if limit - 2 == self.tokenizer.model_max_length:
            limit -= 2
        if wanted is not None and wanted > limit:
            raise InputError(f"--seq-len {wanted} is longer than {self.name} allows ({limit})")
        return wanted or min(DEFAULT_SEQ_LEN, limit)

    def load(self, placement: Placement) -> Any:
        """Load the text model.

        Args:
            placement: The dtype and the device to load the weights in.

        Returns:
            The model, with any adapter merged. Weights that another library has quantized are
            dequantized where that is possible and useful. `notes` says what was done.
        """
        self.notes = []
        config, method = copy.deepcopy(self._full_config), self._quantization_method
        if method in _PACKAGES:
            require(_PACKAGES[method], "quantized")
        if method == "compressed-tensors":
            # The first forward call would dequantize the weights anyway, with our hooks attached.
            config.quantization_config["dequantize"] = True
            self.notes.append("unpacked from compressed-tensors")
        options: dict[str, Any] = {"dtype": self._dtype(placement), "output_loading_info": True}
        if method or config.model_type.endswith("_thinker"):
            options["config"] = config
        if placement.device == "auto":
            options |= placement.offloading()
        elif method not in (None, "compressed-tensors"):
            # Another library's quantized weights cannot be moved once they are loaded.
            options["device_map"] = {"": placement.first_device}
        model, loading_info = self._fetch(self._class, self._base, **options)
        self._missing_weights = missing = sorted(loading_info["missing_keys"])
        if missing:
            warn(f"{self.name} lacks weights, which are now random: {name_some(missing)}")
        if method == "bitsandbytes":
            model = self._dequantize_bitsandbytes(model, placement)
        if self.is_adapter:
            model = _merge_adapter(model, self.name, self.revision)
            self.notes.append(f"merged into {self._base}")
        if self._needs_images:
            model = model.language_model
        # A run records this name, so it must be the adapter's and not the base's.
        model.name_or_path = self.name
        return model if "device_map" in options else model.to(placement.first_device)

    def require_all_weights(self) -> None:
        """Refuse to go on with a model in which `load` has left some weights random.

        Raises:
            InputError: If the checkpoint lacks any of the model's weights.
        """
        if self._missing_weights:
            raise InputError(
                f"{self.name} lacks weights, so the model would have random ones in their place: "
                f"{name_some(self._missing_weights)}. Get the whole checkpoint"
            )

    @property
    def _quantization_method(self) -> str | None:
        options = getattr(self._full_config, "quantization_config", None)
        if not isinstance(options, dict):
            return None
        is_bitsandbytes = options.get("load_in_4bit") or options.get("load_in_8bit")
        return "bitsandbytes" if is_bitsandbytes else options.get("quant_method")

    def _dequantize_bitsandbytes(self, model: Any, placement: Placement) -> Any:
        """Dequantize the model for an adapter's sake, or on a CPU that has the memory.

        Merging into quantized weights would quantize the adapter. On a CPU, floats are faster.
        """
        on_cpu = placement.first_device.type == "cpu"
        if self.is_adapter or (on_cpu and placement.fits(self._parameter_count, model.dtype)):
            self.notes.append("unpacked from bitsandbytes")
            return model.dequantize(model.dtype)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # That kernel has no backward, and allocating by sensitivity needs gradients.
                module.support_avx512bf16_for_cpu = False
        return model

    def _dtype(self, placement: Placement) -> torch.dtype | str:
        """Choose the dtype. "auto" upcasts to fp32 on a CPU that is slow at the stored dtype."""
        if placement.dtype != "auto":
            return DTYPES[placement.dtype]
        is_slow = placement.first_device.type == "cpu" and is_emulated(self._full_config.dtype)
        upcasts = is_slow and placement.fits(self._parameter_count, torch.float32)
        return torch.float32 if upcasts else "auto"

    @cached_property
    def _parameter_count(self) -> int:
        config = copy.deepcopy(self._full_config)
        with torch.device("meta"):
            if hasattr(self._class, "from_config"):
                skeleton = self._class.from_config(config, trust_remote_code=self._trust)
            else:
                skeleton = self._class(config)
        return sum(parameter.numel() for parameter in skeleton.parameters())

    def batches(self, windows: Windows, size: int) -> list[dict[str, Any]]:
        """Cut windows of tokens into batches for the model.

        Args:
            windows: The token ids [windows, seq_len], and their labels if there are any.
            size: The number of windows in one batch.

        Returns:
            The model's keyword arguments for each batch. Each tensor is [size, longest window],
            padded on the right. The last batch may have fewer rows.

        Raises:
            InputError: If the model cannot take these ids or labels.
        """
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
            return list(map(self._arguments, ids))
        return list(map(self._arguments, ids, torch.from_numpy(windows.labels).split(size)))

    def _arguments(self, ids: Tensor, labels: Tensor | None = None) -> dict[str, Any]:
        """Return the model's keyword arguments for one batch of ids [windows, seq_len]."""
        length = int((ids != PADDING).sum(1).max())
        ids = ids[:, :length]
        is_token = ids != PADDING
        # Any id will do for padding, since the attention mask hides it.
        arguments: dict[str, Any] = {"input_ids": ids.where(is_token, 0)}
        if not is_token.all():
            arguments["attention_mask"] = is_token.long()
        if self.config.is_encoder_decoder:
            # The decoder is asked to repeat the encoder's text.
            return arguments | {"labels": ids.where(is_token, IGNORED_LABEL)}
        if labels is not None:
            arguments["labels"] = labels[:, :length].contiguous()
        if getattr(self.config.get_text_config(), "use_cache", False):
            arguments["use_cache"] = False
        return arguments


def _resolve(name: str) -> str:
    """Return a folder's absolute path. Any name that is not on disk is returned as a Hub id."""
    # Unlike `Path.exists`, `os.path.exists` never raises.
    if not name or not os.path.exists(as_path(name)):  # noqa: PTH110
        return name
    path = as_path(name).resolve()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                raise InputError(_GGUF_MESSAGE.format(name))
        raise InputError(f"{name} is a file: give the folder that holds the model's config.json")
    if not any(path.glob("*config.json")) and any(path.glob("*.gguf")):
        raise InputError(_GGUF_MESSAGE.format(name))
    return str(path)


def _adapter_base(name: str, revision: str | None) -> str | None:
    """Return the name of an adapter's base checkpoint, or None if `name` is not an adapter."""
    if not (path := optional_file(name, "adapter_config.json", revision=revision)):
        return None
    require("peft", "peft")
    if Path(name, "config.json").is_file() and any(Path(name).glob("model*.safetensors")):
        # The base is saved in the same folder as the adapter.
        return name
    try:
        base = json.loads(Path(path).read_text("utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError, RecursionError):
        base = None
    if not base or not isinstance(base, str):
        raise InputError(f"{path} must name the adapter's base in base_model_name_or_path")
    return base


def _merge_adapter(model: Any, name: str, revision: str | None) -> Any:
    """Return the base `model` with the adapter `name` merged into its weights."""
    peft = require("peft", "peft")
    try:
        if peft.PeftConfig.from_pretrained(name, revision=revision).is_prompt_learning:
            raise ValueError("it learns a prompt, and changes no weight")
        _fit_vocabulary(model, peft.load_peft_weights(name, device="cpu", revision=revision))
        with warnings.catch_warnings(action="ignore"):
            # PEFT only warns of missing keys, and would merge an adapter that does nothing.
            warnings.filterwarnings("error", "Found missing adapter keys")
            head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
            is_tied = head is not None and head.weight is embedding.weight
            tuned = peft.PeftModel.from_pretrained(model, name, revision=revision)
            return _merge_untied(tuned, head) if is_tied else tuned.merge_and_unload()
    except Exception as error:  # PEFT, the Hub client and safetensors raise unrelated types.
        raise InputError(f"cannot merge the adapter {name}: {one_line(error)}") from error


def _merge_untied(tuned: Any, head: Any) -> Any:
    """Merge with the head untied from the embedding, and tie the two again if they stay equal.

    An adapter on only one of the two would otherwise change both.
    """
    head.weight = copy.deepcopy(head.weight)
    model = tuned.merge_and_unload()
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    stays_tied = head.weight.equal(embedding.weight)
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = stays_tied
    if stays_tied:
        head.weight = embedding.weight
    else:
        drop_broken_ties(model)
    return model


def _fit_vocabulary(model: Any, adapter_weights: dict[str, Any]) -> None:
    """Resize the model's embedding to that of an adapter that was trained with added tokens."""
    embedding = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is embedding)
    for key, weight in adapter_weights.items():
        is_embedding = key.endswith((f"{path}.weight", f"{path}.base_layer.weight"))
        if is_embedding and len(weight) != embedding.num_embeddings:
            model.resize_token_embeddings(len(weight), mean_resizing=False)
