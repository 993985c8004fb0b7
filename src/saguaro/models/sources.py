"""From what a user names to a checkpoint: a folder, a GGUF file, a hub id or repo:QUANT."""

from functools import partial
from pathlib import Path

from saguaro.errors import ModelError
from saguaro.models import hub
from saguaro.models.checkpoint import Checkpoint
from saguaro.models.files import first_bytes
from saguaro.models.folder import FolderCheckpoint
from saguaro.models.gguf.checkpoint import GgufCheckpoint, read_contents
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
    return _open_on_hub(name, hub.Repository(match[1], revision, token), match[2])


def _open_on_hub(name: str, repository: hub.Repository, quantization: str | None) -> Checkpoint:
    # A repository may hold both formats, and its bare name then means the safetensors.
    if not quantization and not repository.name.upper().endswith("GGUF"):
        try:
            folder = repository.folder()
        except ModelError:
            if not repository.cached_gguf_names():
                raise
        else:
            if any((folder / file).exists() for file in ("config.json", "adapter_config.json")):
                return FolderCheckpoint(name, folder, repository)
    return GgufCheckpoint(name, repository.gguf(quantization, partial(read_contents, name)))
