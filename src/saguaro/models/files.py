"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from saguaro.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# All but the weights. Code and pickles are never fetched.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    INDEX,
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, which lets json detect a byte-order mark or UTF-16.
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return [SINGLE_FILE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ModelError(f"{folder / INDEX} has no weight_map from tensors to files")
    return sorted(set(shards.values()))


class ModelFiles:
    """The small files are there from the start. Weights come later, once the model is known to suit."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        self._repository = None if path.exists() else name
        if path.is_file():
            raise ModelError(f"{name} is a file; give the folder that holds config.json and the weights")
        if self._repository is None:
            self.folder = path.absolute()
        elif re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            self.folder = _cached(name) or _download(name, _SMALL_FILES)
        else:
            raise ModelError(f"model {name!r} not found: there is no such folder, and it is no hub id")

    @property
    def needs_download(self) -> bool:
        return self._repository is not None and not _has_weights(self.folder)

    def fetch_weights(self) -> list[Path]:
        if self._repository and self.needs_download:
            self.folder = _download(self._repository, [*_SMALL_FILES, *weight_files(self.folder)])
        return [self.folder / name for name in weight_files(self.folder)]


def _has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in weight_files(folder))


def _cached(repository: str) -> Path | None:
    """A complete earlier download, which needs no network."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repository, "config.json")
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if (folder / "tokenizer.json").exists() and _has_weights(folder) else None


def _download(repository: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns)))
    except errors.GatedRepoError:
        raise ModelError(f"{repository} is gated: accept its terms on the hub, then set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(f"model {repository!r} not found: it is neither a folder nor on the hub") from None
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"model {repository!r} is no folder and could not be downloaded: {reason}") from None
