"""A checkpoint in the safetensors format: its settings, and its tensors one at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from saguaro.errors import ModelError, OptionError
from saguaro.models.architecture import EMBEDDING, HEAD, read_architecture
from saguaro.models.files import ModelFiles, read_json
from saguaro.models.shard import Part
from saguaro.request import SamplingParams

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        self._files = ModelFiles(name)
        self._config = read_json(self.folder / "config.json")
        try:
            self.architecture = read_architecture(self._config)
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None
        generation = self.folder / "generation_config.json"
        self.generation_config = read_json(generation) if generation.exists() else {}

    @property
    def folder(self) -> Path:
        return self._files.folder

    @property
    def declared_dtype(self) -> torch.dtype:
        """What the config says of the weights, for estimates made before they are fetched."""
        declared = self._config.get("dtype") or self._config.get("torch_dtype")
        return torch.float32 if declared == "float32" else torch.bfloat16

    @property
    def dtype(self) -> torch.dtype:
        return self._index[EMBEDDING][2]

    @property
    def eos_ids(self) -> frozenset[int]:
        for source in (self.generation_config, self._config):
            ids = source.get("eos_token_id")
            if ids is not None:
                return frozenset(i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int))
        return frozenset()

    @property
    def sampling_defaults(self) -> SamplingParams:
        """What the generation config recommends, as far as it is legal here."""
        params = SamplingParams()
        penalties = (f"{kind}_penalty" for kind in ("repetition", "presence", "frequency"))
        for name in ("temperature", "top_p", "top_k", "min_p", "max_new_tokens", *penalties):
            with suppress(KeyError, OptionError):
                params = replace(params, **{name.replace("_new", ""): self.generation_config[name]})
        return params

    @property
    def fingerprint(self) -> str:
        """Changes when a weight file does."""
        files = [(path.resolve(), path.stat()) for path in self._files.fetch_weights()]
        return repr([(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in files])

    def fetch(self, before_download: Callable[[], object]) -> None:
        """Downloads the weights if need be, and checks that every tensor is there."""
        if self._files.needs_download:
            before_download()
        self._index  # noqa: B018

    def tensor(self, name: str, part: Part = ()) -> torch.Tensor:
        path, stored_name, _ = self._index[name]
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
    def _index(self) -> dict[str, tuple[Path, str, torch.dtype]]:
        found = {}
        for path in self._files.fetch_weights():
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
                raise ModelError(f"{self.name}: the weights lack the tensor {name}")
            path, stored_name, dtype, stored_shape = found[name]
            if stored_shape != shape:
                raise ModelError(f"{path}: {name} has shape {stored_shape}, but config.json implies {shape}")
            if dtype not in _DTYPES:
                raise ModelError(f"{path}: {name} is {dtype}; only {', '.join(_DTYPES)} are supported")
            index[name] = (path, stored_name, _DTYPES[dtype])
        return index


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise ModelError(f"the weight file {path} is missing; only safetensors weights are read")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelError(f"the weight file {path} is truncated or damaged; fetch it again ({error})") from None
