"""A speculator at the other end of a channel. Whenever it fails, decoding goes on without it."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from saguaro.drafters.proposal import Proposal
from saguaro.errors import SpeculatorError
from saguaro.models.taps import NO_TAPS, Taps
from saguaro.speculation.channel import Channel, ChannelClosed
from saguaro.speculation.messages import (
    Ask,
    Close,
    Closed,
    DraftParams,
    DraftStep,
    Failed,
    Open,
    Propose,
    Ready,
    Reply,
    Report,
    States,
)
from saguaro.speculation.proposer import CHUNK
from saguaro.speculation.speculator import Status
from saguaro.theory.search import Freedom

logger = logging.getLogger(__name__)

# A reply may take this many times the longest that it should: the step in progress, then a full draft.
PATIENCE = 4
# No deadline is shorter, since a busy system can put a process aside for about this long.
MIN_DEADLINE_S = 0.5
# Each failure doubles the pause before a restart, and this many good rounds reset it.
FIRST_PAUSE_S, LONGEST_PAUSE_S, HEALTHY_ROUNDS = 0.1, 60.0, 20
# A restart may take this long, or several times the first start if that is more.
MIN_START_S = 60.0
# The speculator waits a little for a new grammar, and the first one makes it read the tokenizer.
FIRST_GRAMMAR_S, GRAMMAR_S = 5.0, 1.0
# A reply may also wait for the target's states to cross a link this slow.
SLOWEST_BYTES_PER_S = 5e6
# Messages read in one call, so that a speculator that never stops talking cannot hold the engine.
_MOST_UNREAD = 8192


class RemoteSpeculator:
    def __init__(self, connect: Callable[[], Channel], clock: Callable[[], float] = time.monotonic) -> None:
        self._connect = connect
        self._clock = clock
        self._sequences: dict[int, Open] = {}  # kept up to date, to brief a new speculator
        self._round = 0
        self._unanswered: list[int] | None = None  # the sequences of that round's asks, until the reply comes
        self._allowed_s = 0.0  # for that reply
        self._proposals: dict[int, Proposal] = {}  # by sequence, until the engine takes them
        self._report = Report()
        self.freedom = Freedom("ssd")  # until the speculator has said
        self._first_taps: Taps | None = None  # those that the target is set up for
        self._taps = NO_TAPS
        self._wanted_states: Mapping[int, int] = {}
        self._unsent_states: list[States] = []
        self._has_new_sequences = False  # the speculator has yet to say which of their states it wants
        self._step_s = 0.0  # the longest of the recent steps
        self._compiling_s = 0.0  # allowed for in the next deadline
        self._has_grammars = False
        self._held_pages = 0
        self._pause_s = 0.0
        self._good_rounds = 0
        self._start_s = 0.0
        self._since = clock()  # the last start or failure
        self._channel: Channel | None = connect()
        self.is_ready = False

    def wait_until_ready(self) -> None:
        """For the first start, whose failure is the caller's to know."""
        try:
            self._greet(None)
        except ChannelClosed as error:
            self.shutdown()
            raise SpeculatorError(f"the speculator could not start: {error}") from None
        self._start_s = self._clock() - self._since

    @property
    def taps(self) -> Taps:
        """What its drafter needs of the target. Known once it has been ready."""
        return self._first_taps or NO_TAPS

    def open(self, message: Open) -> None:
        self._sequences[message.sequence] = msgspec.structs.replace(message, output=list(message.output))
        self._tell(message)

    def close(self, sequence: int) -> None:
        del self._sequences[sequence]
        self._proposals.pop(sequence, None)
        self._unsent_states = [states for states in self._unsent_states if states.sequence != sequence]
        self._tell(Close(sequence))

    def wanted_states(self) -> Mapping[int, int]:
        """The last reply may have been written before a sequence was closed."""
        return {sequence: start for sequence, start in self._wanted_states.items() if sequence in self._sequences}

    def give_states(self, states: Sequence[States]) -> None:
        self._unsent_states += states

    def announce(self, asks: Iterable[Ask], params: DraftParams, other_rows: int) -> None:
        if self.is_ready:
            self._ask(list(asks), params, other_rows)

    def propose(self, asks: Sequence[Ask], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        self._maintain()
        try:
            self._await_reply()
            if self.is_ready:
                self._ask([ask for ask in asks if ask.sequence not in self._proposals], params, other_rows)
                self._await_reply()
        except ChannelClosed as error:
            self._give_up(str(error))
        for ask in asks:
            self._sequences[ask.sequence].output += ask.verified
        return [self._proposals.pop(ask.sequence, Proposal()).cut(ask.room) for ask in asks]

    def _maintain(self) -> None:
        """Notices a failure and moves a restart along, without waiting for anything."""
        waited_s = self._clock() - self._since
        try:
            if self._channel is None:
                if waited_s >= self._pause_s:
                    self._since = self._clock()
                    self._channel = self._connect()
            elif self.is_ready:
                for _ in range(_MOST_UNREAD):
                    if self._receive(0) is None:
                        break
            elif self._greet(0):
                logger.info("The speculator is back.")
            elif waited_s > max(MIN_START_S, PATIENCE * self._start_s):
                raise ChannelClosed(f"it was not ready after {waited_s:.0f} s")
        except Exception as error:  # a restart in this process may fail in any way, such as for a GPU's memory
            self._give_up(str(error))

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        return report

    def poll(self) -> Status:
        self._maintain()
        return Status("ready" if self.is_ready else "restarting", self._held_pages)

    def shutdown(self) -> None:
        self.is_ready, self._has_grammars, self._held_pages = False, False, 0
        self._unanswered, self._proposals = None, {}
        self._wanted_states, self._unsent_states = {}, []
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def _greet(self, timeout_s: float | None) -> bool:
        message = self._receive(timeout_s)
        if isinstance(message, Ready):
            if self._first_taps is None:
                self._first_taps = message.taps
            if message.taps and message.taps != self._first_taps:
                raise ChannelClosed("its head reads other layers than the target was started for; restart the engine")
            self.is_ready, self.freedom, self._taps = True, message.freedom, message.taps
            self._measure(message.steps)
            for sequence in self._sequences.values():
                self._tell(sequence)
        return self.is_ready

    def _ask(self, asks: list[Ask], params: DraftParams, other_rows: int) -> None:
        states, self._unsent_states = self._unsent_states, []
        if not (asks or states or self._has_new_sequences):
            return
        self._round += 1
        self._has_new_sequences = False
        self._tell(Propose(self._round, asks, params, other_rows, states))
        self._unanswered = [ask.sequence for ask in asks]
        # Each sequence may bring a chunk of its prompt, which is a step more than was measured.
        unread = sum(min(len(self._sequences[ask.sequence].prompt), CHUNK) for ask in asks) / CHUNK
        steps = 2 + max((min(ask.room, ask.depth) for ask in asks), default=0) + unread
        sending_s = sum(len(one.data) for one in states) / SLOWEST_BYTES_PER_S
        self._allowed_s = max(MIN_DEADLINE_S, PATIENCE * steps * self._step_s) + self._compiling_s + sending_s
        self._compiling_s = 0.0

    def _await_reply(self) -> None:
        deadline = self._clock() + self._allowed_s
        for _ in range(_MOST_UNREAD):
            if self._unanswered is None or self._receive(max(0.0, deadline - self._clock())) is None:
                break
        if self._unanswered is not None:
            raise ChannelClosed(f"it gave no reply within {self._allowed_s:.1f} s")

    def _accept(self, reply: Reply, asked: list[int]) -> None:
        answers = zip(asked, reply.proposals, strict=True)
        self._proposals |= {sequence: proposal for sequence, proposal in answers if sequence in self._sequences}
        self._unanswered, self._wanted_states = None, reply.wanted_states
        self._measure(reply.report.steps)
        self._report += reply.report
        self._good_rounds += 1

    def _measure(self, steps: list[DraftStep]) -> None:
        self._step_s = max([0.99 * self._step_s, *(step.seconds for step in steps)])

    def _tell(self, message: Open | Close | Propose) -> None:
        if self.is_ready and self._channel is not None:
            self._channel.send(message)
            self._has_new_sequences |= isinstance(message, Open) and bool(self._taps)
            if isinstance(message, Open) and message.rules.grammar is not None:
                self._compiling_s = max(self._compiling_s, GRAMMAR_S if self._has_grammars else FIRST_GRAMMAR_S)
                self._has_grammars = True

    def _receive(self, timeout_s: float | None) -> Reply | Closed | Ready | None:
        assert self._channel is not None
        message: Reply | Closed | Ready | Failed | None = self._channel.receive(timeout_s)
        if isinstance(message, Failed):
            raise ChannelClosed(message.reason[:1000])
        if isinstance(message, Reply | Closed):
            self._held_pages = message.held_pages
        # Any other reply is stale.
        if isinstance(message, Reply) and message.round == self._round and self._unanswered is not None:
            self._accept(message, self._unanswered)
        return message

    def _give_up(self, reason: str) -> None:
        logger.warning("The speculator failed (%s). Decoding goes on without it while it restarts.", reason)
        self.shutdown()
        doubled = 0.0 if self._good_rounds >= HEALTHY_ROUNDS else 2 * self._pause_s
        self._pause_s = min(LONGEST_PAUSE_S, max(FIRST_PAUSE_S, doubled))
        self._good_rounds = 0
        self._since = self._clock()
