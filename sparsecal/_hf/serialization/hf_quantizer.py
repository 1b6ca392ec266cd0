"""Teaches transformers to load an exported folder. Importing this module is what registers it.

transformers builds its own model class, and its quantizer interface is the one way into that.
Before the weights load, the model gets the modules that they go into. Afterwards `make_sparse`
finishes it, as it does a model that is loaded from a run.
"""

import json
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from sparsecal._engine.folder import header_of
from sparsecal._errors import InputError
from sparsecal._hf.checkpoints.placement import DTYPES
from sparsecal._hf.quantization.packed_layers import PackedEmbedding, PackedLinear, row_names
from sparsecal._hf.quantization.packing import allocate
from sparsecal._hf.quantization.quantize_model import replace_layer, state_size
from sparsecal._hf.quantization.weight_memory import release
from sparsecal._hf.serialization.sparse_model import make_sparse, plan_in, slot_of
from sparsecal._masking.cast_proof import CastProof
from sparsecal._masking.mask import Mask
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.transformers_facts import WEIGHTS_FILE_KEY, forget_lost_ties
from sparsecal._run.export_manifest import (
    METHOD,
    check_folder_version,
    check_version,
    checksum,
)
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.plan import Plan
from sparsecal._utils import name_some, one_line
from sparsecal.hf import (
    has_int16_scales,
    model_type_of,
    prefetch_version_1_plan,
    stored_guard_shape,
    upgrade_export_options,
)


class StoredOptions(QuantizationConfigMixin):
    """A config's `quantization_config`, while its model loads."""

    def __init__(self, **options: Any) -> None:
        vars(self).update(options)


_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


class SparsecalConfig(PreTrainedConfig):
    """What a folder's `auto_map` names. It hands back a config of the model's own class."""

    model_type = METHOD  # as version 1 has it

    @classmethod
    def from_pretrained(cls, name: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        hub_options = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
        stored, kwargs = cls.get_config_dict(name, **kwargs)
        prefetch_version_1_plan(stored, str(name), **hub_options)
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
        plain["model_type"] = model_type_of(config_dict)
        return type(AutoConfig.for_model(plain["model_type"])).from_dict(plain, **kwargs)


class Quantizer(HfQuantizer):
    """Prepares a model before its weights load, and finishes it afterwards.

    It then leaves the model. transformers refuses to cast or train one that has a quantizer, and
    would ignore the `state_dict` that Trainer gives to `save_pretrained`.
    """

    requires_calibration = True  # so it only loads, and never quantises
    is_trainable = False

    @property
    def options(self) -> dict[str, Any]:
        return vars(self.quantization_config)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def update_attn_implementation(self, config: Any) -> Any:
        """The first call that gets the config. It drops the keys that keep other loaders out."""
        for key in ("auto_map", "model_type", WEIGHTS_FILE_KEY):
            vars(config).pop(key, None)
        return config

    update_tp_plan = update_attn_implementation  # the hook that transformers 5.17 calls instead

    def update_device_map(self, device_map: Any) -> Any:
        return {"": "cpu"} if self.options["weights"] and device_map == "auto" else device_map

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        """The model is on the meta device."""
        options, name = self.options, model.name_or_path
        files = [Path(file) for file in checkpoint_files or ()]
        check_version(options.get("version"), name)
        if files and (snapshot := files[0].parent).parent.name == "snapshots":
            model.config._commit_hash = snapshot.name  # a saved copy takes its tokenizer from there
        if files:
            upgrade_export_options(options, files[0], name)
        sealed = options.get("checksums")  # only an export has them, and reading every file is slow
        if sealed is not None and sealed != {file.name: checksum(file) for file in files}:
            raise InputError(f"{name} is damaged: its weights are not those exported")
        shapes = {
            tensor: tuple(each["shape"]) for f in files for tensor, each in header_of(f)[0].items()
        }
        is_whole = model.config.architectures == [type(model).__name__]
        listed, own = options["masks"], _for_class(options, model)
        stored_masks = sum(tensor.endswith("_mask.thresholds") for tensor in shapes)
        # A model that was made shallower and saved still lists the layers that it had.
        fits = stored_masks == len(own["masks"] if is_whole else listed)
        fits &= bool(own["masks"] or options.get("plan"))
        options |= own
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
        if options["guard"]:
            guard = model.get_parameter(options["guard"])
            self._guard_shape = guard.shape
            stored_shape = stored_guard_shape(guard.shape, options["version"])
            # The class's own `save_pretrained` writes no guard.
            if stored_shape in shapes.values():
                guard.data = guard.new_empty(stored_shape)
        forget_lost_ties(model)

    def _add_modules(self, model: Any) -> None:
        options = self.options
        for name, head in options["tied"].items():
            # A base model has no head, but its embedding reads the head's rows.
            if head not in dict(model.named_modules()):
                vocabulary, width = model.get_submodule(name).weight.shape
                model.add_module(head, nn.Linear(width, vocabulary, bias=False, device="meta"))
        for name, weights in options["packed"].items():
            old = model.get_submodule(name)
            new = replace_layer(model, name, weights, options["second_rows"].get(name, ()))
            if isinstance(new, PackedLinear | PackedEmbedding):
                # Some models initialise their layers' weights by name, even while they load.
                vars(new)["weight"] = old.weight.detach().to("meta")
        for name, head in options["tied"].items():
            embedding = PackedEmbedding(model.get_submodule(head), model.get_submodule(name))
            vars(embedding)["weight"] = model.get_submodule(head).weight
            model.set_submodule(name, embedding, strict=True)
        hook_points = {
            (hook_point.module, slot_of(hook_point)): hook_point
            for hook_point in find_hook_points(model)
        }
        for path in options["masks"]:
            name, _, slot = path.rpartition(".")
            hook_point = hook_points[model.get_submodule(name), slot]
            shape = len(hook_point.layers), hook_point.layers[0].out_features
            bias = np.zeros(shape, np.float32) if path in options["biased"] else None
            hook_point.module.add_module(slot, Mask([(None, None, None)] * shape[0], bias))
        for module in model.modules():
            if isinstance(module, CastProof):
                module.show_as_buffers()
                for key, bits in module.to("meta").named_buffers(recurse=False):
                    if has_int16_scales(options["version"]) and key.endswith("scales"):
                        module._buffers[key] = bits.view(torch.int16)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self.remove_quantization_config(model)
        if self.options["guard"]:
            _bring_into_memory(model.get_submodule(self.options["guard"].rpartition(".")[0]))
            guard, shape = model.get_parameter(self.options["guard"]), self._guard_shape
            guard.data = guard.data.flatten()[: shape.numel()].view(shape)
        for module in model.modules():
            if isinstance(module, PackedLinear | PackedEmbedding):
                del module.weight
            if isinstance(module, CastProof):
                _bring_into_memory(module)
                module.take_from_buffers()
            for name in row_names(module):
                if (mapped := getattr(module, name)).is_cpu:  # into huge pages
                    setattr(module, name, allocate(mapped.shape, torch.uint8).copy_(mapped))
                    release(mapped)
        plan = self.options.get("plan")
        make_sparse(model, Plan.from_dict(plan) if plan else plan_in(model, self.options))
        return model


def _bring_into_memory(module: nn.Module) -> None:
    """End the offloading of a module, whose tensors accelerate would read anew at each call."""
    if not getattr(getattr(module, "_hf_hook", None), "offload", False):
        return
    from accelerate.hooks import remove_hook_from_module
    from accelerate.utils import align_module_device

    with align_module_device(module):
        parameters, buffers = dict(module._parameters), dict(module._buffers)
    remove_hook_from_module(module)
    module._parameters.update(parameters)
    module._buffers.update(buffers)


def _for_class(options: dict[str, Any], model: Any) -> dict[str, Any]:
    """The stored names as this class has them, without the modules that it lacks.

    It may be the base model of the one that was saved, or the language model of a multimodal one.
    """
    names = {name for name, _ in model.named_modules()}
    layers = [path.rpartition(".")[0] for path in options["masks"]] + list(options["packed"])

    def renamed(name: str, inner: str, outer: str) -> str:
        return name.replace(inner, "", 1).removeprefix(outer)

    ways = product(("", "language_model."), ("", f"{model.base_model_prefix}."))
    way = max(ways, key=lambda way: sum(renamed(name, *way) in names for name in layers))
    own = partial(renamed, inner=way[0], outer=way[1])
    tied = {own(name): own(head) for name, head in options["tied"].items() if own(name) in names}
    names.update(tied.values())
    guard = options["guard"] and own(options["guard"])
    return {
        "masks": [own(path) for path in options["masks"] if own(path).rpartition(".")[0] in names],
        "biased": list(map(own, options["biased"])),
        "packed": {
            own(name): each for name, each in options["packed"].items() if own(name) in names
        },
        "second_rows": {own(name): each for name, each in options.get("second_rows", {}).items()},
        "tied": tied,
        "guard": guard if guard and guard.rpartition(".")[0] in names else None,
    }


AutoConfig.register(METHOD, SparsecalConfig)
register_quantization_config(METHOD)(StoredOptions)
register_quantizer(METHOD)(Quantizer)


def open_export(source: PathLike, dtype: str = "auto", kind: Any = None) -> Any:
    """On the CPU. `kind` is another class to load it with."""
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
