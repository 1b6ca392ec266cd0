"""transformers' quantizer interface, which is the one way into the loading of its own classes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from sparsecal._data.formats import one_line
from sparsecal._engine.rounding import allocate
from sparsecal._errors import InputError, name_some
from sparsecal._hf.auto import file_beside, find_file
from sparsecal._hf.loaded import make_sparse, plan_in, slot_of
from sparsecal._hf.placement import DTYPES
from sparsecal._hf.rounded import PackedEmbedding, PackedLinear, row_names
from sparsecal._hf.rounding import release, replace_layer, state_size
from sparsecal._masking.mask import Mask
from sparsecal._model.sites import find_sites
from sparsecal._model.transformers import WEIGHTS_FILE_KEY, forget_lost_ties
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.manifest import (
    MANIFEST,
    METHOD,
    check_folder_version,
    check_version,
    checksum,
    read_manifest,
)
from sparsecal._run.plan import Plan


class StoredOptions(QuantizationConfigMixin):
    """A config's `quantization_config`, while its model loads."""

    def __init__(self, **options: Any) -> None:
        vars(self).update(options)


class Loader(HfQuantizer):
    """Prepares a model before its weights load, and finishes it afterwards.

    It then leaves the model. transformers refuses to cast or train one that has a quantizer, and
    would ignore the `state_dict` that Trainer gives to `save_pretrained`.
    """

    requires_calibration = True  # so it only loads, and never quantises

    @classmethod
    def register(cls, method: str) -> None:
        register_quantization_config(method)(StoredOptions)
        register_quantizer(method)(cls)

    @property
    def options(self) -> dict[str, Any]:
        return vars(self.quantization_config)

    def prepare(self, model: Any, files: list[Path]) -> None:
        """The model is on the meta device, and `files` hold its weights."""
        raise NotImplementedError

    def finish(self, model: Any) -> None:
        raise NotImplementedError

    def update_attn_implementation(self, config: Any) -> Any:
        """The first call that gets the config. It drops the keys that keep other loaders out."""
        for key in ("auto_map", "model_type", WEIGHTS_FILE_KEY):
            vars(config).pop(key, None)
        return config

    update_tp_plan = update_attn_implementation  # the hook that transformers 5.17 calls instead

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        self.prepare(model, [Path(file) for file in checkpoint_files or ()])

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self.remove_quantization_config(model)
        self.finish(model)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False


# Teaches transformers to load an exported folder. Importing this module is what registers it.
# transformers builds its own model class. Before the weights load, the model gets the modules that
# they go into. Afterwards `make_sparse` finishes it, as it does a model that is loaded from a run.

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


class SparsecalConfig(PreTrainedConfig):
    """What a folder's `auto_map` names. It hands back a config of the model's own class."""

    model_type = METHOD  # as version 1 has it

    @classmethod
    def from_pretrained(cls, name: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        hub_options = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
        stored, kwargs = cls.get_config_dict(name, **kwargs)
        if stored.get("model_type") == METHOD:  # version 1, whose plan is in a file of its own
            # Fetched now, since later steps of loading are not given the user's Hub token.
            find_file(name, MANIFEST, **hub_options)
        return cls.from_dict(stored, **kwargs | {"name_or_path": name})

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        options, name = config_dict.get("quantization_config") or {}, kwargs.get("name_or_path")
        if options.get("quant_method") != METHOD:
            raise InputError(f"{name} is damaged: it has no config.json with sparsecal's options")
        check_version(options.get("version"), name)
        kwargs.pop("quantization_config", None)  # a None would take the place of the stored one
        plain = {
            key: config_dict[key]
            for key in config_dict
            if key not in ("auto_map", WEIGHTS_FILE_KEY)
        }
        plain["model_type"] = options.get("family", plain["model_type"])
        return type(AutoConfig.for_model(plain["model_type"])).from_dict(plain, **kwargs)


class Quantizer(Loader):
    _plan: Plan | None = None  # of version 1, which holds no masks among its tensors

    def update_device_map(self, device_map: Any) -> Any:
        return {"": "cpu"} if self.options["weights"] and device_map == "auto" else device_map

    def prepare(self, model: Any, files: list[Path]) -> None:
        options, name = self.options, model.name_or_path
        check_version(options.get("version"), name)
        if options["version"] == 1:
            manifest = read_manifest(file_beside(files[0], MANIFEST, name))
            self._plan = manifest.plan
            options |= vars(manifest) | {"masks": [], "biased": [], "guard": None}
        sealed = options.get("checksums")  # only an export has them, and reading every file is slow
        if sealed is not None and sealed != {file.name: checksum(file) for file in files}:
            raise InputError(f"{name} is damaged: its weights are not those exported")
        if is_whole := model.config.architectures == [type(model).__name__]:
            options |= _without_removed_blocks(options, model)
        fits = _stored_masks(files) == len(options["masks"])
        if not is_whole:
            options |= _for_text_model(options, model)
        try:
            self._add_modules(model)
            fits &= not is_whole or options.get("values") in (None, state_size(model))
        except (AttributeError, KeyError):  # it has no module of that name
            fits = False
        if not fits:
            raise InputError(
                f"{name} does not fit this {type(model).__name__}: its config.json has been "
                "changed, or it was saved from another model than the one that was loaded"
            )
        forget_lost_ties(model)

    def _add_modules(self, model: Any) -> None:
        options = self.options
        for name, weights in options["packed"].items():
            old, new = model.get_submodule(name), replace_layer(model, name, weights)
            if isinstance(new, PackedLinear):
                # Some models initialise their layers' weights by name, even while they load.
                vars(new)["weight"] = old.weight.detach().to("meta")
        for name, head in options["tied"].items():
            embedding = PackedEmbedding(model.get_submodule(head), model.get_submodule(name))
            vars(embedding)["weight"] = model.get_submodule(head).weight
            model.set_submodule(name, embedding, strict=True)
        sites = {(site.module, slot_of(site)): site for site in find_sites(model)}
        for path in options["masks"]:
            name, _, slot = path.rpartition(".")
            site = sites[model.get_submodule(name), slot]
            shape = len(site.layers), site.layers[0].out_features
            bias = np.zeros(shape, np.float32) if path in options["biased"] else None
            site.module.add_module(slot, Mask([(None, None, None)] * shape[0], bias).to("meta"))
        if options["guard"]:
            guard = model.get_parameter(options["guard"])
            guard.data = guard.data.unsqueeze(-1)

    def finish(self, model: Any) -> None:
        if self.options["guard"]:
            guard = model.get_parameter(self.options["guard"])
            guard.data = guard.data.squeeze(-1)
        for module in model.modules():
            if isinstance(module, PackedLinear | PackedEmbedding):
                del module.weight
            for name in row_names(module):
                if (mapped := getattr(module, name)).is_cpu:  # into huge pages
                    setattr(module, name, allocate(mapped.shape, torch.uint8).copy_(mapped))
                    release(mapped)
        make_sparse(model, self._plan or plan_in(model, self.options))


def _stored_masks(files: list[Path]) -> int:
    count = 0
    for path in files:
        with safe_open(path, "pt") as file:
            count += sum(key.endswith("_mask.thresholds") for key in file.keys())  # noqa: SIM118
    return count


def _without_removed_blocks(options: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """A model that was made shallower and saved still lists the layers that it had."""
    names = {name for name, _ in model.named_modules()}
    return {
        "masks": [path for path in options["masks"] if path.rpartition(".")[0] in names],
        "packed": {name: each for name, each in options["packed"].items() if name in names},
    }


def _for_text_model(options: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The names in a multimodal model, for the class that loads only its language model."""
    names = [*options["masks"], *options["packed"]]
    if any("language_model" in name for name, _ in model.named_modules()) or not any(
        "language_model." in name for name in names
    ):
        return {}

    def own(name: str) -> str:
        return name.replace("language_model.", "", 1)

    def is_text(name: str) -> bool:
        return "language_model." in name or name.startswith("lm_head")

    return {
        "masks": [own(name) for name in options["masks"] if is_text(name)],
        "biased": [own(name) for name in options["biased"]],
        "packed": {own(name): each for name, each in options["packed"].items() if is_text(name)},
        "tied": {own(name): own(head) for name, head in options["tied"].items()},
        "guard": options["guard"] and own(options["guard"]),
    }


AutoConfig.register(METHOD, SparsecalConfig)
Quantizer.register(METHOD)


def open_export(source: PathLike, dtype: str = "auto", kind: Any = None) -> Any:
    """On the CPU. `kind` is another class to load it with."""
    import transformers  # late, since it is slow to import

    pass

    source = as_path(source) if str(source).startswith("~") else source  # else maybe a Hub id
    check_folder_version(source)
    try:
        config = SparsecalConfig.from_pretrained(source)
        kind = kind or getattr(transformers, config.architectures[0])
        model, loading = kind.from_pretrained(
            source, config=config, dtype=DTYPES.get(dtype, "auto"), output_loading_info=True
        )
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the Hub client, safetensors and transformers each have their own
        is_lacking = Path(source).is_dir() and not any(Path(source).glob("*.safetensors"))
        causes = (SafetensorError, json.JSONDecodeError)
        is_unreadable = isinstance(error, causes) or isinstance(error.__context__, causes)
        verdict = "is damaged" if is_lacking or is_unreadable else "cannot be loaded"
        raise InputError(f"{source} {verdict}: {one_line(error)}") from error
    if missing := loading["missing_keys"]:
        raise InputError(f"{source} does not fit its config: it lacks {name_some(sorted(missing))}")
    return model
