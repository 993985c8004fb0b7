"""An adapter's tensors, matched with those of its base model."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from saguaro.checkpoints.entries import Entry
from saguaro.checkpoints.tensor_index import TensorIndex
from saguaro.errors import ModelError
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.weights import EMBEDDING, Name
from saguaro.models.naming import Naming

# The name of the adapter that is part of the model, and so applies to each request that names no other.
OWN = ""


class Change(NamedTuple):
    """A tensor W becomes replacement + scale * up @ down, where it has these."""

    replacement: Entry | None = None
    down: Entry | None = None
    up: Entry | None = None
    scale: float = 1.0
    is_down_transposed: bool = False  # peft has an embedding's as [rank, vocab]


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str  # as the user gave it
    paths: Sequence[Path]
    architecture: Architecture
    changes: Mapping[Name, Change]
    index: TensorIndex  # which knows the order of the stored rows
    changes_tower: bool = False

    @cached_property
    def digest(self) -> bytes:
        """Of its content."""
        whole = hashlib.sha256()
        for path in self.paths:
            with open(path, "rb") as file:
                whole.update(hashlib.file_digest(file, hashlib.sha256).digest())
        return whole.digest()

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)


def matched(
    architecture: Architecture, stored: Mapping[str, Change], naming: Naming, prefix: Callable[[Name], str]
) -> tuple[dict[Name, Change], TensorIndex]:
    """`stored` goes by the keys that the base's own tensors would have. Refuses whatever would not be applied."""
    entries = {}
    for key, change in stored.items():
        entry = change.replacement or change.up
        if entry is None or (change.down is None) != (change.up is None):
            raise ModelError(f"it has only one of LoRA's two matrices for {key}")
        entries[key] = entry
    index = TensorIndex(architecture, entries, naming, prefix)
    changes, used = {}, set()
    for first, parts in architecture.adaptable().items():
        for name in (Name(part.role, first.layer) for part in parts):
            if found := index.find(name):
                _check_shapes(found.key, stored[found.key], index.stored_shape(name), name == EMBEDDING)
                changes[name] = stored[found.key]
                used.add(found.key)
    if unused := sorted(stored.keys() - used):
        raise ModelError(
            f"it changes {unused[0]}, which the base lacks or which cannot be adapted, as experts and the norms of "
            "heads cannot; if it is for this base, merge the two with peft's merge_and_unload"
        )
    if not changes:
        raise ModelError("it changes none of the text model's tensors")
    return changes, index


def _check_shapes(key: str, change: Change, shape: tuple[int, ...], is_embedding: bool) -> None:
    found = [change.replacement.shape] if change.replacement else []
    if change.down and change.up:
        down = change.down.shape[::-1] if is_embedding and not change.is_down_transposed else change.down.shape
        if len(down) != 2 or change.up.shape[1:] != down[:1]:
            raise ModelError(f"LoRA's two matrices for {key} do not fit each other")
        # An embedding's input is the token.
        found.append((down[1], change.up.shape[0]) if is_embedding else (change.up.shape[0], down[1]))
    for own in found:
        if own != shape:
            raise ModelError(
                f"it is for another base, or adds tokens: its {key} has the shape {own}, and the base's {shape}"
            )
    for entry in filter(None, (change.replacement, change.down, change.up)):
        entry.type.check(key)
        if entry.end > entry.path.stat().st_size:
            raise ModelError(f"{entry.path} is truncated or damaged; fetch it again")
