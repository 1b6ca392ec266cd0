"""Opens an exported folder, on disk or on the Hub, as the class that it was saved from."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from sparsecal._checkpoints.placement import DTYPES
from sparsecal._data.formats import one_line
from sparsecal._errors import InputError, name_some
from sparsecal._run.files import PathLike, as_path
from sparsecal._run.manifest import check_folder_version


def open_export(source: PathLike, dtype: str = "auto", kind: Any = None) -> Any:
    """On the CPU. `kind` is another class to load it with."""
    import transformers  # late, since it is slow to import

    from sparsecal._loaded.quantizer import SparsecalConfig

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
