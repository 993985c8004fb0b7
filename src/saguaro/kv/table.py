"""One sequence's cache. A round takes a `span` from it, runs that, and then has it `advance` and `publish`."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from saguaro.kv.batch import Span
from saguaro.kv.changes import Changes

if TYPE_CHECKING:
    from saguaro.kv.pages import PagePool

# The name of a prefix in the pool's index. The empty prefix is named by a salt, and each longer one by a number.
# So two sequences share pages only if their salts are equal.
PrefixName = bytes | int
NO_SALT = b""
SALT_BYTES = 32


def salted(salt: bytes, part: bytes) -> bytes:
    """Adds to a salt something beside the tokens that sequences must have in common to share pages.

    That is a request's `cache_salt`, and anything that changes the keys and values, such as an adapter.
    """
    return hashlib.blake2b(part, key=salt, digest_size=SALT_BYTES).digest()


class PageTable:
    def __init__(self, pool: "PagePool", salt: bytes = NO_SALT) -> None:
        self._pool = pool
        self.salt = salt
        self.pages: list[int] = []
        self.length = 0  # leading positions that hold the KV of verified tokens
        self.matched = 0  # leading tokens that had pages in the prefix cache when it started
        self.state = 0  # in recurrent layers
        self._indexed = 0  # leading pages that are known to the prefix index
        self._prefix: PrefixName = salt

    @property
    def capacity(self) -> int:
        return len(self.pages) * self._pool.page_size

    @property
    def reach(self) -> int:
        """The capacity that it could have if it took every free page."""
        return self.capacity + self._pool.free_pages * self._pool.page_size

    def slot(self, position: int) -> int:
        page, within = divmod(position, self._pool.page_size)
        return self.pages[page] * self._pool.page_size + within

    def reserve(self, tokens: int) -> bool:
        """Grows to hold `tokens` positions, or changes nothing and returns False."""
        if tokens > self.reach:
            return False
        while self.capacity < tokens:
            self.pages.append(self._pool.allocate())
        return True

    def shrink(self, tokens: int) -> None:
        """Gives back the pages past the first `tokens` positions."""
        keep = self._pool.pages_for(tokens)
        spare, self.pages = self.pages[keep:], self.pages[:keep]
        self._pool.release(spare)

    def release(self) -> None:
        self.shrink(0)
        self.matched = 0
        self._start_after([])

    def share_prefix(self, tokens: Sequence[int]) -> int:
        """Starts an empty table with cached pages, and returns the number of tokens that they hold.

        The last token is never among them: it has to run, for its logits.
        """
        self._start_after(self._acquire_prefix(tokens))
        return self.length

    def span(self, tokens: list[int], outputs: int, parents: Sequence[int] = ()) -> Span:
        """Rows for the tokens that come next. Those before the tree must be committed before it is asked again."""
        return Span(tokens, self.length, self.pages, outputs, list(parents), self.state)

    def advance(self, slots: Sequence[int], changes: Changes) -> None:
        """Grows by a path that ran in these slots, and notes what the caches must do for that."""
        changes.moves += self._moves(slots)
        self.length += len(slots)

    def publish(self, tokens: Sequence[int]) -> None:
        """Offers others the pages that are full."""
        self._publish_until(self.length, tokens)

    def _acquire_prefix(self, tokens: Sequence[int]) -> list[int]:
        """Takes the cached pages, and returns the name of the prefix that each ends."""
        assert not self.pages
        size = self._pool.page_size
        names: list[int] = []
        for end in range(size, len(tokens), size):
            found = self._pool.acquire(names[-1] if names else self.salt, tokens[end - size : end])
            if found is None:
                break
            page, name = found
            self.pages.append(page)
            names.append(name)
        self.matched = self.capacity
        return names

    def _start_after(self, names: list[int]) -> None:
        self._indexed = len(names)
        self._prefix = names[-1] if names else self.salt
        self.length = len(names) * self._pool.page_size

    def _moves(self, slots: Sequence[int]) -> list[tuple[int, int]]:
        pairs = ((source, self.slot(position)) for position, source in enumerate(slots, self.length))
        return [(source, destination) for source, destination in pairs if source != destination]

    def _publish_until(self, length: int, tokens: Sequence[int]) -> None:
        size = self._pool.page_size
        while self._pool.caches_prefixes and (self._indexed + 1) * size <= length:
            start = self._indexed * size
            page = self.pages[self._indexed]
            self._prefix = self._pool.publish(self._prefix, tokens[start : start + size], page)
            self._indexed += 1
