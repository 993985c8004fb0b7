"""A folder as transformers saves it: config.json, and safetensors that are read one tensor at a time."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from saguaro.checkpoints.checkpoint import Checkpoint, errors_about, fingerprint_of
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.files import SINGLE_FILE, first_bytes, has_weights, read_json, weight_files
from saguaro.checkpoints.generation import SUPPRESSING_KEYS
from saguaro.checkpoints.hub import Repository
from saguaro.checkpoints.number_types import safetensors_type
from saguaro.checkpoints.quantized.joining import with_matrices_joined
from saguaro.checkpoints.quantized.scheme import read_scheme
from saguaro.checkpoints.tensor_index import TensorIndex
from saguaro.checkpoints.towers import FolderTower
from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping, JsonObject
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Cut, Name
from saguaro.models.naming import SAFETENSORS
from saguaro.models.registry import read_config
from saguaro.ops.blocks import AnyTensor, Encoding

# Where the decoder's tensors lie: in a text model, and in the layouts that multimodal ones have had.
ROOTS = ("model.", "model.text_model.", "model.language_model.", "language_model.model.")


class FolderCheckpoint(Checkpoint):
    def __init__(self, name: str, folder: Path, repository: Repository | None = None) -> None:
        self.name = name
        self._repository = repository
        self._entries: Mapping[str, Entry] | None = None
        self._index: TensorIndex | None = None
        self.location = self.tokenizer_source = folder
        config = read_json(folder / "config.json")
        with errors_about(name):
            self.family, self.architecture = read_config(config)
            self._scheme = read_scheme(folder, config)
        if isinstance(config.get("vision_config"), dict):
            self.tower = FolderTower(folder, config, repository, self.fetch_entries)
        config = _with_text_config(config)
        generation_path = folder / "generation_config.json"
        in_config = {key: config[key] for key in SUPPRESSING_KEYS if key in config}
        self.generation_config = read_json(generation_path) if generation_path.exists() else in_config
        self.eos_ids = eos_ids_of(self.generation_config, config)
        declared = str(config.get("dtype") or config.get("torch_dtype"))
        self.dtype = declared if declared in ("float32", "float16") else "bfloat16"

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.location / name for name in weight_files(self.location)) + repr(self._scheme or "")

    def fetch(self, before_download: Callable[[], object]) -> None:
        if self._repository and not has_weights(self.location):
            before_download()
        self.fetch_index()

    def tensor(self, name: Name, rows: Cut | None = None, columns: Cut | None = None, expert: int = 0) -> AnyTensor:
        return self.fetch_index().read(name, rows, columns, expert)

    @property
    def is_quantized(self) -> bool:
        return self._scheme is not None and not self._scheme.only_experts

    def quantized_encodings(self) -> Mapping[Name, Encoding]:
        """Until the weights are here, it is what the config suggests."""
        scheme, tensors = self._scheme, self.architecture.tensors
        if scheme is None:
            return {}
        if has_weights(self.location):
            types = {name: self.fetch_index().entry(name).type for name in tensors}
            return {name: stored.encoding for name, stored in types.items() if stored.is_quantized}
        matrices = (name for name, needed in tensors.items() if needed.kind == "matrix")
        return {name: scheme.encoding for name in matrices if tensors[name].experts or not scheme.only_experts}

    def has_own_head(self) -> bool:
        """A config may say tied and yet store a different head. Transformers then uses that head."""
        import torch

        if not self.architecture.tied:
            return True
        index = self.fetch_index()
        if not index.find(HEAD) or index.entry(HEAD) == index.entry(EMBEDDING):
            return False
        if index.entry(HEAD).type.is_quantized or index.entry(EMBEDDING).type.is_quantized:
            return True
        return not torch.equal(torch.as_tensor(self.tensor(HEAD)), torch.as_tensor(self.tensor(EMBEDDING)))

    def fetch_entries(self) -> Mapping[str, Entry]:
        """Every tensor in the files, by its stored name. The first call downloads the files if need be."""
        if self._entries is None:
            if self._repository and not has_weights(self.location):
                self._repository.fetch_weights(self.location)
            entries = safetensors_in(self.location)
            with errors_about(self.name):
                self._entries = with_matrices_joined(entries, self._scheme) if self._scheme else entries
        return self._entries

    def fetch_index(self) -> TensorIndex:
        """The first call checks the files against the config, and learns from them the weights' real type."""
        if self._index is None:
            index = self._checked_index(dict(self.fetch_entries()))
            self.dtype = index.entry(EMBEDDING).type.dtype
            self._index = index
        return self._index

    def _checked_index(self, entries: dict[str, Entry]) -> TensorIndex:
        root = next((root for root in ROOTS if any(key.startswith(f"{root}layers.") for key in entries)), ROOTS[0])
        prefix = prefix_under(root)
        head_root = prefix(HEAD)
        # A tied model may store its one table under the head's name alone.
        if self.architecture.tied and f"{head_root}lm_head.weight" in entries:
            entries.setdefault(f"{root}embed_tokens.weight", entries[f"{head_root}lm_head.weight"])

        index = TensorIndex(self.architecture, entries, {**SAFETENSORS, **self.family.names}, prefix)
        with errors_about(self.name):
            names = list(self.architecture.tensors)
            if index.find(HEAD):
                names.append(HEAD)
            used = {key for name in names for key in index.check(name, "config.json")}
            if self._scheme and self._scheme.is_reordered and index.entry(EMBEDDING).type.is_quantized:
                raise ModelError("its embedding is quantised with reordered groups, which is not supported")
            self._refuse_unused(self._in_layers(entries, root), used)
        return index

    def _refuse_unused(self, layers: Mapping[str, Entry], used: set[str]) -> None:
        """A tensor of a layer that nothing asked for means arithmetic that we would leave out."""
        for key in sorted(layers.keys() - used):
            entry = layers[key]
            if key.endswith(".weight") or (key.endswith(".bias") and _is_nonzero(entry)):
                raise ModelError(
                    f"it holds the tensor {key}, which its config.json does not ask for; if the model needs it, "
                    "the config lacks a setting such as attention_bias, or names the wrong model_type"
                )

    def _in_layers(self, entries: Mapping[str, Entry], root: str) -> dict[str, Entry]:
        """A layer that borrows its keys and values may store projections for them all the same."""
        indices = range(len(self.architecture.layers))
        caches = self.architecture.caches()
        inside = tuple(f"{root}layers.{layer}." for layer in indices)
        spare = tuple(f"{inside[layer]}self_attn.{part}_" for layer in indices if layer not in caches for part in "kv")
        return {key: entry for key, entry in entries.items() if key.startswith(inside) and not key.startswith(spare)}


def prefix_under(root: str) -> Callable[[Name], str]:
    """What stands before a tensor's name within its layer."""

    def prefix(name: Name) -> str:
        if name.layer is not None:
            return f"{root}layers.{name.layer}."
        if name == HEAD:
            return root.removesuffix("model.") if root == ROOTS[-1] else ""
        return root

    return prefix


def _is_nonzero(entry: Entry) -> bool:
    return bool(np.fromfile(entry.path, np.uint8, entry.end - entry.start, offset=entry.start).any())


def _with_text_config(config: JsonObject) -> JsonObject:
    """A multimodal config's own settings, with those of its text model wherever it has none."""
    text = config.get("text_config")
    inner = text if isinstance(text, dict) else {}
    return inner | {key: value for key, value in config.items() if value is not None}


def eos_ids_of(generation_config: JsonMapping, config: JsonMapping) -> frozenset[int]:
    given = generation_config.get("eos_token_id")
    if given is None:
        given = config.get("eos_token_id")
    ids = given if isinstance(given, list) else [given]
    return frozenset(token for token in ids if isinstance(token, int))


def safetensors_in(folder: Path) -> dict[str, Entry]:
    """Every tensor in a folder's weight files, by its stored name."""
    return {key: entry for name in weight_files(folder) for key, entry in safetensors_entries(folder / name).items()}


def safetensors_entries(path: Path) -> dict[str, Entry]:
    if not path.is_file():
        remedy = (
            "pickles such as .bin are never read, so convert them" if path.name == SINGLE_FILE else "fetch it again"
        )
        raise ModelError(f"the weight file {path} is missing; {remedy}")
    length = int.from_bytes(first_bytes(path)[:8], "little")
    try:
        # The library checks the header against the file, but does not tell where a tensor lies.
        with safe_open(path, "numpy"), open(path, "rb") as file:
            file.seek(8)
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise ModelError(f"the weight file {path} is truncated or damaged; fetch it again ({error})") from None
    header.pop("__metadata__", None)
    return {
        key: Entry(path, tuple(own["shape"]), safetensors_type(own["dtype"]), 8 + length + own["data_offsets"][0])
        for key, own in header.items()
    }
