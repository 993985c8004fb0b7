"""One sequence's pages."""

from collections.abc import Sequence

from saguaro.kv.pages import EMPTY_PREFIX, PagePool


class PageTable:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.pages: list[int] = []
        self.length = 0  # leading positions that hold the KV of verified tokens
        self._indexed = 0  # leading pages that are known to the prefix index
        self._prefix = EMPTY_PREFIX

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
        self.length, self._indexed, self._prefix = 0, 0, EMPTY_PREFIX

    def share_prefix(self, tokens: Sequence[int]) -> int:
        """Starts an empty table with cached pages, and returns the number of tokens that they hold.

        The last token is never among them: it has to run, for its logits.
        """
        assert not self.pages
        size = self._pool.page_size
        for end in range(size, len(tokens), size):
            found = self._pool.find(self._prefix, tokens[end - size : end])
            if found is None:
                break
            page, self._prefix = found
            self.pages.append(page)
        self._indexed = len(self.pages)
        self.length = self.capacity
        return self.length

    def publish(
        self,
        tokens: Sequence[int],
    ) -> None:
        """Offers others the pages that are full."""
        size = self._pool.page_size
        while self._pool.caches_prefixes and (self._indexed + 1) * size <= self.length:
            start = self._indexed * size
            page = self.pages[self._indexed]
            self._prefix = self._pool.publish(self._prefix, tokens[start : start + size], page)
            self._indexed += 1
