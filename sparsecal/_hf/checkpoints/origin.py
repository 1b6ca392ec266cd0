"""The checkpoint that a model was loaded from: its revision, tokenizer, licence and card."""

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

_LICENCE_FILES = (
    *(name + end for name in ("LICENSE", "LICENCE", "NOTICE") for end in ("", ".txt", ".md")),
    "COPYING",
    "USE_POLICY.md",
)
_PROCESSOR_FILES = (
    *(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre")),
    "chat_template.json",
    "chat_template.jinja",
    "normalizer.json",
)
_CARD_KEYS = ("license", "license_name", "license_link", "base_model")


class Origin:
    """A folder, or a Hub repository at one commit. With no commit, it is the latest."""

    def __init__(self, name: str, commit: str | None = None) -> None:
        self.name, self.commit = name, commit
        self._failure: HubError | None = None
        self._unanswered: set[str] = set()

    @classmethod
    def of(cls, model: Any) -> "Origin":
        """transformers 5.27 keeps no note of the revision, so the cached weights must tell it."""
        name = model.name_or_path
        if (
            (commit := getattr(model.config, "_commit_hash", None))
            or not name
            or Path(name).is_dir()
        ):
            return cls(name, commit)
        cached = [cls(name, each) for each in _cached_commits(name)]
        if len(cached) < 2:
            return cached[0] if cached else cls(name)
        if found := next((each for each in cached if each.differs_from(model) is False), None):
            return found
        warn(
            f"the model has the weights of none of the {len(cached)} cached revisions of {name}, "
            f"so its tokenizer and licence are those of {cached[0].commit}: check that they fit it"
        )
        return cached[0]

    def differs_from(self, model: Any) -> bool | None:
        """Whether the model has other weights. None if the checkpoint is not at hand."""
        try:  # its files are mapped, so only the few weights that are compared are read
            source = type(model).from_pretrained(self.name, local_files_only=True, **self._pinned)
        except Exception:  # it has been moved or deleted, or there never was one
            return None
        is_same = same_weights(*(fingerprint(find_hook_points(each)) for each in (model, source)))
        return None if is_same is None else not is_same

    @property
    def _pinned(self) -> dict[str, str]:
        return {"revision": self.commit} if self.commit else {}

    def file(self, name: str) -> Path | None:
        """Once the Hub has failed, only the cache is asked."""
        try:
            return (
                hub_file(self.name, name, self.commit, local_files_only=bool(self._failure))
                if self.name
                else None
            )
        except HubError as error:
            self._failure = self._failure or error
            self._unanswered.add(name)
            return None

    def add_tokenizer_and_licence(self, folder: Path) -> None:
        """Copy the files that the folder lacks. Nothing is replaced."""
        for name in _LICENCE_FILES:
            if not (folder / name).exists() and (path := self.file(name)):
                _add(path, folder)
        has_licence = any((folder / name).exists() for name in _LICENCE_FILES)
        if not has_licence and self._unanswered:
            warn(f"the licence could not be fetched, so add it to the folder: {self._failure}")
        if self.name and not any(folder.glob("tokenizer*.json")):
            self._add_tokenizer(folder)
        for name in _PROCESSOR_FILES:
            # Without a processor, a chat template is the tokenizer's, which may well have none.
            is_wanted = not name.startswith("chat") or any(folder.glob("*processor_config.json"))
            if is_wanted and (path := self.file(name)):
                _add(path, folder)

    def _add_tokenizer(self, folder: Path) -> None:
        options = {"trust_remote_code": False, "local_files_only": bool(self._failure)}

        def fetch(tokenizer_class: Any, name: str) -> Any:
            return tokenizer_class.from_pretrained(name, **options, **self._pinned)

        with suppress(OSError, ValueError, TypeError), TemporaryDirectory() as scratch:
            tokenizer = load_tokenizer(fetch, self.name)
            # Where it finds no files, transformers makes up a tokenizer of special tokens alone.
            if len(tokenizer) > len(tokenizer.all_special_ids):
                tokenizer.save_pretrained(scratch)
                for path in Path(scratch).iterdir():
                    _add(path, folder)

    def card_metadata(self) -> dict[str, Any]:
        """The licence and the base model that its own card states."""
        try:
            stated = metadata_load(path) or {} if (path := self.file("README.md")) else {}
            problem = self._failure if "README.md" in self._unanswered else None
        except Exception as error:  # YAML's, or that of its encoding
            stated, problem = {}, HubError(error)
        if problem:
            warn(f"the card of {self.name} cannot be read, so ours names no licence: {problem}")
        return {key: stated[key] for key in _CARD_KEYS if stated.get(key)}


def _cached_commits(name: str) -> list[str]:
    """Those whose weights are in the Hub's cache: the main branch's first, and then the newest."""
    home = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    main = next((path.read_text() for path in home.glob("refs/main")), None)
    files = (*home.glob("snapshots/*/*.safetensors"), *home.glob("snapshots/*/*.bin"))
    folders = {path.parent for path in files}
    ranked = sorted(folders, key=lambda each: (each.name != main, -each.stat().st_mtime))
    return [each.name for each in ranked]


def _add(path: Path, folder: Path) -> None:
    if not (folder / path.name).exists():
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
