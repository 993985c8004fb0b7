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
    adaptive: bool = False  # the lookahead is only a limit


class Close(msgspec.Struct, tag=True):
    sequence: int


class Ask(msgspec.Struct, array_like=True):
    """A sequence's outcome, and the request for its next proposal."""

    sequence: int
    verified: list[int]  # since the last ask: the accepted tokens, then the bonus token
    room: int  # the most tokens that the verifier can take this round


class Pace(msgspec.Struct, frozen=True):
    """What the engine has measured of the verifier."""

    verify_s: float = 0.0  # a pass like the next; 0 until known
    tokens_per_s: float = 0.0
    row_prices: list[float] = []  # of verifying a proposal's first token, its second... in tokens forgone


class Propose(msgspec.Struct, tag=True):
    round: int
    asks: list[Ask]
    pace: Pace


class Proposal(msgspec.Struct, array_like=True, frozen=True):
    """Of any length. An empty one makes the round a plain decoding step."""

    tokens: list[int] = []
    q: list[Sparse | None] = []  # for each token; None where it was certain
    hit: bool | None = None  # None where nothing had been drafted ahead
    from_backup: bool = False


class DraftStep(msgspec.Struct):
    kind: str  # prefill, plan, ahead, draft (while the verifier waits) or backup
    rows: int
    start_s: float  # by time.perf_counter
    end_s: float


class Reply(msgspec.Struct, tag=True):
    round: int
    proposals: list[Proposal]  # one for each ask
    steps: list[DraftStep]  # since the last reply
    held_pages: int = 0


class Closed(msgspec.Struct, tag=True):
    held_pages: int


class Ready(msgspec.Struct, tag=True):
    steps: list[DraftStep]  # of a rehearsal: the first measure for deadlines


class Failed(msgspec.Struct, tag=True):
    reason: str


ToSpeculator = Open | Close | Propose
FromSpeculator = Reply | Closed | Ready | Failed
