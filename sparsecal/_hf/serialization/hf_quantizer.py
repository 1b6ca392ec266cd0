"""Teaches transformers to load an exported folder. Importing this module registers the loader.

transformers builds its own model class, and its quantizer interface is the only way to take part
in that. Before the weights load, `Quantizer` gives the model the masks and quantized layers that
the stored tensors go into. Afterwards `make_sparse` finishes the model, as it does one that is
loaded from a run.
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

from sparsecal._engine.folder import read_safetensors_header
from sparsecal._errors import InputError
from sparsecal._hf.checkpoints.placement import DTYPES
from sparsecal._hf.quantization.packed_layers import PackedEmbedding, PackedLinear, row_names
from sparsecal._hf.quantization.packing import allocate
from sparsecal._hf.quantization.quantize_model import replace_layer, state_size
from sparsecal._hf.quantization.weight_memory import release
from sparsecal._hf.serialization.sparse_model import make_sparse, mask_name, plan_in
from sparsecal._masking.cast_proof import CastProof
from sparsecal._masking.mask import Mask
from sparsecal._model.hook_points import find_hook_points
from sparsecal._model.transformers_facts import WEIGHTS_FILE_KEY, drop_broken_ties
from sparsecal._run.export_manifest import METHOD, check_folder_version, check_version, checksum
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

# These arguments of `from_pretrained` say where on the Hub, and with what right, to fetch a file.
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
# An export's config.json has these keys only to send loaders to sparsecal, or to stop them.
_LOADER_KEYS = ("auto_map", WEIGHTS_FILE_KEY)


class StoredOptions(QuantizationConfigMixin):
    """An export's `quantization_config`, as the object that transformers needs while loading."""

    def __init__(self, **options: Any) -> None:
        vars(self).update(options)


class SparsecalConfig(PreTrainedConfig):
    """The config class that an export's `auto_map` names.

    It is never instantiated: its two constructors return a config of the model's own class.
    """

    # An export of version 1 states this as its `model_type`.
    model_type = METHOD

    @classmethod
    def from_pretrained(cls, name: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Read the config of an export.

        Args:
            name: The export's folder or Hub id.
            **kwargs: As for any transformers config.

        Returns:
            A config of the model's own class, with sparsecal's `quantization_config`.

        Raises:
            InputError: If the config is not that of an export, or is of a newer version.
        """
        hub_options = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
        stored, kwargs = cls.get_config_dict(name, **kwargs)
        prefetch_version_1_plan(stored, str(name), **hub_options)
        return cls.from_dict(stored, **kwargs | {"name_or_path": name})

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Build a config of the model's own class from the contents of an export's config.json."""
        options, name = config_dict.get("quantization_config") or {}, kwargs.get("name_or_path")
        if options.get("quant_method") != METHOD:
            raise InputError(f"{name} is damaged: it has no config.json with sparsecal's options")
        check_version(options.get("version"), name)
        # A caller's `quantization_config=None` would replace the stored options.
        kwargs.pop("quantization_config", None)
        plain = {key: value for key, value in config_dict.items() if key not in _LOADER_KEYS}
        plain["model_type"] = model_type_of(config_dict)
        return type(AutoConfig.for_model(plain["model_type"])).from_dict(plain, **kwargs)


class Quantizer(HfQuantizer):
    """Prepares a model before its weights load, and finishes it afterwards.

    The quantizer then removes itself from the model. transformers refuses to cast or train a model
    that has one, and would ignore the `state_dict` that Trainer gives to `save_pretrained`.
    """

    # With this flag, transformers uses the quantizer only to load, and never to quantize.
    requires_calibration = True
    is_trainable = False

    @property
    def options(self) -> dict[str, Any]:
        """Return the export's `quantization_config`, whose keys docs/formats.md lists."""
        return vars(self.quantization_config)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def update_attn_implementation(self, config: Any) -> Any:
        """Remove the keys that stop other loaders. This is the first method to get the config."""
        for key in (*_LOADER_KEYS, "model_type"):
            vars(config).pop(key, None)
        return config

    def update_device_map(self, device_map: Any) -> Any:
        """Turn the device map "auto" into the CPU for a quantized model, whose kernels need it."""
        return {"": "cpu"} if self.options["weights"] and device_map == "auto" else device_map

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        """Check the files, and add sparsecal's modules to the model on the meta device."""
        options, name = self.options, model.name_or_path
        files = [Path(file) for file in checkpoint_files or ()]
        check_version(options.get("version"), name)
        if files:
            # In the Hub's cache, the folder's name is the commit. If the model is saved again, its
            # tokenizer and licence are taken from that commit.
            if files[0].parent.parent.name == "snapshots":
                model.config._commit_hash = files[0].parent.name
            upgrade_export_options(options, files[0], name)
        # Only an export has checksums. A folder from `save_pretrained` is spared the slow read.
        checksums = options.get("checksums")
        if checksums is not None and checksums != {file.name: checksum(file) for file in files}:
            raise InputError(f"{name} is damaged: its weights are not those exported")
        shapes = {
            key: tuple(t["shape"])
            for file in files
            for key, t in read_safetensors_header(file)[0].items()
        }
        # Another class, such as the base model, loads only a part of what was saved.
        is_saved_class = model.config.architectures == [type(model).__name__]
        listed_masks = options["masks"]
        options |= _options_for_class(options, model)
        stored_masks = sum(key.endswith("_mask.thresholds") for key in shapes)
        # A model that was made shallower and saved still lists the layers that it had.
        fits = stored_masks == len(options["masks"] if is_saved_class else listed_masks)
        fits &= bool(options["masks"] or options.get("plan"))
        try:
            self._add_modules(model)
            fits &= not is_saved_class or options.get("values") in (None, state_size(model))
        except (AttributeError, KeyError):  # The options name a module that the model lacks.
            fits = False
        if not fits:
            raise InputError(
                f"{name} does not fit this {type(model).__name__}: its config.json has been "
                "changed, or it was saved from another model than the one that was loaded"
            )
        if options["guard"]:
            # The guard is one weight that `save_guarded` stores in a wrong shape on purpose.
            guard = model.get_parameter(options["guard"])
            self._guard_shape = guard.shape
            stored_shape = stored_guard_shape(guard.shape, options["version"])
            # The class's own `save_pretrained` stores the real shape.
            if stored_shape in shapes.values():
                guard.data = guard.new_empty(stored_shape)
        drop_broken_ties(model)

    def _add_modules(self, model: Any) -> None:
        """Give the model the empty quantized layers and masks that the options list."""
        options = self.options
        for name, head in options["tied"].items():
            # A base model has no head, but its embedding reads the head's rows.
            if head not in dict(model.named_modules()):
                vocabulary, hidden = model.get_submodule(name).weight.shape
                _add_at_path(model, head, nn.Linear(hidden, vocabulary, bias=False, device="meta"))
        for name, scheme in options["packed"].items():
            old = model.get_submodule(name)
            residuals = options["second_rows"].get(name, ())
            new = replace_layer(model, name, scheme, residuals, name in options["two_stage"])
            if isinstance(new, PackedLinear | PackedEmbedding):
                # Some models initialise each layer's `weight` even while they load, so a
                # placeholder stays until loading ends.
                vars(new)["weight"] = old.weight.detach().to("meta")
        for name, head in options["tied"].items():
            embedding = PackedEmbedding(model.get_submodule(head), model.get_submodule(name))
            vars(embedding)["weight"] = model.get_submodule(head).weight
            model.set_submodule(name, embedding, strict=True)
        points = {(point.module, mask_name(point)): point for point in find_hook_points(model)}
        for path in options["masks"]:
            parent, _, name = path.rpartition(".")
            point = points[model.get_submodule(parent), name]
            layers, outputs = len(point.layers), point.layers[0].out_features
            bias = np.zeros((layers, outputs), np.float32) if path in options["biased"] else None
            cutoffs = np.zeros(layers) if path in options["with_residual_thresholds"] else None
            mask = Mask([(None, None, None)] * layers, bias, residual_thresholds=cutoffs)
            point.module.add_module(name, mask)
        # transformers fills only parameters and buffers, so the modules' tensors become buffers.
        for module in model.modules():
            if isinstance(module, CastProof):
                module.show_as_buffers()
                for key, buffer in module.to("meta").named_buffers(recurse=False):
                    if has_int16_scales(options["version"]) and key.endswith("scales"):
                        module._buffers[key] = buffer.view(torch.int16)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        """Undo what only loading needed, and attach the masks and the kernels."""
        self.remove_quantization_config(model)
        if guard_name := self.options["guard"]:
            _end_offloading(model.get_submodule(_parent(guard_name)))
            guard, shape = model.get_parameter(guard_name), self._guard_shape
            guard.data = guard.data.flatten()[: shape.numel()].view(shape)
        for module in model.modules():
            if isinstance(module, PackedLinear | PackedEmbedding):
                del module.weight
            if isinstance(module, CastProof):
                _end_offloading(module)
                module.take_from_buffers()
            for name in row_names(module):
                # The kernels read huge pages faster than a memory-mapped file.
                if (mapped := getattr(module, name)).is_cpu:
                    setattr(module, name, allocate(mapped.shape, torch.uint8).copy_(mapped))
                    release(mapped)
        # Only an export of version 1 has a `plan`. Later ones store their masks as tensors.
        plan = self.options.get("plan")
        make_sparse(model, Plan.from_dict(plan) if plan else plan_in(model, self.options))
        return model


def _add_at_path(model: nn.Module, path: str, module: nn.Module) -> None:
    """Add a module under a dotted name, with an empty module for each parent that is missing."""
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in model._modules:
            model.add_module(parent, nn.Module())
        model = model.get_submodule(parent)
    model.add_module(name, module)


def _end_offloading(module: nn.Module) -> None:
    """Keep an offloaded module's tensors in memory. accelerate would reload them at each call."""
    if not getattr(getattr(module, "_hf_hook", None), "offload", False):
        return
    from accelerate.hooks import remove_hook_from_module
    from accelerate.utils import align_module_device

    with align_module_device(module):
        parameters, buffers = dict(module._parameters), dict(module._buffers)
    remove_hook_from_module(module)
    module._parameters.update(parameters)
    module._buffers.update(buffers)


def _options_for_class(options: dict[str, Any], model: Any) -> dict[str, Any]:
    """Translate the module names in the options for a model, and drop the modules that it lacks.

    The model may be the base model of the one that was saved, or the language model of a multimodal
    one. Its names then lack a prefix, an infix or both.
    """
    names = {name for name, _ in model.named_modules()}
    layers = [_parent(path) for path in options["masks"]] + list(options["packed"])

    def shorten(infix: str, prefix: str, name: str) -> str:
        return name.replace(infix, "", 1).removeprefix(prefix)

    affixes = product(("", "language_model."), ("", f"{model.base_model_prefix}."))
    renamings = [partial(shorten, infix, prefix) for infix, prefix in affixes]
    rename = max(renamings, key=lambda renaming: sum(renaming(name) in names for name in layers))
    tied = {rename(n): rename(head) for n, head in options["tied"].items() if rename(n) in names}
    names.update(tied.values())
    guard = rename(options["guard"]) if options["guard"] else None
    return {
        "masks": [path for path in map(rename, options["masks"]) if _parent(path) in names],
        "biased": list(map(rename, options["biased"])),
        "with_residual_thresholds": list(map(rename, options.get("with_residual_thresholds", ()))),
        "packed": {
            rename(n): scheme for n, scheme in options["packed"].items() if rename(n) in names
        },
        "second_rows": {rename(n): counts for n, counts in options.get("second_rows", {}).items()},
        "two_stage": list(map(rename, options.get("two_stage", ()))),
        "tied": tied,
        "guard": guard if guard and _parent(guard) in names else None,
    }


def _parent(path: str) -> str:
    """Return the name of the module that holds a child module or a parameter."""
    return path.rpartition(".")[0]


AutoConfig.register(METHOD, SparsecalConfig)
register_quantization_config(METHOD)(StoredOptions)
register_quantizer(METHOD)(Quantizer)


def open_export(source: PathLike, dtype: str = "auto", kind: Any = None) -> Any:
    """Load an exported model on the CPU.

    Args:
        source: The export's folder or Hub id.
        dtype: A key of `DTYPES`, or "auto" for the stored dtype.
        kind: The transformers class to load with. The default is the class that was saved.

    Returns:
        The sparse model.

    Raises:
        InputError: If the export is damaged, is of a newer version, or cannot be loaded.
    """
    # Only a name that starts with "~" is converted, since any other may be a Hub id.
    source = as_path(source) if str(source).startswith("~") else source
    check_folder_version(source)
    try:
        config = SparsecalConfig.from_pretrained(source)
        model_class = kind or getattr(transformers, config.architectures[0])
        model, loading_info = model_class.from_pretrained(
            source, config=config, dtype=DTYPES.get(dtype, "auto"), output_loading_info=True
        )
    except (InputError, MemoryError):
        raise
    except Exception as error:
        # The Hub client, safetensors and transformers raise unrelated types.
        lacks_weights = Path(source).is_dir() and not any(Path(source).glob("*.safetensors"))
        parse_errors = (SafetensorError, json.JSONDecodeError)
        is_corrupt = isinstance(error, parse_errors) or isinstance(error.__context__, parse_errors)
        verdict = "is damaged" if lacks_weights or is_corrupt else "cannot be loaded"
        raise InputError(f"{source} {verdict}: {one_line(error)}") from error
    if missing := loading_info["missing_keys"]:
        raise InputError(f"{source} does not fit its config: it lacks {name_some(sorted(missing))}")
    return model
