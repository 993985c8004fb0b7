"""Where a checkpoint keeps its vision tower. Nothing of it is read until an image comes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.gguf.names import pick
from saguaro.checkpoints.hub import Repository
from saguaro.json_types import JsonMapping

# What a file's name has beside that of its model.
_NO_NAME = re.compile(
    r"mmproj|model|\.gguf|\d{5}-of-\d{5}|(?<![a-z\d])(ud|i?q\d\w*|b?f16|f32|mxfp4\w*)(?![a-z\d])|[\W_]"
)


@dataclass(frozen=True)
class FolderTower:
    folder: Path
    config: JsonMapping
    repository: Repository | None
    entries: Callable[[], Mapping[str, Entry]]

    is_here = may_exist = True


@dataclass(frozen=True)
class GgufTower:
    model: Path
    given: Path | None = None  # the projector that the user or Ollama names, or the model itself if it holds the tower
    repository: Repository | None = None

    @property
    def is_here(self) -> bool:
        return self._local() is not None

    @property
    def may_exist(self) -> bool:
        return self.repository is not None or self.is_here

    def find(self) -> Path | None:
        """The file that holds it, which is downloaded if need be."""
        return self._local() or (self.repository.projector(_best_projector) if self.repository else None)

    def _local(self) -> Path | None:
        """A projector beside the model counts if it is named after it, or if the folder has no other model."""
        if self.given:
            return self.given
        names = [path.name for path in self.model.parent.glob("*.gguf")]
        models = set(map(_model_of, pick(names, None)))
        accepted = {_model_of(self.model.name), *[""] * (len(models) == 1)}
        best = _best_projector([name for name in names if _model_of(name) in accepted])
        return self.model.with_name(best) if best else None


def _model_of(file: str) -> str:
    return _NO_NAME.sub("", file.lower())


def _best_projector(names: list[str]) -> str | None:
    """One of 16 bits, if there is one."""
    found = [name for name in names if "mmproj" in name.lower() and name.endswith(".gguf")]
    return min(found, key=lambda name: ("f16" not in name.lower(), name), default=None)
