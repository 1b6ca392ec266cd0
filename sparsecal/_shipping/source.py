"""What a card says of the checkpoint that its model came from."""

from typing import Any

from huggingface_hub import metadata_load

from sparsecal._errors import warn
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.sites import find_sites
from sparsecal._run.fingerprint import same_weights
from sparsecal._transformers.auto import find_file

_CARD_KEYS = ("license", "license_name", "license_link", "base_model")


def card_metadata(source: str) -> dict[str, Any]:
    """The licence and the base model that the source's own card states."""
    if not (source and (path := find_file(source, "README.md"))):
        return {}
    try:
        stated = metadata_load(path) or {}
    except Exception as error:  # YAML's, or that of its encoding
        warn(f"the card of {source} cannot be read, so the new one names no licence: {error}")
        return {}
    return {key: stated[key] for key in _CARD_KEYS if stated.get(key)}


def is_tuned(model: Any) -> bool | None:
    """Whether its weights differ from its checkpoint's. None if that is not at hand."""
    try:  # its files are mapped, so only the few weights that are compared are read
        source = type(model).from_pretrained(model.name_or_path, local_files_only=True)
    except Exception:  # it has been moved or deleted, or there never was one
        return None
    is_same = same_weights(*(fingerprint(find_sites(each)) for each in (model, source)))
    return None if is_same is None else not is_same
