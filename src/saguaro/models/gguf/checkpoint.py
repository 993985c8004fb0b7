"""A GGUF model, in one file or several, seen as the transformers checkpoint that it was made from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from saguaro.errors import ModelError
from saguaro.models import architecture as names
from saguaro.models.architecture import Architecture, read_architecture
from saguaro.models.checkpoint import Checkpoint, fingerprint_of
from saguaro.models.gguf.header import Entry, read_header
from saguaro.models.gguf.names import split_names
from saguaro.models.gguf.types import TYPES, name_of
from saguaro.models.shard import Part
from saguaro.ops.quantize import Blocks

_OUTER = {names.EMBEDDING: "token_embd.weight", names.HEAD: "output.weight", names.FINAL_NORM: "output_norm.weight"}
_INNER = {
    **dict(zip(names.QKV, ("attn_q", "attn_k", "attn_v"), strict=True)),
    **dict(zip(names.GATE_UP, ("ffn_gate", "ffn_up"), strict=True)),
    names.ATTENTION_OUT: "attn_output",
    names.DOWN: "ffn_down",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
_CONFIG_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "rope_theta": "rope.freq_base",
}
_ROPE_KEYS = {"rope_type": "type", "factor": "factor", "original_max_position_embeddings": "original_context_length"}
_SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# A file names one end token. llama.cpp also stops at these, and files rely on that.
_END_TOKENS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, path: Path) -> None:
        self._paths = [path.with_name(part) for part in split_names(path.name)]
        for part in self._paths:
            if not part.is_file():
                raise ModelError(f"the weight file {part} is missing; a split model needs all its parts in one folder")
        headers = [read_header(part) for part in self._paths]
        self.name, self.location = name, self._paths[0]
        self.tokenizer_source = metadata = headers[0][0]
        self._entries = {tensor: entry for _, entries in headers for tensor, entry in entries.items()}
        self._interleaved = metadata.get("general.architecture") == "llama"
        try:
            if metadata.get("split.count", 0) not in (0, len(self._paths)):
                raise ModelError("it is one part of a split model; keep the parts' names, such as -00001-of-00002.gguf")
            self.architecture = self._read_architecture(metadata)
            for tensor, shape in self.architecture.tensors().items():
                self._checked(_stored_name(tensor), shape)
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None
        self.generation_config = _present(metadata, "general.sampling.", _SAMPLING_KEYS)
        self.eos_ids = _end_ids(metadata, self.architecture.vocab)

    @property
    def dtype(self) -> torch.dtype:
        return TYPES[self._entries["blk.0.attn_q.weight"].kind].dtype

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self._paths)

    def fetch(self, before_download: Callable[[], object]) -> None:
        """The architecture is in the same file as the weights, so they are here already."""

    def quantized_bits(self) -> dict[str, float]:
        bits = {number: kind.loaded_bits for number, kind in TYPES.items() if kind.unpack}
        kinds = {name: self._entries[_stored_name(name)].kind for name in self.architecture.tensors()}
        return {name: bits[kind] for name, kind in kinds.items() if kind in bits}

    def tensor(self, name: str, part: Part = ()) -> torch.Tensor | Blocks:
        entry = self._entries[_stored_name(name)]
        rows, columns = (*part, slice(None), slice(None))[:2]
        raw = _rows(entry, rows)
        if self._interleaved and any(f"{projection}." in name for projection in names.QKV[:2]):
            # llama.cpp rotates neighbouring dimensions of a head, where we pair its two halves.
            raw = raw.reshape(-1, self.architecture.head_dim // 2, 2, raw.shape[1]).swapaxes(1, 2).reshape(raw.shape)
        values = TYPES[entry.kind].read(raw)
        if isinstance(values, Blocks):
            return values.columns(columns)
        return values[:, columns] if len(entry.shape) == 2 else values[:, 0]

    def _read_architecture(self, metadata: Mapping[str, Any]) -> Architecture:
        family = metadata.get("general.architecture")
        config = dict.fromkeys(_CONFIG_KEYS) | _present(metadata, f"{family}.", _CONFIG_KEYS)
        scaling = _present(metadata, f"{family}.rope.scaling.", _ROPE_KEYS)
        config |= {
            "model_type": family,
            "vocab_size": (self._entries["token_embd.weight"].shape or [0])[0]
            if "token_embd.weight" in self._entries
            else 1,
            "rms_norm_eps": metadata.get(f"{family}.attention.layer_norm_rms_epsilon", 1e-6),
            "tie_word_embeddings": "output.weight" not in self._entries,
            "rope_scaling": None if scaling.get("rope_type") == "none" else scaling,
        }
        shape = read_architecture(config)
        if shape.layers > len(self._entries):
            raise ModelError(f"it claims {shape.layers} layers, but holds {len(self._entries)} tensors; fetch it again")
        if metadata.get(f"{family}.rope.dimension_count", shape.head_dim) != shape.head_dim:
            raise ModelError("rotating only part of each head is not supported")
        if "rope_freqs.weight" in self._entries:  # how Llama 3's scaling is stored
            entry = self._checked("rope_freqs.weight", (shape.head_dim // 2,))
            divisors = torch.as_tensor(TYPES[entry.kind].read(_rows(entry, slice(None)))).flatten()
            frequencies = torch.tensor(shape.rope.frequencies) / divisors
            shape = replace(shape, rope=replace(shape.rope, frequencies=tuple(frequencies.tolist())))
        return replace(
            shape, biased=frozenset(name for name, own in _INNER.items() if f"blk.0.{own}.bias" in self._entries)
        )

    def _checked(self, name: str, shape: tuple[int, ...]) -> Entry:
        entry = self._entries.get(name)
        if entry is None:
            raise ModelError(f"the weights lack the tensor {name}; fetch the model again")
        if entry.kind not in TYPES:
            raise ModelError(
                f"{name} has the type {name_of(entry.kind)}, which is not supported; use a file such as Q4_K_M, "
                f"made only of {', '.join(kind.name for kind in TYPES.values())}"
            )
        kind = TYPES[entry.kind]
        if entry.shape != shape or (shape[1] if len(shape) == 2 else 1) % kind.weights:
            raise ModelError(f"{name} is {kind.name} of shape {entry.shape}, but the metadata implies {shape}")
        if entry.start + math.prod(shape) // kind.weights * kind.size > entry.path.stat().st_size:
            raise ModelError(
                f"{entry.path} is truncated or damaged: its header claims more than it holds; fetch it again"
            )
        return entry


def _rows(entry: Entry, rows: slice) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Read rather than mapped, so that the file does not count as memory in use."""
    kind, (start, stop, _) = TYPES[entry.kind], rows.indices(entry.shape[0])
    width = math.prod(entry.shape[1:]) // kind.weights * kind.size
    return np.fromfile(entry.path, np.uint8, (stop - start) * width, offset=entry.start + start * width).reshape(
        -1, width
    )


def _stored_name(name: str) -> str:
    if name in _OUTER:
        return _OUTER[name]
    _, _, layer, *path, kind = name.split(".")
    return f"blk.{layer}.{_INNER['.'.join(path)]}.{kind}"


def _present(metadata: Mapping[str, Any], prefix: str, keys: Mapping[str, str]) -> dict[str, Any]:
    return {ours: metadata[prefix + theirs] for ours, theirs in keys.items() if prefix + theirs in metadata}


def _end_ids(metadata: Mapping[str, Any], vocab: int) -> frozenset[int]:
    ids = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    tokens = metadata.get("tokenizer.ggml.tokens")
    ids += [tokens.index(text) for text in _END_TOKENS if isinstance(tokens, list) and text in tokens]
    return frozenset(token for token in ids if isinstance(token, int) and 0 <= token < vocab)
