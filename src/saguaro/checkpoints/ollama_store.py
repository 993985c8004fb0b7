"""Finds the models that Ollama has pulled, by the names that it gives them. Nothing here writes.

A model is a manifest at manifests/HOST/NAMESPACE/MODEL/TAG. It lists layers, each of which is a file in blobs/.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from saguaro.checkpoints.files import read_json
from saguaro.errors import ModelError
from saguaro.json_types import JsonObject
from saguaro.text.files import read_text

# What a name stands for where it leaves out its first parts, or its tag.
_USUAL_PARTS = ("registry.ollama.ai", "library")
_USUAL_TAG = "latest"
# Ollama's installer for Linux makes a service with a home of its own.
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
_LAYER_TYPE = "application/vnd.ollama.image."
# The parameters that have another name in a generation config.
_RENAMED = {"repeat_penalty": "repetition_penalty", "num_predict": "max_new_tokens", "stop": "stop_strings"}


@dataclass(frozen=True)
class OllamaModel:
    name: str
    layers: dict[str, Path]  # by kind

    @property
    def weights(self) -> Path:
        if "model" not in self.layers:
            raise ModelError(f"Ollama's {self.name} has no GGUF file: it runs in Ollama's cloud, or is kept for MLX")
        if "messages" in self.layers:
            raise ModelError(f"Ollama's {self.name} has MESSAGE lines in its Modelfile, which are not supported")
        for blob in self.layers.values():
            if not blob.is_file():
                raise ModelError(f"Ollama's {self.name} lacks its file {blob}; pull it again")
        return self.layers["model"]

    @property
    def generation_config(self) -> JsonObject:
        parameters = read_json(self.layers["params"]) if "params" in self.layers else {}
        return {_RENAMED.get(key, key): value for key, value in parameters.items()}

    @property
    def system(self) -> str | None:
        return read_text(self.layers["system"]) if "system" in self.layers else None


def stores() -> list[Path]:
    if given := os.environ.get("OLLAMA_MODELS"):
        return [Path(given).expanduser()]
    return [Path("~/.ollama/models").expanduser(), _SERVICE_STORE]


def find(name: str) -> OllamaModel | None:
    """Ollama ignores the case of a name."""
    wanted = with_tag(name.removeprefix(f"{_USUAL_PARTS[0]}/").removeprefix(f"{_USUAL_PARTS[1]}/")).lower()
    for own, manifest in _manifests().items():
        if own.lower() == wanted:
            return _read(own, manifest)
    return None


def names() -> list[str]:
    """As `ollama list` shows them."""
    return list(_manifests())


def with_tag(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:{_USUAL_TAG}"


def _manifests() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for store in stores():
        if not os.access(store / "manifests", os.R_OK | os.X_OK):
            continue
        for manifest in sorted((store / "manifests").glob("*/*/*/[!.]*")):
            *parts, tag = manifest.parts[-4:]
            for usual in _USUAL_PARTS:
                if parts[0] != usual:
                    break
                del parts[0]
            found.setdefault(f"{'/'.join(parts)}:{tag}", manifest)
    return found


def _read(name: str, manifest: Path) -> OllamaModel:
    listed = read_json(manifest).get("layers") or []
    layers = {}
    for layer in listed if isinstance(listed, list) else [listed]:
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
                layers[kind.removeprefix(_LAYER_TYPE)] = manifest.parents[4] / "blobs" / digest.replace(":", "-")
            case _:
                raise ModelError(f"Ollama's manifest {manifest} is damaged; pull {name} again")
    return OllamaModel(name, layers)
