"""The rules of a conversation with a speculator on another host. Neither side believes the other unchecked."""

import math
import time
from collections.abc import Iterable

import msgspec

from saguaro.errors import OptionError, SpeculatorError
from saguaro.grammars.sandbox import sandbox
from saguaro.kv.pages import SALT_BYTES
from saguaro.models.aux_states import HALF_BYTES, AuxLayers
from saguaro.request import MAX_LOOKAHEAD, MAX_TREE_NODES, SamplingParams
from saguaro.sampling.coupling import Sparse
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import MAX_BUDGET, DraftParams, SearchSpace
from saguaro.speculation.messages import DraftStep, Open, States
from saguaro.speculation.proposal import Proposal
from saguaro.text.vocabulary import Vocabulary
from saguaro.transport.channel import Channel, ChannelClosed, WorkerChannel
from saguaro.transport.messages import Close, Closed, FromSpeculator, Propose, Proposed, Ready, ToSpeculator

# Raise it with any change to Hello, to messages.py, or to what those hold.
VERSION = 4
_MAX_TOKENS = 1 << 20  # in a vocabulary, and in a sequence
_MAX_SEQUENCES, _MAX_ROWS = 4096, 1 << 16
_LONGEST_STEP_S = 60.0
_MAX_AUX_LAYERS = 16


class Hello(msgspec.Struct, tag=True):
    """An engine's first message. It names nothing to load or import."""

    version: int
    engine: str  # the same when it reconnects
    vocabulary: Vocabulary
    vocab: int  # the target's, with its padding
    coupling: str
    saguaro_c: float
    hidden: int  # the target's width and depth, which a head must have been made for
    layers: int


class _Versioned(msgspec.Struct, tag="Hello"):
    version: int


def read_hello(frame: bytes) -> Hello:
    try:
        if (version := msgspec.msgpack.decode(frame, type=_Versioned).version) != VERSION:
            raise SpeculatorError(
                f"the engine speaks protocol {version} and the speculator {VERSION}; upgrade the older"
            )
        hello = msgspec.msgpack.decode(frame, type=Hello)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise SpeculatorError("this connection has not been greeted") from None
    _require(0 < hello.vocab <= _MAX_TOKENS, "a vocabulary of an impossible size")
    # A tokenizer may have a few more tokens than its model.
    known = hello.vocabulary
    every = (known.tokens, known.added, known.control, known.ends)
    _require(all(_are_tokens(tokens, _MAX_TOKENS) for tokens in every), "an impossible token in the vocabulary")
    return hello


def _require(holds: bool, breach: str) -> None:
    if not holds:
        raise SpeculatorError(f"protocol error: {breach}")


def _are_tokens(tokens: Iterable[int], vocab: int) -> bool:
    return all(0 <= token < vocab for token in tokens)


class EngineEnd:
    """A channel on which a reply that could mislead the engine counts as a broken link."""

    def __init__(self, channel: Channel, vocab: int, allows_trees: bool, layers: int = 0) -> None:
        self._channel, self._vocab, self._allows_trees, self._layers = channel, vocab, allows_trees, layers
        self._asked: Propose | None = None

    def send(self, message: ToSpeculator) -> None:
        if isinstance(message, Propose):
            self._asked = message
        self._channel.send(message)

    def receive(self, timeout_s: float | None) -> FromSpeculator | None:
        message = self._channel.receive(timeout_s)
        try:
            if isinstance(message, Proposed | Closed):
                _require(message.held_pages >= 0, "an impossible count")
            if isinstance(message, Proposed):
                self._check(message)
                _move_to_our_clock(message.report.steps)
            if isinstance(message, Ready):
                _check_search_space(message.search_space)
                _check_aux_layers(message.aux_layers, self._layers)
                _move_to_our_clock(message.steps)
        except SpeculatorError as error:
            raise ChannelClosed(str(error)) from None
        return message

    def close(self) -> None:
        self._channel.close()

    def _check(self, reply: Proposed) -> None:
        asked, self._asked = self._asked, None
        if asked is None or (asked.round, len(asked.requests)) != (reply.round, len(reply.proposals)):
            raise SpeculatorError("protocol error: a reply that was not asked for")
        _require(reply.report.accuracy.is_possible, "an impossible count")
        _require(all(position >= 0 for position in reply.wanted_states.values()), "an impossible position")
        for request, proposal in zip(asked.requests, reply.proposals, strict=True):
            count, parents = len(proposal.tokens), proposal.parents
            _require(
                len(parents) == count <= request.token_budget and len(proposal.q) in (0, count),
                "a proposal of the wrong size",
            )
            _require(all(-1 <= parent < index for index, parent in enumerate(parents)), "a proposal that is no tree")
            _require(max(proposal.depths(), default=0) <= request.depth, "a proposal that is too deep")
            is_chain = parents == list(range(-1, count - 1))
            _require(is_chain or (self._allows_trees and not proposal.q), "a tree where only a chain is exact")
            _require(_are_tokens(proposal.tokens, self._vocab), "a token outside the vocabulary")
            _require(all(map(self._could_give, proposal.q, proposal.tokens)), "a q that is no distribution")

    def _could_give(self, q: Sparse | None, token: int) -> bool:
        if q is None:
            return True
        probs = dict(zip(q.tokens, q.probabilities, strict=False))
        return (
            len(probs) == len(q.tokens) == len(q.probabilities) <= 256
            and _are_tokens(probs, self._vocab)
            and all(0 <= prob <= 1 for prob in probs.values())
            and math.isclose(sum(probs.values()), 1, abs_tol=1e-6)
            and probs.get(token, 0) > 0
        )


def _check_search_space(search_space: SearchSpace) -> None:
    _require(search_space.mode == "ssd" and 0 <= search_space.budget <= MAX_BUDGET, "an impossible budget or mode")
    _require(
        0 < len(search_space.backups) <= 3 and {*search_space.backups} <= {"draft", "ngram", "none"},
        "an unknown backup",
    )


def _check_aux_layers(aux_layers: AuxLayers, layers: int) -> None:
    are_layers = len(aux_layers.layers) <= _MAX_AUX_LAYERS and all(0 <= layer <= layers for layer in aux_layers.layers)
    _require(are_layers and not aux_layers.reads_cache, "impossible layers")


def _move_to_our_clock(steps: list[DraftStep]) -> None:
    """The other host's clock is unrelated. Its last step is taken to have ended just now."""
    _require(all(0 <= step.end_s - step.start_s <= _LONGEST_STEP_S for step in steps), "an impossible time")
    _require(all(abs(step.end_s) < 1e12 for step in steps), "an impossible time")
    _require(all(0 < step.rows <= _MAX_TOKENS for step in steps), "an impossible count")
    shift_s = time.perf_counter() - steps[-1].end_s if steps else 0.0
    for step in steps:
        step.start_s += shift_s
        step.end_s += shift_s


class SpeculatorEnd:
    """A channel that raises SpeculatorError for a message that the speculator could not act on."""

    def __init__(self, channel: WorkerChannel, vocab: int, aux_width: int = 0) -> None:
        self._channel, self._vocab, self._state_bytes = channel, vocab, aux_width * HALF_BYTES
        self._lengths: dict[int, int] = {}  # by sequence
        self._sent: dict[int, Proposal] = {}
        self._asked: list[int] = []

    def send(self, message: FromSpeculator) -> None:
        if isinstance(message, Proposed):
            self._sent |= zip(self._asked, message.proposals, strict=True)
        self._channel.send(message)

    def receive(self, timeout_s: float | None) -> ToSpeculator | None:
        message = self._channel.receive(timeout_s)
        match message:
            case Open():
                self._open(message)
            case Close():
                _require(message.sequence in self._sent, "a sequence that is not open")
                del self._sent[message.sequence], self._lengths[message.sequence]
            case Propose():
                self._propose(message)
        return message

    def close(self) -> None:
        self._channel.close()

    def _open(self, message: Open) -> None:
        tokens = message.prompt + message.output
        _require(message.sequence not in self._sent, "a sequence that is already open")
        _require(len(self._sent) < _MAX_SEQUENCES and len(tokens) <= _MAX_TOKENS, "too much to hold")
        _require(bool(message.prompt) and _are_tokens(tokens, self._vocab), "an impossible prompt")
        bounds = [0, *(bound for image in message.images for bound in image), len(message.prompt) - 1]
        _require(bounds == sorted(bounds), "impossible images")
        tree_config = message.tree_config
        _require(
            0 <= tree_config.depth <= MAX_LOOKAHEAD and 0 <= tree_config.nodes <= MAX_TREE_NODES, "an impossible tree"
        )
        _require(len(message.salt) <= SALT_BYTES, "an impossible salt")
        _check_sampling_params(message.sampling_params)
        self._sent[message.sequence], self._lengths[message.sequence] = Proposal(), len(tokens)

    def _propose(self, message: Propose) -> None:
        self._asked, params = [request.sequence for request in message.requests], message.params
        _require(
            len(self._sent.keys() & self._asked) == len(self._asked), "a sequence that is not open, or asked twice"
        )
        _check_params(params)
        _require(0 <= message.other_rows <= _MAX_ROWS, "an impossible pass")
        for request in message.requests:
            *accepted, bonus = request.verified or [-1]
            path = self._sent[request.sequence].path_of(accepted)
            _require(len(path) == len(accepted) and 0 <= bonus < self._vocab, "an impossible outcome")
            self._lengths[request.sequence] += len(request.verified)
            _require(
                0 <= request.token_budget <= MAX_TREE_NODES and 0 <= request.depth <= MAX_LOOKAHEAD,
                "too large a proposal",
            )
            _require(self._lengths[request.sequence] <= _MAX_TOKENS, "too much to hold")
        for states in message.states:
            self._check_states(states)

    def _check_states(self, states: States) -> None:
        _require(self._state_bytes > 0 and states.sequence in self._sent, "states that were not asked for")
        rows, rest = divmod(len(states.data), self._state_bytes)
        # A sequence that is about to end is not asked about, so its states may pass its tokens by a proposal's depth.
        end = self._lengths[states.sequence] + MAX_LOOKAHEAD + 1
        _require(not rest and not states.pages and 0 <= states.start <= end - rows, "impossible states")


def _check_params(params: DraftParams) -> None:
    numbers = [params.overhead_s, params.tokens_per_s]
    for curve in (params.verify_s, params.draft_s, params.pick_s):
        numbers += [*curve, *curve.values()]
    _require(len(numbers) < 1000 and all(0 <= number < 1e9 for number in numbers), "impossible draft parameters")
    _require(0 <= params.acceptance <= 1 and 0 <= params.budget <= MAX_BUDGET, "impossible draft parameters")


def _check_sampling_params(sampling_params: ResolvedSamplingParams) -> None:
    shared = {
        name: getattr(sampling_params, name)
        for name in sampling_params.__struct_fields__
        if hasattr(SamplingParams, name)
    }
    try:
        SamplingParams(**shared, seed=sampling_params.key, stop_token_ids=sampling_params.end_ids)
        if sampling_params.grammar is not None:
            sandbox.run("compile", sampling_params.grammar)
    except OptionError as error:
        raise SpeculatorError(f"protocol error: {error}") from None
    named = [
        *sampling_params.logit_bias,
        *sampling_params.end_ids,
        *sampling_params.suppressed_ids,
        *sampling_params.suppressed_first_ids,
    ]
    _require(_are_tokens(named, _MAX_TOKENS), "an impossible token in the sampling parameters")
    _require(
        sampling_params.key >= 0 and 0 <= sampling_params.first_end <= 2 * _MAX_TOKENS, "an impossible key or length"
    )
    _require(not 0 < sampling_params.temperature < 1e-6, "an impossible temperature")
