"""What happened in each round, for whoever observes the engine."""

from typing import Protocol

import msgspec

from saguaro.speculation.messages import Accuracy, DraftStep


class SequenceRound(msgspec.Struct):
    sequence: int
    drafted: int
    accepted: int
    hit: bool | None
    from_backup: bool
    depth: int = 0  # of the proposal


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
    accuracy: Accuracy = Accuracy()
    budget: int = 0  # of the speculation cache, for this round's proposals
    had_spare_cores: bool = False  # the target ran on the draft's cores too

    @property
    def only_decoded(self) -> bool:
        """It read no prompt, and the target had only its own cores. The times of other rounds would mislead."""
        return bool(self.sequences) and not self.prefill_rows and not self.had_spare_cores

    @property
    def verify_s(self) -> float:
        return self.verified_s - self.proposed_s

    @property
    def overhead_s(self) -> float:
        """The time in which the verifier neither ran the target nor waited for a step of the primary drafter."""
        steps = (step for step in self.draft_steps if step.kind != "backup")
        waited_s = sum(max(0.0, step.end_s - max(step.start_s, self.asked_s)) for step in steps)
        return max(0.0, self.end_s - self.start_s - self.verify_s - waited_s)

    @property
    def rows(self) -> int:
        return self.prefill_rows + sum(one.drafted + 1 for one in self.sequences)

    @property
    def tokens(self) -> int:
        return sum(one.accepted + 1 for one in self.sequences)


class Observer(Protocol):
    def observe(self, round: Round) -> None: ...
