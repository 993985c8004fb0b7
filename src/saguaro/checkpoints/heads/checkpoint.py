"""A head's checkpoint: its own tensors, and whichever of the target's two tables it shares."""

from collections.abc import Callable, Mapping
from pathlib import Path

from saguaro.checkpoints.checkpoint import Checkpoint, errors_about, fingerprint_of
from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.tensor_index import TensorIndex
from saguaro.errors import ModelError
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Cut, Name
from saguaro.models.heads.head import Description, Head
from saguaro.ops.blocks import AnyTensor, Encoding

# Gives the tensors in a head's files. If it has to download those, it calls its argument first.
ReadEntries = Callable[[Callable[[], object]], Mapping[str, Entry]]


class HeadCheckpoint(Checkpoint):
    architecture: Head

    def __init__(
        self,
        name: str,
        location: Path,
        target: Checkpoint,
        described: Description,
        read: ReadEntries,
        says_quantized: bool = False,
    ) -> None:
        self.name = name
        self.location = location
        self.architecture = described.head
        self.family = target.family
        self.dtype = target.dtype
        self.tokenizer_source = target.tokenizer_source
        self.generation_config = target.generation_config
        self.eos_ids = target.eos_ids
        self._target = target
        self._described = described
        self._read = read
        self._may_be_quantized = says_quantized or location.is_file() or target.is_quantized
        self._index: TensorIndex | None = None
        self._paths: list[Path] = []

    @property
    def identity(self) -> str:
        return f"{super().identity}, a head of {self._target.identity}"

    @property
    def fingerprint(self) -> str:
        self._fetch_index()
        return fingerprint_of(self._paths) + self._target.fingerprint

    def fetch(self, before_download: Callable[[], object]) -> None:
        self._fetch_index(before_download)
        self._target.fetch(before_download)
        self.dtype = self._target.dtype

    def tensor(self, name: Name, rows: Cut | None = None, columns: Cut | None = None, expert: int = 0) -> AnyTensor:
        if self._is_shared(name):
            return self._target.tensor(self._in_target(name), rows, columns, expert)
        return self._fetch_index().read(name, rows, columns, expert)

    def has_own_head(self) -> bool:
        return self._target.has_own_head()

    @property
    def is_quantized(self) -> bool:
        return any(not self._is_shared(name) for name in self.quantized_encodings())

    def quantized_encodings(self) -> Mapping[Name, Encoding]:
        """A plain head is not looked into, so that it is not downloaded just to be measured."""
        if not self._may_be_quantized:
            return {}
        encodings = {}
        in_target = self._target.quantized_encodings()
        for name in self.architecture.tensors:
            if self._is_shared(name):
                if encoding := in_target.get(self._in_target(name)):
                    encodings[name] = encoding
            else:
                stored_type = self._fetch_index().entry(name).type
                if stored_type.is_quantized:
                    encodings[name] = stored_type.encoding
        return encodings

    def _is_shared(self, name: Name) -> bool:
        return name in (EMBEDDING, HEAD) and not self._fetch_index().find(name)

    def _in_target(self, name: Name) -> Name:
        return HEAD if name == HEAD and self._target.has_own_head() else EMBEDDING

    def _fetch_index(self, before_download: Callable[[], object] = lambda: None) -> TensorIndex:
        if self._index is None:
            entries = self._read(before_download)
            with errors_about(self.name):
                self._index = self._checked(entries)
            self._paths = sorted({entry.path for entry in entries.values()})
        return self._index

    def _checked(self, entries: Mapping[str, Entry]) -> TensorIndex:
        head, names, prefix, spare = self._described
        index = TensorIndex(head, entries, names, prefix)
        table_shape = self._target.architecture.tensors[EMBEDDING].shape
        used: set[str] = set()
        for name, needed in head.tensors.items():
            can_be_shared = name in (EMBEDDING, HEAD) and needed.shape == table_shape
            if index.find(name) or not can_be_shared:
                used.update(index.check(name, "its config, for this target,"))
        # A tensor that nothing asked for means arithmetic that we would leave out, as in P-EAGLE and DSpark.
        for key in sorted(entries.keys() - used):
            if spare is not None and not any(part in key for part in spare):
                raise ModelError(f"it holds the tensor {key}, which is not supported in this kind of head")
        return index
