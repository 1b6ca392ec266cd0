"""One file of a folder or of a Hub repository, with the Hub's own reason if it cannot be had."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError
from sparsecal._utils import one_line


class HubError(InputError):
    """The Hub did not say whether there is such a file."""


def may_be_id(name: object) -> bool:
    """A name that begins with a folder of this machine is a path, if perhaps a mistyped one."""
    parts = Path(name).parts if isinstance(name, str) else ()
    return len(parts) == 2 and not Path(parts[0]).exists()


def hub_file(name: str, file: str, revision: str | None = None, **options: Any) -> Path | None:
    """Return a file's local path, or None if there is no such file or repository.

    The options are those of `hf_hub_download`.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # slow to import

    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        is_commit = re.fullmatch("[0-9a-f]{40}", revision or "")  # whose files never change
        if is_commit and (
            known := try_to_load_from_cache(name, file, options.get("cache_dir"), revision)
        ):
            return Path(known) if isinstance(known, str) else None  # or it is known to be missing
        return Path(hf_hub_download(name, file, revision=revision, **options))
    except Exception as error:  # the client's own, its HTTP library's, or the disk's
        missing = errors.RemoteEntryNotFoundError, errors.RepositoryNotFoundError
        is_missing = isinstance(error, (*missing, errors.HFValidationError))
        response = getattr(error.__cause__ or error, "response", None)
        is_missing |= getattr(response, "status_code", 0) == 404  # a mirror may say no more
        if is_missing and not isinstance(error, errors.GatedRepoError):
            return None
        has_cause = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        reason = one_line(has_cause or error)
        raise HubError(
            f"{name} is no folder here, and the Hub does not give it: {reason}"
        ) from error


def optional_file(name: str, file: str, revision: str | None = None, **options: Any) -> Path | None:
    """Return what `hub_file` does, or None if the Hub cannot be asked."""
    with suppress(HubError):
        return hub_file(name, file, revision, **options)
    return None
