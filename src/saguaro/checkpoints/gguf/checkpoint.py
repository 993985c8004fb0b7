"""A GGUF model, in one file or several, seen as the transformers checkpoint that it was made from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from saguaro.checkpoints.checkpoint import Checkpoint, errors_about, fingerprint_of
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.gguf.config import common_config, refuse_unread
from saguaro.checkpoints.gguf.header import Header, read_header
from saguaro.checkpoints.gguf.names import split_names
from saguaro.checkpoints.gguf.ollama import in_llama_cpp_layout
from saguaro.checkpoints.tensor_index import TensorIndex
from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.weights import Cut, Name
from saguaro.models.config import Config
from saguaro.models.family import Family, GgufFile
from saguaro.models.naming import GGUF
from saguaro.models.registry import bad_settings_explained, describe, find_family
from saguaro.ops.blocks import AnyTensor, Encoding

# Where a file keeps each key of a generation config.
_GENERATION_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "xtc_probability": "general.sampling.xtc_probability",
    "mirostat": "general.sampling.mirostat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}
# A file names one end token. llama.cpp also stops at these, and files rely on that.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")
_HEADS = ("eagle3", "dflash", "gemma4-assistant")
_ROPE_DIVISORS = "rope_freqs.weight"


class Contents(NamedTuple):
    family: Family
    architecture: Architecture
    tensors: TensorIndex
    header: Header  # of all the model's files together, in llama.cpp's layout


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, path: Path, header: Header) -> None:
        """`header` is that of the file at `path`."""
        self._paths = [path.with_name(part) for part in split_names(path.name)]
        for part in self._paths:
            if not part.is_file():
                raise ModelError(f"the weight file {part} is missing; a split model needs all its parts in one folder")
        headers = [header if part == path else read_header(part) for part in self._paths]
        stored = _all_entries(headers)
        _refuse_truncated(stored.values())
        contents = read_contents(name, headers, _rope_divisors(stored))
        metadata, self._entries = contents.header
        # A type of Ollama's own has a size only now.
        _refuse_truncated(self._entries.values())
        self.name = name
        self.location = self._paths[0]
        self.tokenizer_source = metadata
        self.family = contents.family
        self.architecture = contents.architecture
        self.index = contents.tensors
        types = {name: self.index.entry(name).type for name in self.architecture.tensors}
        self._encodings = {name: kind.encoding for name, kind in types.items() if kind.is_quantized}
        matrices = (name for name, needed in self.architecture.tensors.items() if needed.kind == "matrix")
        self.dtype = next(types[name].dtype for name in matrices if name.layer == 0)
        self.generation_config = {ours: metadata[key] for ours, key in _GENERATION_KEYS.items() if key in metadata}
        self.eos_ids = _end_ids(metadata, (*_END_TOKENS, *self.family.end_tokens), self.architecture.vocab)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self._paths)

    @property
    def is_quantized(self) -> bool:
        return bool(self._encodings)

    def fetch_entries(self) -> Mapping[str, Entry]:
        """Every tensor in the files, by the name that llama.cpp gives it."""
        return self._entries

    def quantized_encodings(self) -> dict[Name, Encoding]:
        return self._encodings

    def tensor(self, name: Name, rows: Cut | None = None, columns: Cut | None = None, expert: int = 0) -> AnyTensor:
        return self.index.read(name, rows, columns, expert)


def read_contents(name: str, headers: Sequence[Header], rope_divisors: list[float] | None = None) -> Contents:
    """Refuses whatever cannot run. It needs nothing but the headers, so it can come before a download."""
    with errors_about(name), bad_settings_explained():
        return _read_contents(headers, rope_divisors)


def _read_contents(headers: Sequence[Header], rope_divisors: list[float] | None) -> Contents:
    header = in_llama_cpp_layout(Header(headers[0].metadata, _all_entries(headers)))
    metadata, entries = header
    if metadata.get("split.count", 0) not in (0, len(headers)):
        raise ModelError("it is one part of a split model; keep the parts' names, such as -00001-of-00002.gguf")
    if metadata.get("general.type") == "adapter":
        raise ModelError("it is only a LoRA adapter; name its base as the model, and give this file as lora (--lora)")
    kind = metadata.get("general.architecture")
    if kind in _HEADS:
        raise ModelError(
            f"it is a head of the kind {kind!r}, and in GGUF only MTP heads are supported; use its safetensors"
        )
    family = find_family(kind, lambda one: one.gguf_architectures)
    own = Config({key.removeprefix(f"{kind}."): value for key, value in metadata.items() if key.startswith(f"{kind}.")})
    file = GgufFile(own, {key: entry.shape for key, entry in entries.items()})
    common = common_config(file, rope_divisors)
    config = Config(common | dict(family.gguf_config(file, common)), family.defaults)
    architecture = describe(family, config)
    refuse_unread(metadata, own, config)

    def indexed(shape: Architecture) -> TensorIndex:
        return TensorIndex(shape, entries, {**GGUF, **family.gguf_names}, layer_prefix)

    # Only its tensors say which biases a file has.
    index = indexed(architecture)
    matrices = (name for name, needed in architecture.tensors.items() if len(needed.shape) == 2)
    architecture = replace(architecture, biased=frozenset(name.role for name in matrices if index.find(name.bias)))
    index = indexed(architecture)
    used = {key for name in architecture.tensors for key in index.check(name, "the metadata")}
    _refuse_unused(set(entries) - used - {_ROPE_DIVISORS}, architecture)
    return Contents(family, architecture, index, header)


def _refuse_truncated(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.end > entry.path.stat().st_size:
            raise ModelError(
                f"{entry.path} is truncated or damaged: its header claims more than it holds; fetch it again"
            )


def _refuse_unused(keys: set[str], architecture: Architecture) -> None:
    """A tensor of the decoder that nothing asked for means arithmetic that we would leave out."""
    caches = architecture.caches()
    layers = range(len(architecture.layers))
    # A layer that borrows its keys and values may store projections for them all the same.
    spare = tuple(f"blk.{layer}.attn_{part}" for layer in layers if layer not in caches for part in "kv")
    in_decoder = (*(f"blk.{layer}." for layer in layers), "output", "token_embd", "rope_")
    if unused := sorted(key for key in keys if key.startswith(in_decoder) and not key.startswith(spare)):
        raise ModelError(f"it holds the tensor {unused[0]}, which is not supported in this architecture")


def layer_prefix(name: Name) -> str:
    return "" if name.layer is None else f"blk.{name.layer}."


def _all_entries(headers: Sequence[Header]) -> dict[str, Entry]:
    return {key: entry for header in headers for key, entry in header.entries.items()}


def _rope_divisors(entries: Mapping[str, Entry]) -> list[float] | None:
    """GGUF stores Llama 3's rope scaling, and Gemma 4's pairs that do not turn, as a divisor for each frequency."""
    if (entry := entries.get(_ROPE_DIVISORS)) is None:
        return None
    if entry.type.name != "F32" or len(entry.shape) != 1 or not entry.shape[0]:
        raise ModelError(f"{entry.path} is damaged: {_ROPE_DIVISORS} is no vector of floats; fetch it again")
    divisors: list[float] = entry.raw(np.arange(entry.shape[0]), 1).view(np.float32).ravel().tolist()
    return divisors


def _end_ids(metadata: JsonMapping, texts: Sequence[str], vocab: int) -> frozenset[int]:
    ids = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    if isinstance(listed := metadata.get("tokenizer.ggml.eos_token_ids"), list):  # only Ollama writes this
        ids += listed
    tokens = metadata.get("tokenizer.ggml.tokens")
    ids += [tokens.index(text) for text in texts if isinstance(tokens, list) and text in tokens]
    return frozenset(token for token in ids if isinstance(token, int) and 0 <= token < vocab)
