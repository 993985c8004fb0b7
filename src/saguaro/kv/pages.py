"""The pool of KV pages, and the index that lets sequences share the pages of a common prefix."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

PAGE_SIZE = 16

# A full page's contents: the name of the prefix before it, and its own tokens. Names are never
# reused and keys are compared whole, so a match is exact.
_Key = tuple[int, tuple[int, ...]]
EMPTY_PREFIX = 0


class PagePool:
    """Counts references to pages. An indexed page that nobody holds stays findable until evicted.

    The memory behind a page is touched only when the page is first used. So no new page is opened
    while more than `idle_limit` indexed pages lie idle. With a limit of None nothing is indexed.
    """

    def __init__(self, pages: int, page_size: int = PAGE_SIZE, idle_limit: int | None = None) -> None:
        self.pages = pages
        self.page_size = page_size
        self._idle_limit = idle_limit
        self._opened = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._references: dict[int, int] = {}
        self._index: dict[_Key, tuple[int, int]] = {}  # to the page, and the prefix's name with it
        self._keys: dict[int, _Key] = {}
        self._names = itertools.count(EMPTY_PREFIX + 1)

    @property
    def free_pages(self) -> int:
        return self.pages - len(self._references)

    @property
    def caches_prefixes(self) -> bool:
        return self._idle_limit is not None

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self) -> int:
        assert self.free_pages > 0
        if self._blank:
            page = self._blank.pop()
        elif self._opened < self.pages and len(self._idle) <= (self._idle_limit or 0):
            page = self._opened
            self._opened += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._index[self._keys.pop(page)]
        self._references[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: a prefix is then evicted from its end, and what remains is still of use.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page] == 0:
                del self._references[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def find(self, prefix: int, tokens: Sequence[int]) -> tuple[int, int] | None:
        """Takes a reference to the page that holds `tokens` after `prefix`; gives it and the new name."""
        found = self._index.get((prefix, tuple(tokens)))
        if found is not None:
            page = found[0]
            self._idle.pop(page, None)
            self._references[page] = self._references.get(page, 0) + 1
        return found

    def publish(self, prefix: int, tokens: Sequence[int], page: int) -> int:
        """Indexes a page that will not change again, and returns the name of the prefix it ends."""
        key = (prefix, tuple(tokens))
        if key not in self._index:
            self._index[key] = (page, next(self._names))
            self._keys[page] = key
        return self._index[key][1]
