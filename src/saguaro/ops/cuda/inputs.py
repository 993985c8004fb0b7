"""A batch as one array of integers, which reaches the device in one copy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from saguaro.kv import batch as columns
from saguaro.kv.batch import Batch

# Rows with one page table that read its keys together.
TILE_ROWS = 8
# The columns of a row, as kernels may read them.
FIELDS = tl.constexpr(columns.FIELDS)
POSITION, SLOT, PAGES_AT, SHARED, PRIVATE_AT = map(
    tl.constexpr, (columns.POSITION, columns.SLOT, columns.PAGES_AT, columns.SHARED, columns.PRIVATE_AT)
)
STATE, SETTLED, SAVE = map(tl.constexpr, (columns.STATE, columns.SETTLED, columns.SAVE))
# It writes no slot, lies in no tile and sees no key.
_PADDING_ROW = (0, -1, -1, 0, 0, 0, 0, 0, -1)


class NeedsHost(Exception):
    """An op reads the batch on the host, so its pass cannot be a graph."""


class Prompt(NamedTuple):
    """Consecutive rows of one sequence, for flash attention."""

    rows: slice
    slots: Tensor  # those that the last row sees


@dataclass(frozen=True)
class Inputs:
    rows: Tensor  # [rows, FIELDS]; PAGES_AT and PRIVATE_AT point into `tables`
    tiles: Tensor  # [paged rows, 2]: a first row and a count, which is 0 in those left over
    outputs: Tensor
    tables: Tensor  # the page size, the page tables, then the private slots
    prompts: tuple[Prompt, ...] = ()  # the rows after the paged ones
    batch: Batch | None = None  # on the host; a graph has none
    states: Tensor | None = None  # [rows, width]
    recent: "Inputs | None" = None  # as recurrent layers see the same rows


class Sizes(NamedTuple):
    """Of the parts of the array. They may exceed a batch's own, which is then padded."""

    rows: int
    paged: int
    outputs: int

    @property
    def starts(self) -> list[int]:
        """Each part starts on 16 bytes, or Triton would compile its kernels again for it."""
        lengths = (columns.FIELDS * self.rows, 2 * self.paged, self.outputs)
        return [sum(length + -length % 4 for length in lengths[:part]) for part in range(4)]

    def pack(self, batch: Batch) -> NDArray[np.int32]:
        _, tiles_at, outputs_at, tables_at = self.starts
        packed = np.concatenate(
            [np.zeros(tables_at, np.int32), [batch.page_size], batch.pages, batch.slots], dtype=np.int32
        )
        rows = packed[: columns.FIELDS * self.rows].reshape(-1, columns.FIELDS)
        rows[len(batch.rows) :] = _PADDING_ROW
        rows[: len(batch.rows)] = batch.rows
        rows[:, columns.PAGES_AT] += 1
        rows[:, columns.PRIVATE_AT] += 1 + len(batch.pages)
        tiles = _tiles(batch.rows[: self.paged, columns.PAGES_AT].tolist())
        packed[tiles_at : tiles_at + len(tiles)] = tiles
        packed[outputs_at : outputs_at + len(batch.outputs)] = batch.outputs
        return packed

    def unpack(self, packed: Tensor, prompts: tuple[Prompt, ...] = (), batch: Batch | None = None) -> Inputs:
        """Views, which follow whatever is later copied into the array."""
        _, tiles_at, outputs_at, tables_at = self.starts
        return Inputs(
            packed[: columns.FIELDS * self.rows].view(-1, columns.FIELDS),
            packed[tiles_at : tiles_at + 2 * self.paged].view(-1, 2),
            packed[outputs_at : outputs_at + self.outputs],
            packed[tables_at:],
            prompts,
            batch,
        )


def _tiles(tables: list[int]) -> list[int]:
    tiles: list[int] = []
    for row, table in enumerate(tables):
        if row and table == tables[row - 1] and tiles[-1] < TILE_ROWS:
            tiles[-1] += 1
        else:
            tiles += (row, 1)
    return tiles
