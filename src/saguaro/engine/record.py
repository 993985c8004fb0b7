"""What happened in each round, for whoever observes the engine."""

from typing import Protocol

import msgspec

from saguaro.speculation.messages import DraftStep


class SequenceRound(msgspec.Struct):
    sequence: int
    drafted: int
    accepted: int
    hit: bool | None
    from_backup: bool


class Round(msgspec.Struct):
    """Instants are those of time.perf_counter, which all processes on a host share."""

    start_s: float
    asked_s: float
    proposed_s: float
    verified_s: float
    end_s: float
    prefill_rows: int
    sequences: list[SequenceRound]  # those that were decoding
    draft_steps: list[DraftStep]  # since the last round's proposals
    preempted: int = 0

    @property
    def rows(self) -> int:
        return self.prefill_rows + sum(one.drafted + 1 for one in self.sequences)

    @property
    def tokens(self) -> int:
        return sum(one.accepted + 1 for one in self.sequences)


class Observer(Protocol):
    def observe(self, round: Round) -> None: ...
