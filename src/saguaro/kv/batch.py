"""What one pass computes. Prefill, decoding, verification and branches are all just rows."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from saguaro.arrays import Ints

if TYPE_CHECKING:
    from torch import Tensor

# A numpy array, or a tensor on the back end's device. See ops/state_arrays.py.
OwnArray = Any


class Span(msgspec.Struct, array_like=True):
    """Tokens of one sequence, which go to consecutive slots of its page table.

    They follow one another, unless the last few are a tree. Each of those names its parent among them,
    which comes before it, or -1 for the token before the tree.
    """

    tokens: list[int]
    start: int  # the position of tokens[0]
    pages: list[int]
    outputs: int  # how many of the last tokens want logits
    parents: list[int] = []
    state: int = 0  # in recurrent layers; the tokens before the tree go straight into it
    saves: dict[int, int] = {}  # by position, the states that get a copy of it after that token

    @property
    def settled(self) -> int:
        """The position after its last verified token."""
        return self.start + len(self.tokens) - len(self.parents)


class BranchRows(NamedTuple):
    """Rows that each see a prefix of a page table, and then private slots: their ancestors' and their own."""

    tables: Sequence[list[int]]
    states: Ints  # [tables]: the recurrent state after each one's prefix
    seq_indices: Ints  # [rows]: each row's table
    tokens: Ints
    shared: Ints  # the length of the prefix
    depths: Ints  # the number of ancestors
    slots: Ints  # [rows, width]: its own slot, its parent's, and so on; any further ones are ignored
    outputs: Ints  # the rows that want logits


class MaskedBlock(NamedTuple):
    """Tokens that follow a page table's verified positions, in private slots that each of them can see."""

    tokens: list[int]
    start: int  # the position of tokens[0]
    pages: list[int]
    slots: list[int]
    outputs: int  # how many of the last tokens want logits


class ChosenOnDevice(NamedTuple):
    """What a GPU has chosen for a batch of branch rows, and the host has not seen."""

    tokens: "Tensor"
    # [rows, levels]: for each of a row's last private slots, the row whose list has the right one in that place.
    ancestors: "Tensor"


class Extras(msgspec.Struct, frozen=True):
    """What a target's rows bring beside their tokens, in `Batch.states`. models/blocks/extras.py has the columns."""

    image_vectors: int = 0  # for each row of an image: its embedding, and then what is added after each first layer
    angle_pairs: int = 0  # rope's angles are given, for this many pairs
    adapters: tuple[str, ...] = ()


# The CPU kernels compute this many neighbouring logits at once.
SHORTLIST_RUN = 32
# The columns of Batch.rows; csrc/kernels.h describes them.
FIELDS = 9
TOKEN, POSITION, SLOT, PAGES_AT, SHARED, PRIVATE_AT, STATE, SETTLED, SAVE = range(FIELDS)


class Batch(NamedTuple):
    """Spans, flattened for the kernels."""

    rows: NDArray[np.int32]  # [rows, FIELDS]
    pages: NDArray[np.int32]  # page tables, end to end
    slots: NDArray[np.int32]  # private slots, end to end
    outputs: NDArray[np.int32]  # the rows that want logits
    page_size: int
    recent: "Batch | None" = None  # the same rows in the recent pages, where a pool has those; see kv/hybrid.py
    states: OwnArray | None = None  # [rows, width], for a model that takes hidden states in
    chosen: ChosenOnDevice | None = None
    # For each run of SHORTLIST_RUN tokens, whether a draft wants their logits. A back end may give the others too.
    shortlist: NDArray[np.bool_] | None = None
    extras: Extras | None = None
    # Where the image that each row lies in ends, or 0. In a window, a row then sees all of its image.
    image_ends: NDArray[np.int32] | None = None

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
            # The tokens that follow one another lie at their own positions, and need no private slots.
            in_order = len(span.tokens) - len(span.parents) + _leading_chain(span.parents)
            settled = span.settled
            for position, token in enumerate(span.tokens[:in_order], span.start):
                slot = span.pages[position // page_size] * page_size + position % page_size
                save = span.saves.get(position, -1)
                rows += (token, position, slot, pages_at, position + 1, 0, span.state, settled, save)
            if in_order < len(span.tokens):
                _add_tree(span, in_order, page_size, pages_at, rows, slots)
            count += len(span.tokens)
            outputs += range(count - span.outputs, count)
        # Converting one list is faster than converting four.
        flat = np.array(rows + pages + slots + outputs, np.int32)
        rows_end = len(rows)
        pages_end = rows_end + len(pages)
        slots_end = pages_end + len(slots)
        table_of_rows = flat[:rows_end].reshape(-1, FIELDS)
        return Batch(table_of_rows, flat[rows_end:pages_end], flat[pages_end:slots_end], flat[slots_end:], page_size)

    @staticmethod
    def of_blocks(blocks: Sequence[MaskedBlock], page_size: int) -> "Batch":
        rows: list[int] = []
        pages: list[int] = []
        slots: list[int] = []
        outputs: list[int] = []
        for block in blocks:
            start, end = block.start, len(rows) // FIELDS + len(block.tokens)
            for offset, (token, slot) in enumerate(zip(block.tokens, block.slots, strict=True)):
                rows += (token, start + offset, slot, len(pages), start, len(slots), 0, start, -1)
            outputs += range(end - block.outputs, end)
            pages += block.pages
            slots += block.slots
        arrays = [np.array(numbers, np.int32) for numbers in (rows, pages, slots, outputs)]
        return Batch(arrays[0].reshape(-1, FIELDS), arrays[1], arrays[2], arrays[3], page_size)

    def with_branches(self, branches: BranchRows) -> "Batch":
        """This batch, and then those rows."""
        count, width = branches.slots.shape
        table_starts = np.array([0, *itertools.accumulate(map(len, branches.tables))]) + len(self.pages)
        rows = np.empty((count, FIELDS), np.int32)
        rows[:, TOKEN] = branches.tokens
        rows[:, POSITION] = branches.shared + branches.depths
        rows[:, SLOT] = branches.slots[:, 0]
        rows[:, PAGES_AT] = table_starts[branches.seq_indices]
        rows[:, SHARED] = rows[:, SETTLED] = branches.shared
        rows[:, STATE] = branches.states[branches.seq_indices]
        rows[:, SAVE] = -1
        # Reversed, a row of slots ends with the ancestors and the row itself, in order of position.
        rows[:, PRIVATE_AT] = np.arange(width - 1, count * width, width) + len(self.slots) - branches.depths
        pages = np.fromiter(itertools.chain.from_iterable(branches.tables), np.int32)
        return Batch(
            np.concatenate([self.rows, rows]),
            np.concatenate([self.pages, pages]),
            np.concatenate([self.slots, branches.slots[:, ::-1].ravel()], dtype=np.int32),
            np.concatenate([self.outputs, branches.outputs + len(self.rows)], dtype=np.int32),
            self.page_size,
            shortlist=self.shortlist,
        )

    def split(self, max_rows: int) -> list["Batch"]:
        """Passes to run in order. A row sees only those before it, so they compute the same."""
        if 0 < len(self.rows) <= max_rows:
            return [self]
        parts = []
        for start in range(0, len(self.rows), max_rows):
            own = slice(start, start + max_rows)
            outputs = self.outputs[(self.outputs >= own.start) & (self.outputs < own.stop)] - start
            states = None if self.states is None else self.states[own]
            parts.append(self._replace(rows=self.rows[own], outputs=outputs, states=states))
        return parts

    def for_recent(self) -> "Batch":
        """As windows and recurrent layers see it."""
        return self.recent or self

    def visible_slots(self, row: int, horizon: int | None = None) -> NDArray[np.int32]:
        """The slots that a row attends to, in order: those that it shares, then up to its own or below `horizon`."""
        position, pages_at, shared, private_at = self.rows[row, [POSITION, PAGES_AT, SHARED, PRIVATE_AT]]
        page, within = np.divmod(np.arange(shared, dtype=np.int32), self.page_size)
        private = self.slots[private_at : private_at + max(0, (horizon or position + 1) - shared)]
        return np.concatenate([self.pages[pages_at + page] * self.page_size + within, private])


def _leading_chain(parents: list[int]) -> int:
    """How many of a tree's first nodes follow one another. They lie at their positions, like any other tokens."""
    count = 0
    while count < len(parents) and parents[count] == count - 1:
        count += 1
    return count


def _add_tree(span: Span, in_order: int, page_size: int, pages_at: int, rows: list[int], slots: list[int]) -> None:
    """Appends the rows of a span's tokens after the first `in_order`, and their private slots."""
    first_node = len(span.tokens) - len(span.parents)
    # For each of these tokens: how many positions it sees through the page table, and its slots from there on.
    forks: dict[int, tuple[int, list[int]]] = {}
    for index in range(in_order, len(span.tokens)):
        page, within = divmod(span.start + index, page_size)
        slot = span.pages[page] * page_size + within
        parent = first_node + span.parents[index - first_node]
        shared, above = forks[parent] if parent >= in_order else (span.start + parent + 1, [])
        private = [*above, slot]
        forks[index] = shared, private
        position = shared + len(above)
        rows += (span.tokens[index], position, slot, pages_at, shared, len(slots), span.state, span.settled, -1)
        slots += private
