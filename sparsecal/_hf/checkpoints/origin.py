"""Finds the checkpoint that a model was loaded from, and reads its tokenizer, licence and card."""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import constants, metadata_load

from sparsecal._errors import warn
from sparsecal._hf.checkpoints.auto import load_tokenizer
from sparsecal._hub import HubError, hub_file
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.hook_points import find_hook_points
from sparsecal._run.same_weights import same_weights

# A derived model must carry its source's terms, which checkpoints keep under these names.
_LICENCE_FILES = (
    *(name + end for name in ("LICENSE", "LICENCE", "NOTICE") for end in ("", ".txt", ".md")),
    "COPYING",
    "USE_POLICY.md",
)
# A model for images, video or audio needs these files to prepare its inputs.
_PROCESSOR_FILES = (
    *(f"{prefix}processor_config.json" for prefix in ("", "pre", "video_pre")),
    "chat_template.json",
    "chat_template.jinja",
    "normalizer.json",
)
# An export's model card repeats these keys of its source's card.
_CARD_KEYS = ("license", "license_name", "license_link", "base_model")


class Origin:
    """The checkpoint that a model came from.

    Attributes:
        name: A folder or a Hub id. It is empty for a model that was not loaded from a checkpoint.
        commit: The commit on the Hub, or None for the latest.
    """

    def __init__(self, name: str, commit: str | None = None) -> None:
        self.name, self.commit = name, commit
        self._hub_error: HubError | None = None
        self._failed_files: set[str] = set()

    @classmethod
    def of(cls, model: Any) -> "Origin":
        """Find the checkpoint that a model was loaded from.

        transformers 5.27 does not record the revision. If the Hub's cache holds several, the
        model's weights are compared with those of each.

        Args:
            model: A transformers model.

        Returns:
            The origin. If no revision matches, it is main's or the newest, with a warning.
        """
        name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
        if commit or not name or Path(name).is_dir():
            return cls(name, commit)
        cached = [cls(name, commit) for commit in _cached_commits(name)]
        if len(cached) < 2:
            return cached[0] if cached else cls(name)
        for origin in cached:
            if origin.differs_from(model) is False:
                return origin
        warn(
            f"the model has the weights of none of the {len(cached)} cached revisions of {name}, "
            f"so its tokenizer and licence are those of {cached[0].commit}: check that they fit it"
        )
        return cached[0]

    def differs_from(self, model: Any) -> bool | None:
        """Say whether a model has other weights than this checkpoint.

        Args:
            model: A transformers model, whose class also loads the checkpoint.

        Returns:
            The answer, or None if the checkpoint is not on this machine or cannot be compared.
        """
        try:
            # The files are memory-mapped, so only the few weights that are compared are read.
            source = type(model).from_pretrained(self.name, local_files_only=True, **self._revision)
        except Exception:  # The checkpoint has been moved or deleted, or there never was one.
            return None
        is_same = same_weights(*(fingerprint(find_hook_points(side)) for side in (model, source)))
        return None if is_same is None else not is_same

    @property
    def _revision(self) -> dict[str, str]:
        return {"revision": self.commit} if self.commit else {}

    def _file(self, name: str) -> Path | None:
        """Fetch one file, or return None. Once the Hub has failed, only the cache is asked."""
        if not self.name:
            return None
        try:
            return hub_file(self.name, name, self.commit, local_files_only=bool(self._hub_error))
        except HubError as error:
            self._hub_error = self._hub_error or error
            self._failed_files.add(name)
            return None

    def add_tokenizer_and_licence(self, folder: Path) -> None:
        """Copy the checkpoint's licence, tokenizer and processor files into a folder.

        Args:
            folder: A model's folder. No file that is already there is replaced.
        """
        for name in _LICENCE_FILES:
            if not (folder / name).exists() and (path := self._file(name)):
                _copy_if_absent(path, folder)
        has_licence = any((folder / name).exists() for name in _LICENCE_FILES)
        if not has_licence and self._failed_files:
            warn(f"the licence could not be fetched, so add it to the folder: {self._hub_error}")
        if self.name and not any(folder.glob("tokenizer*.json")):
            self._add_tokenizer(folder)
        for name in _PROCESSOR_FILES:
            # Without a processor, a chat template belongs to the tokenizer. The folder's tokenizer
            # may have no template on purpose, so it must not get the checkpoint's.
            is_wanted = not name.startswith("chat") or any(folder.glob("*processor_config.json"))
            if is_wanted and (path := self._file(name)):
                _copy_if_absent(path, folder)

    def _add_tokenizer(self, folder: Path) -> None:
        options = {"trust_remote_code": False, "local_files_only": bool(self._hub_error)}

        def fetch(tokenizer_class: Any, name: str) -> Any:
            return tokenizer_class.from_pretrained(name, **options, **self._revision)

        with suppress(OSError, ValueError, TypeError), TemporaryDirectory() as scratch:
            tokenizer = load_tokenizer(fetch, self.name)
            # Where it finds no files, transformers makes up a tokenizer of special tokens alone.
            if len(tokenizer) > len(tokenizer.all_special_ids):
                tokenizer.save_pretrained(scratch)
                for path in Path(scratch).iterdir():
                    _copy_if_absent(path, folder)

    def card_metadata(self) -> dict[str, Any]:
        """Read the licence and the base model from the checkpoint's model card.

        Returns:
            Those of `_CARD_KEYS` that the card states. A card that cannot be read gives a warning.
        """
        try:
            path = self._file("README.md")
            metadata = metadata_load(path) if path else None
            problem = self._hub_error if "README.md" in self._failed_files else None
        except Exception as error:  # The card's YAML or its encoding is invalid.
            metadata, problem = None, HubError(error)
        if problem:
            warn(f"the card of {self.name} cannot be read, so ours names no licence: {problem}")
        return {key: metadata[key] for key in _CARD_KEYS if metadata and metadata.get(key)}


def _cached_commits(name: str) -> list[str]:
    """List the commits whose weights are in the Hub's cache: main's first, and then the newest."""
    repository = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    main = next((path.read_text() for path in repository.glob("refs/main")), None)
    files = (*repository.glob("snapshots/*/*.safetensors"), *repository.glob("snapshots/*/*.bin"))
    snapshots = {path.parent for path in files}
    ranked = sorted(snapshots, key=lambda folder: (folder.name != main, -folder.stat().st_mtime))
    return [folder.name for folder in ranked]


def _copy_if_absent(path: Path, folder: Path) -> None:
    if not (folder / path.name).exists():
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
