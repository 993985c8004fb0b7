"""All that passes between the engine and a speculator."""

import msgspec

from saguaro.sampling.coupling import Sparse
from saguaro.sampling.state import Rules


class Open(msgspec.Struct, tag=True):
    """A sequence starts, or comes back with some output after a pre-emption or a restart."""

    sequence: int
    prompt: list[int]
    output: list[int]
    rules: Rules
    lookahead: int


class Close(msgspec.Struct, tag=True):
    sequence: int


class Ask(msgspec.Struct, array_like=True):
    """A sequence's outcome, and the request for its next proposal."""

    sequence: int
    verified: list[int]  # since the last ask: the accepted tokens, then the bonus token
    room: int  # the most tokens that the verifier can take this round


class Propose(msgspec.Struct, tag=True):
    round: int
    asks: list[Ask]


class Proposal(msgspec.Struct, array_like=True, frozen=True):
    """Of any length. An empty one makes the round a plain decoding step."""

    tokens: list[int] = []
    q: list[Sparse | None] = []  # for each token; None where it was certain
    hit: bool | None = None  # None where nothing had been drafted ahead


class Reply(msgspec.Struct, tag=True):
    round: int
    proposals: list[Proposal]  # one for each ask
    step_s: float  # the longest that the speculator has lately been busy with one draft step


class Ready(msgspec.Struct, tag=True):
    step_s: float


class Failed(msgspec.Struct, tag=True):
    reason: str


ToSpeculator = Open | Close | Propose
FromSpeculator = Reply | Ready | Failed
