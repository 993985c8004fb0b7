"""All that passes between the engine and a speculator."""

import msgspec

from saguaro.drafters.proposal import Proposal
from saguaro.models.taps import NO_TAPS, Taps
from saguaro.sampling.state import Rules
from saguaro.theory.forecast import Rates
from saguaro.theory.search import Freedom
from saguaro.theory.trees import Shape


class Open(msgspec.Struct, tag=True):
    """A sequence starts, or comes back with some output after a pre-emption or a restart."""

    sequence: int
    prompt: list[int]
    output: list[int]
    rules: Rules
    shape: Shape


class Close(msgspec.Struct, tag=True):
    sequence: int


class Ask(msgspec.Struct, array_like=True):
    """A sequence's outcome, and the request for its next proposal."""

    sequence: int
    verified: list[int]  # since the last ask: the accepted tokens, then the bonus token
    room: int  # the most nodes that the verifier can take this round
    depth: int  # the most tokens that the sequence can take, beside a bonus token


class States(msgspec.Struct, array_like=True):
    """The target's hidden states at consecutive verified positions of a sequence, for a drafter that has taps."""

    sequence: int
    start: int
    data: bytes  # as in models/taps.py
    pages: list[int] = []  # the sequence's page table, for a drafter that reads the target's cache


class DraftParams(msgspec.Struct, frozen=True):
    """The engine's estimates, and what its policy has chosen from them."""

    verify_s: dict[int, float] = {}  # by rows; empty until known
    draft_s: dict[int, float] = {}
    pick_s: dict[int, float] = {}  # for a drafter of blocks
    overhead_s: float = 0.0  # of a round
    tokens_per_s: float = 0.0  # what time is worth
    acceptance: float = Rates().acceptance
    budget: int = 4  # until there are estimates; with 0 nothing is drafted ahead
    backup: str = "draft"


class Propose(msgspec.Struct, tag=True):
    round: int
    asks: list[Ask]
    params: DraftParams = msgspec.field(name="pace")  # its key in the protocol
    other_rows: int  # of the coming pass, beside the proposals' nodes
    states: list[States] = []


class DraftStep(msgspec.Struct):
    kind: str  # prefill, plan, ahead, draft (while the verifier waits) or backup
    rows: int
    start_s: float  # by time.perf_counter
    end_s: float
    is_pick: bool = False  # it ran no model, and only picked tokens from blocks that were drafted before

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s


class Report(msgspec.Struct):
    """What a speculator has done and seen since its last report."""

    steps: list[DraftStep] = []
    tested: int = 0  # first choices of the draft that the target has since judged
    right: int = 0
    # A head guesses some positions twice: on late states, and again on the target's. These were right each way.
    right_when_late: int = 0
    right_when_redone: int = 0

    def __add__(self, later: "Report") -> "Report":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(later), strict=True)
        return Report(*(earlier + added for earlier, added in pairs))


class Reply(msgspec.Struct, tag=True):
    round: int
    proposals: list[Proposal]  # one for each ask
    report: Report
    held_pages: int = 0
    wanted_states: dict[int, int] = {}  # by sequence, the first position whose state it lacks


class Closed(msgspec.Struct, tag=True):
    held_pages: int


class Ready(msgspec.Struct, tag=True):
    steps: list[DraftStep]  # of a rehearsal: the first measure for deadlines
    freedom: Freedom
    taps: Taps = NO_TAPS


class Failed(msgspec.Struct, tag=True):
    reason: str


ToSpeculator = Open | Close | Propose
FromSpeculator = Reply | Closed | Ready | Failed
