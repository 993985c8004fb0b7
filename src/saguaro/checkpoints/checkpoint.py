"""What the rest of the engine knows of a model's files, whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from saguaro.checkpoints import generation
from saguaro.checkpoints.adapter import Adapter
from saguaro.errors import ModelError
from saguaro.json_types import JsonMapping
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.weights import Cut, Name
from saguaro.models.family import Family
from saguaro.ops.blocks import AnyTensor, Encoding
from saguaro.request import SamplingParams


class TowerSource(Protocol):
    """Where a model's vision tower lies. towers.py has the two kinds."""

    @property
    def is_here(self) -> bool: ...

    @property
    def may_exist(self) -> bool:
        """Here, or on the hub."""


class Checkpoint(ABC):
    """Tensors go by their roles, and come in the form that the blocks expect."""

    name: str  # as the user gave it
    location: Path  # a local folder or file, from which it can be opened again with no network
    family: Family
    architecture: Architecture
    dtype: str  # of the weights that are not quantised; until they are fetched, what the config declares
    generation_config: JsonMapping
    eos_ids: frozenset[int]
    tokenizer_source: Path | JsonMapping  # a folder, or a GGUF file's metadata
    system: str | None = None  # the system message of a chat that brings none
    adapters: Mapping[str, Adapter] = {}  # by the name that requests choose them by
    tower: TowerSource | None = None
    is_worth_caching = True  # whether its converted weights are kept on disk

    @property
    def identity(self) -> str:
        """Tells its weights from those of every other checkpoint on this machine."""
        return str(self.location.resolve())

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when a weight file does."""

    def fetch(self, before_download: Callable[[], object]) -> None:
        """Downloads the weights and checks that every tensor is there, unless opening it has done so."""
        return

    @abstractmethod
    def tensor(self, name: Name, rows: Cut | None = None, columns: Cut | None = None, expert: int = 0) -> AnyTensor:
        """Reads these rows and columns of a tensor. From a stack of experts, it reads one expert's."""

    @property
    def is_quantized(self) -> bool:
        """Whether the file is already quantised, so that whoever made it has chosen each tensor's precision."""
        return False

    def quantized_encodings(self) -> Mapping[Name, Encoding]:
        """The encoding of each tensor that the file has quantised."""
        return {}

    def has_own_head(self) -> bool:
        return not self.architecture.tied

    @property
    def sampling_defaults(self) -> SamplingParams:
        return SamplingParams(**generation.recommended(self.generation_config))

    def suppressed_tokens(self) -> generation.Suppressed:
        """Raises if its generation config asks for what is not built. A draft's is never asked."""
        with errors_about(self.name):
            return generation.suppressed_tokens(self.generation_config, self.architecture.vocab, self.eos_ids)


def fingerprint_of(paths: Iterable[Path]) -> str:
    files = [(path.resolve(), path.stat()) for path in paths]
    return repr([(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in files])


@contextmanager
def errors_about(name: str) -> Iterator[None]:
    """Puts a model's name before its errors, and cuts them short, since one may quote a damaged value."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{name}: {error!s:.600}") from None
