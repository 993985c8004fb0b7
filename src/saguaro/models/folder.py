"""A folder as transformers saves it: config.json, and safetensors that are read one tensor at a time."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping, JsonObject
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Cut, Name
from saguaro.models.checkpoint import Checkpoint, fingerprint_of
from saguaro.models.entries import Entry
from saguaro.models.family import read_config
from saguaro.models.files import SINGLE_FILE, first_bytes, has_weights, read_json, weight_files
from saguaro.models.hub import Repository
from saguaro.models.naming import SAFETENSORS
from saguaro.models.number_types import SAFETENSORS_MXFP4, safetensors_type
from saguaro.models.tensor_index import TensorIndex
from saguaro.ops.blocks import Blocks, Encoding

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

# Where the decoder's tensors lie: in a text model, and in the layouts that multimodal ones have had.
_ROOTS = ("model.", "model.language_model.", "language_model.model.")


class FolderCheckpoint(Checkpoint):
    def __init__(self, name: str, folder: Path, repository: Repository | None = None) -> None:
        self.name = name
        self._repository = repository
        self._entries: Mapping[str, Entry] | None = None
        self._index: TensorIndex | None = None
        self.location = self.tokenizer_source = folder
        _refuse_adapter(name, folder)
        config = read_json(folder / "config.json")
        try:
            self.family, self.architecture = read_config(config)
            self._has_mxfp4 = _has_mxfp4(config)
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None
        config = _with_text_config(config)
        generation_path = folder / "generation_config.json"
        self.generation_config = read_json(generation_path) if generation_path.exists() else {}
        self.eos_ids = _eos_ids(self.generation_config, config)
        declared = str(config.get("dtype") or config.get("torch_dtype"))
        self._dtype = declared if declared in ("float32", "float16") else "bfloat16"

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.location / name for name in weight_files(self.location))

    def fetch(self, before_download: Callable[[], object]) -> None:
        if self._repository and not has_weights(self.location):
            before_download()
        self._fetch_index()

    def tensor(
        self, name: Name, rows: Cut | None = None, columns: Cut | None = None, expert: int = 0
    ) -> "Tensor | Blocks":
        return self._fetch_index().read(name, rows, columns, expert)

    def stored_name(self, name: Name) -> str:
        return self._fetch_index().expected(name).key_of(0)

    def quantized_encodings(self) -> Mapping[Name, Encoding]:
        stacks = (name for name, needed in self.architecture.tensors.items() if needed.experts and not name.is_bias)
        return dict.fromkeys(stacks, SAFETENSORS_MXFP4.encoding) if self._has_mxfp4 else {}

    def has_own_head(self) -> bool:
        """A config may say tied and yet store a different head. Transformers then uses that head."""
        import torch

        if not self.architecture.tied:
            return True
        index = self._fetch_index()
        if not index.find(HEAD) or index.entry(HEAD) == index.entry(EMBEDDING):
            return False
        return not torch.equal(torch.as_tensor(self.tensor(HEAD)), torch.as_tensor(self.tensor(EMBEDDING)))

    def fetch_entries(self) -> Mapping[str, Entry]:
        """Every tensor in the files, by its stored name. The first call downloads the files if need be."""
        if self._entries is None:
            if self._repository and not has_weights(self.location):
                self._repository.fetch_weights(self.location)
            self._entries = _with_mxfp4_joined(safetensors_in(self.location))
        return self._entries

    def _fetch_index(self) -> TensorIndex:
        """The first call checks the files against the config, and learns from them the weights' real type."""
        if self._index is None:
            index = self._checked_index(dict(self.fetch_entries()))
            self._dtype = index.entry(EMBEDDING).type.dtype
            self._index = index
        return self._index

    def _checked_index(self, entries: dict[str, Entry]) -> TensorIndex:
        root = next((root for root in _ROOTS if any(key.startswith(f"{root}layers.") for key in entries)), _ROOTS[0])
        head_root = root.removesuffix("model.") if root == _ROOTS[-1] else ""
        # A tied model may store its one table under the head's name alone.
        if self.architecture.tied and f"{head_root}lm_head.weight" in entries:
            entries.setdefault(f"{root}embed_tokens.weight", entries[f"{head_root}lm_head.weight"])

        def prefix(name: Name) -> str:
            if name.layer is not None:
                return f"{root}layers.{name.layer}."
            return head_root if name == HEAD else root

        index = TensorIndex(self.architecture, entries, {**SAFETENSORS, **self.family.names}, prefix)
        try:
            names = list(self.architecture.tensors)
            if index.find(HEAD):
                names.append(HEAD)
            used = {key for name in names for key in index.check(name, "config.json")}
        except ModelError as error:
            raise ModelError(f"{self.name}: {error}") from None
        self._warn_of_unused_bias(entries, used)
        return index

    def _warn_of_unused_bias(self, entries: Mapping[str, Entry], used: set[str]) -> None:
        for key in entries:
            if key not in used and key.endswith(".bias") and key.removesuffix("bias") + "weight" in used:
                logger.warning(
                    "%s holds %s, which its config.json does not ask for, so it is not used.", self.name, key
                )
                return


def _with_text_config(config: JsonObject) -> JsonObject:
    """A multimodal config's own settings, with those of its text model wherever it has none."""
    text = config.get("text_config")
    inner = text if isinstance(text, dict) else {}
    return inner | {key: value for key, value in config.items() if value is not None}


def _eos_ids(generation_config: JsonMapping, config: JsonMapping) -> frozenset[int]:
    given = generation_config.get("eos_token_id")
    if given is None:
        given = config.get("eos_token_id")
    ids = given if isinstance(given, list) else [given]
    return frozenset(token for token in ids if isinstance(token, int))


def _refuse_adapter(name: str, folder: Path) -> None:
    if (folder / "adapter_config.json").exists() and not ((folder / "config.json").exists() and has_weights(folder)):
        raise ModelError(
            f"{name} holds only a LoRA adapter, not a whole model; merge it into its base model first, with peft's "
            "AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().save_pretrained(folder)"
        )


def _has_mxfp4(config: JsonMapping) -> bool:
    """Refuses every other way in which a checkpoint can be quantised."""
    described = config.get("quantization_config") or config.get("quantization")
    method = described.get("quant_method", "mlx") if isinstance(described, dict) else described
    if described and method != "mxfp4":
        raise ModelError(
            f"the checkpoint is already quantised, as {method}, which is not supported; "
            "use a GGUF of the model, or the original with the quantization option"
        )
    return bool(described)


def safetensors_in(folder: Path) -> dict[str, Entry]:
    """Every tensor in a folder's weight files, by its stored name."""
    return {key: entry for name in weight_files(folder) for key, entry in _safetensors_entries(folder / name).items()}


def _safetensors_entries(path: Path) -> dict[str, Entry]:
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


def _with_mxfp4_joined(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Such a tensor is stored as two: NAME_blocks, with 16 bytes for each block, and NAME_scales, with one."""
    for key, codes in entries.items():
        scales = entries.get(key.removesuffix("_blocks") + "_scales")
        if not (scales and scales.shape):
            continue
        if codes.shape == (*scales.shape, 16) and codes.type.name == scales.type.name == "U8":
            shape = (*scales.shape[:-1], scales.shape[-1] * SAFETENSORS_MXFP4.weights)
            entries[key] = replace(codes, shape=shape, type=SAFETENSORS_MXFP4, scales=scales)
    return entries
