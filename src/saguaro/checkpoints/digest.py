"""Names a checkpoint by its content, so that the name survives a copy and changes with any weight."""

import contextlib
import hashlib
import re
from pathlib import Path

import xxhash

from saguaro.checkpoints.checkpoint import Checkpoint, fingerprint_of
from saguaro.checkpoints.files import weight_files
from saguaro.checkpoints.gguf.names import split_names
from saguaro.errors import ModelError
from saguaro.storage import cache_path, keep

# Of the digests in the cache.
VERSION = 1
# Beside the weights, these decide what a model writes.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


def content_digest(checkpoint: Checkpoint) -> str:
    """The files are read once. After that the cache has the answer, until one of them is touched."""
    try:
        files = model_files(checkpoint.location)
        kept = cache_path("digests", VERSION, fingerprint_of(files))
        with contextlib.suppress(OSError, ValueError):
            if re.fullmatch(r"[0-9a-f]{16}", digest := kept.read_text()):
                return digest
        digest = xxhash.xxh3_64_hexdigest(b"".join(map(_file_digest, files)))
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or checkpoint.location}: {error.strerror}") from None
    keep(kept, digest.encode())
    return digest


def model_files(location: Path) -> list[Path]:
    if not location.is_dir():
        return [location.with_name(part) for part in split_names(location.name)]
    small = [name for name in _SMALL_FILES if (location / name).exists()]
    return [location / name for name in (*weight_files(location), *small)]


def _file_digest(path: Path) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()
