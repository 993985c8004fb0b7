"""An adapter as llama.cpp's convert_lora_to_gguf.py writes it."""

from pathlib import Path

from saguaro.checkpoints.adapter import Adapter, Change, matched
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.gguf.checkpoint import layer_prefix
from saguaro.checkpoints.gguf.header import read_header
from saguaro.errors import ModelError
from saguaro.models.naming import GGUF
from saguaro.models.registry import bad_settings_explained, find_family


def open_gguf(name: str, path: Path, base: Checkpoint) -> Adapter:
    metadata, entries = read_header(path)
    if metadata.get("general.type") != "adapter" or metadata.get("adapter.type") != "lora":
        raise ModelError("it is no LoRA adapter")
    if metadata.get("adapter.alora.invocation_tokens"):
        raise ModelError("only plain LoRA is supported, and this adapter has alora_invocation_tokens")
    kind = metadata.get("general.architecture")
    if base.family.gguf_architectures and kind not in base.family.gguf_architectures:
        raise ModelError(f"it is for another base, of the architecture {kind!r}")
    stored: dict[str, Change] = {}
    for key, entry in entries.items():
        target, _, part = key.partition(".lora_")
        change = stored.get(target, Change())
        if part == "a":
            with bad_settings_explained():
                rank = entry.shape[target == "token_embd.weight"]
                change = change._replace(down=entry, scale=float(metadata.get("adapter.lora.alpha") or rank) / rank)
        else:
            change = change._replace(up=entry) if part == "b" else change._replace(replacement=entry)
        stored[target] = change
    naming = {**GGUF, **find_family(kind, lambda family: family.gguf_architectures).gguf_names}
    return Adapter(name, [path], base.architecture, *matched(base.architecture, stored, naming, layer_prefix))
