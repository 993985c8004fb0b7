"""Tells a head from a whole model by its config, and opens it for a target."""

from collections.abc import Callable, Iterable
from pathlib import Path

from saguaro.checkpoints.checkpoint import Checkpoint, errors_about
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.files import INDEX, SINGLE_FILE, read_json, weight_files
from saguaro.checkpoints.folder import FolderCheckpoint
from saguaro.checkpoints.gguf.checkpoint import GgufCheckpoint
from saguaro.checkpoints.gguf.header import Header, read_header
from saguaro.checkpoints.heads.checkpoint import HeadCheckpoint
from saguaro.checkpoints.heads.files import folder_entries
from saguaro.checkpoints.hub import Repository
from saguaro.checkpoints.quantized.joining import with_matrices_joined
from saguaro.checkpoints.quantized.scheme import read_scheme
from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models.heads import assistant, dflash, eagle3, mtp
from saguaro.models.heads.head import require_equal
from saguaro.models.registry import bad_settings_explained


def is_head_folder(folder: Path) -> bool:
    if not (folder / "config.json").exists():
        return False
    contents = read_json(folder / "config.json")
    kinds = (assistant.is_assistant, dflash.is_dflash, eagle3.is_eagle3)
    # An EAGLE-3 head with the whole vocabulary may call itself a Llama. A real one would come with a tokenizer.
    is_lone_layer = contents.get("num_hidden_layers") == 1 and not (folder / "tokenizer.json").exists()
    is_bare_llama = is_lone_layer and contents.get("model_type") == "llama"
    return is_bare_llama or "speculators_model_type" in contents or any(is_kind(contents) for is_kind in kinds)


def is_head_file(header: Header) -> bool:
    """llama.cpp's converter can write an MTP head to a file of its own."""
    has_first_layer = any(key.startswith("blk.0.") for key in header.entries)
    return _holds_mtp(header.entries) and not has_first_layer and not header.metadata.get("split.count")


def open_head_folder(name: str, folder: Path, repository: Repository | None, target: Checkpoint) -> HeadCheckpoint:
    contents: JsonMapping = read_json(folder / "config.json")
    rename: Callable[[str], str] = str  # leaves a tensor's name as it is
    with errors_about(name):
        scheme = read_scheme(folder, contents)
        if assistant.is_assistant(contents):
            described = assistant.describe(contents, target.architecture, target.family)
        elif dflash.is_dflash(contents):
            described = dflash.describe(contents, target.architecture)
        elif (kind := contents.get("speculators_model_type", "eagle3")) == "eagle3":
            described = eagle3.describe(contents, target.architecture)
            rename = eagle3.renamed
        elif kind == "dflash":
            described = dflash.describe_in_speculators(contents, target.architecture)
        else:
            raise ModelError(f"of the heads in the speculators format eagle3 and dflash are supported, not {kind!r}")

    def read(before_download: Callable[[], object]) -> dict[str, Entry]:
        entries = folder_entries(folder, repository, before_download)
        with errors_about(name):
            joined = with_matrices_joined(entries, scheme) if scheme else entries
        return {rename(key): entry for key, entry in joined.items()}

    return HeadCheckpoint(name, folder, target, described, read, says_quantized=scheme is not None)


def open_head_file(name: str, path: Path, target: Checkpoint) -> HeadCheckpoint:
    header = read_header(path)
    kind = header.metadata.get("general.architecture")
    with errors_about(name), bad_settings_explained():
        described = mtp.describe_in_gguf(target.family, target.architecture)
        require_equal("architecture", kind, target.family.gguf_architectures[0])
        first_block = min(int(key.split(".")[1]) for key in header.entries if mtp.is_mtp_key(key))
        require_equal("target's depth", first_block, len(target.architecture.layers))
        require_equal("width", header.metadata.get(f"{kind}.embedding_length"), target.architecture.hidden)
        if any(entry.end > path.stat().st_size for entry in header.entries.values()):
            raise ModelError(f"{path} is truncated or damaged; fetch it again")
    return HeadCheckpoint(name, path, target, described, lambda before_download: header.entries)


def open_mtp(target: Checkpoint) -> HeadCheckpoint:
    """The head in the target's own files, or in an `mtp-` file beside its GGUF file."""
    assert isinstance(target, FolderCheckpoint | GgufCheckpoint)
    name = f"the MTP head of {target.name}"
    is_gguf = isinstance(target, GgufCheckpoint)
    with errors_about(target.name):
        describe = mtp.describe_in_gguf if is_gguf else mtp.describe_in_safetensors
        described = describe(target.family, target.architecture)

    def read(before_download: Callable[[], object]) -> dict[str, Entry]:
        target.fetch(before_download)
        if not _holds_mtp(target.fetch_entries()):
            remedy = "give its mtp- file as the draft, as in repo:mtp-Q8_0" if is_gguf else "use the original"
            raise ModelError(f"{target.name} was saved without its MTP head; {remedy}, or use another draft")
        # A multimodal checkpoint may keep it inside the model.
        return {key.replace("model.mtp.", "mtp."): entry for key, entry in target.fetch_entries().items()}

    if is_gguf and not _holds_mtp(target.fetch_entries()) and (beside := _files_beside(target)):
        if len(beside) > 1:
            names = ", ".join(path.name for path in beside)
            raise ModelError(f"several MTP heads lie beside {target.name}; give one as the draft: {names}")
        return open_head_file(str(beside[0]), beside[0], target)
    return HeadCheckpoint(name, target.location, target, described, read)


def has_mtp_head(target: Checkpoint) -> bool:
    """Only the tensors' names can tell, since fine-tuning often drops the head and leaves the config as it was."""
    assert isinstance(target, FolderCheckpoint | GgufCheckpoint)
    if not target.family.has_mtp:
        return False
    if isinstance(target, GgufCheckpoint):
        return _holds_mtp(target.fetch_entries()) or len(_files_beside(target)) == 1
    # A large model has an index, so that it need not be downloaded before it is known to fit.
    if weight_files(target.location) != [SINGLE_FILE]:
        return _holds_mtp(read_json(target.location / INDEX)["weight_map"])
    return _holds_mtp(target.fetch_entries())


def _holds_mtp(keys: Iterable[str]) -> bool:
    return any(map(mtp.is_mtp_key, keys))


def _files_beside(target: Checkpoint) -> list[Path]:
    """The file that is named after the target's, or else all that may hold its head."""
    found = sorted(target.location.parent.glob("mtp-*.gguf"))
    return [path for path in found if path.name == f"mtp-{target.location.name}"] or found
