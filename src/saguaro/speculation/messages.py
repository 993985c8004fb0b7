"""What the engine tells a speculator, and what that reports back. transport/ sends these classes as they are."""

from typing import TYPE_CHECKING

import msgspec

from saguaro.kv.pages import NO_SALT
from saguaro.sampling.state import ResolvedSamplingParams
from saguaro.speculation.config import TreeConfig

if TYPE_CHECKING:
    from saguaro.ops.state_arrays import StateBytes
else:
    StateBytes = bytes  # what a decoder makes, since nothing else leaves the process


class Open(msgspec.Struct, tag=True):
    """A sequence starts, or comes back with some output after a pre-emption or a restart."""

    sequence: int
    prompt: list[int]
    output: list[int]
    sampling_params: ResolvedSamplingParams
    tree_config: TreeConfig
    salt: bytes = NO_SALT  # of the prefix cache
    images: list[tuple[int, int]] = []  # where each starts and ends in the prompt


class DraftRequest(msgspec.Struct, array_like=True):
    """A sequence's outcome, and the limits of its next proposal."""

    sequence: int
    verified: list[int]  # since the last request: the accepted tokens, then the bonus token
    token_budget: int  # the most drafted tokens that the verifier can take this round
    depth: int  # the most tokens that the sequence can take, beside a bonus token


class States(msgspec.Struct, array_like=True):
    """The target's hidden states at consecutive verified positions of a sequence, for a drafter that wants them."""

    sequence: int
    start: int
    data: StateBytes
    pages: list[int] = []  # the sequence's page table, for a drafter that reads the target's cache

    def on_host(self) -> "States":
        """As it can be sent to another process."""
        return States(self.sequence, self.start, bytes(self.data), self.pages)


class DraftStep(msgspec.Struct):
    """One timed call of a drafter."""

    kind: str  # prefill, plan, ahead, draft (while the verifier waits) or backup
    rows: int
    start_s: float  # by time.perf_counter
    end_s: float
    is_pick: bool = False  # it ran no model, and only picked tokens from an earlier pass

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s


class Accuracy(msgspec.Struct, frozen=True):
    """Counts of the draft's first choices that the target has since judged."""

    tested: int = 0
    right: int = 0
    # A head that drafts ahead chooses twice at some positions (drafters/heads/late.py). How often was it right?
    right_when_late: int = 0
    right_when_redone: int = 0

    def __add__(self, other: "Accuracy") -> "Accuracy":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Accuracy(*map(sum, pairs))

    @property
    def is_possible(self) -> bool:
        return all(0 <= count <= self.tested < 1e9 for count in msgspec.structs.astuple(self))


class Report(msgspec.Struct):
    """What a speculator has done and seen since its last report."""

    steps: list[DraftStep] = []
    accuracy: Accuracy = Accuracy()

    def __add__(self, later: "Report") -> "Report":
        return Report(self.steps + later.steps, self.accuracy + later.accuracy)
