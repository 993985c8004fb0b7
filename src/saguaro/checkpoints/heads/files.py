"""The tensors in a head's own folder: safetensors, or the pickle that EAGLE's authors publish."""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Ints
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.files import first_bytes, has_weights
from saguaro.checkpoints.folder import safetensors_in
from saguaro.checkpoints.hub import Repository
from saguaro.checkpoints.number_types import NumberType, safetensors_type
from saguaro.errors import ModelError
from saguaro.ops.blocks import Encoding

if TYPE_CHECKING:
    from torch import Tensor

PICKLE = "pytorch_model.bin"

_TYPE_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32"}
# Only lists of token ids may have these.
_WHOLE_NUMBERS = {
    "I64": NumberType("I64", 1, 8, Encoding(number="int64")),
    "I32": NumberType("I32", 1, 4, Encoding(number="int32")),
}


@dataclass(frozen=True, kw_only=True)
class _Pickled(Entry):
    tensor: "Tensor" = field(compare=False)

    def byte_rows(self, rows: Ints, row_bytes: int) -> NDArray[np.uint8]:
        import torch

        flat = self.tensor.detach().contiguous().view(math.prod(self.shape))
        return flat.view(torch.uint8).numpy().reshape(-1, row_bytes)[rows]


def folder_entries(
    folder: Path, repository: Repository | None, before_download: Callable[[], object]
) -> dict[str, Entry]:
    if repository and not has_weights(folder) and not (folder / PICKLE).exists():
        before_download()
        repository.fetch_weights(folder, otherwise=PICKLE)
    if not has_weights(folder) and (folder / PICKLE).exists():
        entries = _pickled_entries(folder / PICKLE)
    else:
        entries = safetensors_in(folder)
    for key, entry in entries.items():
        if len(entry.shape) == 1 and entry.type.name in _WHOLE_NUMBERS:
            entries[key] = replace(entry, type=_WHOLE_NUMBERS[entry.type.name])
    return entries


def _pickled_entries(path: Path) -> dict[str, Entry]:
    """With `weights_only`, torch builds tensors and plain containers, and runs nothing that the file names."""
    import torch

    first_bytes(path)
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError):
        raise ModelError(f"the weight file {path} is damaged, or holds more than tensors; fetch it again") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise ModelError(f"the weight file {path} holds more than tensors by name")
    entries: dict[str, Entry] = {}
    for key, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        kind = safetensors_type(_TYPE_NAMES.get(dtype, dtype))
        entries[str(key)] = _Pickled(path, tuple(tensor.shape), kind, start=0, tensor=tensor)
    return entries
