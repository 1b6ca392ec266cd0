"""transformers' quantizer interface, which is the one way into the loading of its own classes."""

from pathlib import Path
from typing import Any

from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from sparsecal._transformers.models import WEIGHTS_FILE_KEY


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
