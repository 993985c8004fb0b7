"""A folder as transformers saves it: config.json, and safetensors that are read one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from saguaro.errors import ModelError
from saguaro.models.architecture import EMBEDDING, HEAD, read_architecture
from saguaro.models.checkpoint import Checkpoint, fingerprint_of
from saguaro.models.files import SINGLE_FILE, first_bytes, has_weights, read_json, weight_files
from saguaro.models.hub import Repository
from saguaro.models.shard import Part

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class FolderCheckpoint(Checkpoint):
    def __init__(self, name: str, folder: Path, repository: Repository | None = None) -> None:
        self.name, self._repository = name, repository
        self.location = self.tokenizer_source = folder
        config, generation = read_json(folder / "config.json"), folder / "generation_config.json"
        try:
            self.architecture = read_architecture(config)
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None
        self.generation_config = read_json(generation) if generation.exists() else {}
        ids = self.generation_config.get("eos_token_id")
        ids = config.get("eos_token_id") if ids is None else ids
        self.eos_ids = frozenset(i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int))
        declared = str(config.get("dtype") or config.get("torch_dtype"))
        self._dtype = {"float32": torch.float32, "float16": torch.float16}.get(declared, torch.bfloat16)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def fingerprint(self) -> str:
        return fingerprint_of({path: None for path, _ in self._index.values()})

    def fetch(self, before_download: Callable[[], object]) -> None:
        if self._repository and not has_weights(self.location):
            before_download()
        self._index  # noqa: B018

    def tensor(self, name: str, part: Part = ()) -> torch.Tensor:
        path, stored_name = self._index[name]
        # Opened anew each time: a file that stayed mapped would count as memory in use.
        with _opened(path) as file:
            tensor: torch.Tensor = file.get_slice(stored_name)[part] if part else file.get_tensor(stored_name)
        return tensor

    def has_own_head(self) -> bool:
        """A config may say tied and yet store a different head. Transformers then uses that head."""
        if not self.architecture.tied:
            return True
        stored = HEAD in self._index and self._index[HEAD] != self._index[EMBEDDING]
        return stored and not torch.equal(self.tensor(HEAD), self.tensor(EMBEDDING))

    @cached_property
    def _index(self) -> dict[str, tuple[Path, str]]:
        if self._repository and not has_weights(self.location):
            self._repository.fetch_weights(self.location)
        found = {}
        for path in (self.location / name for name in weight_files(self.location)):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    found[name] = (path, name, header.get_dtype(), tuple(header.get_shape()))
        wanted = self.architecture.tensors()
        if HEAD in found:
            wanted[HEAD] = wanted[EMBEDDING]
            if self.architecture.tied:
                found.setdefault(EMBEDDING, found[HEAD])
        index = {}
        for name, shape in wanted.items():
            if name not in found:
                raise ModelError(f"{self.name}: the weights lack the tensor {name}; fetch the model again")
            path, stored_name, dtype, stored_shape = found[name]
            if stored_shape != shape:
                raise ModelError(f"{path}: {name} has shape {stored_shape}, but config.json implies {shape}")
            if dtype not in _DTYPES:
                raise ModelError(
                    f"{path}: {name} is {dtype}; only {', '.join(_DTYPES)} are supported, so use the original or a GGUF"
                )
            index[name] = (path, stored_name)
        self._dtype = _DTYPES[found[EMBEDDING][2]]
        return index


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        remedy = (
            "pickles such as .bin are never read, so convert them" if path.name == SINGLE_FILE else "fetch it again"
        )
        raise ModelError(f"the weight file {path} is missing; {remedy}")
    first_bytes(path)
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"the weight file {path} is truncated or damaged; fetch it again ({error})") from None
