"""From what a user names to a checkpoint: a folder, a GGUF file, a hub id or repo:QUANT."""

from pathlib import Path

from saguaro.errors import ModelError
from saguaro.models import hub
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.files import first_bytes
from saguaro.models.folder import FolderCheckpoint
from saguaro.models.gguf.checkpoint import GgufCheckpoint
from saguaro.models.gguf.header import MAGIC
from saguaro.models.gguf.names import pick


def open_model(name: str, revision: str | None = None, token: str | None = None) -> Checkpoint:
    path = Path(name).expanduser().absolute()
    if path.is_file():
        if first_bytes(path).startswith(MAGIC):  # an Ollama blob has no extension to go by
            return GgufCheckpoint(name, path)
        raise ModelError(f"{name} is no GGUF file; for safetensors, give the folder that holds config.json")
    if path.is_dir():
        files = [] if any(path.glob("*.safetensors")) else pick([file.name for file in path.iterdir()], None)
        if len(files) > 1:
            raise ModelError(f"{name} holds several GGUF models; name one of {', '.join(files)}")
        return GgufCheckpoint(name, path / files[0]) if files else FolderCheckpoint(name, path)
    match = hub.ID.fullmatch(name)
    if not match or match[1].lower().endswith(".gguf"):
        raise ModelError(f"model {name!r} not found: there is no such folder or file, and it is no hub id")
    repository = hub.Repository(match[1], revision, token)
    if (
        not match[2]
        and not match[1].upper().endswith("GGUF")
        and ((folder := repository.folder()) / "config.json").exists()
    ):
        return FolderCheckpoint(name, folder, repository)
    return GgufCheckpoint(name, repository.gguf(match[2]))
