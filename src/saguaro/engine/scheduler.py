"""Decides who runs in each round, and finds their pages. First come, first served."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from saguaro.engine.sequence import Sequence
from saguaro.kv.pages import PagePool

# Prompt rows in one pass that want logprobs. Each holds the logits of a whole vocabulary.
SCORED_ROWS = 128


@dataclass
class Schedule:
    rooms: dict[Sequence, int] = field(default_factory=dict)  # decoding: how many nodes a proposal may have
    chunks: dict[Sequence, int] = field(default_factory=dict)  # prefilling: how many tokens to read
    preempted: list[Sequence] = field(default_factory=list)
    is_crowded: bool = False  # proposals are short of rows or pages


class Scheduler:
    def __init__(self, pool: PagePool, max_sequences: int, max_rows: int) -> None:
        self.pool = pool
        self.max_sequences = min(max_sequences, max_rows)
        self._max_rows = max_rows  # in a pass, speculative rows included
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def remove(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
                break
        sequence.table.release()

    def schedule(self, nodes: Mapping[Sequence, int]) -> Schedule:
        """`nodes` has the largest proposal of each sequence that is being drafted for."""
        plan = Schedule()
        self._secure_pages(plan)
        plan.rooms = {sequence: 0 for sequence in self.running if sequence.is_decoding}
        spare = self._max_rows - len(plan.rooms)
        # Proposals may take half the spare rows before prompts do, and what prompts leave.
        wanted = {s: s.shape.useful_nodes(nodes.get(s, 0), s.depth_left()) for s in plan.rooms}
        spare -= self._prefill(plan, spare - min(sum(wanted.values()), spare // 2))
        for index, sequence in enumerate(sorted(wanted, key=wanted.__getitem__)):
            share = spare // (len(wanted) - index)
            # Guesses only ever get pages that are free.
            room = min(wanted[sequence], share, sequence.table.reach - len(sequence.tokens))
            sequence.table.reserve(len(sequence.tokens) + room)
            plan.rooms[sequence] = room
            spare -= room
        plan.is_crowded = plan.rooms != wanted
        return plan

    def _secure_pages(self, plan: Schedule) -> None:
        """Makes room for every verified token. The newest sequences yield, and later start over."""
        for sequence in list(self.running):
            while sequence not in plan.preempted and not sequence.table.reserve(len(sequence.tokens)):
                victim = self.running[-1]
                self.remove(victim)
                self.waiting.appendleft(victim)
                plan.preempted.append(victim)

    def _prefill(self, plan: Schedule, rows: int) -> int:
        """Spends up to `rows` on prompts, and returns how many it spent."""
        unread = deque(sequence for sequence in self.running if not sequence.is_decoding)
        left = rows
        while left and (unread or (not plan.preempted and self._admit(plan))):
            sequence = unread.popleft() if unread else self.running[-1]
            left = min(left, SCORED_ROWS) if sequence.is_scoring else left
            plan.chunks[sequence] = min(left, len(sequence.tokens) - sequence.table.length)
            left -= plan.chunks[sequence]
        return sum(plan.chunks.values())

    def _admit(self, plan: Schedule) -> bool:
        if not self.waiting or len(self.running) >= self.max_sequences:
            return False
        sequence = self.waiting[0]
        shared = 0 if sequence.is_scoring else sequence.table.share_prefix(sequence.tokens)
        if self._is_being_read(sequence, plan) or not sequence.table.reserve(len(sequence.tokens)):
            sequence.table.release()
            return False
        sequence.admit(shared)
        self.running.append(self.waiting.popleft())
        return True

    def _is_being_read(self, sequence: Sequence, plan: Schedule) -> bool:
        """Whether this round computes its next page for another sequence, so that waiting saves the work."""
        end = sequence.table.matched + self.pool.page_size
        if not self.pool.caches_prefixes or end >= len(sequence.tokens) or sequence.is_scoring:
            return False
        return any(other.table.length < end and other.tokens[:end] == sequence.tokens[:end] for other in plan.chunks)
