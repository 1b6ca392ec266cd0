"""Teaches transformers to load an exported folder. Importing this module is what registers it.

A folder's config names `SparsecalConfig`, which hands back the model's own config. transformers
then builds its own model class, and calls the quantizer before and after it loads the weights.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from sparsecal._decode.packed import (
    PackedEmbedding,
    PackedLinear,
    forget_lost_ties,
    replace_layer,
)
from sparsecal._errors import InputError
from sparsecal._kernels.cpu.packing import allocate
from sparsecal._run.manifest import MANIFEST, Manifest, check_version, checksum, read_manifest
from sparsecal._shipping.export import MODEL_TYPE, state_size
from sparsecal._shipping.finish import release, switch_on

_MARKS = ("auto_map", "transformers_weights")  # the keys that keep other loaders out


class SparsecalConfig(PreTrainedConfig):
    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        stored = config_dict.get("quantization_config") or {}
        if "family" not in stored:
            raise InputError("the folder's config.json is damaged: it has no quantization_config")
        check_version(stored.get("version"), "the folder")
        plain = {key: value for key, value in config_dict.items() if key not in _MARKS}
        own_class = type(AutoConfig.for_model(stored["family"]))
        return own_class.from_dict(plain | {"model_type": stored["family"]}, **kwargs)


AutoConfig.register(MODEL_TYPE, SparsecalConfig)


@register_quantization_config(MODEL_TYPE)
class _QuantizationConfig(QuantizationConfigMixin):
    def __init__(self, version: int, family: str, weights: str | None, **_: Any) -> None:
        check_version(version, "the folder")
        self.quant_method: Any = MODEL_TYPE
        self.version, self.family, self.weights = version, family, weights


@register_quantizer(MODEL_TYPE)
class _Quantizer(HfQuantizer):
    requires_calibration = True  # so it only loads: `export_hf` is what quantises
    quantization_config: _QuantizationConfig
    manifest: Manifest

    def update_attn_implementation(self, config: Any) -> Any:
        """A model's own class reads config.json as it stands, so take our marks off it."""
        for key in (*_MARKS, "model_type"):
            vars(config).pop(key, None)
        return config

    update_tp_plan = update_attn_implementation  # the hook that transformers 5.17 calls instead

    def update_device_map(self, device_map: Any) -> Any:
        if self.quantization_config.weights and device_map == "auto":
            return {"": "cpu"}
        return device_map

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        files = [Path(file) for file in checkpoint_files or ()]
        self.manifest = manifest = read_manifest(_find_manifest(model, files))
        if {file.name: checksum(file) for file in files} != manifest.checksums:
            raise InputError(f"{model.name_or_path} is damaged: its weights are not those exported")
        try:
            for name, weights in manifest.packed.items():
                placeholder = model.get_submodule(name).weight.detach().to("meta")
                # Some models initialise their layers' weights by name, even while they load.
                vars(replace_layer(model, name, weights))["weight"] = placeholder
            for name, head in manifest.tied.items():
                model.set_submodule(
                    name, PackedEmbedding(model.get_submodule(head), model.dtype), strict=True
                )
            fits = state_size(model) == manifest.values
        except AttributeError:  # it has no module of that name
            fits = False
        if not fits:
            raise InputError(
                f"{model.name_or_path} does not fit this {type(model).__name__}: its config.json "
                "has been changed, or it was exported from another class of model"
            )
        forget_lost_ties(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for module in model.modules():
            if isinstance(module, PackedLinear):
                del module.weight
            if isinstance(module, PackedLinear) and module.rows.is_cpu:  # into huge pages
                mapped, module.rows = module.rows, allocate(module.rows.shape, torch.uint8)
                module.rows.copy_(mapped)
                release(mapped)
        if not self.manifest.packed:  # plain weights can be trained and cast like any others
            self.remove_quantization_config(model)
        switch_on(model, self.manifest.plan, self.manifest.origin)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False  # not by transformers itself: a loaded model has its own `save_pretrained`

    @property
    def is_trainable(self) -> bool:
        return False


def _find_manifest(model: Any, weights: list[Path]) -> Path:
    """Beside the weights. From the Hub, it has to be fetched first."""
    if weights and (beside := weights[0].with_name(MANIFEST)).exists():
        return beside
    try:
        revision = getattr(model.config, "_commit_hash", None)
        return Path(str(cached_file(model.name_or_path, MANIFEST, revision=revision)))
    except OSError as error:
        raise InputError(f"{model.name_or_path} is damaged: it has no {MANIFEST}") from error
