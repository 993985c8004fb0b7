"""Decides who runs in each round, and finds their pages. Seats, pages and rows are shared between owners."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from saguaro.engine.pass_size import PassSize
from saguaro.engine.sequence import Owner, Sequence
from saguaro.engine.shares import prompt_rows, proposal_rows
from saguaro.engine.waiting import Waiting
from saguaro.kv.pages import PagePool

# A sequence that waits for pages lets this many smaller ones go ahead. Then all wait behind it.
MOST_OVERTAKERS = 32


@dataclass
class Schedule:
    rooms: dict[Sequence, int] = field(default_factory=dict)  # decoding: how many nodes a proposal may have
    chunks: dict[Sequence, int] = field(default_factory=dict)  # prefilling: how many tokens to read
    preempted: list[Sequence] = field(default_factory=list)
    is_crowded: bool = False  # proposals are short of rows or pages


class Scheduler:
    def __init__(self, pool: PagePool, max_sequences: int, max_rows: int, least_rows: int | None = None) -> None:
        """Where passes are slow, prompts get fewer rows in each, down to `least_rows`."""
        self.pool = pool
        self.max_sequences = min(max_sequences, max_rows, pool.seating.seats if pool.seating else max_sequences)
        self._max_rows = max_rows  # in a pass, speculative rows included
        self.pass_size = PassSize(least_rows or max_rows, max_rows)
        self.waiting = Waiting()
        self.running: list[Sequence] = []  # oldest first

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        self.waiting.discard(sequence)
        sequence.table.release()

    def schedule(self, nodes: Mapping[Sequence, int], can_choose: Callable[[Sequence], bool]) -> Schedule:
        """`nodes` has the largest proposal of each sequence that is being drafted for.

        A sequence that cannot choose a token just now keeps its seat, and gets no row that would choose one.
        """
        plan = Schedule()
        self._secure_pages(plan)
        if self.waiting and not plan.preempted:
            self._fill_seats(plan)
        decoding = [sequence for sequence in self.running if sequence.is_decoding and can_choose(sequence)]
        unread = {}
        for sequence in self.running:
            if not sequence.is_decoding:
                end = len(sequence.tokens) if can_choose(sequence) else len(sequence.tokens) - 1
                if end > sequence.table.length:
                    unread[sequence] = end - sequence.table.length
        self._share_rows(plan, {s: s.shape.useful_nodes(nodes.get(s, 0), s.depth_left()) for s in decoding}, unread)
        return plan

    def _share_rows(self, plan: Schedule, wanted: dict[Sequence, int], unread: dict[Sequence, int]) -> None:
        """Proposals may take half the spare rows before prompts do, and what prompts leave."""
        spare = self._max_rows - len(wanted)
        for_prompts = spare - min(sum(wanted.values()), spare // 2)
        for_prompts = min(for_prompts, self.pass_size.rows_for(sum(unread.values())))
        plan.chunks = prompt_rows(unread, for_prompts, {sequence.owner for sequence in wanted})
        shares = proposal_rows(wanted, spare - sum(plan.chunks.values()))
        for sequence in wanted:
            # Guesses only ever get pages that are free.
            plan.rooms[sequence] = min(shares[sequence], sequence.table.reach - len(sequence.tokens))
            sequence.table.reserve(len(sequence.tokens) + plan.rooms[sequence])
        plan.is_crowded = plan.rooms != wanted

    def _secure_pages(self, plan: Schedule) -> None:
        """Makes room for every verified token. The oldest sequence never yields, so one always gets on."""
        for sequence in list(self.running):
            while sequence not in plan.preempted and not sequence.table.reserve(len(sequence.tokens)):
                self._preempt(_most_spare(self.running, 1) or self.running[-1], plan)

    def _preempt(self, sequence: Sequence, plan: Schedule) -> None:
        """It starts over later, from whatever the prefix cache has kept."""
        self.remove(sequence)
        self.waiting.put_back(sequence)
        plan.preempted.append(sequence)

    def _fill_seats(self, plan: Schedule) -> None:
        """The owner with the fewest seats goes first, and equals take turns."""
        # Enough to fill every seat, even if some have one already and some have to be passed over.
        owners = list(itertools.islice(self.waiting.owners(), 2 * self.max_sequences + MOST_OVERTAKERS))
        passed: list[Sequence] = []  # for want of pages
        seats = _seats(self.running)
        while owners:
            owner = min(owners, key=seats.__getitem__)
            if len(self.running) >= self.max_sequences and max(seats.values()) < seats[owner] + 2:
                return
            owners.remove(owner)
            sequence = self.waiting.first_of(owner)
            if sequence is None or sequence in plan.preempted:
                continue
            if passed and len(sequence.tokens) >= len(passed[-1].tokens):
                continue
            _share_prefix(sequence)
            if self._is_being_read(sequence):
                sequence.table.release()
            elif (victims := self._victims_for(sequence)) is None:
                sequence.table.release()
                passed.append(sequence)
            else:
                self._admit(sequence, victims, plan)
                owners.append(owner)
                seats = _seats(self.running)
                for other in passed:
                    other.overtakers += 1
            if any(other.overtakers >= MOST_OVERTAKERS for other in passed):
                return

    def _admit(self, sequence: Sequence, victims: list[Sequence], plan: Schedule) -> None:
        for victim in victims:
            self._preempt(victim, plan)
        if victims and not sequence.table.pages:  # some caches can be resumed only from a seat
            sequence.table.release()
            _share_prefix(sequence)
        is_reserved = sequence.table.reserve(len(sequence.tokens))
        assert is_reserved
        sequence.admit(sequence.table.length)
        self.waiting.take(sequence)
        self.running.append(sequence)

    def _victims_for(self, sequence: Sequence) -> list[Sequence] | None:
        """Those that must yield for it to have a seat and its pages, or None if that would be unfair.

        An owner yields only if it still has as many seats afterwards as the one that it yields to.
        """
        lacking = self.pool.pages_for(len(sequence.tokens)) - len(sequence.table.pages) - self.pool.free_pages
        staying, victims = list(self.running), []
        seats = _seats(staying)[sequence.owner] + 1
        while lacking > 0 or len(staying) >= self.max_sequences:
            if (victim := _most_spare(staying, seats, for_pages=lacking > 0)) is None:
                return None
            staying.remove(victim)
            victims.append(victim)
            shared = (other.table.pages for other in (*staying, sequence))
            lacking -= len(set(victim.table.pages).difference(*shared))
        return victims

    def _is_being_read(self, sequence: Sequence) -> bool:
        """Whether another sequence is about to compute its next page, so that waiting saves the work."""
        end = sequence.table.matched + self.pool.page_size
        if not self.pool.caches_prefixes or end >= len(sequence.tokens) or sequence.is_scoring:
            return False
        # Another's last token does not count, since it may have to wait for a grammar.
        readers = (other for other in self.running if not other.is_decoding and other.table.length + 1 < end)
        prefix = sequence.tokens[:end]
        return any(other.tokens[:end] == prefix for other in readers)


def _share_prefix(sequence: Sequence) -> None:
    """A prompt that wants logprobs has to run whole."""
    if not sequence.is_scoring:
        sequence.table.share_prefix(sequence.tokens)


def _seats(running: list[Sequence]) -> Counter[Owner]:
    return Counter(sequence.owner for sequence in running)


def _most_spare(running: list[Sequence], kept_seats: int, for_pages: bool = True) -> Sequence | None:
    """The newest sequence of the owner with the most pages, or seats, among those with more than `kept_seats`."""
    seats = _seats(running)
    held: Counter[Owner] = Counter()
    for sequence in running:
        held[sequence.owner] += len(sequence.table.pages) if for_pages else 1
    spare = [sequence for sequence in reversed(running) if seats[sequence.owner] > kept_seats]
    return max(spare, key=lambda sequence: held[sequence.owner], default=None)
