"""Fetches a single file from a local folder or from a repository on the Hugging Face Hub."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError
from sparsecal._utils import one_line


class HubError(InputError):
    """The Hub could not be reached or refused access, so it is unknown whether a file exists."""


def may_be_id(name: object) -> bool:
    """Say whether a model's name could be a Hub id, which has the form "owner/repository".

    A name whose first part exists on this machine counts as a path, though perhaps a mistyped one.
    """
    parts = Path(name).parts if isinstance(name, str) else ()
    return len(parts) == 2 and not Path(parts[0]).exists()


def hub_file(name: str, file: str, revision: str | None = None, **options: Any) -> Path | None:
    """Find one file of a model, and download it if necessary.

    Args:
        name: A local folder or a Hub id.
        file: The file's path inside the folder or repository.
        revision: The branch, tag or commit on the Hub.
        **options: Further arguments of `hf_hub_download`.

    Returns:
        The file's local path, or None if there is no such file or repository.

    Raises:
        HubError: If the Hub does not say whether the file exists. The message has the reason.
    """
    # This import is slow, so it waits until a file is needed.
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        # The files of a commit never change, so the cache can answer without a request. The cache
        # returns a path, or else a marker if it knows that the file is missing.
        if re.fullmatch("[0-9a-f]{40}", revision or ""):
            cached = try_to_load_from_cache(name, file, options.get("cache_dir"), revision)
            if cached:
                return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(name, file, revision=revision, **options))
    except Exception as error:
        # The error may come from the Hub's client, from its HTTP library or from the disk.
        not_found = errors.RemoteEntryNotFoundError, errors.RepositoryNotFoundError
        is_missing = isinstance(error, (*not_found, errors.HFValidationError))
        cause = error.__cause__ or error
        # A mirror of the Hub may answer with a bare 404, which the client does not classify.
        is_missing |= getattr(getattr(cause, "response", None), "status_code", 0) == 404
        if is_missing and not isinstance(error, errors.GatedRepoError):
            return None
        reason = one_line(cause if isinstance(error, errors.LocalEntryNotFoundError) else error)
        message = f"{name} is not a local folder, and the Hub does not give it: {reason}"
        raise HubError(message) from error


def optional_file(name: str, file: str, revision: str | None = None, **options: Any) -> Path | None:
    """Call `hub_file` with the same arguments, but return None where that raises a `HubError`."""
    with suppress(HubError):
        return hub_file(name, file, revision, **options)
    return None
