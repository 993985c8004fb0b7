"""From what a user names to a checkpoint: a folder, a GGUF file, a name in Ollama's store, or a hub id."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from saguaro.checkpoints import hub, ollama_store
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.encoders import EncoderFiles, IsEncoder, encoder_kind
from saguaro.checkpoints.files import first_bytes
from saguaro.checkpoints.folder import FolderCheckpoint
from saguaro.checkpoints.gguf.checkpoint import GgufCheckpoint, read_contents
from saguaro.checkpoints.gguf.header import MAGIC, Header, read_header
from saguaro.checkpoints.gguf.names import pick
from saguaro.checkpoints.heads import opening
from saguaro.errors import ModelError
from saguaro.options import suggestion


class _Found(NamedTuple):
    path: Path  # a folder, or a GGUF file
    repository: hub.Repository | None = None  # that has the folder's weights
    pulled: ollama_store.OllamaModel | None = None  # that the file belongs to


def open_model(
    name: str, revision: str | None = None, token: str | None = None, target: Callable[[], Checkpoint] | None = None
) -> Checkpoint:
    """A head opens only as the draft of a `target`."""
    path, repository, pulled = _find(name, revision, token)

    def target_of_head() -> Checkpoint:
        if target is None:
            raise ModelError(
                f"{name} is a head that drafts for another model, and cannot run alone; give it as the draft"
            )
        return target()

    if path.is_dir():
        if opening.is_head_folder(path):
            return opening.open_head_folder(name, path, repository, target_of_head())
        if kind := encoder_kind(path):
            raise IsEncoder(EncoderFiles(name, kind, path, repository))
        return FolderCheckpoint(name, path, repository)
    header = read_header(path)
    if opening.is_head_file(header):
        return opening.open_head_file(name, path, target_of_head())
    checkpoint = GgufCheckpoint(name, path, header)
    if pulled:
        checkpoint.generation_config = {**checkpoint.generation_config, **pulled.generation_config}
        checkpoint.system = pulled.system
    return checkpoint


def _find(name: str, revision: str | None, token: str | None) -> _Found:
    path = Path(name).expanduser().absolute()
    if path.is_file():
        if first_bytes(path).startswith(MAGIC):  # an Ollama blob has no extension to go by
            return _Found(path)
        raise ModelError(f"{name} is no GGUF file; for safetensors, give the folder that holds config.json")
    if path.is_dir():
        files = [] if any(path.glob("*.safetensors")) else pick([file.name for file in path.iterdir()], None)
        if len(files) > 1:
            raise ModelError(f"{name} holds several GGUF models; name one of {', '.join(files)}")
        return _Found(path / files[0] if files else path)
    if pulled := ollama_store.find(name):
        return _Found(pulled.weights, pulled=pulled)
    match = hub.ID.fullmatch(name)
    if not match or match[1].lower().endswith(".gguf"):
        raise ModelError(f"model {name!r} not found: there is no such folder or file, and it is no hub id")
    if match[2] and "/" not in match[1]:
        places = " or ".join(map(str, ollama_store.stores()))
        close = suggestion(name, ollama_store.names())
        raise ModelError(f"model {name!r} not found in {places}: `ollama pull` fetches it{close}")
    return _find_on_hub(name, hub.Repository(match[1], revision, token), match[2])


def _find_on_hub(name: str, repository: hub.Repository, quantization: str | None) -> _Found:
    # A repository may hold both formats, and its bare name then means the safetensors.
    if not quantization and not repository.name.upper().endswith("GGUF"):
        try:
            folder = repository.folder()
        except ModelError:
            if not repository.cached_gguf_names():
                raise
        else:
            if any((folder / file).exists() for file in ("config.json", "adapter_config.json")):
                return _Found(folder, repository)

    def check(headers: list[Header]) -> None:
        if not opening.is_head_file(headers[0]):
            read_contents(name, headers)

    return _Found(repository.gguf(quantization, check))
