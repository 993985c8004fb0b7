"""The backups that look at nothing, and so take no time."""

from collections.abc import Sequence

from saguaro.drafters.drafter import Branch, Drafter
from saguaro.ops.noise import derive
from saguaro.sampling.coupling import Guess
from saguaro.sampling.state import Stream


class RandomDrafter(Drafter):
    """The paper's fast backup, for an engine whose proposals must all have one length."""

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab

    def guess(self, branches: Sequence[Branch]) -> list[Guess]:
        return [Guess(derive(branch.state.key(Stream.DRAFT), branch.origin) % self._vocab) for branch in branches]


class SilentDrafter(Drafter):
    """Proposes nothing, which wastes no rows."""

    def guess(self, branches: Sequence[Branch]) -> list[None]:
        return [None] * len(branches)
