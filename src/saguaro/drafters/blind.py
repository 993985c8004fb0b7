"""The backups that look at nothing, and so take no time."""

from saguaro.arrays import Ints
from saguaro.drafters.drafter import NodeDrafter, lone_guesses
from saguaro.drafters.forest import Forest
from saguaro.ops.noise import derive
from saguaro.sampling.coupling import Guesses
from saguaro.sampling.state import Stream


class RandomDrafter(NodeDrafter):
    """The paper's fast backup, for an engine whose proposals must all have one length."""

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab

    def guess(self, forest: Forest, nodes: Ints, proposing: bool) -> Guesses:
        metadata = forest.sampling_metadata(nodes)
        tokens = []
        for row, level in enumerate(forest.nodes.level[nodes].tolist()):
            proposal_start = metadata.position(row) - level
            tokens.append(derive(metadata.key(row, Stream.DRAFT), proposal_start) % self._vocab)
        return lone_guesses(forest, tokens)


class SilentDrafter(NodeDrafter):
    """Proposes nothing, which wastes no rows."""

    def guess(self, forest: Forest, nodes: Ints, proposing: bool) -> Guesses:
        return Guesses.none(len(nodes), forest.candidates)
