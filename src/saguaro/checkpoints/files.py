"""Reads the files of a checkpoint, and says what is wrong with those that are not what they should be."""

import json
from pathlib import Path

from saguaro.errors import ModelError
from saguaro.json_types import JsonObject

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def first_bytes(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    return start


def read_json(path: Path) -> JsonObject:
    first_bytes(path)
    try:
        # From bytes, which lets json detect a byte-order mark or UTF-16.
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return [SINGLE_FILE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(str(name).endswith(".safetensors") for name in shards.values()):
        raise ModelError(f"{folder / INDEX} has no weight_map from tensors to safetensors files")
    return sorted(set(shards.values()))


def has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in weight_files(folder))
