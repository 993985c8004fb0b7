"""Tells the folders of embedding models and rerankers from those of models that write text."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from saguaro.checkpoints.files import first_bytes, has_weights, read_json
from saguaro.checkpoints.hub import Repository
from saguaro.errors import ModelError

EncoderKind = Literal["embedding", "rerank"]
DESCRIPTIONS = {"embedding": "an embedding model", "rerank": "a reranker"}


@dataclass(frozen=True)
class EncoderFiles:
    name: str
    kind: EncoderKind
    folder: Path
    repository: Repository | None

    def fetch(self) -> None:
        if self.repository and not has_weights(self.folder):
            self.repository.fetch_weights(self.folder)

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("**/*.safetensors"))


class IsEncoder(ModelError):
    """A model that was opened to write text is of another kind. Whoever can run that kind finds its files here."""

    def __init__(self, files: EncoderFiles) -> None:
        super().__init__(
            f"{files.name} is {DESCRIPTIONS[files.kind]}, and cannot write text; saguaro serve and LLM can run it"
        )
        self.files = files


def encoder_kind(folder: Path) -> EncoderKind | None:
    if not (folder / "config.json").exists():
        return None
    is_classifier = "ForSequenceClassification" in str(read_json(folder / "config.json").get("architectures"))
    if not (folder / "modules.json").exists():
        return "rerank" if is_classifier else None
    _refuse_foreign_code(folder / "modules.json")
    settings = folder / "config_sentence_transformers.json"
    is_cross_encoder = settings.exists() and read_json(settings).get("model_type") == "CrossEncoder"
    return "rerank" if is_classifier or is_cross_encoder else "embedding"


def _refuse_foreign_code(path: Path) -> None:
    """The file names classes, which sentence-transformers would import."""
    first_bytes(path)
    try:
        classes = [str(module["type"]) for module in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ModelError(f"{path} is no list of modules; fetch it again") from None
    for name in classes:
        if not name.startswith("sentence_transformers."):
            raise ModelError(f"{path} asks for the class {name!r:.80}, and a model's own code is never run")
