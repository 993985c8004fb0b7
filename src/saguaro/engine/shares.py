"""Divides the rows of a pass between clients, so that one with many sequences gets no more than one with few."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TypeVar

from saguaro.engine.sequence import Client, Sequence

# Prompt rows in one pass that want logprobs. Each holds the logits of a whole vocabulary.
SCORED_ROWS = 128
# The oldest prompt gets one in this many of the prompts' rows, however many shorter ones come.
_OLDEST_ONE_IN = 8

_Claimant = TypeVar("_Claimant")


def proposal_rows(wanted: Mapping[Sequence, int], rows: int) -> dict[Sequence, int]:
    """Equal shares for the clients, and within each share for its sequences."""
    by_client: dict[Client, dict[Sequence, int]] = defaultdict(dict)
    for sequence, nodes in wanted.items():
        by_client[sequence.client][sequence] = nodes
    totals = {client: sum(own.values()) for client, own in by_client.items()}
    given: dict[Sequence, int] = {}
    for client, share in _equal_shares(totals, rows).items():
        given |= _equal_shares(by_client[client], share)
    return given


def prompt_rows(unread: Mapping[Sequence, int], rows: int, decoding: set[Client]) -> dict[Sequence, int]:
    """How many tokens each prompt reads. `unread` has the oldest first.

    The client with the least to read goes first. While another waits for a token from this pass,
    the prompts that do not end in it fill only half the rows, which keeps the pass short.
    """
    if not unread:
        return {}
    load: Counter[Client] = Counter()
    for sequence, tokens in unread.items():
        load[sequence.client] += tokens
    order = sorted(unread, key=lambda sequence: load[sequence.client])

    chunks = _Chunks(unread, rows)
    chunks.extend(next(iter(unread)), max(1, rows // _OLDEST_ONE_IN))
    for sequence in order:
        if chunks.lacking(sequence) <= chunks.room_for(sequence):
            chunks.extend(sequence, rows)

    unfinished = [sequence for sequence in order if chunks.lacking(sequence)]
    answered = decoding | {sequence.client for sequence in order if not chunks.lacking(sequence)}
    is_awaited = any(answered - {sequence.client} for sequence in unfinished)
    left = rows // 2 - sum(chunks.sizes.values()) if is_awaited else rows
    for sequence in unfinished:
        left -= chunks.extend(sequence, max(0, left))
    return {sequence: size for sequence, size in chunks.sizes.items() if size}


def with_whole_images(chunks: Mapping[Sequence, int]) -> dict[Sequence, int]:
    """No chunk may end inside an image whose rows see each other.

    It stops before the image. If it starts there already, it takes the whole image, and the pass to itself.
    """
    kept = {}
    for sequence, size in chunks.items():
        start = sequence.table.length
        cut = sequence.images.indivisible_at(start + size) if sequence.images else None
        if cut is not None and cut.start <= start:
            return {sequence: cut.stop - start}
        kept[sequence] = size if cut is None else cut.start - start
    return kept


class _Chunks:
    """The prompts' part of a pass, as it fills."""

    def __init__(self, unread: Mapping[Sequence, int], rows: int) -> None:
        self._unread = unread
        self._rows_left = rows
        self._scored_rows_left = SCORED_ROWS
        self.sizes = dict.fromkeys(unread, 0)

    def lacking(self, sequence: Sequence) -> int:
        return self._unread[sequence] - self.sizes[sequence]

    def room_for(self, sequence: Sequence) -> int:
        return min(self._rows_left, self._scored_rows_left) if sequence.is_scoring else self._rows_left

    def extend(self, sequence: Sequence, most: int) -> int:
        """Returns how many rows it added."""
        added = min(most, self.lacking(sequence), self.room_for(sequence))
        self.sizes[sequence] += added
        self._rows_left -= added
        if sequence.is_scoring:
            self._scored_rows_left -= added
        return added


def _equal_shares(wanted: Mapping[_Claimant, int], total: int) -> dict[_Claimant, int]:
    """What one does not want goes to the others."""
    shares = {}
    for index, claimant in enumerate(sorted(wanted, key=wanted.__getitem__)):
        shares[claimant] = min(wanted[claimant], total // (len(wanted) - index))
        total -= shares[claimant]
    return shares
