"""Who drafts for a sequence whose outcome was not in the cache."""

from collections.abc import Sequence
from typing import Protocol

from saguaro.drafters.drafter import Drafter
from saguaro.theory.estimates import RunningMean
from saguaro.theory.fallback import critical_batch_size
from saguaro.theory.speedup import long_run_hit_rate


class Backup(Protocol):
    @property
    def drafters(self) -> Sequence[Drafter]: ...

    def choose(self, batch: int, verify_s: float) -> Drafter:
        """For a round of `batch` sequences, whose verification takes about `verify_s`."""

    def observe_round(self, from_backup: bool, tokens: int, hit: bool) -> None:
        """One sequence's round: who drafted it, the tokens that it gave, and whether they were cached."""

    def observe_draft(self, seconds: float) -> None:
        """How long the primary took over a whole proposal while the verifier waited."""


class FixedBackup:
    def __init__(self, drafter: Drafter) -> None:
        self.drafters = [drafter]

    def choose(self, batch: int, verify_s: float) -> Drafter:
        return self.drafters[0]

    def observe_round(self, from_backup: bool, tokens: int, hit: bool) -> None:
        pass

    def observe_draft(self, seconds: float) -> None:
        pass


class SwitchingBackup:
    """The fallback rule: the slow primary below the critical batch size, and a fast drafter from there on."""

    def __init__(self, slow: Drafter, fast: Drafter) -> None:
        self.drafters = [slow, fast]
        # Each by whether the fast drafter made the round.
        self._tokens = {False: RunningMean(3.0), True: RunningMean(1.3)}
        self._hits = {False: RunningMean(0.85), True: RunningMean(0.85)}
        self._draft_s = RunningMean(0.0, weight=0)

    def critical_batch_size(self, verify_s: float) -> float:
        primary, backup = self._hits[False].value, self._hits[True].value
        hits = long_run_hit_rate(primary, backup)
        mixed = hits * self._tokens[False].value + (1 - hits) * self._tokens[True].value
        draft_time = self._draft_s.value / verify_s if verify_s else 0.0
        return critical_batch_size(primary, draft_time, self._tokens[False].value, mixed)

    def choose(self, batch: int, verify_s: float) -> Drafter:
        return self.drafters[batch >= self.critical_batch_size(verify_s)]

    def observe_round(self, from_backup: bool, tokens: int, hit: bool) -> None:
        self._tokens[from_backup].add(tokens)
        self._hits[from_backup].add(hit)

    def observe_draft(self, seconds: float) -> None:
        self._draft_s.add(seconds)
