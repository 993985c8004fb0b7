"""The engine's side of SSD: it turns each call into a message for worker.py, and waits for the proposals.

`announce` usually sends a round's requests as soon as the verification has ended, and `propose` then only collects the
reply. If the speculator dies or misses its deadline, proposals are empty until a new one has started. Decoding then
goes on plainly, with no error.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from saguaro.errors import SpeculatorError
from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.speculation.config import DraftParams, SearchSpace
from saguaro.speculation.drafter import PREFILL_CHUNK
from saguaro.speculation.messages import DraftRequest, DraftStep, Open, Report, States
from saguaro.speculation.proposal import Proposal
from saguaro.speculation.speculator import Status
from saguaro.transport.channel import Channel, ChannelClosed
from saguaro.transport.messages import Close, Closed, Failed, Propose, Proposed, Ready, ToSpeculator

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
_MAX_UNREAD = 8192


class RemoteSpeculator:
    def __init__(self, connect: Callable[[], Channel], clock: Callable[[], float] = time.monotonic) -> None:
        self._connect = connect
        self._clock = clock
        self._sequences: dict[int, Open] = {}  # kept up to date, so that a restarted speculator can be told of them
        self._report = Report()
        self._held_pages = 0
        self.search_space = SearchSpace("ssd")  # until the speculator has said

        # The round in progress.
        self._round = 0
        self._unanswered: list[int] | None = None  # the sequences that were asked about, until the reply comes
        self._proposals: dict[int, Proposal] = {}  # by sequence, until the engine takes them

        # The deadline.
        self._allowed_s = 0.0  # how long the awaited reply may take
        self._step_s = 0.0  # the longest of the recent draft steps
        self._compiling_s = 0.0  # extra time in the next deadline, for a new grammar
        self._has_grammars = False

        # The target's hidden states, which only a head needs.
        self._first_aux_layers: AuxLayers | None = None  # those that the target is set up for
        self._aux_layers = NO_AUX_LAYERS
        self._wanted_states: Mapping[int, int] = {}
        self._unsent_states: list[States] = []
        self._has_new_sequences = False  # the speculator has yet to say which of their states it wants

        # Restarts.
        self._pause_s = 0.0  # between the last failure and the next start
        self._good_rounds = 0  # since the last failure
        self._first_start_s = 0.0  # how long the first start took
        self._since = clock()  # when the last start or failure was
        self._channel: Channel | None = connect()
        self.is_ready = False

    def wait_until_ready(self) -> None:
        """Waits for the first start. Unlike a later failure, one here raises an error."""
        try:
            self._greet(None)
        except ChannelClosed as error:
            self.shutdown()
            raise SpeculatorError(f"the speculator could not start: {error}") from None
        self._first_start_s = self._clock() - self._since

    @property
    def aux_layers(self) -> AuxLayers:
        """What its drafter needs of the target. Known once it has been ready."""
        return self._first_aux_layers or NO_AUX_LAYERS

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
        self._unsent_states += [one.on_host() for one in states]

    def announce(self, requests: Iterable[DraftRequest], params: DraftParams, other_rows: int) -> None:
        if self.is_ready:
            self._request(list(requests), params, other_rows)

    def propose(self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        self._maintain()
        try:
            self._await_reply()  # to the requests that were announced
            if self.is_ready:
                unannounced = [request for request in requests if request.sequence not in self._proposals]
                self._request(unannounced, params, other_rows)
                self._await_reply()
        except ChannelClosed as error:
            self._give_up(str(error))
        for request in requests:
            self._sequences[request.sequence].output += request.verified
        # A proposal may answer an announced request, which had a larger token budget than the scheduler then found.
        return [self._proposals.pop(request.sequence, Proposal()).cut(request.token_budget) for request in requests]

    def _maintain(self) -> None:
        """Notices a failure and moves a restart along, without waiting for anything."""
        waited_s = self._clock() - self._since
        try:
            if self._channel is None:
                if waited_s >= self._pause_s:
                    self._since = self._clock()
                    self._channel = self._connect()
            elif self.is_ready:
                for _ in range(_MAX_UNREAD):
                    if self._receive(0) is None:
                        break
            elif self._greet(0):
                logger.info("The speculator is back.")
            elif waited_s > max(MIN_START_S, PATIENCE * self._first_start_s):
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
        self.is_ready = False
        self._has_grammars = False
        self._held_pages = 0
        self._unanswered = None
        self._proposals = {}
        self._wanted_states = {}
        self._unsent_states = []
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def _greet(self, timeout_s: float | None) -> bool:
        """Waits for a new speculator's `Ready`, and then tells it of every sequence. Says whether it is ready."""
        message = self._receive(timeout_s)
        if isinstance(message, Ready):
            if self._first_aux_layers is None:
                self._first_aux_layers = message.aux_layers
            if message.aux_layers and message.aux_layers != self._first_aux_layers:
                raise ChannelClosed("its head reads other layers than the target was started for; restart the engine")
            self.is_ready = True
            self.search_space = message.search_space
            self._aux_layers = message.aux_layers
            self._measure(message.steps)
            for sequence in self._sequences.values():
                self._tell(sequence)
        return self.is_ready

    def _request(self, requests: list[DraftRequest], params: DraftParams, other_rows: int) -> None:
        states, self._unsent_states = self._unsent_states, []
        if not (requests or states or self._has_new_sequences):
            return
        self._round += 1
        self._has_new_sequences = False
        self._tell(Propose(self._round, requests, params, other_rows, states))
        self._unanswered = [request.sequence for request in requests]
        self._allowed_s = self._reply_time_limit_s(requests, states)
        self._compiling_s = 0.0

    def _reply_time_limit_s(self, requests: list[DraftRequest], states: list[States]) -> float:
        # Each sequence may bring a chunk of its prompt, which is a step more than was measured.
        prompts = (self._sequences[request.sequence].prompt for request in requests)
        prefill_steps = sum(min(1.0, len(prompt) / PREFILL_CHUNK) for prompt in prompts)
        draft_steps = max((min(request.token_budget, request.depth) for request in requests), default=0)
        drafting_s = max(MIN_DEADLINE_S, PATIENCE * (2 + draft_steps + prefill_steps) * self._step_s)
        sending_s = sum(len(one.data) for one in states) / SLOWEST_BYTES_PER_S
        return drafting_s + self._compiling_s + sending_s

    def _await_reply(self) -> None:
        deadline = self._clock() + self._allowed_s
        for _ in range(_MAX_UNREAD):
            if self._unanswered is None:
                break
            if self._receive(max(0.0, deadline - self._clock())) is None:
                break
        if self._unanswered is not None:
            raise ChannelClosed(f"it gave no reply within {self._allowed_s:.1f} s")

    def _accept(self, reply: Proposed, asked: list[int]) -> None:
        answers = zip(asked, reply.proposals, strict=True)
        self._proposals |= {sequence: proposal for sequence, proposal in answers if sequence in self._sequences}
        self._unanswered = None
        self._wanted_states = reply.wanted_states
        self._measure(reply.report.steps)
        self._report += reply.report
        self._good_rounds += 1

    def _measure(self, steps: list[DraftStep]) -> None:
        self._step_s = max([0.99 * self._step_s, *(step.seconds for step in steps)])

    def _tell(self, message: ToSpeculator) -> None:
        if not self.is_ready or self._channel is None:
            return
        self._channel.send(message)
        if not isinstance(message, Open):
            return
        if self._aux_layers:
            self._has_new_sequences = True
        if message.sampling_params.grammar is not None:
            self._compiling_s = max(self._compiling_s, GRAMMAR_S if self._has_grammars else FIRST_GRAMMAR_S)
            self._has_grammars = True

    def _receive(self, timeout_s: float | None) -> Proposed | Closed | Ready | None:
        """Reads one message, and takes in its proposals if it is the awaited reply."""
        assert self._channel is not None
        message = self._channel.receive(timeout_s)
        if isinstance(message, Failed):
            raise ChannelClosed(message.reason[:1000])
        if isinstance(message, Proposed | Closed):
            self._held_pages = message.held_pages
        # Any other reply is stale.
        if isinstance(message, Proposed) and message.round == self._round and self._unanswered is not None:
            self._accept(message, self._unanswered)
        return message

    def _give_up(self, reason: str) -> None:
        """Ends the speculator that failed, and sets the pause after which `_maintain` starts another."""
        logger.warning("The speculator failed (%s). Decoding goes on without it while it restarts.", reason)
        self.shutdown()
        doubled = 0.0 if self._good_rounds >= HEALTHY_ROUNDS else 2 * self._pause_s
        self._pause_s = min(LONGEST_PAUSE_S, max(FIRST_PAUSE_S, doubled))
        self._good_rounds = 0
        self._since = self._clock()
