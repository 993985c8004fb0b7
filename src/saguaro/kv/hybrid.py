"""The cache of a model in which some layers keep less than every position: windows, and recurrent states.

Pages are numbered as in any pool, and full attention uses them as they are. The other layers have a
smaller memory of *recent pages*. A page is given one when it is first written, and loses it once it
has left the window. Recurrent layers keep one *state* for each sequence, and use recent pages only
to log the rows that are not yet verified.

A sequence takes a *state slot*, which stands for a state and a window's worth of recent pages, so neither
can run out in mid-round. It can resume from a cached prefix only at a *resume point*: a page boundary
whose state was saved and whose window was kept.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from saguaro.kv.allowance import Affordable, Allowance, everything
from saguaro.kv.batch import POSITION, SETTLED, SHARED, SLOT, Batch, Span
from saguaro.kv.changes import Changes, Fold
from saguaro.kv.pages import NO_SALT, HybridConfig, PagePool, PageTable, ResumePoint

# A later prompt may lack the end of this one, so resume points are made these many tokens before it, the most useful
# first. The next turn drops the template's last tokens, such as an opening <think>. A new conversation drops the
# messages after the system prompt, however long those were.
_DROPPED_TOKENS = (6, 512, 64, 2048, 8192)
# Those of this many prompts fit the pool together, so that a side request does not evict a conversation's.
_PROMPTS_KEPT = 4
# The recent page of every page that has none. It is never written.
_NOWHERE = 0


class HybridPool(PagePool):
    hybrid: HybridConfig

    def __init__(
        self, pages: int, page_size: int, idle_limit: int | None, hybrid: HybridConfig, affordable: Affordable
    ) -> None:
        super().__init__(pages, page_size, idle_limit, affordable)
        self.hybrid = hybrid
        self.scratch_tokens = hybrid.scratch_tokens
        self.free_state_slots = hybrid.state_slots
        # States are counted, indexed and evicted just as pages are.
        self.states = PagePool(hybrid.states, idle_limit=hybrid.resume_points, affordable=affordable)
        self.restores: dict[int, int] = {}  # for the runner to carry out: by state, the saved one that it starts as
        self._max_kept = hybrid.kept_pages(page_size)
        recent_pages = 1 + min(pages, hybrid.recent_pages(page_size))
        self.recent_slots, self.state_count = recent_pages * page_size, self.states.pages
        self._recent_of = np.full(pages, _NOWHERE, np.int32)
        self._recent_allowance = Allowance(recent_pages, affordable)
        self._last_recent = _NOWHERE  # the highest that has been opened
        self._blank_recent: list[int] = []
        self._readers: Counter[int] = Counter()  # by page: the sequences that have it in their window
        self._kept: set[int] = set()  # pages that lie in a resume point's window
        self._unread: OrderedDict[int, None] = OrderedDict()  # the kept pages with no reader, oldest first

    def table(self, salt: bytes = NO_SALT) -> "HybridTable":
        return HybridTable(self, salt)

    def locate(self, batch: Batch) -> Batch:
        written = batch.rows if self.hybrid.window else batch.rows[batch.rows[:, POSITION] >= batch.rows[:, SETTLED]]
        self.attach(written[:, SLOT].tolist())
        rows = batch.rows.copy()
        rows[:, SLOT] = self.recent_slots_of(rows[:, SLOT])
        if batch.image_ends is not None:
            rows[:, SHARED] = np.maximum(rows[:, SHARED], batch.image_ends)
        recent = batch._replace(rows=rows, pages=self._recent_of[batch.pages], slots=self.recent_slots_of(batch.slots))
        return batch._replace(recent=recent)

    def take_changes(self) -> Changes:
        restores, self.restores = self.restores, {}
        return Changes(restores=restores)

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self.states.forget_prefixes()

    def recent_pages_of(self, pages: Sequence[int]) -> list[int]:
        return [int(self._recent_of[page]) for page in pages]

    def recent_slots_of(self, slots: Sequence[int] | NDArray[np.int32]) -> NDArray[np.int32]:
        pages, within = np.divmod(np.asarray(slots, np.int32), self.page_size)
        recent: NDArray[np.int32] = self._recent_of[pages] * self.page_size + within
        return recent

    def attach(self, slots: Iterable[int]) -> None:
        """Gives these slots' pages recent pages."""
        for page in {slot // self.page_size for slot in slots}:
            if not self.has_recent(page):
                self._recent_of[page] = self._allocate_recent()

    def has_recent(self, page: int) -> bool:
        return bool(self._recent_of[page] != _NOWHERE)

    def start_reading(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._readers[page] += 1
            self._unread.pop(page, None)

    def stop_reading(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._readers[page] -= 1
            if self._readers[page]:
                continue
            del self._readers[page]
            if page in self._kept and self.is_indexed(page):
                self._unread[page] = None
            else:
                self.detach(page)
        while len(self._unread) > self._max_kept:
            self.detach(next(iter(self._unread)))

    def keep(self, pages: Iterable[int]) -> None:
        """Their recent pages outlive their readers."""
        self._kept.update(pages)

    def detach(self, page: int) -> None:
        if self.has_recent(page):
            self._blank_recent.append(int(self._recent_of[page]))
            self._recent_of[page] = _NOWHERE
        self._kept.discard(page)
        self._unread.pop(page, None)

    def _allocate_recent(self) -> int:
        if not self._blank_recent and self._unread and not self._recent_allowance.request_one_more(self._last_recent):
            self.detach(next(iter(self._unread)))
        if self._blank_recent:
            return self._blank_recent.pop()
        self._last_recent += 1
        assert self._last_recent * self.page_size < self.recent_slots
        return self._last_recent

    def _on_emptied(self, page: int) -> None:
        self.detach(page)

    def _is_better(self, page: int, indexed: int) -> bool:
        return self.has_recent(page) and not self.has_recent(indexed) and bool(self.hybrid.window)


class HybridTable(PageTable):
    _pool: HybridPool

    def __init__(self, pool: HybridPool, salt: bytes) -> None:
        super().__init__(pool, salt)
        self._hybrid = pool.hybrid
        self._has_state_slot = False
        self._folded = 0  # positions that the state holds
        self._reading = range(0)  # its pages that it counts as a reader of, by their index in the table
        self._resume_points: set[int] = set()  # those that it has yet to make
        self._saving: dict[int, int] = {}  # by length, the states that the pass in progress writes

    @property
    def reach(self) -> int:
        return super().reach if self._has_state_slot or self._pool.free_state_slots else 0

    def reserve(self, tokens: int) -> bool:
        return super().reserve(tokens) and self._take_state_slot()

    def release(self) -> None:
        pool = self._pool
        # The next turn of a chat starts with this one. Without a state to save, that costs nothing to prepare for.
        if not self._hybrid.is_recurrent:
            pool.keep(self._window_before(self._indexed * pool.page_size))
        pool.stop_reading(self.pages[self._reading.start : self._reading.stop])
        self._reading = range(0)
        if self._has_state_slot:
            pool.free_state_slots += 1
            pool.restores.pop(self.state, None)
            pool.states.release([self.state, *self._saving.values()])
        self._has_state_slot = False
        self._folded = 0
        self._resume_points = set()
        self._saving = {}
        super().release()

    def share_prefix(self, tokens: Sequence[int]) -> int:
        """Takes the cached pages up to the last resume point, and plans points of its own.

        One is where these tokens part from the cache, as after a system prompt. The others lie before their end.
        """
        pool, size = self._pool, self._pool.page_size
        if not self._take_state_slot():
            return 0
        names = self._acquire_prefix(tokens)
        count = len(names)
        while count and not self._try_resume(count, names[count - 1]):
            count -= 1
        self.shrink(count * size)
        self._start_after(names[:count])
        self._folded = self.length
        self._reading = range(self._window_start(self.length), count)
        pool.start_reading(self._window_before(self.length))
        if pool.caches_prefixes:
            distances = _DROPPED_TOKENS[: max(1, self._hybrid.resume_points // _PROMPTS_KEPT)]
            lengths = [self.matched, *((len(tokens) - distance) // size * size for distance in distances)]
            self._resume_points = {length for length in lengths if length > self.length}
        return self.length

    def span(self, tokens: list[int], outputs: int, parents: Sequence[int] = ()) -> Span:
        assert self._has_state_slot and self._folded == self.length
        span = super().span(tokens, outputs, parents)
        self._folded = span.settled
        if self._hybrid.is_recurrent:
            reached = [length for length in self._resume_points if self.length < length <= span.settled]
            # A state is always left for each free state slot.
            for length in reached[: self._pool.states.free_pages - self._pool.free_state_slots]:
                span.saves[length - 1] = self._saving[length] = self._pool.states.allocate()
        return span

    def advance(self, slots: Sequence[int], changes: Changes) -> None:
        pool, start = self._pool, self.length
        if self._hybrid.is_recurrent and (unfolded := slots[self._folded - start :]):
            changes.folds.append(Fold(self.state, self._folded, pool.recent_slots_of(unfolded).tolist()))
        moves = self._moves(slots)
        changes.moves += moves
        if self._hybrid.window and moves:
            sources, destinations = zip(*moves, strict=True)
            pool.attach(destinations)
            recent_sources = pool.recent_slots_of(sources).tolist()
            recent_destinations = pool.recent_slots_of(destinations).tolist()
            changes.recent_moves += zip(recent_sources, recent_destinations, strict=True)
        self.length = self._folded = start + len(slots)

    def publish(self, tokens: Sequence[int]) -> list[ResumePoint]:
        pool = self._pool
        made = []
        for length in sorted(length for length in self._resume_points if length <= self.length):
            self._publish_until(length, tokens)
            self._resume_points.remove(length)
            pool.keep(self._window_before(length))
            if length in self._saving or not self._hybrid.is_recurrent:
                made.append(self._resume_point(length, self._saving.get(length)))
            if length in self._saving:
                pool.states.publish(self._prefix, (), self._saving[length])
                pool.states.release([self._saving.pop(length)])
        super().publish(tokens)
        self._slide()
        return made

    def resume_points(self, lengths: Sequence[int]) -> list[ResumePoint]:
        if self._hybrid.is_recurrent:
            return []
        whole = (length for length in lengths if all(map(self._pool.has_recent, self._window_before(length))))
        return [self._resume_point(length, None) for length in whole]

    def skip_to(self, length: int) -> ResumePoint:
        pool, window = self._pool, self._window_before(length)
        # It takes the new window first, since the two may overlap.
        pool.start_reading(window)
        pool.stop_reading(self.pages[self._reading.start : self._reading.stop])
        pool.attach(page * pool.page_size for page in window)
        self._reading = range(self._window_start(length), length // pool.page_size)
        self._resume_points = {point for point in self._resume_points if point > length}
        self.length = self._folded = length
        return self._resume_point(length, self.state if self._hybrid.is_recurrent else None)

    def _resume_point(self, length: int, state: int | None) -> ResumePoint:
        return ResumePoint(length, self._pool.recent_pages_of(self._window_before(length)), state)

    def _take_state_slot(self) -> bool:
        if not self._has_state_slot and self._pool.free_state_slots:
            self._pool.free_state_slots -= 1
            self._has_state_slot = True
            self.state = self._pool.states.allocate()
        return self._has_state_slot

    def _try_resume(self, pages: int, prefix: int) -> bool:
        """Starts from the end of that many pages if a resume point is there, and says whether one was."""
        pool = self._pool
        if not all(map(pool.has_recent, self._window_before(pages * pool.page_size))):
            return False
        if self._hybrid.is_recurrent:
            if (found := pool.states.acquire(prefix, ())) is None:
                return False
            # The copy is made before any pass, so the saved state cannot be overwritten first.
            pool.restores[self.state] = found[0]
            pool.states.release([found[0]])
        return True

    def _window_start(self, length: int) -> int:
        """The first page that the token at `length` sees."""
        return max(0, length - max(0, self._hybrid.window - 1)) // self._pool.page_size

    def _window_before(self, length: int) -> list[int]:
        return self.pages[self._window_start(length) : length // self._pool.page_size]

    def _slide(self) -> None:
        """Reads the pages that it has written since, and lets go of those that have left the window."""
        pool, before = self._pool, self._reading
        # A chat's next turn resumes at the last page boundary, so the window is measured from there.
        boundary = self.length // pool.page_size * pool.page_size
        self._reading = range(self._window_start(boundary), pool.pages_for(self.length))
        pool.start_reading(self.pages[before.stop : self._reading.stop])
        pool.stop_reading(self.pages[before.start : self._reading.start])


def pool_of(
    pages: int, page_size: int, idle_limit: int | None, hybrid: HybridConfig | None, affordable: Affordable = everything
) -> PagePool:
    if hybrid:
        return HybridPool(pages, page_size, idle_limit, hybrid, affordable)
    return PagePool(pages, page_size, idle_limit, affordable)
