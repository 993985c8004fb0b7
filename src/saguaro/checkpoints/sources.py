"""From what a user names to a checkpoint: a folder, a GGUF file, a name in Ollama's store, or a hub id."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from saguaro.checkpoints import hub, ollama_store
from saguaro.checkpoints.adapter import OWN, Adapter
from saguaro.checkpoints.adapters import peft
from saguaro.checkpoints.adapters.gguf import open_gguf
from saguaro.checkpoints.checkpoint import Checkpoint, errors_about
from saguaro.checkpoints.encoders import EncoderFiles, IsEncoder, encoder_kind
from saguaro.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, first_bytes, read_json
from saguaro.checkpoints.folder import FolderCheckpoint, eos_ids_of
from saguaro.checkpoints.gguf.checkpoint import GgufCheckpoint, read_contents
from saguaro.checkpoints.gguf.header import MAGIC, Header, read_header
from saguaro.checkpoints.gguf.names import pick
from saguaro.checkpoints.heads import opening
from saguaro.checkpoints.towers import GgufTower
from saguaro.errors import ModelError
from saguaro.models.blocks.recurrent import DeltaNet
from saguaro.options import suggestion


class _Found(NamedTuple):
    path: Path  # a folder, or a GGUF file
    repository: hub.Repository | None = None  # that has its other files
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
        if peft.is_adapter_folder(path, repository is not None):
            return _adapted_model(name, path, repository, token)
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
        if "adapter" in pulled.layers:
            checkpoint.adapters = {OWN: open_adapter(str(pulled.layers["adapter"]), checkpoint)}
    holds_tower = any(key.startswith("v.") for key in header.entries)
    projector = path if holds_tower else pulled.layers.get("projector") if pulled else None
    checkpoint.tower = GgufTower(path, projector, repository)
    return checkpoint


def open_adapter(name: str, base: Checkpoint, token: str | None = None) -> Adapter:
    path, repository, _ = _find(name, None, token, is_adapter=True)
    with errors_about(f"the adapter {name}"):
        if path.is_dir():
            if not (path / ADAPTER_CONFIG).exists():
                raise ModelError(f"it has no {ADAPTER_CONFIG}")
            peft.check_base(path, base)
            adapter = _open_peft(name, path, repository, base)
        else:
            adapter = open_gguf(name, path, base)
        _check_order_of_heads(adapter, base, is_gguf=not path.is_dir())
        return adapter


def adapter_folder_of(name: str, token: str | None) -> Path | None:
    path, _, _ = _find(name, None, token, is_adapter=True)
    return path if path.is_dir() else None


def take_own_files(checkpoint: Checkpoint, folder: Path) -> None:
    """A fine-tune may bring its own chat template and end tokens."""
    if (folder / "tokenizer.json").exists():
        checkpoint.tokenizer_source = folder
    if (folder / "generation_config.json").exists():
        checkpoint.generation_config = read_json(folder / "generation_config.json")
        checkpoint.eos_ids |= eos_ids_of(checkpoint.generation_config, {})


def _adapted_model(name: str, folder: Path, repository: hub.Repository | None, token: str | None) -> Checkpoint:
    """The base lies in the same folder, or the adapter names it."""
    base: Checkpoint
    with errors_about(name):
        peft.check_config(folder)
        if peft.has_own_base(folder, repository is not None):
            base = FolderCheckpoint(name, folder, repository)
        elif (source := peft.base_name(folder)) is None:
            raise ModelError("it is an adapter that names no base; give the base as the model, and this as lora")
        else:
            base = _open_base(source, token)
            take_own_files(base, folder)
        base.adapters = {OWN: _open_peft(name, folder, repository, base)}
        _check_order_of_heads(base.adapters[OWN], base, is_gguf=False)
    return base


def _open_base(source: str, token: str | None) -> Checkpoint:
    try:
        path, repository, _ = _find(source, None, token)
        if path.is_dir() and peft.is_adapter_folder(path, repository is not None):
            raise ModelError(f"{source} is an adapter too")
        return open_model(source, None, token)
    except ModelError as error:
        raise ModelError(f"its base cannot be opened ({error}); give a base as the model, and this as lora") from None


def _open_peft(name: str, folder: Path, repository: hub.Repository | None, base: Checkpoint) -> Adapter:
    if repository:
        peft.check_config(folder)
        repository.fetch_any(folder, [ADAPTER_WEIGHTS])
    return peft.open_peft(name, folder, base)


def _check_order_of_heads(adapter: Adapter, base: Checkpoint, is_gguf: bool) -> None:
    """llama.cpp's converters reorder the value heads of a delta net that has more of them than key heads."""
    if is_gguf == isinstance(base, GgufCheckpoint):
        return
    for name in adapter.changes:
        mixer = None if name.layer is None else base.architecture.layers[name.layer].mixer
        if (
            isinstance(mixer, DeltaNet)
            and mixer.value_heads > mixer.key_heads
            and name.role.startswith(("ssm", "attn"))
        ):
            raise ModelError("it changes a delta net, so it and its base must both be GGUF, or both safetensors")


def _find(name: str, revision: str | None, token: str | None, is_adapter: bool = False) -> _Found:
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
    return _find_on_hub(name, hub.Repository(match[1], revision, token), match[2], is_adapter)


def _find_on_hub(name: str, repository: hub.Repository, quantization: str | None, is_adapter: bool) -> _Found:
    # A repository may hold both formats, and its bare name then means the safetensors.
    if not quantization and not repository.name.upper().endswith("GGUF"):
        try:
            folder = repository.folder()
        except ModelError:
            if not repository.cached_gguf_names():
                raise
        else:
            if any((folder / file).exists() for file in ("config.json", ADAPTER_CONFIG)):
                return _Found(folder, repository)

    def check(headers: list[Header]) -> None:
        if not (is_adapter or opening.is_head_file(headers[0])):
            read_contents(name, headers)

    return _Found(repository.gguf(quantization, check), repository)
