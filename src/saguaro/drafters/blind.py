"""The backups that look at nothing, and so take no time."""

from saguaro.arrays import Ints
from saguaro.ops.noise import derive
from saguaro.sampling.coupling import Candidates
from saguaro.sampling.state import Stream
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.trees import DraftTrees


class RandomDrafter(NodeDrafter):
    """The paper's fast backup, for an engine whose proposals must all have one length."""

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        metadata = trees.sampling_metadata(nodes)
        tokens = []
        for row, level in enumerate(trees.nodes.level[nodes].tolist()):
            proposal_start = metadata.position(row) - level
            tokens.append(derive(metadata.key(row, Stream.DRAFT), proposal_start) % self._vocab)
        return Candidates.single(tokens, trees.num_candidates)


class SilentDrafter(NodeDrafter):
    """Proposes nothing, which wastes no rows."""

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        return Candidates.none(len(nodes), trees.num_candidates)
