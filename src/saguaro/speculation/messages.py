"""All that passes between the engine and a speculator.

The speculator starts with `Ready`. The engine sends `Open` and `Close` as sequences come and go. In a round it sends
`Propose`, with an `DraftRequest` for each sequence, and gets a `Proposed` with a proposal for each.

These classes are also the protocol between hosts, which has their tags and their fields' names; see protocol.py.
"""

import msgspec

from saguaro.kv.table import NO_SALT
from saguaro.models.aux_states import NO_AUX_LAYERS, AuxLayers
from saguaro.policy.forecast import Rates
from saguaro.policy.search import SearchSpace
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.proposal import Proposal
from saguaro.theory.trees import TreeConfig


class Open(msgspec.Struct, tag=True):
    """A sequence starts, or comes back with some output after a pre-emption or a restart."""

    sequence: int
    prompt: list[int]
    output: list[int]
    sampling_params: ResolvedSamplingParams
    tree_config: TreeConfig
    salt: bytes = NO_SALT  # of the prefix cache


class Close(msgspec.Struct, tag=True):
    sequence: int


class DraftRequest(msgspec.Struct, array_like=True):
    """A sequence's outcome, and the request for its next proposal."""

    sequence: int
    verified: list[int]  # since the last ask: the accepted tokens, then the bonus token
    token_budget: int  # the most nodes that the verifier can take this round
    depth: int  # the most tokens that the sequence can take, beside a bonus token


class States(msgspec.Struct, array_like=True):
    """The target's hidden states at consecutive verified positions of a sequence, for a drafter that has taps."""

    sequence: int
    start: int
    data: bytes  # as in models/aux_states.py
    pages: list[int] = []  # the sequence's page table, for a drafter that reads the target's cache


class DraftParams(msgspec.Struct, frozen=True):
    """What the engine's policy has chosen for drafting, and the estimates from which the speculator prices its work."""

    verify_s: dict[int, float] = {}  # the time of a target pass, by its rows; empty until one has been timed
    draft_s: dict[int, float] = {}  # the same for a draft step
    pick_s: dict[int, float] = {}  # the same for a step that only picks tokens from a block drafter's blocks
    overhead_s: float = 0.0  # the engine's own time in a round
    tokens_per_s: float = 0.0  # the engine's speed, which turns a time into a price in tokens
    acceptance: float = Rates().acceptance
    budget: int = 4  # outcomes to cache for each sequence; with 0 nothing is drafted ahead
    backup: str = "draft"  # who drafts after a miss: "draft" is the primary, and any other name the fast backup


class Propose(msgspec.Struct, tag=True):
    """One round's asks."""

    round: int  # the reply repeats it, so that a stale one can be dropped
    requests: list[DraftRequest]
    params: DraftParams = msgspec.field(name="pace")  # its key in the protocol
    other_rows: int  # of the coming pass, beside the proposals' nodes
    states: list[States] = []


class DraftStep(msgspec.Struct):
    """One timed call of a drafter."""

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
    right: int = 0  # those of them that were the target's token
    # A head that drafts ahead guesses some positions twice: before the target's hidden states have come, and again
    # afterwards. These count how often it was right each time.
    right_when_late: int = 0
    right_when_redone: int = 0

    def __add__(self, later: "Report") -> "Report":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(later), strict=True)
        return Report(*(earlier + added for earlier, added in pairs))


class Proposed(msgspec.Struct, tag=True):
    round: int
    proposals: list[Proposal]  # one for each ask
    report: Report
    held_pages: int = 0
    wanted_states: dict[int, int] = {}  # by sequence, the first position whose state it lacks


class Closed(msgspec.Struct, tag=True):
    held_pages: int


class Ready(msgspec.Struct, tag=True):
    steps: list[DraftStep]  # of its warm-up, from which the engine sets the first deadlines
    search_space: SearchSpace
    aux_layers: AuxLayers = NO_AUX_LAYERS


class Failed(msgspec.Struct, tag=True):
    reason: str


ToSpeculator = Open | Close | Propose
FromSpeculator = Proposed | Closed | Ready | Failed
