"""Decides who runs in each round, and finds their pages.

Three things are scarce: *running slots*, of which there are `max_num_seqs`; *pages*, which hold some tokens' KV; and
*rows*, which are the tokens of the target's pass. Each is shared fairly between *clients*, such as HTTP requests,
however many sequences a client has. A sequence that is *pre-empted* gives up its slot and its pages, and waits again.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from saguaro.engine.pass_size import PassSize
from saguaro.engine.prompt_cache import PromptCache
from saguaro.engine.sequence import Client, Sequence
from saguaro.engine.shares import prompt_rows, proposal_rows, with_whole_images
from saguaro.engine.waiting import Waiting
from saguaro.kv.pages import PagePool

# A sequence that waits for pages lets this many smaller ones go ahead. Then all wait behind it.
MAX_OVERTAKERS = 32


@dataclass
class Schedule:
    """What one round runs."""

    token_budgets: dict[Sequence, int] = field(default_factory=dict)  # decoding: how many nodes a proposal may have
    chunks: dict[Sequence, int] = field(default_factory=dict)  # prefilling: how many tokens to read
    preempted: list[Sequence] = field(default_factory=list)
    is_crowded: bool = False  # some proposal has a smaller token budget than it wanted, for lack of rows or pages

    @property
    def is_empty(self) -> bool:
        return not (self.token_budgets or self.chunks or self.preempted)


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        max_sequences: int,
        max_rows: int,
        min_rows: int | None = None,
        prompt_cache: PromptCache | None = None,
    ) -> None:
        """Where passes are slow, prompts get fewer rows in each, down to `min_rows`."""
        self.pool = pool
        self.max_sequences = min(max_sequences, max_rows)
        if pool.hybrid:
            self.max_sequences = min(self.max_sequences, pool.hybrid.state_slots)
        self._max_rows = max_rows  # in a pass, speculative rows included
        self.pass_size = PassSize(min_rows or max_rows, max_rows)
        self.prompt_cache = prompt_cache
        self.waiting = Waiting()
        self.running: list[Sequence] = []  # oldest first

    def publish(self, sequence: Sequence) -> None:
        """After a commit, it offers what the sequence has computed to later ones."""
        resume_points = sequence.table.publish(sequence.cache_keys)
        if self.prompt_cache:
            self.prompt_cache.store(sequence, resume_points)

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()
        if self.prompt_cache:
            self.prompt_cache.clear()

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        self.waiting.discard(sequence)
        if self.prompt_cache:
            self.prompt_cache.store_ends(sequence)
        sequence.table.release()

    def schedule(self, nodes: Mapping[Sequence, int], wait_for_mask: Callable[[Sequence], bool]) -> Schedule:
        """`nodes` has the size of the largest proposal for each sequence that is being drafted for.

        `wait_for_mask` says whether a sequence's grammar is ready for the next token. A sequence whose grammar is not
        keeps its running slot, but gets no row that would choose a token.
        """
        schedule = Schedule()
        self._secure_pages(schedule)
        if self.waiting and not schedule.preempted:
            self._fill_running_slots(schedule)
        wanted = {
            sequence: sequence.tree_config.useful_nodes(nodes.get(sequence, 0), sequence.depth_left())
            for sequence in self.running
            if sequence.is_decoding and wait_for_mask(sequence)
        }
        unread = {}
        for sequence in self.running:
            if not sequence.is_decoding:
                # The row of a prompt's last token chooses the first token of the output.
                end = len(sequence.tokens) if wait_for_mask(sequence) else len(sequence.tokens) - 1
                if end > sequence.table.length:
                    unread[sequence] = end - sequence.table.length
        self._share_rows(schedule, wanted, unread)
        return schedule

    def _share_rows(self, schedule: Schedule, wanted: dict[Sequence, int], unread: dict[Sequence, int]) -> None:
        """Divides the pass between the nodes that decoding sequences want, and the unread tokens of prompts.

        Each decoding sequence has one row for its last token. Proposals have first claim on half of the other rows,
        and also get whatever the prompts leave.
        """
        spare = self._max_rows - len(wanted)
        for_prompts = spare - min(sum(wanted.values()), spare // 2)
        for_prompts = min(for_prompts, self.pass_size.rows_for(sum(unread.values())))
        schedule.chunks = with_whole_images(prompt_rows(unread, for_prompts, {sequence.client for sequence in wanted}))
        shares = proposal_rows(wanted, max(0, spare - sum(schedule.chunks.values())))
        for sequence in wanted:
            # A proposal only ever gets pages that are free, so nobody is pre-empted for a drafted token.
            schedule.token_budgets[sequence] = min(shares[sequence], sequence.table.reach - len(sequence.tokens))
            sequence.table.reserve(len(sequence.tokens) + schedule.token_budgets[sequence])
        schedule.is_crowded = schedule.token_budgets != wanted

    def _secure_pages(self, schedule: Schedule) -> None:
        """Finds a page for every verified token. The oldest sequence is never pre-empted, so one always advances."""
        for sequence in list(self.running):
            while sequence not in schedule.preempted and not sequence.table.reserve(len(sequence.tokens)):
                victim = _next_victim(self.running, kept_slots=1) or self.running[-1]
                self._preempt(victim, schedule)

    def _preempt(self, sequence: Sequence, schedule: Schedule) -> None:
        """The sequence starts over later, from whatever the prefix cache has kept of it."""
        self.remove(sequence)
        self.waiting.put_back(sequence)
        schedule.preempted.append(sequence)

    def _fill_running_slots(self, schedule: Schedule) -> None:
        """Admits waiting sequences. The client with the fewest slots goes first, and equals take turns."""
        # These are enough clients to fill every slot, even if some have one already and some have to be passed over.
        clients = list(itertools.islice(self.waiting.clients(), 2 * self.max_sequences + MAX_OVERTAKERS))
        passed: list[Sequence] = []  # those that were passed over for lack of pages, each shorter than the last
        running_slots = _running_slots(self.running)
        while clients:
            client = min(clients, key=running_slots.__getitem__)
            # With no running slot free, one can be taken only from a client that has at least two more.
            if len(self.running) >= self.max_sequences and max(running_slots.values()) < running_slots[client] + 2:
                return
            clients.remove(client)
            sequence = self.waiting.first_of(client)
            if sequence is None or sequence in schedule.preempted:
                continue
            if passed and len(sequence.tokens) >= len(passed[-1].tokens):
                continue
            _share_prefix(sequence)
            if self._next_page_is_being_read(sequence):
                sequence.table.release()
            elif (victims := self._victims_for(sequence)) is None:
                sequence.table.release()
                passed.append(sequence)
            else:
                self._admit(sequence, victims, schedule)
                clients.append(client)
                running_slots = _running_slots(self.running)
                for other in passed:
                    other.overtakers += 1
            if any(other.overtakers >= MAX_OVERTAKERS for other in passed):
                return

    def _admit(self, sequence: Sequence, victims: list[Sequence], schedule: Schedule) -> None:
        for victim in victims:
            self._preempt(victim, schedule)
        if victims and not sequence.table.pages:  # some caches can be resumed only from a running slot
            sequence.table.release()
            _share_prefix(sequence)
        is_reserved = sequence.table.reserve(len(sequence.tokens))
        assert is_reserved
        if self.prompt_cache:
            self.prompt_cache.restore(sequence)
        sequence.admit(sequence.table.length)
        self.waiting.take(sequence)
        self.running.append(sequence)

    def _victims_for(self, sequence: Sequence) -> list[Sequence] | None:
        """The sequences to pre-empt so that this one has a running slot and its pages, or None if that would be unfair.

        A client gives up a running slot only if it still has as many afterwards as the newcomer's client.
        """
        lacking = self.pool.pages_for(len(sequence.tokens)) - len(sequence.table.pages) - self.pool.free_pages
        staying = list(self.running)
        victims = []
        running_slots = _running_slots(staying)[sequence.client] + 1
        while lacking > 0 or len(staying) >= self.max_sequences:
            victim = _next_victim(staying, running_slots, for_pages=lacking > 0)
            if victim is None:
                return None
            staying.remove(victim)
            victims.append(victim)
            shared = (other.table.pages for other in (*staying, sequence))
            lacking -= len(set(victim.table.pages).difference(*shared))
        return victims

    def _next_page_is_being_read(self, sequence: Sequence) -> bool:
        """Whether another sequence is about to compute its next page, so that waiting saves the work."""
        end = sequence.table.matched + self.pool.page_size
        if not self.pool.caches_prefixes or end >= len(sequence.tokens) or sequence.is_scoring:
            return False
        # Another's last token does not count, since it may have to wait for a grammar.
        readers = (other for other in self.running if not other.is_decoding and other.table.length + 1 < end)
        prefix = sequence.cache_keys[:end]
        return any(other.table.salt == sequence.table.salt and other.cache_keys[:end] == prefix for other in readers)


def _share_prefix(sequence: Sequence) -> None:
    """Starts the sequence from the prefix cache, unless its prompt wants logprobs and so has to run whole."""
    if not sequence.is_scoring:
        sequence.table.share_prefix(sequence.cache_keys)


def _running_slots(running: list[Sequence]) -> Counter[Client]:
    return Counter(sequence.client for sequence in running)


def _next_victim(running: list[Sequence], kept_slots: int, for_pages: bool = True) -> Sequence | None:
    """The newest sequence of the client with the most pages, or slots, among those with more than `kept_slots`."""
    running_slots = _running_slots(running)
    held: Counter[Client] = Counter()
    for sequence in running:
        held[sequence.client] += len(sequence.table.pages) if for_pages else 1
    spare = [sequence for sequence in reversed(running) if running_slots[sequence.client] > kept_slots]
    return max(spare, key=lambda sequence: held[sequence.client], default=None)
