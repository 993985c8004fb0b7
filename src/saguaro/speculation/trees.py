"""All that the speculator holds: its sequences, and every token that it has drafted for them, as arrays.

Each sequence has one tree of *nodes*, whose root is its last verified token. A *branch* is a part of that tree which
could become a proposal. One starts at the root, and is the proposal that the target is verifying. In SSD another starts
at the bonus token of each cached outcome, and together those are the speculation cache (speculation/cache.py).

    root - the - cat - sat          the proposal
            |     `- [ran] - off    the branch of the outcome (cat, ran)
             `- [dog] - barked      the branch of the outcome (the, dog)

A node is an index into the arrays of `Nodes`, and a branch is named by its first node, its *start*. A node's *owner* is
the index of its sequence. Its *guess* is what a drafter expects after it: one choice, and perhaps some rivals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from saguaro.arrays import Doubles, Flags, Ints, stacked, taken
from saguaro.drafters.heads.received import ReceivedStates
from saguaro.kv.table import PageTable
from saguaro.kv.trees import lineage
from saguaro.sampling.coupling import Candidates
from saguaro.sampling.metadata import SamplingMetadata
from saguaro.sampling.state import Sampler
from saguaro.speculation.proposal import Proposal
from saguaro.theory.trees import TreeConfig


@dataclass(eq=False)
class DraftSequence:
    """The speculator's side of a sequence."""

    tokens: list[int]  # the verified ones
    sampler: Sampler
    tree_config: TreeConfig
    salt: bytes  # of the prefix cache
    table: PageTable | None = None  # a draft model's KV
    text: str = ""  # the n-gram drafter's form of the first tokens, a character for each
    proposal: Proposal = field(default_factory=Proposal)  # the one that the target is verifying
    is_planned: bool = False  # that proposal's outcomes are in the cache
    fan_outs: Sequence[int] = ()  # how many bonus tokens its planner expects to cache at each depth
    skipped: range = range(0)  # a stretch of the prompt that a draft model leaves out
    states: ReceivedStates | None = None  # for a head
    # If a head drafted the proposal before the target's states had come: what it chose after the root and each node.
    late_choices: list[int] = field(default_factory=list)

    @property
    def abridged(self) -> list[int]:
        """The text as a draft model reads it."""
        return self.tokens[: self.skipped.start] + self.tokens[self.skipped.stop :] if self.skipped else self.tokens

    @property
    def abridged_length(self) -> int:
        return len(self.tokens) - len(self.skipped)


def states_of(sequence: DraftSequence) -> ReceivedStates:
    assert sequence.states is not None
    return sequence.states


class Nodes(NamedTuple):
    """A column for each field, with an entry for each node. A parent comes before its children."""

    seq_index: Ints  # its sequence's place in Forest.sequences
    parent: Ints  # a root is its own
    token: Ints
    depth: Ints  # below the root
    branch: Ints  # the node at which its branch starts
    level: Ints  # below that node
    path_prob: Doubles  # that the target accepts this node, if its branch becomes the proposal
    weight: Doubles  # the chance of its branch's outcome; 0 for a branch that is not in the cache
    steps: Ints  # at the start of a branch: the draft steps that the branch has had
    slot: Ints  # where a draft model keeps its KV; -1 until it has run
    source_row: Ints  # the row of Forest.guesses that its token came from, or -1
    candidate_row: Ints  # the row of Forest.guesses for the position after it; -1 until it is expanded

    @property
    def is_cached(self) -> Flags:
        """Whether each node lies in a branch of the speculation cache."""
        return self.weight > 0


class DraftTrees:
    def __init__(self, num_candidates: int) -> None:
        self.num_candidates = num_candidates  # tokens in each guess
        self.sequences: list[DraftSequence] = []
        self.roots: Ints = np.empty(0, np.int64)  # by sequence; the proposal's nodes follow its root, in order
        none = np.empty(0, np.int64)
        self.nodes = _branch_starts(none, none, none, none, none, np.empty(0))
        self.candidates = Candidates.none(0, num_candidates)
        self.token_probs = np.empty((0, num_candidates), np.float32)  # for each guess: that the target picks each token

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
        """Adds a node for each token, which came from its parent's guess and joins its parent's branch."""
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

    def discard_late_work(self, seq_index: int) -> None:
        """Forgets what a head made of a sequence's proposal without the target's states, so that it runs again."""
        nodes = self.nodes
        own = np.flatnonzero(nodes.seq_index == seq_index)
        choices = np.append(self.candidates.tokens[:, 0], -1)  # a node without a guess finds the last entry
        self.sequences[seq_index].late_choices = choices[nodes.candidate_row[own]].tolist()
        nodes.slot[own] = nodes.candidate_row[own] = -1

    def reopen_empty_branches(self, starts: Ints) -> None:
        """Reopens the branches for which a head had no guess, now that the target's states have come."""
        expanded = starts[self.nodes.candidate_row[starts] >= 0]
        empty = expanded[self.candidates.tokens[self.nodes.candidate_row[expanded], 0] < 0]
        self.nodes.candidate_row[empty] = -1
        self.nodes.steps[empty] = 0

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
        """Drops all other nodes, and the guesses that only they used."""
        renumbered = np.empty(len(self), np.int64)
        renumbered[kept] = np.arange(len(kept))
        nodes = taken(self.nodes, kept)
        # These two have one entry more than there are guesses. A row of -1 finds it, and so stays -1.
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
