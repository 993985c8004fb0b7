"""A batch as one array of integers, which reaches the device in one copy."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from saguaro.kv import batch as columns
from saguaro.kv.batch import Batch

# Neighbouring rows with one page table read its keys together, up to this many.
TILE_ROWS = 16

# The columns of a row, as kernels may read them.
FIELDS = tl.constexpr(columns.FIELDS)
TOKEN = tl.constexpr(columns.TOKEN)
POSITION = tl.constexpr(columns.POSITION)
SLOT = tl.constexpr(columns.SLOT)
PAGES_AT = tl.constexpr(columns.PAGES_AT)
SHARED = tl.constexpr(columns.SHARED)
PRIVATE_AT = tl.constexpr(columns.PRIVATE_AT)
STATE = tl.constexpr(columns.STATE)
SETTLED = tl.constexpr(columns.SETTLED)
SAVE = tl.constexpr(columns.SAVE)

# It writes no slot, lies in no tile and sees no key.
_PADDING_ROW = (0, -1, -1, 0, 0, 0, 0, 0, -1)


@dataclass(frozen=True)
class Inputs:
    rows: Tensor  # [rows, FIELDS]; PAGES_AT and PRIVATE_AT point into `tables`
    tiles: Tensor  # [tiles, 2]: a first row and a count, which is 0 in those left over
    outputs: Tensor  # the rows that want logits
    tables: Tensor  # the page tables, then the private slots
    page_size: int
    states: Tensor | None = None  # [rows, width]
    recent: "Inputs | None" = None  # as windows and recurrent layers see the same rows

    def of_output_rows(self) -> "Inputs":
        """Only the rows that want logits, each in a tile of its own."""
        numbers = torch.arange(len(self.outputs), dtype=torch.int32, device=self.rows.device)
        return replace(self, rows=self.rows[self.outputs], tiles=torch.stack([numbers, torch.ones_like(numbers)], 1))


class Sizes(NamedTuple):
    """Of the parts of the array. They may exceed a batch's own, which is then padded."""

    rows: int
    tiles: int
    outputs: int

    @staticmethod
    def of(batch: Batch) -> "Sizes":
        return Sizes(len(batch.rows), len(_tiles(batch)) // 2, len(batch.outputs))

    @property
    def starts(self) -> tuple[int, int, int]:
        """Where the tiles, the outputs and the tables start."""
        tiles_at = _aligned(columns.FIELDS * self.rows)
        outputs_at = tiles_at + _aligned(2 * self.tiles)
        return tiles_at, outputs_at, outputs_at + _aligned(self.outputs)

    def pack(self, batch: Batch) -> NDArray[np.int32]:
        tiles_at, outputs_at, tables_at = self.starts
        packed = np.concatenate([np.zeros(tables_at, np.int32), batch.pages, batch.slots], dtype=np.int32)
        rows = packed[: columns.FIELDS * self.rows].reshape(-1, columns.FIELDS)
        rows[: len(batch.rows)] = batch.rows
        rows[len(batch.rows) :] = _PADDING_ROW
        rows[:, columns.PRIVATE_AT] += len(batch.pages)
        tiles = _tiles(batch)
        packed[tiles_at : tiles_at + len(tiles)] = tiles
        packed[outputs_at : outputs_at + len(batch.outputs)] = batch.outputs
        return packed

    def unpack(self, packed: Tensor, page_size: int) -> Inputs:
        """Views, which follow whatever is later copied into the array."""
        tiles_at, outputs_at, tables_at = self.starts
        return Inputs(
            rows=packed[: columns.FIELDS * self.rows].view(-1, columns.FIELDS),
            tiles=packed[tiles_at : tiles_at + 2 * self.tiles].view(-1, 2),
            outputs=packed[outputs_at : outputs_at + self.outputs],
            tables=packed[tables_at:],
            page_size=page_size,
        )


def _aligned(length: int) -> int:
    """Each part starts on 16 bytes, or Triton would compile its kernels again for it."""
    return length + -length % 4


def _tiles(batch: Batch) -> list[int]:
    tables = batch.rows[:, columns.PAGES_AT].tolist()
    tiles: list[int] = []
    for row, table in enumerate(tables):
        if row and table == tables[row - 1] and tiles[-1] < TILE_ROWS:
            tiles[-1] += 1
        else:
            tiles += (row, 1)
    return tiles
