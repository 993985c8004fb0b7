"""The pool of KV pages, the index that lets sequences share a common prefix, and each sequence's page table."""

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from saguaro.kv.allowance import Affordable, Allowance, everything
from saguaro.kv.batch import Batch, Span
from saguaro.kv.changes import Changes

PAGE_SIZE = 16
# An image whose rows all see each other runs in one pass, which may make that longer by this many rows.
MAX_IMAGE_ROWS = 320

# The name of a prefix in the pool's index. The empty prefix is named by a salt, and each longer one by a number.
PrefixName = bytes | int
# A full page's contents: the name of the prefix before it, and its own tokens. Names are never
# reused and keys are compared whole, so a match is exact.
_Key = tuple[PrefixName, tuple[int, ...]]

# Two sequences share pages only if their salts are equal.
NO_SALT = b""
SALT_BYTES = 32


@dataclass(frozen=True)
class HybridConfig:
    """What a pool holds for windows and recurrent layers. kv/hybrid.py explains the words."""

    window: int  # the widest; 0 if no layer has one
    is_recurrent: bool
    state_slots: int
    resume_points: int  # that stay once their sequences have left
    pass_rows: int  # the most that run between two commits, outside the scratch slots
    scratch_tokens: int = 0  # the most slots that a draft's branches may take

    @property
    def states(self) -> int:
        return self.state_slots + self.resume_points + 1

    def window_pages(self, page_size: int) -> int:
        """A window may start and end inside a page, and so may the rows of a pass."""
        return self.window // page_size + 3

    def live_pages(self, page_size: int) -> int:
        """The most recent pages that can be in use at once."""
        # A window's rows are copied out of the scratch slots when they are accepted.
        loose_tokens = self.pass_rows + self.scratch_tokens * (2 if self.window else 1)
        return self.state_slots * self.window_pages(page_size) + loose_tokens // page_size + 2

    def recent_pages(self, page_size: int) -> int:
        return self.live_pages(page_size) + self.kept_pages(page_size)

    def kept_pages(self, page_size: int) -> int:
        """The most that stay for resume points."""
        return self.resume_points * -(-self.window // page_size)


class ResumePoint(NamedTuple):
    """Where the caches hold all that a sequence needs, beside its pages, to go on from `length`."""

    length: int
    recent_pages: Sequence[int] = ()  # those of the window before it
    state: int | None = None


class PagePool:
    """Counts references to pages. An indexed page that nobody holds stays findable until evicted.

    The memory behind a page is touched only when the page is first used. So an idle page is evicted in place of
    opening one, if more than `idle_limit` lie idle or no more is `affordable`.
    With a limit of None nothing is indexed.
    """

    hybrid: HybridConfig | None = None

    def __init__(
        self, pages: int, page_size: int = PAGE_SIZE, idle_limit: int | None = None, affordable: Affordable = everything
    ) -> None:
        self.pages = pages
        self.page_size = page_size
        self.scratch_tokens = pages * page_size  # the most slots that a draft's branches may take
        self.recent_slots = self.state_count = 0
        self._idle_limit = idle_limit
        self._allowance = Allowance(pages, affordable)
        self._opened = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._references: dict[int, int] = {}
        self._index: dict[_Key, tuple[int, int]] = {}  # to the page, and the prefix's name with it
        self._keys: dict[int, _Key] = {}
        self._names = itertools.count()

    @property
    def free_pages(self) -> int:
        return self.pages - len(self._references)

    @property
    def caches_prefixes(self) -> bool:
        return self._idle_limit is not None

    def table(self, salt: bytes = NO_SALT) -> "PageTable":
        """For a new sequence."""
        return PageTable(self, salt)

    def locate(self, batch: Batch) -> Batch:
        """The batch, with wherever else its rows lie in this pool."""
        return batch

    def take_changes(self) -> Changes:
        """Whatever its tables have asked of the caches since the last call."""
        return Changes()

    def is_indexed(self, page: int) -> bool:
        return page in self._keys

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self) -> int:
        assert self.free_pages > 0
        if self._blank:
            page = self._blank.pop()
        elif not self._idle or self._request_new_page():
            page = self._opened
            self._opened += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._index[self._keys.pop(page)]
            self._on_emptied(page)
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
                    self._empty(page)

    def acquire(self, prefix: PrefixName, tokens: Sequence[int]) -> tuple[int, int] | None:
        """Takes a reference to the page that holds `tokens` after `prefix`; gives it and the new name."""
        found = self._index.get((prefix, tuple(tokens)))
        if found is not None:
            page = found[0]
            self._idle.pop(page, None)
            self._references[page] = self._references.get(page, 0) + 1
        return found

    def publish(self, prefix: PrefixName, tokens: Sequence[int], page: int) -> int:
        """Indexes a page that will not change again, and returns the name of the prefix it ends."""
        key = (prefix, tuple(tokens))
        if key not in self._index:
            self._index[key] = (page, next(self._names))
            self._keys[page] = key
        indexed, name = self._index[key]
        if self._is_better(page, indexed):
            self._index[key] = (page, name)
            self._keys[page] = self._keys.pop(indexed)
            if indexed in self._idle:
                del self._idle[indexed]
                self._empty(indexed)
        return name

    def forget_prefixes(self) -> None:
        """Empties the index. Running sequences keep their pages."""
        for page in self._idle:
            self._empty(page)
        self._idle.clear()
        self._index.clear()
        self._keys.clear()

    def _request_new_page(self) -> bool:
        has_room = self._opened < self.pages and len(self._idle) <= (self._idle_limit or 0)
        return has_room and self._allowance.request_one_more(self._opened)

    def _empty(self, page: int) -> None:
        self._blank.append(page)
        self._on_emptied(page)

    def _on_emptied(self, page: int) -> None:
        """A page's contents are gone."""

    def _is_better(self, page: int, indexed: int) -> bool:
        """Whether a page should take the place of the indexed one with the same tokens."""
        return False


class PageTable:
    """One sequence's cache. A round takes a `span` from it, runs that, and then has it `advance` and `publish`."""

    def __init__(self, pool: PagePool, salt: bytes = NO_SALT) -> None:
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

    def publish(self, tokens: Sequence[int]) -> list[ResumePoint]:
        """Offers others the pages that are full. Returns any resume points that it made, good until the next pass."""
        self._publish_until(self.length, tokens)
        return []

    def resume_points(self, lengths: Sequence[int]) -> list[ResumePoint]:
        """Of these page boundaries, those that a later sequence could go on from with what the caches hold now."""
        return [ResumePoint(length) for length in lengths]

    def skip_to(self, length: int) -> ResumePoint:
        """Counts its pages up to that boundary as computed. The caller fills them, and the places that are returned."""
        self.length = length
        return ResumePoint(length)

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


def salted(salt: bytes, part: bytes) -> bytes:
    """Adds to a salt something beside the tokens that sequences must have in common to share pages.

    That is a request's `cache_salt`, and anything that changes the keys and values, such as an adapter.
    """
    return hashlib.blake2b(part, key=salt, digest_size=SALT_BYTES).digest()
