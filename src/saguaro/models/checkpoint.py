"""What the rest of the engine knows of a model's files, whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from saguaro.errors import OptionError
from saguaro.json_types import JsonMapping
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.weights import Cut, Name
from saguaro.models.family import Family
from saguaro.ops.blocks import Blocks, Encoding
from saguaro.request import SamplingParams

if TYPE_CHECKING:
    from torch import Tensor


class Checkpoint(ABC):
    """Tensors go by their roles, and come in the form that the blocks expect."""

    name: str  # as the user gave it
    location: Path  # from which it opens again with no network
    family: Family
    architecture: Architecture
    generation_config: JsonMapping
    eos_ids: frozenset[int]
    tokenizer_source: Path | JsonMapping  # a folder, or a GGUF file's metadata
    is_worth_caching = True  # whether its converted weights are kept on disk

    @property
    def identity(self) -> str:
        """Tells its weights from those of every other checkpoint on this machine."""
        return str(self.location.resolve())

    @property
    @abstractmethod
    def dtype(self) -> str:
        """Of the weights that are not quantised. Until they are fetched, an estimate."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when a weight file does."""

    @abstractmethod
    def fetch(self, before_download: Callable[[], object]) -> None:
        """Downloads the weights if need be, and checks that every tensor is there."""

    @abstractmethod
    def tensor(
        self, name: Name, rows: Cut | None = None, columns: Cut | None = None, expert: int = 0
    ) -> "Tensor | Blocks":
        """Of a stack of experts, one."""

    @abstractmethod
    def stored_name(self, name: Name) -> str: ...

    @property
    def is_quantized(self) -> bool:
        """Whoever made the file has chosen each tensor's precision."""
        return False

    def quantized_encodings(self) -> Mapping[Name, Encoding]:
        """Of the tensors that the file has quantised."""
        return {}

    def has_own_head(self) -> bool:
        return not self.architecture.tied

    @property
    def sampling_defaults(self) -> SamplingParams:
        """What the generation config recommends, as far as it is legal here."""
        params = SamplingParams()
        penalties = (f"{kind}_penalty" for kind in ("repetition", "presence", "frequency"))
        for name in ("temperature", "top_p", "top_k", "min_p", "max_new_tokens", *penalties):
            with suppress(KeyError, OptionError):
                params = replace(params, **{name.replace("_new", ""): self.generation_config[name]})
        return params


def fingerprint_of(paths: Iterable[Path]) -> str:
    files = [(path.resolve(), path.stat()) for path in paths]
    return repr([(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in files])
