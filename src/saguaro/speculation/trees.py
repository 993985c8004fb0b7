"""All that the speculator holds: its sequences, and every token that it has drafted for them, as arrays.

Each sequence has one tree of *nodes*, whose root is its last verified token. A *branch* is a part of that tree which
could become a proposal. One starts at the root, and is the proposal that the target is verifying. In SSD another starts
at the bonus token of each cached outcome, and together those are the speculation cache (cache.py).

    root - the - cat - sat          the proposal
            |     `- [ran] - off    the branch of the outcome (cat, ran)
             `- [dog] - barked      the branch of the outcome (the, dog)

A node is an index into the arrays of `Nodes`, and a branch is named by its first node, its *start*. A node's
*candidates* are the top-k tokens that a drafter expects after it, with the drafter's own choice first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Doubles, Flags, Ints, lineage, stacked, taken
from saguaro.sampling.coupling import Candidates
from saguaro.sampling.metadata import SamplingMetadata
from saguaro.sampling.state import Sampler
from saguaro.speculation.config import TreeConfig
from saguaro.speculation.proposal import Proposal


@dataclass(eq=False)
class DraftSequence:
    """The speculator's side of a sequence."""

    number: int  # the engine's
    tokens: list[int]  # the verified ones
    sampler: Sampler
    tree_config: TreeConfig
    salt: bytes  # of the prefix cache
    images: Sequence[tuple[int, int]] = ()  # where each starts and ends among the tokens
    proposal: Proposal = field(default_factory=Proposal)  # the one that the target is verifying
    is_planned: bool = False  # that proposal's outcomes are in the cache
    fan_outs: Sequence[int] = ()  # how many bonus tokens its planner expects to cache at each depth

    def advance(self, verified: list[int], proposal: Proposal) -> None:
        """Takes an outcome, and the proposal that follows it."""
        self.tokens += verified
        for token in verified:
            self.sampler.advance(token)
        self.proposal = proposal
        self.is_planned = False


class Nodes(NamedTuple):
    """A column for each field, with an entry for each node. A parent comes before its children."""

    seq_index: Ints  # its sequence's index in DraftTrees.sequences
    parent: Ints  # a root is its own
    token: Ints
    depth: Ints  # below the root
    branch: Ints  # the node at which its branch starts
    level: Ints  # below that node
    path_prob: Doubles  # that the target accepts this node, if its branch becomes the proposal
    weight: Doubles  # the probability of its branch's outcome; 0 for a branch that is not in the cache
    steps: Ints  # at the start of a branch: the draft steps that the branch has had
    slot: Ints  # where a draft model keeps its KV; -1 until it has run
    source_row: Ints  # the row of DraftTrees.candidates that its token came from, or -1
    candidate_row: Ints  # the row of DraftTrees.candidates for the position after it; -1 until it is expanded

    @property
    def is_cached(self) -> Flags:
        """Whether each node lies in a branch of the speculation cache."""
        return self.weight > 0


class DraftTrees:
    def __init__(self, num_candidates: int) -> None:
        self.num_candidates = num_candidates  # after each node
        self.sequences: list[DraftSequence] = []
        self.roots: Ints = np.empty(0, np.int64)  # by sequence; the proposal's nodes follow its root, in order
        none = np.empty(0, np.int64)
        self.nodes = _branch_starts(none, none, none, none, none, np.empty(0))
        self.candidates = Candidates.none(0, num_candidates)
        self.token_probs = np.empty((0, num_candidates), np.float32)  # that the target picks each candidate

    def __len__(self) -> int:
        return len(self.nodes.token)

    def open(self, sequence: DraftSequence) -> None:
        root = np.array([len(self)])
        added = _branch_starts(
            starts=root,
            seq_index=np.array([len(self.sequences)]),
            parent=root,
            token=np.array(sequence.tokens[-1:]),
            depth=np.zeros(1, np.int64),
            weight=np.zeros(1),
        )
        self.nodes = stacked(self.nodes, added)
        self.roots = np.append(self.roots, root)
        self.sequences.append(sequence)

    def close(self, sequence: DraftSequence) -> None:
        seq_index = self.sequences.index(sequence)
        del self.sequences[seq_index]
        self.roots = np.delete(self.roots, seq_index)
        self._keep(np.flatnonzero(self.nodes.seq_index != seq_index))
        self.nodes.seq_index[self.nodes.seq_index > seq_index] -= 1

    def start_branches(self, parents: Ints, tokens: Ints, weights: Doubles) -> Ints:
        """Starts a branch for each outcome, given as its last accepted node and its bonus token. Returns the starts."""
        nodes = self.nodes
        starts = np.arange(len(self), len(self) + len(tokens))
        added = _branch_starts(starts, nodes.seq_index[parents], parents, tokens, nodes.depth[parents] + 1, weights)
        self.nodes = stacked(nodes, added)
        return starts

    def note_candidates(self, expanded: Ints, candidates: Candidates, token_probs: np.ndarray) -> None:
        self.nodes.candidate_row[expanded] = np.arange(len(self.token_probs), len(self.token_probs) + len(expanded))
        self.candidates = stacked(self.candidates, candidates)
        self.token_probs = np.concatenate([self.token_probs, token_probs])

    def add_children(self, parents: Ints, tokens: Ints, path_probs: Doubles) -> None:
        """Adds a node for each token, which came from its parent's candidates and joins its parent's branch."""
        above = taken(self.nodes, parents)
        blank = np.full(len(parents), -1)
        children = above._replace(
            parent=parents,
            token=tokens,
            depth=above.depth + 1,
            level=above.level + 1,
            path_prob=path_probs,
            slot=blank,
            source_row=above.candidate_row,
            candidate_row=blank,
        )
        self.nodes = stacked(self.nodes, children)

    def adopt(self, starts: Ints, sent: Ints) -> None:
        """Makes each of these branches its sequence's whole tree, cut down to the nodes that were sent."""
        nodes = self.nodes
        is_replaced = np.zeros(len(self.sequences), np.bool_)
        is_replaced[nodes.seq_index[starts]] = True
        adopted = np.concatenate([starts, sent])
        adopted = adopted[nodes.seq_index[adopted].argsort(kind="stable")]
        # Each start becomes a root, and its branch leaves the cache.
        self.roots[nodes.seq_index[starts]] = starts
        nodes.parent[starts] = starts
        nodes.depth[adopted] = nodes.level[adopted]
        nodes.weight[adopted] = 0
        self._keep(np.concatenate([np.flatnonzero(~is_replaced[nodes.seq_index]), adopted]))

    def reopen_empty_branches(self, starts: Ints) -> None:
        """Lets the drafter try again where it had nothing to offer ahead of the outcome, as for lack of room."""
        empty = starts[self.first_choices(starts) < 0]
        self.nodes.candidate_row[empty] = -1
        self.nodes.steps[empty] = 0

    def first_choices(self, nodes: Ints) -> Ints:
        """The drafter's choice after each node, or -1 where it has made none."""
        choices: Ints = np.append(self.candidates.tokens[:, 0], -1)[self.nodes.candidate_row[nodes]]
        return choices

    def from_backup(self, nodes: Ints) -> Flags:
        """For each node, whether a fast backup drafted its sequence's proposal."""
        by_sequence = np.array([sequence.proposal.from_backup for sequence in self.sequences], np.bool_)
        return by_sequence[self.nodes.seq_index[nodes]]

    def proposed(self) -> Ints:
        """The roots, and the nodes of the proposals that the target is verifying."""
        return np.flatnonzero(self.nodes.branch == self.roots[self.nodes.seq_index])

    def likeliest_chain(self, seq_index: int) -> list[int]:
        """A sequence's root, and the chain in its proposal that takes the first child of each node."""
        chain = [int(self.roots[seq_index])]
        for node in np.flatnonzero(self.nodes.branch == chain[0])[1:].tolist():
            if self.nodes.parent[node] == chain[-1]:
                chain.append(node)
        return chain

    def lineage(self, nodes: Ints) -> Ints:
        """A row for each node: itself, its parent, and so on up to the root, which repeats to fill the row."""
        return lineage(self.nodes.parent, nodes, int(self.nodes.depth[nodes].max()) + 1)

    def path(self, node: int) -> list[int]:
        """The tokens after the verified ones, up to and including the node's own."""
        tokens = []
        for _ in range(self.nodes.depth[node]):
            tokens.append(int(self.nodes.token[node]))
            node = self.nodes.parent[node]
        return tokens[::-1]

    def sampling_metadata(self, nodes: Ints) -> SamplingMetadata:
        samplers = [sequence.sampler for sequence in self.sequences]
        seq_index, depth = self.nodes.seq_index[nodes], self.nodes.depth[nodes]
        return SamplingMetadata(samplers, seq_index, depth, nodes, self.nodes.parent, self.nodes.token)

    def _keep(self, kept: Ints) -> None:
        """Drops all other nodes, and the candidates that only they used."""
        renumbered = np.empty(len(self), np.int64)
        renumbered[kept] = np.arange(len(kept))
        nodes = taken(self.nodes, kept)
        # These two have one entry more than there are rows of candidates. A row of -1 finds it, and so stays -1.
        is_used = np.zeros(len(self.token_probs) + 1, np.bool_)
        is_used[nodes.candidate_row] = is_used[nodes.source_row] = True
        used = np.flatnonzero(is_used[:-1])
        new_rows = is_used.cumsum() - 1
        new_rows[-1] = -1
        self.nodes = nodes._replace(
            parent=renumbered[nodes.parent],
            branch=renumbered[nodes.branch],
            source_row=new_rows[nodes.source_row],
            candidate_row=new_rows[nodes.candidate_row],
        )
        self.roots = renumbered[self.roots]
        self.candidates = taken(self.candidates, used)
        self.token_probs = self.token_probs[used]


def _branch_starts(starts: Ints, seq_index: Ints, parent: Ints, token: Ints, depth: Ints, weight: Doubles) -> Nodes:
    zeros = np.zeros(len(starts), np.int64)
    blank = np.full(len(starts), -1)
    return Nodes(
        seq_index=seq_index,
        parent=parent,
        token=token,
        depth=depth,
        branch=starts,
        level=zeros,
        path_prob=np.ones(len(starts)),
        weight=weight,
        steps=zeros,
        slot=blank,
        source_row=blank,
        candidate_row=blank,
    )
