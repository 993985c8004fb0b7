"""What one pass computes. Prefill, decoding, verification and branches are all spans of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray


class Span(msgspec.Struct, array_like=True):
    """Consecutive tokens of one sequence. Plain data, so that a batch can be sent to another rank.

    Earlier positions are found through `pages`. A branch keeps its last positions, up to and
    including these tokens, in `private` slots instead.
    """

    tokens: list[int]
    start: int  # the position of tokens[0]
    pages: list[int]
    outputs: int  # how many of the last tokens want logits
    private: list[int] = []


# The columns of Batch.rows; csrc/kernels.h describes them.
TOKEN, POSITION, SLOT, PAGES_AT, SHARED, PRIVATE_AT = range(6)


class Batch(NamedTuple):
    """Spans, flattened for the kernels."""

    rows: NDArray[np.int32]  # [rows, 6]
    pages: NDArray[np.int32]  # page tables, end to end
    slots: NDArray[np.int32]  # private slots, end to end
    outputs: NDArray[np.int32]  # the rows that want logits
    page_size: int

    @staticmethod
    def of(spans: Sequence[Span], page_size: int) -> "Batch":
        rows: list[int] = []
        pages: list[int] = []
        slots: list[int] = []
        outputs: list[int] = []
        table: list[int] | None = None
        pages_at = count = 0
        for span in spans:
            # Neighbours with one table get one offset, and attention then reads their prefix once.
            if span.pages is not table and span.pages != table:
                table, pages_at = span.pages, len(pages)
                pages += table
            fork = span.start + len(span.tokens) - len(span.private)
            for position, token in enumerate(span.tokens, span.start):
                if position < fork:
                    slot = span.pages[position // page_size] * page_size + position % page_size
                    rows += (token, position, slot, pages_at, position + 1, 0)
                else:
                    rows += (token, position, span.private[position - fork], pages_at, fork, len(slots))
            slots += span.private
            count += len(span.tokens)
            outputs += range(count - span.outputs, count)
        flat, a = np.array(rows + pages + slots + outputs, np.int32), len(rows)
        b, c = a + len(pages), a + len(pages) + len(slots)
        return Batch(flat[:a].reshape(-1, 6), flat[a:b], flat[b:c], flat[c:], page_size)

    def visible_slots(self, row: int) -> NDArray[np.int32]:
        """The slots that a row attends to, in order of position."""
        _, position, _, pages_at, shared, private_at = self.rows[row]
        page, within = np.divmod(np.arange(shared, dtype=np.int32), self.page_size)
        private = self.slots[private_at : private_at + position + 1 - shared]
        return np.concatenate([self.pages[pages_at + page] * self.page_size + within, private])
