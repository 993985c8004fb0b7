"""Finds each tensor that a model needs among those that its files hold, and reads it in our order of rows."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Ints
from saguaro.checkpoints.entries import Entry
from saguaro.errors import ModelError
from saguaro.models.architecture import Architecture
from saguaro.models.blocks.attention import Attention
from saguaro.models.blocks.weights import EMBEDDING, HEAD, Cut, Name
from saguaro.models.inventory import Needed
from saguaro.models.naming import Naming, Stored
from saguaro.ops.blocks import AnyTensor, QuantizedBlocks

_OTHER_LAYOUT = "they are not in a layout that is supported, so use another conversion of the model"


class Found(NamedTuple):
    stored: Stored
    key: str  # in the files; it may still hold {expert}

    @property
    def is_one_by_one(self) -> bool:
        return "{expert}" in self.key

    def key_of(self, expert: int) -> str:
        return self.key.replace("{expert}", str(expert))


class TensorIndex:
    def __init__(
        self, architecture: Architecture, entries: Mapping[str, Entry], naming: Naming, prefix: Callable[[Name], str]
    ) -> None:
        """`prefix` gives what stands before a tensor's name within its layer."""
        self._architecture = architecture
        self._entries = entries
        self._naming = naming
        self._prefix = prefix
        # A model that says it is tied may store a head all the same.
        self._needed = {HEAD: architecture.tensors[EMBEDDING], **architecture.tensors}

    def find(self, name: Name) -> Found | None:
        """The first of the tensor's stored forms that the files hold, if any. Shapes tell apart forms of one name."""
        held = [found for found in self._candidates(name) if found.key_of(0) in self._entries]
        if len(held) > 1 and held[0].key == held[1].key:
            held = [found for found in held if self._entries[found.key_of(0)].shape == self._shape(name, found)] or held
        return held[0] if held else None

    def entry(self, name: Name) -> Entry:
        return self._entries[self.expected(name).key_of(0)]

    def expected(self, name: Name) -> Found:
        """The form that the files hold, or else the first that was looked for, so that an error can name it."""
        return self.find(name) or next(self._candidates(name))

    def check(self, name: Name, implied_by: str) -> list[str]:
        """Raises unless the files hold the tensor in a shape and type that we can use. Returns its entries' keys."""
        found = self.expected(name)
        needed = self._needed[name]
        keys = [found.key_of(expert) for expert in range(needed.experts if found.is_one_by_one else 1)]
        shape = self._shape(name, found)
        for key in keys:
            if (entry := self._entries.get(key)) is None:
                raise ModelError(f"the weights lack the tensor {key}, which {implied_by} implies; {_OTHER_LAYOUT}")
            entry.type.check(key)
            # A table that the host reads may be asked for as one long vector.
            is_flattened = needed.kind == "lookup" and shape == (math.prod(entry.shape),)
            if _squeezed(entry.shape) != _squeezed(shape) and not is_flattened:
                raise ModelError(f"{key} has shape {entry.shape}, but {implied_by} implies {shape}")
            if _as_matrix(needed.shape)[1] % entry.type.weights or (
                entry.type.is_quantized and found.stored.is_transposed
            ):
                raise ModelError(f"{key} cannot be {entry.type.name} in the shape {entry.shape}; {_OTHER_LAYOUT}")
            if entry.type != self._entries[keys[0]].type:
                raise ModelError(f"{key} is {entry.type.name}, unlike the experts beside it, which is not supported")
        return keys

    def read(self, name: Name, rows: Cut | None, columns: Cut | None, expert: int) -> AnyTensor:
        import torch

        found = self.expected(name)
        stored = found.stored
        shape = self._needed[name].shape
        entry = self._entries[found.key_of(expert)]
        wanted = self.stored_rows(name, rows)
        height, width = _as_matrix(self._stored_shape(name, stored))
        first = 0 if found.is_one_by_one else expert * height
        values: AnyTensor
        if stored.is_transposed:
            values = torch.as_tensor(entry.read(first + np.arange(height), width)).T[wanted]
        else:
            values = entry.read(first + wanted, width)
        if columns and sum(map(len, columns)) < shape[1]:
            kept = _indices(columns)
            cut = values.columns(kept) if isinstance(values, QuantizedBlocks) else values[:, kept]
            values = cut if isinstance(cut, QuantizedBlocks) else torch.as_tensor(cut)
        if len(shape) > 1:
            return values
        vector = torch.as_tensor(values)[:, 0]
        return torch.from_numpy(stored.convert(vector.float().numpy())) if stored.convert else vector

    def stored_shape(self, name: Name) -> tuple[int, ...]:
        return self._stored_shape(name, self.expected(name).stored)

    def stored_rows(self, name: Name, rows: Cut | None) -> Ints:
        """Where these rows of ours lie in the stored tensor."""
        wanted = _indices(rows or [range(self._needed[name].shape[0])])
        return self._stored_rows(name, self.expected(name).stored, wanted)

    def _candidates(self, name: Name) -> Iterator[Found]:
        ways = self._naming.get(name.role, name.role)
        if name.is_bias:
            ways = self._naming.get(f"{name.role}.bias", ways)
        if isinstance(ways, str):
            ways = Stored(f"{ways}.{{kind}}")
        if isinstance(ways, Stored):
            ways = (ways,)
        kind = "bias" if name.is_bias else "weight"
        for stored in ways:
            yield Found(stored, self._prefix(name) + stored.name.replace("{kind}", kind))

    def _stack(self, name: Name, stored: Stored) -> dict[Name, Needed]:
        """The tensors that share the entry, this one among them."""
        names = [name._replace(role=role) for role in stored.stack] or [name]
        return {one: self._needed[one] for one in names if one in self._needed}

    def _shape(self, name: Name, found: Found) -> tuple[int, ...]:
        """The shape that the entry should have."""
        shape = self._stored_shape(name, found.stored)
        experts = self._needed[name].experts
        return (experts, *shape) if experts and not found.is_one_by_one else shape

    def _stored_shape(self, name: Name, stored: Stored) -> tuple[int, ...]:
        shape = (sum(needed.shape[0] for needed in self._stack(name, stored).values()), *self._needed[name].shape[1:])
        return shape[::-1] if stored.is_transposed else shape

    def _stored_rows(self, name: Name, stored: Stored, rows: Ints) -> Ints:
        """Where these rows of ours lie in the stored tensor, which may be permuted and fused with others."""
        if stored.pairs_neighbours:
            assert name.layer is not None
            mixer = self._architecture.layers[name.layer].mixer
            assert isinstance(mixer, Attention)
            head, within = np.divmod(rows, mixer.head_dim)
            half, pair = np.divmod(within, mixer.head_dim // 2)
            rows = head * mixer.head_dim + 2 * pair + half
        stack = self._stack(name, stored)
        index = list(stack).index(name)
        if stored.alternates:
            return rows * len(stack) + index
        return rows + sum(needed.shape[0] for needed in list(stack.values())[:index])


def _indices(cut: Cut) -> Ints:
    return np.concatenate([np.arange(run.start, run.stop) for run in cut])


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Formats differ in which dimensions of size one they keep."""
    return [size for size in shape if size != 1]


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return shape[0], shape[1] if len(shape) > 1 else 1
